"""Where the ONNX specification allows more than one answer."""

from collections.abc import Callable, Mapping

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph import ops
from opblame.verifier.graph.structure import Graph, Node

Read = Callable[[str], Array]


def _overwrites(node: Node) -> bool:
    return node.op in ("ScatterND", "ScatterElements", "Scatter") and node.attribute("reduction", b"none") == b"none"


def draws(node: Node, read: Read) -> bool:
    """Whether the node itself draws random numbers. One in a subgraph may never run."""
    training = node.op == "Dropout" and node.operand(2) and read(node.operand(2)).any()
    return node.op in ops.RANDOM or bool(training and (not node.operand(1) or read(node.operand(1)).any()))


def why_open(graph: Graph, node: Node, read: Read) -> str:
    """Why no particular values can be expected of this node; empty for nearly all."""
    if graph.may_be_random(node) or draws(node, read):
        return "it is random, so only its shape and type were checked"
    if _overwrites(node):
        targets = _scatter_targets(node, read(node.operand(0)).shape, read(node.operand(1)))
        if len(np.unique(targets, axis=0)) < len(targets):
            return "its indices repeat, which leaves the result undefined; only its shape and type were checked"
    return ""


def is_another_tie_break(
    node: Node, read: Read, expected: Mapping[str, Array], actual: Mapping[str, Array], free: bool
) -> bool:
    """Whether `actual` picks other elements than `expected`, of the same values.

    ONNX prescribes the tie-break of ArgMax, ArgMin and a sorted TopK. PyTorch does not for sort and topk, so with
    `free` a TopK may break ties as it likes.
    """
    values, indices = [*node.proto.output, ""][:2]
    if node.op == "MaxPool" and indices in actual and not node.attribute("storage_order", 0):
        flat = read(node.operand(0)).reshape(-1)
        picks = [np.take(flat, side[indices], mode="clip") for side in (expected, actual)]
        return (
            _same(*picks)
            and _in_same_plane(read(node.operand(0)), expected[indices], actual[indices])
            and (values not in actual or _same(actual[values], picks[0]))
        )
    ordered = node.attribute("sorted", 1)
    if node.op == "TopK" and (free or not ordered):
        data, axis = read(node.operand(0)), node.attribute("axis", -1)

        def canonical(array: Array) -> Array:
            return array if ordered else np.sort(array, axis)

        if indices not in actual:
            return _same(canonical(expected[values]), canonical(actual[values]))
        if not ((actual[indices] >= 0) & (actual[indices] < data.shape[axis])).all():
            return False
        want, got = (np.take_along_axis(data, side[indices], axis) for side in (expected, actual))
        distinct = np.diff(np.sort(actual[indices], axis), axis=axis).all()
        return (
            bool(distinct)
            and _same(canonical(want), canonical(got))
            and (values not in actual or _same(actual[values], got))
        )
    return False


def _same(a: Array, b: Array) -> bool:
    return bool(np.array_equal(a, b, equal_nan=True))


def _in_same_plane(data: Array, expected: Array, actual: Array) -> bool:
    plane = int(np.prod(data.shape[2:]))
    return _same(expected // plane, actual // plane)


def _scatter_targets(node: Node, shape: tuple[int, ...], indices: Array) -> Array:
    if not indices.size:
        return np.empty((0, 1))
    if node.op == "ScatterND":
        return np.asarray(indices.reshape(-1, indices.shape[-1]) % np.array(shape[: indices.shape[-1]]))
    axis = node.attribute("axis", 0)
    coordinates = np.indices(indices.shape)
    coordinates[axis] = indices % shape[axis]
    return np.ravel_multi_index(tuple(coordinates), shape, mode="clip").reshape(-1, 1)
