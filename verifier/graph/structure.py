"""A model as nodes joined by named tensors, and graphs inside nodes. Programs leave the ONNX parts empty."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from opblame.converters import packing
from opblame.converters.backend import Array
from opblame.converters.onnx_nodes import subgraphs
from opblame.converters.sharing import Shared
from opblame.verifier.graph import ops
from opblame.verifier.graph.value_types import Wrapper, unwrap

DType = np.dtype[Any]
BRANCHES = {True: "then_branch", False: "else_branch"}


@dataclass(frozen=True)
class Axis:
    """A dynamic axis, whose size is `scale * symbol + shift`. The symbol lies in `low..high`."""

    symbol: str
    scale: int = 1
    shift: int = 0
    low: int = 0
    high: int | None = None

    def size(self, value: int) -> int:
        return self.scale * value + self.shift

    def allows(self, value: int) -> bool:
        return value >= self.low and (self.high is None or value <= self.high)


@dataclass(frozen=True)
class Input:
    name: str
    dtype: DType
    dims: tuple[int | Axis, ...] | None
    """None where even the rank is not declared."""
    wrappers: tuple[Wrapper, ...] = ()
    """What holds the tensors that `dtype` and `dims` describe, outermost first."""
    text_keys: bool = False
    """Of a map. Otherwise its keys are integers."""
    default: Callable[[], Array] | None = field(default=None, compare=False, repr=False)
    """Reads the initializer of its name."""

    def describe(self) -> str:
        dims = ["..."] if self.dims is None else [d.symbol if isinstance(d, Axis) else str(d) for d in self.dims]
        words = {"sequence": "sequence of ", "optional": "optional "}
        around = "".join(
            words.get(each, f"map of {'string' if self.text_keys else 'int64'} to ") for each in self.wrappers
        )
        text = f"{self.name}: {around}{'string' if self.dtype.kind == 'O' else self.dtype.name}[{','.join(dims)}]"
        return text if self.default is None else f"{text} (has a default)"


@dataclass(eq=False)
class Node(Shared):
    name: str
    """Unique in its graph."""
    op: str
    inputs: tuple[str, ...]
    """Each tensor that it reads, once, including those that its subgraphs capture."""
    outputs: tuple[str, ...]
    index: int
    proto: onnx.NodeProto = field(default_factory=onnx.NodeProto, repr=False)
    key: str = ""
    """What a backend calls it when it runs the untouched file."""
    module: str = ""
    source: str = ""
    arguments: str = ""
    """A PyTorch op's, as `dim=1 keepdim=False`."""
    condition: str = ""
    """The tensor that picks one of its two branches, if it has such."""
    random: bool = False
    """Its framework says that it draws random numbers."""
    bodies: list["Body"] = field(default_factory=list, repr=False)
    body: "Body | None" = field(default=None, repr=False)
    """The one that it is in."""

    @property
    def path(self) -> str:
        """Unique in its model."""
        return f"{self.body.place}/{self.name}" if self.body else self.name

    @property
    def holders(self) -> list["Node"]:
        """The nodes that it is inside of, outermost first."""
        return [*self.body.holder.holders, self.body.holder] if self.body else []

    @property
    def position(self) -> tuple[int, ...]:
        if not self.body:
            return (self.index,)
        return (*self.body.holder.position, self.body.holder.bodies.index(self.body), self.index)

    @cached_property
    def may_draw(self) -> bool:
        """Whether it draws random numbers on some inputs."""
        own = self.random or self.op in ops.RANDOM or (self.op == "Dropout" and bool(self.operand(2)))
        return own or any(node.may_draw for body in self.bodies for node in body.nodes)

    @property
    def is_standard(self) -> bool:
        """Whether ONNX defines its op, and not one runtime."""
        return self.proto.domain in ("", "ai.onnx", "ai.onnx.ml")

    def branch(self, condition: bool) -> "Body":
        return next(body for body in self.bodies if body.name == BRANCHES[condition])

    def attribute(self, name: str, default: Any = None) -> Any:
        return next((helper.get_attribute_value(a) for a in self.proto.attribute if a.name == name), default)

    def operand(self, position: int) -> str:
        """The name of an input by its position; empty where it is left out."""
        return str(self.proto.input[position]) if position < len(self.proto.input) else ""

    @cached_property
    def slots(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Its inputs and its outputs by position, empty where one is left out. Reading a protobuf is slow."""
        return tuple(self.proto.input), tuple(self.proto.output)

    @cached_property
    def nameless(self) -> bytes:
        """Its op and attributes, as a NodeProto."""
        given = self.proto
        proto = onnx.NodeProto(op_type=self.op, domain=given.domain, overload=given.overload, attribute=given.attribute)
        return proto.SerializeToString()

    @cached_property
    def has_subgraphs(self) -> bool:
        return bool(subgraphs(self.proto))

    @cached_property
    def shape_operands(self) -> frozenset[str]:
        return frozenset(map(self.operand, ops.SHAPE_OPERANDS.get(self.op, ()))) - {""}


@dataclass(frozen=True)
class Piece(Shared):
    """Some nodes, in order, and the tensors to read from them."""

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.nodes, self.outputs))

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """What it reads from outside, weights included."""
        inner = {name for node in self.nodes for name in node.outputs}
        return tuple(dict.fromkeys(name for node in self.nodes for name in node.inputs if name not in inner))


@dataclass(eq=False)
class Graph(Shared):
    nodes: list[Node]
    """In topological order. Constant nodes are not among them; they count as weights."""
    inputs: list[Input]
    outputs: list[str]
    weights: dict[str, onnx.TensorProto] = field(default_factory=dict)
    """The large ones point into the workspace, so that every derived model shares them."""
    shell: onnx.ModelProto = field(default_factory=onnx.ModelProto)
    """Opsets, IR version and local functions, with no graph."""
    types: dict[str, onnx.TypeProto] = field(default_factory=dict)
    """As far as shape inference knows them."""
    declared: dict[str, onnx.TypeProto] = field(default_factory=dict)
    """As the file gives them. They may be stale."""
    path: Path | None = None
    """The file, untouched."""
    mapped: Path | None = None
    """The same model with its weights in the workspace, where a runtime maps them and need not read them."""
    empty: set[str] = field(default_factory=set)
    """The tensors of a program that its framework knows to be empty for every input."""

    @property
    def is_onnx(self) -> bool:
        return bool(self.shell.opset_import)

    @property
    def is_dynamic(self) -> bool:
        return any(value.dims is None or any(isinstance(dim, Axis) for dim in value.dims) for value in self.inputs)

    @cached_property
    def producer(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    @cached_property
    def consumers(self) -> defaultdict[str, list[Node]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                consumers[name].append(node)
        return consumers

    @cached_property
    def constant(self) -> set[str]:
        """Weights, and what is derived from them alone."""
        return self._derived(())

    @cached_property
    def static(self) -> set[str]:
        """What is derived from weights and from the shapes of tensors alone."""
        return self._derived(ops.READS_SHAPE_ONLY)

    def _derived(self, roots: Container[str]) -> set[str]:
        names = set(self.weights)
        for node in self.nodes:
            if node.op in roots or (names.issuperset(node.inputs) and not node.may_draw):
                names.update(node.outputs)
        return names

    @cached_property
    def live(self) -> set[Node]:
        """The nodes that an output depends on."""
        return set(self.closure(self.outputs, ()).nodes)

    @cached_property
    def weight_bytes(self) -> int:
        return sum(map(weight_size, self.weights.values()))

    @cached_property
    def functions(self) -> dict[tuple[str, str, str], onnx.FunctionProto]:
        return {(function.domain, function.name, function.overload): function for function in self.shell.functions}

    @cached_property
    def dtypes(self) -> list[DType]:
        """Of each tensor whose type is known, at any depth."""
        own = (dtype for dtype in map(self.dtype, self.types) if dtype)
        return [*own, *(dtype for node in self.nodes for body in node.bodies for dtype in body.dtypes)]

    def dtypes_at(self, node: Node) -> set[DType]:
        """Of what a node at any depth takes and gives."""
        return {dtype for dtype in map((node.body or self).dtype, (*node.inputs, *node.outputs)) if dtype}

    def dtype(self, name: str) -> DType | None:
        if name not in self._known_dtypes and name in self.types:
            number = self.types[name].tensor_type.elem_type
            self._known_dtypes[name] = helper.tensor_dtype_to_np_dtype(number) if number else None
        return self._known_dtypes.get(name)

    @cached_property
    def _known_dtypes(self) -> dict[str, DType | None]:
        """Reading a protobuf is slow."""
        return {}

    def weight_content(self, name: str) -> Hashable:
        """Equal for two small weights of the same type, shape and bits."""
        if name not in self._weight_contents:
            nameless = onnx.TensorProto()
            nameless.CopyFrom(self.weights[name])
            nameless.ClearField("name")
            self._weight_contents[name] = nameless.SerializeToString()
        return self._weight_contents[name]

    @cached_property
    def _weight_contents(self) -> dict[str, bytes]:
        return {}

    def is_tensor(self, name: str) -> bool:
        """False for sequences, maps and optionals."""
        if self._known_dtypes.get(name) is not None:
            return True
        return name not in self.types or self.types[name].WhichOneof("value") in ("tensor_type", None)

    def can_cut(self, name: str) -> bool:
        """False for a sequence of a type that numpy lacks, which no runtime hands over."""
        element = 0 if self.is_tensor(name) else unwrap(self.types[name])[2].tensor_type.elem_type
        return not element or packing.is_native(helper.tensor_dtype_to_np_dtype(element))

    def closure(self, outputs: Iterable[str], known: Container[str], but: Container[str] = ()) -> Piece:
        """The nodes that compute `outputs` from the `known` tensors, `but` for some."""
        outputs = tuple(outputs)
        found = {self.producer[name] for name in outputs if name in self.producer}
        pending = list(found)
        while pending:
            for name in pending.pop().inputs:
                if (name not in known or name in but) and (node := self.producer.get(name)) and node not in found:
                    found.add(node)
                    pending.append(node)
        return Piece(in_order(found), outputs)

    def units(self, known: Container[str]) -> list[Piece]:
        """The graph cut at every `known` tensor: one piece for each node that makes one."""
        wanted = ([name for name in node.outputs if name in known] for node in self.nodes)
        return [self.closure(names, known) for names in wanted if names]

    def stretches(self, weight_bytes: int) -> Iterator[Piece]:
        """The live nodes in order, cut where they have read so many bytes of weights."""
        nodes, size, start = in_order(self.live), 0, 0
        for end, node in enumerate(nodes, 1):
            size += sum(weight_size(self.weights[name]) for name in node.inputs if name in self.weights)
            if size >= weight_bytes or end == len(nodes):
                needed = {*self.outputs, *(name for later in nodes[end:] for name in later.inputs)}
                outputs = tuple(name for each in nodes[start:end] for name in each.outputs if name in needed)
                if end == len(nodes) or all(map(self.can_cut, outputs)):
                    yield Piece(nodes[start:end], outputs)
                    size, start = 0, end

    def tainted(self, nodes: Iterable[Node]) -> set[str]:
        """The tensors that these nodes make or have a part in."""
        nodes = set(nodes)
        return {name for node in nodes | self.descendants(nodes) for name in node.outputs}

    def descendants(self, nodes: Iterable[Node]) -> set[Node]:
        found: set[Node] = set()
        pending = list(nodes)
        while pending:
            fresh = {node for name in pending.pop().outputs for node in self.consumers[name]} - found
            found |= fresh
            pending += fresh
        return found


@dataclass(eq=False, kw_only=True)
class Body(Graph):
    """A graph inside a node. What it captures counts among its inputs, so that it can be run on its own."""

    name: str
    """Of the attribute that holds it."""
    holder: Node
    outer: Graph
    formals: list[str]
    """The inputs that its holder sets, such as a loop's counter and carried values."""
    passed: dict[str, str]
    """Its other inputs and weights, to their names in the outer graph."""

    @property
    def place(self) -> str:
        """What the paths of its nodes begin with."""
        return f"{self.holder.path}/{self.name}" if len(self.holder.bodies) > 1 else self.holder.path


def with_inner(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those in their bodies at any depth."""
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from with_inner(body.nodes)


def in_order(nodes: Iterable[Node]) -> tuple[Node, ...]:
    return tuple(sorted(set(nodes), key=attrgetter("position")))


def weight_size(weight: onnx.TensorProto) -> int:
    if not weight.data_location:
        return 0
    return next((int(entry.value) for entry in weight.external_data if entry.key == "length"), 0)
