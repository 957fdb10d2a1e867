"""The targets and judges that exist, built in or from plugins, and the environment of each. Cheap to import.

To add one, write a backend module (see `backend.py`) and add a row to `SPECS`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any

from opblame.converters import toolchains
from opblame.converters.toolchains import Toolchain, ToolchainError

ENTRY_POINTS = "opblame.targets"
NAME = r"[a-z][a-z0-9_-]{0,31}"
RESERVED = ("onnx", "pt2", "paddle")
"""Reports and workers use these for other things than targets."""


@dataclass(frozen=True)
class Spec:
    name: str
    title: str
    backend: str
    family: str
    """Runtimes of one family share code, so none of them can vouch for another."""
    needs: tuple[str, ...]
    """Modules, of which any one must be installed."""
    extra: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    gpu: bool = False
    judge_only: bool = False
    plugin: str = ""
    """A third party's module, in place of `backend`."""

    @property
    def installed(self) -> bool:
        return any(find_spec(module) for module in self.needs)

    @property
    def module(self) -> str:
        return self.plugin or f"opblame.converters.{self.backend}"

    @property
    def install(self) -> str:
        if self.needs == _TORCH_TRT:
            return "Run: opblame toolchain add torch-trt torch-tensorrt-rtx==2.14.0"
        return f"In a clone of opblame, run: pip install '.[{self.extra}]'"


_TENSORRT = ("tensorrt", "tensorrt_rtx")
_TORCH_TRT = ("torch_tensorrt",)
_ORT = ("onnxruntime",)
_PLAIN = {"level": "DISABLE_ALL"}
SPECS = {
    spec.name: spec
    for spec in (
        Spec("onnxruntime", "ONNX Runtime", "ort", "ort", _ORT),
        Spec("onnxruntime-plain", "unoptimised ONNX Runtime", "ort", "ort", _ORT, settings=_PLAIN, judge_only=True),
        Spec("onnx-reference", "onnx.reference", "reference", "onnx", ("onnx",), judge_only=True),
        Spec("openvino", "OpenVINO", "ov", "openvino", ("openvino",), "openvino"),
        Spec("tensorrt", "TensorRT", "tensorrt.engine", "tensorrt", _TENSORRT, "tensorrt", gpu=True),
        Spec("tensorrt-network", "TensorRT's network", "tensorrt.network", "tensorrt", _TENSORRT, "tensorrt-rtx"),
        Spec("onnxruntime-cuda", "ONNX Runtime on CUDA", "ort_cuda", "ort", _ORT, gpu=True),
        Spec("torch-cuda", "PyTorch on CUDA", "pytorch.host", "torch", ("torch",), "torch", gpu=True),
        Spec("torch-tensorrt", "Torch-TensorRT", "torch_trt.host", "tensorrt", _TORCH_TRT, gpu=True),
        Spec("torch-tensorrt-network", "Torch-TensorRT's network", "torch_trt.host", "tensorrt", _TORCH_TRT),
    )
}
BUILT_IN = tuple(name for name, spec in SPECS.items() if not spec.judge_only)


def plugins(toolchain: Toolchain | None = None) -> dict[str, Spec]:
    """The targets that packages add, here or in a toolchain. None of their code is imported."""
    from importlib.metadata import distributions

    found = distributions(path=toolchain.import_path) if toolchain else distributions()
    points = [point for package in found for point in package.entry_points.select(group=ENTRY_POINTS)]
    return {
        point.name: Spec(point.name, point.name, "", point.name, (), plugin=point.module)
        for point in points
        if re.fullmatch(NAME, point.name) and point.name not in (*SPECS, *RESERVED)
    }


def locate(target: str) -> tuple[Spec, Toolchain | None]:
    """What `NAME` or `NAME@TOOLCHAIN` stands for on this machine. Raises ToolchainError."""
    name, _, chosen = target.partition("@")
    if spec := SPECS.get(name):
        return spec, toolchains.having(spec.needs, chosen, spec.install, f"{name}@")
    if not chosen and (spec := plugins().get(name)):
        return spec, None
    places = [toolchains.named(chosen)] if chosen else toolchains.toolchains().values()
    able = [(found[name], toolchain) for toolchain in places if name in (found := plugins(toolchain))]
    if len(able) > 1:
        raise ToolchainError(f"several toolchains have it. Name one, as in {name}@{able[0][1].name}.")
    if not able:
        raise ToolchainError(no_such_target(target, available()))
    return able[0]


def available() -> list[str]:
    """Every target that may be asked for here. A built-in one is listed even where it is not installed."""
    own = [*BUILT_IN, *plugins()]
    bare, qualified = [], []
    for toolchain in toolchains.toolchains().values():
        names = [name for name in BUILT_IN if name != "torch-cuda" and any(map(toolchain.has, SPECS[name].needs))]
        bare += [name for name in plugins(toolchain) if name not in own]
        qualified += [f"{name}@{toolchain.name}" for name in (*names, *plugins(toolchain))]
    return [*own, *(name for name in bare if bare.count(name) == 1), *qualified]


def no_such_target(target: str, known: list[str]) -> str:
    if "@" in target and target.partition("@")[0] in known:
        others = [name for name in known if name.startswith(target.partition("@")[0] + "@")]
        return f"no toolchain of that name has it. Its other versions: {', '.join(others) or 'none'}."
    if close := get_close_matches(target, known, n=1, cutoff=0.8):
        return f"there is no such target. Did you mean {close[0]}?"
    return f"there is no such target. There are {', '.join(known)}."
