"""Compares a region that draws random numbers with its source. No value of it is right or wrong, but its law is."""

from collections.abc import Sequence

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph import ops
from opblame.verifier.graph.structure import Node

LAWS = {"RandomNormal": {"mean": 0.0, "scale": 1.0}, "RandomUniform": {"low": 0.0, "high": 1.0}}
SURPRISE = 25
"""Two samples of one law lie `sqrt(SURPRISE / size)` apart with a chance of about `exp(-SURPRISE)`."""
ROUNDING = 0.01


def other_law(source: Sequence[Node], derived: Sequence[Node]) -> str:
    """What differs, where each side is one op that states its law."""
    if not len(source) == len(derived) == 1:
        return ""
    want, got = _law(source[0]), _law(derived[0])
    if want and got and want != got:
        return f"it draws from {got}, and the source from {want}"
    old, new = (side[0].attribute("seed") for side in (source, derived))
    return f"it has the seed {new:g}, and the source {old:g}" if None not in (old, new) and old != new else ""


def is_elementwise(derived: Sequence[Node]) -> bool:
    """Whether each draw stays in an element of its own."""
    return all(node.op in ops.ELEMENTWISE | ops.RANDOM | {"Dropout", "CastLike", "Identity"} for node in derived)


def other_distribution(expected: Array, actual: Array) -> str:
    """Kolmogorov and Smirnov's test, for elements that were drawn independently."""
    want, got = (np.sort(side.astype(np.float64), axis=None) for side in (expected, actual))
    distance = max(_lead(want, got), _lead(got, want))
    if distance**2 * want.size <= SURPRISE:
        return ""
    spread = [f"a mean of {side.mean():.3g} and a deviation of {side.std():.3g}" for side in (got, want)]
    return f"its draws have {spread[0]}, and the source's {spread[1]}"


def _lead(lower: Array, higher: Array) -> float:
    """The largest share by which `lower` has more values below some point."""
    reached = np.searchsorted(higher, np.maximum(lower * (1 + ROUNDING), lower * (1 - ROUNDING)), side="right")
    return float((np.arange(1, lower.size + 1) - reached).max(initial=0) / max(lower.size, 1))


def _law(node: Node) -> str:
    family = node.op.removesuffix("Like")
    values = (f"{name}={node.attribute(name, default):.6g}" for name, default in LAWS.get(family, {}).items())
    return f"{family}({', '.join(values)})" if family in LAWS else ""
