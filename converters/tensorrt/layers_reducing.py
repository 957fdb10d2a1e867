"""Layers that sum, rank or normalise along axes.

Sums run in float64, so that numpy's order of summation adds no error that would count against TensorRT.
"""

import math
from typing import Any

import numpy as np

from ..backend import Array
from .dtypes import is_float
from .kernels import Dims, StopError, axes_of, computes

_LARGEST_K = 3840


def _accumulator(x: Array) -> Any:
    return np.float64 if is_float(x.dtype) else np.int64


def _mean(x: Array, axes: Dims, keepdims: bool = True) -> Any:
    count = math.prod(x.shape[axis] for axis in axes)
    total = x.sum(axes, _accumulator(x), keepdims=keepdims)
    if is_float(x.dtype):
        return (total / count).astype(x.dtype)
    return np.sign(total) * (np.abs(total) // max(count, 1))


@computes("REDUCE")
def reduce(x: Array, *, op: str, axes: int, keep_dims: bool) -> Any:
    over = axes_of(axes)
    if op == "AVG":
        return _mean(x, over, keep_dims)
    if op in ("SUM", "PROD"):
        return (x.sum if op == "SUM" else x.prod)(over, _accumulator(x), keepdims=keep_dims)
    lowest, highest = (-np.inf, np.inf) if is_float(x.dtype) else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    function, start = {"MAX": (np.max, lowest), "MIN": (np.min, highest)}[op]
    return function(x, over, keepdims=keep_dims, initial=start)


@computes("CUMULATIVE")
def cumulative(x: Array, axis: Array, *, op: str, exclusive: bool, reverse: bool) -> Array:
    order = slice(None, None, -1 if reverse else 1)
    sums = {"SUM": np.cumsum}[op](np.moveaxis(x, axis.item(), 0)[order], 0, _accumulator(x))
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[order], 0, axis.item())


@computes("TOPK")
def top_k(x: Array, count: Array | None = None, *, op: str, k: int, axes: int) -> tuple[Array, Array]:
    """Among equal values, the lower index comes first."""
    (axis,) = axes_of(axes)
    k = k if count is None else int(count.item())
    if not 0 <= k <= min(x.shape[axis], _LARGEST_K):
        raise StopError(f"k is {k} on an axis of length {x.shape[axis]}, and the largest k supported is {_LARGEST_K}")
    if k == 1:
        indices = (x.argmax if op == "MAX" else x.argmin)(axis, keepdims=True)
    elif op == "MIN":
        indices = x.argsort(axis, kind="stable").take(np.arange(k), axis)
    else:  # Sorting the mirror image avoids a negation, which would overflow the lowest integer.
        ascending = np.flip(x, axis).argsort(axis, kind="stable")
        indices = x.shape[axis] - 1 - ascending.take(-1 - np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


@computes("SOFTMAX")
def softmax(x: Array, *, axes: int) -> Array:
    over = axes_of(axes)
    powers: Array = np.exp(x - x.max(over, keepdims=True, initial=-np.inf))
    powers /= powers.sum(over, np.float64, keepdims=True).astype(x.dtype)
    return powers


@computes("RAGGED_SOFTMAX")
def ragged_softmax(x: Array, bounds: Array) -> Array:
    inside = np.arange(x.shape[-1]) < bounds
    return np.where(inside, softmax(np.where(inside, x, -np.inf), axes=1 << x.ndim - 1), 0)


@computes("NORMALIZATION")
def normalization(x: Array, scale: Array, bias: Array, *, axes: int, epsilon: float, num_groups: int) -> Any:
    if num_groups == 1:
        return _standardise(x, axes_of(axes), epsilon) * scale + bias
    batch, channels, *rest = x.shape
    per_group = channels // num_groups
    grouped = x.reshape(batch, num_groups, per_group, *rest)
    y = _standardise(grouped, (2, *(axis + 1 for axis in axes_of(axes))), epsilon).reshape(x.shape)
    # The first version of the layer takes a scale and bias per group, the second per channel.
    scale, bias = (w.repeat(per_group, 1) if w.shape[1] == num_groups else w for w in (scale, bias))
    return y * scale + bias


def _standardise(x: Array, axes: Dims, epsilon: float) -> Any:
    centred = x - _mean(x, axes)
    return centred / np.sqrt(_mean(centred * centred, axes) + epsilon)


@computes("LRN")
def local_response_normalization(x: Array, *, window_size: int, alpha: float, beta: float, k: float) -> Any:
    """The window is centred on the channel, and alpha is divided by its size, as in cuDNN."""
    squares = np.moveaxis(np.square(x, dtype=np.float64), -3, -1)
    padded = np.pad(squares, [(0, 0)] * (x.ndim - 1) + [(window_size // 2, window_size // 2)])
    sums = np.lib.stride_tricks.sliding_window_view(padded, window_size, -1).sum(-1)
    return x / (k + alpha / window_size * np.moveaxis(sums, -1, -3)) ** beta
