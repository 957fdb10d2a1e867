"""Sums each metric over the samples. It keeps one number of each."""

from array import array
from dataclasses import dataclass, field

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.numerics.compare import number_of
from opblame.verifier.schema.metrics import Metric, badness
from opblame.verifier.schema.report import Measure

QUARTILES = (0, 0.25, 0.5, 0.75, 1)


@dataclass
class Tally:
    target: str
    output: str
    metric: Metric
    total: float = 0
    rows: int = 0
    worst_sample: str = ""
    _worst: float = 0
    _means: "array[float]" = field(default_factory=lambda: array("d"))

    @property
    def mean(self) -> float:
        return self.total / self.rows

    def add(self, sample: str, rows: Array) -> None:
        total = float(rows.sum())
        self.total, self.rows, mean = self.total + total, self.rows + len(rows), total / len(rows)
        if not self._means or badness(self.metric, mean) > badness(self.metric, self._worst):
            self._worst, self.worst_sample = mean, sample
        self._means.append(mean)

    def row(self) -> Measure:
        spread = np.quantile(self._means, QUARTILES, method="nearest").tolist()
        return Measure(
            target=self.target,
            output=self.output,
            metric=self.metric,
            mean=number_of(self.mean),
            rows=self.rows,
            samples=len(self._means),
            worst=number_of(self._worst),
            worst_sample=self.worst_sample,
            quartiles=list(map(number_of, spread)),
        )
