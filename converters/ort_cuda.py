"""ONNX Runtime's CUDA provider. What ran on the CPU instead is never reported as checked."""

from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime

from opblame.converters import ort
from opblame.converters.backend import Feeds, Program, Result, Settings, UnavailableError

CUDA = "CUDAExecutionProvider"


@cache
def describe() -> dict[str, str]:
    if CUDA not in onnxruntime.get_available_providers():
        raise UnavailableError(
            "this build of ONNX Runtime has no CUDA provider. On a machine with an NVIDIA GPU, run: "
            "pip uninstall onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    onnxruntime.preload_dlls()
    from onnxruntime.datasets import get_example

    _open(Path(get_example("sigmoid.onnx")), {})
    return {"onnxruntime-gpu": onnxruntime.__version__}


def build(model: Path, feeds: Feeds, settings: Settings) -> Program:
    session = _open(model, settings)
    program = ort.program_of(session)
    on_cpu = ort.nodes_outside(session, CUDA)

    def run(feeds: Feeds) -> Result:
        result = program(feeds)
        result.fallbacks = dict.fromkeys(on_cpu, "it ran on the CPU, not on CUDA")
        return result

    return run


def _open(model: Path, settings: Settings) -> Any:
    providers = [(CUDA, {"use_tf32": int(settings.get("tf32", False))}), "CPUExecutionProvider"]
    session = ort.open_session(model, {**settings, "placement": True}, providers)
    if CUDA not in session.get_providers():
        raise UnavailableError("ONNX Runtime could not start its CUDA provider: no GPU, or CUDA or cuDNN is missing")
    return session
