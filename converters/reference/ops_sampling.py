"""Resize, Upsample and GridSample.

Coordinates follow the specification's formulas in float32, the type of `scales`. Kernels compute them so, and on a
large image the rounding of a coordinate moves a result more than that of the sum does.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product

import numpy as np

from ..backend import Array
from .corrections import Call, along, choose, corrects, wide

Kernel = Callable[[Array], Array]
"""The weight of an element at some distance."""

_ROUNDING: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@corrects("Upsample")
def upsample(
    call: Call, x: Array, factors: Array | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Array:
    """Also Resize before opset 11. Neither says where a pixel lies, so this follows ONNX Runtime."""
    factors = np.array(scales, np.float32) if factors is None else factors
    for axis, scale in enumerate(factors):
        at = np.arange(_scaled(x.shape[axis], scale), dtype=np.float32) / scale
        if mode == "nearest":
            x = _nearest(x, axis, np.ceil(at) if scale < 1 else np.floor(at))
        elif scale != 1:
            x = _like(_interpolated(x, axis, at, *choose({"linear": (_tent, 1), "bilinear": (_tent, 1)}, mode)), x)
    return x


@corrects("Resize")
def resize(
    call: Call,
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    if call.opset < 11:
        return upsample(call, x, roi, mode=mode)
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    scales, counts = _extents([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    spans: Iterable[Sequence[float]] = roi.reshape(2, -1).T if crops and roi is not None else [(0, 1)] * len(axes)
    kernels: dict[str, tuple[Kernel, int]] = {"linear": (_tent, 1), "cubic": (partial(_cubic, a=cubic_coeff_a), 2)}
    y, outside = x, np.zeros((), bool)
    for axis, scale, count, (start, end) in zip(axes, scales, counts, spans, strict=True):
        size = x.shape[axis]
        if scale == 1 and count == size and (start, end) == (0, 1):
            continue
        at = _coordinates(coordinate_transformation_mode, size, count, scale, start, end)
        if crops:
            outside = outside | along((at < 0) | (at > size - 1), axis, x.ndim)
        if mode == "nearest":
            y = _nearest(y, axis, choose(_ROUNDING, nearest_mode)(at.astype(np.float64)))
        else:
            kernel, radius = choose(kernels, mode)
            y = _interpolated(y, axis, at, kernel, radius, min(scale, 1) if antialias else 1, exclude_outside)
    return _like(np.where(outside, extrapolation_value, y) if outside.any() else y, x)


@corrects("GridSample")
def grid_sample(
    call: Call, x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    if x.dtype.kind in "iubOU":
        return call.uncorrected(x, grid)[0]
    sizes = x.shape[2:]
    mode = {"bilinear": "linear", "bicubic": "cubic"}.get(mode, mode)
    taps = [
        _grid_taps(wide(grid[..., -1 - axis]), size, mode, padding_mode, align_corners)
        for axis, size in enumerate(sizes)
    ]
    pixels = np.ascontiguousarray(np.moveaxis(wide(x), 1, -1))
    images = along(np.arange(len(x)), 0, grid.ndim - 1)
    y = np.zeros((*grid.shape[:-1], x.shape[1]), pixels.dtype)
    for corner in product(*taps):
        weight = np.prod([weight for _, weight in corner], axis=0)[..., None]
        y += np.where(weight == 0, 0, weight * pixels[(images, *(index for index, _ in corner))])
    return np.moveaxis(y, -1, 1).astype(x.dtype)


def _grid_taps(grid: Array, size: int, mode: str, padding: str, corners: int) -> list[tuple[Array, Array]]:
    """Along one axis: the index and the weight of each neighbour. A cubic pads its neighbours, and not the point."""
    at = (grid + 1) / 2 * (size - 1) if corners else ((grid + 1) * size - 1) / 2
    low, width = (0.0, size - 1) if corners else (-0.5, size)

    def reflected(at: Array) -> Array:
        folded: Array = low + width - np.abs(np.abs(at - low) % (2 * width or 1) - width)
        return np.clip(folded, 0, size - 1)

    paddings: dict[str, Callable[[Array], Array]] = {
        "zeros": lambda at: at,
        "border": lambda at: np.clip(at, 0, size - 1),
        "reflection": reflected,
    }
    pad = choose(paddings, padding)
    if mode == "nearest":
        neighbours = [(np.rint(pad(at)), np.ones_like(at))]
    else:
        kernel, offsets = choose({"linear": (_tent, range(2)), "cubic": (_cubic, range(-1, 3))}, mode)
        at = pad(at) if mode == "linear" else at
        neighbours = [(pad(np.floor(at) + step), kernel(at - np.floor(at) - step)) for step in offsets]
    return [
        (np.clip(np.nan_to_num(index), 0, size - 1).astype(np.intp), np.where((index < 0) | (index >= size), 0, weight))
        for index, weight in neighbours
    ]


def _extents(shape: Sequence[int], scales: Array | None, sizes: Array | None, policy: str) -> tuple[Array, list[int]]:
    """The scale and the new length of each axis. Before opset 13, an input is left out by leaving it empty."""
    if sizes is None or not sizes.size:
        if scales is None:
            raise ValueError("there are neither scales nor sizes")
        return scales, [_scaled(size, scale) for size, scale in zip(shape, scales, strict=True)]
    scales = np.where(sizes == shape, np.float32(1), sizes.astype(np.float32) / np.array(shape, np.float32))
    if policy == "stretch":
        return scales, sizes.tolist()
    common = choose({"not_larger": scales.min(), "not_smaller": scales.max()}, policy)
    return np.full_like(scales, common), [math.floor(common * size + 0.5) for size in shape]


def _scaled(size: int, scale: float) -> int:
    return math.floor(np.float32(scale) * np.float32(size))


def _coordinates(mode: str, size: int, count: int, scale: float, start: float, end: float) -> Array:
    """Where in the input each element of the output lies."""
    steps = np.arange(count, dtype=np.float32)
    centres = (steps + 0.5) / scale - 0.5
    last, gaps = size - 1, max(count - 1, 1)
    cropped = start * last + steps * (end - start) * last / gaps if count > 1 else steps + (start + end) * last / 2
    formulas: dict[str, Array] = {
        "half_pixel": centres,
        "half_pixel_symmetric": size / 2 * (1 - count / (scale * size)) + centres,
        "pytorch_half_pixel": centres if count > 1 else steps,
        "align_corners": steps * last / gaps,
        "asymmetric": steps / scale,
        "tf_half_pixel_for_nn": (steps + 0.5) / scale,
        "tf_crop_and_resize": cropped,
    }
    return choose(formulas, mode)


def _nearest(x: Array, axis: int, at: Array) -> Array:
    return np.take(x, at.astype(np.intp), axis, mode="clip")


def _interpolated(
    x: Array, axis: int, at: Array, kernel: Kernel, radius: int, sharpness: float = 1, exclude_outside: int = 0
) -> Array:
    """Antialiasing stretches the kernel by 1 / `sharpness`. Beyond the edge, the edge repeats."""
    reach = math.ceil(radius / sharpness)
    indices = np.floor(at).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
    weights = kernel((indices - at.astype(np.float64)) * sharpness)
    if exclude_outside:
        weights = np.where((indices < 0) | (indices >= x.shape[axis]), 0, weights)
    source = x.astype(np.float64) if x.dtype.kind in "iu" else wide(x)
    weights = (weights / weights.sum(axis=0)).astype(source.dtype)
    y = np.zeros((*x.shape[:axis], len(at), *x.shape[axis + 1 :]), source.dtype)
    for index, weight in zip(indices, weights, strict=True):
        y += _nearest(source, axis, index) * along(weight, axis, x.ndim)
    return y


def _tent(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - np.abs(distance), 0))


def _cubic(distance: Array, a: float = -0.75) -> Array:
    """Keys' kernel, in factors."""
    d = np.abs(distance)
    return np.where(d <= 1, (d - 1) * ((a + 2) * d * d - d - 1), np.where(d >= 2, 0, a * (d - 1) * (d - 2) ** 2))


def _like(y: Array, x: Array) -> Array:
    if x.dtype.kind in "iu" and y.dtype.kind == "f":
        y = np.clip(np.rint(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype, copy=False)
