"""The targets and references that exist, built in or from plugins, and the environment of each. Cheap to import.

To add one, write a backend module (see `backend.py`) and add a row to `SPECS`.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from opblame.converters import toolchains
from opblame.converters.installs import ONNX_MLIR, Install
from opblame.converters.toolchains import Toolchain, ToolchainError

ENTRY_POINTS = "opblame.targets"
NAME = r"[a-z][a-z0-9_-]{0,31}"
RESERVED = ("onnx", "pt2", "paddle")
"""Reports and workers use these for other things than targets."""
USER_ENGINE = "tensorrt-engine"
"""The target of an engine that the user gives. It is not asked for by name."""
REFERENCES = ("onnxruntime-plain", "onnx-reference", "openvino")
"""In the order in which they are asked: the fastest, the most independent, and a tie-break where installed."""
SLICE_NODES = 1000
"""Runtimes' build times grow faster than the node count."""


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
    reference_only: bool = False
    takes: Literal["onnx", "program"] = "onnx"
    """A program is one that torch.export made, with no ONNX between."""
    eager: bool = False
    """It is the model's own framework on another device, and converts nothing."""
    brand: str = ""
    """What findings call it, where that is not the title."""
    simulated: bool = False
    """Its conversion is evaluated on the CPU by our own code, so a fault can only be one of converting."""
    twin: str = ""
    """The simulated target that shares its conversion, and needs no GPU."""
    builds_engine: bool = False
    """It can save an engine. That takes longest, so it is started first."""
    builds_unfed: bool = False
    """Its build depends on the file alone, and so can start before the inputs are known."""
    ranges: bool = False
    """It builds once for a range of shapes, and takes the settings `profile`, `strict`, `kept` and `build_only`."""
    runs_code: bool = False
    """What it loads can run code, so its child is confined."""
    controls: str = ""
    """Where it takes a program and a GPU: the module that runs the models of its self-check."""
    optimiser: bool = False
    """It takes the settings `level` and `disabled`, so its optimiser can be turned off, or one pass of it."""
    unoptimised: str = ""
    """The flag that turns its optimiser off as a whole, which the setting `level` asks for with DISABLE_ALL."""
    overruns: bool = False
    """One op may write over another's memory, so an op that is wrong among others is run again by itself."""
    spares_edges: bool = False
    """Its optimiser leaves alone a node that touches a graph's inputs or outputs."""
    keeps_float64: bool = False
    lacks_bf16: bool = False
    """It has next to no bfloat16 kernels, so those ops are given to it in float32."""
    containers: bool = False
    """It takes and gives sequences, maps and optionals, so a graph may be cut at one."""
    freezes_defaults: bool = False
    """It makes a constant of an input that has a default."""
    repro: str = "plugin"
    """The template in `verifier/repro/templates` with the lines that run it in a reproducer."""
    repro_needs: tuple[str, ...] = ()
    """The folders of this package that those lines import."""
    patience: float = 1
    """How many times longer than a compiled CPU runtime it may take before that counts as a hang."""
    slice_nodes: int = SLICE_NODES
    """How many ops are checked in one build."""
    native: Install | None = None
    """The program that it is, in place of `needs`. Where that is missing, the target is only left unchecked."""
    plugin: str = ""
    """A third party's module, in place of `backend`."""

    @property
    def note(self) -> str:
        """What a pass on it does not say."""
        what = "model" if self.takes == "onnx" else "program"
        text = f"This checks {self.brand}'s conversion of the {what}, evaluated on the CPU."
        return f"{text} It does not check GPU kernels." if self.simulated else ""

    @property
    def installed(self) -> bool:
        return any(find_spec(module) for module in self.needs)

    def is_in(self, toolchain: Toolchain) -> bool:
        return self.native.variable in toolchain.programs if self.native else any(map(toolchain.has, self.needs))

    @property
    def module(self) -> str:
        return self.plugin or f"opblame.converters.{self.backend}"

    @property
    def install(self) -> str:
        if self.needs == _TORCH_TRT:
            return "Run: opblame toolchain add torch-trt torch-tensorrt-rtx==2.14.0"
        return f"In a clone of opblame, run: pip install '.[{self.extra}]'"


GPU_PATIENCE = 30
"""Building an engine times its kernels, which takes minutes."""

