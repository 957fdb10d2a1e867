"""Runs one node, or a graph in ONNX's text syntax, on the corrected evaluator."""

import numpy as np
import onnxruntime
from onnx import helper

from opblame.converters.reference.evaluator import Evaluator


def one_node(op, *inputs, opset=20, outputs=1, domain="", **attributes):
    """The model and its feeds. An input that is None is left out."""
    names = ["" if value is None else f"in{at}" for at, value in enumerate(inputs)]
    feeds = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    node = helper.make_node(op, names, [f"out{at}" for at in range(outputs)], domain=domain, **attributes)
    graph = helper.make_graph(
        [node],
        op,
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
    )
    opsets = {"": 20} | {domain: opset}
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid(*each) for each in opsets.items()], ir_version=10
    ), feeds


def evaluate(model, feeds):
    with np.errstate(all="ignore"):
        return Evaluator(model).run(None, feeds)


def run(op, *inputs, **options):
    results = evaluate(*one_node(op, *inputs, **options))
    return results if len(results) > 1 else results[0]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=2e-5, atol=2e-5, strict=True)


def assert_as_onnxruntime(model, feeds):
    """For what neither PyTorch nor the specification's examples have."""
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for ours, theirs in zip(evaluate(model, feeds), expected, strict=True):
        if isinstance(theirs, list):
            assert ours == theirs
        elif theirs.dtype.kind == "O":
            assert (ours.shape, ours.tolist()) == (theirs.shape, theirs.tolist())
        else:
            assert_close(ours, theirs)
