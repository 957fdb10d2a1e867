"""Matrix products."""

import math
from typing import Any

import numpy as np

from ..backend import Array
from .kernels import StopError, computes


@computes("MATRIX_MULTIPLY")
def matrix_multiply(a: Array, b: Array, *, op0: str, op1: str) -> Array:
    a = a[..., None, :] if op0 == "VECTOR" else a.mT if op0 == "TRANSPOSE" else a
    b = b[..., None] if op1 == "VECTOR" else b.mT if op1 == "TRANSPOSE" else b
    batches = zip(a.shape[:-2], b.shape[:-2], strict=True)
    if a.shape[-1] != b.shape[-2] or any(m != n and 1 not in (m, n) for m, n in batches):
        raise StopError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    if math.prod(b.shape[:-2]) == 1:  # One large product is faster than a batch of small ones.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        product = (rows @ b.reshape(b.shape[-2:])).reshape(*a.shape[:-1], b.shape[-1])
    else:
        product = np.ascontiguousarray(a) @ np.ascontiguousarray(b)  # Other layouts can miss BLAS.
    result: Array = product.squeeze(tuple(axis for axis, op in ((-2, op0), (-1, op1)) if op == "VECTOR"))
    return result


@computes("EINSUM")
def einsum(*operands: Array, equation: str) -> Any:
    return np.einsum(equation, *operands, optimize=True)
