"""On the ops of older models the two references agree, so that a healthy one gets no warning."""

import numpy as np
import pytest

from tests.models import normal
from tests.reference.nodes import assert_as_onnxruntime, one_node

X, IMAGE = normal(2, 3, 4), normal(2, 5, 4, 3)
NORM = [IMAGE, normal(5, seed=1), normal(5, seed=2), normal(5, seed=3), normal(5, seed=4) ** 2]
REDUCTIONS = "Sum Mean Max Min Prod L1 L2 LogSumExp SumSquare"
ROWS = [
    *((op, [X], axis) for op in ("Softmax", "LogSoftmax", "Hardmax") for axis in ({}, {"axis": 0}, {"axis": 2})),
    *((f"Reduce{op}", [X], axes) for op in REDUCTIONS.split() for axes in ({}, {"axes": [0, 2], "keepdims": 0})),
    *(
        (op, [x], {})
        for op in ("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool")
        for x in (X, IMAGE, X[None, None])
    ),
    *((op, [X[0, 0], X, X[:, :1]], {}) for op in ("Sum", "Mean", "Max", "Min")),
    ("BatchNormalization", NORM, {"momentum": 0.5, "epsilon": 0.1}),
    ("InstanceNormalization", NORM[:3], {}),
    ("LRN", [IMAGE], {"size": 3, "alpha": 0.5}),
    ("LpNormalization", [X], {"p": 1, "axis": 1}),
    ("LpNormalization", [X * np.float32([[0], [1], [1]])], {}),
    ("MeanVarianceNormalization", [IMAGE], {"axes": [2, 3]}),
    ("GlobalLpPool", [IMAGE], {"p": 3}),
    ("PRelu", [IMAGE, normal(5, 1, 1)], {}),
    ("PRelu", [normal(2, 3, 3), normal(3)], {}),
    ("Gemm", [X[0], X[1], X[0, 0, :1]], {"transB": 1, "alpha": 2.0, "beta": 0.5}),
    ("Flatten", [X], {"axis": 0}),
    ("Squeeze", [X[None, :1]], {}),
    ("Unsqueeze", [X], {"axes": [3, 0]}),
    ("ArgMax", [X], {}),
    ("Softsign", [X], {}),
    ("Softplus", [X * 60], {}),
    ("DepthToSpace", [normal(1, 8, 2, 3)], {"blocksize": 2}),
]


@pytest.mark.parametrize("opset", [9, 11, 12])
@pytest.mark.parametrize(("op", "inputs", "attributes"), ROWS, ids=[row[0] for row in ROWS])
def test_the_references_agree(op, inputs, attributes, opset):
    assert_as_onnxruntime(*one_node(op, *inputs, opset=opset, **attributes))


@pytest.mark.parametrize("attributes", [{}, {"axis": 2}, {"onesided": 1}, {"inverse": 1}])
def test_dft_with_its_axis_as_an_attribute(attributes):
    assert_as_onnxruntime(*one_node("DFT", normal(2, 4, 6, 1), opset=17, **attributes))
