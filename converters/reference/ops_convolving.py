"""Convolutions, as matrix products."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..backend import Array
from .corrections import Call, along, corrects, wide
from .windows import lay_out, padded, span, split_padding

PATCH_ELEMENTS = 2**22
"""About so many elements of the input's patches are copied out at a time."""


@corrects("Conv")
def conv(
    call: Call,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    _check_kernel(w, kernel_shape)
    if x.shape[1] != w.shape[1] * group:
        raise ValueError("the weights do not fit the input's channels")
    axes = lay_out(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    rank, counts = len(axes), [axis.count for axis in axes]
    filters = wide(w).reshape(group, len(w) // group, -1)
    y = np.zeros((len(x), len(w), *counts), filters.dtype)
    if not y.size:
        return y.astype(x.dtype)
    spans = [span(axis.kernel, axis.dilation) for axis in axes]
    windows = sliding_window_view(padded(wide(x), axes), spans, tuple(range(2, x.ndim)))
    steps = [axis.stride for axis in axes] + [axis.dilation for axis in axes]
    windows = windows[:, :, *(slice(None, None, step) for step in steps)]
    rows = max(1, PATCH_ELEMENTS * counts[0] // windows[0].size)
    for image, row in product(range(len(x)), range(0, counts[0], rows)):
        part = y[image, :, row : row + rows]
        patches = np.moveaxis(windows[image, :, row : row + rows], range(-rank, 0), range(1, rank + 1))
        part[...] = (filters @ np.ascontiguousarray(patches).reshape(group, filters.shape[2], -1)).reshape(part.shape)
    return _biased(y, bias).astype(x.dtype, copy=False)


@corrects("ConvTranspose")
def conv_transpose(
    call: Call,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    _check_kernel(w, kernel_shape)
    sizes, rank = x.shape[2:], x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    full = [
        (size - 1) * stride + span(kernel, dilation) + extra
        for size, stride, kernel, dilation, extra in zip(
            sizes, strides, w.shape[2:], dilations, output_padding or [0] * rank, strict=True
        )
    ]
    filters = wide(w).reshape(group, len(w) // group, w.shape[1], *w.shape[2:])
    columns = wide(x).reshape(len(x), group, len(w) // group, math.prod(sizes))
    y = np.zeros((len(x), group * w.shape[1], *full), columns.dtype)
    for place in np.ndindex(*w.shape[2:]):
        reached = (
            slice(at * dilation, at * dilation + size * stride, stride)
            for at, dilation, size, stride in zip(place, dilations, sizes, strides, strict=True)
        )
        share = np.ascontiguousarray(filters[(..., *place)].swapaxes(1, 2)) @ columns
        y[:, :, *reached] += share.reshape(*y.shape[:2], *sizes)

    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [size * stride for size, stride in zip(sizes, strides, strict=True)]
        side = auto_pad if auto_pad.startswith("SAME") else "SAME_LOWER"
        starts = [split_padding(max(0, have - want), side)[0] for have, want in zip(full, wanted, strict=True)]
    elif auto_pad in ("NOTSET", "VALID", ""):
        pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
        starts, wanted = list(pads[:rank]), [have - pads[at] - pads[rank + at] for at, have in enumerate(full)]
    else:
        raise NotImplementedError(f"auto_pad {auto_pad}")
    y = y[:, :, *(slice(start, start + want) for start, want in zip(starts, wanted, strict=True))]
    y = np.pad(y, [(0, 0), (0, 0), *((0, want - have) for want, have in zip(wanted, y.shape[2:], strict=True))])
    return _biased(y, bias).astype(x.dtype, copy=False)


def _check_kernel(w: Array, kernel_shape: Sequence[int]) -> None:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError("kernel_shape does not fit the weights")


def _biased(y: Array, bias: Array | None) -> Array:
    if bias is not None:
        y += along(bias.astype(y.dtype), 1, y.ndim)
    return y
