"""Layers that quantise and dequantise: per tensor, per channel or per block."""

from typing import Any

import numpy as np

from ..backend import Array
from .dtypes import DType, convert, is_float, limits, to_numpy, widen
from .kernels import Dims, along, computes


@computes("QUANTIZE")
def quantize(
    x: Array, scale: Array, zero_point: Array | None = None, *, axis: int, block_shape: Dims | None = None, dtype: DType
) -> Any:
    scaled = x / _spread(scale, x, axis, block_shape)
    if not is_float(dtype):
        scaled = np.rint(np.where(np.isnan(scaled), 0, scaled))
    if zero_point is not None:
        scaled = scaled + _spread(zero_point.astype(np.float32), x, axis, block_shape)
    return _saturate(scaled, dtype)


@computes("DEQUANTIZE")
def dequantize(
    x: Array, scale: Array, zero_point: Array | None = None, *, axis: int, block_shape: Dims | None = None
) -> Any:
    y = x.astype(np.float32, copy=False)
    if zero_point is not None:
        y = y - _spread(zero_point.astype(np.float32), x, axis, block_shape)
    return y * _spread(scale, x, axis, block_shape)


@computes("DYNAMIC_QUANTIZE")
def dynamic_quantize(
    x: Array,
    scale_of_scales: Array | None = None,
    *,
    axis: int,
    block_size: int,
    block_shape: Dims | None = None,
    scale_type: str,
    dtype: DType,
) -> tuple[Array, Array]:
    """Each block's scale maps its largest magnitude to the largest value of the output type."""
    block = block_shape or tuple(block_size if index == axis % x.ndim else 1 for index in range(x.ndim))
    largest = np.abs(x)
    for index, size in enumerate(block):
        if size != 1:
            largest = np.maximum.reduceat(
                largest, np.arange(0, x.shape[index], size if size > 0 else x.shape[index]), index
            )
    outer = np.float32(1) if scale_of_scales is None else scale_of_scales.reshape(())
    scales = largest / float(limits(dtype).max) / outer
    if scale_type == "E8M0":  # Rounded up to a power of two, so that no element saturates.
        scales = np.exp2(np.ceil(np.log2(scales, dtype=np.float64)))
    scale_dtype = to_numpy(scale_type)
    scales = convert(_saturate(scales, scale_dtype), scale_dtype)
    step = _spread(widen(scales) * outer, x, axis, block)
    return _saturate(np.where(step == 0, 0, x / step), dtype), scales


def _saturate(x: Array, dtype: DType) -> Array:
    return np.asarray(np.clip(x, float(limits(dtype).min), float(limits(dtype).max)))


def _spread(factors: Array, x: Array, axis: int, block_shape: Dims | None) -> Array:
    """Scales or zero points, shaped to broadcast over `x`."""
    if factors.size == 1:
        return factors.reshape(())
    if factors.ndim != x.ndim:
        return along(factors, axis, x.ndim)
    for index, (length, blocks) in enumerate(zip(x.shape, factors.shape, strict=True)):
        if blocks not in (1, length):
            size = block_shape[index] if block_shape else -(-length // blocks)
            factors = factors.take(np.arange(length) // size, index)
    return factors
