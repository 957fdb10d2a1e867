"""Follows an input's values through a graph, into subgraphs and local functions too."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, shape_inference

from opblame.converters.backend import Array
from opblame.converters.onnx_nodes import nested, subgraphs
from opblame.verifier.graph import ops
from opblame.verifier.graph.structure import Graph
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.inputs.declared import Shapes

Dims = tuple[int | None, ...]

SAME_LAYOUT = {"Identity", "Cast", "CastLike", "Dropout"}
KEEPS_VALUES = (
    ops.RESHAPING
    | SAME_LAYOUT
    | {"Gather", "GatherElements", "GatherND", "Pad", "Compress", "ReduceMax", "ReduceMin", "MaxPool", "Trilu"}
)
KEEPS_SIGN = {"Tanh", "Sin", "Atan", "Erf", "LeakyRelu", "Floor", "Ceil", "Round", "AveragePool", "GlobalAveragePool"}
SUMS = {"ReduceSum", "ReduceMean", "ReduceProd", "CumSum", "Sum", "Mean", "MatMul"}
BOUNDS = {"Abs", "Relu", "Clip", "Max", "Min"}
ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
COMPARISONS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"}
FORGETS_MAGNITUDE = COMPARISONS | ops.READS_SHAPE_ONLY | {"ArgMax", "ArgMin", "NonZero"}
MOST_VISITS = 4
"""Of one tensor. Paths that part and join again would otherwise multiply."""
LARGEST_CONSTANT = 4096
ONNX_ERRORS = (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


@dataclass(frozen=True)
class Trail:
    """How a tensor came from an input. Its elements are near `scale * x + shift`."""

    scale: float = 1
    shift: float = 0
    moved: bool = False
    """Its elements are no longer where they were in the input."""
    mixed: bool = False
    """Other values were added or multiplied in, so the formula is only a guess."""
    bounded: bool = False
    """It passed an op that may have made any value valid."""

    def back(self, value: float) -> float:
        return (value - self.shift) / self.scale

    @property
    def untouched(self) -> bool:
        return self == Trail()


@dataclass(frozen=True)
class Use:
    """A node that reads values of an input, and at which of its positions."""

    node: onnx.NodeProto
    position: int
    trail: Trail

    @property
    def op(self) -> str:
        return str(self.node.op_type)

    def operand(self, position: int) -> str:
        return str(self.node.input[position]) if position < len(self.node.input) else ""

    @property
    def other(self) -> str:
        """The other operand of a binary op."""
        return self.operand(1 if self.position == 0 else 0)

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (a for a in self.node.attribute if a.name == name and not a.ref_attr_name)
        return next(map(helper.get_attribute_value, found), default)


class Flow:
    def __init__(self, graph: Graph, folder: Path) -> None:
        self._graph, self._folder = graph, folder
        self._weights = dict(graph.weights)
        self._nodes = [node.proto for node in graph.nodes]
        self._shell = graph.shell
        self._inferred: tuple[Shapes, dict[str, onnx.TypeProto]] | None = None
        self._uses: dict[str, list[Use]] = {}
        if graph.shell.functions:
            with suppress(*ONNX_ERRORS):
                inlined = inliner.inline_local_functions(self._model({}))
                self._nodes = list(inlined.graph.node)
                self._shell = onnx.ModelProto(ir_version=inlined.ir_version, opset_import=inlined.opset_import)
        self.producer: dict[str, onnx.NodeProto] = {}
        self.readers: defaultdict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self._aliases: defaultdict[str, list[str]] = defaultdict(list)
        for outer in self._nodes:
            for node in nested(outer):
                self._index(node)
        self.ops = {node.op_type for node in self.producer.values()}

    def _index(self, node: onnx.NodeProto) -> None:
        self.producer.update(dict.fromkeys(node.output, node))
        for position, name in enumerate(node.input):
            self.readers[name].append((node, position))
        if node.op_type == "Constant" and node.attribute and node.output and not node.attribute[0].ref_attr_name:
            value = helper.get_attribute_value(node.attribute[0])
            if isinstance(value, int | float):
                value = onnx.numpy_helper.from_array(np.array(value))
            if isinstance(value, onnx.TensorProto):
                self._weights[node.output[0]] = value
        for body in subgraphs(node):
            self._weights.update((weight.name, weight) for weight in body.initializer)
            # A Loop's trip count and condition are not passed on, so both lists line up at their ends.
            skip = 2 if node.op_type == "Loop" else 0
            for name, inner in zip(reversed(node.input[skip:]), reversed(body.input), strict=False):
                self._aliases[name].append(inner.name)
            for inner, name in zip(reversed(body.output), reversed(node.output), strict=False):
                self._aliases[inner.name].append(name)

    def uses(self, name: str) -> list[Use]:
        """Nearest first."""
        if name not in self._uses:
            self._uses[name] = list(self._follow(name))
        return self._uses[name]

    def uses_in_place(self, name: str) -> Iterator[Use]:
        """Those that have its axes as they are. They are few, where all uses of a cache may be half of the model."""
        return self._follow(name, in_place=True)

    def _follow(self, start: str, in_place: bool = False) -> Iterator[Use]:
        pending, seen = deque([(start, Trail())]), set()
        visits: Counter[str] = Counter()
        while pending:
            name, trail = step = pending.popleft()
            if step in seen or visits[name] >= MOST_VISITS or (in_place and trail.moved):
                continue
            seen.add(step)
            visits[name] += 1
            pending += [(alias, trail) for alias in self._aliases.get(name, ())]
            for node, position in self.readers.get(name, ()):
                yield (use := Use(node, position, trail))
                if (onward := self._through(use)) and onward.scale and math.isfinite(onward.scale + onward.shift):
                    pending += [(output, onward) for output in node.output[: None if use.op == "Split" else 1]]

    def _through(self, use: Use) -> Trail | None:
        """The trail of the node's result; None where that says nothing of the input any more."""
        op, trail, first = use.op, use.trail, use.position == 0
        if op == "Cast" and use.attribute("to") == onnx.TensorProto.BOOL:
            return None
        if (first and (op in SAME_LAYOUT or op in KEEPS_SIGN)) or (op == "Where" and not first):
            return trail
        if (first and op in KEEPS_VALUES) or op == "Concat":
            return replace(trail, moved=True)
        if op in BOUNDS and (first or op != "Clip"):
            return replace(trail, bounded=True)
        if op in SUMS and (first or op in ("Sum", "Mean", "MatMul")):
            return replace(trail, moved=True, mixed=True)
        if op == "Neg":
            return replace(trail, scale=-trail.scale, shift=-trail.shift)
        if op not in ARITHMETIC or use.other == use.operand(use.position):
            return None
        if op == "Sub" and not first:
            trail = replace(trail, scale=-trail.scale, shift=-trail.shift)
        number = self.number(use.other)
        if number is None or (op == "Div" and not first):
            return replace(trail, mixed=True)
        if op in ("Add", "Sub"):
            return replace(trail, shift=trail.shift + (-number if op == "Sub" and first else number))
        factor = 1 / number if op == "Div" and number else number
        return replace(trail, scale=trail.scale * factor, shift=trail.shift * factor)

    def sizes_set_by(self, start: str) -> set[str]:
        """The operands that set a size, and that large values of this tensor could make large by any route."""
        pending, seen, sizes = [start], {start}, set[str]()
        while pending:
            name = pending.pop()
            onward = set(self._aliases.get(name, ()))
            for node, position in self.readers.get(name, ()):
                if sets_size(node.op_type, position):
                    sizes.add(name)
                elif node.op_type not in FORGETS_MAGNITUDE:
                    onward.update(filter(None, node.output))
            pending += onward - seen
            seen |= onward
        return sizes

    def origin(self, name: str) -> str:
        """The tensor that this one is a cast or a reshaping of."""
        for _ in self.producer:
            node = self.producer.get(name)
            if not node or node.op_type not in SAME_LAYOUT | {"Reshape", "Unsqueeze", "Squeeze", "Expand"}:
                break
            name = node.input[0] if node.input else ""
        return name

    def is_constant(self, name: str) -> bool:
        return name in self._graph.constant or self.origin(name) in self._weights

    def constant(self, name: str) -> Array | None:
        """The elements of a small constant."""
        weight = self._weights.get(self.origin(name))
        if weight is None or weight.data_type == weight.STRING or not 0 < math.prod(weight.dims) <= LARGEST_CONSTANT:
            return None
        return np.real(weight_array(weight, self._folder)).astype(np.float64).ravel()

    def number(self, name: str) -> float | None:
        """The value of a constant whose elements are all the same."""
        values = self.constant(name)
        return float(values[0]) if values is not None and (values == values[0]).all() else None

    def dims(self, name: str, shapes: Shapes | None = None) -> Dims | None:
        """What is known of a tensor's shape, given the `shapes` of the model's inputs."""
        if name in self._weights:
            return tuple(self._weights[name].dims)
        if shapes and name in shapes:
            return shapes[name]
        dims = _dims(self._graph.types.get(name))
        if shapes and (dims is None or None in dims):
            if not self._inferred or self._inferred[0] != shapes:
                self._inferred = (shapes, self._infer(shapes))
            return _dims(self._inferred[1].get(name)) or dims
        return dims

    def _infer(self, shapes: Shapes) -> dict[str, onnx.TypeProto]:
        try:
            top = shape_inference.infer_shapes(self._model(shapes), data_prop=True).graph
        except ONNX_ERRORS:
            return {}
        bodies = [top, *(body for outer in top.node for node in nested(outer) for body in subgraphs(node))]
        return {value.name: value.type for body in bodies for value in [*body.input, *body.value_info, *body.output]}

    def _model(self, shapes: Shapes) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._shell)
        model.ir_version = max(model.ir_version, 4)
        model.graph.node.extend(self._nodes)
        model.graph.initializer.extend(self._graph.weights.values())
        for declared in self._graph.inputs:
            element_type = helper.np_dtype_to_tensor_dtype(declared.dtype)
            shape: Sequence[int] | None = shapes.get(declared.name)
            model.graph.input.append(helper.make_tensor_value_info(declared.name, element_type, shape))
        return model


def sets_size(op: str, position: int) -> bool:
    return position in ops.SHAPE_OPERANDS.get(op, ()) or (op, position) == ("Loop", 0)


def _dims(declared: onnx.TypeProto | None) -> Dims | None:
    if declared is None or not declared.tensor_type.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in declared.tensor_type.shape.dim)
