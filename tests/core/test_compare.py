import math

import ml_dtypes
import numpy as np
import pytest
from numpy import inf, nan

from opblame.verifier.numerics import compare as comparing
from opblame.verifier.numerics.compare import Tolerance, compare, largest_error, number_of, relative_noise, rms
from tests.core.arrays import tensor

pytestmark = pytest.mark.filterwarnings("error")

EXACT = Tolerance()
LOOSE = Tolerance(relative=1, of_rms=1, absolute=100)
MASKS = Tolerance(masks_equal=True)
ANY_TYPE = Tolerance(same_dtype=False)
LOWEST = float(np.finfo(np.float32).min)
BF16 = ml_dtypes.bfloat16


def difference(expected, actual, tolerance=EXACT):
    return compare("y", tensor(expected), tensor(actual), tolerance)


AGREEING = {
    "equal": ([1, 2], [1, 2], EXACT),
    "empty": (np.zeros((0, 3), "f"), np.zeros((0, 3), "f"), EXACT),
    "the sign of zero": ([0.0], [-0.0], EXACT),
    "NaN and infinity in their places": ([nan, inf, -inf, 0.0], [nan, inf, -inf, -0.0], EXACT),
    "the lowest number for minus infinity": ([-inf, LOWEST], [LOWEST, -inf], EXACT),
    "exactly the error allowed": ([8], [10], Tolerance(relative=0.25)),
    "one mask for another": ([-1e9, -inf, LOWEST], [-1e4, -65504, -inf], MASKS),
    "an overflow of the reference on a probe": ([inf, nan, 1], [3, 4, 1], Tolerance(finite_only=True)),
    "another type, where that is allowed": ([0.5], np.float16([0.5]), ANY_TYPE),
    "a float for an integer": (np.int32([8]), [8.5], Tolerance(relative=0.25, same_dtype=False)),
    "an integer for a float": ([8.5], np.int32([8]), Tolerance(relative=0.25, same_dtype=False)),
    "another integer type": (np.int64([7]), np.int32([7]), ANY_TYPE),
    "strings of another width": (np.array(["a"], "U1"), np.array(["a"], "U5"), EXACT),
    "one step of bfloat16": (np.array([1], BF16), np.array([1 + 2**-7], BF16), Tolerance(relative=2**-7)),
    "complex, by modulus": (np.complex64([3 + 4j]), np.complex64([3 + 5j]), Tolerance(relative=0.25)),
}
DIFFERING = {
    "a shape that would broadcast": ([1, 1], [[1, 1]], LOOSE, "shape"),
    "another empty shape": (np.zeros((0, 3), "f"), np.zeros((3, 0), "f"), LOOSE, "shape"),
    "the shape before the type": ([1], np.int32([1, 1]), LOOSE, "shape"),
    "a type": ([1], np.float64([1]), LOOSE, "dtype"),
    "one half type for the other": (np.float16([0]), np.array([0], BF16), LOOSE, "dtype"),
    "one unit in the last place": ([1], [1 + 2**-23], EXACT, "values"),
    "less than float32 can tell": (np.float64([1]), np.float64([1 + 2**-52]), EXACT, "values"),
    "just past the error allowed": ([8], [10.001], Tolerance(relative=0.25), "values"),
    "relative to the expected value": ([1], [100], Tolerance(relative=2), "values"),
    "integers, under any tolerance": (np.int32([1000]), np.int32([1001]), LOOSE, "values"),
    "integers past 2^53": (np.int64([2**60]), np.int64([2**60 + 1]), LOOSE, "values"),
    "an integer that float32 can't hold": (np.int32([2**24 + 1]), [2**24], ANY_TYPE, "values"),
    "booleans": (np.array([True, False]), np.array([True, True]), LOOSE, "values"),
    "strings": (np.array(["a", "b"]), np.array(["a", "c"]), LOOSE, "values"),
    "an imaginary part": (np.complex64([1 + 1j]), np.complex64([1 - 1j]), Tolerance(relative=0.1), "values"),
    "an error that overflows": ([3e38], [-3e38], Tolerance(relative=0.1), "values"),
    "NaN for a number": ([1], [nan], LOOSE, "nan"),
    "a number for NaN": ([nan], [1], LOOSE, "nan"),
    "infinity for a number": ([1], [inf], LOOSE, "nan"),
    "a number for infinity": ([inf], [3e38], LOOSE, "nan"),
    "the other infinity": ([inf], [-inf], LOOSE, "nan"),
    "NaN for a mask": ([-inf], [nan], MASKS, "nan"),
    "NaN of the target's own on a probe": ([inf, 1], [inf, nan], Tolerance(finite_only=True), "nan"),
    "masks, within one graph": ([-1e9], [-1e4], EXACT, "values"),
    "a mask that is too weak": ([-1e9], [-8e3], MASKS, "values"),
    "a mask with the wrong sign": ([-1e9], [1e9], MASKS, "values"),
    "a large value that may be no mask": ([-5e4], [-2e4], MASKS, "values"),
    "a fault beside a mask": ([-1e9, 1], [-1e9, 2], Tolerance(of_rms=0.01), "values"),
    "a fault beside NaN": ([nan, 1], [nan, 2], Tolerance(relative=0.01, of_rms=0.01), "values"),
}


