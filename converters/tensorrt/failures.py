"""Keeps our own failures from counting against TensorRT."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..backend import RefusedError, UnavailableError


@contextmanager
def owning_failures() -> Iterator[None]:
    """TensorRT refuses by returning False or None, never by raising, so any other exception is ours."""
    try:
        yield
    except (RefusedError, UnavailableError):
        raise
    except Exception as error:
        raise UnavailableError(f"opblame failed while driving TensorRT ({type(error).__name__}: {error}).") from error
