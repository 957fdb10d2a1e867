"""Chooses the cheapest items to keep in high precision. Their noises roughly add up, which guides the trials."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)

SPARING_TRIALS = 8
"""A count and not a time, so that the same arguments give the same result."""


def cheapest(
    noise: Mapping[Item, float], cost: Mapping[Item, float], holds: Callable[[Sequence[Item]], bool]
) -> list[Item] | None:
    """`noise` is what each adds when it is not kept. It must not hold with none kept. None if it does not with all."""
    order = sorted(noise, key=lambda item: -noise[item] / max(cost[item], 1))
    holds_with = cache(lambda count: holds(order[:count]))
    count = bisect_left(range(len(order) + 1), True, lo=1, key=holds_with)
    if count > len(order):
        return None
    # The last one may remove far more noise than was needed, and so make up for others before it.
    kept = order[:count]
    too_much = sum(noise[item] for item in order[count - 1 :])
    left = too_much - noise[order[count - 1]]
    trials = 0
    for item in sorted(kept[:-1], key=lambda each: -cost[each]):
        if left + noise[item] < too_much and trials < SPARING_TRIALS:
            trials += 1
            if holds(fewer := [each for each in kept if each != item]):
                kept, left = fewer, left + noise[item]
            else:
                too_much = left + noise[item]
    return kept