@pytest.mark.parametrize(("expected", "actual", "tolerance"), AGREEING.values(), ids=AGREEING)
def test_what_agrees(expected, actual, tolerance):
    found = difference(expected, actual, tolerance)
    assert (found.agrees, found.worst) == (True, None)


@pytest.mark.parametrize(("expected", "actual", "tolerance", "kind"), DIFFERING.values(), ids=DIFFERING)
def test_what_differs(expected, actual, tolerance, kind):
    found = difference(expected, actual, tolerance)
    assert (found.agrees, found.kind) == (False, kind)


@pytest.mark.parametrize(
    ("tolerance", "allowed"),
    [
        (Tolerance(relative=0.5), 3.5),
        (Tolerance(of_rms=0.5), 2.5),
        (Tolerance(absolute=2), 2),
        (Tolerance(relative=0.5, of_rms=0.5, absolute=2), 8),
    ],
)
def test_the_error_allowed_is_the_sum_of_three_terms(tolerance, allowed):
    found = difference([1, -7], [1, -6], tolerance)  # The rms is 5.
    assert (found.error, found.allowed, found.score) == pytest.approx((1, allowed, 1 / allowed))


@pytest.mark.parametrize("chunk", [1, 4, 100])
def test_the_worst_element_is_the_furthest_past_what_is_allowed(chunk, monkeypatch):
    monkeypatch.setattr(comparing, "CHUNK", chunk)
    found = difference([[64, 4, 4], [4, 2, 4]], [[96, 4.5, 4], [4, 4, 6]], Tolerance(relative=0.25))
    worst = found.worst
    assert (worst.tensor, worst.index, worst.expected, worst.actual) == ("y", [1, 1], 2, 4)
    assert (found.score, worst.allowed, worst.wrong, worst.size) == (4, 0.5, 3, 6)
    assert found.message == "expected 2 at [1, 1], got 4 (allowed error 0.5); 3 of 6 values are wrong"


@pytest.mark.parametrize("chunk", [1, 100])
def test_where_no_error_is_allowed_the_worst_is_the_largest(chunk, monkeypatch):
    monkeypatch.setattr(comparing, "CHUNK", chunk)
    assert difference(np.int32([0, 0, 0]), np.int32([1, 9, 2])).worst.index == [1]


