"""For tests that need an NVIDIA GPU."""

import os

import pytest

from opblame.converters.backend import Backend, UnavailableError
from opblame.converters.tensorrt import engine


def require_gpu(backend: Backend = engine) -> None:
    """Skips the test, with the backend's reason, where it cannot run. OPBLAME_REQUIRE_GPU=1 fails it instead."""
    try:
        backend.describe()
    except UnavailableError as error:
        reason = f"needs a GPU: {error}"
    else:
        return
    if os.environ.get("OPBLAME_REQUIRE_GPU") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
