"""For tests that need an NVIDIA GPU."""

import os

import pytest

from opblame.converters.backend import Backend, UnavailableError
from opblame.converters.tensorrt import engine


class TorchCuda:
    """For `require_gpu`, in a test that runs PyTorch on the GPU."""

    @staticmethod
    def describe() -> dict[str, str]:
        import torch

        if not torch.cuda.is_available():
            raise UnavailableError(f"PyTorch {torch.__version__} finds none")
        return {}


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