@pytest.mark.parametrize(
    ("expected", "actual", "message"),
    [
        ([1, 1], [[1, 1]], "expected shape [2], got [1, 2]"),
        ([1], np.int8([1]), "expected float32[1], got int8[1]"),
        (np.int64(3), np.int64(4), "expected 3 at [], got 4; 1 of 1 values are wrong"),
        (np.float64([1]), np.float64([1 + 1e-12]), "expected 1 at [0], got 1.000000000001; 1 of 1 values are wrong"),
        ([0.5, 1], [nan, 1], "expected 0.5 at [0], got nan; 1 of 2 values are wrong"),
        (np.array(["a"]), np.array(["b"]), "expected 'a' at [0], got 'b'; 1 of 1 values are wrong"),
    ],
)
def test_the_message_shows_both_sides(expected, actual, message):
    assert difference(expected, actual).message == message


def test_equal_tensors_still_say_what_would_be_allowed():
    found = difference([1, 7], [1, 7], Tolerance(relative=0.5, of_rms=0.5, absolute=2))
    assert (found.score, found.error, found.allowed) == (0, 0, 7)


def test_an_excused_difference_agrees_and_keeps_its_error():
    excused = difference([1], [3]).excused()
    assert (excused.agrees, excused.error, excused.allowed) == (True, 2, 2)


@pytest.mark.parametrize(
    ("array", "value"),
    [
        (np.float32([[1], [-7]]), 5),
        (np.float32([1, 7, nan, inf, -inf, -1e4, LOWEST, 3e38]), 5),
        (np.float32([-8000]), 8000),
        (np.float32([1e20, 7e20]), 5e20),
        (np.float64([1e-30, 7e-30]), 5e-30),
        (np.float16([1000, 7000]), 5000),
        (np.array([1, 7], BF16), 5),
        (np.int8([10, 70]), 50),
        (np.complex64([3 + 4j]), 5),
        (np.float32([nan, -1e9]), 0),
        (np.float32([]), 0),
    ],
    ids=repr,
)
def test_rms_leaves_out_masks_and_what_is_not_finite(array, value):
    assert rms(array) == pytest.approx(value, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("expected", "actual", "noise", "largest"),
    [
        ([1, 7], [1, 7], 0, 0),
        ([1, 7], [2, 6], 1 / 5, 1),
        ([2, 2, 2, 2], [2, 2, 2, 5], 1.5 / 2, 3),
        ([1, -1e9], [1, -65504], 0, 0),
        ([1, 7], [1, nan], inf, inf),
        ([-1e4, -2e4], [-1e4 + 2, -2e4 + 2], 2 / 2e4, 2),
        ([0, 0], [0, 1], inf, 1),
        ([nan, 1], [5, 1], 0, inf),
        ([], [], 0, 0),
    ],
)
def test_noise_and_the_largest_error(expected, actual, noise, largest):
    pair = tensor(expected), tensor(actual)
    assert (relative_noise(*pair), largest_error(*pair)) == pytest.approx((noise, largest))


@pytest.mark.parametrize(
    ("value", "number"),
    [(np.int64(2**60 + 1), 2**60 + 1), (np.True_, 1), (BF16(0.5), 0.5), (nan, "nan"), (inf, "inf"), (-inf, "-inf")],
)
def test_a_number_in_a_report_is_valid_json(value, number):
    assert (number_of(value), type(number_of(value))) == (number, type(number))


def test_random_arrays_are_judged_as_a_plain_loop_judges_them(monkeypatch):
    monkeypatch.setattr(comparing, "CHUNK", 7)
    random, verdicts = np.random.default_rng(0), set()
    for _ in range(40):
        expected = random.standard_normal(20) * 10.0 ** random.integers(-3, 3)
        actual = expected * (1 + random.standard_normal(20) * 10 ** random.uniform(-3, -1))
        typical = math.sqrt(sum(a * a for a in expected) / 20)
        scores = [abs(a - b) / (0.01 * abs(a) + 0.002 * typical + 1e-6) for a, b in zip(expected, actual, strict=True)]
        found = difference(expected, actual, Tolerance(0.01, 0.002, 1e-6))
        assert found.score == pytest.approx(max(scores))
        assert (found.worst.wrong if found.worst else 0) == sum(score > 1 for score in scores)
        verdicts.add(found.agrees)
    assert verdicts == {True, False}
