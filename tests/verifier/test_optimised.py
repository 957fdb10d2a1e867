"""A copy that an optimiser has rebuilt: its tensors keep their names in other layouts, and its ops are fused."""

import numpy as np
import onnx
import onnxruntime
import pytest

from benchmarks.planting import scramble_names
from tests.models import normal, parse, save
from tests.verifier.checks import assert_reproduces, blamed, statuses, verify


def optimised(model, folder, level="ORT_ENABLE_EXTENDED"):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return folder / "optimised.onnx"


def ops_of(file):
    return [node.op_type for node in onnx.load(file).graph.node]


def between_transposes(turn, axis, act="Elu", noise=""):
    """With `turn` an Identity, the tensors keep their names and have their last two axes swapped."""
    start = f"n = RandomNormalLike(t) a = {noise}(t, n)" if noise else "a = Sin(t)"
    text = f"""g (float[2,5,5] x) => (float[2,5,5] y) {{
        t = {turn}(x) {start} b = Softmax<axis = {axis}>(a) c = Sub(b, a) d = {act}(c) e = Cos(d) y = {turn}(e)
    }}"""
    return parse(text)


TURN = "Transpose<perm = [0, 2, 1]>"
SQUARES = {"x": normal(2, 5, 5)}


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize(("act", "guilty"), [("Elu", []), ("Relu", [["d"]])])
def test_a_name_in_another_layout(act, guilty, renamed, tmp_path):
    converted = between_transposes("Identity", 1, act)
    if renamed:
        scramble_names(converted)
    report = verify(between_transposes(TURN, 2), SQUARES, converted=save(tmp_path, "converted.onnx", converted))
    assert [finding.nodes for finding in report.findings] == guilty
    assert report.verdict == ("fail" if guilty else "pass")


def test_a_wrong_transpose_is_not_taken_for_another_layout(tmp_path):
    text = """g (float[4,4,4] x) => (float[4,4,4] y) {{
        s = Sin(x) t = Transpose<perm = {}>(s) a = Elu(t) y = MatMul(a, w)
    }}"""
    source, converted = (parse(text.format(perm), w=normal(4, 4)) for perm in ([0, 2, 1], [1, 0, 2]))
    report = verify(source, {"x": normal(4, 4, 4)}, converted=save(tmp_path, "wrong.onnx", converted), repro=tmp_path)
    assert blamed(report) == [["t"]]
    assert_reproduces(tmp_path, report.findings[0])


def test_a_sparse_tensor_that_lost_an_axis(tmp_path):
    head = "g (float[1,40,8] x) => (float[1,40,8] y) <int64[2] flat = {40, 8}, int64[3] back = {1, 40, 8}>"
    weights = {"w": normal(8, 8), "bias": np.float32([-1] + [-50] * 7)}
    source = parse(head + "{ p = MatMul(x, w) q = Add(p, bias) r = Relu(q) y = Sin(r) }", **weights)
    body = "{ f = Reshape(x, flat) g = Gemm(f, w, bias) h = Relu(g) r = Reshape(h, back) y = Sin(r) }"
    converted = save(tmp_path, "converted.onnx", parse(head + body, **weights))
    report = verify(source, {"x": normal(1, 40, 8) / 4}, converted=converted)
    assert (report.verdict, report.findings) == ("pass", [])


def test_a_factor_that_was_moved_past_some_ops(tmp_path):
    head = "g (float[4,4] x) => (float[4,4] y) <float k = {3}, float one = {1}>"
    body = "{{ a = Mul(x, {}) b = Relu(a) c = Neg(b) d = Mul(c, {}) y = Sin(d) }}"
    converted = save(tmp_path, "converted.onnx", parse(head + body.format("one", "k")))
    report = verify(parse(head + body.format("k", "one")), {"x": normal(4, 4)}, converted=converted)
    assert (report.verdict, report.findings) == ("pass", [])


