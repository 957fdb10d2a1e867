"""Rates how much of an output a quantisation has kept. There is no right answer, only more or less noise.

One ratio over a whole tensor is easily fooled: an offset counts as signal, and loud rows drown quiet ones. So an output
is looked at in several ways, and the worst look is its rating.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph import floats
from opblame.verifier.numerics.compare import CHUNK, chunks

RUINED_DB = 6
"""The noise is half as large as the signal, or a quarter of the labels have changed."""
NOISY_DB = 14
BEST_DB = 150.0
CONTRAST_ALLOWANCE_DB = 4
"""Like inputs give like outputs, so less is asked of what tells rows apart. Ignoring the input gives 0 dB."""
LARGE_SHARE = 1 / 4
FEW = 8
"""Fewer values than this may lie close together by chance."""
SPARE_LABELS = 3
"""Are counted as right, so that one label of very few does not weigh as a share of many would."""
MANY_LABELS = 32
GAIN_ROWS = 4096
LEAST_GAIN = 0.05
GAIN_LEFT_OVER = 1 / 3
"""Of the error's energy, once the gain is taken out."""
GAIN_SURPRISE = 100
"""The F statistic that a gain must have, since the noise of a few values may lie along them by chance."""
NEAR_TIE = 0.2
"""Of the scores' spread."""


class Grade(IntEnum):
    SOUND = 0
    NOISY = 1
    RUINED = 2


@dataclass(frozen=True)
class Rating:
    grade: Grade
    db: float
    """The ratio of signal to noise."""
    loss: str
    """A clause that says what the figure is of, or what is lost."""


PERFECT = Rating(Grade.SOUND, BEST_DB, "nothing is lost")


@dataclass(frozen=True)
class Typical:
    """Of one output over a data set."""

    grade: Grade
    """The worst that a quarter of the samples get."""
    size: float
    """The root mean square of its amounts."""

    def excuses(self, rating: Rating, expected: Array, actual: Array) -> bool:
        """Some samples of many are poor in a sound model too: those near zero, or near a tie. Not so a broken one."""
        if rating.db > 0:
            return True
        if _is_broken(expected, actual):
            return False
        if not floats.is_float(expected.dtype):
            return expected.size < MANY_LABELS
        return bool(np.sqrt(np.square(actual.astype(np.float64) - expected).mean()) < self.size / 2)


def _is_broken(expected: Array, actual: Array) -> bool:
    return bool(
        _other_shape(expected, actual) or (floats.is_float(expected.dtype) and _broken_values(expected, actual))
    )


def worst(ratings: Iterable[Rating]) -> Rating:
    return max(ratings, key=severity, default=PERFECT)


def severity(rating: Rating) -> tuple[Grade, float]:
    return rating.grade, -rating.db


def decibels(noise: float) -> float:
    """Of the noise's amplitude over the signal's."""
    return round(max(-BEST_DB, min(BEST_DB, -20 * math.log10(noise))), 1) + 0.0 if noise else BEST_DB


def rate_values(expected: Array, actual: Array, used: Array | None = None) -> Rating:
    """For amounts. `used` spans the leading axes, and is false at padding, which is often ruined and seldom read."""
    if expected.dtype.kind == "c":
        return worst(rate_values(part(expected), part(actual), used) for part in (np.real, np.imag))
    if broken := _other_shape(expected, actual) or _broken_values(expected, actual):
        return broken
    if used is not None and used.any() and not used.all():
        rating = rate_values(expected[used], actual[used])
        return replace(rating, loss=f"{rating.loss}, leaving out padded positions")
    if not expected.size:
        return PERFECT
    ratings = list(_by_rows(_rows(expected), _rows(actual)))
    if expected.ndim > 3 and expected.shape[1] not in (1, 3):  # Three are colours, and a picture may well be grey.
        channels = _measure(*(_rows(np.moveaxis(each, 1, -1)) for each in (expected, actual)))
        ratings += _contrast(channels.centred, "what tells its channels apart", CONTRAST_ALLOWANCE_DB)
    return worst(ratings)


def gain(expected: Array, actual: Array) -> float | None:
    """The factor by which a tensor has grown, if that is most of its error. A bias need not have grown with it."""
    if expected.size < FEW or not (_is_ordinary(expected).all() and np.isfinite(actual).all()):
        return None
    want, got = (
        _rows(np.moveaxis(side, 1, -1) if side.ndim > 3 else side)[:GAIN_ROWS].astype(np.float64)
        for side in (expected, actual)
    )
    if len(want) >= FEW:
        want, got = want - want.mean(axis=0), got - got.mean(axis=0)
    if not (energy := float(np.square(want).sum())):
        return None
    factor = float((want * got).sum()) / energy
    rest, error = (float(np.square(got - each * want).sum()) for each in (factor, 1))
    is_most = rest < error * GAIN_LEFT_OVER and (error - rest) * (want.size - 1) > GAIN_SURPRISE * rest
    return factor if is_most and abs(factor - 1) > LEAST_GAIN and factor > 1 / 64 else None


