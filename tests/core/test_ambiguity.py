"""An excuse is a mask over the elements that it leaves open."""

from pathlib import Path

import numpy as np
import pytest

from opblame.converters.process import tensors
from opblame.verifier.graph.onnx_graph import make_graph
from opblame.verifier.judging.ambiguity import Ambiguity
from tests.models import parse

SCATTER = (
    "y = ScatterElements(x, at, new)",
    {"x": [0.0, 0, 0], "at": [1, -2, 2], "new": [5.0, 6, 7]},
    {"y": [0.0, 6, 7]},
)
SCATTER_ND = (
    "y = ScatterND(x, at, new)",
    {"x": [[0.0], [0]], "at": [[0], [0]], "new": [[5.0], [6]]},
    {"y": [[6.0], [0]]},
)
TOP = "y, i = TopK(x, k)", {"x": [3.0, 3, 1, 2], "k": [3]}, {"y": [3.0, 3, 2], "i": [0, 1, 3]}
UNSORTED = "y, i = TopK<sorted = 0>(x, k)", *TOP[1:]
POOL = (
    "y, i = MaxPool<kernel_shape = [2], strides = [2]>(x)",
    {"x": [[[1.0, 1, 0, 1]]]},
    {"y": [[[1.0, 1]]], "i": [[[0, 3]]]},
)
ROWS = {
    "the other write": (SCATTER, {"y": [0.0, 5, 7]}, True),
    "neither write": (SCATTER, {"y": [0.0, 11, 7]}, False),
    "a fault beside the repeat": (SCATTER, {"y": [0.0, 5, 8]}, False),
    "the other slice": (SCATTER_ND, {"y": [[5.0], [0]]}, True),
    "a slice that nothing writes": (SCATTER_ND, {"y": [[5.0], [5]]}, False),
    "the other tie-break": (TOP, {"y": [3.0, 3, 2], "i": [1, 0, 3]}, True),
    "other values at the same indices": (TOP, {"y": [9.0, 9, 4], "i": [0, 1, 3]}, False),
    "a fault beside the tie": (TOP, {"y": [3.0, 3, 2], "i": [1, 0, 2]}, False),
    "one element twice": (TOP, {"y": [3.0, 3, 2], "i": [0, 0, 3]}, False),
    "an index out of range": (TOP, {"y": [3.0, 3, 2], "i": [0, 7, 3]}, False),
    "another order where one is asked for": (TOP, {"y": [2.0, 3, 3], "i": [3, 0, 1]}, False),
    "another order where none is": (UNSORTED, {"y": [2.0, 3, 3], "i": [3, 1, 0]}, True),
    "values and indices in different orders": (UNSORTED, {"y": [3.0, 3, 2], "i": [3, 1, 0]}, False),
    "an equal element of the window": (POOL, {"y": [[[1.0, 1]]], "i": [[[1, 3]]]}, True),
    "an equal element of another window": (POOL, {"y": [[[1.0, 1]]], "i": [[[3, 3]]]}, False),
}


def ambiguity_of(nodes, values, outputs, folder):
    kinds = {"f": "double", "i": "int64"}
    stored = tensors.store(folder, {name: np.array(value) for name, value in values.items()})
    inputs = ", ".join(
        f"{kinds[stored[name].dtype.kind]}[] {name}"
        for name in values
        if f"{name} =" not in nodes and f"{name}, i =" not in nodes
    )
    graph = make_graph(parse(f"g ({inputs}) => ({', '.join(outputs)}) {{ {nodes} }}"), Path("model.onnx"))
    return Ambiguity(graph, stored, folder, free_ties=True)


@pytest.mark.parametrize(("case", "given", "admitted"), ROWS.values(), ids=ROWS)
def test_only_another_right_answer_is_admitted(case, given, admitted, tmp_path):
    nodes, inputs, expected = case
    ambiguity = ambiguity_of(nodes, inputs | expected, expected, tmp_path)
    actual = tensors.store(tmp_path, {name: np.array(value) for name, value in given.items()})
    aligned, _ = ambiguity.align(ambiguity.graph.closure(expected, ()), ambiguity.values, actual)
    assert ({name: tensor.array().tolist() for name, tensor in aligned.items()} == expected) == admitted


@pytest.mark.parametrize(
    ("node", "shape", "mask"),
    [
        ("Add(y, x)", 3, [False, True, False]),
        ("Softmax(y)", 3, [True] * 3),
        ("Shape(y)", 1, "none"),
        ("NonZero(y)", 2, None),
    ],
)
def test_open_elements_spread_no_further_than_they_must(node, shape, mask, tmp_path):
    nodes, inputs, expected = SCATTER
    ambiguity = ambiguity_of(f"{nodes} z = {node}", inputs | expected | {"z": np.zeros(shape)}, ["z"], tmp_path)
    spread = ambiguity.spread(ambiguity.graph.nodes, ambiguity.seeds(ambiguity.graph.nodes)).get("z", "none")
    assert (spread.tolist() if isinstance(spread, np.ndarray) else spread) == mask
