"""The metrics of an output, and what a user may require of them. Cheap to import."""

import math
import re
from dataclasses import dataclass
from typing import Literal, cast, get_args

Metric = Literal["max_abs", "snr_db", "cosine", "top1", "top5", "exact", "matched"]
METRICS: tuple[Metric, ...] = get_args(Metric)
SHARES = ("cosine", "top1", "top5", "exact", "matched")
"""These are 1 at best."""
REQUIREMENT = re.compile(r"\s*(?:(.+):)?\s*(\w+)\s*(>=|<=|>|<|≥|≤)\s*([^\s%]+)\s*(%?)\s*")
ROW_AXIS = re.compile(r"\s*(?:(.+)=)?\s*(-?\d{1,2})\s*")


def badness(metric: Metric, value: float) -> float:
    return value if metric == "max_abs" else -value


@dataclass(frozen=True)
class Requirement:
    output: str
    """Empty for each output that has the metric."""
    metric: Metric
    bound: float
    strict: bool = False

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        """Raises ValueError."""
        if not (match := REQUIREMENT.fullmatch(text)):
            raise ValueError("Write METRIC>=BOUND or OUTPUT:METRIC>=BOUND, in quotes in a shell, such as 'top1>=0.99'")
        output, metric, sign, number, percent = match.groups()
        if metric not in METRICS:
            raise ValueError(f"There is no metric {metric}. There are {', '.join(METRICS)}")
        if (sign[0] in "<≤") != (metric == "max_abs"):
            raise ValueError(f"That asks for a bad result. Write {metric}{'<=' if metric == 'max_abs' else '>='}")
        try:
            bound = float(number) / (100 if percent else 1)
        except ValueError:
            raise ValueError(f"{number} is not a number. Write one such as 0.99") from None
        if not math.isfinite(bound) or (metric in SHARES and bound > 1):
            raise ValueError(f"{metric} is at most 1, or 100%" if metric in SHARES else "The bound must be finite")
        return cls((output or "").strip(), cast(Metric, metric), bound, sign in "<>")

    def holds(self, value: float) -> bool:
        own, limit = badness(self.metric, value), badness(self.metric, self.bound)
        return own < limit if self.strict else own <= limit

    def __str__(self) -> str:
        sign = ("<" if self.metric == "max_abs" else ">") + ("" if self.strict else "=")
        return f"{self.output}{':' if self.output else ''}{self.metric}{sign}{self.bound:g}"


def parse_row_axis(text: str) -> tuple[str, int]:
    """The output is empty where the axis is for all. Raises ValueError."""
    if not (match := ROW_AXIS.fullmatch(text)):
        raise ValueError("Write AXIS or OUTPUT=AXIS, such as logits=1")
    return (match[1] or "").strip(), int(match[2])
