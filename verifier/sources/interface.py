"""What the declared inputs of a converted file tell of how it takes the model's: in which layout and batch size."""

from collections.abc import Mapping, Sequence
from itertools import permutations

from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.numerics.arrangements import MOST_AXES, Batches, Shape, channel_moves

Dim = int | Axis


def pair_inputs(ours: Sequence[Input], theirs: Sequence[Input], pairs: Mapping[str, str]) -> dict[str, str]:
    """Mend the `pairs` that names and positions gave, where an input is declared as another and not as its own."""
    own, other, pairs = {each.name: each for each in ours}, {each.name: each for each in theirs}, dict(pairs)
    misfits = [name for name, twin in pairs.items() if not _could_be(own[twin], other[name])]
    for name in misfits:
        for partner in misfits if not _could_be(own[pairs[name]], other[name]) else ():
            if _could_be(own[pairs[partner]], other[name]) and not _could_be(own[pairs[partner]], other[partner]):
                pairs[name], pairs[partner] = pairs[partner], pairs[name]
                break
    return pairs


def fitting_orders(ours: Input, theirs: Input) -> list[Shape]:
    """The orders of our axes that the other input would take, the best borne out first."""
    if ours.dims is None or theirs.dims is None or not 1 < len(ours.dims) == len(theirs.dims) <= MOST_AXES:
        return []
    own, other, rank = ours.dims, theirs.dims, len(ours.dims)
    same = tuple(range(rank))
    # The first axis may move too, as from batch-major to time-major, but only like sizes can show that.
    moved_first = [order for order in permutations(same) if order[0] and [own[axis] for axis in order] == list(other)]
    orders = dict.fromkeys([same, *channel_moves(rank), *((0, *rest) for rest in permutations(same[1:]))])
    fitting = [order for order in orders if all(_fits(own[axis], other[at]) for at, axis in enumerate(order) if at)]

    def likeness(order: Shape) -> tuple[int, int]:
        alike = [own[axis] for at, axis in enumerate(order) if own[axis] == other[at]]
        return sum(isinstance(dim, int) for dim in alike), len(alike)

    return sorted([*fitting, *moved_first], key=likeness, reverse=True)


def declared_order(ours: Input, theirs: Input) -> Shape | None:
    """None where the axes seem to be in the same order."""
    best = next(iter(fitting_orders(ours, theirs)), None)
    return best if best and list(best) != sorted(best) else None


def declared_batches(pairs: Sequence[tuple[Input, Input]]) -> Batches | None:
    """Where both fix the first axis, and each input that has it otherwise differs in the same way."""
    firsts = {
        (ours.dims[0], theirs.dims[0])
        for ours, theirs in pairs
        if ours.dims and theirs.dims and _could_be(ours, theirs) and not (declared_order(ours, theirs) or [0])[0]
    }
    changes = [(a, b) for a, b in firsts if isinstance(a, int) and isinstance(b, int) and a != b and a and b]
    return changes[0] if len(changes) == 1 else None


def _fits(ours: Dim, theirs: Dim) -> bool:
    return isinstance(ours, Axis) or isinstance(theirs, Axis) or ours == theirs


def _could_be(ours: Input, theirs: Input) -> bool:
    """In some layout, batch size and precision."""
    if len({"f" if each.dtype.kind in "fV" else "O" if each.dtype.kind == "O" else "i" for each in (ours, theirs)}) > 1:
        return False
    if ours.dims is None or theirs.dims is None:
        return True
    if len(ours.dims) != len(theirs.dims):
        return False
    first = 1 if len(ours.dims) > 1 else 0
    return all(map(_fits, ours.dims[first:], theirs.dims[first:])) or bool(fitting_orders(ours, theirs))
