"""The table of docs/reference/method.md, "The error allowed"."""

import ml_dtypes
import numpy as np
import pytest

from opblame.verifier.numerics.compare import Tolerance
from opblame.verifier.numerics.tolerance import tolerance_for

EPS = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "float64": 2**-52, "tf32": 2**-10}
TINY = {"float16": 2**-14, "bfloat16": 2**-126, "float32": 2**-126, "float64": 2**-1022, "tf32": 2**-126}


def allowed(ops, dtype, **where):
    tolerance = tolerance_for(ops.split(), np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype), **where)
    return tolerance.relative, tolerance.of_rms, tolerance.absolute


@pytest.mark.parametrize("where", [{}, {"gpu": True, "tf32": True}], ids=["cpu", "gpu"])
@pytest.mark.parametrize(("dtype", "k"), [("float32", 4), ("float64", 4), ("float16", 1), ("bfloat16", 1)])
@pytest.mark.parametrize("ops", ["Add", "Pow", "Transpose Relu", "Reshape Div Gather"])
def test_what_is_rounded_once_gets_no_rms_term(ops, dtype, k, where):
    assert allowed(ops, dtype, **where) == (k * EPS[dtype], 0, k * TINY[dtype])


# The ops, their type, where they run, k, and whose eps it multiplies.
ROWS = {
    "two roundings": ("Add Mul", "float32", {}, 300, "float32"),
    "a product": ("MatMul", "float32", {}, 300, "float32"),
    "a product of doubles": ("MatMul", "float64", {}, 300, "float64"),
    "an unknown op": ("Unheard", "float32", {}, 300, "float32"),
    "a norm": ("LayerNormalization", "float32", {}, 32, "float32"),
    "a norm between moves": ("Reshape RMSNormalization Transpose", "float32", {}, 32, "float32"),
    "a norm and a sum": ("LayerNormalization Add", "float32", {}, 300, "float32"),
    "half": ("MatMul", "float16", {}, 1, "float16"),
    "a half norm": ("LayerNormalization", "bfloat16", {}, 1, "bfloat16"),
    "a half product on a GPU": ("Conv", "float16", {"gpu": True}, 16, "float16"),
    "a half softmax on a GPU": ("Softmax", "float16", {"gpu": True}, 1, "float16"),
    "a full product on a GPU": ("Conv", "float32", {"gpu": True}, 300, "float32"),
    "a product in TF32": ("Gemm Add", "float32", {"tf32": True}, 2, "tf32"),
    "TF32 is only for products": ("Softmax", "float32", {"tf32": True}, 300, "float32"),
    "TF32 is not for halves": ("Gemm", "bfloat16", {"tf32": True}, 1, "bfloat16"),
    "16 roundings": ("Add " * 16, "float32", {}, 300, "float32"),
    "four times as many": ("Add " * 64, "float32", {}, 600, "float32"),
    "exact ops do not count": ("MatMul " + "Relu " * 64, "float32", {}, 300, "float32"),
    "complex64": ("DFT", "complex64", {}, 300, "float32"),
    "complex128": ("DFT", "complex128", {}, 300, "float64"),
}


@pytest.mark.parametrize(("ops", "dtype", "where", "k", "unit"), ROWS.values(), ids=ROWS)
def test_other_ops(ops, dtype, where, k, unit):
    assert allowed(ops, dtype, **where) == (k * EPS[unit], k * EPS[unit], k * TINY[unit])


def test_a_saturating_op_gets_an_absolute_allowance():
    assert allowed("Sigmoid", "float32") == pytest.approx((300 * 2**-23, 300 * 2**-23, 300 * 2**-29), abs=0, rel=1e-9)


@pytest.mark.parametrize("dtype", ["int32", "uint8", "bool", "U3", ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_integers_and_the_smallest_floats_are_exact(dtype):
    assert tolerance_for(["MatMul", "Sigmoid"], np.dtype(dtype), tf32=True, gpu=True) == Tolerance()