def convolutions(slope=1.0, gain=1.0):
    text = f"""g (float[1,16,6,6] x) => (float[1,16,6,6] y) {{
        one = Conv<pads = [1, 1, 1, 1]>(x, k1) act = LeakyRelu<alpha = {slope / 10}>(one)
        two = Conv<pads = [1, 1, 1, 1]>(act, k2) relu = Relu(two)
        three = Conv<pads = [1, 1, 1, 1]>(relu, k3) y = Sin(three)
    }}"""
    kernels = {f"k{n}": normal(16, 16, 3, 3, seed=n) / 12 for n in (1, 2, 3)}
    kernels["k2"][3] *= gain
    return parse(text, **kernels)


@pytest.mark.parametrize("level", ["ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"])
@pytest.mark.parametrize(("fault", "guilty"), [({}, []), ({"gain": 1.02}, [["two"]]), ({"slope": 2}, [["act"]])])
def test_fused_convolutions(level, fault, guilty, tmp_path):
    """At the last level they are in blocks of channels, and only ONNX Runtime can compute them."""
    converted = optimised(convolutions(**fault), tmp_path, level)
    assert "Relu" not in ops_of(converted)
    report = verify(convolutions(), {"x": normal(1, 16, 6, 6)}, converted=converted)
    assert blamed(report) == guilty
    assert report.verdict == ("fail" if guilty else "pass")


def normalisation(eps=1e-5, gain=1.0, bias=1.0, scale=0.25):
    text = """g (float[2,4,16] x) => (float[2,4,16] y) <float two = {2}> {
        dense = MatMul(x, w) scaled = Mul(dense, scale) act = Sin(scaled)
        mean = ReduceMean<axes = [-1]>(act) centre = Sub(act, mean) square = Pow(centre, two)
        var = ReduceMean<axes = [-1]>(square) guard = Add(var, eps) root = Sqrt(guard) unit = Div(centre, root)
        gained = Mul(unit, gain) shifted = Add(gained, bias) y = Cos(shifted)
    }"""
    vectors = {"gain": normal(16, seed=1) * gain, "bias": normal(16, seed=2) * bias}
    return parse(text, 17, w=normal(16, 16), eps=np.float32(eps), scale=np.float32(scale), **vectors)


FUSED = {"guard": {"eps": 1e-2}, "gained": {"gain": 1.02}, "shifted": {"bias": 0.0}, "scaled": {"scale": 0.26}}


@pytest.mark.parametrize(("guilty", "fault"), FUSED.items(), ids=FUSED)
def test_a_fused_fault_names_the_op_that_is_wrong(guilty, fault, tmp_path):
    converted = optimised(normalisation(**fault), tmp_path)
    assert ops_of(converted) == ["FusedMatMul", "Sin", "LayerNormalization", "Cos"]
    report = verify(normalisation(), {"x": normal(2, 4, 16)}, converted=converted)
    assert blamed(report) == [[guilty]]
    assert statuses(report, "onnx")[guilty] == "guilty"


def test_two_factors_that_became_one_are_both_named(tmp_path):
    text = """g (float[4,4] x, float[4,4] z) => (float[4,4] y) <float j = {{{}}}, float k = {{0.3}}> {{
        left = Mul(x, j) right = Mul(z, k) product = MatMul(left, right) y = Sin(product)
    }}"""
    converted = optimised(parse(text.format(0.51)), tmp_path)
    report = verify(parse(text.format(0.5)), {"x": normal(4, 4), "z": normal(4, 4, seed=1)}, converted=converted)
    assert blamed(report) == [["left", "right"]]


def test_random_numbers_in_another_layout(tmp_path):
    converted = save(tmp_path, "converted.onnx", between_transposes("Identity", 1, noise="Add"))
    assert blamed(verify(between_transposes(TURN, 2, noise="Add"), SQUARES, converted=converted)) == []


def test_a_wrongly_folded_constant_is_not_put_down_to_its_readers(tmp_path):
    text = """g (float[4,4] x) => (float[4,4] y) {{
        less = Sub({}) table = Sin(less) a = Add(x, table) b = Elu(a) c = Add(b, table) y = Cos(c)
    }}"""
    source, wrong = (parse(text.format(order), p=normal(4, 4), q=normal(4, 4, seed=1)) for order in ("p, q", "q, p"))
    converted = optimised(wrong, tmp_path)
    assert "Sub" not in ops_of(converted)
    assert blamed(verify(source, {"x": normal(4, 4, seed=2)}, converted=converted)) == [["less"]]
