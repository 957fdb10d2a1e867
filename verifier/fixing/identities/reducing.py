"""Reductions, scans, rankings and normalisations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opblame.verifier.fixing.builder import Builder, Value, require
from opblame.verifier.fixing.identities.catalogue import Cost, identity
from opblame.verifier.fixing.identities.common import (
    REDUCTIONS,
    along,
    highest,
    ints,
    is_float,
    lowest,
    product,
    small,
    wide,
)

PAIRWISE = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
MOST_AT_ONCE = 1024
"""How many elements each part of a selection in parts takes."""


def _axes(x: Value, operand: Value | None, attributes: dict[str, Any]) -> list[int]:
    axes = [] if operand and operand.dims == [0] else ints(operand or attributes.get("axes"))
    every = [] if attributes.get("noop_with_empty_axes") else range(x.rank)
    return sorted({axis % x.rank for axis in axes} or every)


def _over(x: Value, op: str, axes: Sequence[int]) -> Value:
    return x.reduce(op, *axes, keepdims=1) if axes else x


def _peak(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    """What to subtract before an exponential."""
    peak = _over(x, "Max", axes)
    return b.Where(b.Abs(peak) < math.inf, peak, 0)


@identity(REDUCTIONS, "written out in simpler ops")
def reduce_by_formula(b: Builder, data: Value, operand: Value | None = None, **attributes: Any) -> Value:
    axes, x = _axes(data, operand, attributes), wide(data)
    match b.node.op.removeprefix("Reduce"):
        case "L1":
            y = _over(b.Abs(x), "Sum", axes)
        case "SumSquare":
            y = _over(x * x, "Sum", axes)
        case "L2":
            y = b.Sqrt(_over(x * x, "Sum", axes))
        case "LogSum":
            y = b.Log(_over(x, "Sum", axes))
        case "LogSumExp":
            peak = _peak(b, x, axes)
            y = b.Log(_over(b.Exp(x - peak), "Sum", axes)) + peak
        case "Mean":
            y = _over(x, "Sum", axes) / b.scalar(product(map(x.size, axes))).to(x.dtype)
        case "Max" | "Min" as op if axes:
            require(is_float(x))
            y = -_over(-x, "Min" if op == "Max" else "Max", axes)
        case _:
            require(not axes)
            y = x
    return (y if attributes["keepdims"] else y.squeeze(*axes)).to(data.dtype)


@identity(" ".join(PAIRWISE), "taken by halves, element by element", Cost.UNROLLS)
def reduce_by_halves(b: Builder, data: Value, operand: Value | None = None, **attributes: Any) -> Value:
    axes, x = _axes(data, operand, attributes), wide(data)
    for axis in axes:
        require(x.fixed(axis))
        while (count := x.fixed(axis)) > 1:
            half = count // 2
            pairs = b.op(PAIRWISE[b.node.op], x.cut(axis, 0, half), x.cut(axis, half, 2 * half))
            x = b.concat([pairs, x.cut(axis, 2 * half)], axis) if count % 2 else pairs
    return (x if attributes["keepdims"] else x.squeeze(*axes)).to(data.dtype)


@identity("CumSum CumProd", "computed by shifts of doubling length", Cost.UNROLLS)
def scan_by_doubling(b: Builder, data: Value, operand: Value, *, exclusive: int, reverse: int) -> Value:
    (axis,), x = ints(operand), wide(data)
    op, neutral = ("Add", 0) if b.node.op == "CumSum" else ("Mul", 1)
    count = x.fixed(axis)

    def shifted(value: Value, by: int) -> Value:
        filler = b.full([by if at == axis % x.rank else size for at, size in enumerate(x.sizes)], neutral, x.dtype)
        parts = [value.cut(axis, by), filler] if reverse else [filler, value.cut(axis, 0, count - by)]
        return b.concat(parts, axis).shaped(x.dims) if by < count else filler

    require(count)
    x = shifted(x, 1) if exclusive else x
    for step in range((count - 1).bit_length()):
        x = b.op(op, x, shifted(x, 2**step))
    return x.to(data.dtype)


@identity("CumSum CumProd", "written as a masked reduction", Cost.UNROLLS)
def scan_by_mask(b: Builder, data: Value, operand: Value, *, exclusive: int, reverse: int) -> Value:
    (axis,), is_sum = ints(operand), b.node.op == "CumSum"
    x = wide(data).move(axis, -1)
    small(*x.sizes, x.size(-1))
    steps = b.arange(x.size(-1))
    ahead = steps - steps.unsqueeze(1) if reverse else steps.unsqueeze(1) - steps
    terms = b.Where(ahead > exclusive - 1, x.unsqueeze(-2), 0 if is_sum else 1)
    return terms.reduce("Sum" if is_sum else "Prod", -1).move(-1, axis).to(data.dtype)


def _first_peak(b: Builder, x: Value, axis: int, op: str, last: int) -> Value:
    steps = along(b.arange(x.size(axis)), axis, x.rank)
    is_peak = x.equals(_over(x, op, [axis]))
    return _over(b.Where(is_peak, steps, -1 if last else 2**31 - 1), "Max" if last else "Min", [axis])


@identity("ArgMax ArgMin", "written as a comparison with the extreme")
def position_of_extreme(b: Builder, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
    found = _first_peak(b, wide(x), axis, b.node.op.removeprefix("Arg"), select_last_index)
    return found if keepdims else found.squeeze(axis)


@identity("Softmax LogSoftmax Hardmax", "written out in simpler ops")
def softmax_by_formula(b: Builder, data: Value, *, axis: int) -> Value:
    axes, x = list(range(axis % data.rank, data.rank)) if b.opset < 13 else [axis], wide(data)
    if b.node.op == "Hardmax":
        require(len(axes) == 1)
        return along(b.arange(x.size(axis)), axis, x.rank).equals(_first_peak(b, x, axis, "Max", 0)).to(data.dtype)
    shifted = x - _over(x, "Max", axes)
    total = _over(powers := b.Exp(shifted), "Sum", axes)
    return (powers * (1 / total) if b.node.op == "Softmax" else shifted - b.Log(total)).to(data.dtype)


@identity("TopK", "selected in parts", Cost.UNROLLS)
def top_in_parts(b: Builder, data: Value, k: Value, *, axis: int, largest: int = 1, sorted: int = 1) -> list[Value]:
    """Each part takes what was left by those before. Chosen elements are removed, since any value could tie a mask."""
    (count,), x = ints(k), data.move(axis, -1)
    require(count > MOST_AT_ONCE)
    length, lead = x.size(-1), x.sizes[:-1]
    places = b.arange(length).expand(*lead, length)
    values, indices = [], []
    for start in range(0, count, MOST_AT_ONCE):
        taken = min(MOST_AT_ONCE, count - start)
        top, at = b.several("TopK", 2, x, [taken], axis=-1, largest=largest)
        values.append(top)
        indices.append(b.GatherElements(places, at, axis=-1))
        if start + taken < count:
            stays = b.ScatterElements(b.full([*lead, length], 1, np.int64), at, at * 0, axis=-1)
            left = length - taken
            slots = b.Where(stays > 0, b.CumSum(stays, b.constant(-1, np.int64)) - 1, b.scalar(left))
            steps = b.arange(length).expand(*lead, length)
            # Those that go are set down behind the others, each in a place of its own.
            slots = b.Where(stays > 0, slots, slots + b.CumSum(1 - stays, b.constant(-1, np.int64)) - 1)
            kept = b.ScatterElements(steps, slots, steps, axis=-1).cut(-1, 0, left)
            x, places, length = b.GatherElements(x, kept, axis=-1), b.GatherElements(places, kept, axis=-1), left
    return [b.concat(parts, -1).move(-1, axis) for parts in (values, indices)]


@identity("TopK", "ranked by comparing each pair", Cost.UNROLLS)
def top_by_ranks(b: Builder, data: Value, k: Value, *, axis: int, largest: int = 1, sorted: int = 1) -> list[Value]:
    x = wide(data).move(axis, -1)
    small(*x.sizes, x.size(-1))
    steps, own, other = b.arange(x.size(-1)), x.unsqueeze(-1), x.unsqueeze(-2)
    before = (other > own if largest else other < own) | (other.equals(own) & (steps < steps.unsqueeze(1)))
    places = steps.expand(*x.sizes)
    order = b.ScatterElements(places, before.to(np.int32).sum(-1).to(np.int64), places, axis=-1).cut(-1, 0, k)
    return [b.GatherElements(x, order, axis=-1).move(-1, axis).to(data.dtype), order.move(-1, axis)]


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the differences from it, and their mean square."""
    centred = x - (mean := _over(x, "Mean", axes))
    return mean, centred, _over(centred * centred, "Mean", axes)


