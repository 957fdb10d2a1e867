"""Facts about floating-point types, including those that numpy lacks."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph.structure import DType

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
HALVES: dict[str, DType] = {"fp16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16)}
TF32_EPS = 2.0**-10

MASK_BELOW = -9e3
"""Attention masks add -1e4 or less to mean "minus infinity"."""
SURE_MASK = 1e8
"""A magnitude that no activation of a working model reaches."""


@cache
def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def is_half(dtype: DType | None) -> bool:
    return dtype is not None and dtype.itemsize == 2 and is_float(dtype)


def _limits(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


@cache
def eps(dtype: DType) -> float:
    return float(_limits(dtype).eps)


@cache
def smallest_normal(dtype: DType) -> float:
    return float(_limits(dtype).smallest_normal)


@cache
def largest(dtype: DType) -> float:
    return float(_limits(dtype).max)


def narrow(array: Array, dtype: DType) -> Array:
    """Round to `dtype`. Mask values stay finite, as converters keep them, since 0 * inf is NaN; others overflow."""
    with np.errstate(all="ignore"):
        if is_float(array.dtype) and is_half(dtype) and array.dtype.itemsize > 2:
            masks = np.isfinite(array) & (np.abs(array) >= SURE_MASK)
            array = np.where(masks, np.clip(array, -largest(dtype), largest(dtype)), array)
        return array.astype(dtype)


def exceeds(array: Array, dtype: DType) -> bool:
    """Whether narrowing would turn a finite value into an infinite one."""
    return (
        is_float(array.dtype)
        and is_float(dtype)
        and bool((np.isfinite(array) & ~np.isfinite(narrow(array, dtype))).any())
    )


def clips_positive(array: Array, dtype: DType) -> bool:
    """Whether narrowing would take a positive value for a mask, and clip it."""
    return is_float(array.dtype) and is_half(dtype) and bool((np.isfinite(array) & (array > largest(dtype))).any())