def is_clipped(expected: Array, actual: Array) -> bool:
    """Whether most of the error lies in values beyond those that came out, though those are not all rounded away."""
    errors = np.square(actual.astype(np.float64) - expected)
    beyond = (expected > actual.max(initial=-np.inf)) | (expected < actual.min(initial=np.inf))
    return bool(errors[beyond].sum() > errors.sum() / 2 and len(np.unique(actual)) > FEW)


def rate_labels(expected: Array, actual: Array) -> Rating:
    """For classes, masks and indices. The commonest value is a background, which is no merit to keep."""
    if broken := _other_shape(expected, actual):
        return broken
    if not (changed := np.count_nonzero(expected != actual)):
        return PERFECT
    foreground = expected.size - np.unique(expected, return_counts=True)[1].max()
    db = decibels(math.sqrt(changed / (foreground + SPARE_LABELS)))
    return Rating(_grade(db), db, f"{changed} of its {expected.size} values have changed")


def rate_share(lost: int, count: int, what: str) -> Rating:
    if not lost:
        return PERFECT
    db = decibels(math.sqrt(lost / (count + SPARE_LABELS)))
    return Rating(_grade(db), db, f"{lost} of {count} {what}")


def rate_choices(expected: Array, actual: Array, scores: Array, axis: int, used: Array | None = None) -> Rating:
    """For indices that were chosen along an axis of the source's `scores`, and that have kept that axis.

    Sound noise decides near ties anew, so a change weighs as much as the two choices' scores differ.
    """
    if broken := _other_shape(expected, actual):
        return broken
    expected, actual, scores = (np.moveaxis(each, axis, -1) for each in (expected, actual, scores))
    if used is not None and used.any():
        expected, actual, scores = expected[used], actual[used], scores[used]
    if not (changed := np.count_nonzero(expected != actual)):
        return PERFECT
    loss = f"{changed} of its {expected.size} labels have changed"
    if not ((actual >= 0) & (actual < scores.shape[-1])).all():
        return _ruined(loss)
    scores = np.where(_is_ordinary(scores), scores.astype(np.float64), np.nan)
    wanted, taken = (np.take_along_axis(scores, each.astype(np.intp), -1) for each in (expected, actual))
    with np.errstate(all="ignore"):
        regrets = np.where(expected == actual, 0, np.abs(wanted - taken))
        regrets = np.where(regrets == 0, 0, np.nan_to_num(regrets / _spread(scores, wanted), nan=np.inf, posinf=np.inf))
    db = decibels(math.sqrt(np.square(regrets).sum() / (regrets.size + SPARE_LABELS)))
    firsts = regrets[..., 0]  # Further down a ranking, ties are the rule.
    if firsts.size >= MANY_LABELS and np.mean(firsts > NEAR_TIE) > LARGE_SHARE:
        return Rating(Grade.RUINED, db, loss)
    least = Grade.NOISY if np.mean(expected[..., 0] != actual[..., 0]) > LARGE_SHARE else Grade.SOUND
    return Rating(max(_grade(db), least), db, loss)


def _spread(scores: Array, chosen: Array) -> float:
    """A class that is always far behind widens the deviation, but not the lead of those chosen."""
    known = ~np.isnan(scores).all(axis=-1)
    scores, chosen = scores[known], chosen[known]
    if not scores.size:
        return 0
    lead = np.nanmean(np.square(chosen - np.nanmedian(scores, axis=-1, keepdims=True)))
    return math.sqrt(min(np.nanvar(scores, axis=-1).mean(), lead))


@dataclass(frozen=True)
class _Energies:
    """Sums of squares, one for each row or column."""

    signal: Array
    noise: Array
    freedom: int
    """How many independent values they are made of."""

    @property
    def db(self) -> float:
        signal, noise = float(self.signal.sum()), float(self.noise.sum())
        return decibels(math.sqrt(noise / signal)) if signal else -BEST_DB if noise else BEST_DB


@dataclass(frozen=True)
class _Measures:
    plain: _Energies
    centred: _Energies
    """With each row's mean taken out."""
    columns: _Energies
    """With each column's mean taken out."""


def _by_rows(expected: Array, actual: Array) -> Iterator[Rating]:
    measures = _measure(expected, actual)
    db = measures.plain.db
    yield Rating(_grade(db), db, f"its signal to noise ratio is {db} dB")
    yield from _contrast(measures.centred, "what varies along its last axis", 0)
    if len(expected) >= FEW:
        yield from _contrast(measures.columns, "what tells its rows apart", CONTRAST_ALLOWANCE_DB)
    for energies in (measures.plain, measures.centred):
        if energies.freedom >= FEW and energies.signal.any():
            yield from _lost_rows(energies)


