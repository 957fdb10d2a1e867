"""Ops on quantised tensors. Integer products are made in float64, which holds them exactly and has fast kernels."""

from collections.abc import Sequence

import numpy as np
from onnx import helper

from ..backend import Array
from .corrections import Call, along, corrects
from .ops_convolving import conv


@corrects("QuantizeLinear")
def quantize_linear(
    call: Call,
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    """onnx.reference passes through int32, so that a mask value or an infinity saturates at the wrong end."""
    unstated = helper.tensor_dtype_to_np_dtype(output_dtype) if output_dtype else np.dtype(np.uint8)
    offset = np.zeros((), unstated) if zero is None else zero
    if offset.dtype.kind not in "iu" or block_size or precision:
        return call.uncorrected(x, scale, zero)[0]
    return saturated(x / per_axis(scale, axis, x.ndim), per_axis(offset, axis, x.ndim))


@corrects("DequantizeLinear", before=19)
def dequantize_linear(call: Call, x: Array, scale: Array, zero: Array | None = None, *, axis: int = 1) -> Array:
    steps = x.astype(np.float32)
    if zero is not None:
        steps -= per_axis(zero, axis, x.ndim)
    return np.asarray(steps * per_axis(scale, axis, x.ndim))


@corrects("MatMulInteger")
def matmul_integer(call: Call, a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    return _int32(centred(a, a_zero, -2) @ centred(b, b_zero, -1))


@corrects("QLinearMatMul")
def qlinear_matmul(
    call: Call,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> Array:
    if any(each.dtype.kind not in "iu" for each in (a, b, y_zero)):
        return call.uncorrected(a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero)[0]
    rank = max(a.ndim, b.ndim)
    scale = per_axis(a_scale, -2, rank).astype(np.float32) * per_axis(b_scale, -1, rank).astype(np.float32)
    return _requantised(matmul_integer(call, a, b, a_zero, b_zero), scale, y_scale, y_zero)


@corrects("ConvInteger")
def conv_integer(
    call: Call,
    x: Array,
    w: Array,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    x, w = centred(x, x_zero, 1), centred(w, w_zero, 0)
    sums = conv(
        call, x, w, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads,
        strides=strides,
    )  # fmt: skip
    return _int32(sums)


@corrects("QLinearConv")
def qlinear_conv(
    call: Call,
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    x, w = centred(x, x_zero, 1), centred(w, w_zero, 0)
    sums = conv(
        call, x, w, bias, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads,
        strides=strides,
    )  # fmt: skip
    return _requantised(_int32(sums), x_scale.reshape(()) * per_axis(w_scale, 1, x.ndim), y_scale, y_zero)


def per_axis(parameter: Array, axis: int, rank: int) -> Array:
    """One number stands for the whole tensor and a vector for an axis. Anything else broadcasts as it is."""
    if parameter.size == 1:
        return parameter.reshape(())
    return along(parameter, axis, rank) if parameter.ndim == 1 else parameter


def centred(x: Array, zero: Array | None, axis: int) -> Array:
    steps = x.astype(np.float64)
    if zero is not None:
        steps -= per_axis(zero, axis, x.ndim)
    return steps


def _int32(sums: Array) -> Array:
    return np.asarray(sums).astype(np.int64).astype(np.int32)


def _requantised(sums: Array, scale: Array, y_scale: Array, y_zero: Array) -> Array:
    return saturated(sums.astype(np.float32) * (scale / y_scale.reshape(()).astype(np.float32)), y_zero.reshape(()))


def saturated(steps: Array, zero: Array) -> Array:
    """Ties go to the even step before the zero point is added."""
    limits = np.iinfo(zero.dtype)
    rounded = np.rint(np.asarray(steps, np.result_type(steps, np.float32)))
    return np.asarray(np.fmin(np.fmax(rounded + zero, limits.min), limits.max)).astype(zero.dtype)
