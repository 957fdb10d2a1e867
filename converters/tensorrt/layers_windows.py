"""Layers that slide a window over the last axes: convolution, deconvolution and pooling."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backend import Array
from .kernels import Dims, StopError, along, computes
from .layers_shaping import pad

_PATCH_ELEMENTS = 1 << 24  # The most that a convolution unfolds at once.


@dataclass
class _Window:
    size: Dims
    stride: Dims
    dilation: Dims

    @property
    def span(self) -> Array:
        return np.asarray(1 + np.multiply(self.dilation, np.subtract(self.size, 1)))

    def taps(self, counts: Dims) -> Iterator[tuple[Dims, tuple[Any, ...]]]:
        """Each position in the window, with the index of what it touches as the window makes `counts` steps."""
        for tap in np.ndindex(self.size):
            steps = zip(tap, self.dilation, self.stride, counts, strict=True)
            yield tap, (..., *(slice(t * d, t * d + n * s, s) for t, d, s, n in steps))

    def place(self, lengths: Dims, mode: str, before: Dims, after: Dims) -> tuple[Dims, Dims, Dims]:
        """The padding before and after the input, and the number of steps, on each axis."""
        if mode.startswith("SAME"):
            counts = -(np.negative(lengths) // self.stride)
            before, after = _split(np.maximum((counts - 1) * self.stride + self.span - lengths, 0), mode)
        else:
            room = np.add(lengths, before) + after - self.span
            counts = 1 + (-(-room // self.stride) if mode == "EXPLICIT_ROUND_UP" else room // self.stride)
        if (counts < 0).any():
            raise StopError(f"its window {self.size} does not fit an input of size {lengths}")
        return before, after, _dims(counts)

    def cover(self, x: Array, before: Dims, counts: Dims, value: float = 0) -> Array:
        """The input, padded to exactly what the window touches."""
        reach = np.subtract(counts, 1) * self.stride + self.span
        return pad(x, before, _dims(reach - before - x.shape[-len(counts) :]), value)


def _dims(values: Array) -> Dims:
    return tuple(values.tolist())


def _split(total: Array, mode: str) -> tuple[Dims, Dims]:
    less, more = _dims(total // 2), _dims(total - total // 2)
    return (less, more) if mode == "SAME_UPPER" else (more, less)


def _by_group(x: Array, rank: int, groups: int) -> Array:
    """[..., channels, *spatial] as [batch, groups, channels in a group, *spatial]."""
    return x.reshape(math.prod(x.shape[: -rank - 1]), groups, x.shape[-rank - 1] // groups, *x.shape[-rank:])


def _with_bias(y: Array, bias: Array | None, rank: int) -> Array:
    return y if bias is None else y + along(bias, -rank - 1, y.ndim)


def _either(tensor: Array | None, weights: Array | None) -> Any:
    return weights if tensor is None else tensor


@computes("CONVOLUTION")
def convolution(
    x: Array,
    kernel_input: Array | None = None,
    bias_input: Array | None = None,
    *,
    kernel: Array | None,
    bias: Array | None,
    num_output_maps: int,
    num_groups: int,
    kernel_size_nd: Dims,
    stride_nd: Dims,
    dilation_nd: Dims,
    padding_mode: str,
    pre_padding: Dims,
    post_padding: Dims,
) -> Array:
    rank, window = len(kernel_size_nd), _Window(kernel_size_nd, stride_nd, dilation_nd)
    before, _, counts = window.place(x.shape[-rank:], padding_mode, pre_padding, post_padding)
    shape = (*x.shape[: -rank - 1], num_output_maps, *counts)
    if 0 in shape:
        return np.empty(shape, x.dtype)
    filters = _either(kernel_input, kernel).reshape(num_groups, num_output_maps // num_groups, -1)
    images = _by_group(window.cover(x, before, counts), rank, num_groups)
    patches: Any = np.lib.stride_tricks.sliding_window_view(images, _dims(window.span), tuple(range(-rank, 0)))
    patches = patches[(..., *(slice(None, None, step) for step in (*stride_nd, *dilation_nd)))]
    patches = np.moveaxis(patches, range(-rank, 0), range(3, 3 + rank))  # [batch, group, channel, *taps, *counts]

    # Each image is unfolded a band of rows at a time, and each band is one matrix product per group.
    row = math.prod(counts[1:])
    band = max(1, _PATCH_ELEMENTS // (num_groups * filters.shape[-1] * row))
    y = np.empty((len(images), *filters.shape[:2], math.prod(counts)), np.float32)
    for image in range(len(images)):
        for top in range(0, counts[0], band):
            rows = patches[image][(..., slice(top, top + band), *[slice(None)] * (rank - 1))]
            unfolded = np.ascontiguousarray(rows).reshape(num_groups, filters.shape[-1], -1)
            y[image, ..., top * row : (top + band) * row] = filters @ unfolded
    return _with_bias(y.reshape(shape), _either(bias_input, bias), rank)


@computes("DECONVOLUTION")
def deconvolution(
    x: Array,
    kernel_input: Array | None = None,
    bias_input: Array | None = None,
    *,
    kernel: Array | None,
    bias: Array | None,
    num_output_maps: int,
    num_groups: int,
    kernel_size_nd: Dims,
    stride_nd: Dims,
    dilation_nd: Dims,
    padding_mode: str,
    pre_padding: Dims,
    post_padding: Dims,
) -> Array:
    rank, window = len(kernel_size_nd), _Window(kernel_size_nd, stride_nd, dilation_nd)
    lengths, maps = x.shape[-rank:], num_output_maps // num_groups
    images = _by_group(x, rank, num_groups)
    pixels = images.reshape(*images.shape[:3], math.prod(lengths))
    filters = _either(kernel_input, kernel).reshape(num_groups, images.shape[2], maps, *kernel_size_nd)
    full = _dims(np.subtract(lengths, 1) * stride_nd + window.span)
    y = np.zeros((len(images), num_groups, maps, *full), np.float32)
    for tap, touched in window.taps(lengths):
        y[touched] += (np.ascontiguousarray(filters[(..., *tap)].mT) @ pixels).reshape(*y.shape[:3], *lengths)
    if padding_mode.startswith("SAME"):
        pre_padding, post_padding = _split(np.maximum(window.span - stride_nd, 0), padding_mode)
    y = y.reshape(*x.shape[: -rank - 1], num_output_maps, *full)
    y = pad(y, _dims(np.negative(pre_padding)), _dims(np.negative(post_padding)))
    return _with_bias(y, _either(bias_input, bias), rank)


@computes("POOLING")
def pooling(
    x: Array,
    *,
    type: str,
    window_size_nd: Dims,
    stride_nd: Dims,
    padding_mode: str,
    pre_padding: Dims,
    post_padding: Dims,
    average_count_excludes_padding: bool,
    blend_factor: float,
) -> Any:
    rank = len(window_size_nd)
    window, lengths = _Window(window_size_nd, stride_nd, (1,) * rank), x.shape[-rank:]
    before, after, counts = window.place(lengths, padding_mode, pre_padding, post_padding)

    def pool(covered: Array, combine: np.ufunc, start: float, dtype: Any) -> Array:
        result = np.full((*covered.shape[:-rank], *counts), start, dtype)
        for _, touched in window.taps(counts):
            combine(result, covered[touched], out=result)
        return result

    def maximum() -> Array:
        return pool(window.cover(x.astype(np.float32, copy=False), before, counts, -np.inf), np.maximum, -np.inf, "f4")

    def average() -> Any:
        # What a rounded-up last window reaches beyond the padding is never counted.
        counted = pad(np.ones(lengths), before, after, 0 if average_count_excludes_padding else 1)
        divisor = pool(window.cover(counted, (0,) * rank, counts), np.add, 0, "f8")
        return pool(window.cover(x, before, counts), np.add, 0, "f8") / divisor

    if type == "MAX_AVERAGE_BLEND":
        return (1 - blend_factor) * maximum() + blend_factor * average()
    return maximum() if type == "MAX" else average()