_TORCH_TRT = ("torch_tensorrt",)
_ON_GPU: dict[str, Any] = {"gpu": True, "patience": GPU_PATIENCE}
_ort = partial(
    Spec,
    family="ort",
    needs=("onnxruntime",),
    spares_edges=True,
    keeps_float64=True,
    containers=True,
    repro="onnxruntime",
)
_tensorrt = partial(
    Spec,
    family="tensorrt",
    needs=("tensorrt", "tensorrt_rtx"),
    brand="TensorRT",
    repro="tensorrt",
    repro_needs=("tensorrt",),
    freezes_defaults=True,
)
_torch_trt = partial(
    Spec, backend="torch_trt.host", family="tensorrt", needs=_TORCH_TRT, takes="program", brand="Torch-TensorRT"
)
SPECS = {
    spec.name: spec
    for spec in (
        _ort("onnxruntime", "ONNX Runtime", "ort", optimiser=True, lacks_bf16=True, builds_unfed=True),
        _ort(
            "onnxruntime-plain",
            "unoptimised ONNX Runtime",
            "ort_reference",
            settings={"level": "DISABLE_ALL"},
            reference_only=True,
        ),
        Spec(
            "onnx-reference",
            "onnx.reference",
            "reference.nodewise",
            "onnx",
            ("onnx",),
            reference_only=True,
            containers=True,
            repro="reference",
            repro_needs=("reference",),
            patience=30,
        ),
        Spec(
            "openvino",
            "OpenVINO",
            "ov",
            "openvino",
            ("openvino",),
            "openvino",
            lacks_bf16=True,
            freezes_defaults=True,
            repro="openvino",
        ),
        Spec(
            "onnx-mlir",
            "onnx-mlir",
            "onnx_mlir",
            "onnx-mlir",
            (),
            native=ONNX_MLIR,
            runs_code=True,  # An op of an unknown domain becomes a call to the C function of that name.
            unoptimised="-O0",
            overruns=True,
            freezes_defaults=True,
            repro="onnx_mlir",
            repro_needs=("onnx_mlir.py", "installs.py"),
            patience=10,
            slice_nodes=50,
        ),
        _tensorrt(
            "tensorrt",
            "TensorRT",
            "tensorrt.engine",
            extra="tensorrt",
            twin="tensorrt-network",
            builds_engine=True,
            ranges=True,
            **_ON_GPU,
        ),
        _tensorrt(
            "tensorrt-network",
            "TensorRT's network",
            "tensorrt.network",
            extra="tensorrt-rtx",
            simulated=True,
            ranges=True,
        ),
        _tensorrt(USER_ENGINE, "Your engine", "tensorrt.user_engine", extra="tensorrt", runs_code=True, **_ON_GPU),
        _ort("onnxruntime-cuda", "ONNX Runtime on CUDA", "ort_cuda", repro="onnxruntime_cuda", **_ON_GPU),
        Spec(
            "torch-cuda",
            "PyTorch on CUDA",
            "pytorch.host",
            "torch",
            ("torch",),
            "torch",
            takes="program",
            eager=True,
            controls="pytorch.controls",
            **_ON_GPU,
        ),
        _torch_trt(
            "torch-tensorrt", "Torch-TensorRT", twin="torch-tensorrt-network", controls="torch_trt.controls", **_ON_GPU
        ),
        _torch_trt("torch-tensorrt-network", "Torch-TensorRT's network", simulated=True),
    )
}
BUILT_IN = tuple(name for name, spec in SPECS.items() if not spec.reference_only and name != USER_ENGINE)
INSTALLS = {spec.name: spec.native for spec in SPECS.values() if spec.native}


def declared(target: str) -> Spec:
    """What `NAME` or `NAME@TOOLCHAIN` declares, on any machine. Of a plugin, nothing is known until it has started."""
    name = target.partition("@")[0]
    return SPECS.get(name) or Spec(name, name, "", name, ())


def as_described(plugin: Spec, gpu: bool, built_on: str, containers: bool) -> Spec:
    """A plugin's spec, with what it says of itself."""
    plugin = replace(plugin, containers=containers)
    if base := SPECS.get(built_on):
        inherited = ("family", "spares_edges", "keeps_float64", "patience")
        plugin = replace(plugin, **{name: getattr(base, name) for name in inherited})
    return replace(plugin, **_ON_GPU) if gpu else plugin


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
        if spec.native:
            return spec, toolchains.with_install(spec.native, chosen, f"{name}@")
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
        names = [name for name in BUILT_IN if not SPECS[name].eager and SPECS[name].is_in(toolchain)]
        bare += [name for name in plugins(toolchain) if name not in own]
        qualified += [f"{name}@{toolchain.name}" for name in (*names, *plugins(toolchain))]
    return [*own, *(name for name in bare if bare.count(name) == 1), *qualified]


def install_variables() -> dict[str, str]:
    """What tells a child, which has another folder and may have another PATH, of this machine's own installs."""
    variables: dict[str, str] = {}
    for install in INSTALLS.values():
        variables |= {name: os.environ[name] for name in (install.variable, *install.tuning) if name in os.environ}
        if program := install.find():
            variables[install.variable] = str(program)
    return variables


def programs() -> dict[Path, Spec]:
    """Of every install, this machine's own or a toolchain's."""
    others = toolchains.toolchains().values()
    return {
        program: SPECS[name]
        for name, install in INSTALLS.items()
        for program in (install.find(), *(toolchain.programs.get(install.variable) for toolchain in others))
        if program
    }


def no_such_target(target: str, known: list[str]) -> str:
    if "@" in target and target.partition("@")[0] in known:
        others = [name for name in known if name.startswith(target.partition("@")[0] + "@")]
        return f"no toolchain of that name has it. Its other versions: {', '.join(others) or 'none'}."
    if close := get_close_matches(target, known, n=1, cutoff=0.8):
        return f"there is no such target. Did you mean {close[0]}?"
    return f"there is no such target. There are {', '.join(known)}."
