"""Follows a change of size through a Reshape. An axis keeps its place in the order of the elements."""

import math
from collections.abc import Sequence

Shape = tuple[int, ...]


def followed(before: Shape, after: Shape, result: Shape, baked: int) -> Shape | None:
    """What `result` becomes when the input goes from `before` to `after`. None where the shapes leave that open.

    `baked` is the size of the model's axis that made the change.
    """
    if len(before) != len(after) or 0 in before:
        return None
    sizes = list(result)
    for axis, (old, new) in enumerate(zip(before, after, strict=True)):
        if old != new:
            places = _places_of_one(before, axis, result) if old == 1 else _places(before, axis, result, baked)
            if len(places) != 1 or sizes[places[0]] * new % old:
                return None
            sizes[places[0]] = sizes[places[0]] * new // old
    return tuple(sizes)


def resolved(sizes: Sequence[int], shape: Shape) -> Shape:
    """What a Reshape to these sizes makes of that shape."""
    copied = [shape[at] if not size and at < len(shape) else size for at, size in enumerate(sizes)]
    return tuple(math.prod(shape) // (-math.prod(copied) or 1) if size == -1 else size for size in copied)


def _spans(shape: Shape) -> list[tuple[int, int]]:
    """Into how many blocks the elements are cut before each axis, and with it."""
    return [(math.prod(shape[:at]), math.prod(shape[: at + 1])) for at in range(len(shape))]


def _places(shape: Shape, axis: int, result: Shape, baked: int) -> list[int]:
    start, end = _spans(shape)[axis]
    places = [at for at, (first, last) in enumerate(_spans(result)) if max(first, start) < min(last, end)]
    return places if len(places) == 1 else [at for at in places if result[at] == baked]


def _places_of_one(shape: Shape, axis: int, result: Shape) -> list[int]:
    """Axes of one element that stand side by side keep their order. A leading one stays in the lead."""
    span, spans = _spans(shape)[axis], _spans(result)
    theirs = [at for at, each in enumerate(_spans(shape)) if each == span]
    ones = [at for at, each in enumerate(spans) if each == span]
    if len(ones) == len(theirs):
        return [ones[theirs.index(axis)]]
    places = ones or [at for at, (first, last) in enumerate(spans) if first <= span[0] <= last]
    return places if axis else places[:1]
