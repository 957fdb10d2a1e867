"""A program's inputs with more freedom than it declares: as its module may take them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from opblame.verifier.graph.structure import Axis, Input


def without_guards(inputs: Sequence[Input], asked: Collection[int]) -> list[Input]:
    """An export narrows an axis to the sizes that take the example's path. The bounds that were `asked` for stay."""

    def loosen(dim: int | Axis) -> int | Axis:
        if not isinstance(dim, Axis):
            return dim
        return replace(dim, low=dim.low if dim.low in asked else 0, high=dim.high if dim.high in asked else None)

    return [replace(value, dims=value.dims and tuple(map(loosen, value.dims))) for value in inputs]


def freed(inputs: Sequence[Input], shapes: Mapping[str, Sequence[Sequence[int]]] | None = None) -> list[Input]:
    """With each fixed axis dynamic, or only those along which one of `shapes` differs."""

    def free(name: str, at: int, dim: int | Axis) -> int | Axis:
        varies = shapes is None or any(list(shape[at : at + 1]) != [dim] for shape in shapes.get(name, ()))
        return Axis(f"{name}_{at}") if isinstance(dim, int) and varies else dim

    return [
        replace(value, dims=value.dims and tuple(free(value.name, at, dim) for at, dim in enumerate(value.dims)))
        for value in inputs
    ]
