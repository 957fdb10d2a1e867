"""ONNX Runtime's own ops for QOperator files. Each is its float op between a dequantiser and a quantiser."""

from functools import partial
from typing import Any

import numpy as np

from ..backend import Array
from .corrections import MICROSOFT, Call, corrects
from .ops_pooling import average_pool
from .ops_quantised import centred, per_axis, saturated


def _floats(x: Array, scale: Array, zero: Array | None, axis: int = -1) -> Array:
    return np.asarray(centred(x, zero, axis) * per_axis(scale, axis, x.ndim))


def _codes(y: Array, scale: Array, zero: Array | None, like: Array) -> Array:
    return saturated(y / scale.reshape(()), np.zeros((), like.dtype) if zero is None else zero.reshape(()))


def _binary(
    function: np.ufunc,
    call: Call,
    a: Array,
    a_scale: Array,
    a_zero: Array | None,
    b: Array,
    b_scale: Array,
    b_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
) -> Array:
    return _codes(function(_floats(a, a_scale, a_zero), _floats(b, b_scale, b_zero)), scale, zero, a)


corrects("QLinearAdd", domain=MICROSOFT)(partial(_binary, np.add))
corrects("QLinearMul", domain=MICROSOFT)(partial(_binary, np.multiply))


@corrects("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(
    call: Call, x: Array, x_scale: Array, x_zero: Array | None, scale: Array, zero: Array | None = None
) -> Array:
    return _codes(1 / (1 + np.exp(-_floats(x, x_scale, x_zero))), scale, zero, x)


@corrects("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(
    call: Call,
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
    *,
    alpha: float = 0.01,
) -> Array:
    values = _floats(x, x_scale, x_zero)
    return _codes(np.where(values < 0, values * alpha, values), scale, zero, x)


@corrects("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    call: Call, x: Array, x_scale: Array, x_zero: Array | None, scale: Array, zero: Array, *, opset: int, axis: int = -1
) -> Array:
    values = _floats(x, x_scale, x_zero)
    axes = axis if opset >= 13 else tuple(range(axis % x.ndim, x.ndim))
    powers = np.exp(values - values.max(axes, keepdims=True))
    return _codes(powers / powers.sum(axes, keepdims=True), scale, zero, x)


@corrects("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(call: Call, scale: Array, zero: Array, *parts: Any, axis: int) -> Array:
    joined = np.concatenate([_floats(*parts[at : at + 3]) for at in range(0, len(parts), 3)], axis)
    return _codes(joined, scale, zero, zero)


@corrects("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(
    call: Call, x: Array, x_scale: Array, x_zero: Array, scale: Array, zero: Array, *, channels_last: int = 0
) -> Array:
    axes = tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    return _codes(_floats(x, x_scale, x_zero).mean(axes, keepdims=True), scale, zero, x)


@corrects("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(
    call: Call,
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Array:
    axis = -1 if channels_last else 1
    pooled = average_pool(call, np.moveaxis(_floats(x, x_scale, x_zero), axis, 1), **window)
    return _codes(np.moveaxis(pooled, 1, axis), scale, zero, x)


@corrects("QGemm", domain=MICROSOFT)
def qgemm(
    call: Call,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    bias: Array | None = None,
    scale: Array | None = None,
    zero: Array | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    sums = centred(a.T if transA else a, a_zero, 0) @ centred(b.T if transB else b, b_zero, 1)
    y = (sums if bias is None else sums + bias) * (alpha * a_scale.reshape(()) * per_axis(b_scale, 1, 2))
    return np.asarray(y, np.float32) if scale is None else _codes(y, scale, zero, a)
