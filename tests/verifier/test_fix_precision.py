"""`fix` in fp16, bf16 and int8. Each result is also run with no opblame."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import opblame
from opblame.verifier.fixing.precision.choosing import cheapest
from tests.models import normal, parse, save
from tests.verifier.test_int8 import ROWS, Reader, mlp

BLOCK = """g (float[16,64] x) => (float[16,64] y) {
    up = MatMul(x, w1) act = Relu(up) down = MatMul(act, w2) sum = Add(down, x) same = Cast <to = 1> (sum)
    square = Mul(same, same) mean = ReduceMean <axes = [-1]> (square) root = Sqrt(mean) norm = Div(sum, root)
    y = MatMul(norm, w3) }"""
OUTLIER = """g (float[16,64] x) => (float[16,8] y) {
    a = MatMul(x, u) act = Tanh(a) loud = Mul(act, gain) lost = MatMul(loud, w) b = Tanh(lost) y = MatMul(b, v) }"""


def fix(folder, model, inputs=ROWS, targets=("onnxruntime",), **options):
    done = opblame.fix(model, inputs, list(targets), output=folder / "fixed.onnx", **options)
    assert done.verdict == "pass", done
    return done, onnx.load(folder / "fixed.onnx")


def db(source, fixed, feeds, runtime=ReferenceEvaluator):
    want = onnxruntime.InferenceSession(source).run(None, feeds)[0]
    got = runtime(fixed if runtime is ReferenceEvaluator else fixed.SerializeToString()).run(None, feeds)[0]
    return 20 * np.log10(np.linalg.norm(want) / np.linalg.norm(got - want))


def kept(done):
    return {node for change in done.changes if change.rewrites == ["keep_float32"] for node in change.nodes}


def block(folder, size):
    weights = {"w1": normal(64, 64), "w2": normal(64, 64, seed=1) * np.float32(size), "w3": normal(64, 64, seed=2) / 8}
    return save(folder, "block.onnx", parse(BLOCK, 17, **weights))


def outlier(folder):
    gain, w = np.ones(64, np.float32), normal(64, 16) / 8
    gain[0], w[0] = 1000, 0
    return save(folder, "m.onnx", parse(OUTLIER, gain=gain, u=normal(64, 64, seed=1) / 8, w=w, v=normal(16, 8)))


def test_a_product_that_overflows_is_scaled_and_stays_in_fp16_with_a_margin(tmp_path):
    done, fixed = fix(tmp_path, source := block(tmp_path, 1000), precision="fp16")
    assert [change.nodes for change in done.changes if change.rewrites == ["scale_by_power_of_two"]] == [["down"]]
    assert kept(done).isdisjoint({"up", "act", "y"})
    assert not [each for each in done.after.findings if each.nodes == ["down"]]
    assert "100.0% of the multiply-adds" in done.changes[-1].summary
    assert db(source, fixed, {"x": 4 * normal(16, 64, seed=5)}) > 50
    casts = {node.output[0] for node in fixed.graph.node if node.op_type == "Cast"}
    assert not any(node.op_type == "Cast" and node.input[0] in casts for node in fixed.graph.node)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_sound_conversion_keeps_nothing(precision, tmp_path):
    done, fixed = fix(tmp_path, mlp(tmp_path), targets=("tensorrt-network",), precision=precision)
    assert kept(done) == set()
    assert {weight.data_type for weight in fixed.graph.initializer} == {10 if precision == "fp16" else 16}


def test_only_the_ops_that_lose_the_digits_are_kept(tmp_path):
    text = """g (float[16,64] x) => (float[16,64] y) {
        a = MatMul(x, w) t = Tanh(a) far = Add(t, big) back = Sub(far, big) b = MatMul(back, w) y = Sigmoid(b) }"""
    source = save(tmp_path, "m.onnx", parse(text, w=normal(64, 64) / 8, big=np.float32(1000)))
    done, fixed = fix(tmp_path, source, precision="fp16", require="snr_db>=55")
    assert kept(done) == {"far", "back"}
    assert db(source, fixed, {"x": normal(16, 64, seed=5)}) > 55


def test_a_bound_that_the_products_miss_keeps_some_of_them(tmp_path):
    done, fixed = fix(tmp_path, source := mlp(tmp_path), precision="fp16", require="snr_db>=85")
    assert "side" not in kept(done)
    assert db(source, fixed, ROWS) > 84


def test_the_same_arguments_give_the_same_file(tmp_path):
    files = [fix(tmp_path, block(tmp_path, 1000), precision="fp16")[1].SerializeToString() for _ in range(2)]
    assert files[0] == files[1]


def test_int8_returns_the_one_product_that_is_ruined(tmp_path):
    done, fixed = fix(tmp_path, source := outlier(tmp_path), targets=("tensorrt-network",), precision="int8")
    assert kept(done) == {"lost"}
    assert sum(node.op_type == "QuantizeLinear" for node in fixed.graph.node) == 2
    assert db(source, fixed, ROWS, onnxruntime.InferenceSession) > 25


def quantised(source, form):
    converted, kinds = source.with_name("int8.onnx"), quantization.QuantType
    if form == "dynamic":
        quantization.quantize_dynamic(source, converted, weight_type=kinds.QUInt8)
    else:
        types = {"activation_type": kinds.QUInt8, "weight_type": kinds.QUInt8}
        quantization.quantize_static(source, converted, Reader(), quantization.QuantFormat[form], **types)
    return converted


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_ruined_file_keeps_its_form_where_it_is_sound(form, tmp_path):
    done, fixed = fix(tmp_path, source := outlier(tmp_path), converted=quantised(source, form), require="snr_db>=25")
    assert "lost" in kept(done)
    assert kept(done).isdisjoint({"a", "y"})
    assert db(source, fixed, ROWS, onnxruntime.InferenceSession) > 24


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_onnx_runtimes_forms_become_one_that_tensorrt_takes(form, tmp_path):
    source = mlp(tmp_path)
    done, fixed = fix(tmp_path, source, targets=("tensorrt-network",), converted=quantised(source, form))
    assert done.before.verdict == "fail"
    assert sum(node.op_type == "QuantizeLinear" for node in fixed.graph.node) == 3
    assert db(source, fixed, ROWS) > 30


def test_a_cheap_item_is_preferred_and_a_needless_one_is_spared():
    noise, cost = {"tiny": 1, "big": 100, "dear": 120, "quiet": 0.1}, {"tiny": 1, "big": 200, "dear": 900, "quiet": 50}

    def choose(bound):
        return cheapest(noise, cost, lambda some: sum(noise[each] for each in noise.keys() - set(some)) <= bound)

    assert [choose(bound) for bound in (220.5, 125, 105, 0, -1)] == [["tiny"], ["big"], ["dear"], list(noise), None]


def test_bf16_is_refused_for_a_runtime_that_could_not_load_it(tmp_path):
    with pytest.raises(opblame.InputError, match="would not load"):
        fix(tmp_path, mlp(tmp_path), precision="bf16")


def test_arithmetic_on_indices_stays_in_float32(tmp_path):
    text = """g (float[16,64] x, int64[4] n) => (float[16,64] y, int64[4] half) {
        y = MatMul(x, w) f = Cast <to = 1> (n) d = Div(f, two) low = Floor(d) half = Cast <to = 7> (low) }"""
    source = save(tmp_path, "m.onnx", parse(text, w=normal(64, 64) / 8, two=np.float32(2)))
    _, fixed = fix(tmp_path, source, ROWS | {"n": np.arange(4)}, precision="fp16")
    halves = ReferenceEvaluator(fixed).run(None, ROWS | {"n": np.array([5003, 100001, 0, 1])})[1]
    assert halves.tolist() == [2501, 50000, 0, 0]


def test_a_sound_file_is_not_undone_by_inputs_outside_its_ranges(tmp_path):
    quiet = {"x": ROWS["x"] / 50}
    done, fixed = fix(tmp_path, mlp(tmp_path), quiet, precision="int8")
    assert [change.rewrites for change in done.changes] == [["quantise"]]
    assert sum(node.op_type == "QuantizeLinear" for node in fixed.graph.node) == 3
