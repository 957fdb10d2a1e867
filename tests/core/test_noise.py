"""Whether what noise moved excuses an error. A movement excuses three times as much."""

import numpy as np
import pytest
from numpy import inf, nan

from opblame.verifier.judging import noise
from opblame.verifier.judging.noise import Excess
from opblame.verifier.numerics.compare import Tolerance
from tests.core.arrays import tensor, tensors

ZEROS = [0, 0, 0]


def mismatch(expected, actual, **tolerance):
    return Excess(tensor(expected), tensor(actual), Tolerance(**tolerance))


# The mismatch, how far noise moved each element, how many it turned into or out of NaN, and whether that excuses it.
ROWS = {
    "three times the movement": (mismatch(ZEROS, [3, 0, 0]), [1, 0, 0], 0, True),
    "more than that": (mismatch(ZEROS, [3.1, 0, 0]), [1, 0, 0], 0, False),
    "nothing moves": (mismatch(ZEROS, [1e-9, 0, 0]), ZEROS, 0, False),
    "another element tips": (mismatch(ZEROS, [1, 0, 0]), [0, 0, 1], 0, True),
    "one movement, two errors": (mismatch(ZEROS, [1, 1, 0]), [0, 0, 100], 0, False),
    "each rank is covered": (mismatch(ZEROS, [3, 30, 0]), [10, 0, 1], 0, True),
    "the second rank is not": (mismatch(ZEROS, [4, 30, 0]), [100, 1, 1], 0, False),
    "the first rank is not": (mismatch(ZEROS, [1, 31, 0]), [10, 10, 10], 0, False),
    "only the excess counts": (mismatch(ZEROS, [5, 2, 2], absolute=2), [1, 0, 0], 0, True),
    "an excess too large": (mismatch(ZEROS, [5.5, 2, 2], absolute=2), [1, 0, 0], 0, False),
    "an integer tips": (mismatch(np.int32([4, 5]), np.int32([4, 6])), [1, 0], 0, True),
    "an integer jumps": (mismatch(np.int32([4, 5]), np.int32([4, 9])), [1, 0], 0, False),
    "NaN where noise makes one": (mismatch(ZEROS, [nan, 0, 0]), ZEROS, 1, True),
    "more NaN than noise makes": (mismatch(ZEROS, [nan, inf, 0]), ZEROS, 1, False),
    "no movement excuses NaN": (mismatch(ZEROS, [nan, 0, 0]), [1e30] * 3, 0, False),
    "NaN from noise excuses no number": (mismatch(ZEROS, [1, 0, 0]), ZEROS, 3, False),
    # With an rms of 5, the scales are 0.01 * (1 + 5) and 0.01 * (7 + 5), so a movement of the larger counts half.
    "a large element's movement, scaled down": (mismatch([1, 7], [1.15, 7], relative=0.01), [0, 0.1], 0, True),
    "and then too small": (mismatch([1, 7], [1.17, 7], relative=0.01), [0, 0.1], 0, False),
}


@pytest.mark.parametrize(("wrong", "spread", "unstable", "excused"), ROWS.values(), ids=ROWS)
def test_errors_and_movements_are_compared_by_rank(wrong, spread, unstable, excused):
    assert wrong.within(np.float32(spread), unstable) == excused


# What the target gave for three zeros, the trials (each a run without noise, then runs with it), and the answer.
TRIALS = {
    "no trial": ([1, 0, 0], [], False),
    "no noisy run": ([1, 0, 0], [[ZEROS]], False),
    "either sign may move it": ([1, 0, 0], [[ZEROS, ZEROS, [-1, 0, 0]]], True),
    "trials add elements": ([1, 1, 0], [[ZEROS, [1, 0, 0]], [ZEROS, [0, 0, 1]]], True),
    "one element moved twice is one": ([1, 1, 0], [[ZEROS, [1, 0, 0]], [ZEROS, [1, 0, 0]]], False),
    "movements do not add up": ([4, 0, 0], [[ZEROS, [1, 0, 0], [-1, 0, 0]], [ZEROS, [1, 0, 0]]], False),
    "a runtime that is off moves nothing": ([1, 0, 0], [[[1, 0, 0], [1, 0, 0]]], False),
    "a run of another shape is ignored": ([1, 0, 0], [[ZEROS, [9, 9]], [[0, 0], [9, 9]]], False),
    "NaN excuses NaN": ([nan, 0, 0], [[ZEROS, [0, nan, 0]]], True),
    "the same NaN twice excuses one": ([nan, nan, 0], [[ZEROS, [0, nan, 0]], [ZEROS, [0, nan, 0]]], False),
    "infinity excuses no number": ([1, 0, 0], [[ZEROS, [inf, 0, 0]]], False),
}


@pytest.mark.parametrize(("actual", "trials", "explained"), TRIALS.values(), ids=TRIALS)
def test_trials(actual, trials, explained):
    runs = [[tensors(y=values) for values in trial] for trial in trials]
    assert noise.explained({"y": mismatch(ZEROS, actual)}, runs) == ({"y"} if explained else set())


@pytest.mark.parametrize(
    ("noisy", "explained"), [({"a": [1], "b": [1]}, {"a", "b"}), ({"a": [1], "b": [0]}, {"a"}), ({"a": [1]}, {"a"})]
)
def test_every_wrong_output_needs_its_own_excuse(noisy, explained):
    wrong = {"a": mismatch([0], [1]), "b": mismatch([0], [1])}
    assert noise.explained(wrong, [[tensors(a=[0], b=[0]), tensors(**noisy)]]) == explained


def test_no_more_trials_are_run_than_it_takes():
    trials = iter([[tensors(y=[0]), tensors(y=[moved])] for moved in (0.1, 1, 2, 3)])
    assert noise.explained({"y": mismatch([0], [1])}, trials) == {"y"}
    assert len(list(trials)) == 2
