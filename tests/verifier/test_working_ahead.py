"""Work that is started before it is asked for must change no verdict, and must not be done twice."""

import numpy as np
import pytest

from opblame.converters.process.runtime import Runtime
from opblame.verifier.stages import runtime_stage, target_runs
from tests.models import normal, parse
from tests.upstream.runtimes import CASES
from tests.verifier.checks import blamed, statuses, verify

CHAIN = "g (float[n, 600] x) => (float[n, 600] y) { a = Mul(x, w) b = Sin(a) y = Abs(b) }"


def as_if_large(monkeypatch):
    """Gives a list that gets the folder of the child of each call."""
    calls, run = [], Runtime.run

    def noted(self, *arguments, **keywords):
        calls.append(self.child.folder.name)
        return run(self, *arguments, **keywords)

    monkeypatch.setattr(Runtime, "run", noted)
    monkeypatch.setattr(target_runs, "EARLY_BYTES", -1)
    monkeypatch.setattr(target_runs, "hang_seconds", lambda *_: 60)
    monkeypatch.setattr(runtime_stage, "SECOND_CHILD_BYTES", -1)
    return calls


def test_a_large_model_is_built_once_and_its_ops_run_in_a_second_child(monkeypatch):
    model, inputs = parse(CHAIN, w=normal(600)), [{"x": normal(rows, 600)} for rows in (1, 2, 3)]
    small = verify(model, inputs)
    calls = as_if_large(monkeypatch)
    large = verify(model, inputs)
    assert (large.verdict, large.ops, large.targets[0].builds) == ("pass", small.ops, small.targets[0].builds)
    assert calls.count("onnxruntime+") == len(inputs)


@pytest.mark.parametrize(
    "name", ["a fusion that changes the result", "a fusion that throws", "an op refused at run time"]
)
def test_a_large_model_gets_the_findings_of_a_small_one(name, monkeypatch):
    case = CASES[name]
    small = verify(case.model(), case.inputs)
    as_if_large(monkeypatch)
    large = verify(case.model(), case.inputs)
    assert blamed(large) == [case.nodes]
    assert (large.findings, large.ops) == (small.findings, small.ops)


def test_the_ops_of_a_file_that_is_too_new_are_not_tried_one_by_one(monkeypatch):
    layers = " ".join(f"s{n + 1} = Sin(s{n})" for n in range(200))
    model = parse(f"g (float[4] s0) => (float[4] s200) {{ {layers} }}")
    model.ir_version = 99
    calls = as_if_large(monkeypatch)
    report = verify(model, normal(4))
    assert (blamed(report), set(statuses(report, "onnxruntime").values())) == ([[]], {"not_checked"})
    assert calls.count("onnxruntime+") < 20


@pytest.mark.parametrize("at", range(3))
def test_each_samples_ops_are_judged_on_its_own_values(at):
    """2y + 1 is right for -1 alone."""
    model = parse("g (float[4] x) => (float[4] y) { wrong = Neg(x) y = Mul(wrong, zero) }", zero=np.float32(0))
    report = verify(model, [{"x": np.full(4, 1 + (number == at), np.float32)} for number in range(3)], "planted")
    assert blamed(report) == [["wrong"]]
    assert report.findings[0].sample == report.samples[at].name
