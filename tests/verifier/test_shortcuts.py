"""What spares a run work must not change its verdict."""

import gc

import numpy as np
import onnx
import pytest

from opblame.converters.process import tensors
from opblame.verifier.execution import runner
from opblame.verifier.execution.repeats import with_repeats
from opblame.verifier.execution.runner import Runner
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.onnx_graph import load_graph
from opblame.verifier.graph.structure import Graph, Node, Piece
from opblame.verifier.judging.references import References
from opblame.verifier.stages import paces
from tests.models import normal, parse, save
from tests.verifier.checks import blamed, verify

BALLAST = np.zeros((2**12, 2**10 + 1), np.float32)
"""Makes a model count as large."""


@pytest.fixture
def space():
    with Workspace({}) as space:
        yield space


def traced(space, folder, model, **feeds):
    graph = load_graph(save(folder, "model.onnx", model), space.folder)
    return References(space, graph, space.store(feeds), probe=False, tf32=False)


@pytest.mark.parametrize(
    ("first", "second", "repeats"),
    [
        ("Sub(x, w)", "Sub(same, w_again)", True),
        ("Sub(x, w)", "Sub(w, x)", False),
        ("Sub(x, w)", "Sub(x, fed_like_w)", False),
        ("Sub(x, x)", "Sub(x, same)", False),
        ("Sub(x, w)", "Add(x, w)", False),
        ("Relu(zeros)", "Relu(negative_zeros)", False),
        ("Relu(x)", "Relu(flat)", False),
        ("Softmax<axis = 0>(x)", "Softmax<axis = 1>(x)", False),
        ("Clip(x, k)", 'Clip(x, "", k)', False),
        ("RandomNormalLike<seed = 1.0>(x)", "RandomNormalLike<seed = 1.0>(x)", False),
    ],
)
def test_only_the_same_op_on_the_same_bits_is_a_repeat(first, second, repeats, space, tmp_path):
    x, w, zeros = normal(2, 2), normal(2, 2, seed=1), np.zeros((2, 2), np.float32)
    feeds = {"x": x, "same": x, "fed_like_w": w, "zeros": zeros, "negative_zeros": -zeros, "flat": x.reshape(4)}
    takes = ", ".join(f"float{list(array.shape)} {name}" for name, array in feeds.items())
    text = f"g ({takes}) => (float[] a, float[] b) {{ a = {first} b = {second} }}"
    references = traced(space, tmp_path, parse(text, w=w, w_again=w, k=np.float32(0)), **feeds)
    a, b = references.units
    assert with_repeats(references.graph, [a, b], references.values) == ({a: [b]} if repeats else {a: [], b: []})


def test_each_repeat_of_a_wrong_op_is_blamed_with_its_own_layers():
    text = "g (float[4, 4] x) => (float[4, 4] a, float[4, 4] b) { a = Trilu(x, k) b = Trilu(x, k) }"
    report = verify(parse(text, k=np.int64(-1)), normal(4, 4), "tensorrt-network")
    assert blamed(report) == [["a"], ["b"]]
    assert report.findings[0].layers != report.findings[1].layers


def test_a_plugin_is_given_every_repeat():
    text = "g (float[4] x) => (float[4] y) { a = Tanh(x) wrong = Tanh(x) lost = Mul(wrong, zero) y = Add(a, lost) }"
    assert blamed(verify(parse(text, zero=np.float32(0)), normal(4), "planted")) == [["wrong"]]


def test_a_result_counts_as_due_only_to_the_bit(tmp_path):
    array = np.zeros(2**18 + 1, np.float32)
    due, last = tensors.store(tmp_path, {"": array})[""], array.copy()
    last[-1] = -0.0
    assert due.holds(array)
    assert not any(map(due.holds, (last, array.view(np.int32), array[None], array[:-1])))


