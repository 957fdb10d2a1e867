"""A saved PyTorch program. Loading one runs its code, so all that touches it is done in a confined child."""

import json
import shutil
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from opblame.converters import tensors
from opblame.converters.backend import Array, UnavailableError
from opblame.converters.process import CrashError
from opblame.converters.tensors import Values
from opblame.verifier import limits
from opblame.verifier.errors import InputError
from opblame.verifier.graph import Axis, Graph, Input, Node
from opblame.verifier.workspace import Workspace

SECONDS = 3600
"""Only a hang takes longer over one call."""

INSTALL = "pip install '.[torch]'"
SAVE = "Save it with torch.export.save(torch.export.export(model, inputs), 'model.pt2')."


@dataclass
class Export:
    path: Path | None
    """None if nothing could be exported; then `failure` says why."""
    failure: str = ""
    inputs: dict[str, str] = field(default_factory=dict)
    """ONNX input to program tensor: the program's inputs, then the holes that stand for unsupported nodes' results."""
    outputs: list[tuple[str, str]] = field(default_factory=list)
    """Program tensor and ONNX output: the program's outputs, then what only unsupported nodes read."""
    tensors: dict[str, str] = field(default_factory=dict)
    """ONNX tensor to the program tensor that it should equal. Folded ones are among the ONNX model's weights."""
    origins: dict[str, list[str]] = field(default_factory=dict)
    """ONNX node to the program's nodes that it came from."""
    unsupported: dict[str, str] = field(default_factory=dict)
    """Program node to the reason that the exporter can't translate it."""


@dataclass
class CudaRun:
    whole: Values | str
    """The outputs of the untouched program, or why it failed."""
    alone: Values = field(default_factory=dict)
    """Each node's outputs, computed from the traced inputs."""
    failed: dict[str, str] = field(default_factory=dict)
    on_cpu: set[str] = field(default_factory=set)
    """Nodes whose tensors were not computed on the GPU."""


