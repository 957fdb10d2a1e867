"""What the node suite leaves thin: attributes in combination, dynamic shapes, control flow and empty tensors."""

import math

import numpy as np
import pytest

from opblame.converters.tensorrt import layers_windows
from opblame.converters.tensorrt.erf import erf
from tests.tensorrt.models import assert_matches_onnxruntime, model, normal, run

GRID = 1.5 * normal(2, 3, 4, 2)
RECURRENT = {"lengths": np.int32([3, 1])}

# A node that reads x and writes y, the shape of x, and the node's constants.
OPS = [
    ("Conv<group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]>(x, w, b)",
     (2, 4, 7, 8), {"w": normal(6, 2, 3, 2), "b": normal(6)}),
    ('Conv<group=3, strides=[2], auto_pad="SAME_LOWER">(x, w)', (2, 3, 8), {"w": normal(3, 1, 3)}),
    ('Conv<strides=[1, 2, 3], auto_pad="SAME_UPPER">(x, w)', (1, 2, 4, 5, 6), {"w": normal(2, 2, 2, 3, 2)}),
    ("Conv(x, w)", (0, 2, 4, 4), {"w": normal(3, 2, 3, 3)}),
    ("ConvTranspose<group=2, strides=[2, 3], dilations=[2, 1], pads=[1, 0, 0, 2], output_padding=[1, 2]>(x, w, b)",
     (2, 4, 3, 4), {"w": normal(4, 3, 2, 3), "b": normal(6)}),
    ('ConvTranspose<strides=[2], auto_pad="SAME_LOWER">(x, w)', (1, 2, 5), {"w": normal(2, 1, 3)}),
    ("MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1>(x)", (1, 2, 8, 7), {}),
    ("AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad=1>(x)",
     (1, 2, 8, 8), {}),
    ('AveragePool<kernel_shape=[2, 3, 2], strides=[2, 2, 1], auto_pad="SAME_LOWER">(x)', (1, 2, 5, 6, 3), {}),
    ("BatchNormalization(x, s, b, s, v)", (2, 3, 4, 2), {"s": normal(3), "b": -normal(3), "v": abs(normal(3))}),
    ("GroupNormalization<num_groups=2>(x, s, s)", (2, 6, 3), {"s": normal(6)}),
    ("LRN<size=3, alpha=0.7>(x)", (2, 5, 2, 2), {}),
    ('Resize<mode="cubic", exclude_outside=1>(x, , , z)', (1, 2, 4, 5), {"z": [1, 2, 7, 3]}),
    ('Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(x, , , z)',
     (1, 2, 4, 5), {"z": [1, 2, 1, 8]}),
    ('Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , s)',
     (1, 2, 3, 2), {"s": np.float32([1, 1, 2, 3])}),
    ('Resize<nearest_mode="round_prefer_floor">(x, , , z)', (1, 1, 6, 4), {"z": [1, 1, 3, 6]}),
    ('GridSample<mode="cubic", padding_mode="reflection">(x, g)', (2, 2, 4, 5), {"g": GRID}),
    ('GridSample<mode="cubic", padding_mode="border", align_corners=1>(x, g)', (2, 2, 4, 5), {"g": GRID}),
    ('GridSample<mode="linear", padding_mode="reflection", align_corners=1>(x, g)', (2, 2, 1, 5), {"g": GRID}),
    ('Pad<mode="reflect">(x, p)', (3, 4), {"p": [2, 0, 1, 3]}),
    ("Pad(x, p, v)", (0, 3), {"p": [1, -1, 1, 2], "v": np.float32(7)}),
    ("Slice(x, s, e, a, t)", (5, 4), {"s": [9, 1], "e": [-9, 1], "a": [0, -1], "t": [-2, 1]}),
    ("Expand(x, s)", (3, 1), {"s": [2, 3, 4]}),
    ("MatMul(x, w)", (2, 1, 4, 3), {"w": normal(5, 3, 2)}),
    ("MatMul(x, w)", (2, 4, 3), {"w": normal(3)}),
    ("MatMul(x, w)", (2, 0), {"w": normal(0, 3)}),
    ("GatherND<batch_dims=1>(x, i)", (2, 3, 4), {"i": [[[-1], [0]], [[2], [1]]]}),
    ("ReduceMax(x, a)", (2, 0), {"a": [1]}),
    ('GRU<hidden_size=3, direction="bidirectional">(x, w, r, , lengths)',
     (4, 2, 5), {"w": normal(2, 9, 5), "r": normal(2, 9, 3), **RECURRENT}),
    ('LSTM<hidden_size=3, direction="reverse">(x, w, r, , lengths)',
     (4, 2, 5), {"w": normal(1, 12, 5), "r": normal(1, 12, 3), **RECURRENT}),
]  # fmt: skip


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("node", "shape", "constants"), OPS, ids=[node.split("<")[0].split("(")[0] for node, *_ in OPS]
)
def test_op(node, shape, constants, dynamic, tmp_path):
    dims = ", ".join(f"d{axis}" if dynamic and axis != 1 else str(length) for axis, length in enumerate(shape))
    proto = model(f"(float[{dims}] x) => (float[] y) {{ y = {node} }}", **constants)
    assert_matches_onnxruntime(tmp_path, proto, {"x": normal(*shape)})


