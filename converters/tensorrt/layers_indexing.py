"""Layers that read or write at positions given by a tensor. A negative index counts from the end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backend import Array
from .kernels import StopError, UnknownError, along, moves


@moves("GATHER")
def gather(data: Array, indices: Array, *, mode: str, axis: int, num_elementwise_dims: int) -> Array:
    if mode == "ELEMENT":
        return _read(data, _element_coordinates(indices, axis))
    if mode == "ND":
        batch = np.indices(indices.shape[:-1], sparse=True)[:num_elementwise_dims]
        return _read(data, [*batch, *np.moveaxis(indices, -1, 0)])
    if num_elementwise_dims == 0:
        return _take(data, indices, axis)
    count = len(data) if len(indices) == 1 else len(indices)
    return np.stack([_take(data[i % len(data)], indices[i % len(indices)], axis - 1) for i in range(count)])


def _take(data: Array, indices: Array, axis: int) -> Array:
    if _inside(indices, data.shape[axis]).all():
        return np.asarray(data.take(indices, axis))
    taken = _read(np.moveaxis(data, axis, 0), [indices])
    return np.moveaxis(taken, range(indices.ndim), range(axis, axis + indices.ndim))


def _read(data: Array, coordinates: Sequence[Array]) -> Array:
    """Indexes the leading axes. What lies out of bounds reads as zero."""
    coordinates = np.broadcast_arrays(*coordinates)
    inside = _all_inside(coordinates, data)
    if inside.all():
        return np.asarray(data[tuple(coordinates)])
    result = np.zeros(inside.shape + data.shape[len(coordinates) :], data.dtype)
    result[inside] = data[tuple(index[inside] for index in coordinates)]
    return result


@moves("SCATTER")
def scatter(data: Array, indices: Array, updates: Array, *, mode: str, axis: int) -> Array:
    coordinates = _element_coordinates(indices, axis) if mode == "ELEMENT" else list(np.moveaxis(indices, -1, 0))
    if not _all_inside(np.broadcast_arrays(*coordinates), data).all():
        raise UnknownError("an index is out of bounds, and NVIDIA does not define the result")
    result = data.copy()
    result[tuple(coordinates)] = updates
    return result


@moves("ONE_HOT")
def one_hot(indices: Array, values: Array, depth: Array, *, axis: int) -> Any:
    classes = int(depth.item())
    if classes < 0:
        raise StopError(f"its depth is {classes}")
    wrapped = np.expand_dims(np.where(indices < 0, indices + classes, indices), axis)
    return values[(wrapped == along(np.arange(classes), axis, wrapped.ndim)).astype(np.intp)]


@moves("NON_ZERO")
def non_zero(x: Array) -> Array:
    return np.argwhere(x.astype(bool)).T


@moves("REVERSE_SEQUENCE")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, sequence_axis: int) -> Array:
    if ((lengths < 0) | (lengths > x.shape[sequence_axis])).any():
        raise UnknownError("a length is out of bounds, and NVIDIA does not define the result")
    steps = along(np.arange(x.shape[sequence_axis]), sequence_axis, x.ndim)
    ends = along(lengths, batch_axis, x.ndim)
    return np.take_along_axis(x, np.where(steps < ends, ends - 1 - steps, steps), sequence_axis)


def _element_coordinates(indices: Array, axis: int) -> list[Array]:
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = indices
    return coordinates


def _inside(indices: Array, length: int) -> Array:
    return np.asarray((indices >= -length) & (indices < length))


def _all_inside(coordinates: Sequence[Array], data: Array) -> Array:
    return np.asarray(np.all([_inside(index, data.shape[axis]) for axis, index in enumerate(coordinates)], axis=0))
