"""A quantised file is judged by what its outputs lose, whatever their type."""

import numpy as np
import pytest

from tests.models import normal, parse, save
from tests.verifier.checks import blamed, verify

HEADS = {
    "logits that share an offset": ("float[2,32,10]", "y = Add(scores, offset)"),
    "labels": ("int32[2,32]", "p = Softmax(scores) top = ArgMax<axis = -1, keepdims = 0>(p) y = Cast<to = 6>(top)"),
    "a ranking": ("int64[2,32,3]", "best, y = TopK(scores, three)"),
    "a mask": ("bool[2,32,10]", "y = Greater(scores, one)"),
}
WEIGHTS = {"w": normal(8, 10) / 3, "offset": np.float32(-50), "three": np.int64([3]), "one": np.float32(1)}
X = normal(2, 32, 8, seed=1)


def pair(folder, output, head, step, inputs="float[2,32,8] x"):
    graph = f"g ({inputs}) => ({output} y) <float step = {{{step}}}, int8 zero = {{0}}> {{ BODY {head} }}"
    quantised = "raw = MatMul(x, w) q = QuantizeLinear(raw, step, zero) scores = DequantizeLinear(q, step, zero)"
    converted = save(folder, "int8.onnx", parse(graph.replace("BODY", quantised), **WEIGHTS))
    return parse(graph.replace("BODY", "scores = MatMul(x, w)"), **WEIGHTS), converted


@pytest.mark.parametrize("head", HEADS)
def test_a_fine_step_passes_and_a_coarse_one_is_named(head, tmp_path):
    source, converted = pair(tmp_path, *HEADS[head], step=0.03)
    assert verify(source, {"x": X}, converted=converted).verdict == "pass"
    source, converted = pair(tmp_path, *HEADS[head], step=3.0)
    report = verify(source, {"x": X}, converted=converted)
    assert blamed(report) == [["scores"]]
    assert not all(output.agrees for output in report.outputs)


def test_only_padded_positions_may_be_ruined(tmp_path):
    inputs = "float[2,32,8] x, int64[2,32] attention_mask"
    source, converted = pair(tmp_path, "float[2,32,10]", "y = Neg(scores)", 0.03, inputs)
    is_clipped = np.tile(np.arange(32) >= 16, (2, 1))
    x = X * np.where(is_clipped, 20, 1)[..., None].astype(np.float32)
    for mask, agrees in ((~is_clipped, True), (is_clipped, False)):
        report = verify(source, {"x": x, "attention_mask": mask.astype(np.int64)}, converted=converted)
        assert all(output.agrees for output in report.outputs) == agrees
