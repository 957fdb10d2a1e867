"""Holds shapes against what a model declares."""

from collections.abc import Mapping, Sequence

from opblame.converters.backend import Array
from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.schema.errors import InputError

Shape = tuple[int, ...]
Shapes = dict[str, Shape]

MOST_LISTED = 16


def mismatch(problem: str, inputs: Sequence[Input]) -> InputError:
    listed = [declared.describe() for declared in inputs[:MOST_LISTED]]
    if len(inputs) > MOST_LISTED:
        listed.append(f"and {len(inputs) - MOST_LISTED} more")
    return InputError(f"{problem}. The model takes {', '.join(listed) or 'no inputs'}.")


def permits(axis: Axis, value: int) -> bool:
    """torch.export reports a lower bound of 2 for axes that also take 0 and 1."""
    return axis.allows(value) or 0 <= value < axis.low <= 2


def shape_problem(declared: Input, shape: Sequence[int]) -> str:
    """Why the input can't have this shape; empty if it can."""
    if declared.dims is None:
        return ""
    if len(shape) != len(declared.dims):
        return f"its rank must be {len(declared.dims)}"
    for position, (dim, size) in enumerate(zip(declared.dims, shape, strict=True)):
        if not isinstance(dim, Axis):
            if size != dim:
                return f"axis {position} must be {dim}"
        elif (size - dim.shift) % dim.scale:
            return f"axis {position} must be a multiple of {dim.scale}" + (f", plus {dim.shift}" if dim.shift else "")
        elif not permits(dim, value := (size - dim.shift) // dim.scale):
            if dim.high is not None and value > dim.high:
                return f"axis {position} must be at most {dim.size(dim.high)}"
            return f"axis {position} must be at least {dim.size(dim.low)}"
    return ""


def fit(inputs: Sequence[Input], arrays: Mapping[str, Array]) -> bool:
    return not any(shape_problem(each, arrays[each.name].shape) for each in inputs if each.name in arrays)


def dynamic_axes(declared: Input) -> list[tuple[int, Axis]]:
    return [(position, dim) for position, dim in enumerate(declared.dims or ()) if isinstance(dim, Axis)]


def symbol_values(inputs: Sequence[Input], shapes: Shapes) -> dict[str, list[int]]:
    """The values that the shapes give each symbol: one, unless they disagree."""
    values: dict[str, list[int]] = {}
    for declared in inputs:
        for position, axis in dynamic_axes(declared) if declared.name in shapes else ():
            value = (shapes[declared.name][position] - axis.shift) // axis.scale
            if value not in values.setdefault(axis.symbol, []):
                values[axis.symbol].append(value)
    return values


def show(shape: Sequence[int]) -> str:
    return f"[{','.join(map(str, shape))}]"
