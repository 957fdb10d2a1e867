"""Other shapes that a model declares it can take than a sample's: the smallest, and those with an axis of some size."""

from collections.abc import Iterator, Sequence

from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.inputs.declared import Shapes, dynamic_axes, permits, symbol_values
from opblame.verifier.inputs.symbols import size_of, terms

MOST_EMPTIED = 4


def shrunk(inputs: Sequence[Input], shapes: Shapes) -> Iterator[tuple[str, Shapes]]:
    axes = _Axes(inputs, shapes)
    if ones := axes.allowing(1):
        # An image of one pixel is often refused, where a batch of one is not.
        if len(ones) > 1:
            yield f"{_label(ones[0][0])} of size 1", axes.setting(ones[0], 1)
        yield "axes of size 1", axes.setting([name for group in ones for name in group], 1)
    for group in axes.allowing(0)[:MOST_EMPTIED]:
        yield f"empty {_label(group[0])}", axes.setting(group, 0)


def resized(inputs: Sequence[Input], shapes: Shapes, sizes: Sequence[int]) -> Iterator[tuple[str, Shapes]]:
    """Each axis at each of the `sizes` and one longer than it is, and then all axes at each."""
    axes = _Axes(inputs, shapes)
    each = [(group, size) for size in sizes for group in axes.allowing(size)]
    longer = [(group, axes.values[group[0]] + 1) for group in axes.groups]
    for group, size in [*each, *((group, size) for group, size in longer if group in axes.allowing(size))]:
        yield f"{_label(group[0])} of size {size}", axes.setting(group, size)
    for size in sizes:
        if len(groups := axes.allowing(size)) > 1:
            yield f"axes of size {size}", axes.setting([name for group in groups for name in group], size)


class _Axes:
    def __init__(self, inputs: Sequence[Input], shapes: Shapes) -> None:
        self._inputs, self._shapes = inputs, shapes
        self.values = {name: found[0] for name, found in symbol_values(inputs, shapes).items() if terms(name) == [name]}
        self.groups = _groups(inputs, self.values)

    def allowing(self, value: int) -> list[list[str]]:
        axes = (axis for declared in self._inputs for _, axis in dynamic_axes(declared))
        refused = {axis.symbol for axis in axes if not permits(axis, value) or axis.size(value) < value}
        return [group for group in self.groups if refused.isdisjoint(group)]

    def setting(self, names: list[str], value: int) -> Shapes:
        changed, shapes = self.values | dict.fromkeys(names, value), self._shapes

        def size(dim: int | Axis, old: int) -> int:
            if isinstance(dim, Axis) and changed.keys() >= (used := set(terms(dim.symbol))) and used & set(names):
                return size_of(dim, changed)
            return old

        return shapes | {one.name: tuple(map(size, one.dims, shapes[one.name])) for one in self._inputs if one.dims}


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
