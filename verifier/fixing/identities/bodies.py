"""Ops that are defined by other ops: functions, branches, loops and sequences."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from opblame.converters.onnx_nodes import nested, reads, rename_captured, subgraphs
from opblame.verifier.fixing.builder import Builder, UnfitError, Value, require
from opblame.verifier.fixing.editing import localised
from opblame.verifier.fixing.identities.catalogue import ANY, Cost, identity
from opblame.verifier.fixing.identities.common import given, ints
from opblame.verifier.graph.expansion import callee
from opblame.verifier.graph.onnx_files import lift_constants
from opblame.verifier.graph.ops import ELEMENTWISE

MOST_TRIPS = 256


def inline(b: Builder, body: onnx.GraphProto, arguments: Sequence[Value | None]) -> list[Value | None]:
    """Writes out a graph, which may capture tensors of the node's own."""
    graph = onnx.GraphProto()
    graph.CopyFrom(body)
    lift_constants(graph)
    scope: dict[str, Value | None] = dict.fromkeys(["", *(value.name for value in graph.input)])
    scope |= {weight.name: b.constant(numpy_helper.to_array(weight)) for weight in graph.initializer}
    scope |= dict(zip((value.name for value in graph.input), arguments, strict=False))

    def look_up(name: str) -> Value | None:
        return scope[name] if name in scope else b.tensor(name)

    for node in (node for node in graph.node if node.op_type):
        inputs = list(map(look_up, node.input))
        results: Sequence[Value | None]
        if node.op_type == "Identity":
            results = inputs
        elif node.op_type == "CastLike" and not node.attribute and given(inputs[0]).type.tensor_type.elem_type:
            results = [given(inputs[0]).to(given(inputs[1]).dtype)]
        else:
            proto = localised(node, b.names)
            rename_captured(proto, lambda name: given(look_up(name)).name)
            results = b.emit(proto, inputs, len(node.output))
        scope |= {name: value for name, value in zip(node.output, results, strict=True) if name}
    made = {*scope, *b.node.inputs}
    return [look_up(value.name) if value.name in made else None for value in graph.output]


def call(b: Builder, function: onnx.FunctionProto, defaults: Iterable[onnx.AttributeProto]) -> list[Value | None]:
    attributes = {each.name: each for each in (*defaults, *b.node.proto.attribute)}
    body = onnx.GraphProto(node=function.node)
    body.input.extend(onnx.ValueInfoProto(name=name) for name in function.input)
    body.output.extend(onnx.ValueInfoProto(name=name) for name in function.output)
    for node in (inner for outer in body.node for inner in nested(outer)):
        _resolve(node, attributes)
    return inline(b, body, b.inputs)


def _resolve(node: onnx.NodeProto, attributes: Mapping[str, onnx.AttributeProto]) -> None:
    for attribute in [each for each in node.attribute if each.ref_attr_name]:
        if (value := attributes.get(attribute.ref_attr_name)) is not None and value.type:
            name = attribute.name
            attribute.CopyFrom(value)
            attribute.name = name
        else:
            node.attribute.remove(attribute)


@identity(ANY, "expanded by ONNX's own definition")
def function_body(b: Builder, *_: Value | None, **__: Any) -> list[Value | None]:
    schema: Any = b.schema(b.node.op, b.node.proto.domain)
    version = next((each.version for each in b.imports if each.domain == schema.domain), b.opset)
    defaults = [each.default_value for each in schema.attributes.values() if each.default_value.type]
    if any(each <= version for each in schema.context_dependent_function_opset_versions):
        types = [(x.type if x else onnx.TypeProto()).SerializeToString() for x in b.inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                version, b.node.proto.SerializeToString(), types
            )
        except (ValueError, RuntimeError, IndexError, onnx.shape_inference.InferenceError):
            raise UnfitError from None
    else:
        require(any(each <= version for each in schema.function_opset_versions))
        body = schema.get_function_with_opset_version(version)
    require(body)
    return call(b, onnx.FunctionProto.FromString(body), defaults)


@identity(ANY, "its function is inlined", Cost.ADAPTS)
def inline_function(b: Builder, *_: Value | None, **__: Any) -> list[Value | None]:
    if (function := b.facts.graph.functions.get(callee(b.node.proto))) is None:
        raise UnfitError
    return call(b, function, function.attribute_proto)


