"""Nodes share an evaluator only where nothing but their names differs."""

import numpy as np
import onnxruntime
import pytest

from opblame.converters.reference import nodewise
from tests.models import normal, parse, save
from tests.reference.nodes import assert_close

BRANCH = (
    "If(yes) <then_branch = t () => (float[] r) {{ r = Sub({}) }}, else_branch = e () => (float[] s) {{ s = Abs(x) }}>"
)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Sub(x, w)", "Sub(w, x)"),
        ("Sub(x, x)", "Sub(x, w)"),
        ("Sub(x, w)", "Add(x, w)"),
        ("Concat<axis = 0>(x, x, w)", "Concat<axis = 0>(x, w, w)"),
        ("Softmax<axis = 0>(x)", "Softmax<axis = 1>(x)"),
        ("Clip(x, k)", 'Clip(x, "", k)'),
        ("Gelu(x)", "Gelu(k)"),
        (BRANCH.format("x, w"), BRANCH.format("w, x")),
    ],
)
def test_two_nodes_that_are_almost_alike_each_give_their_own_result(first, second, tmp_path):
    text = f"g (float[n, 3] x) => (float[] a, float[] b) {{ a = {first} b = {second} }}"
    model = parse(text, 20, w=normal(1, 3, seed=1), k=np.float32(0.1), yes=np.bool_(True))
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    path = save(tmp_path, "m.onnx", model)
    program, session = nodewise.build(path, {}, {}), onnxruntime.InferenceSession(path)
    for feeds in ({"x": normal(2, 3)}, {"x": normal(2, 3, seed=2)}, {"x": normal(4, 3)}):
        for ours, theirs in zip(program(feeds).outputs.values(), session.run(None, feeds), strict=True):
            assert_close(ours, theirs)
