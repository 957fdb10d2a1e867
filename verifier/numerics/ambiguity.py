"""Where the ONNX specification allows more than one answer. It does so for elements, never for a whole op."""

from collections.abc import Callable, Mapping

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Node

Read = Callable[[str], Array]
RANKING = ("TopK", "MaxPool")
"""Ops that give the positions of elements, which may tie."""
CLASSIFYING = ("TreeEnsembleClassifier", "LinearClassifier")
"""Ops that give the label with the best score, and the scores."""
TIE_ULPS = 32
"""A forest's votes are added in no set order, so equal counts need not give equal sums."""


def overwrites(node: Node) -> bool:
    return node.op in ("ScatterND", "ScatterElements", "Scatter") and node.attribute("reduction", b"none") == b"none"


def contested(node: Node, read: Read) -> Array:
    """The elements of a scatter's result that are written more than once. Any of those writes may be the last."""
    shape = read(node.operand(0)).shape
    targets = _scatter_targets(node, shape, read(node.operand(1)))
    return np.bincount(targets, minlength=int(np.prod(shape))).reshape(shape) > 1


def is_an_update(node: Node, read: Read, actual: Array) -> Array:
    """The elements of a scatter's result that hold one of the values written there."""
    targets, updates = _scatter_targets(node, actual.shape, read(node.operand(1))), read(node.operand(2)).reshape(-1)
    found = np.zeros(actual.size, np.bool_)
    held = actual.reshape(-1)[targets]
    matches = same(held, updates)
    if floats.is_float(actual.dtype):  # The updates may have been computed, or rounded, on the way.
        with np.errstate(all="ignore"):
            matches |= np.isclose(held.astype(float), updates.astype(float), floats.eps(actual.dtype) ** 0.5, 0)
    found[targets[matches]] = True
    return found.reshape(actual.shape)


def break_ties_alike(
    node: Node, data: Array, expected: Mapping[str, Array], actual: Mapping[str, Array], ordered: bool
) -> dict[str, Array]:
    """`actual`, with the choices of `expected` wherever both picked equal elements of `data`.

    A TopK that is not `ordered` gets the order of `expected` too. What differs in any other way stays as it is.
    """
    values, indices = [*node.proto.output, ""][:2]
    aligned = dict(actual)
    if node.op == "MaxPool":
        if indices in actual and not node.attribute("storage_order", 0):
            ties = _pools_alike(node, data, expected[indices], actual[indices])
            aligned[indices] = np.where(ties, expected[indices], actual[indices])
        return aligned
    axis = node.attribute("axis", -1)
    if indices in actual and not _can_index(data, actual[indices], axis):
        return aligned

    def picked(side: Mapping[str, Array]) -> Array:
        return np.take_along_axis(data, side[indices], axis) if indices in side else side[values]

    if not ordered:
        rank = np.argsort(np.argsort(picked(expected), axis), axis)
        order = np.take_along_axis(np.argsort(picked(actual), axis), rank, axis)
        aligned = {name: np.take_along_axis(array, order, axis) for name, array in actual.items()}
    if indices in actual:
        distinct = np.diff(np.sort(aligned[indices], axis), axis=axis).all(axis, keepdims=True)
        ties = distinct & same(picked(expected), picked(aligned))
        aligned[indices] = np.where(ties, expected[indices], aligned[indices]).astype(actual[indices].dtype)
    return aligned


def tied_labels(node: Node, scores: Array, expected: Array, actual: Array) -> Array:
    """Where the labels differ, and both have the best of the `scores`."""
    lists = (node.attribute(f"classlabels_{kind}") for kind in ("strings", "int64s", "ints"))
    labels = np.array([each.decode() if isinstance(each, bytes) else each for each in next(filter(None, lists), ())])
    is_alike = actual.shape == expected.shape and actual.dtype.kind == labels.dtype.kind
    if not is_alike or not scores.size or scores.shape != (*expected.shape, len(labels)):
        return np.zeros(expected.shape, np.bool_)
    best = scores.max(axis=-1, keepdims=True)
    is_best = scores >= best - TIE_ULPS * floats.eps(scores.dtype) * np.abs(best)
    want, got = ((is_best & (side[..., None] == labels)).any(axis=-1) for side in (expected, actual))
    return np.asarray(want & got & (expected != actual))


def same(a: Array, b: Array) -> Array:
    """Element by element. NaN equals NaN."""
    return np.asarray((a == b) | ((a != a) & (b != b)))


def _can_index(data: Array, indices: Array, axis: int) -> bool:
    fits = data.ndim == indices.ndim and np.array_equal(np.delete(data.shape, axis), np.delete(indices.shape, axis))
    return fits and bool(((indices >= 0) & (indices < data.shape[axis])).all())


def _pools_alike(node: Node, data: Array, expected: Array, actual: Array) -> Array:
    """Where both positions hold the same value, and are near enough to share a window."""
    want, got = (np.clip(side, 0, data.size - 1) for side in (expected, actual))
    alike = (got == actual) & same(data.reshape(-1)[want], data.reshape(-1)[got])
    kernel = node.attribute("kernel_shape")
    spans = [0, 0, *((k - 1) * d for k, d in zip(kernel, node.attribute("dilations", [1] * len(kernel)), strict=True))]
    for span, a, b in zip(spans, np.unravel_index(want, data.shape), np.unravel_index(got, data.shape), strict=False):
        alike &= np.abs(a - b) <= span
    return np.asarray(alike)


def _scatter_targets(node: Node, shape: tuple[int, ...], indices: Array) -> Array:
    """For each update, the flat position that it is written to."""
    if not indices.size:
        return np.empty(0, np.int64)
    if node.op == "ScatterND":
        depth = indices.shape[-1]
        starts = np.ravel_multi_index(tuple(indices.reshape(-1, depth).T), shape[:depth], mode="wrap")
        block = int(np.prod(shape[depth:]))
        return np.asarray(np.reshape(starts, (-1, 1)) * block + np.arange(block)).reshape(-1)
    coordinates = np.indices(indices.shape)
    coordinates[node.attribute("axis", 0)] = indices
    return np.ravel_multi_index(tuple(coordinates), shape, mode="wrap").reshape(-1)
