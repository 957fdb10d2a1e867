"""What the sample modes of slices and grid samples do with a position that lies outside its axis."""

from typing import Any

import numpy as np

from ..backend import Array


def fold(positions: Array, length: int, mode: str) -> Any:
    """Positions inside the axis. FILL clamps too, and leaves it to the caller to overwrite what it read."""
    if mode == "WRAP":
        return positions % length
    if mode == "REFLECT":
        return reflect(positions, 0, length - 1)
    return np.clip(positions, 0, length - 1)


def reflect(positions: Array, low: float, high: float) -> Any:
    """Mirrors positions at both ends, again and again, until they lie in [low, high]."""
    span = high - low
    if span == 0:
        return np.full_like(positions, low)
    return high - np.abs((positions - low) % (2 * span) - span)
