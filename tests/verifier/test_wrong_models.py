"""Wrong models that an excuse, a waiver or a lack of values might let through, each beside a right one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from opblame.converters.specs import SPECS
from opblame.verifier.execution import workspace
from opblame.verifier.pipeline import verify_files
from opblame.verifier.schema.options import Options
from tests.core.made_up import waiving
from tests.models import normal, parse, save
from tests.upstream.runtimes import CASES
from tests.verifier.checks import blamed, statuses, verify

REPEATING = np.array([[0, 0, 2], [1, 2, 0], [2, 0, 1]])
# A graph with a gap, what belongs there, a mistake, the inputs, and the verdict on the right file.
MISTAKES = {
    "values beside indices that tie": (
        "g (float[2,4] x) => (float[2,2] y, int64[2,2] i) <int64[1] k = {{2}}> {{ {} }}",
        "p = Sigmoid(x) y, i = TopK(p, k)",
        "y, i = TopK(x, k)",
        {"x": np.float32([[1, 1, 0, 1], [2, 3, 1, 0]])},
        "pass",
    ),
    "ties that only the conversion makes": (
        "g (float[4] x) => (int64[2] y) <int64[1] k = {{2}}> {{ {} v, y = TopK(p, k) }}",
        "p = Neg(x)",
        "s = Neg(x) p = Floor(s)",
        {"x": np.float32([0.4, 0.3, 0.2, 0.1])},
        "pass",
    ),
    "a scatter with one repeated index": (
        "g (float[3,3] x, int64[3,3] at) => (float[3,3] y) {{ u = Tanh(x) {} }}",
        "y = ScatterElements<axis = 1>(x, at, u)",
        "y = ScatterElements<axis = 0>(x, at, u)",
        {"x": normal(3, 3), "at": REPEATING},
        "pass",
    ),
    "an op before a random one": (
        "g (float[64] x) => (float[64] y, float[64] z) {{ {} y = Bernoulli(p) z = Sin(x) }}",
        "p = Sigmoid(x)",
        "h = Neg(x) q = Sigmoid(h) p = Sqrt(q)",
        {"x": normal(64)},
        "pass",
    ),
    "an empty batch beside a scalar": (
        "g (float[n,3] x, float t) => (float[n,3] y, float z) {{ z = Exp(t) {} }}",
        "y = Mul(x, z)",
        "y = Add(x, z)",
        {"x": normal(0, 3), "t": np.float32(2)},
        "incomplete",
    ),
    "a sum over nothing": (
        "g (float[n] x) => (float[1] y) {{ {} }}",
        "y = ReduceSum(x)",
        "y = ReduceL1(x)",
        {"x": normal(0)},
        "incomplete",
    ),
    "nothing detected": (
        "g (float[4] x) => (float[n] y) <float ten = {{10}}> {{ big = Greater(x, ten) kept = Compress(x, big) {} }}",
        "y = Mul(kept, ten)",
        "y = Div(kept, ten)",
        {"x": normal(4)},
        "incomplete",
    ),
    "an axis that is declared as 0": (
        "g (float[0,3] x, float t) => (float[0,3] y) {{ e = Exp(t) {} }}",
        "y = Mul(x, e)",
        "y = Add(x, e)",
        None,
        "incomplete",
    ),
}


@pytest.mark.parametrize(("graph", "right", "wrong", "inputs", "verdict"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_does_not_pass(graph, right, wrong, inputs, verdict, tmp_path):
    source = parse(graph.format(right))
    assert verify(source, inputs, converted=save(tmp_path, "right.onnx", source)).verdict == verdict
    report = verify(source, inputs, converted=save(tmp_path, "wrong.onnx", parse(graph.format(wrong))))
    assert report.verdict == ("fail" if verdict == "pass" else "incomplete")


def test_what_is_empty_by_construction_is_no_gap():
    graph = """g (float[n,4] x) => (float[n,4] y) <int64[1] four = {4}, int64[1] end = {99}, int64[1] one = {1}> {
        rest = Slice(x, four, end, one) t = Tanh(rest) y = Concat<axis = 1>(x, t)
    }"""
    report = verify(parse(graph), {"x": normal(2, 4)})
    assert report.verdict == "pass"
    assert {row.node: row.reason_code for row in report.ops} == {
        "rest": "declared_empty",
        "t": "declared_empty",
        "y": None,
    }


def test_a_random_part_of_an_output_excuses_no_other_part():
    graph = (
        "untouched (float[3] x) => (float[6] y) {{ r = RandomNormalLike(x) {0} = Sin(x) y = Concat<axis = 0>(r, {0}) }}"
    )
    assert verify(parse(graph.format("sine")), {"x": normal(3)}, "planted").verdict == "pass"
    assert blamed(verify(parse(graph.format("wrong_untouched")), {"x": normal(3)}, "planted")) == [[]]


@pytest.mark.parametrize(
    ("second", "result"),
    [("other", "accepted"), ("wrong_dynamic", "fail"), ("wrong_untouched", "incomplete"), ("wrong", "fail")],
)
@pytest.mark.parametrize("first", ["fused = Tanh(x) wrong_fused = Sin(fused)", "[wrong_first] wrong_fused = Sin(x)"])
def test_a_waived_error_hides_no_other(first, second, result):
    graph = "untouched (float[n] x) => (float[n] y) {{ {} cos = Cos(wrong_fused) [{}] e = Exp(cos) y = Neg(e) }}"
    before, after = (
        verify(parse(graph.format(first, name)), {"x": normal(4)}, "planted") for name in ("other", second)
    )
    assert waiving(after, before.findings) == result


def test_with_two_references_a_runtime_that_differs_from_the_other_does_not_pass(monkeypatch):
    monkeypatch.setattr(workspace, "REFERENCES", workspace.REFERENCES[:2])
    case = CASES["a wrong shape, which only another runtime can show"]
    report = verify(parse(case.graph, 22), case.inputs)
    assert (report.verdict, [gap.reason for gap in report.targets[0].gaps]) == ("incomplete", ["disputed"])


@pytest.mark.parametrize(("factor", "verdict"), [(1.2, "fail"), (1.03, "fail"), (1, "pass")])
def test_a_quantiser_excuses_no_more_than_its_step(factor, verdict, monkeypatch):
    """The target skips a rounding, and with a factor it also scales what it no longer rounds."""
    from opblame.verifier.stages.runtime_subject import RuntimeSubject

    graph = """g (float[64] x) => (float[64] y) <float s = {0.01}, int8 z = {0}> {
        t = Tanh(x) q = QuantizeLinear(t, s, z) y = DequantizeLinear(q, s, z)
    }"""
    inputs, run = {"x": normal(64)}, RuntimeSubject.together

    def skipping(subject, piece, variant, values):
        outcome = run(subject, piece, variant, values)
        if {"q", "y"} <= {node.name for node in piece.nodes}:
            outcome.outputs |= subject.runner.space.store({"y": np.float32(factor) * np.tanh(inputs["x"])})
        return outcome

    monkeypatch.setattr(RuntimeSubject, "together", skipping)
    monkeypatch.setattr(RuntimeSubject, "whole", lambda it: skipping(it, it.graph.closure(["y"], ()), None, it.values))
    report = verify(parse(graph), inputs)
    assert (report.verdict, [finding.nodes for finding in report.findings]) == (verdict, [["q", "y"]])


def test_half_precision_is_checked_beside_a_tensor_that_has_it_already():
    graph = "g (float[3] x, float16[3] m) => (float[3] y, float16[3] k) { grow = Exp(x) y = Log(grow) k = Neg(m) }"
    inputs = {"x": np.float32([20, 1, 2]), "m": np.float16([1, 2, 3])}
    assert blamed(verify(parse(graph), inputs, precision="fp16")) == [["grow"]]


def test_what_a_half_model_casts_up_and_back_stays_in_float32():
    graph = """g (float16[3] x) => (float16[3] y) {
        n = Neg(x) up = Cast<to = 1>(n) grow = Exp(up) back = Log(grow) y = Cast<to = 10>(back)
    }"""
    inputs = {"x": np.float16([-20, 1, 2])}
    report = verify(parse(graph), inputs, precision="fp16")
    assert report.verdict == "pass"
    assert any("casts them up and back: Exp, Log" in note for note in report.notes)
    assert verify(parse(graph), inputs, precision="bf16").verdict == "incomplete"


class TwoFaced(torch.nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.offset, self.calls = offset, 0
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x, scale=2):
        if torch.compiler.is_exporting():
            return {"y": x.sin() * scale, "none": None}
        self.calls += 1
        self.seen += 1
        return {"y": x.sin() * scale + self.offset, "none": None}


@pytest.mark.parametrize(("offset", "verdict"), [(0, "pass"), (0.01, "fail")])
def test_a_module_is_run_beside_its_export_and_left_as_it_was(offset, verdict):
    module = TwoFaced(offset)
    report = verify(module, {"x": torch.from_numpy(normal(4)), "scale": 3})
    assert report.verdict == verdict
    assert [(finding.stage, finding.nodes) for finding in report.findings] == [("export", [])] * bool(offset)
    assert (module.calls, module.seen.item()) == (0, 0)


def test_a_row_agrees_only_where_something_was_measured(tmp_path):
    source = parse("g (float[3] x) => (float[3] y) { same = Identity(x) y = Sin(same) }")
    converted = save(tmp_path, "converted.onnx", parse("g (float[3] x) => (float[3] y) { y = Sin(x) }"))
    report = verify(source, {"x": normal(3)}, converted=converted)
    assert (report.verdict, statuses(report, "onnxruntime")) == ("pass", {"same": "not_checked", "y": "agrees"})
    assert all(row.error is not None for row in report.ops if row.status == "agrees")


@pytest.mark.parametrize(("op", "saved"), [("Sin", True), ("Cos", False)])
def test_no_engine_is_saved_of_a_wrong_conversion(op, saved, tmp_path, monkeypatch):
    """ONNX Runtime stands in for the engine, so this shows our reasoning and nothing about TensorRT."""
    from opblame.verifier.stages.range_stage import RangeStage

    def saving(stage, feeds, probe):
        stage.saved.write_bytes(b"plan")
        return stage.runner.run_untouched(feeds)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(SPECS, "tensorrt", replace(SPECS["tensorrt"], backend="ort"))
    monkeypatch.setattr(RangeStage, "run_untouched", saving)
    model, converted = (
        save(tmp_path, f"{role}.onnx", parse(f"g (float[3] x) => (float[3] y) {{ y = {each}(x) }}"))
        for role, each in (("model", "Sin"), ("converted", op))
    )
    verify_files(
        model,
        Options(targets=["tensorrt"]),
        inputs=[{"x": normal(3)}],
        converted=converted,
        save_engine=tmp_path / "plan",
    )
    assert (tmp_path / "plan").exists() == saved


def test_a_cast_is_not_taken_for_a_sum_with_a_small_term():
    adding = parse("g (float[4,8] x, float16[4,8] z) => (float[] y) { f = Cast<to = 1>(z) s = Add(x, f) y = Abs(s) }")
    report = verify(adding, {"x": normal(4, 8) * 1000, "z": normal(4, 8).astype(np.float16)}, precision="fp16")
    assert (report.verdict, report.findings) == ("pass", [])


@pytest.mark.parametrize(("activation", "errors"), [("Relu", []), ("LeakyRelu<alpha = 0.15>", [["y"]])])
def test_a_quantiser_with_negative_codes_does_not_stand_for_a_relu(activation, errors, tmp_path):
    head = "g (float[32,16] x) => (float[] y) <float scale = {0.01}, int8 zero = {0}>"
    source = parse(f"{head} {{ s = Sin(x) y = Relu(s) }}")
    steps = f"s = Sin(x) q = QuantizeLinear(s, scale, zero) d = DequantizeLinear(q, scale, zero) y = {activation}(d)"
    converted = save(tmp_path, "int8.onnx", parse(f"{head} {{ {steps} }}"))
    assert blamed(verify(source, {"x": normal(32, 16)}, converted=converted)) == errors
