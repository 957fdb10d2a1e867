"""A model in a framework's own format. Loading one may run code, so all that touches it is done in a confined child."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, TypeVar

from opblame.converters.backend import Array, UnavailableError
from opblame.converters.process import tensors
from opblame.converters.process.messages import (
    Description,
    Exported,
    Failed,
    InputEntry,
    NodeEntry,
    Refused,
    SourceCommands,
    Stored,
)
from opblame.converters.process.parent import Child, CrashError
from opblame.converters.process.tensors import Values
from opblame.converters.toolchains import Toolchain
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import limits
from opblame.verifier.graph.structure import Axis, Graph, Input, Node
from opblame.verifier.schema.errors import InputError

Reply = TypeVar("Reply")

SECONDS = 3600
"""Only a hang takes longer over one call."""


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


class Source:
    """The parent's end of a host that answers `SourceCommands`."""

    framework: ClassVar[str]
    package: ClassVar[str]
    """Where its `host` and its reproducers' `repro.py` are."""
    unoptimised: ClassVar[str] = ""
    """How a user exports without the exporter's optimiser, if it has one."""

    graph: Graph
    opset: int | None = None
    """What its exporter is asked for. It is set before the first export."""

    def __init__(self, space: Workspace, path: Path, toolchain: Toolchain | None) -> None:
        self._space = space
        self._path = path.absolute()
        self._toolchain = toolchain
        self._child = self._new_child()
        self._exports: dict[bool, Export] = {}
        try:
            self._child.describe()
        except UnavailableError as error:
            place = f"in the toolchain {toolchain.name}" if toolchain else "here"
            raise InputError(f"{path.name} needs {self.framework}, which does not start {place}: {error}.") from None
        self.versions = self._child.labelled_versions()
        self.example: dict[str, Array] | None = None
        self.notes: list[str] = []
        self.labels: dict[str, str] = {}
        """Outputs, to the keys under which the model returns them."""

    def trace(self, feeds: Values, outputs_only: bool = False) -> Values | str:
        """The feeds and every tensor that the framework makes of them on the CPU, or why it rejected them."""
        reply = attempt(
            self.framework, lambda: self._host().trace(str(self._path), tensors.to_json(feeds), outputs_only)
        )
        return reply["failure"] if "failure" in reply else feeds | self._take(reply["values"])

    def export(self, optimize: bool = True) -> Export:
        if optimize not in self._exports:
            reply = attempt("The exporter", lambda: self._host().export(str(self._path), optimize))
            self._exports[optimize] = self._export(reply)
        return self._exports[optimize]

    def save_excerpt(self, nodes: Sequence[str], traced: Values, folder: Path) -> bool:
        """These nodes as a model, with its inputs and outputs. False where they make none."""
        try:
            made = self._host().excerpt(str(self._path), list(nodes), tensors.to_json(traced))
        except (CrashError, UnavailableError):
            return False
        if made is None:
            return False
        folder.mkdir(parents=True, exist_ok=True)
        for file in sorted(self._inside(made).iterdir()):
            shutil.move(self._inside(str(file)), folder / file.name)
        return True

    def _describe(self, reply: Description) -> None:
        """Take in what the host says of the model."""
        name = self._path.name
        limits.check_nodes(name, len(reply["nodes"]))
        if not reply["outputs"]:
            raise InputError(
                f"{name} returns no tensor, so there is nothing to check. Export a model that returns one."
            )
        nodes = [_node(entry, index) for index, entry in enumerate(reply["nodes"])]
        self.graph = Graph(nodes, [_input(entry, name) for entry in reply["inputs"]], reply["outputs"], path=self._path)
        self.graph.empty = {name for entry in reply["nodes"] for name in entry.get("empty", ())}
        for node in nodes:
            node.random = node.name in reply["random"]
        self.notes += reply.get("notes", [])
        self.labels = reply.get("labels", {})

    def _new_child(self) -> Child:
        return self._space.child(f"{self.package}.host", self.package.rpartition(".")[2], True, self._toolchain)

    def _host(self) -> SourceCommands:
        return self._child.ask(SourceCommands, SECONDS)

    def _load(self) -> Description | Refused | Failed:
        return attempt("it", lambda: self._host().load(str(self._path)))

    def _export(self, reply: Exported | Failed) -> Export:
        if "failure" in reply:
            return Export(None, reply["failure"], unsupported=reply.get("unsupported", {}))
        return Export(
            self._inside(reply["path"]),
            inputs=reply["inputs"],
            outputs=[(tensor, name) for tensor, name in reply["outputs"]],
            tensors=reply["tensors"],
            origins=reply["origins"],
            unsupported=reply["unsupported"],
        )

    def _take(self, message: Stored) -> Values:
        return tensors.from_json(message, owned_in=self._child.folder)

    def _inside(self, name: str) -> Path:
        path = Path(name).resolve()
        if not path.is_relative_to(self._child.folder):
            raise ValueError(f"a child process named a file outside its folder: {name}")
        return path


def attempt(subject: str, command: Callable[[], Reply]) -> Reply | Failed:
    """A crash is one more kind of failure."""
    try:
        return command()
    except CrashError as error:
        return Failed(failure=f"{subject} {error}")


def _input(entry: InputEntry, file: str) -> Input:
    dims = tuple(dim if isinstance(dim, int) else Axis(**dim) for dim in entry["dims"])
    value = Input(entry["name"], tensors.dtype_named(entry["dtype"]), dims)
    sizes = [dim if isinstance(dim, int) else dim.size(max(dim.low, 1)) for dim in dims]
    limits.check_tensor(f"The input {value.name} of {file}", sizes, value.dtype.itemsize)
    return value


def _node(entry: NodeEntry, index: int) -> Node:
    return Node(
        entry["name"],
        entry["op"],
        tuple(entry["inputs"]),
        tuple(entry["outputs"]),
        index,
        module=entry.get("module", ""),
        source=entry.get("source", ""),
        condition=entry.get("condition", ""),
        arguments=entry.get("arguments", ""),
    )
