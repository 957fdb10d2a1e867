"""Which targets this machine can run, and on which runtime."""

import ctypes
import os
from dataclasses import dataclass, field
from importlib.util import find_spec

from opblame.converters.backend import Settings, UnavailableError
from opblame.converters.process import START_SECONDS, CrashError
from opblame.converters.runtimes import SPECS
from opblame.verifier.errors import InputError
from opblame.verifier.options import TARGETS, Options, Target
from opblame.verifier.workspace import Workspace

NETWORK_NOTE = "This checks TensorRT's conversion of the model, evaluated on the CPU. It does not check GPU kernels."


@dataclass(frozen=True)
class TargetState:
    name: Target
    versions: dict[str, str] = field(default_factory=dict)
    problem: str = ""
    """Why it can't run here, and what to do about it."""


def survey() -> list[TargetState]:
    with Workspace(runtime_settings(Options())) as space:
        states = [space.start(lambda name=name: state_of(space, name)) for name in TARGETS]  # type: ignore[misc]
        return [state.result() for state in states]


def state_of(space: Workspace, name: Target) -> TargetState:
    if problem := not_installed(name):
        return TargetState(name, problem=problem)
    try:
        if name == "torch-cuda":
            child = space.torch_child("torch", confined=False)
            return TargetState(
                name, child.describe() | child.call("open_device", START_SECONDS, device="cuda", tf32=False)
            )
        return TargetState(name, space.runtime(name).child.describe())
    except (UnavailableError, CrashError) as error:
        return TargetState(name, problem=str(error))


def not_installed(name: Target) -> str:
    if find_spec("torch") if name == "torch-cuda" else SPECS[name].installed:
        return ""
    extra = "torch" if name == "torch-cuda" else SPECS[name].extra
    return f"it is not installed. In a clone of opblame, run: pip install '.[{extra}]'"


def choose(space: Workspace, options: Options, is_program: bool) -> list[Target]:
    """The targets asked for, or the default ones."""
    for name in options.targets:
        if problem := not_installed(name):
            raise InputError(f"Can't run the target {name}: {problem}")
        if name == "torch-cuda" and not is_program:
            raise InputError("The target torch-cuda runs PyTorch programs. Give a .pt2 file, or another target.")
    if options.targets:
        return list(dict.fromkeys(options.targets))
    if not_installed("tensorrt"):
        return ["onnxruntime"]
    return [
        "onnxruntime",
        "tensorrt" if _has_driver() and not state_of(space, "tensorrt").problem else "tensorrt-network",
    ]


def runtime_settings(options: Options) -> Settings:
    plugins = os.environ.get("OPBLAME_TENSORRT_PLUGINS", "").split(os.pathsep)
    cache = os.environ.get("OPBLAME_TENSORRT_TIMING_CACHE")
    return {
        "tf32": options.precision == "tf32",
        "plugins": [os.path.abspath(path) for path in plugins if path],  # noqa: PTH100
        "timing_cache": cache and os.path.abspath(cache),  # noqa: PTH100
    }


def _has_driver() -> bool:
    """Spares the start of a child on the many machines with no GPU."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
