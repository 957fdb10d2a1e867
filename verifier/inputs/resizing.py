"""A sample at other sizes of its dynamic axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.inputs.declared import dynamic_axes, symbol_values
from opblame.verifier.inputs.flow import Flow
from opblame.verifier.inputs.symbols import WINDOWED, Symbol, find_symbols, size_of, terms

Arrays = dict[str, Array]


@dataclass(frozen=True)
class FreeAxis:
    """A size that the model declares to be free, with its value in one sample."""

    symbols: tuple[str, ...]
    """Those of different inputs that have one size probably must, so they change together."""
    value: int
    low: int
    high: int | None
    is_batch: bool

    @property
    def name(self) -> str:
        symbol = self.symbols[0]
        return f"axis {symbol[1:]}" if symbol.startswith("?") else symbol

    def allows(self, value: int) -> bool:
        return self.low <= value <= (self.high or value)


def free_axes(inputs: Sequence[Input], arrays: Arrays, flow: Flow | None) -> list[FreeAxis]:
    if any(value.wrappers for value in inputs):
        return []
    values = _values(inputs, arrays)
    together = [{axis.symbol for _, axis in dynamic_axes(value)} for value in inputs]
    axes: list[FreeAxis] = []
    for symbol in find_symbols(inputs, flow):
        if _is_channels(symbol, flow) or not (value := values.get(symbol.name)):
            continue
        beside = {other for symbols in together if symbol.name in symbols for other in symbols}
        own = FreeAxis((), value, symbol.low, symbol.high, symbol.is_batch)
        for at, axis in enumerate(axes):
            if replace(axis, symbols=()) == own and beside.isdisjoint(axis.symbols):
                axes[at] = replace(axis, symbols=(*axis.symbols, symbol.name))
                break
        else:
            axes.append(replace(own, symbols=(symbol.name,)))
    return axes


def resized(inputs: Sequence[Input], arrays: Arrays, sizes: Mapping[FreeAxis, int]) -> Arrays:
    """Values are cut off or repeated, so that they stay as valid as they were."""
    changes = {symbol: size for axis, size in sizes.items() for symbol in axis.symbols}
    values = {name: value for name, value in _values(inputs, arrays).items() if terms(name) == [name]} | changes

    def size(dim: int | Axis, old: int) -> int:
        if isinstance(dim, Axis) and values.keys() >= (used := set(terms(dim.symbol))) and used & changes.keys():
            return size_of(dim, values)
        return old

    shaped = [value for value in inputs if value.dims and value.name in arrays]
    return arrays | {
        value.name: stretched(arrays[value.name], list(map(size, value.dims or (), arrays[value.name].shape)))
        for value in shaped
    }


def stretched(array: Array, shape: Sequence[int]) -> Array:
    """Each element is repeated where it stands, so that padding stays at the end, as fused attention assumes."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        if size != (old := array.shape[axis]):
            array = np.take(array, np.arange(size) * min(old, size) // max(size, 1), axis)
    return array


def _is_channels(symbol: Symbol, flow: Flow | None) -> bool:
    """A weight fixes them. Exporters declare them dynamic all the same, and nobody expects them to be."""
    is_length = (symbol.position, symbol.rank) == (1, 3) and flow is not None and WINDOWED.isdisjoint(flow.ops)
    return bool(symbol.required) and not (symbol.is_batch or is_length)


def _values(inputs: Sequence[Input], arrays: Arrays) -> dict[str, int]:
    """Exporters reuse a name for axes that differ. Such a symbol is left alone."""
    found = symbol_values(inputs, {name: array.shape for name, array in arrays.items()})
    return {name: values[0] for name, values in found.items() if len(values) == 1}
