"""Lays out the course of a metric over a model's runs. Positions are percentages, from the left and from the top."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opblame.store.runs.models import Point
from opblame.store.runs.tables import TargetRow
from opblame.verifier.schema.metrics import METRICS, Metric, badness

OUTPUTS_DRAWN = 3
BEST, WORST = 12, 88


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    value: float
    point: Point


@dataclass(frozen=True)
class Trend:
    """Better is always higher, so a line that falls is bad news for every metric."""

    output: str
    metric: Metric
    dots: list[Dot]

    @property
    def line(self) -> str:
        return " ".join(f"{dot.x},{dot.y}" for dot in self.dots)

    @property
    def worst(self) -> Dot:
        return max(self.dots, key=lambda dot: dot.y)


def trends(history: Sequence[tuple[Point, TargetRow]]) -> list[Trend]:
    """For the worst outputs of the latest run that has metrics."""
    latest = next((row.metrics for _, row in reversed(history) if row.metrics), {})
    outputs = sorted(latest, key=lambda name: float(latest[name].get("snr_db", math.inf)))[:OUTPUTS_DRAWN]
    return [_trend(history, output, metric) for output in outputs for metric in METRICS if metric in latest[output]]


def _trend(history: Sequence[tuple[Point, TargetRow]], output: str, metric: Metric) -> Trend:
    means = [(at, point, row.metrics.get(output, {}).get(metric)) for at, (point, row) in enumerate(history)]
    known = [(at, point, float(mean)) for at, point, mean in means if mean is not None]
    finite = [badness(metric, value) for _, _, value in known if math.isfinite(value)] or [0]
    low, high = min(finite), max(finite)

    def height(value: float) -> float:
        if not math.isfinite(value):
            return 0 if badness(metric, value) == -math.inf else 100
        return round(BEST + (WORST - BEST) * ((badness(metric, value) - low) / (high - low) if high > low else 0.5), 1)

    dots = [Dot(round(100 * (at + 0.5) / len(history), 2), height(value), value, point) for at, point, value in known]
    return Trend(output, metric, dots)
