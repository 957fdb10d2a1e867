"""Orders and words a report's metrics, for every view of it. Cheap to import."""

from collections.abc import Sequence
from dataclasses import dataclass

from opblame.verifier.schema.metrics import SHARES, Metric
from opblame.verifier.schema.report import Measure, Number

OUTPUTS_LISTED = 50
"""On a page, for each target."""


def by_output(metrics: Sequence[Measure], target: str) -> dict[str, list[Measure]]:
    """The worst output first."""
    outputs: dict[str, list[Measure]] = {}
    for row in metrics:
        if row.target == target:
            outputs.setdefault(row.output, []).append(row)

    def quality(rows: list[Measure]) -> float:
        row = telling(rows)
        return float(row.mean) if row.metric not in SHARES else float("inf" if row.mean == 1 else "-inf")

    return dict(sorted(outputs.items(), key=lambda each: quality(each[1])))


def telling(rows: Sequence[Measure]) -> Measure:
    """Of one output's metrics, the one that best tells its samples apart."""
    return next(row for metric in ("matched", "snr_db", "exact") for row in rows if row.metric == metric)


def figure(metric: Metric, value: Number) -> str:
    """Only a share that is whole is shown as 1."""
    number = float(value)
    if metric in SHARES:
        return "1" if number >= 1 - 1e-12 else f"{min(number, 0.999999):.6g}"
    return f"{number:.1f}" if metric == "snr_db" else f"{number:.3g}"


@dataclass(frozen=True)
class Box:
    """A box plot of the samples, in percent of a width that runs from the least to the greatest."""

    start: float
    median: float
    end: float


def box(row: Measure) -> Box | None:
    """None where the samples have no spread to draw."""
    least, *inner, most = map(float, row.quartiles)
    if not 0 < most - least < float("inf"):
        return None
    return Box(*(round(100 * (each - least) / (most - least), 1) for each in inner))
