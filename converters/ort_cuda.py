"""ONNX Runtime's CUDA provider. What ran on the CPU instead is never reported as checked."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime

from opblame.converters import ort
from opblame.converters.backend import Feeds, Program, RefusedError, Result, Settings, UnavailableError
from opblame.converters.tensorrt.gpu import gpu_name

CUDA = "CUDAExecutionProvider"
MACHINE_FAULTS = {
    re.compile(r"Failed to allocate memory|out of memory|_STATUS_ALLOC_FAILED"): "The GPU ran out of memory",
    re.compile(r"cannot open shared object file|cu[A-Z]+ is unavailable"): "A CUDA library is missing",
}
"""cuDNN and cuFFT are loaded only by the first op that needs them."""


@cache
def describe() -> dict[str, str]:
    if CUDA not in onnxruntime.get_available_providers():
        raise UnavailableError(
            "this build of ONNX Runtime has no CUDA provider. On a machine with an NVIDIA GPU, run: "
            "pip uninstall onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    if not hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"):
        raise UnavailableError("ONNX Runtime says which nodes ran on CUDA only from 1.24 on. Upgrade onnxruntime-gpu.")
    onnxruntime.preload_dlls()
    from onnxruntime.datasets import get_example

    _open(Path(get_example("sigmoid.onnx")), {})
    return {"onnxruntime-gpu": onnxruntime.__version__, "gpu": gpu_name() or "unknown"}


def build(model: Path, feeds: Feeds, settings: Settings) -> Program:
    session = _open(model, settings)
    program = ort.program_of(session)
    on_cpu = ort.nodes_outside(session, CUDA)

    def run(feeds: Feeds) -> Result:
        with sparing_the_model():
            result = program(feeds)
        result.fallbacks = dict.fromkeys(on_cpu, "it ran on the CPU, not on CUDA")
        return result

    return run


@contextmanager
def sparing_the_model() -> Iterator[None]:
    """What this machine lacks is no refusal of the model."""
    try:
        yield
    except RefusedError as error:
        for pattern, cause in MACHINE_FAULTS.items():
            if pattern.search(str(error)):
                raise UnavailableError(f"{cause}: {error}") from error
        raise


def _open(model: Path, settings: Settings) -> Any:
    providers = [(CUDA, {"use_tf32": int(settings.get("tf32", False))}), "CPUExecutionProvider"]
    with sparing_the_model():
        session = ort.open_session(model, {**settings, "placement": True}, providers)
    if CUDA not in session.get_providers():
        raise UnavailableError("ONNX Runtime could not start its CUDA provider: no GPU, or CUDA or cuDNN is missing")
    return session
