"""Layers that make, reshape, cut and join tensors."""

import math
from typing import Any

import numpy as np

from ..backend import Array
from .coordinates import fold
from .dtypes import DType, convert, is_float
from .kernels import Dims, StopError, along, computes, dims_of, moves


@moves("CONSTANT")
def constant(*, weights: Array | None, shape: Dims, dtype: DType) -> Array:
    return (np.empty(0, dtype) if weights is None else weights).reshape(shape)


@moves("SHAPE")
def shape_of(x: Array) -> Array:
    return np.array(x.shape, np.int64)


@computes("FILL")
def fill(
    dimensions: Array | None = None,
    first: Array | None = None,
    second: Array | None = None,
    *,
    operation: str,
    shape: Dims | None,
    alpha: float,
    beta: float,
    dtype: DType,
    seed: int,
) -> Any:
    shape = _valid_shape(dims_of(dimensions, shape))
    wide = np.float64 if is_float(dtype) else np.int64
    a = np.asarray(alpha if first is None else first).astype(wide)
    b = np.asarray(beta if second is None else second).astype(wide)
    if operation == "RANDOM_UNIFORM":
        return a + (b - a) * np.random.default_rng(seed).random(shape)
    if operation == "RANDOM_NORMAL":
        return a + b * np.random.default_rng(seed).standard_normal(shape)
    steps = zip(shape, b.reshape(-1), strict=bool(shape))
    return a + sum(along(np.arange(length) * step, axis, len(shape)) for axis, (length, step) in enumerate(steps))


@moves("SHUFFLE")
def shuffle(
    x: Array,
    dimensions: Array | None = None,
    *,
    first_transpose: Dims,
    reshape_dims: Dims | None,
    second_transpose: Dims,
    zero_is_placeholder: bool,
) -> Array:
    x = x.transpose(first_transpose[: x.ndim])  # A permutation holds garbage past the rank.
    if dimensions is not None or reshape_dims is not None:
        x = x.reshape(_resolve(dims_of(dimensions, reshape_dims), x.shape, zero_is_placeholder))
    return x.transpose(second_transpose[: x.ndim])


def _resolve(wanted: Dims, old: Dims, zero_is_placeholder: bool) -> Dims:
    new = [
        old[axis] if length == 0 and zero_is_placeholder and axis < len(old) else length
        for axis, length in enumerate(wanted)
    ]
    known = math.prod(length for length in new if length != -1)
    if new.count(-1) == 1 and known:
        new[new.index(-1)] = math.prod(old) // known
    if min(new, default=0) < 0 or math.prod(new) != math.prod(old):
        raise StopError(f"a tensor of shape {old} cannot be reshaped to {wanted}")
    return tuple(new)


@moves("SQUEEZE")
def squeeze(x: Array, axes: Array | None = None) -> Array:
    if axes is None:
        return x.squeeze()
    if any(x.shape[axis] != 1 for axis in dims_of(axes)):
        raise StopError(f"the axes {dims_of(axes)} of shape {x.shape} cannot be squeezed")
    return x.squeeze(dims_of(axes))


@moves("UNSQUEEZE")
def unsqueeze(x: Array, axes: Array) -> Array:
    return np.expand_dims(x, dims_of(axes))


@moves("CONCATENATION")
def concatenation(*tensors: Array, axis: int) -> Array:
    if len({tensor.shape[:axis] + tensor.shape[axis + 1 :] for tensor in tensors}) > 1:
        raise StopError(f"the shapes {[tensor.shape for tensor in tensors]} cannot be joined along axis {axis}")
    return np.concatenate(tensors, axis)


@moves("SLICE")
def slice_(
    x: Array,
    starts: Array | None = None,
    sizes: Array | None = None,
    strides: Array | None = None,
    filler: Array | None = None,
    sliced_axes: Array | None = None,
    *,
    start: Dims | None,
    shape: Dims | None,
    stride: Dims | None,
    axes: Dims | None = None,
    mode: str,
) -> Array:
    size = _valid_shape(dims_of(sizes, shape))
    chosen = dims_of(sliced_axes, axes) or range(len(size))
    plan = list(zip(chosen, dims_of(starts, start), size, dims_of(strides, stride), strict=True))
    new_shape = list(x.shape)
    for axis, _, count, _ in plan:
        new_shape[axis] = count
    fill_value = np.zeros((), x.dtype) if filler is None else convert(filler, x.dtype).reshape(())
    if 0 in new_shape or (x.size == 0 and mode == "FILL"):
        return np.full(new_shape, fill_value)

    for axis, first, count, step in plan:
        length, last = x.shape[axis], first + (count - 1) * step
        if 0 <= first < length and 0 <= last < length:
            x = _strided_view(x, axis % x.ndim, first, count, step)
        elif mode == "STRICT_BOUNDS" or length == 0:
            raise StopError(f"it reads positions {first} to {last} of an axis of length {length}")
        else:
            positions = first + step * np.arange(count)
            x = x.take(fold(positions, length, mode), axis)
            if mode == "FILL":
                np.moveaxis(x, axis, 0)[(positions < 0) | (positions >= length)] = fill_value
    return x


def _strided_view(x: Array, axis: int, first: int, count: int, step: int) -> Array:
    before = (slice(None),) * axis
    view = x[(*before, slice(first, None, step or 1))][(*before, slice(count if step else 1))]
    return np.broadcast_to(view, (*x.shape[:axis], count, *x.shape[axis + 1 :]))  # A stride of 0 repeats.


@moves("PADDING")
def padding(x: Array, *, pre_padding_nd: Dims, post_padding_nd: Dims) -> Array:
    return pad(x, pre_padding_nd, post_padding_nd)


def pad(x: Array, before: Dims, after: Dims, value: float = 0) -> Array:
    """Pads the last axes. A negative amount crops."""
    if not any(before) and not any(after):
        return x
    amounts = [(0, 0)] * (x.ndim - len(before)) + list(zip(before, after, strict=True))
    x = np.pad(x, np.maximum(amounts, 0), constant_values=value)
    return x[tuple(slice(max(-b, 0), n + min(a, 0)) for n, (b, a) in zip(x.shape, amounts, strict=True))]


def _valid_shape(shape: Dims) -> Dims:
    if min(shape, default=0) < 0:
        raise StopError(f"its output would have the shape {shape}")
    return shape
