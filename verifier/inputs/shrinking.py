"""The smallest shapes that a model declares it can take: axes that are empty, or of size 1."""

from collections.abc import Iterator, Sequence

from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.inputs.declared import Shapes, dynamic_axes, permits, symbol_values
from opblame.verifier.inputs.symbols import size_of, terms

MOST_EMPTIED = 4


def shrunk(inputs: Sequence[Input], shapes: Shapes) -> Iterator[tuple[str, Shapes]]:
    values = {name: found[0] for name, found in symbol_values(inputs, shapes).items() if terms(name) == [name]}
    groups = _groups(inputs, values)
    axes = [axis for declared in inputs for _, axis in dynamic_axes(declared)]

    def allowing(value: int) -> list[list[str]]:
        refused = {axis.symbol for axis in axes if not permits(axis, value) or axis.size(value) < value}
        return [group for group in groups if refused.isdisjoint(group)]

    def setting(names: list[str], value: int) -> Shapes:
        changed = values | dict.fromkeys(names, value)

        def size(dim: int | Axis, old: int) -> int:
            if isinstance(dim, Axis) and changed.keys() >= (used := set(terms(dim.symbol))) and used & set(names):
                return size_of(dim, changed)
            return old

        return shapes | {one.name: tuple(map(size, one.dims, shapes[one.name])) for one in inputs if one.dims}

    if ones := allowing(1):
        # An image of one pixel is often refused, where a batch of one is not.
        if len(ones) > 1:
            yield f"{_label(ones[0][0])} of size 1", setting(ones[0], 1)
        yield "axes of size 1", setting([name for group in ones for name in group], 1)
    for group in allowing(0)[:MOST_EMPTIED]:
        yield f"empty {_label(group[0])}", setting(group, 0)


def _groups(inputs: Sequence[Input], values: dict[str, int]) -> list[list[str]]:
    """Symbols of different inputs that have one size probably must, so they change together."""
    together = [{axis.symbol for _, axis in dynamic_axes(declared)} for declared in inputs]
    groups: list[list[str]] = []
    for name, value in values.items():
        beside = {other for symbols in together if name in symbols for other in symbols}
        if group := next((g for g in groups if values[g[0]] == value and beside.isdisjoint(g)), None):
            group.append(name)
        else:
            groups.append([name])
    return groups


def _label(symbol: str) -> str:
    return f"axis {symbol[1:]}" if symbol.startswith("?") else symbol
