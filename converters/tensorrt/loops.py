"""What a loop's iterators and concatenating outputs compute."""

import numpy as np

from ..backend import Array
from .dtypes import DType
from .kernels import Dims, StopError


def iterate(x: Array, trip: int, trips: int | None, *, axis: int, reverse: bool) -> Array:
    """An iterator is a gather: in reverse it starts from the trip count, and out of bounds it reads zeros."""
    slices = np.moveaxis(x, axis, 0)
    index = (len(slices) if trips is None else trips) - 1 - trip if reverse else trip
    return slices[index, ...] if 0 <= index < len(slices) else np.zeros(slices.shape[1:], x.dtype)


def stack(slices: list[Array], length: int, shape: Dims, dtype: DType, *, kind: str, axis: int) -> Array:
    """The output has its given length however many iterations ran. TensorRT leaves the rest undefined; here it is 0."""
    if length < 0:
        raise StopError(f"its length is {length}")
    if any(piece.shape != shape for piece in slices):
        raise StopError("the shape of what it concatenates changes between iterations")
    result = np.zeros((length, *shape), dtype)
    for index, piece in enumerate(slices[:length]):
        result[index] = piece
    return np.moveaxis(result[::-1] if kind == "REVERSE" else result, 0, axis)
