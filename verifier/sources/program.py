"""A PyTorch program saved by torch.export."""

import json
import zipfile
import zlib
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from opblame.converters.process import tensors
from opblame.converters.process.parent import Child
from opblame.converters.process.tensors import Values
from opblame.converters.pytorch.messages import ProgramCommands, State, TorchCommands
from opblame.converters.toolchains import Toolchain, toolchains
from opblame.verifier.execution.targets import toolchain_with
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import limits
from opblame.verifier.schema.errors import InputError
from opblame.verifier.sources.source import SECONDS, Export, Source, attempt

INSTALL = "pip install '.[torch]'"
SAVE = "Save it with torch.export.save(torch.export.export(model, inputs), 'model.pt2')."


@dataclass
class CudaRun:
    whole: Values | str
    """The outputs of the untouched program, or why it failed."""
    alone: Values = field(default_factory=dict)
    """Each node's outputs, computed from the traced inputs."""
    failed: dict[str, str] = field(default_factory=dict)
    on_cpu: set[str] = field(default_factory=set)
    """Nodes whose tensors were not computed on the GPU."""


class TorchSource(Source):
    """A program or TorchScript."""

    framework = "PyTorch"

    def export(self, optimize: bool = True) -> Export:
        attempt("PyTorch", lambda: self._host().use_opset(self.opset))
        return super().export(optimize)

    def kept_state(self, feeds: Values) -> list[State] | str:
        """What it keeps from one call to the next, or why that can't be told."""
        reply = attempt("PyTorch", lambda: self._host().kept_state(str(self._path), tensors.to_json(feeds)))
        return reply if isinstance(reply, list) else reply["failure"]

    def decompositions(self, op: str) -> dict[str, str]:
        """Those of an aten op, by name, each with its source code."""
        return self._host().decompositions(op)

    def export_decomposed(self, chosen: dict[str, str], optimize: bool) -> Export:
        """`chosen` names a decomposition for each of some aten ops."""
        attempt("PyTorch", lambda: self._host().use_opset(self.opset))
        return self._export(
            attempt("The exporter", lambda: self._host().export_decomposed(str(self._path), chosen, optimize))
        )

    def _host(self) -> TorchCommands:
        return self._child.ask(TorchCommands, SECONDS)


class Program(TorchSource):
    """Tensors take the form that the exporter gives them: a complex one is real, with a last axis of 2.

    A node that writes in place has a further output, `tensor@node`, for each view of its target that is read later.
    """

    package = "opblame.converters.pytorch"
    unoptimised = "torch.onnx.export(..., optimize=False)"

    def __init__(self, space: Workspace, path: Path, toolchain: str = "") -> None:
        _check_archive(path)
        super().__init__(space, path, torch_toolchain(path, toolchain, "onnxscript"))
        reply = self._load()
        if "refusal" in reply:
            raise InputError(f"{path.name} {reply['refusal']}")
        if "failure" in reply:
            raise InputError(unloadable(path, reply["failure"], self._child.versions["torch"]))
        self._describe(reply)
        if "example" in reply:
            self.example = {name: tensor.array() for name, tensor in self._take(reply["example"]).items()}

    def on_cuda(self, feeds: Values, traced: Values, device: str = "cuda") -> CudaRun:
        """Raises UnavailableError with no GPU, and CrashError if PyTorch dies while it runs the nodes alone."""
        model = str(self._path)
        reply = attempt("PyTorch", lambda: self._on_device(device).trace(model, tensors.to_json(feeds), True, device))
        if "failure" in reply:
            run = CudaRun(reply["failure"])
            self._renew_unless(reply.get("usable", True))
        else:
            values = feeds | self._take(reply["values"])
            run = CudaRun({name: values[name] for name in self.graph.outputs})
        while True:
            alone = self._on_device(device).isolate(model, tensors.to_json(traced), device, skip=list(run.failed))
            self._renew_unless(alone["usable"])
            run.alone, run.on_cpu = self._take(alone["values"]), set(alone["on_cpu"])
            known = len(run.failed)
            run.failed |= alone["failed"]
            if alone["usable"] or len(run.failed) == known:
                return run

    def _new_child(self) -> Child:
        child = self._space.torch_child("torch", True, self._toolchain)
        child.reusable = True
        return child

    def _on_device(self, device: str) -> ProgramCommands:
        host, self._child.reusable = self._child.ask(ProgramCommands, SECONDS), False
        self.versions |= host.open_device(device, tf32=bool(self._space.settings.get("tf32")))
        return host

    def _renew_unless(self, usable: bool) -> None:
        if not usable:
            self._child.close()
            self._child = self._new_child()


def torch_toolchain(path: Path, name: str, exporter: str) -> Toolchain | None:
    """Where the PyTorch is that is to load the file. `exporter` is the module that its export to ONNX needs."""
    is_elsewhere = not find_spec("torch") and any(toolchain.has("torch") for toolchain in toolchains().values())
    if not (name or is_elsewhere or (find_spec("torch") and find_spec(exporter))):
        raise InputError(f"{path.name} needs PyTorch and {exporter}. In a clone of opblame, run: {INSTALL}")
    toolchain = toolchain_with(["torch"], name, f"{path.name} needs PyTorch", f"torch {exporter}")
    if toolchain and not toolchain.has(exporter):
        raise InputError(
            f"{path.name} needs PyTorch and {exporter}, but the toolchain {toolchain.name} has no {exporter}. "
            "Add the toolchain again, with both."
        )
    return toolchain


def _check_archive(path: Path) -> None:
    """Refuses what can be refused without the seconds that PyTorch takes to start."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            graphs = [n for n in names if n.endswith(("models/model.json", "serialized_exported_program.json"))]
            if graphs:
                limits.check_nodes(
                    path.name, len(json.loads(archive.read(graphs[0]))["graph_module"]["graph"]["nodes"])
                )
                return
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, TypeError):
        raise InputError(
            f"{path.name} is not a whole PyTorch program: it is truncated, or another kind of file. "
            "Save or download it again."
        ) from None
    kinds = {
        "/constants.pkl": "a TorchScript file",
        "/data.pkl": "a checkpoint from torch.save",
        "/aotinductor/": "a compiled AOTInductor package",
    }
    kind = next((kind for mark, kind in kinds.items() if any(mark in name for name in names)), "a zip archive")
    raise InputError(f"{path.name} is {kind}, with no exported program in it. {SAVE}")


def unloadable(path: Path, failure: str, version: str) -> str:
    fix = f"Export and save it again with torch {version}, or install the version that saved it."
    if "torch.ops." in failure:
        fix = "If that is a custom op, export the model without it: only PyTorch's own ops can be loaded."
    return f"PyTorch {version} can't load {path.name}: {failure.rstrip('.')}. {fix}"
