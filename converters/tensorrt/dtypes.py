"""TensorRT's element types as numpy's, and conversions between them."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ..backend import Array

DType = np.dtype[Any]

_NUMPY: dict[str, Any] = {
    "FLOAT": np.float32,
    "HALF": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "FP8": ml_dtypes.float8_e4m3fn,
    "FP4": ml_dtypes.float4_e2m1fn,
    "E8M0": ml_dtypes.float8_e8m0fnu,
    "INT64": np.int64,
    "INT32": np.int32,
    "INT8": np.int8,
    "UINT8": np.uint8,
    "INT4": ml_dtypes.int4,
    "BOOL": np.bool_,
}
_NARROW_FLOATS = {np.dtype(_NUMPY[name]) for name in ("HALF", "BF16", "FP8", "FP4", "E8M0")}
_FOUR_BIT = {np.dtype(_NUMPY[name]) for name in ("INT4", "FP4")}


def to_numpy(name: str) -> DType:
    """The numpy type for the name of a member of TensorRT's DataType."""
    dtype: DType = np.dtype(_NUMPY[name])
    return dtype


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype in _NARROW_FLOATS


def limits(dtype: DType) -> Any:
    """`finfo` or `iinfo`, for the narrow types too."""
    describe: Any = ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo
    return describe(dtype)


def widen(value: Array) -> Array:
    """Floats of fewer than 32 bits as float32, and anything else as it is."""
    return value.astype(np.float32) if value.dtype in _NARROW_FLOATS else value


def convert(value: Any, dtype: DType) -> Array:
    """Rounds to `dtype`. What is too large for it becomes infinite, silently, as on a GPU."""
    array = np.asarray(value)
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        return widen(array).astype(dtype)


def fits(shape: Sequence[int], declared: Sequence[int]) -> bool:
    """Whether a shape is one that `declared` allows, where -1 stands for any length."""
    return len(shape) == len(declared) and all(want in (-1, got) for got, want in zip(shape, declared, strict=True))


def to_bytes(value: Array) -> Array:
    """A tensor's memory as an engine reads it. Four-bit types go two to a byte, low half first."""
    flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    if value.dtype not in _FOUR_BIT:
        return flat
    halves = np.pad(flat & 0x0F, (0, flat.size % 2))
    return np.asarray(halves[0::2] | (halves[1::2] << 4))


def from_bytes(raw: Array, dtype: DType, shape: Sequence[int]) -> Array:
    """The inverse of `to_bytes`. The result does not share memory with `raw`."""
    if dtype in _FOUR_BIT:
        raw = np.stack([raw & 0x0F, raw >> 4], axis=1).reshape(-1)[: math.prod(shape)]
    return raw.copy().view(dtype).reshape(shape)
