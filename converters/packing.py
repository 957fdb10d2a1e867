"""The element types that numpy lacks: runtimes take them as raw bits, with the sub-byte ones packed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opblame.converters.backend import Array

SUB_BYTE_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}


def is_native(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "numpy"


def pack(array: Array) -> Array:
    """The bytes of a tensor as ONNX lays them out, low bits first."""
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if not (bits := SUB_BYTE_BITS.get(array.dtype.name)):
        return raw
    return np.packbits(np.unpackbits(raw[:, None], axis=1, count=bits, bitorder="little"), bitorder="little")


def unpack(raw: Array, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    if bits := SUB_BYTE_BITS.get(dtype.name):
        stream = np.unpackbits(raw, count=bits * int(np.prod(shape)), bitorder="little")
        raw = np.packbits(stream.reshape(-1, bits), axis=1, bitorder="little")
    return raw.reshape(-1).view(dtype).reshape(shape)
