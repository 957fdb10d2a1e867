"""Ops that move elements to places which no value decides."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from onnx import numpy_helper

from opblame.verifier.fixing.builder import Builder, Size, Value, require
from opblame.verifier.fixing.identities.catalogue import Cost, identity
from opblame.verifier.fixing.identities.common import along, floor_mod, ints


@identity("Reshape Flatten Squeeze Unsqueeze", "written as a Reshape to the declared shape", Cost.ADAPTS)
def reshape_to_known(b: Builder, x: Value, *_: Value, **__: Any) -> Value:
    dims = b.result.dims
    require(dims.count(None) <= 1 and 0 not in dims)
    return x.reshape(*(-1 if size is None else size for size in dims))


@identity("Transpose", "done by swaps of two axes", Cost.ADAPTS)
def transpose_by_swaps(b: Builder, x: Value, *, perm: Sequence[int] = ()) -> Value:
    wanted, held = list(perm or reversed(range(x.rank))), list(range(x.rank))
    for place, axis in enumerate(wanted):
        swap, other = list(range(x.rank)), held.index(axis)
        swap[place], swap[other] = other, place
        x, held = x.transpose(*swap), [held[at] for at in swap]
    require(len(b.nodes) != 1)
    return x


@identity("Trilu", "written as a mask")
def triangle_as_mask(b: Builder, x: Value, k: Value | None = None, *, upper: int) -> Value:
    above = b.arange(x.size(-1)) - b.arange(x.size(-2)).unsqueeze(1)
    diagonal = k.reshape() if k else 0
    is_cut = above < diagonal if upper else above > diagonal
    return x & ~is_cut if x.dtype.kind == "b" else b.Where(is_cut, 0, x)


@identity("EyeLike", "written as a comparison")
def eye_as_comparison(b: Builder, x: Value, *, k: int, dtype: int = 0) -> Value:
    return (b.arange(x.size(1)) - b.arange(x.size(0)).unsqueeze(1)).equals(k).to(b.result.dtype)


@identity("Slice", "written as a Gather")
def slice_as_gather(b: Builder, x: Value, *operands: Value | None, **attributes: Sequence[int]) -> Value:
    named = [attributes.get(key) for key in ("starts", "ends", "axes", "steps")]
    starts, ends, axes, steps = (ints(each) for each in [*operands, *named[len(operands) :]])
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        if x.dims[axis] is None and step == -1 and start == -1 and end < -(2**30):
            x = x.take(axis, x.size(axis) - 1 - b.arange(x.size(axis)))
            continue
        size = x.fixed(axis)
        x = x.take(axis, np.arange(size)[max(start, -size) : end : step])
    return x


@identity("Split", "written as slices", Cost.ADAPTS)
def split_as_slices(
    b: Builder, x: Value, operand: Value | None = None, *, axis: int, split: Sequence[int] = (), num_outputs: int = 0
) -> list[Value]:
    count = len(b.outputs)
    lengths: list[Size]
    if operand and operand.known is None:
        lengths = [operand.cut(0, at, at + 1) for at in range(count)]
    else:
        lengths = [*ints(operand or split)] or [(x.size(axis) + (count - 1)) // count] * count
    return [x.cut(axis, start, end) for start, end in pairwise([0, *accumulate(lengths)])]


@identity("Concat", "its empty operands are left out, and the others joined two at a time", Cost.ADAPTS)
def concat_in_pairs(b: Builder, *inputs: Value, axis: int) -> Value:
    first, *others = [x for x in inputs if x.dims[axis] != 0] or inputs[:1]
    require(len(inputs) != 2 or not others)
    for other in others:
        first = b.concat([first, other], axis)
    return first


@identity("Tile", "written as an Expand")
def tile_as_expand(b: Builder, x: Value, repeats: Value) -> Value:
    counts: list[Size] = [*ints(repeats)] if repeats.known is not None else []
    counts = counts or [repeats.cut(0, at, at + 1) for at in range(x.rank)]
    pairs = list(zip(counts, x.sizes, strict=True))
    spread = x.unsqueeze(*range(0, 2 * x.rank, 2)).expand(*(size for pair in pairs for size in pair))
    return spread.reshape(*(count * size for count, size in pairs))


@identity("Expand", "written as a choice that broadcasts")
def expand_as_choice(b: Builder, x: Value, shape: Value) -> Value:
    return b.Where(b.ConstantOfShape(shape) < 1, x, x)


@identity("ConstantOfShape", "written as an Expand", Cost.ADAPTS)
def constant_as_expand(b: Builder, shape: Value, *, value: Any = None) -> Value:
    return b.Expand(b.constant(np.float32(0) if value is None else numpy_helper.to_array(value).reshape(())), shape)


@identity("Pad", "written as slices, gathers and joins")
def pad_by_parts(
    b: Builder,
    x: Value,
    operand: Value | None = None,
    filler: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str,
    pads: Sequence[int] = (),
    value: float = 0,
) -> Value:
    widths = ints(operand or pads)
    half = len(widths) // 2
    for axis, before, after in zip(ints(axes) or range(half), widths[:half], widths[half:], strict=True):
        if before < 0 or after < 0:
            x = x.cut(axis, max(-before, 0), after if after < 0 else None)
        before, after, size = max(before, 0), max(after, 0), x.size(axis)
        if mode == "constant":
            fill = filler.reshape() if filler else b.constant(value, x.dtype)
            shapes = [[n if at == axis % x.rank else each for at, each in enumerate(x.sizes)] for n in (before, after)]
            parts = [*[fill.expand(*shapes[0])] * bool(before), x, *[fill.expand(*shapes[1])] * bool(after)]
            x = b.concat(parts, axis)
        elif before or after:
            x = x.take(axis, _sources(b, b.arange(size + before + after) - before, b.scalar(size), mode))
    return x


def _sources(b: Builder, at: Value, size: Value, mode: str) -> Value:
    if mode == "edge":
        return b.Where(at < 0, 0, b.Where(at < size, at, size - 1))
    if mode == "wrap":
        return floor_mod(b, at, size)
    return size - 1 - b.Abs(floor_mod(b, at, b.Where(size > 1, 2 * size - 2, 1)) - (size - 1))


@identity("SpaceToDepth DepthToSpace", "written as a Transpose between two reshapes")
def blocks_as_transpose(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), k = x.sizes, blocksize
    if b.node.op == "SpaceToDepth":
        order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
        return x.reshape(n, c, h // k, k, w // k, k).transpose(*order).reshape(n, c * k * k, h // k, w // k)
    c = c // (k * k)
    if mode == "DCR":
        return x.reshape(n, k, k, c, h, w).transpose(0, 3, 4, 1, 5, 2).reshape(n, c, h * k, w * k)
    return x.reshape(n, c, k, k, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, c, h * k, w * k)


@identity("ReverseSequence", "written as a gather")
def reverse_as_gather(b: Builder, x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    steps, ends = along(b.arange(x.size(time_axis)), time_axis, x.rank), along(lengths, batch_axis, x.rank)
    return b.GatherElements(x, b.Where(steps < ends, ends - 1 - steps, steps).expand(*x.sizes), axis=time_axis)


@identity("Range", "written as a count, scaled")
def range_as_count(b: Builder, start: Value, limit: Value, delta: Value, **_: int) -> Value:
    if start.dtype.kind == "i":
        first, end, step = (each.to(np.int64) for each in (start, limit, delta))
        count = (end - first + step - b.Sign(step)) / step
    else:
        first, end, step = (each.to(np.float32) if each.dtype.itemsize < 4 else each for each in (start, limit, delta))
        count = b.Ceil((end - first) / step).to(np.int64)
    return (first + b.Range(0, count, 1).to(first.dtype) * step).to(start.dtype)


@identity("CenterCropPad", "written as slices and a Pad")
def centre_crop(b: Builder, x: Value, shape: Value, *, axes: Sequence[int] = ()) -> Value:
    widths = np.zeros((2, x.rank), np.int64)
    for axis, wanted in zip(axes or range(x.rank), ints(shape), strict=True):
        if (extra := x.fixed(axis) - wanted) > 0:
            x = x.cut(axis, extra // 2, extra // 2 + wanted)
        else:
            widths[:, axis] = -extra // 2, -extra - -extra // 2
    return b.Pad(x, widths.reshape(-1)) if widths.any() else x
