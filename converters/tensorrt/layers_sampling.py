"""Layers that interpolate between pixels: resize and grid sample."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..backend import Array
from .coordinates import reflect
from .kernels import Dims, StopError, along, computes, dims_of

_ROUNDING: dict[str, Callable[[Array], Any]] = {
    "FLOOR": np.floor,
    "CEIL": np.ceil,
    "HALF_UP": lambda position: np.floor(position + 0.5),
    "HALF_DOWN": lambda position: np.ceil(position - 0.5),
}
_GRID_CUBIC_COEFFICIENT = -0.75


def _taps(position: Array, mode: str, a: float) -> list[tuple[Array, Array]]:
    """The pixels that linear or cubic interpolation reads around each position, with their weights."""
    left = np.floor(position)
    t = position - left
    if mode == "LINEAR":
        return [(left, 1 - t), (left + 1, t)]

    def near(d: Array) -> Any:
        return ((a + 2) * d - (a + 3)) * d * d + 1

    def far(d: Array) -> Any:
        return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a

    return [(left - 1, far(1 + t)), (left, near(t)), (left + 1, near(1 - t)), (left + 2, far(2 - t))]


@computes("RESIZE")
def resize(
    x: Array,
    dimensions: Array | None = None,
    *,
    shape: Dims | None,
    scales: list[float],
    resize_mode: str,
    coordinate_transformation: str,
    selector_for_single_pixel: str,
    nearest_rounding: str,
    cubic_coeff: float,
    exclude_outside: int,
) -> Array:
    if dimensions is None and scales:
        shape = tuple(
            int(np.float32(length) * np.float32(scale)) for length, scale in zip(x.shape, scales, strict=True)
        )
    shape = dims_of(dimensions, shape)
    if min(shape) < 0 or (x.size == 0 and 0 not in shape):
        raise StopError(f"a tensor of shape {x.shape} cannot be resized to {shape}")
    if 0 in shape:
        return np.empty(shape, x.dtype)
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if old == new:
            continue
        upper = new == 1 and selector_for_single_pixel == "UPPER"
        position = np.zeros(1) if upper else _origins(old, new, coordinate_transformation)
        if resize_mode == "NEAREST":
            x = x.take(_ROUNDING[nearest_rounding](position).astype(np.intp), axis, mode="clip")
            continue
        taps = _taps(position, resize_mode, cubic_coeff)
        if exclude_outside:
            taps = [(pixel, weight * ((pixel >= 0) & (pixel < old))) for pixel, weight in taps]
        total = sum(weight for _, weight in taps)
        x = np.asarray(
            sum(
                x.take(pixel.astype(np.intp), axis, mode="clip") * along(weight / total, axis, x.ndim)
                for pixel, weight in taps
            ),
            np.float32,
        )
    return x


def _origins(old: int, new: int, transformation: str) -> Any:
    """Where each new pixel lies in the input. Only the two lengths count, even where a scale set the new one.

    Each formula divides integers once, so that a position exactly between two pixels stays exact.
    """
    index = np.arange(new)
    if transformation == "ALIGN_CORNERS":
        return index * (old - 1) / max(new - 1, 1)
    if transformation == "HALF_PIXEL":
        return ((2 * index + 1) * old - new) / (2 * new)
    return index * old / new


@computes("GRID_SAMPLE")
def grid_sample(x: Array, grid: Array, *, interpolation_mode: str, align_corners: bool, sample_mode: str) -> Array:
    lengths = x.shape[2:]

    def confine(position: Array, length: int) -> Any:
        if sample_mode == "REFLECT":
            margin = 0 if align_corners else 0.5
            position = reflect(position, -margin, length - 1 + margin)
        return position if sample_mode == "FILL" else np.clip(position, 0, length - 1)

    def taps(unit: Array, length: int) -> list[tuple[Array, Array]]:
        position = (unit + 1) / 2 * (length - 1) if align_corners else ((unit + 1) * length - 1) / 2
        if interpolation_mode == "NEAREST":
            found = [(np.rint(confine(position, length)), np.ones_like(position))]
        elif interpolation_mode == "LINEAR":
            found = _taps(confine(position, length), "LINEAR", 0)
        else:
            cubic = _taps(position, "CUBIC", _GRID_CUBIC_COEFFICIENT)
            found = [(confine(pixel, length), weight) for pixel, weight in cubic]
        return [
            (np.nan_to_num(pixel).clip(0, length - 1).astype(np.intp), weight * ((pixel >= 0) & (pixel < length)))
            for pixel, weight in found
        ]

    # The grid's last axis lists the innermost coordinate first.
    per_axis = [taps(grid[..., -1 - axis], length) for axis, length in enumerate(lengths)]
    batch = along(np.arange(len(x)), 0, grid.ndim - 1)
    channels_last = np.moveaxis(x, 1, -1)
    y = np.zeros((*grid.shape[:-1], x.shape[1]), np.float32)
    for corner in itertools.product(*per_axis):
        pixels, weights = zip(*corner, strict=True)
        weight = np.prod(weights, axis=0)[..., None]
        y += np.where(weight == 0, 0, channels_last[(batch, *pixels)] * weight)
    return np.moveaxis(y, -1, 1)
