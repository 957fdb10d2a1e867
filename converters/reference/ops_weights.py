"""ONNX Runtime's own ops that take floats or codes with quantised weights, and give floats."""

import numpy as np

from ..backend import Array
from .corrections import MICROSOFT, Call, corrects, wide
from .ops_quantised import centred, per_axis


def _unpacked(packed: Array, bits: int) -> Array:
    """Along the last axis. The first code lies in the lowest bits."""
    codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return np.asarray(codes.reshape(*packed.shape[:-1], -1))


@corrects("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    call: Call,
    a: Array,
    b: Array,
    scales: Array,
    zeros: Array | None = None,
    groups: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Array:
    """`accuracy_level` only allows a kernel to round `a`."""
    blocks = np.arange(K) // block_size if groups is None else groups[:K]
    weights = _unpacked(b.reshape(N, -1), bits)[:, :K].astype(np.float32)
    if zeros is None:
        weights -= 2 ** (bits - 1)
    else:
        weights -= (_unpacked(zeros.reshape(N, -1), bits) if zeros.dtype == np.uint8 else zeros.reshape(N, -1))[
            :, blocks
        ]
    y = wide(a) @ (weights * scales.reshape(N, -1)[:, blocks]).T
    return np.asarray(y if bias is None else y + bias, a.dtype)


@corrects("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    call: Call,
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Array:
    is_packed = data.dtype == np.uint8
    codes = (_unpacked(data, bits) if is_packed else data).astype(np.float32)
    blocks = np.arange(codes.shape[quantize_axis]) // block_size
    if zeros is not None:
        codes -= (_unpacked(zeros, bits) if is_packed else zeros).take(blocks, quantize_axis).astype(np.float32)
    elif is_packed:
        codes -= 2 ** (bits - 1)
    return np.asarray((codes * scales.take(blocks, quantize_axis)).take(indices, gather_axis), scales.dtype)


@corrects("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    call: Call,
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    y = (centred(a, a_zero, -1) * per_axis(a_scale, -1, a.ndim)) @ (
        centred(b, b_zero, -1) * per_axis(b_scale, -1, b.ndim)
    )
    return np.asarray(y if bias is None else y + bias, a_scale.dtype)


@corrects("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    call: Call, a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    low, high = a.min(initial=0), a.max(initial=0)
    scale = np.asarray((high - low) / np.float32(255) if high > low else 1, np.float32)
    zero = np.asarray(np.rint(np.clip(-low / scale, 0, 255)))
    codes = np.clip(np.rint(a / scale) + zero, 0, 255)
    return matmul_integer_to_float(call, codes, b, scale, b_scale, zero, b_zero, bias)
