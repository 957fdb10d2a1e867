"""Pieces that several identities are made of."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import numpy as np

from opblame.verifier.fixing.builder import MOST_ELEMENTS, Builder, Size, UnfitError, Value, require
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import DType

REDUCTIONS = """ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp
    ReduceSumSquare"""


def product(sizes: Iterable[Size]) -> Size:
    sizes = list(sizes)
    total: Size = math.prod(size for size in sizes if isinstance(size, int))
    for size in sizes:
        if isinstance(size, Value):
            total = size if total == 1 else size * total
    return total


def small(*sizes: Size) -> None:
    """Refuses a tensor of this shape if it is large at the sizes that are declared."""
    require(math.prod(size for size in sizes if isinstance(size, int)) <= MOST_ELEMENTS)


def is_float(x: Value) -> bool:
    return floats.is_float(x.dtype)


def wide(x: Value) -> Value:
    """In the type to compute in, which is at least 32 bits wide."""
    return x if x.dtype.itemsize >= 4 else x.to(np.float32 if is_float(x) else np.int32)


def lowest(dtype: DType) -> float:
    return -math.inf if floats.is_float(dtype) else 0 if dtype.kind == "b" else np.iinfo(dtype).min


def highest(dtype: DType) -> float:
    return math.inf if floats.is_float(dtype) else 1 if dtype.kind == "b" else np.iinfo(dtype).max


def given(value: Value | None) -> Value:
    if value is None:
        raise UnfitError
    return value


def ints(value: "Value | Sequence[int] | None") -> list[int]:
    """Of an operand that is an attribute in some opsets."""
    return [int(each) for each in (value.array.reshape(-1) if isinstance(value, Value) else value or ())]


def along(vector: Value, axis: int, rank: int) -> Value:
    """Shaped so that it broadcasts along one axis of a tensor of that rank."""
    return vector.unsqueeze(*range(1, rank - axis % rank))


def from_start(b: Builder, indices: Value, size: Size) -> Value:
    """Indices as int64, none of which counts from the end."""
    if (known := indices.known) is not None and isinstance(size, int):
        return b.constant(np.where(known < 0, known + size, known), np.int64)
    indices = indices.to(np.int64)
    return b.Where(indices < 0, indices + b.scalar(size), indices)


def floor_mod(b: Builder, x: Value, y: "Value | int") -> Value:
    """Of integers, for a positive `y`."""
    rest = x - x / y * y
    return b.Where(rest < 0, rest + y, rest)


def wrapped(b: Builder, x: Value, dtype: DType) -> Value:
    """Integers as a narrower type would hold them, in their own type."""
    if dtype.itemsize >= x.dtype.itemsize:
        return x
    span = 2 ** (8 * dtype.itemsize)
    rest = floor_mod(b, x, span)
    return rest if dtype.kind == "u" else b.Where(rest < span // 2, rest, rest - span)


def chain(combine: Callable[[Value, Value], Value], parts: Iterable[Value]) -> Value:
    return reduce(combine, parts)


def padded(b: Builder, x: Value, before: Sequence[Size], after: Sequence[Size], value: float = 0) -> Value:
    """The last axes."""
    if all(size == 0 for size in (*before, *after)):
        return x
    lead = [0] * (x.rank - len(before))
    pads = [*lead, *before, *lead, *after]
    if b.opset < 11:
        return b.Pad(x, pads=ints(b.vector(pads)), value=float(value))
    made = b.Pad(x, b.vector(pads), b.constant(value, x.dtype))
    return made.shaped([*x.dims[: len(lead)], *[None] * len(before)])


def softmax(b: Builder, x: Value, axis: int = -1) -> Value:
    """Before opset 13, Softmax takes all axes from its `axis` on."""
    return b.Softmax(x.move(axis, -1), axis=x.rank - 1).move(-1, axis)