NESTED_LOOPS = """(float[2] x, int64 n) => (float[2] y, float[?, 2] history) {
    y, history = Loop(n, , x) <body = outer(int64 i, bool go, float[2] a) => (bool go_on, float[2] b, float[2] seen) {
        go_on = Identity(yes)
        b = Loop(three, , a) <body = inner(int64 j, bool c, float[2] p) => (bool d, float[2] q) {
            d = Identity(yes)
            both = Add(i, j)
            step = Cast<to=1>(both)
            scaled = Mul(step, x)
            q = Add(p, scaled)
        }>
        seen = Neg(b)
    }>
}"""

WHILE_WITH_BRANCH = """(float x) => (float y) {
    y = Loop(, yes, x) <body = step(int64 i, bool go, float a) => (bool go_on, float b) {
        negative = Less(a, zero)
        b = If(negative) <then_branch = t() => (float flipped) { flipped = Neg(a) },
                          else_branch = e() => (float doubled) { doubled = Add(a, a) }>
        go_on = Less(b, hundred)
    }>
}"""

REVERSED_SCAN = """(float[2] s, float[2, n] x) => (float[2] y, float[2, n] z) {
    y, z = Scan(s, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[1],
                       scan_output_directions=[1], body = step(float[2] a, float[2] v) => (float[2] b, float[2] c) {
        b = Sub(v, a)
        c = Mul(b, v)
    }>
}"""


@pytest.mark.parametrize("trips", [1, 4])
def test_nested_loops(trips, tmp_path):
    proto = model(NESTED_LOOPS, three=3, yes=True)
    assert_matches_onnxruntime(tmp_path, proto, {"x": normal(2), "n": trips})


def test_a_loop_of_no_iterations_gives_its_initial_state_and_an_empty_history(tmp_path):
    outputs = run(tmp_path, model(NESTED_LOOPS, three=3, yes=True), {"x": normal(2), "n": 0}).outputs
    np.testing.assert_array_equal(outputs["y"], normal(2))
    assert outputs["history"].shape == (0, 2)


def test_a_while_loop_with_a_branch(tmp_path):
    proto = model(WHILE_WITH_BRANCH, yes=True, zero=np.float32(0), hundred=np.float32(100))
    assert run(tmp_path, proto, {"x": np.float32(-3)}).outputs["y"] == 192


def test_a_reversed_scan(tmp_path):
    assert_matches_onnxruntime(tmp_path, model(REVERSED_SCAN), {"s": normal(2), "x": normal(2, 5)})


def test_the_branch_not_taken_is_not_evaluated(tmp_path):
    proto = model(
        """(bool c, float[n] x) => (float[?] y) {
            y = If(c) <then_branch = t() => (float[?] a) { a = Reshape(x, four) },
                       else_branch = e() => (float[?] b) { b = Neg(x) }>
        }""",
        four=[4],
    )
    assert_matches_onnxruntime(tmp_path, proto, {"c": False, "x": normal(3)})


