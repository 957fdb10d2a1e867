"""Finds the list of detections among a model's outputs, and rates it by the boxes that it keeps."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.process.tensors import Tensor
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Graph, with_inner
from opblame.verifier.numerics import detections, fidelity
from opblame.verifier.numerics.detections import Detections, Matching
from opblame.verifier.numerics.fidelity import Rating

Pairs = dict[str, tuple[Tensor, Tensor]]
"""The source's value and the target's, by the output's name in the source."""

SUPPRESSES = re.compile(r"nonmaxsuppression|nms", re.IGNORECASE)
RANKS = re.compile(r"topk", re.IGNORECASE)
BOXES = re.compile(r"box|det", re.IGNORECASE)
CLASSES = re.compile(r"class|label", re.IGNORECASE)
WIDTHS = range(4, 8)


@dataclass(frozen=True)
class Listing:
    """One sample's detections on both sides."""

    boxes: str
    """The output that holds them."""
    rows: dict[str, tuple[Array, Array]]
    """Each output that has a row for each detection, as a matrix."""
    sides: Sequence[Detections]
    matching: Matching

    def rate(self) -> dict[str, Rating]:
        """By the detections that are lost, and by the values of the others."""
        kept = fidelity.rate_share(self.matching.lost, self.matching.counted, "detections have no match")
        amounts = [name for name, (want, _) in self.rows.items() if floats.is_float(want.dtype)]
        values = {name: fidelity.worst([kept, fidelity.rate_values(*self.paired(name, False))]) for name in amounts}
        return dict.fromkeys(self.rows, kept) | values

    def paired(self, name: str, keep_rows: bool) -> tuple[Array, Array]:
        """An output's values for the detections that match, side by side."""
        want, got = self.rows[name][0][self.matching.ours], self.rows[name][1][self.matching.theirs]
        return (want, got) if keep_rows else (want.reshape(-1), got.reshape(-1))


class Detector:
    def __init__(self, model: Graph, labels: Mapping[str, str] | None = None) -> None:
        def behind(pattern: re.Pattern[str]) -> set[str]:
            return model.tainted(n for n in model.nodes if any(pattern.search(each.op) for each in with_inner([n])))

        self._labels = {name: (labels or {}).get(name, name) for name in model.outputs}
        self._suppressed = behind(SUPPRESSES)
        self._ranked = self._suppressed | behind(RANKS)
        self._indices = {
            name for name in model.outputs if getattr(model.producer.get(name), "op", "") == "NonMaxSuppression"
        }

    def listing(self, pairs: Pairs) -> Listing | None:
        """None where the outputs hold no detections, or the target's have another form."""
        own = {name: pair for name, pair in pairs.items() if name in self._ranked and not pair[0].layout}
        holders = [name for name, (want, _) in own.items() if self._holds_boxes(name, want)]
        if not holders:
            return None
        boxes = min(holders, key=lambda name: not BOXES.search(self._labels[name]))
        leads = [tensor.shape[:-1] for tensor in own[boxes]]
        if leads[0][:-1] != leads[1][:-1] or own[boxes][0].shape[-1:] != own[boxes][1].shape[-1:]:
            return None
        rows = {}
        for name, (want, got) in own.items():
            rest = want.shape[len(leads[0]) :]
            if (want.shape, got.shape) == ((*leads[0], *rest), (*leads[1], *rest)) and want.dtype.kind != "U":
                ours, theirs = (
                    t.array().reshape(math.prod(n), math.prod(rest)) for t, n in zip((want, got), leads, strict=True)
                )
                rows[name] = ours, theirs
        sides = self._sides(boxes, rows, leads)
        return Listing(boxes, rows, sides, detections.match(*sides)) if sides else None

    def _holds_boxes(self, name: str, tensor: Tensor) -> bool:
        if name in self._indices:
            return True
        fits = floats.is_float(tensor.dtype) and len(tensor.shape) in (2, 3) and tensor.shape[-1] in WIDTHS
        is_named = bool(BOXES.search(self._labels[name]))
        is_packed = len(tensor.shape) == 3 and tensor.shape[-1] == 6
        return fits and (is_named or is_packed or name in self._suppressed)

    def _sides(
        self, boxes: str, rows: dict[str, tuple[Array, Array]], leads: list[tuple[int, ...]]
    ) -> list[Detections] | None:
        """The source's values tell which columns hold the box, the score and the keys."""
        singles = [name for name, (want, _) in rows.items() if name != boxes and want.shape[1] == 1]
        tables = [np.hstack([rows[name][side].astype(np.float64) for name in (boxes, *singles)]) for side in (0, 1)]
        known, width = tables[0] if len(tables[0]) else tables[1], rows[boxes][0].shape[1]
        if boxes in self._indices:
            return [Detections(np.tile([0, 0, 1, 1], (len(t), 1)), np.ones(len(t)), t[:, :width]) for t in tables]
        if (start := detections.box_column(known[:, :width])) is None:
            return None
        is_key = detections.is_whole(known)
        is_key[width:] &= np.array(
            [not floats.is_float(rows[n][0].dtype) or bool(CLASSES.search(self._labels[n])) for n in singles], bool
        )
        others = np.delete(np.arange(known.shape[1]), range(start, start + 4))
        keys, scores = others[is_key[others]], others[~is_key[others]]
        return [
            Detections(
                table[:, start : start + 4],
                table[:, scores[0]] if len(scores) else np.ones(len(table)),
                np.column_stack([np.arange(len(table)) // max(lead[-1], 1), table[:, keys]]),
            )
            for table, lead in zip(tables, leads, strict=True)
        ]