def _contrast(energies: _Energies, what: str, allowance: float) -> Iterator[Rating]:
    if energies.signal.any():
        db = energies.db
        rating = Rating(_grade(db + allowance), db, f"{what} has a signal to noise ratio of {db} dB")
        yield rating if energies.freedom >= FEW else _at_most_noisy(rating)


def _lost_rows(energies: _Energies) -> Iterator[Rating]:
    """Faint rows, such as a heat map's background, are lost by any quantiser. They make an output noisy at most."""
    signal, noise = np.sqrt(energies.signal), np.sqrt(energies.noise)
    loud = max(np.quantile(signal, 1 - LARGE_SHARE), math.sqrt(energies.signal.mean()) / 64)
    lost = noise > signal / 2
    for grade, rows in ((Grade.RUINED, lost & (noise > loud / 4)), (Grade.NOISY, lost)):
        if rows.mean() > LARGE_SHARE:
            db = _Energies(energies.signal[rows], energies.noise[rows], 0).db
            yield Rating(grade, db, f"{np.count_nonzero(rows)} of its {rows.size} rows are lost in noise")


def _measure(expected: Array, actual: Array) -> _Measures:
    """Of two matrices, a few rows at a time. Masks, and what the source has not computed, play no part."""
    count, width = expected.shape
    plain, centred = np.zeros((2, count)), np.zeros((2, count))
    sums, squares, taken = np.zeros((2, width)), np.zeros((2, width)), np.zeros(width)
    floor, step = mask_floor(expected), max(1, CHUNK // width)
    for rows in (slice(start, start + step) for start in range(0, count, step)):
        want = expected[rows].astype(np.float64)
        ordinary = np.isfinite(want) & (want > floor)
        with np.errstate(invalid="ignore"):
            both = np.where(ordinary, [want, actual[rows].astype(np.float64) - want], 0)
        means = both.sum(axis=2, keepdims=True) / np.maximum(ordinary.sum(axis=1, keepdims=True), 1)
        plain[:, rows] = np.square(both).sum(axis=2)
        centred[:, rows] = np.square((both - means) * ordinary).sum(axis=2)
        sums += both.sum(axis=1)
        squares += np.square(both).sum(axis=1)
        taken += ordinary.sum(axis=0)
    columns = np.maximum(squares - np.square(sums) / np.maximum(taken, 1), 0)
    for varying in (centred, columns):
        if varying[0].sum() < plain[0].sum() * floats.eps(floats.FLOAT32) ** 2 * 16:  # Only its own rounding varies.
            varying[0] = 0
    return _Measures(
        _Energies(plain[0], plain[1], count * width),
        _Energies(centred[0], centred[1], count * (width - 1)),
        _Energies(columns[0], columns[1], (count - 1) * width),
    )


def _rows(array: Array) -> Array:
    """Along the last axis that is longer than 1."""
    return array.reshape(-1, next((size for size in reversed(array.shape) if size > 1), 1))


def _other_shape(expected: Array, actual: Array) -> Rating | None:
    if expected.shape == actual.shape:
        return None
    return _ruined(f"its shape is {list(actual.shape)}, not {list(expected.shape)}")


def _broken_values(expected: Array, actual: Array) -> Rating | None:
    floor = mask_floor(expected)
    spoilt = unmasked = 0
    for want, got in zip(_chunks(expected), _chunks(actual), strict=True):
        masks = want <= floor
        spoilt += int(np.count_nonzero(np.isfinite(want) & ~masks & ~np.isfinite(got)))
        unmasked += int(np.count_nonzero(masks & ~(got <= floats.MASK_BELOW / 2)))
    if spoilt:
        return _ruined(f"{spoilt} of its {expected.size} values have become NaN or infinite")
    return _ruined(f"{unmasked} of its masked values are masked no more") if unmasked else None


def mask_floor(expected: Array) -> float:
    """Values up to this stand for minus infinity. That takes a gap between them and the rest, unless they are huge."""
    has_rest = False
    for values in _chunks(expected):
        if ((values > floats.MASK_BELOW) & (values < floats.MASK_BELOW / 4)).any():
            return -floats.SURE_MASK
        has_rest |= bool((values > floats.MASK_BELOW).any())
    return floats.MASK_BELOW if has_rest else -floats.SURE_MASK


def _chunks(array: Array) -> Iterator[Array]:
    return (chunk.astype(np.float64) for chunk in chunks(array.reshape(-1)))


def _is_ordinary(values: Array) -> Array:
    return np.asarray(np.isfinite(values) & (values > mask_floor(values)))


def _grade(db: float) -> Grade:
    return Grade.RUINED if db < RUINED_DB else Grade.NOISY if db < NOISY_DB else Grade.SOUND


def _ruined(loss: str) -> Rating:
    return Rating(Grade.RUINED, -BEST_DB, loss)


def _at_most_noisy(rating: Rating) -> Rating:
    return replace(rating, grade=min(rating.grade, Grade.NOISY))
