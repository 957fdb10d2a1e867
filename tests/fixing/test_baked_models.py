"""Sizes that are baked into the model itself, so that nothing says what is right at others."""

import numpy as np
import onnxruntime
import pytest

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
    assert "divides by 5" in done.notes[0]


@pytest.mark.parametrize(
    ("dims", "given", "baked", "other", "right"),
    [
        ("1,8,L", (1, 8, 4), (1, 4, 2, 4), (1, 8, 7), (1, 4, 2, 7)),
        ("1,8,H,W", (1, 8, 4, 4), (1, 2, 4, 4, 4), (1, 8, 5, 7), (1, 2, 4, 5, 7)),
        ("N,L,4", (2, 2, 4), (2, 2, 2, 2), (3, 5, 4), (3, 5, 2, 2)),
        ("1,8,L", (1, 8, 4), (1, 4, 8), (1, 8, 7), (1, 4, 14)),
        ("1,L,8", (1, 1, 8), (1, 1, 2, 4), (1, 7, 8), (1, 7, 2, 4)),
    ],
)
def test_of_equal_sizes_the_axis_own_is_freed(tmp_path, dims, given, baked, other, right):
    text = f"""g (float[{dims}] x) => (float[{dims}] y) {{
        a = Reshape(x, shape) b = Softmax <axis = 1> (a) sizes = Shape(x) y = Reshape(b, sizes) }}"""
    model, output = parse(text, shape=np.array(baked)), tmp_path / "fixed.onnx"
    assert opblame.fix(model, {"x": normal(*given)}, ["onnxruntime"], output=output).verdict == "pass"
    powers = np.exp(x := normal(*other)).reshape(right)
    [y] = onnxruntime.InferenceSession(output).run(None, {"x": x})
    np.testing.assert_allclose(y, (powers / powers.sum(1, keepdims=True)).reshape(other), rtol=1e-5)


def test_a_flattened_square_gets_its_sides_back(tmp_path):
    text = "g (float[3,H,W] x) => (float[3,A,B] y) { a = Reshape(x, flat) b = Softmax(a) y = Reshape(b, square) }"
    model, output = parse(text, flat=np.array([3, 36]), square=np.array([3, 6, 6])), tmp_path / "fixed.onnx"
    assert opblame.fix(model, {"x": normal(3, 6, 6)}, ["onnxruntime"], output=output).verdict == "pass"
    assert onnxruntime.InferenceSession(output).run(None, {"x": normal(3, 5, 7)})[0].shape == (3, 5, 7)


def test_a_size_that_may_be_either_of_two_is_left(tmp_path):
    text = """g (float[B,S,8] x) => (float[1] y) {
        flat = Reshape(x, rows) a = Reshape(flat, shape) b = Softmax <axis = 0> (a)
        most = ReduceMax <keepdims = 0> (b) y = Reshape(most, one) }"""
    model = parse(text, rows=np.array([-1, 8]), shape=np.array([3, 3, 2, 4]), one=np.array([1]))
    done = opblame.fix(model, {"x": normal(3, 3, 8)}, ["onnxruntime"], output=tmp_path / "fixed.onnx")
    assert (done.verdict, done.files) == ("fail", [])
    assert "nothing says which" in done.notes[0]
