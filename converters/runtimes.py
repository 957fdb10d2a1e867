"""The runtimes that can run an ONNX file, and the one interface to all of them.

To add one, write a backend module (see `backend.py`) and add a row to `SPECS`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from opblame.converters import tensors
from opblame.converters.backend import Settings, UnavailableError
from opblame.converters.host import RUNNING
from opblame.converters.process import Child, CrashError
from opblame.converters.tensors import Tensor, Values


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
    settings: Settings = field(default_factory=dict)
    gpu: bool = False

    @property
    def installed(self) -> bool:
        return any(find_spec(module) for module in self.needs)


_TENSORRT = ("tensorrt", "tensorrt_rtx")
_ORT = ("onnxruntime",)
SPECS = {
    spec.name: spec
    for spec in (
        Spec("onnxruntime", "ONNX Runtime", "ort", "ort", _ORT),
        Spec("onnxruntime-plain", "unoptimised ONNX Runtime", "ort", "ort", _ORT, settings={"level": "DISABLE_ALL"}),
        Spec("onnxruntime-cuda", "ONNX Runtime on CUDA", "ort_cuda", "ort", _ORT, gpu=True),
        Spec("onnx-reference", "onnx.reference", "reference", "onnx", ("onnx",)),
        Spec("openvino", "OpenVINO", "ov", "openvino", ("openvino",), "openvino"),
        Spec("tensorrt-network", "TensorRT's network", "tensorrt.network", "tensorrt", _TENSORRT, "tensorrt-rtx"),
        Spec("tensorrt", "TensorRT", "tensorrt.engine", "tensorrt", _TENSORRT, "tensorrt", gpu=True),
    )
}


@dataclass
class Run:
    """What a runtime computed. The fields are those of `backend.Result`."""

    outputs: Values
    skipped: dict[str, str] = field(default_factory=dict)
    warnings: list[tuple[str, str]] = field(default_factory=list)
    layers: dict[str, list[str]] = field(default_factory=dict)
    unavailable: str = ""

    def why_missing(self, name: str) -> str:
        return self.skipped.get(name) or self.unavailable or "the runtime gave no tensor for it"


@dataclass
class Failure:
    phase: Literal["build", "run", "crash", "hang"]
    message: str
    nodes: dict[str, str] = field(default_factory=dict)
    built: bool = False


Outcome = Run | Failure


class Runtime:
    def __init__(self, spec: Spec, folder: Path, verbose: bool = False, settings: Settings | None = None) -> None:
        self.spec = spec
        self.settings = {**spec.settings, **(settings or {})}
        self.child = Child(f"opblame.converters.{spec.backend}", folder / spec.name, verbose)
        self.builds = 0

    def run(
        self,
        model: Path,
        feeds: Mapping[str, Tensor],
        seconds: float,
        weight_bytes: int,
        keep: bool,
        settings: Settings,
    ) -> Outcome:
        """Build and run a model. With `keep`, the build may be reused for other feeds of the same shapes."""
        try:
            reply = self.child.call(
                "run",
                seconds,
                model=str(model),
                feeds=tensors.to_json(feeds),
                settings={**self.settings, **settings},
                weight_bytes=weight_bytes,
                keep=keep,
            )
        except CrashError as error:
            self.builds += 1
            marker = self.child.folder / RUNNING
            doing = "running" if marker.exists() else "building"
            marker.unlink(missing_ok=True)
            return Failure("hang" if error.hung else "crash", f"{error} while {doing} it", built=doing == "running")
        except UnavailableError as error:
            return Run({}, unavailable=f"{self.spec.title} could not be run: {error}")
        self.builds += reply["built"]
        if "failed" in reply:
            return Failure(reply["failed"], reply["message"], reply["nodes"], built=reply["failed"] == "run")
        outputs = tensors.from_json(reply["outputs"], owned_in=self.child.folder)
        return Run(outputs, reply["skipped"], [(node, text) for node, text in reply["warnings"]], reply["layers"])
