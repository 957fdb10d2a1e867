"""Lays out the plot of error along the graph. Positions are percentages, from the left and from the top."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from opblame.verifier.schema.report import Finding, Number, OpResult

MOST_COLUMNS = 160
MOST_TICKS = 5
FEWEST_DECADES = 6
SMALLEST = 1e-12
"""Anything less, but zero, is drawn as this."""
INFINITE, HIGHEST, LOWEST, ZERO = 4, 16, 86, 100
URGENCY = {"guilty": 3, "disputed": 2, "not_checked": 1}


@dataclass(frozen=True)
class Column:
    """Neighbouring nodes, shown by the worst of them, so that no fault is averaged away."""

    x: float
    worst: OpResult
    nodes: int
    own: float | None
    allowed: float | None
    accumulated: float | None
    group: Finding | None
    """What blames `worst`, if that is right on its own."""
    together: float | None


@dataclass(frozen=True)
class Plot:
    columns: list[Column]
    ticks: list[tuple[float, str]]

    @property
    def width(self) -> float:
        return 100 / len(self.columns)

    @property
    def lines(self) -> list[str]:
        """The accumulated error as steps, which break off where it is not known."""
        half, stretches = self.width / 2, groupby(self.columns, lambda column: column.accumulated is not None)
        return [
            " ".join(f"{column.x + side:.2f},{column.accumulated}" for column in columns for side in (-half, half))
            for known, columns in stretches
            if known
        ]


def wrong_together(rows: Sequence[OpResult], findings: Sequence[Finding]) -> dict[str, Finding]:
    """Of one target's nodes, those that are right on their own and blamed in a group, each with its finding."""
    groups = {(each.target, node): each for each in reversed(findings) if len(each.nodes) > 1 for node in each.paths}
    return {
        row.path: groups[row.target, row.path]
        for row in rows
        if (row.target, row.path) in groups and row.error is not None and _size(row.error) <= (row.allowed or 0)
    }


def plot(rows: Sequence[OpResult], groups: Mapping[str, Finding] | None = None) -> Plot | None:
    """For one target's rows, on a logarithmic scale with a place of their own for zero and for infinity."""
    groups = groups or {}
    joint = {node: _joint_error(finding) for node, finding in groups.items()}
    measured = [(row.error, row.accumulated, joint.get(row.path)) for row in rows]
    sizes = [_size(value) for values in measured for value in values if value is not None]
    if not sizes:
        return None
    # An allowed error may be as small as the type can hold, which would squash the rest. So only the greatest counts.
    most_allowed = max((row.allowed or 0 for row in rows), default=0)
    exponents = [_exponent(size) for size in (*sizes, most_allowed) if 0 < size < math.inf] or [-7]
    high = math.ceil(max(exponents)) + 1
    low = min(math.floor(min(exponents)) - 1, high - FEWEST_DECADES)

    def height(value: Number | None) -> float | None:
        if value is None:
            return None
        if (size := _size(value)) in (0, math.inf):
            return INFINITE if size else ZERO
        share = (_exponent(size) - low) / (high - low)
        return round(min(LOWEST + share * (HIGHEST - LOWEST), (LOWEST + ZERO) / 2), 2)

    count, columns = min(len(rows), MOST_COLUMNS), []
    for position in range(count):
        group = rows[position * len(rows) // count : (position + 1) * len(rows) // count]
        worst = max(group, key=lambda row: (URGENCY.get(row.status, 0), _size(row.error or 0)))
        spread = max((_size(row.accumulated) for row in group if row.accumulated is not None), default=None)
        x = round((position + 0.5) * 100 / count, 2)
        own, allowed, together = height(worst.error), height(worst.allowed), height(joint.get(worst.path))
        columns.append(Column(x, worst, len(group), own, allowed, height(spread), groups.get(worst.path), together))

    ticks: list[tuple[float, str]] = [(ZERO, "0")]
    for power in range(high, low - 1, -math.ceil((high - low + 1) / MOST_TICKS)):
        ticks.append((LOWEST + (power - low) / (high - low) * (HIGHEST - LOWEST), f"1e{power}" if power else "1"))
    return Plot(columns, ticks + ([(INFINITE, "∞, NaN")] if math.inf in sizes else []))


def _joint_error(finding: Finding) -> float | None:
    return _size(float(finding.worst.actual) - float(finding.worst.expected)) if finding.worst else None


def _size(value: Number) -> float:
    return math.inf if isinstance(value, str) or math.isnan(value) else abs(value)


def _exponent(size: float) -> float:
    return math.log10(max(size, SMALLEST))
