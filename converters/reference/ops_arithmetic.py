"""The Softmax family, normalisations, and other arithmetic."""

import math

import numpy as np

from ..backend import Array
from .corrections import Call, along, corrects, wide

ERF_CHUNK = 2**12
"""numpy has no erf, so each element becomes a Python object."""


@corrects("Softmax", before=13)
def softmax(call: Call, x: Array, *, axis: int = 1) -> Array:
    powers = np.exp(_below_peak(x, axis))
    return _like(powers / powers.sum(axis=1, keepdims=True), x)


@corrects("LogSoftmax", before=13)
def log_softmax(call: Call, x: Array, *, axis: int = 1) -> Array:
    shifted = _below_peak(x, axis)
    return _like(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)), x)


@corrects("Hardmax", before=13)
def hardmax(call: Call, x: Array, *, axis: int = 1) -> Array:
    rows = _rows(x, axis)
    return _like(np.arange(rows.shape[1]) == rows.argmax(axis=1)[:, None], x) if x.size else x


@corrects("BatchNormalization", before=14)
def batch_normalization(
    call: Call,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 0,
) -> Array:
    """A node with one output infers, so `momentum` plays no part. One with more trains, and is refused for them."""
    if call.opset < 7 and not is_test:
        raise NotImplementedError("training")
    scale, bias, mean, variance = (
        along(wide(each), 1, x.ndim) if spatial else wide(each) for each in (scale, bias, mean, variance)
    )
    return _like((wide(x) - mean) / np.sqrt(variance + epsilon) * scale + bias, x)


@corrects("LayerNormalization")
def layer_normalization(
    call: Call,
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, ...]:
    """`stash_type` is the least precision to compute in: neither PyTorch nor a runtime narrows float64 to it."""
    if x.dtype != np.float64 or stash_type != 1:
        return call.uncorrected(x, scale, bias)
    axes = tuple(range(axis % x.ndim, x.ndim))
    mean = x.mean(axes, keepdims=True)
    inverse = 1 / np.sqrt(np.square(x - mean).mean(axes, keepdims=True) + np.float32(epsilon))
    y = (x - mean) * inverse * scale
    return y if bias is None else y + bias, mean.astype(np.float32), inverse.astype(np.float32)


@corrects("Erf")
def erf(call: Call, x: Array) -> Array:
    flat = x.reshape(-1)
    y = np.empty_like(flat)
    for start in range(0, flat.size, ERF_CHUNK):
        part = flat[start : start + ERF_CHUNK].tolist()
        y[start : start + ERF_CHUNK] = np.fromiter(map(math.erf, part), np.float64, len(part))
    return y.reshape(x.shape)


@corrects("ReduceSumSquare")
def reduce_sum_square(
    call: Call, x: Array, *operands: Array, axes: object = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    """numpy widens a sum of integers."""
    return call.uncorrected(x, *operands)[0].astype(x.dtype, copy=False)


@corrects("STFT")
def stft(call: Call, signal: Array, *operands: Array, onesided: int = 1) -> Array:
    """PyTorch exports a real signal without its last axis, and ONNX Runtime takes it so."""
    return call.uncorrected(signal[..., None] if signal.ndim == 2 else signal, *operands)[0]


def _rows(x: Array, axis: int) -> Array:
    """Before opset 13, all axes from `axis` on count as one."""
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"a tensor of rank {x.ndim} has no axis {axis}")
    return wide(x).reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _below_peak(x: Array, axis: int) -> Array:
    rows = _rows(x, axis)
    peaks: Array = rows.max(axis=1, keepdims=True, initial=-np.inf)
    return rows - peaks


def _like(y: Array, x: Array) -> Array:
    return y.reshape(x.shape).astype(x.dtype, copy=False)