def normalised(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    _, centred, variance = moments(x, axes)
    return centred * (1 / b.Sqrt(variance + epsilon))


@identity("LayerNormalization", "written out in simpler ops")
def layer_norm(
    b: Builder, x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float
) -> list[Value]:
    mean, centred, variance = moments(wide(x), range(axis % x.rank, x.rank))
    y = centred * (inverse := 1 / b.Sqrt(variance + epsilon)) * wide(scale)
    return [(y + wide(bias) if bias else y).to(x.dtype), mean.to(np.float32), inverse.to(np.float32)]


@identity("RMSNormalization SimplifiedLayerNormalization", "written out in simpler ops")
def rms_norm(
    b: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    z = wide(x)
    inverse = 1 / b.Sqrt(_over(z * z, "Mean", range(axis % x.rank, x.rank)) + epsilon)
    return (z * inverse * scale.to(z.dtype)).to(b.result.dtype)


@identity("InstanceNormalization GroupNormalization", "written out in simpler ops")
def group_norm(b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float, num_groups: int = 0) -> Value:
    z, rank = wide(x), x.rank
    if not num_groups:
        y = normalised(b, z, range(2, rank), epsilon)
    else:
        y = normalised(b, z.reshape(x.size(0), num_groups, product(x.sizes[1:]) // num_groups), [2], epsilon)
        if b.opset < 21:  # It then has a scale and a bias for each group.
            return (y * along(wide(scale), 1, 3) + along(wide(bias), 1, 3)).reshape(*x.sizes).to(x.dtype)
        y = y.reshape(*x.sizes)
    return (y * along(wide(scale), 1, rank) + along(wide(bias), 1, rank)).to(x.dtype)


@identity("BatchNormalization", "written out in simpler ops")
def batch_norm(
    b: Builder, x: Value, *weights: Value, epsilon: float, momentum: float, training_mode: int = 0
) -> list[Value]:
    z, others = wide(x), [axis for axis in range(x.rank) if axis != 1]
    scale, bias, mean, variance = (each.to(z.dtype) for each in weights)
    running = []
    if training_mode:
        seen = [each.squeeze(*others) for each in moments(z, others)[::2]]
        pairs = zip((mean, variance), seen, strict=True)
        running = [(old * momentum + new * (1 - momentum)).to(weights[2].dtype) for old, new in pairs]
        mean, variance = seen
    factor = scale / b.Sqrt(variance + epsilon)
    y = (z - along(mean, 1, x.rank)) * along(factor, 1, x.rank) + along(bias, 1, x.rank)
    return [y.to(x.dtype), *running]


@identity("MeanVarianceNormalization", "written out in simpler ops")
def mean_variance_norm(b: Builder, x: Value, *, axes: list[int], epsilon: float = 1e-9) -> Value:
    _, centred, variance = moments(wide(x), axes or range(x.rank))
    return (centred / (b.Sqrt(variance) + epsilon)).to(x.dtype)


@identity("LpNormalization", "written out in simpler ops")
def lp_norm(b: Builder, x: Value, *, axis: int, p: int) -> Value:
    z = wide(x)
    norm = _over(b.Abs(z), "Sum", [axis]) if p == 1 else b.Sqrt(_over(z * z, "Sum", [axis]))
    return b.Where(norm.equals(0), 0, z / norm).to(x.dtype)


@identity("GlobalAveragePool GlobalMaxPool GlobalLpPool", "written as a reduction", Cost.ADAPTS)
def global_pool(b: Builder, x: Value, *, p: int = 0) -> Value:
    z, axes = wide(x), range(2, x.rank)
    if b.node.op != "GlobalLpPool":
        return _over(z, "Max" if "Max" in b.node.op else "Mean", axes).to(x.dtype)
    total = _over(b.Pow(b.Abs(z), b.constant(p, z.dtype)), "Sum", axes)
    return b.Pow(total, b.constant(1 / p, z.dtype)).to(x.dtype)


@identity("GlobalLpPool", "written as a reduction, scaled so that no power overflows", Cost.ADAPTS)
def scaled_global_norm(b: Builder, x: Value, *, p: int) -> Value:
    z, axes = b.Abs(wide(x)), range(2, x.rank)
    peak = _peak(b, z, axes)
    scale = b.Where(peak > 0, peak, 1)
    total = _over(b.Pow(z / scale, b.constant(p, z.dtype)), "Sum", axes)
    return (b.Pow(total, b.constant(1 / p, z.dtype)) * scale).to(x.dtype)


@identity("ReduceMax ReduceMin ReduceSum ReduceProd", "it reduces nothing, and is now its neutral element", Cost.ADAPTS)
def reduce_nothing(b: Builder, x: Value, operand: Value | None = None, **attributes: Any) -> Value:
    axes = _axes(x, operand, attributes)
    require(any(x.dims[axis] == 0 for axis in axes))
    neutral = {"ReduceMax": lowest(x.dtype), "ReduceMin": highest(x.dtype), "ReduceSum": 0, "ReduceProd": 1}
    y = b.full([1 if at in axes else size for at, size in enumerate(x.sizes)], neutral[b.node.op], x.dtype)
    return y if attributes["keepdims"] else y.squeeze(*axes)