def test_a_network_deeper_than_the_python_stack(tmp_path):
    chain = " ".join(f"t{index + 1} = Neg(t{index})" for index in range(1101))
    outputs = run(tmp_path, model(f"(float[2] t0) => (float[2] t1101) {{ {chain} }}"), {"t0": normal(2)}).outputs
    np.testing.assert_array_equal(outputs["t1101"], -normal(2))


def test_a_convolution_in_bands(tmp_path, monkeypatch):
    monkeypatch.setattr(layers_windows, "_PATCH_ELEMENTS", 300)
    proto = model("(float[2, 2, 9, 8] x) => (float[] y) { y = Conv(x, w) }", w=normal(3, 2, 3, 3))
    assert_matches_onnxruntime(tmp_path, proto, {"x": normal(2, 2, 9, 8)})


def test_integers_stay_exact(tmp_path):
    proto = model(
        "(int64[4] a, int64[4] b) => (int64[] q, int64[] r, int64[] s) { q = Div(a, b) r = Mod(a, b) s = ReduceSum(a) }"
    )
    outputs = run(tmp_path, proto, {"a": [2**62 + 1, -7, 7, -(2**55) - 1], "b": [1, 2, -2, 2]}).outputs
    assert outputs["q"].tolist() == [2**62 + 1, -3, -3, -(2**54)]
    assert outputs["r"].tolist() == [0, 1, -1, 1]
    assert outputs["s"].tolist() == [2**62 - 2**55]


def test_a_cast_to_integers_saturates(tmp_path):
    proto = model("(float[5] x) => (int32[5] y) { y = Cast<to=6>(x) }")
    outputs = run(tmp_path, proto, {"x": np.float32([-1.9, np.nan, np.inf, 2**31, -1e20])}).outputs
    assert outputs["y"].tolist() == [-1, 0, 2**31 - 1, 2**31 - 1, -(2**31)]


def test_a_gather_out_of_bounds_reads_zero(tmp_path):
    proto = model("(float[2, 3] x, int64[3] i) => (float[2, 3] y) { y = Gather<axis=1>(x, i) }")
    outputs = run(tmp_path, proto, {"x": np.float32([[1, 2, 3], [4, 5, 6]]), "i": [3, -1, -4]}).outputs
    assert outputs["y"].tolist() == [[0, 3, 0], [0, 6, 0]]


def test_random_fills_are_seeded_and_follow_their_distributions(tmp_path):
    proto = model(
        """() => (float[] u, float[] v, float16[] n) {
            u = RandomUniform<shape=[4000], low=2.0, high=3.0>()
            v = RandomUniform<shape=[4000], low=2.0, high=3.0>()
            n = RandomNormal<shape=[40, 100], mean=5.0, scale=2.0, dtype=10>()
        }"""
    )
    outputs = run(tmp_path, proto, {}).outputs
    assert 2 <= outputs["u"].min() < 2.01 and 2.99 < outputs["u"].max() <= 3
    assert (outputs["n"].dtype, outputs["n"].shape) == (np.float16, (40, 100))
    assert (outputs["n"].mean(dtype="f4"), outputs["n"].std(dtype="f4")) == pytest.approx((5, 2), abs=0.1)
    assert not np.array_equal(outputs["u"], outputs["v"])
    np.testing.assert_array_equal(run(tmp_path, proto, {}).outputs["u"], outputs["u"])


def test_erf_is_within_one_unit_in_the_last_place():
    x = np.float32([*np.linspace(-6, 6, 50_001), *np.geomspace(1e-30, 1, 1000), np.inf, -np.inf])
    np.testing.assert_array_max_ulp(erf(x), np.float32([math.erf(point) for point in x]), maxulp=1)
    assert np.isnan(erf(np.float32([np.nan]))).all()


def test_normalization_follows_its_axes_even_where_onnx_wants_one_group(tmp_path):
    """The parser leaves the channels out of the axes. NVIDIA/TensorRT#4756 reports the same result from an engine."""
    text = "(float[2, 4, 3] x) => (float[] y) {{ y = GroupNormalization<num_groups={}>(x, s, s) }}"
    one, each = (run(tmp_path, model(text.format(n), s=normal(4)), {"x": normal(2, 4, 3)}) for n in (1, 4))
    np.testing.assert_allclose(one.outputs["y"], each.outputs["y"], rtol=1e-6)