@pytest.mark.parametrize("ir_version", [3, 10])
def test_a_reference_runs_the_model_with_its_weights_mapped_or_in_stretches(ir_version, space, tmp_path, monkeypatch):
    text = """g (float[n, 64] x) => (float[n, 64] y, float[n, 64] a) {
        half = Constant<value = float {0.5}>() a = MatMul(x, v) parts = SequenceConstruct(a, x) b = MatMul(a, w)
        c = ConcatFromSequence<axis = 0>(parts) d = ReduceMax(c) e = Mul(d, half) y = Add(b, e)
    }"""
    x, v, w = normal(3, 64), normal(64, 64, seed=1), normal(64, 64, seed=2)
    model = parse(text, 12, v=v, w=w)
    model.ir_version = ir_version
    model.graph.input.extend(onnx.helper.make_tensor_value_info(name, 1, [64, 64]) for name in "vw"[: 5 - ir_version])
    graph = load_graph(save(tmp_path, "model.onnx", model), space.folder)
    graph.path.unlink()
    reference = Runner(space, space.runtime("onnxruntime-plain"), graph)
    for builds in (1, 4):
        outputs = reference.run_untouched(space.store({"x": x})).outputs
        assert (outputs.keys(), reference.runtime.builds) == ({"y", "a"}, builds)
        np.testing.assert_allclose(outputs["y"].array(), x @ v @ w + (x @ v).max() / 2, atol=1e-3)
        monkeypatch.setattr(runner, "ALONE_BYTES", 0)
        monkeypatch.setattr(runner, "SLICE_BYTES", 1)


def amplifying(middle="kept"):
    """ONNX Runtime's optimiser rounds its start otherwise, and each layer doubles an error."""
    layers = "".join(f"m{n} = Mul(s{n}, gain) s{n + 1} = Sin(m{n}) " for n in range(40))
    layers = layers.replace("m20 = Mul", "[fused] m20 = Mul").replace("s21 = Sin", f"[{middle}] s21 = Sin")
    text = f"""g (float[8, 64] x) => (float[8, 64] s40) {{
        p = MatMul(x, w) s0 = Mul(p, third) {layers}
    }}"""
    return text, {"w": normal(64, 64), "third": np.float32(1 / 3), "gain": np.float32(3.9)}


def test_a_model_that_amplifies_rounding_passes_in_stretches():
    text, weights = amplifying()
    report = verify(parse(text, **weights), normal(8, 64))
    assert (report.verdict, report.findings) == ("pass", [])
    assert next(row.mean for row in report.metrics if row.metric == "snr_db") < 10


@pytest.mark.parametrize("beside_random", [False, True])
def test_a_wrong_fusion_is_found_where_rounding_would_excuse_it(beside_random):
    text, weights = amplifying("wrong_fused")
    if beside_random:
        text = text.replace("float[8, 64] s40", "float[9, 64] y").replace(
            "s40 = Sin(m39)", "s40 = Sin(m39) r = RandomNormal<shape = [1, 64]>() y = Concat<axis = 0>(s40, r)"
        )
    assert blamed(verify(parse(text, **weights), normal(8, 64), "planted")) == [["fused", "wrong_fused"]]


def looked_into(model, monkeypatch, **options):
    """The report, and how many probes had each op checked."""
    probes, begin = [], References.__init__

    def noted(self, space, graph, feeds, probe, tf32):
        probes.append(probe)
        begin(self, space, graph, feeds, probe, tf32)

    monkeypatch.setattr(References, "__init__", noted)
    return verify(model, **options), sum(probes)


def test_a_large_models_probes_are_not_looked_into_for_amplified_rounding(monkeypatch):
    text, weights = amplifying()
    report, probes = looked_into(parse(text, ballast=BALLAST, **weights), monkeypatch)
    assert (report.verdict, probes) == ("pass", 0)
    assert sum(sample.origin == "probe" for sample in report.samples) > 4


@pytest.mark.parametrize(("name", "is_seen"), [("root", False), ("nan_untouched", True)])
def test_of_a_large_models_random_output_a_probe_shows_only_nan(name, is_seen, monkeypatch):
    text = f"""untouched (float[4, 4] x) => (float[4, 4] y) {{
        r = RandomNormalLike(x) [{name}] t = Tanh(x) y = Add(t, r)
    }}"""
    report, probes = looked_into(parse(text, ballast=BALLAST), monkeypatch, target="planted")
    assert bool(probes) == is_seen
    assert any(sample.origin == "probe" for sample in report.samples)


