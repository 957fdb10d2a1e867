"""Makes one ONNX model of several pieces of a graph, each cut off from the rest and from the others."""

import re
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from opblame.converters.backend import Array
from opblame.converters.onnx_nodes import rename_captured
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.graph.bodies import functions_called
from opblame.verifier.graph.structure import DType, Graph, Node, Piece, in_order
from opblame.verifier.graph.value_types import type_of, without_shapes
from opblame.verifier.graph.weights import as_weight

PIECE_MARK = re.compile(r"@piece(\d+)")

Adapter = Callable[["Extraction", onnx.NodeProto, Node, Mapping[str, str]], None]
"""Adds a node with no bodies to an extraction, with whatever should surround it. The mapping gives the old names."""


def mark(name: str, piece: int, of: int) -> str:
    return f"{name}@piece{piece}" if of > 1 else name


@dataclass
class Extraction:
    graph: Graph
    values: Mapping[str, Tensor]
    """The tensors to feed, by the graph's names."""
    folder: Path
    dynamic: bool = False
    """Declare the graph's own dynamic axes, and not the sizes at hand."""
    padded: bool = False
    """Negate inputs and outputs twice. Optimisers leave alone a node that touches a graph's inputs or outputs."""

    def __post_init__(self) -> None:
        self.model = onnx.ModelProto()
        self.model.CopyFrom(self.graph.shell)
        self.model.ir_version = max(self.model.ir_version, 4)  # Before that, every weight had to be an input too.
        self.model.graph.name = "opblame"
        self.feeds: Values = {}
        self._weights: set[str] = set()
        self.root = self
        """The extraction that holds this one, if it is of a body."""
        self._numbers = count()

    def add_pieces(self, pieces: Sequence[Piece], adapter: Adapter | None = None) -> "Extraction":
        for number, piece in enumerate(pieces):
            self._add_piece(piece, mark("", number, len(pieces)), adapter)
        # A runtime may refuse a model for a function that nothing calls.
        del self.model.functions[:]
        self.model.functions.extend(functions_called(self.graph, self.model.graph.node) if self.graph.functions else ())
        return self

    def dtype(self, name: str) -> DType | None:
        """None for what is no tensor."""
        if self._container_type(name):
            return None
        return self.values[name].dtype if name in self.values else self.graph.dtype(name)

    def emit(self, op: str, inputs: Sequence[str], output: str = "", **attributes: int) -> str:
        """Add a node of our own."""
        output = output or f"opblame:{next(self._numbers)}"
        made = [helper.make_attribute(key, value) for key, value in attributes.items()]
        self.model.graph.node.add(op_type=op, input=inputs, output=[output], attribute=made)
        return output

    def constant(self, array: Array) -> str:
        name = f"opblame:{next(self._numbers)}"
        self.model.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _add_holder(self, proto: onnx.NodeProto, node: Node, outer: Mapping[str, str], adapter: Adapter) -> None:
        """Add a node with bodies, and apply the adapter to each node in them. A local function is inlined."""
        for body in node.bodies:
            inner, scope = copy(self), f"opblame:{next(self._numbers)}:"
            inner.graph, inner.values = body, {}
            graph = next((each.g for each in proto.attribute if each.name == body.name and each.HasField("g")), None)
            inner.model = self.model if graph is None else onnx.ModelProto()
            names = {name: scope + name for name in (*body.formals, *body.weights, *body.producer)}
            names |= {name: outer[given] for name, given in body.passed.items()}
            for name in body.weights.keys() - body.passed.keys():
                inner.model.graph.initializer.append(body.weights[name])
                inner.model.graph.initializer[-1].name = names[name]
            inner._add_nodes(in_order(body.live), names, scope, adapter)
            if graph is None:
                known = {entry.domain for entry in self.root.model.opset_import}
                self.root.model.opset_import.extend(
                    each for each in body.shell.opset_import if each.domain not in known
                )
                for name, result in zip(body.outputs, filter(None, proto.output), strict=True):
                    self.emit("Identity", [names[name]], result)
                return
            made = inner.model.graph
            made.name = graph.name
            made.input.extend(
                helper.make_value_info(names[v.name], v.type) for v in graph.input if v.name in body.formals
            )
            pairs = zip(body.outputs, graph.output, strict=True)
            made.output.extend(helper.make_value_info(names[name], value.type) for name, value in pairs)
            graph.CopyFrom(made)
        self.model.graph.node.append(proto)

    def feed(self, name: str, tensor: Tensor, declared: onnx.TypeProto | None = None) -> str:
        if name not in self.feeds:
            self.feeds[name] = tensor
            self.model.graph.input.add(name=name, type=declared or _tensor_type(tensor.dtype, tensor.shape))
        return name

    def _add_piece(self, piece: Piece, suffix: str, adapter: Adapter | None) -> None:
        names = {name: name + suffix for node in piece.nodes for name in node.outputs}
        operands = {name for node in piece.nodes for name in node.shape_operands}
        for name in piece.inputs:
            frozen = name in operands and not self.dynamic
            if held := self._container_type(name):
                names[name] = self.feed(name + suffix, self.values[name], held)
            elif name in self.graph.constant or frozen:
                # Another piece may compute this very tensor, but under a name with a suffix.
                names[name] = self._add_weight(name)
            else:
                names[name] = self._pad(self.feed(name + suffix, self.values[name], self._declared(name)), name)
        results = {name: names[name] for name in piece.outputs}
        names |= {name: f"{result}:inner" for name, result in results.items() if self._pads(name)}
        self._add_nodes(piece.nodes, names, suffix, adapter)
        for name in piece.outputs:
            self._pad(names[name], name, results[name])
            output = self.model.graph.output.add(name=results[name])
            if dtype := self.dtype(name):
                output.type.tensor_type.elem_type = _element_type(dtype)
            elif held := self._container_type(name):
                output.type.CopyFrom(held)

    def _add_nodes(self, nodes: Sequence[Node], names: Mapping[str, str], suffix: str, adapter: Adapter | None) -> None:
        originals, made = {new: old for old, new in names.items()} if adapter else {}, self.model.graph.node
        for node in nodes:
            reads, gives = node.slots
            proto = (onnx.NodeProto if adapter else made.add)(
                name=node.name + suffix,
                input=[name and names[name] for name in reads],
                output=[name and names[name] for name in gives],
            )
            proto.MergeFromString(node.nameless)
            if adapter and node.bodies:
                self._add_holder(proto, node, names, adapter)
            elif adapter:
                adapter(self, proto, node, originals)
            elif node.has_subgraphs:
                rename_captured(proto, names.__getitem__)

    def _container_type(self, name: str) -> onnx.TypeProto | None:
        if not self.graph.is_tensor(name):
            return without_shapes(self.graph.types[name])
        value = self.values.get(name)
        return type_of(value.layout, _element_type(value.dtype)) if value and value.layout else None

    def _pads(self, name: str) -> bool:
        return self.padded and str(self.dtype(name)) in ("float32", "float64", "int32", "int64")

    def _pad(self, value: str, name: str, output: str = "") -> str:
        return self.emit("Neg", [self.emit("Neg", [value])], output) if self._pads(name) else value

    def _add_weight(self, name: str) -> str:
        if name not in self._weights:
            self._weights.add(name)
            weight = self.graph.weights.get(name) or as_weight(name, self.values[name], self.folder)
            self.model.graph.initializer.append(weight)
        return name

    def _declared(self, name: str) -> onnx.TypeProto | None:
        declared = self.graph.types.get(name) if self.dynamic else None
        return declared if declared and declared.tensor_type.HasField("shape") else None


@lru_cache(1024)
def _tensor_type(dtype: DType, shape: tuple[int, ...]) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(_element_type(dtype), shape)


def _element_type(dtype: DType) -> int:
    return onnx.TensorProto.STRING if dtype.kind == "U" else helper.np_dtype_to_tensor_dtype(dtype)
