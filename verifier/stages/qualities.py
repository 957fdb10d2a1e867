"""Rates a quantised model's outputs as each target gives them, with its optimiser on, over all samples."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from opblame.verifier.graph import floats
from opblame.verifier.judging.detectors import Listing, Pairs
from opblame.verifier.numerics.compare import rms
from opblame.verifier.numerics.fidelity import LARGE_SHARE, Grade, Rating, Typical, rate_labels, rate_values, severity
from opblame.verifier.results.findings import Finding
from opblame.verifier.schema.reasons import Caveat
from opblame.verifier.schema.report import ONNX

CLEAN_DB = 40
"""A sample counts as no better than this, so that a few exact ones do not hide the others."""
LEAST_LOSS_DB = 3
"""A target that only tips a figure over the line between two grades has done nothing."""


@dataclass
class Quality:
    """Of one output on one target."""

    grades: Counter[Grade] = field(default_factory=Counter)
    energy: float = 0
    total_db: float = 0
    worst: tuple[Rating, str] | None = None
    """With its sample."""

    @property
    def db(self) -> float:
        return self.total_db / self.grades.total()

    def typical(self) -> Typical:
        ordered = sorted(self.grades.elements(), reverse=True)
        return Typical(ordered[int(len(ordered) * LARGE_SHARE)], math.sqrt(self.energy / len(ordered)))


class Qualities:
    def __init__(self) -> None:
        self.of: defaultdict[str, defaultdict[str, Quality]] = defaultdict(lambda: defaultdict(Quality))
        """By target and output."""

    def add(self, target: str, sample: str, pairs: Pairs, listing: Listing | None) -> None:
        listed = listing.rate() if listing else {}
        for name, (want, got) in pairs.items():
            is_amount, quality = floats.is_float(want.dtype), self.of[target][name]
            rating = listed.get(name) or (rate_values if is_amount else rate_labels)(want.array(), got.array())
            quality.grades[rating.grade] += 1
            quality.energy += rms(want.array().reshape(-1)) ** 2 if is_amount and want.size else 0
            quality.total_db += max(0, min(rating.db, CLEAN_DB))
            if not quality.worst or severity(rating) > severity(quality.worst[0]):
                quality.worst = rating, sample

    def worsened(self, target: str, labels: dict[str, str]) -> Finding | None:
        """Where the target leaves an output in a worse grade than the file has as it is written."""
        for name, own in sorted(self.of[target].items(), key=lambda each: -each[1].typical().grade):
            written, grade = self.of[ONNX].get(name), own.typical().grade
            if written and own.worst and grade > written.typical().grade and own.db < written.db - LEAST_LOSS_DB:
                rating, sample = own.worst
                message = (
                    f"As it is deployed, the output {labels.get(name, name)} is {grade.name.lower()}: {rating.loss}. "
                    f"As the file is written, it is {written.typical().grade.name.lower()}"
                )
                caveat = None if grade is Grade.RUINED else Caveat.NOISY
                return Finding("optimize", "values", (), message, caveat=caveat, sample=sample)
        return None
