"""Quantisation, as the arithmetic that defines it."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from opblame.verifier.fixing.builder import Builder, Value, require
from opblame.verifier.fixing.identities.catalogue import Cost, identity
from opblame.verifier.fixing.identities.common import along, is_float, wide
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import DType

EXACT_TERMS = 2**24 // 255**2
"""So many products of two bytes add up exactly in float32."""


def _spread(b: Builder, value: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or a zero point, shaped to broadcast over `x`."""
    if block:
        return value.take(axis, b.arange(x.size(axis)) / block)
    return value.reshape() if value.dims in ([], [1]) else along(value, axis, x.rank)


def _codes(b: Builder, steps: Value, zero: Value | None, dtype: DType) -> Value:
    require("int" in dtype.name)
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    codes = b.Round(steps) + zero.to(steps.dtype) if zero else b.Round(steps)
    return b.Min(b.Max(codes, limits.min), limits.max).to(dtype)


def _less_zero(x: Value, zero: Value | None, dtype: type = np.float32) -> Value:
    return x.to(dtype) - zero.to(dtype) if zero else x.to(dtype)


@identity("QuantizeLinear", "written as arithmetic")
def quantise(
    b: Builder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    require(is_float(x))
    steps = wide(x.to(scale.dtype) / _spread(b, scale, x, axis, block_size))
    return _codes(b, steps, zero and _spread(b, zero.to(np.float32), x, axis, block_size), b.result.dtype)


@identity("DequantizeLinear", "written as arithmetic")
def dequantise(
    b: Builder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    steps = _less_zero(x, zero and _spread(b, zero.to(np.float32), x, axis, block_size))
    return (steps * _spread(b, scale.to(np.float32), x, axis, block_size)).to(b.result.dtype)


def _integer_product(x: Value, x_zero: Value | None, y: Value, y_zero: Value | None) -> Value:
    require(not is_float(x) and not is_float(y))
    dtype = np.float32 if (x.dims[-1] or math.inf) <= EXACT_TERMS else np.int32
    rows = x_zero.unsqueeze(1) if x_zero and x_zero.rank == 1 and x.rank > 1 else x_zero
    return _less_zero(x, rows, dtype) @ _less_zero(y, y_zero, dtype)


@identity("MatMulInteger", "written as a MatMul")
def integer_product(b: Builder, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None) -> Value:
    return _integer_product(x, x_zero, y, y_zero).to(np.int32)


@identity("QLinearMatMul", "written as a MatMul and arithmetic")
def quantised_product(b: Builder, *inputs: Value) -> Value:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    rows = x_scale.unsqueeze(1) if x_scale.rank == 1 and x.rank > 1 else x_scale
    factor = wide(rows) * wide(y_scale) / wide(scale)
    return _codes(b, _integer_product(x, x_zero, y, y_zero).to(np.float32) * factor, zero, zero.dtype)


def _integer_conv(
    b: Builder, x: Value, x_zero: Value | None, w: Value, w_zero: Value | None, **attributes: Any
) -> Value:
    require(math.prod(w.shape[1:]) <= EXACT_TERMS)
    return b.Conv(
        _less_zero(x, x_zero), _less_zero(w, w_zero and _spread(b, w_zero.to(np.float32), w, 0)), **attributes
    )


@identity("ConvInteger", "written as a Conv")
def integer_conv(
    b: Builder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Value:
    return b.Round(_integer_conv(b, x, x_zero, w, w_zero, **attributes)).to(np.int32)


@identity("QLinearConv", "written as a Conv and arithmetic")
def quantised_conv(b: Builder, *inputs: Value, **attributes: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    total = _integer_conv(b, x, x_zero, w, w_zero, **attributes)
    total = total + along(bias[0].to(np.float32), 1, x.rank) if bias else total
    return _codes(b, total * _spread(b, x_scale * w_scale / scale, x, 1), zero, zero.dtype)


@identity("Cast CastLike", "written as a quantisation with a scale of 1", Cost.ADAPTS)
def cast_as_quantisation(b: Builder, x: Value, like: Value | None = None, *, saturate: int = 1, to: int = 0) -> Value:
    end, one = b.result.dtype, b.constant(1, np.float32)
    if x.dtype.itemsize == 1 and floats.is_float(end):
        return b.DequantizeLinear(x, one).to(end)
    require(is_float(x) and floats.is_float(end) and end.itemsize == 1)
    return b.QuantizeLinear(x.to(np.float32), one, b.constant(0, end), saturate=None if saturate else 0)
