"""The table of probes, and how a sweep is cut into parts and put together again."""

import pytest

from opblame.verifier.schema.sweep import (
    CaseResult,
    SweepOptions,
    SweepReport,
    SweptTarget,
    merge,
    part_of,
    parts_of,
    unchecked_part,
)
from opblame.verifier.sweep import part_runner
from opblame.verifier.sweep.onnx_probes import onnx_case
from opblame.verifier.sweep.probes import probes
from opblame.verifier.sweep.running import run_part


@pytest.mark.parametrize("suite", ["aten", "onnx"])
def test_every_probe_has_a_name_that_the_service_can_store_and_an_input(suite):
    assert len({probe.op for probe in probes(suite)}) >= 60
    for probe in probes(suite):
        assert len(probe.label.name) <= 200
        assert not all(operand.constant for operand in probe.operands), probe.label.name


def test_no_onnx_call_is_dropped_for_all_its_types():
    valid = {probe.call for probe in probes("onnx") if onnx_case(probe)}
    assert valid == {probe.call for probe in probes("onnx")}


def test_a_row_is_varied_in_every_way():
    names = [probe.label.name.partition(" of ")[2] for probe in probes("aten") if probe.call == "add(x, y, alpha=2)"]
    assert {
        "x:f32[3,4]; y:f32[3,4]",
        "const x:f32[3,4]; y:f32[3,4]",
        "x:i32[3,4]; const y:f32[3,4]",
        "x:f32[3,4]; const y:f32[]",
        "x:f32[0,4]; y:f32[0,4]",
        "x:f32[n=3,4]; y:f32[n=3,4]",
    } <= set(names)


def test_a_filter_selects_only_the_parts_of_its_ops():
    options = SweepOptions(targets=["openvino"], ops=["gather", "aten.Gather"])
    suites = {"node": "Gather", "onnx": "Gather", "aten": "aten.gather"}
    assert parts_of(options) == {part_of(suite, op): suite for suite, op in suites.items()}


def part(target, version, **outcomes):
    rows = [
        CaseResult(case=case, suite="onnx", op="Abs", target=target, version=version, outcome=outcome)
        for case, outcome in outcomes.items()
    ]
    return SweepReport(targets=[SweptTarget(name=target, version=version)], cases=rows)


def test_versions_are_compared_from_the_older_to_the_newer():
    new = part("t", "1.10", a="wrong", b="right", c="refused", d="crashed", e="right")
    old = part("t@old", "1.9", a="right", b="crashed", c="right", d="wrong", e="not_checked")
    changes = {each.after.case: each.change for each in merge([new, old]).changes}
    assert changes == {"a": "broke", "b": "mended", "c": "broke"}


def test_what_rules_out_a_pass():
    passing = part("t", "1", a="right", b="refused", c="disputed", d="not_checked")
    assert merge([passing]).verdict == "pass"
    assert merge([passing, unchecked_part("t", 3, "its worker died")]).verdict == "incomplete"
    assert merge([part("t", "1", a="not_checked")]).verdict == "incomplete"
    assert merge([]).verdict == "incomplete"
    assert merge([passing, part("t", "1", e="crashed")]).verdict == "fail"


@pytest.mark.slow
def test_rounding_in_a_folded_alpha_is_no_fault(monkeypatch):
    pytest.importorskip("torch")
    chosen = [probe for probe in probes("aten") if probe.call == "sub(x, y, alpha=3)" and probe.operands[1].constant]
    monkeypatch.setattr(part_runner, "probes", lambda _: chosen)
    report = run_part(SweepOptions(targets=["onnxruntime"]), part_of("aten", "aten.sub"))
    assert {row.outcome for row in report.cases} == {"right"}
