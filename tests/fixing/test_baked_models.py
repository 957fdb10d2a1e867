"""Sizes that are baked into the model itself, so that nothing says what is right at others."""

import numpy as np
import onnxruntime

import opblame
from tests.models import normal, parse

SAMPLE = {"x": normal(3, 5, 8)}


def fix(folder, text, **weights):
    return opblame.fix(parse(text, **weights), SAMPLE, ["onnxruntime"], output=folder / "fixed.onnx")


def test_two_baked_axes_are_both_freed(tmp_path):
    text = "g (float[B,S,8] x) => (float[B,S,2,4] y) { a = Reshape(x, shape) y = Softmax(a) }"
    assert fix(tmp_path, text, shape=np.array([3, 5, 2, 4])).verdict == "pass"
    assert onnxruntime.InferenceSession(tmp_path / "fixed.onnx").run(None, {"x": normal(4, 7, 8)})[0].shape == (
        4,
        7,
        2,
        4,
    )


def test_a_mean_whose_divisor_is_baked_too_is_not_called_fixed(tmp_path):
    text = """g (float[B,S,8] x) => (float[B,8] y) {
        a = Reshape(x, shape) sum = ReduceSum <keepdims = 0> (a, axis) y = Div(sum, count) }"""
    done = fix(tmp_path, text, shape=np.array([0, 5, 8]), axis=np.array([1]), count=np.float32(5))
    assert (done.verdict, done.files) == ("fail", [])
