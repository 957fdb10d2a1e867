"""The same op, said more plainly or on another layout."""

from typing import Any

import numpy as np

from opblame.verifier.fixing.builder import Builder, Value, require
from opblame.verifier.fixing.identities.catalogue import ANY, Cost, defaults_of, identity
from opblame.verifier.fixing.identities.common import REDUCTIONS, given, ints, small
from opblame.verifier.graph import ops

WINDOWED = ("Conv", "ConvTranspose", "ConvInteger", "MaxPool", "AveragePool", "LpPool")
ALONG_AN_AXIS = "Softmax LogSoftmax Hardmax LpNormalization ArgMax ArgMin TopK CumSum CumProd"


@identity(ANY, "its defaults are stated", Cost.RESTATES)
def state_defaults(b: Builder, *inputs: Value | None, **attributes: Any) -> list[Value]:
    stated, defaults = {each.name for each in b.node.proto.attribute}, defaults_of(b)
    if b.node.op == "Transpose":
        defaults["perm"] = list(range(given(inputs[0]).rank))[::-1]
    elif b.node.op in WINDOWED:
        ones = [1] * (given(inputs[0]).rank - 2)
        defaults |= {key: ones for key in ("strides", "dilations") if key in b.schema(b.node.op).attributes}
        if "Conv" in b.node.op:
            defaults["kernel_shape"] = given(inputs[1]).shape[2:]
    require(missing := {key: value for key, value in defaults.items() if key not in stated})
    return b.again(*inputs, **missing)


@identity(ANY, "its operands are folded to constants", Cost.RESTATES)
def fold_operands(b: Builder, *inputs: Value | None, **_: Any) -> list[Value]:
    graph = b.facts.graph
    quantised = graph.tainted(node for node in graph.nodes if node.op in ops.QUANTISING)
    known = {x: x.known for x in inputs if x and x.name not in graph.weights and x.name not in quantised}
    require(folded := {x: b.constant(array) for x, array in known.items() if array is not None})
    return b.again(*(x and folded.get(x, x) for x in inputs))


@identity(ANY, "its result is the same for every input, and is now a constant", Cost.RESTATES)
def fold(b: Builder, *_: Value | None, **__: Any) -> list[Value | None]:
    results = [given(y).array if b.wants(at) else None for at, y in enumerate(b.outputs)]
    small(sum(each.size for each in results if each is not None))
    return [None if each is None else b.constant(each) for each in results]


@identity(ANY, "its axis is counted from the other end", Cost.RESTATES)
def mirror_axis(b: Builder, *inputs: Value | None, **attributes: Any) -> list[Value]:
    require(isinstance(axis := attributes.get("axis"), int) and inputs and b.node.op != "OneHot")
    rank = given(inputs[0]).rank
    require(-rank <= axis < rank)  # type: ignore[operator]
    return b.again(*inputs, axis=axis + rank if axis < 0 else axis - rank)  # type: ignore[operator]


@identity(REDUCTIONS, "its axes are named", Cost.RESTATES)
def name_reduced_axes(b: Builder, x: Value, operand: Value | None = None, **attributes: Any) -> Value:
    axes = ints(operand or attributes.get("axes"))
    require(x.rank and (axes or not attributes.get("noop_with_empty_axes")))
    named = sorted({axis % x.rank for axis in axes or range(x.rank)})
    require(named != axes)
    return b.op(b.node.op, x, axes=named, keepdims=attributes["keepdims"])


@identity("Squeeze", "its axes are named", Cost.RESTATES)
def name_squeezed_axes(b: Builder, x: Value) -> Value:
    """A dynamic axis may be 1 too, but not where the declared rank of the result says otherwise."""
    ones, declared = [at for at, size in enumerate(x.dims) if size == 1], b.facts.declared_rank(b.result.name)
    require(None not in x.dims or declared == x.rank - len(ones))
    return x.squeeze(*ones)


@identity("Slice", "its axes and steps are stated", Cost.RESTATES)
def state_slice(
    b: Builder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    count = starts.fixed(0)
    require(axes is None or steps is None)
    return b.Slice(x, starts, ends, axes or np.arange(count), steps or np.ones(count))


@identity(ALONG_AN_AXIS, "it works on the last axis, between two transposes", Cost.ADAPTS)
def along_last_axis(b: Builder, x: Value, operand: Value | None = None, **attributes: Any) -> list[Value]:
    is_scan = b.node.op.startswith("Cum")
    axis = ints(operand)[0] if is_scan else attributes["axis"]
    require(x.rank > 1 and axis % x.rank != x.rank - 1 and (b.opset >= 13 or "max" not in b.node.op))
    moved, last = x.move(axis, -1), x.rank - 1
    results = b.again(moved, b.constant(last, np.int64)) if is_scan else b.again(moved, operand, axis=last)
    return [y.move(-1, axis) if y.rank == x.rank else y for y in results]


@identity(ALONG_AN_AXIS, "it works on a tensor with one more axis", Cost.ADAPTS)
def with_leading_axis(b: Builder, x: Value, operand: Value | None = None, **attributes: Any) -> list[Value]:
    require(x.rank)
    if b.node.op.startswith("Cum"):
        results = b.again(x.unsqueeze(0), b.constant(ints(operand)[0] % x.rank + 1, np.int64))
    else:
        results = b.again(x.unsqueeze(0), operand, axis=attributes["axis"] % x.rank + 1)
    return [y.squeeze(0) for y in results]


@identity(" ".join(sorted(ops.ELEMENTWISE)), "it works on tensors with one more axis", Cost.ADAPTS)
def with_one_rank(b: Builder, *inputs: Value, **_: Any) -> Value:
    require(b.node.op != "Clip")
    rank = max(x.rank for x in inputs) + 1
    return b.again(*(x.unsqueeze(*range(rank - x.rank)) for x in inputs))[0].squeeze(0)


@identity(" ".join(sorted(ops.ELEMENTWISE)), "its operands are broadcast beforehand")
def broadcast_first(b: Builder, *inputs: Value, **_: Any) -> Value:
    require(b.node.op != "Clip" and any(x.dims != inputs[0].dims for x in inputs))
    if None not in b.result.dims:
        return b.again(*(x if x.dims == b.result.dims else x.expand(*b.result.shape) for x in inputs))[0]
    first = inputs[0]
    for other in inputs[1:]:
        first = b.Expand(first, b.Shape(other))
    return b.again(first, *(b.Expand(x, b.Shape(first)) for x in inputs[1:]))[0]


@identity(ANY, "the outputs that nothing reads are left out", Cost.RESTATES)
def drop_unused_outputs(b: Builder, *inputs: Value | None, **_: Any) -> list[Value]:
    wanted = max((at + 1 for at in range(len(b.outputs)) if b.wants(at)), default=0)
    require(0 < wanted < len(b.outputs) and b.node.op != "Split" and not b.node.bodies)
    require(wanted >= b.schema(b.node.op).min_output)
    return b.emit(type(b.node.proto)(op_type=b.node.op, attribute=b.node.proto.attribute), inputs, wanted)
