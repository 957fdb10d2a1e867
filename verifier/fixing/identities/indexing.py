"""Gathers and scatters, and ops whose results have a size that values decide."""

import numpy as np

from opblame.verifier.fixing.builder import Builder, Size, Value, require
from opblame.verifier.fixing.identities.catalogue import Cost, identity
from opblame.verifier.fixing.identities.common import (
    along,
    floor_mod,
    from_start,
    highest,
    ints,
    lowest,
    product,
    small,
    wide,
)


@identity("Gather GatherElements ScatterElements", "its indices count from the start", Cost.ADAPTS)
def indices_from_start(b: Builder, x: Value, indices: Value, *updates: Value, axis: int, **_: str) -> Value:
    return b.again(x, from_start(b, indices, x.size(axis)), *updates)[0]


@identity("Gather", "written as a slice", Cost.ADAPTS)
def gather_as_slice(b: Builder, x: Value, indices: Value, *, axis: int) -> Value:
    require(indices.rank <= 1 and indices.array.size == 1)
    (at,) = ints(indices)
    part = x.cut(axis, at, at + 1 or None)
    return part if indices.rank else part.squeeze(axis)


@identity("Gather", "written as a GatherND")
def gather_as_nd(b: Builder, x: Value, indices: Value, *, axis: int) -> Value:
    axis, count = axis % x.rank, indices.rank
    y = b.GatherND(x.move(axis, 0), from_start(b, indices, x.size(axis)).unsqueeze(-1))
    return y.transpose(*range(count, count + axis), *range(count), *range(count + axis, y.rank))


@identity("ai.onnx.ml.ArrayFeatureExtractor", "written as a Gather", Cost.ADAPTS)
def features_as_gather(b: Builder, x: Value, indices: Value) -> Value:
    return (x if x.rank > 1 else x.unsqueeze(0)).take(-1, indices.reshape(-1))


