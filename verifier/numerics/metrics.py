"""Measures an output against the source model's, row by row."""

from collections import defaultdict

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph import floats
from opblame.verifier.numerics.compare import CHUNK
from opblame.verifier.numerics.fidelity import BEST_DB
from opblame.verifier.schema.metrics import Metric

TOP = 5
WORST: dict[Metric, float] = {"max_abs": np.inf, "snr_db": -BEST_DB, "cosine": 0, "top1": 0, "top5": 0, "exact": 0}


def by_row(expected: Array, actual: Array, axis: int, ranks: bool) -> dict[Metric, Array]:
    """One value for each row. With `ranks`, a row holds the scores of classes. Another shape is as bad as can be."""
    want = _rows(expected, axis)
    width, is_amount = want.shape[1], floats.is_float(want.dtype)
    names: list[Metric] = ["max_abs", "snr_db", "cosine"] if is_amount else ["exact"]
    names += ["top1"] if is_amount and ranks and width > 1 else []
    names += ["top5"] if is_amount and ranks and width > TOP else []
    if expected.shape != actual.shape or (expected.dtype.kind == "U") != (actual.dtype.kind == "U"):
        return {name: np.full(len(want), WORST[name], np.float64) for name in names}
    got, step, parts = _rows(actual, axis), max(1, CHUNK // width), defaultdict(list)
    if not is_amount:
        return {"exact": (want == got).mean(axis=1)}
    for start in range(0, len(want), step):
        a, b = (side[start : start + step].astype(np.float64) for side in (want, got))
        for name, values in (_of_amounts(a, b) | (_of_scores(a, b) if "top1" in names else {})).items():
            parts[name].append(values)
    return {name: np.concatenate(parts[name]) for name in names}


def _rows(array: Array, axis: int) -> Array:
    """An output that has no such axis keeps its last."""
    moved = np.moveaxis(array, axis, -1) if -array.ndim <= axis < array.ndim else np.atleast_1d(array)
    return moved.reshape(-1, moved.shape[-1])


def _of_amounts(want: Array, got: Array) -> dict[Metric, Array]:
    """Masks, NaN and infinities that both sides have are left out. One on a single side ruins its row."""
    masks = (want <= -floats.SURE_MASK) & (got <= floats.MASK_BELOW)
    shared = masks | (np.isnan(want) & np.isnan(got)) | (np.isinf(want) & (want == got))
    want, got = np.where(shared, 0, want), np.where(shared, 0, got)
    with np.errstate(all="ignore"):
        errors = np.abs(got - want)
        signal, noise = np.linalg.norm(want, axis=1), np.linalg.norm(errors, axis=1)
        cosine = np.clip((want * got).sum(axis=1) / (signal * np.linalg.norm(got, axis=1)), -1, 1)
        db = np.clip(20 * np.log10(signal / noise), -BEST_DB, BEST_DB)
    return {
        "max_abs": np.nan_to_num(errors.max(axis=1), nan=np.inf, posinf=np.inf),
        "snr_db": np.where(noise == 0, BEST_DB, np.nan_to_num(db, nan=-BEST_DB)),
        "cosine": np.where(noise == 0, 1, np.nan_to_num(cosine)),
    }


def _of_scores(want: Array, got: Array) -> dict[Metric, Array]:
    """The place of the source's best class in the target's ranking. Of equal scores the first leads, as in argmax."""
    best = want.argmax(axis=1)[:, None]
    own = np.take_along_axis(got, best, axis=1)
    ahead = ((got > own) | ((got == own) & (np.arange(got.shape[1]) < best))).sum(axis=1)
    is_number = ~(np.isnan(got) & ~np.isnan(want)).any(axis=1)
    return {"top1": 1.0 * ((ahead == 0) & is_number), "top5": 1.0 * ((ahead < TOP) & is_number)}
