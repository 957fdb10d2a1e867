"""Writes the nodes that are to stand in for one node, at the opset of its model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import defs, helper, numpy_helper, shape_inference

from opblame.converters.backend import Array
from opblame.verifier.fixing.editing import Names, Patch, renamed
from opblame.verifier.graph.structure import DType, Graph, Node

Size: TypeAlias = "int | Value"
"""A dynamic one is an int64 vector of one element."""
Operand: TypeAlias = "Value | Array | float | Sequence[int]"

MOST_ELEMENTS = 2**22
"""Of a table that a rewrite adds, or of a tensor that it makes larger than the node's own."""
MOST_NODES = 4000
SMALL = 64


class UnfitError(Exception):
    """The identity does not hold here, or can't be written at this opset."""


def require(condition: object) -> None:
    if not condition:
        raise UnfitError


class Facts(Protocol):
    """What holds of a graph's tensors for every input that it declares."""

    graph: Graph

    def type_of(self, name: str) -> onnx.TypeProto: ...

    def constant(self, name: str) -> Array | None: ...

    def declared_rank(self, name: str) -> int | None: ...


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. Python's operators write nodes, in which a number takes the type of the other operand."""

    b: "Builder"
    name: str
    type: onnx.TypeProto

    __array_ufunc__ = None

    @property
    def dtype(self) -> DType:
        require(self.type.tensor_type.elem_type)
        return helper.tensor_dtype_to_np_dtype(self.type.tensor_type.elem_type)

    @property
    def dims(self) -> list[int | None]:
        require(self.type.tensor_type.HasField("shape"))
        return [dim.dim_value if dim.HasField("dim_value") else None for dim in self.type.tensor_type.shape.dim]

    @property
    def rank(self) -> int:
        return len(self.dims)

    def fixed(self, axis: int) -> int:
        """The length of an axis, which must not be dynamic."""
        require(-self.rank <= axis < self.rank)
        if (size := self.dims[axis]) is None:
            raise UnfitError
        return size

    @property
    def shape(self) -> list[int]:
        return [self.fixed(axis) for axis in range(self.rank)]

    def size(self, axis: int) -> Size:
        size = self.dims[axis]
        return self.b.Gather(self.b.Shape(self), np.array([axis % self.rank])) if size is None else size

    @property
    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    @property
    def known(self) -> Array | None:
        """Its value, if that is the same for every input."""
        return self.b.value_of(self.name)

    @property
    def array(self) -> Array:
        if (array := self.known) is None:
            raise UnfitError
        return array

    @property
    def maker(self) -> Node | None:
        return self.b.facts.graph.producer.get(self.name)

    def to(self, dtype: DTypeLike) -> "Value":
        if self.dtype == np.dtype(dtype):
            return self
        return self.b.Cast(self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *sizes: Size) -> "Value":
        is_plain = all(isinstance(size, int) and size for size in sizes) or -1 in sizes or self.b.opset < 14
        made = self.b.Reshape(self, self.b.vector(sizes), **({} if is_plain else {"allowzero": 1}))
        return made.shaped(size if isinstance(size, int) and size >= 0 else None for size in sizes)

    def shaped(self, dims: Iterable[int | None]) -> "Value":
        """The same, with sizes that shape inference may have lost."""
        dims = list(dims)
        if self.type.tensor_type.HasField("shape") and len(dims) == self.rank:
            dims = [old if new is None else new for old, new in zip(self.dims, dims, strict=True)]
        return Value(self.b, self.name, helper.make_tensor_type_proto(self.type.tensor_type.elem_type, dims))

    def expand(self, *sizes: Size) -> "Value":
        made = self.b.Expand(self, self.b.vector(sizes))
        return made.shaped(size if isinstance(size, int) and size != 1 else None for size in sizes)

    def transpose(self, *order: int) -> "Value":
        return self if list(order) == sorted(order) else self.b.Transpose(self, perm=list(order))

    def move(self, source: int, destination: int) -> "Value":
        order = [axis for axis in range(self.rank) if axis != source % self.rank]
        order.insert(destination % self.rank, source % self.rank)
        return self.transpose(*order)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.b.Unsqueeze(self, axes=sorted(axis % (self.rank + len(axes)) for axis in axes)) if axes else self

    def squeeze(self, *axes: int) -> "Value":
        return self.b.Squeeze(self, axes=sorted(axis % self.rank for axis in axes)) if axes else self

    def cut(self, axis: int, start: Size, end: "Size | None" = None, step: int = 1) -> "Value":
        starts, ends = (
            [each] if isinstance(each, int) else each for each in (start, 2**31 - 1 if end is None else end)
        )
        steps = {} if step == 1 else {"steps": [step]}
        made = self.b.Slice(self, starts=starts, ends=ends, axes=[axis % self.rank], **steps)
        return made.shaped(None if at == axis % self.rank else size for at, size in enumerate(self.dims))

    def take(self, axis: int, indices: "Operand") -> "Value":
        return self.b.Gather(self, self.b.operand(indices, np.dtype(np.int64)), axis=axis % self.rank)

    def reduce(self, op: str, *axes: int, keepdims: int = 0) -> "Value":
        return self.b.op(f"Reduce{op}", self, axes=[axis % self.rank for axis in axes], keepdims=keepdims)

    def sum(self, *axes: int, keepdims: int = 0) -> "Value":
        return self.reduce("Sum", *axes, keepdims=keepdims) if axes else self

    def equals(self, other: "Operand") -> "Value":
        return self.b.Equal(self, other)

    def __add__(self, other: "Operand") -> "Value":
        return self.b.Add(self, other)

    def __radd__(self, other: "Operand") -> "Value":
        return self.b.Add(other, self)

    def __sub__(self, other: "Operand") -> "Value":
        return self.b.Sub(self, other)

    def __rsub__(self, other: "Operand") -> "Value":
        return self.b.Sub(other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return self.b.Mul(self, other)

    def __rmul__(self, other: "Operand") -> "Value":
        return self.b.Mul(other, self)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.b.Div(self, other)

    def __rtruediv__(self, other: "Operand") -> "Value":
        return self.b.Div(other, self)

    def __floordiv__(self, other: "Operand") -> "Value":
        """For integers that are not negative."""
        return self.b.Div(self, other)

    def __matmul__(self, other: "Operand") -> "Value":
        return self.b.MatMul(self, other)

    def __neg__(self) -> "Value":
        return self.b.Neg(self)

    def __lt__(self, other: "Operand") -> "Value":
        return self.b.Less(self, other)

    def __gt__(self, other: "Operand") -> "Value":
        return self.b.Greater(self, other)

    def __and__(self, other: "Operand") -> "Value":
        return self.b.And(self, other)

    def __or__(self, other: "Operand") -> "Value":
        return self.b.Or(self, other)

    def __invert__(self) -> "Value":
        return self.b.Not(self)


class Builder:
    """`b.Add(x, 1)` writes a node. A keyword is an attribute or an input, whichever the opset makes of it."""

    def __init__(self, facts: Facts, node: Node, names: Names) -> None:
        self.facts, self.node, self.names = facts, node, names
        self.imports = facts.graph.shell.opset_import
        self.opset: int = next((each.version for each in self.imports if each.domain in ("", "ai.onnx")), 0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, onnx.TensorProto] = {}
        self.inputs = [self.tensor(name) if name else None for name in node.proto.input]
        self.outputs = [self.tensor(name) if name else None for name in node.proto.output]
        """As the node gives them, for their types and values."""

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.op, op)

    def tensor(self, name: str) -> Value:
        return Value(self, name, self.facts.type_of(name))

    @property
    def result(self) -> Value:
        return self.tensor(self.node.outputs[0])

    def wants(self, position: int) -> bool:
        """Whether anything reads that output of the node."""
        graph, name = self.facts.graph, "".join(self.node.proto.output[position : position + 1])
        return bool(name) and (name in graph.outputs or bool(graph.consumers[name]))

    def schema(self, op: str, domain: str = "") -> defs.OpSchema:
        version = next((each.version for each in self.imports if domain and each.domain == domain), self.opset)
        try:
            return defs.get_schema(op, version, "" if domain == "ai.onnx" else domain)
        except defs.SchemaError:
            raise UnfitError from None

    def value_of(self, name: str) -> Array | None:
        return numpy_helper.to_array(self.weights[name]) if name in self.weights else self.facts.constant(name)

    def fresh(self, label: str) -> str:
        return self.names.fresh(f"{self.node.name}/{label}")

    def constant(self, value: object, dtype: DTypeLike | None = None) -> Value:
        with np.errstate(all="ignore"):
            array = np.asarray(value) if dtype is None else np.asarray(value).astype(dtype)
        weight = numpy_helper.from_array(
            array.astype(object) if array.dtype.kind == "U" else array, self.fresh("const")
        )
        self.weights[weight.name] = weight
        return Value(self, weight.name, helper.make_tensor_type_proto(weight.data_type, array.shape))

    def operand(self, value: Operand, dtype: DType | None) -> Value:
        return value if isinstance(value, Value) else self.constant(value, dtype)

    def vector(self, sizes: Sequence[Size]) -> Value:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes, np.int64)
        return self.concat([self.constant([size], np.int64) if isinstance(size, int) else size for size in sizes], 0)

    def scalar(self, size: Size) -> Value:
        return self.constant(size, np.int64) if isinstance(size, int) else size.squeeze(0)

    def arange(self, size: Size) -> Value:
        if isinstance(size, int):
            return self.constant(np.arange(size), np.int64)
        return self.Range(0, self.scalar(size), 1).shaped([None])

    def full(self, sizes: Sequence[Size], value: float, dtype: DTypeLike) -> Value:
        return self.constant(value, dtype).expand(*sizes)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=axis % parts[0].rank)

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        return self.concat([part.unsqueeze(axis) for part in parts], axis)

    def op(self, op: str, *inputs: "Operand | None", **named: Any) -> Value:
        return self.several(op, 1, *inputs, **named)[0]

    def several(self, op: str, outputs: int, *inputs: "Operand | None", **named: Any) -> list[Value]:
        schema, operands = self.schema(op), list(inputs)
        formals = [formal.name for formal in schema.inputs]
        named = {key: value for key, value in named.items() if value is not None}
        for key in [key for key in named if key not in schema.attributes]:
            require(key in formals)
            operands += [None] * (formals.index(key) + 1 - len(operands))
            operands[formals.index(key)] = named.pop(key)
        require(not any(isinstance(value, Value) for value in named.values()))
        kinds = [schema.inputs[min(at, len(formals) - 1)].type_str for at in range(len(operands))]
        bound = {kind: each.dtype for kind, each in zip(kinds, operands, strict=True) if isinstance(each, Value)}
        bound["tensor(float)"] = np.dtype(np.float32)
        values = [
            None if each is None else self.operand(each, bound.get(kind))
            for kind, each in zip(kinds, operands, strict=True)
        ]
        proto = onnx.NodeProto(op_type=op)
        proto.attribute.extend(
            helper.make_attribute(key, value, attr_type=schema.attributes[key].type.value)  # type: ignore[attr-defined]
            for key, value in sorted(named.items())
        )
        return self.emit(proto, values, outputs)

    def again(self, *inputs: Value | None, **changes: Any) -> list[Value]:
        """The node's own op on these inputs. An attribute that is changed to None is left out."""
        old = self.node.proto
        proto = onnx.NodeProto(op_type=old.op_type, domain=old.domain, overload=old.overload)
        proto.attribute.extend(each for each in old.attribute if each.name not in changes)
        proto.attribute.extend(helper.make_attribute(key, each) for key, each in changes.items() if each is not None)
        return self.emit(proto, inputs, len(old.output))

    def emit(self, proto: onnx.NodeProto, inputs: Sequence[Value | None], outputs: int) -> list[Value]:
        require(len(self.nodes) < MOST_NODES)
        proto.name = self.fresh(proto.op_type)
        proto.input[:] = [value.name if value else "" for value in inputs]
        while proto.input and not proto.input[-1]:
            proto.input.pop()
        proto.output[:] = [self.names.fresh(f"{proto.name}_output_{at}") for at in range(outputs)]
        types = self._infer(proto, [value for value in inputs if value])
        self.nodes.append(proto)
        return [Value(self, name, types.get(name, onnx.TypeProto())) for name in proto.output]

    def _infer(self, proto: onnx.NodeProto, inputs: list[Value]) -> dict[str, onnx.TypeProto]:
        """This also refuses a type that ONNX does not allow there."""
        has_bodies = any(each.HasField("g") for each in proto.attribute)
        if has_bodies or proto.domain not in ("", "ai.onnx") or not defs.has(proto.op_type):
            own = self.outputs if proto.op_type == self.node.op else []
            return {name: value.type for name, value in zip(proto.output, own, strict=False) if value}
        if not all(value.type.WhichOneof("value") for value in inputs):
            return {}
        data = {}
        for value in inputs:
            dims = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            if len(dims) < 2 and sum(dims) <= SMALL and (array := value.known) is not None and array.dtype.kind != "U":
                data[value.name] = numpy_helper.from_array(array, value.name)
        schema, bare = self.schema(proto.op_type), onnx.NodeProto(op_type=proto.op_type)
        bare.input.extend(proto.input)
        bare.output.extend(proto.output)
        bare.attribute.extend(each for each in proto.attribute if each.name in schema.attributes)
        try:
            types = {value.name: value.type for value in inputs} | {"": onnx.TypeProto()}
            return shape_inference.infer_node_outputs(schema, bare, types, data, opset_imports=list(self.imports))
        except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
            raise UnfitError(str(error)) from None

    def patch(self, results: Sequence[Value | None], rewrite: str) -> Patch:
        """With these in the place of the node's outputs."""
        given = dict(zip(self.node.proto.output, results, strict=False))
        require(all(given.get(name) for at, name in enumerate(self.node.proto.output) if self.wants(at)))
        made = {name for node in self.nodes for name in node.output}
        names: dict[str, str] = {}
        for name, value in given.items():
            if name and value:
                is_free = value.name in made and value.name not in names
                names[value.name if is_free else self.Identity(value).name] = name
        nodes = [renamed(node, names) for node in self.nodes]
        if len(heirs := [node for node in nodes if node.op_type == self.node.op]) == 1:
            heirs[0].name, heirs[0].doc_string = self.node.proto.name, self.node.proto.doc_string
            heirs[0].metadata_props.extend(self.node.proto.metadata_props)
        return Patch(nodes, list(self.weights.values()), (rewrite,))
