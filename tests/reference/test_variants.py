"""Variants that PyTorch lacks, where the corrections apply, and what they refuse."""

import numpy as np
import pytest

from tests.models import normal, parse
from tests.reference.nodes import assert_as_onnxruntime, assert_close, evaluate, one_node, run

X = normal(2, 3, 4)
IMAGE = normal(1, 2, 5, 6)
BYTES = np.random.default_rng(0).integers(0, 100, (2, 3, 4), np.uint8)
SCALES = np.float32([1, 1, 1.5, 2])
LENGTHS = np.int32([2, 0, 1])


def recurrent(gates):
    return X, normal(1, 2 * gates, 4), normal(1, 2 * gates, 2), normal(1, 4 * gates), LENGTHS, normal(1, 3, 2)


VARIANTS = {
    "LSTM with peepholes, clip and coupled gates": one_node(
        "LSTM", *recurrent(4), normal(1, 3, 2), normal(1, 6), outputs=3, hidden_size=2, clip=0.6, input_forget=1
    ),
    "LSTM whose activations share out their parameters": one_node(
        "LSTM", *recurrent(4), outputs=3, hidden_size=2, activations=["HardSigmoid", "Tanh", "ScaledTanh"],
        activation_alpha=[0.3, 2.0], activation_beta=[0.4, 0.7],
    ),
    "GRU that resets first": one_node("GRU", *recurrent(3), outputs=2, hidden_size=2, direction="reverse", clip=0.6),
    "RNN with Relu": one_node("RNN", *recurrent(1), outputs=2, hidden_size=2, activations=["Relu"]),
    "Hardmax over the later axes": one_node("Hardmax", X, opset=11),
    "BatchNormalization by element": one_node("BatchNormalization", X, *np.abs(normal(4, 3, 4)), opset=7, spatial=0),
    "Upsample by attribute": one_node("Upsample", IMAGE, opset=7, scales=SCALES.tolist(), mode="linear"),
    "Resize of opset 10": one_node("Resize", IMAGE, np.float32([1, 1, 0.6, 2]), opset=10),
    "Resize with empty scales": one_node("Resize", IMAGE, SCALES[:0], SCALES[:0], [1, 2, 7, 3], opset=11),
    "Resize of infinities": one_node("Resize", np.where(IMAGE < 0, -np.inf, IMAGE), None, SCALES),
    "RoiAlign of opset 10": one_node("RoiAlign", IMAGE, np.float32([[0, 1, 4, 3]]), [0], opset=10, output_width=2),
    "Unsqueeze with unsorted axes": one_node("Unsqueeze", X, opset=11, axes=[4, 0]),
    "Squeeze with unsorted axes": one_node("Squeeze", X[None, ..., None], opset=11, axes=[4, 0]),
    "Slice backwards from before the start": one_node("Slice", X, [-9], [-20], [2], [-1]),
    "Flatten of an empty batch": one_node("Flatten", X[:0]),
    "GlobalAveragePool of an empty batch": one_node("GlobalAveragePool", X[:0]),
    "Pad of an empty batch": one_node("Pad", X[:0], [0, 0, 1, 0, 0, 2], mode="reflect"),
    "TopK of none": one_node("TopK", X, [0], outputs=2),
    "CumSum with a vector for its axis": one_node("CumSum", X, [1], reverse=1),
    "ReduceSumSquare of int32": one_node("ReduceSumSquare", BYTES.astype(np.int32), [1]),
    "QuantizeLinear of masks": one_node("QuantizeLinear", np.float32([-3e38, 1e12, 1]), np.float32(0.1), np.int8(-5)),
    "DequantizeLinear of opset 13": one_node("DequantizeLinear", BYTES, SCALES[:3], np.uint8([1, 2, 3]), opset=13),
    "QLinearConv in one dimension, by channel": one_node(
        "QLinearConv", BYTES, np.float32(0.1), np.uint8(9), BYTES[..., :2], np.float32([0.01, 0.02]),
        np.uint8([50, 50]), np.float32(0.3), np.uint8(128), np.int32([5, -70]),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name):
    assert_as_onnxruntime(*VARIANTS[name])


def test_zero_points_by_row():
    a, b, zero = BYTES[0, :, :3], BYTES[1], np.uint8([1, 20, 3])
    assert_close(run("MatMulInteger", a, b, zero), (a.astype(np.int32) - zero[:, None]) @ b)


@pytest.mark.parametrize("trips", [0, 3])
@pytest.mark.parametrize("condition", ['""', "yes"])
def test_a_loop_stacks_its_scan_outputs(trips, condition):
    graph = f"""g (float[2,3,4] x) => (float[2,3,4] y, float[?,2,3,4] all, int64[?] numbers) {{
        y, all, numbers = Loop(trips, {condition}, x) <body = b (int64 i, bool c, float[2,3,4] s)
            => (bool go, float[2,3,4] next, float[2,3,4] seen, int64 number) {{
            go = Identity(c) next = Add(s, x) seen = Neg(s) number = Identity(i)
        }}>
    }}"""
    assert_as_onnxruntime(parse(graph, trips=trips, yes=True), {"x": X})


def test_a_scan_along_other_axes_and_backwards():
    graph = """g (float[2,3,4] x) => (float[2,4] y, float[2,4,3] all) {
        y, all = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [-2], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2,4] s, float[2,4] item) => (float[2,4] next, float[2,4] seen) {
                next = Sub(item, s) seen = Neg(next)
            }>
    }"""
    assert_as_onnxruntime(parse(graph, start=normal(2, 4)), {"x": X})


@pytest.mark.parametrize("opset", [11, 13])
def test_corrections_reach_into_bodies_and_functions(opset):
    text = f"""g (float[2,3,4] x) => (float[2,3,4] y) {{ y = local.Outer(x, yes) }}
    <domain: "local", opset_import: ["": {opset}, "local": 1]>
    Outer (x, c) => (y) {{
        y = If(c) <then_branch = t () => (float[2,3,4] a) {{ a = local.Inner<along = 1>(x) }},
                   else_branch = e () => (float[2,3,4] b) {{ b = Neg(x) }}>
    }}
    <domain: "local", opset_import: ["": {opset}]>
    Inner <along, slope: float = 0.5> (x) => (y) {{
        leaky = LeakyRelu<alpha: float = @slope>(x) y = Softmax<axis: int = @along>(leaky)
    }}"""
    powers = np.exp(np.maximum(X, X / 2))
    [y] = evaluate(parse(text, opset, yes=True), {"x": X})
    assert_close(y, powers / powers.sum((1, 2) if opset < 13 else 1, keepdims=True))


@pytest.mark.parametrize(
    "node",
    [
        one_node("MaxPool", IMAGE, kernel_shape=[2, 2], novelty=1),
        one_node("MaxPool", IMAGE, kernel_shape=[2, 2], auto_pad="AROUND"),
        one_node("RNN", *recurrent(1), activations=["Swish"]),
        one_node("Resize", IMAGE, None, SCALES, mode="lanczos"),
        one_node("BatchNormalization", X, *np.ones((4, 3), np.float32), opset=9, outputs=5),
    ],
)
def test_what_is_not_implemented_is_refused(node):
    with pytest.raises(NotImplementedError):
        evaluate(*node)


@pytest.mark.parametrize("shape", [(2, 40), (2, 40, 1)])
def test_stft_of_a_real_signal_with_and_without_its_last_axis(shape):
    assert_as_onnxruntime(*one_node("STFT", normal(*shape), np.int64(5), normal(20), np.int64(20)))
