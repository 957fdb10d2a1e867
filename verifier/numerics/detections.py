"""Pairs a detector's boxes with the source's. Its lists change order and length, so their rows can't be compared."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opblame.converters.backend import Array

OVERLAP = 0.5
SCORE_GAP = 0.25
CONFIDENT = 0.25
"""Both are shares of the source's best score. A list of fixed length is filled up with boxes that nobody reads."""
MOST = 3000


@dataclass(frozen=True)
class Detections:
    """One row for each."""

    boxes: Array
    scores: Array
    keys: Array
    """What must be equal: the image and the class."""


@dataclass(frozen=True)
class Matching:
    ours: Array
    theirs: Array
    """The rows that were paired, of the source and of the target."""
    counted: int
    """The confident detections of both sides."""
    lost: int
    """Those of them that have no partner."""

    @property
    def share(self) -> float:
        return 1 - self.lost / self.counted if self.counted else 1


def match(want: Detections, got: Detections) -> Matching:
    """The best first, each takes the free box of its class that overlaps it most, if their scores are alike."""
    ours, theirs = _corners(want, got)
    best = float(np.abs(want.scores if len(want.scores) else got.scores).max(initial=0))
    free, pairs = np.ones(len(theirs), bool), []
    for row in np.argsort(-want.scores, kind="stable")[:MOST]:
        alike = (got.keys == want.keys[row]).all(axis=1) & (np.abs(got.scores - want.scores[row]) <= SCORE_GAP * best)
        fits = np.where(free & alike, overlaps(ours[row], theirs), 0)
        if fits.max(initial=0) >= OVERLAP:
            pairs.append((row, partner := fits.argmax()))
            free[partner] = False
    rows = np.array(pairs, np.intp).reshape(-1, 2).T
    counted = lost = 0
    for side, paired in zip((want, got), rows, strict=True):
        confident = ~(np.abs(side.scores) < CONFIDENT * best) & side.boxes.any(axis=1)
        confident[np.argsort(-side.scores, kind="stable")[MOST:]] = False
        counted, lost = counted + int(confident.sum()), lost + int(np.delete(confident, paired).sum())
    return Matching(rows[0], rows[1], counted, lost)


def are_ties(
    want: Detections, got: Detections, matching: Matching, scores: Sequence[float], ious: Sequence[float], room: float
) -> bool:
    """Whether each detection with no partner lies within that share of a threshold, or of the end of a full list."""
    is_full = len(want.scores) == len(got.scores) > 1
    edges = np.array([*scores, *([want.scores.min()] if is_full else [])])
    for side, boxes, paired in zip((want, got), _corners(want, got), (matching.ours, matching.theirs), strict=True):
        for row in np.delete(np.arange(len(boxes)), paired):
            beside = overlaps(boxes[row], boxes[(side.keys == side.keys[row]).all(axis=1)])
            is_near = (np.abs(side.scores[row] - edges) <= room * np.abs(edges)).any()
            if not (is_near or (np.abs(beside[:, None] - np.array(ious)) <= room).any()):
                return False
    return 2 * len(matching.ours) >= len(want.scores) - 1


def overlaps(box: Array, others: Array) -> Array:
    """Intersection over union. A box with no area only overlaps its equal."""
    with np.errstate(all="ignore"):
        shared = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0).prod(axis=1)
        areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1)
        return np.where((others == box).all(axis=1), 1, np.nan_to_num(shared / (areas - shared)))


def box_column(rows: Array) -> int | None:
    """Where the box begins in rows that hold more. The rest must be whole numbers, and at most one score."""
    for start in dict.fromkeys((0, rows.shape[1] - 4, 1)):
        rest = np.delete(rows, range(start, start + 4), axis=1) if start + 4 <= rows.shape[1] else rows
        scores = rest[:, ~is_whole(rest)]
        if scores.shape[1] <= 1 and ((scores >= -1) & (scores <= 1)).all():
            return start
    return None


def is_whole(rows: Array) -> Array:
    """For each column."""
    return np.asarray((rows == np.round(rows)).all(axis=0))


def _corners(want: Detections, got: Detections) -> tuple[Array, Array]:
    """Boxes that can't be two corners are a centre and a size."""
    if (want.boxes[:, 2:] >= want.boxes[:, :2]).all():
        return want.boxes, got.boxes
    ours, theirs = (np.hstack([b[:, :2] - b[:, 2:] / 2, b[:, :2] + b[:, 2:] / 2]) for b in (want.boxes, got.boxes))
    return ours, theirs