def _offsets(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    """Where in the flat data each index of a GatherElements or a ScatterElements points."""
    total = from_start(b, indices, x.size(axis)) * b.scalar(product(x.sizes[axis % x.rank + 1 :]))
    for other in set(range(x.rank)) - {axis % x.rank}:
        steps = b.arange(indices.size(other)) * b.scalar(product(x.sizes[other + 1 :]))
        total = total + along(steps, other, x.rank)
    return total.shaped(indices.dims)


def _rows(b: Builder, x: Value, indices: Value, skipped: int = 0) -> Value:
    """Likewise for the tuples of a GatherND or a ScatterND, once the axes that they index are merged."""
    total: Value = b.constant(0, np.int64)
    for axis in range(skipped + indices.fixed(-1)):
        if axis < skipped:
            at = along(b.arange(x.size(axis)), axis, indices.rank - 1)
        else:
            at = from_start(b, indices.take(-1, axis - skipped), x.size(axis))
        total = total * b.scalar(x.size(axis)) + at if axis else at
    return total


@identity("GatherElements", "written as a Gather of the flat data")
def elements_as_gather(b: Builder, x: Value, indices: Value, *, axis: int) -> Value:
    return x.reshape(-1).take(0, _offsets(b, x, indices, axis))


@identity("GatherND", "written as a Gather of rows")
def tuples_as_gather(b: Builder, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    depth = batch_dims + indices.fixed(-1)
    return x.reshape(product(x.sizes[:depth]), *x.sizes[depth:]).take(0, _rows(b, x, indices, batch_dims))


def _scattered(b: Builder, x: Value, at: Value, updates: Value, reduction: str) -> Value:
    """Along the first axis, to which `at` is [updates, ...] or broadcasts so."""
    count = updates.size(0)
    small(count, *x.sizes)
    hits = at.unsqueeze(0).equals(along(b.arange(x.size(0)), 0, x.rank + 1))
    if reduction == "none":
        last = b.Where(hits, along(b.arange(count), 1, x.rank + 1), -1).reduce("Max", 1).expand(*x.sizes)
        return b.Where(last < 0, x, b.GatherElements(updates, b.Where(last < 0, 0, last), axis=0))
    combine, reduce, neutral = {
        "add": ("Add", "Sum", 0),
        "mean": ("Add", "Sum", 0),
        "mul": ("Mul", "Prod", 1),
        "max": ("Max", "Max", lowest(x.dtype)),
        "min": ("Min", "Min", highest(x.dtype)),
    }[reduction]
    y = b.op(combine, x, b.Where(hits, updates.unsqueeze(0), neutral).reduce(reduce, 1))
    return y / (hits.to(x.dtype).sum(1) + 1) if reduction == "mean" else y


@identity("ScatterElements Scatter", "written as a masked reduction", Cost.UNROLLS)
def elements_by_mask(
    b: Builder, x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Value:
    others = [at for at in range(x.rank) if at != axis % x.rank]
    if all(x.dims[at] is not None and x.dims[at] == indices.dims[at] for at in others):
        at = from_start(b, indices, x.size(axis)).move(axis, 0)
        y = _scattered(b, wide(x).move(axis, 0), at, wide(updates).move(axis, 0), reduction).move(0, axis)
    else:
        flat = _offsets(b, x, indices, axis).reshape(-1)
        y = _scattered(b, wide(x).reshape(-1), flat, wide(updates).reshape(-1), reduction).reshape(*x.sizes)
    return y.to(x.dtype)


def _as_rows(b: Builder, x: Value, indices: Value, updates: Value) -> tuple[Value, Value, Value]:
    depth, count = indices.fixed(-1), product(indices.sizes[:-1])
    rows, width = product(x.sizes[:depth]), product(x.sizes[depth:])
    return wide(x).reshape(rows, width), _rows(b, x, indices).reshape(count, 1), wide(updates).reshape(count, width)


@identity("ScatterND", "written as a masked reduction", Cost.UNROLLS)
def tuples_by_mask(b: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scattered(b, *_as_rows(b, x, indices, updates), reduction).reshape(*x.sizes).to(x.dtype)


@identity("ScatterND", "written as a product with a one-hot matrix", Cost.UNROLLS)
def tuples_by_product(b: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    """It needs less memory than the mask, but one infinite update spoils its whole column."""
    require(reduction == "add")
    rows, at, terms = _as_rows(b, x, indices, updates)
    small(rows.size(0), terms.size(0))
    hits = b.arange(rows.size(0)).unsqueeze(1).equals(at.transpose(1, 0))
    return (rows + hits.to(rows.dtype) @ terms).reshape(*x.sizes).to(x.dtype)


@identity("TensorScatter", "written as a gather and a choice")
def cache_update(b: Builder, past: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str) -> Value:
    at = along(b.arange(past.size(axis)), axis, past.rank)
    at = at - along(starts, 0, past.rank) if starts else at
    at = floor_mod(b, at, b.scalar(past.size(axis))) if mode == "circular" else at
    is_new = (at > -1) & (at < b.scalar(update.size(axis)))
    return b.Where(is_new, b.GatherElements(update, b.Where(is_new, at, 0).expand(*past.sizes), axis=axis), past)


@identity("OneHot", "written as a comparison")
def one_hot_as_comparison(b: Builder, indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    count: Size = ints(depth)[0] if depth.known is not None else depth.to(np.int64).reshape(1)
    hits = from_start(b, indices, count).unsqueeze(axis).equals(along(b.arange(count), axis, indices.rank + 1))
    return b.Where(hits, values.take(0, 1), values.take(0, 0))


def _positions(b: Builder, mask: Value) -> Value:
    """Of the true elements of a vector. The others are set down behind them, and cut off."""
    if (known := mask.known) is not None:
        return b.constant(np.flatnonzero(known), np.int64)
    ones, steps = mask.to(np.int64), b.arange(mask.size(0))
    seen, count = b.CumSum(ones, b.constant(0, np.int64)), ones.sum(0, keepdims=1)
    return b.ScatterElements(steps, b.Where(mask, seen - 1, count + steps - seen), steps, axis=0).cut(0, 0, count)


@identity("Compress", "written as a Gather")
def compress_as_gather(b: Builder, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    at = _positions(b, condition) if condition.known is not None else b.NonZero(condition).squeeze(0)
    return x.reshape(-1).take(0, at) if axis is None else x.take(axis, at)


@identity("NonZero", "written as a running count and a scatter")
def non_zero_by_count(b: Builder, x: Value) -> Value:
    require(x.rank)
    at = _positions(b, (x if x.dtype.kind == "b" else ~wide(x).equals(0)).reshape(product(x.sizes)))
    rows = []
    for size in reversed(x.sizes):
        higher = at / b.scalar(size)
        rows.append(at - higher * b.scalar(size))
        at = higher
    return b.stack(rows[::-1], 0)


@identity("MaxUnpool", "written as a scatter")
def unpool_as_scatter(b: Builder, x: Value, indices: Value, shape: Value | None = None, **_: list[int]) -> Value:
    sizes = b.result.shape
    flat = b.full([product(sizes)], 0, x.dtype)
    return b.ScatterElements(flat, indices.reshape(-1), x.reshape(-1), axis=0).reshape(*sizes)
