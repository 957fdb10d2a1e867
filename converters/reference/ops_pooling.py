"""Pools, as one pass over the input for each place in the kernel."""

import math
from collections.abc import Sequence

import numpy as np

from ..backend import Array
from .corrections import Call, along, corrects
from .windows import Axis, lay_out, padded, taps


@corrects("MaxPool")
def max_pool(
    call: Call,
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> tuple[Array, ...]:
    axes = lay_out(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    source = padded(x, axes, np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf)
    first, *others = taps(axes)
    y = source[first].copy()
    for tap in others:
        np.maximum(y, source[tap], out=y)
    if call.outputs == 1:
        return (y,)
    numbers = padded(_numbered(x.shape, storage_order), axes, -1)
    indices = np.full(y.shape, -1, np.int64)
    for tap in taps(axes):
        is_peak = (source[tap] == y) | np.isnan(source[tap])
        indices = np.where((indices < 0) & is_peak, numbers[tap], indices)
    return y, indices


@corrects("AveragePool")
def average_pool(
    call: Call,
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    """What a window of `ceil_mode` reaches beyond the pads is never counted."""
    axes = lay_out(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = _sums(x, axes)
    for at, axis in enumerate(axes):
        low, high = (-axis.before, axis.size + axis.after) if count_include_pad else (0, axis.size)
        positions = axis.positions()
        y /= along(((low <= positions) & (positions < high)).sum(axis=1), 2 + at, x.ndim)
    return y.astype(x.dtype)


@corrects("LpPool")
def lp_pool(
    call: Call,
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: float = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    axes = lay_out(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return (_sums(np.abs(x.astype(np.float64)) ** p, axes) ** (1 / p)).astype(x.dtype)


@corrects("GlobalAveragePool")
def global_average_pool(call: Call, x: Array) -> Array:
    sums = x.sum(tuple(range(2, x.ndim)), np.float64, keepdims=True)
    return np.asarray(sums / math.prod(x.shape[2:]), x.dtype)


def _sums(x: Array, axes: Sequence[Axis]) -> Array:
    source = padded(x, axes)
    total = np.zeros((*x.shape[:2], *(axis.count for axis in axes)))
    for tap in taps(axes):
        total += source[tap]
    return total


def _numbered(shape: Sequence[int], column_major: int) -> Array:
    """The flat index of each element. The order applies within one channel's image."""
    image = math.prod(shape[2:])
    starts = np.arange(shape[0] * shape[1]).reshape(*shape[:2], *[1] * len(shape[2:])) * image
    return starts + np.arange(image).reshape(shape[2:], order="F" if column_major else "C")
