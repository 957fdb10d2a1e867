"""Ops that pick, place and rearrange elements."""

import math
from collections.abc import Sequence

import numpy as np

from ..backend import Array
from .corrections import Call, choose, corrects

_REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@corrects("Squeeze", before=13)
def squeeze(call: Call, x: Array, *, axes: Sequence[int] = ()) -> Array:
    return np.squeeze(x, tuple(axes) or None)


@corrects("Unsqueeze", before=13)
def unsqueeze(call: Call, x: Array, *, axes: Sequence[int]) -> Array:
    return np.expand_dims(x, tuple(axes))


@corrects("Flatten")
def flatten(call: Call, x: Array, *, axis: int = 1) -> Array:
    if abs(axis) > x.ndim:
        raise ValueError(f"a tensor of rank {x.ndim} has no axis {axis}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@corrects("Slice")
def slice_(
    call: Call, x: Array, *operands: Array | None, starts: object = (), ends: object = (), axes: object = ()
) -> Array:
    """Backwards from before the start, the specification gives the first element, and numpy nothing."""
    if len(operands) == 4 and operands[0] is not None and operands[3] is not None:
        first, last, sliced, steps = operands[0], operands[1], operands[2], operands[3]
        sizes = np.take(x.shape, np.arange(first.size) if sliced is None else sliced)
        operands = (np.maximum(first, -sizes), last, sliced, steps)
    return call.uncorrected(x, *operands)[0]


@corrects("Pad")
def pad(
    call: Call, x: Array, *operands: Array | None, mode: str = "constant", pads: object = (), value: float = 0
) -> Array:
    """onnx.reference will not reflect the images of an empty batch."""
    if x.ndim and not len(x) and mode == "reflect":
        return call.uncorrected(np.zeros((1, *x.shape[1:]), x.dtype), *operands)[0][:0]
    return call.uncorrected(x, *operands)[0]


@corrects("CumSum")
def cum_sum(call: Call, x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> tuple[Array, ...]:
    """Converters also write the axis as a vector of one element."""
    return call.uncorrected(x, axis.reshape(()))


@corrects("TopK")
def top_k(
    call: Call, x: Array, count: Array | None = None, *, axis: int = -1, k: int = 0, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    """Of equal elements, the first comes first. Sorted results are also right where none are asked for."""
    k = k if count is None else count.item()
    rows = np.moveaxis(x, axis, -1)
    if not 0 <= k <= rows.shape[-1]:
        raise ValueError(f"there are no {k} of {rows.shape[-1]} elements")
    if largest:
        order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(rows, kind="stable")
    indices = np.moveaxis(order[..., :k], -1, axis).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices


@corrects("GatherND")
def gather_nd(call: Call, x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return np.asarray(x[(*batches, *np.moveaxis(indices, -1, 0))], x.dtype)


@corrects("ScatterND")
def scatter_nd(call: Call, x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    if reduction == "mean":
        return call.uncorrected(x, indices, updates)[0]
    return _scattered(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


@corrects("ScatterElements", "Scatter")
def scatter_elements(
    call: Call, x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    if reduction == "mean":
        return call.uncorrected(x, indices, updates)[0]
    where: list[Array] = list(np.indices(indices.shape, sparse=True))
    where[axis] = indices
    return _scattered(x, tuple(where), updates, reduction)


def _scattered(x: Array, where: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    y = x.copy()
    if reduction == "none":
        y[where] = updates
    else:
        choose(_REDUCTIONS, reduction).at(y, where, updates)
    return y
