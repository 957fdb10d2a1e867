"""Finds other units that are wired like a group. A model repeats its layers, and so a fused fault."""

from collections.abc import Container, Iterator, Sequence
from itertools import islice

from opblame.verifier.blame.joining import Joiner
from opblame.verifier.graph.structure import Piece

NO_EDGES: tuple[list[int], list[int]] = ([], [])
MOST_UNITS = 32
MOST_STEPS = 1000
"""In matching at one place, which may branch at every unit."""


def copies(
    joiner: Joiner, group: Sequence[Piece], among: Sequence[Piece], free: Container[Piece]
) -> Iterator[set[Piece]]:
    """They have the same ops and the same edges. Only units that are `free` at the time are taken."""
    if len(group) > MOST_UNITS:
        return
    order = [group[-1]]
    for unit in order:
        order += [near for near in _neighbours(joiner, unit) if near in group and near not in order]

    def extend(images: list[Piece]) -> Iterator[list[Piece]]:
        yield images
        if len(images) < len(order):
            wanted = order[len(images)]
            beside = next(image for unit, image in zip(order, images, strict=False) if _edges(unit, wanted) != NO_EDGES)
            for near in _neighbours(joiner, beside):
                is_like = near in free and near not in images and _ops(near) == _ops(wanted)
                if is_like and all(_edges(a, wanted) == _edges(b, near) for a, b in zip(order, images, strict=False)):
                    yield from extend([*images, near])

    for unit in among if len(order) == len(group) else ():
        if unit in free and _ops(unit) == _ops(order[0]):
            matches = (images for images in islice(extend([unit]), MOST_STEPS) if len(images) == len(order))
            yield from map(set, islice(matches, 1))


def _edges(one: Piece, other: Piece) -> tuple[list[int], list[int]]:
    """Where each reads the other."""
    return (
        [at for at, name in enumerate(one.inputs) if name in other.outputs],
        [at for at, name in enumerate(other.inputs) if name in one.outputs],
    )


def _neighbours(joiner: Joiner, unit: Piece) -> list[Piece]:
    return list(dict.fromkeys([*joiner.before(unit), *joiner.after(unit)]))


def _ops(unit: Piece) -> list[str]:
    return [node.op for node in unit.nodes]