def test_a_conversion_is_still_probed_where_only_a_target_amplifies_rounding():
    text, weights = amplifying()
    source, converted = (
        parse(text.replace("p = MatMul(x, w)", f"c = {op} p = MatMul(c, w)"), ballast=BALLAST, **weights, **ends)
        for op, ends in (("Clip(x, low, high)", {"low": np.float32(-20), "high": np.float32(20)}), ("Identity(x)", {}))
    )
    assert blamed(verify(source, converted=converted), "warning") == [["c"]]


def paced(first="Relu", length="Mul(bent, many)"):
    text = f"""g (float[16] x, float[2] pace) => (float[n] steps, float[2] bent, float[16] y) {{
        bent = {first}(pace) lengths = {length} sum = ReduceSum<keepdims = 0>(lengths) length = Add(sum, step)
        steps = Range(start, length, step) y = Tanh(x)
    }}"""
    return parse(text, ballast=BALLAST, start=np.float32(0), step=np.float32(1), many=np.float32(1e5))


def test_numbers_that_would_make_sizes_huge_are_drawn_again(monkeypatch):
    sizes, begin = [], Runner.run_untouched

    def noted(self, *arguments):
        outcome = begin(self, *arguments)
        sizes.append(outcome.outputs["steps"].size)
        return outcome

    monkeypatch.setattr(Runner, "run_untouched", noted)
    monkeypatch.setattr(paces, "CHEAP_BYTES", 2**15)
    report = verify(paced(first="Softplus", length="Pow(many, pace)"))
    assert (report.verdict, len(sizes) > 8, max(sizes) < 2e4) == ("pass", True, True)
    assert sum("Some values of pace were not tried" in note for note in report.notes) == 1


@pytest.mark.parametrize("seed", range(3))
def test_sizes_that_cost_little_are_tried_as_in_a_small_model(seed):
    def model(length, **ballast):
        text = f"""g (float[1] pace, int64[2] ids) => (float[n] y, int64[2] z) {{
            a = Abs(pace) d = Mul(a, many) length = {length} sum = ReduceSum<keepdims = 0>(length)
            steps = Range(start, sum, step) y = Sin(steps) z = Abs(ids)
        }}"""
        numbers = {"start": 0, "step": 1, "many": 400, "cap": 150}
        return parse(text, **ballast, **{name: np.float32(number) for name, number in numbers.items()})

    small, large = (
        verify(model("Identity(d)", **ballast), converted=model("Min(d, cap)", **ballast), seed=seed)
        for ballast in ({}, {"ballast": BALLAST})
    )
    assert [each.nodes for each in large.findings] == [["length"]]
    assert (large.verdict, blamed(large)) == (small.verdict, blamed(small))


def test_numbers_whose_sizes_are_small_take_all_their_values():
    source, converted = (paced(first, "Sigmoid(bent)") for first in ("Relu", "Abs"))
    assert blamed(verify(source, converted=converted)) == [["bent"]]


def test_ops_that_small_numbers_leave_empty_get_a_large_one():
    text = """g (float[16] x, float[2] scales) => (float[n] steps, float[m] tails) {
        pace = Gather(scales, zero) spread = Gather(scales, one) exponent = Mul(pace, spread) length = Exp(exponent)
        steps = Range(start, length, step)
        squashed = Tanh(x) z = Mul(squashed, spread) far = Greater(z, edge)
        outside = Compress(z, far) tails = Log(outside)
    }"""
    floats = {"start": np.float32(0), "step": np.float32(1), "edge": np.float32(5)}
    report = verify(parse(text, ballast=BALLAST, zero=np.int64(0), one=np.int64(1), **floats))
    assert report.verdict == "pass", str(report)
    assert [sample.name for sample in report.samples if "large" in sample.name] == ["generated, scales[1] large"]


def test_what_threads_share_has_its_dict_before_any_property_is_cached(space):
    for shared in (space.store({"": normal(2)})[""], Piece((), ()), Node("n", "Abs", (), (), 0), Graph([], [], [])):
        assert [type(each) for each in gc.get_referents(shared)] == [dict, type]
