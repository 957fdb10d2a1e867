import ml_dtypes
import numpy as np
import pytest
from numpy import inf, nan

from opblame.verifier.graph import floats

F16, BF16, F8 = map(np.dtype, (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn))
F32, F64 = map(np.dtype, (np.float32, np.float64))


@pytest.mark.parametrize(
    ("dtype", "is_float", "is_half"),
    [
        *((dtype, True, True) for dtype in (F16, BF16)),
        *((dtype, True, False) for dtype in (F8, F32, F64)),
        *((np.dtype(dtype), False, False) for dtype in ("int16", "uint8", "bool", "complex64", "U2", ml_dtypes.int4)),
    ],
    ids=str,
)
def test_kinds_of_type(dtype, is_float, is_half):
    assert (floats.is_float(dtype), floats.is_half(dtype)) == (is_float, is_half)


def test_an_unknown_type_is_not_half():
    assert not floats.is_half(None)


@pytest.mark.parametrize(
    ("dtype", "fraction_bits", "bias"), [(F16, 10, 15), (BF16, 7, 127), (F32, 23, 127), (F64, 52, 1023)], ids=str
)
def test_limits_follow_from_the_layout(dtype, fraction_bits, bias):
    assert floats.eps(dtype) == 2.0**-fraction_bits
    assert floats.smallest_normal(dtype) == 2.0 ** (1 - bias)
    assert floats.largest(dtype) == (2 - 2.0**-fraction_bits) * 2.0**bias


NARROWED = {
    "a tie goes to the even neighbour": (F16, [1 + 2**-11, 1 + 3 * 2**-11], [1, 1 + 2**-9], False),
    "the last value that rounds down": (F16, [65519], [65504], False),
    "the first that overflows": (F16, [1, 65520, -7e4], [1, inf, -inf], True),
    "just short of a mask": (F16, [-9.9e7], [-inf], True),
    "masks stay finite": (F16, [-1e8, -3.4e38, 1e9], [-65504, -65504, 65504], False),
    "what is not finite stays so": (F16, [inf, -inf, nan], [inf, -inf, nan], False),
    "an underflow": (F16, [1e-12], [0], False),
    "bfloat16 has the range": (BF16, [2.0**100, 257], [2.0**100, 256], False),
    "the lowest float32 in bfloat16": (BF16, [np.finfo(F32).min], [-(2 - 2**-7) * 2.0**127], False),
}


@pytest.mark.parametrize(("dtype", "given", "rounded", "exceeds"), NARROWED.values(), ids=NARROWED)
@pytest.mark.filterwarnings("error")
def test_narrowing(dtype, given, rounded, exceeds):
    result = floats.narrow(np.float32(given), dtype)
    assert result.dtype == dtype
    np.testing.assert_array_equal(result.astype(F64), rounded)
    assert floats.exceeds(np.float32(given), dtype) == exceeds


def test_only_half_precision_spares_masks():
    assert floats.narrow(np.float64([-1e300]), F32).tolist() == [-inf]
    assert floats.exceeds(np.float64([-1e300]), F32)


def test_integers_exceed_nothing():
    assert not floats.exceeds(np.int64([10**6]), F16)
    assert not floats.exceeds(np.float32([1e30]), np.dtype(np.int8))
