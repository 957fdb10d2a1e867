"""What is no fault passes, and what was not checked does not."""

from dataclasses import replace

import numpy as np
import pytest

from opblame.converters.specs import SPECS
from opblame.verifier.execution.targets import survey
from tests import models
from tests.models import normal, parse
from tests.verifier.checks import blamed, statuses, verify


def test_a_wrong_reference_is_outvoted(monkeypatch):
    monkeypatch.setitem(SPECS, "onnx-reference", replace(SPECS["onnx-reference"], plugin="opblame_planted_reference"))
    report = verify(parse("g (float[2,4] x) => (float[2,4] y) { [wrong] y = Softmax(x) }"), {"x": normal(2, 4)})
    assert (report.verdict, blamed(report, "warning")) == ("pass", [["wrong"]])
    assert "onnx.reference" in report.findings[0].message


def test_an_op_that_only_the_target_knows_is_not_checked():
    graph = """g (float[2,4] x) => (float[2,4] y) {
        i = com.microsoft.Inverse(s) s = MatMul(x, w) y = Concat<axis = 1>(i, i)
    }"""
    report = verify(parse(graph, w=normal(4, 2)), {"x": normal(2, 4)})
    assert report.verdict == "incomplete"
    assert statuses(report, "onnxruntime") == {"s": "agrees", "i": "not_checked", "y": "agrees"}


def test_the_ops_behind_an_unknown_one_are_still_checked():
    graph = "g (float[3,3] x) => (float[3,3] y) { u = local.Unheard(x) wrong = Tanh(u) y = Sin(wrong) }"
    report = verify(parse(graph), {"x": normal(3, 3)}, "planted")
    assert sorted(blamed(report)) == [["u"], ["wrong"]]
    assert statuses(report, "planted")["y"] == "downstream"


def test_inputs_that_the_model_rejects_give_no_pass():
    model = parse("g (int64[2] at) => (float[2] y) { y = Gather(table, at) }", table=normal(3))
    report = verify(model, {"at": np.array([0, 7])})
    assert (report.verdict, report.findings) == ("incomplete", [])
    assert "Gather" in report.samples[0].rejected


def test_results_that_are_all_nan_prove_nothing():
    report = verify(parse("g (float[2] x) => (float[2] y) { y = Log(x) }"), {"x": np.float32([-1, -2])})
    assert report.verdict == "incomplete"


def test_random_ops_are_no_fault_and_hide_none():
    graph = """g (float[3] x) => (float[3] y) {
        fused = Exp(x) wrong_fused = Sin(fused) r = RandomNormalLike(wrong_fused) y = Add(wrong_fused, r)
    }"""
    report = verify(parse(graph), {"x": normal(3)}, "planted")
    assert blamed(report) == [["fused", "wrong_fused"]]
    assert statuses(report, "planted")["r"] == "not_checked"


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "tensorrt-network"])
def test_rounding_may_tip_a_threshold_and_cancel(target):
    graph = """g (float[64,64] x) => (float[64,64] y, float[64,64] z) <float big = {10000}> {
        h = MatMul(x, w) s = Sigmoid(h) m = Mul(s, big) y = Floor(m) a = Add(h, big) z = Sub(a, big)
    }"""
    report = verify(parse(graph, w=normal(64, 64, seed=1) / 8), {"x": normal(64, 64)}, target)
    assert (report.verdict, report.findings) == ("pass", [])


def test_an_output_that_is_an_input_or_a_constant():
    graph = """g (float[2] x) => (float[2] x, float[2] c, float[2] y) {
        c = Constant<value = float[2] {1, 2}>() y = Sin(x) dead = Cos(x)
    }"""
    report = verify(parse(graph), {"x": normal(2)})
    assert report.verdict == "pass"
    assert statuses(report, "onnxruntime") == {"y": "agrees", "dead": "not_checked"}


def test_sequences_are_checked_with_the_op_that_reads_them():
    graph = (
        "g (float[4,2] x) => (float[4,2] y) { s = SplitToSequence(x) j = ConcatFromSequence<axis = 0>(s) y = Sin(j) }"
    )
    report = verify(parse(graph), {"x": normal(4, 2)})
    assert (report.verdict, set(statuses(report, "onnxruntime").values())) == ("pass", {"agrees"})


def test_gpu_targets_never_pass_without_a_gpu(tmp_path):
    problems = {state.name: state.problem for state in survey()}
    assert not problems["onnxruntime"]
    for target in ("tensorrt", "onnxruntime-cuda"):
        report = verify(models.healthy(tmp_path), {"x": normal(2, 8)}, target)
        assert report.verdict == ("incomplete" if problems[target] else "pass")


def test_indices_that_nothing_reads_are_not_judged():
    graph = "g (float[4,16] x) => (float[4,16] y) <int64[1] k = {16}> { r = Relu(x) y, at = TopK(r, k) }"
    assert verify(parse(graph), {"x": normal(4, 16)}, "openvino").verdict == "pass"


def test_an_empty_batch_proves_nothing():
    report = verify(parse("g (float[n,3] x) => (float[n,3] y) { y = Softmax(x) }"), {"x": normal(0, 3)})
    assert report.verdict == "incomplete"
    assert [(gap.reason, gap.nodes, gap.outputs) for gap in report.targets[0].gaps] == [("empty", ["y"], ["y"])]


def test_a_warning_is_no_comparison(tmp_path):
    source, fixed = (parse(f"g (float[{n}] x) => (float[{n}] y) {{ y = RandomNormalLike(x) }}") for n in ("n", 2))
    report = verify(source, {"x": normal(2)}, converted=models.save(tmp_path, "fixed.onnx", fixed))
    assert [finding.severity for finding in report.findings] == ["warning"]
    assert [target.verdict for target in report.targets] == ["incomplete", "incomplete"]


@pytest.mark.parametrize("kind", ["int64", "float"])
def test_a_padding_mask_excuses_no_wrong_fusion(kind):
    graph = f"""g (float[3,6] x, {kind}[3,6] given) => (float[3,6] y) {{
        cast = Cast<to = 1>(given) mask = Mul(cast, cast) pad = Sub(one, mask) bias = Mul(pad, lowest)
        fused = Tanh(x) wrong_fused = Sin(fused) scores = Add(wrong_fused, bias) y = Softmax(scores)
    }}"""
    model = parse(graph, one=np.float32(1), lowest=np.finfo(np.float32).min)
    given = np.tile([1, 1, 1, 1, 0, 0], (3, 1)).astype(np.int64 if kind == "int64" else np.float32)
    assert blamed(verify(model, {"x": normal(3, 6), "given": given}, "planted")) == [["fused", "wrong_fused"]]


def test_an_output_that_rounding_drowns_is_not_passed():
    steps = " ".join(f"a{n} = Mul(s{n}, factor) s{n + 1} = Sin(a{n})" for n in range(12))
    graph = f"g (float[64] x) => (float[64] s12) {{ fused = Tanh(x) [wrong_fused] s0 = Sin(fused) {steps} }}"
    assert verify(parse(graph, factor=np.float32(30.5)), {"x": normal(64)}, "planted").verdict != "pass"
