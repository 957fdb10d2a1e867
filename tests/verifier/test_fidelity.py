"""The rating of a quantised output, on arrays."""

import numpy as np
import pytest

from opblame.verifier.numerics.fidelity import Grade, rate_choices, rate_labels, rate_values
from tests.models import normal

X = normal(40, 10)
OTHER = normal(40, 10, seed=1)
ROW = np.arange(40)[:, None]
COLUMN = np.arange(10)
LOUD = X * np.where(ROW, 1, 100)
IMAGE = normal(1, 2, 8, 8)


def noisy(x, db=30):
    return x + normal(*x.shape, seed=2) * 10 ** (-db / 20)


RUINED = {
    "one NaN": (X, np.where(X.max() == X, np.nan, X), "1 of its 400 values have become NaN"),
    "one infinity": (X, np.where(X.max() == X, -np.inf, X), "infinite"),
    "another shape": (X, X.T, "shape"),
    "all zeros": (X, 0 * X, "0.0 dB"),
    "values where there were none": (0 * X, X, "dB"),
    "a shift": (X, X + 1, "dB"),
    "a third of the rows zeroed": (X, X * (ROW % 3 > 0), "14 of its 40 rows"),
    "rows lost behind a loud one": (LOUD, np.where(ROW % 3 == 1, 0, LOUD), "rows"),
    "one offset": (X - 10, OTHER - 10, "dB"),
    "one offset, in one row": (X[0] - 100, OTHER[0] - 100, "along its last axis"),
    "one offset as low as a mask": (X - 2e4, OTHER - 2e4, "dB"),
    "an offset for each row": (X + 10 * ROW, OTHER + 10 * ROW, "along its last axis"),
    "an offset for each column": (X + 10 * COLUMN, 0 * X + 10 * COLUMN, "tells its rows apart"),
    "an offset for each pixel": (IMAGE + 20 * X[:8, :8], IMAGE[:, ::-1] + 20 * X[:8, :8], "channels"),
    "a last axis of 1": ((X - 10)[0, :, None], (OTHER - 10)[0, :, None], "dB"),
    "signal beside masks": (np.where(COLUMN < 5, X, -1e4), np.where(COLUMN < 5, OTHER, -1e4), "dB"),
    "masks lifted": (np.where(COLUMN < 5, X, -np.inf), X, "masked no more"),
    "imaginary parts": (X + 1j * X, X - 1j * X, "dB"),
}  # fmt: skip
SOUND = {
    "noise": (X, noisy(X)),
    "noise and an offset": (X - 10, noisy(X) - 10),
    "a constant": (0 * X + 3, noisy(0 * X + 3)),
    "another mask value": (np.where(COLUMN < 5, X, -3e38), np.where(COLUMN < 5, noisy(X), -np.inf)),
    "a NaN of the source's own": (np.where(ROW, X, np.nan), np.where(ROW, noisy(X), np.nan)),
    "a grey picture": (IMAGE[:, [0, 0, 0]], noisy(IMAGE[:, [0, 0, 0]])),
    "a scalar": (np.array(2.0), np.array(2.01)),
    "nothing": (X[:0], X[:0]),
}


@pytest.mark.parametrize("name", RUINED)
def test_ruined(name):
    expected, actual, loss = RUINED[name]
    rating = rate_values(expected, actual)
    assert rating.grade is Grade.RUINED
    assert loss in rating.loss


@pytest.mark.parametrize("name", SOUND)
def test_sound(name):
    assert rate_values(*SOUND[name]).grade is Grade.SOUND


def test_the_figure_is_the_ratio():
    rating = rate_values(X, noisy(X, 10))
    assert (rating.grade, round(rating.db)) == (Grade.NOISY, 10)


def test_a_faint_background_may_be_lost():
    heat = np.abs(X) * np.where(ROW < 2, 1, 1e-4)
    assert rate_values(heat, np.round(heat * 100) / 100).grade is Grade.NOISY


def test_padding_may_be_ruined_but_not_nan():
    x, used = X.reshape(2, 20, 10), np.tile(np.arange(20) < 8, (2, 1))
    spoilt = np.where(used[..., None], x, -x)
    assert [rate_values(x, spoilt, where).grade for where in (used, ~used, None)] == [Grade.SOUND, *[Grade.RUINED] * 2]
    assert rate_values(x, np.where(used[..., None], x, np.nan), used).grade is Grade.RUINED


def test_labels_are_rated_by_what_is_not_background():
    mask = np.arange(10_000) < 100
    grades = [rate_labels(mask, np.arange(10_000) < kept).grade for kept in (100, 98, 90, 0)]
    assert grades == [Grade.SOUND, Grade.SOUND, Grade.NOISY, Grade.RUINED]
    assert rate_labels(np.array([3]), np.array([4])).grade is Grade.RUINED


def choices(scores, changed, k=1):
    expected, actual = (np.argsort(-each, axis=1)[:, :k] for each in (scores, changed))
    return rate_choices(expected, actual, scores, 1).grade


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("dead", [0, -1000, -np.inf])
def test_a_choice_weighs_as_much_as_its_scores_differ(k, dead):
    scores = X + np.where(COLUMN, 0, dead)
    assert choices(scores, noisy(scores, 25), k) is Grade.SOUND
    assert choices(scores, np.where(ROW % 3, scores, OTHER + np.where(COLUMN, 0, dead)), k) is Grade.RUINED


def test_one_label():
    scores = np.array([[0, 1, -2, 3, 2.99]])
    assert choices(scores, np.array([[0, 1, -2, 3, 3.01]])) is Grade.NOISY
    assert choices(scores, -scores) is Grade.RUINED
    assert rate_choices(np.array([[3]]), np.array([[5]]), scores, 1).grade is Grade.RUINED
