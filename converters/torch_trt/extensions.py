"""Imports the operator's own converters, decompositions and lowering passes, which register themselves."""

import importlib
import runpy
from collections.abc import Iterable

from ..backend import UnavailableError

_LOADED: dict[str, object] = {}


def load(entries: Iterable[str]) -> None:
    """Each is the path of a Python file, or the name of a module."""
    for entry in entries:
        if entry not in _LOADED:
            try:
                _LOADED[entry] = runpy.run_path(entry) if entry.endswith(".py") else importlib.import_module(entry)
            except Exception as error:
                raise UnavailableError(
                    f"{entry}, in OPBLAME_TORCH_TENSORRT_CONVERTERS, does not load: {type(error).__name__}: {error}"
                ) from error