class Program:
    """Tensors take the form that the exporter gives them: a complex one is real, with a last axis of 2.

    A node that writes in place has a further output, `tensor@node`, for each view of its target that is read later.
    """

    def __init__(self, space: Workspace, path: Path) -> None:
        _check_archive(path)
        if not (find_spec("torch") and find_spec("onnxscript")):
            raise InputError(f"{path.name} needs PyTorch and onnxscript. In a clone of opblame, run: {INSTALL}")
        self._space = space
        self._path = path.absolute()
        self._child = space.torch_child("torch", confined=True)
        self._exports: dict[bool, Export] = {}
        self.versions = dict(self._child.describe())
        try:
            reply = self._call("load")
        except CrashError as error:
            reply = {"failure": f"it {error}"}
        if "failure" in reply:
            raise InputError(_unloadable(path, reply["failure"], self.versions["torch"]))
        self.graph = _graph(reply, self._path)
        self.random = set[str](reply["random"])
        """The nodes that draw random numbers."""
        self.example: dict[str, Array] | None = None
        if reply["example"] is not None:
            self.example = {name: tensor.array() for name, tensor in self._take(reply["example"]).items()}

    def trace(self, feeds: Values, outputs_only: bool = False) -> Values | str:
        """The feeds and every tensor that eager PyTorch makes of them on the CPU, or why it rejected them."""
        try:
            reply = self._call("trace", feeds=tensors.to_json(feeds), outputs_only=outputs_only)
        except CrashError as error:
            return f"PyTorch {error}"
        return str(reply["failure"]) if "failure" in reply else feeds | self._take(reply["values"])

    def export(self, optimize: bool = True) -> Export:
        if optimize not in self._exports:
            try:
                reply = self._call("export", optimize=optimize)
            except CrashError as error:
                reply = {"failure": f"The exporter {error}"}
            path = self._inside(reply.pop("path")) if "path" in reply else None
            outputs = [(tensor, name) for tensor, name in reply.pop("outputs", [])]
            self._exports[optimize] = Export(path, outputs=outputs, **reply)
        return self._exports[optimize]

    def on_cuda(self, feeds: Values, traced: Values, device: str = "cuda") -> CudaRun:
        """Raises UnavailableError with no GPU, and CrashError if PyTorch dies while it runs the nodes alone."""
        try:
            reply = self._on_device("trace", device, feeds=tensors.to_json(feeds), outputs_only=True)
        except CrashError as error:
            reply = {"failure": f"PyTorch {error}"}
        if "failure" in reply:
            run = CudaRun(str(reply["failure"]))
        else:
            values = feeds | self._take(reply["values"])
            run = CudaRun({name: values[name] for name in self.graph.outputs})
        while True:
            reply = self._on_device("isolate", device, traced=tensors.to_json(traced), skip=list(run.failed))
            run.alone, run.on_cpu = self._take(reply["values"]), set(reply["on_cpu"])
            known = len(run.failed)
            run.failed |= reply["failed"]
            if reply["usable"] or len(run.failed) == known:
                return run

    def write_reproducer(
        self, nodes: Sequence[str], traced: Values, folder: Path, allowed: float | None = None
    ) -> bool:
        """False where these nodes make no program. `allowed` is the absolute error that the script admits."""
        try:
            made = self._call("excerpt", nodes=list(nodes), traced=tensors.to_json(traced))
        except (CrashError, UnavailableError):
            return False
        if made is None:
            return False
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("model.pt2", "inputs.npz", "expected.npz"):
            shutil.move(self._inside(f"{made}/{name}"), folder / name)
        script = files("opblame.converters.pytorch").joinpath("repro.py").read_text()
        if allowed is not None:
            script = script.replace("float | None = None", f'float | None = float("{allowed}")')
        (folder / "repro.py").write_text(script)
        return True

    def _on_device(self, command: str, device: str, **arguments: object) -> Any:
        tf32 = bool(self._space.settings.get("tf32"))
        self.versions |= self._child.call("open_device", SECONDS, device=device, tf32=tf32)
        reply = self._call(command, device=device, **arguments)
        if not reply.get("usable", True):
            self._child.close()
            self._child = self._space.torch_child("torch", confined=True)
        return reply

    def _call(self, command: str, **arguments: object) -> Any:
        return self._child.call(command, SECONDS, model=str(self._path), **arguments)

    def _take(self, message: dict[str, Any]) -> Values:
        return tensors.from_json(message, owned_in=self._child.folder)

    def _inside(self, name: str) -> Path:
        path = Path(name).resolve()
        if not path.is_relative_to(self._child.folder):
            raise ValueError(f"a child process named a file outside its folder: {name}")
        return path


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
            "Save or download it again; opblame reads .onnx and .pt2."
        ) from None
    kinds = {
        "/constants.pkl": "a TorchScript file",
        "/data.pkl": "a checkpoint from torch.save",
        "/aotinductor/": "a compiled AOTInductor package",
    }
    kind = next((kind for mark, kind in kinds.items() if any(mark in name for name in names)), "a zip archive")
    raise InputError(f"{path.name} is {kind}, with no exported program in it. {SAVE}")


def _unloadable(path: Path, failure: str, version: str) -> str:
    fix = f"Export and save it again with torch {version}, or install the version that saved it."
    if "torch.ops." in failure:
        fix = "If that is a custom op, export the model without it: only PyTorch's own ops can be loaded."
    return f"PyTorch {version} can't load {path.name}: {failure.rstrip('.')}. {fix}"


def _graph(reply: dict[str, Any], path: Path) -> Graph:
    inputs = []
    for entry in reply["inputs"]:
        dims = tuple(dim if isinstance(dim, int) else Axis(**dim) for dim in entry["dims"])
        inputs.append(Input(entry["name"], tensors.dtype_named(entry["dtype"]), dims))
        sizes = [dim if isinstance(dim, int) else dim.size(max(dim.low, 1)) for dim in dims]
        limits.check_tensor(f"The input {entry['name']} of {path.name}", sizes, inputs[-1].dtype.itemsize)
    if not reply["outputs"]:
        raise InputError(
            f"{path.name} returns no tensor, so there is nothing to check. Export a model that returns one."
        )
    nodes = [
        Node(n["name"], n["op"], tuple(n["inputs"]), tuple(n["outputs"]), index, module=n["module"], source=n["source"])
        for index, n in enumerate(reply["nodes"])
    ]
    return Graph(nodes, inputs, reply["outputs"], path=path)