@identity("If", "replaced by the branch that the declared shapes always take", Cost.ADAPTS)
def inline_taken_branch(
    b: Builder, condition: Value, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> list[Value | None]:
    return inline(b, then_branch if condition.array.all() else else_branch, [])


@identity("If", "both branches are computed, and Where picks one", Cost.UNROLLS)
def branches_as_where(
    b: Builder, condition: Value, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> list[Value]:
    """Only for ops that take any values, since a branch may be guarded against some."""
    harmless = (ELEMENTWISE - {"Div", "Mod"}) | {"Constant", "Identity", "MatMul"}
    require(all(node.op_type in harmless for body in (then_branch, else_branch) for node in body.node))
    pairs = list(zip(inline(b, then_branch, []), inline(b, else_branch, []), strict=True))
    require(all(given(one).shape == given(other).shape for one, other in pairs))
    return [b.Where(condition.reshape(), one, other) for one, other in pairs]


@identity("Loop", "unrolled", Cost.UNROLLS)
def unroll_loop(
    b: Builder, trips: Value | None, goes_on: Value | None = None, *state: Value, body: onnx.GraphProto
) -> list[Value | None]:
    count, always = int(given(trips).array.item()), b.constant(True)
    require(0 < count <= MOST_TRIPS and (goes_on is None or goes_on.array.all()))
    carried: list[Value | None] = list(state)
    scans = []
    for trip in range(count):
        condition, *results = inline(b, body, [b.constant(trip, np.int64), always, *carried])
        require(goes_on is None or given(condition).array.all())
        carried = results[: len(state)]
        scans.append(list(map(given, results[len(state) :])))
    return [*carried, *(b.stack(parts, 0) for parts in zip(*scans, strict=True))]


@identity("Scan", "unrolled", Cost.UNROLLS)
def unroll_scan(
    b: Builder,
    *inputs: Value,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value | None]:
    kept = len(inputs) - num_scan_inputs
    axes, backwards = (list(each or [0] * num_scan_inputs) for each in (scan_input_axes, scan_input_directions))
    count = inputs[kept].fixed(axes[0])
    require(b.opset >= 9 and 0 < count <= MOST_TRIPS)
    carried: list[Value | None] = list(inputs[:kept])
    scans = []
    for trip in range(count):
        scanned = zip(inputs[kept:], axes, backwards, strict=True)
        results = inline(
            b, body, [*carried, *(x.take(a, count - 1 - trip if back else trip) for x, a, back in scanned)]
        )
        carried = results[:kept]
        scans.append(list(map(given, results[kept:])))
    zeros = [0] * len(scans[0])
    gathered = zip(zip(*scans, strict=True), scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    return [*carried, *(b.stack(parts[::-1] if back else parts, axis) for parts, axis, back in gathered)]


@identity("SequenceAt SequenceLength ConcatFromSequence", "its sequence is taken apart into tensors", Cost.ADAPTS)
def without_sequence(
    b: Builder, sequence: Value, position: Value | None = None, *, axis: int = 0, new_axis: int = 0
) -> Value:
    parts = _elements(b, sequence)
    if b.node.op == "SequenceLength":
        return b.constant(len(parts), np.int64)
    require(parts)
    if position is None:
        return b.stack(parts, axis) if new_axis else b.concat(parts, axis)
    if position.known is not None:
        return parts[ints(position)[0]]
    require(all(part.shape == parts[0].shape for part in parts))
    return b.stack(parts, 0).take(0, position.reshape())


def _elements(b: Builder, sequence: Value) -> list[Value]:
    if (maker := sequence.maker) is None:
        raise UnfitError
    inputs = [b.tensor(name) for name in maker.proto.input if name]
    match maker.op:
        case "SequenceEmpty" | "SequenceConstruct":
            return inputs
        case "Identity":
            return _elements(b, inputs[0])
        case "SequenceInsert":
            parts = _elements(b, inputs[0])
            parts.insert(ints(inputs[2])[0] if inputs[2:] else len(parts), inputs[1])
            return parts
        case "SequenceErase":
            parts = _elements(b, inputs[0])
            del parts[ints(inputs[1])[0] if inputs[1:] else -1]
            return parts
        case "SplitToSequence":
            return _split(*inputs, axis=maker.attribute("axis", 0), keeps=maker.attribute("keepdims", 1))
        case "SequenceMap":
            body = subgraphs(maker.proto)[0]
            require(set(reads(maker.proto)) <= set(maker.proto.input))
            count = len(_elements(b, inputs[0]))
            columns = [[x] * count if x.type.HasField("tensor_type") else _elements(b, x) for x in inputs]
            at = maker.outputs.index(sequence.name)
            return [given(inline(b, body, row)[at]) for row in zip(*columns, strict=True)]
    raise UnfitError


def _split(x: Value, split: Value | None = None, *, axis: int, keeps: int) -> list[Value]:
    if split is not None and split.rank:
        edges = np.cumsum([0, *ints(split)]).tolist()
    else:
        edges = [*range(0, x.fixed(axis), ints(split)[0] if split else 1), x.fixed(axis)]
    parts = [x.cut(axis, start, end) for start, end in pairwise(edges)]
    return parts if split or keeps else [part.squeeze(axis) for part in parts]


@identity("OptionalHasElement OptionalGetElement", "what it reads is known to be there, or not to be", Cost.ADAPTS)
def without_optional(b: Builder, x: Value | None = None) -> Value:
    if x and x.maker and x.maker.op == "Optional":
        x = b.tensor(x.maker.operand(0)) if x.maker.operand(0) else None
    require(x is None or x.type.HasField("tensor_type"))
    return b.constant(x is not None) if b.node.op == "OptionalHasElement" else given(x)
