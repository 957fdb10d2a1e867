"""Faults that are live in the pinned runtimes, found by sweeps that are told only which ops to try."""

import pytest

from opblame.verifier.schema.sweep import SweepOptions, part_of
from opblame.verifier.sweep import part_runner
from opblame.verifier.sweep.probes import probes
from opblame.verifier.sweep.running import run_part
from tests.sweep.sweeping import cases, ops, sweep
from tests.verifier.checks import assert_reproduces

pytestmark = pytest.mark.slow


def test_the_node_suite_shows_the_faults_of_the_tensorrt_parser(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    wanted = ["Trilu", "RNN", "GlobalLpPool", "Pad", "SpaceToDepth", "MeanVarianceNormalization", "Squeeze"]
    report = sweep(tmp_path, ["tensorrt-network"], wanted, "node")
    wrong = set(cases(report, "wrong"))
    assert {
        "test_triu",
        "test_simple_rnn_batchwise",
        "test_globallppool_1d_p3",
        "test_negative_pad_wrap",
        "test_spacetodepth_crd_mode_example",
    } <= wrong
    assert {"test_tril", "test_simple_rnn_defaults", "test_wrap_pad", "test_squeeze with constants"} <= set(
        cases(report, "right")
    )
    assert next(each.kind for each in report.findings if each.nodes == ["test_mvn_epsilon"]) == "values"
    assert_reproduces(tmp_path / "repro", next(each for each in report.findings if each.nodes == ["test_triu"]))


def test_the_probes_show_a_wrong_ceil_mode_and_an_underflow(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    report = sweep(tmp_path, ["tensorrt-network"], ["LogSoftmax", "MaxPool"])
    assert ops(report, "wrong") == {"MaxPool"}
    assert all("ceil_mode=1" in name for name in cases(report, "wrong"))
    assert any("underflows" in each.message for each in report.findings if each.severity == "warning")


def test_openvino_crashes_on_an_empty_gather(tmp_path):
    pytest.importorskip("openvino")
    report = sweep(tmp_path, ["openvino"], ["Gather"])
    assert cases(report, "crashed")
    assert all("[0" in name for name in cases(report, "crashed"))
    assert len(cases(report, "right")) > 40
    assert_reproduces(tmp_path / "repro", next(each for each in report.findings if each.kind == "crash"))


def test_a_fault_of_the_exporter_is_not_held_against_the_target(tmp_path):
    pytest.importorskip("torch")
    report = sweep(tmp_path, ["onnxruntime"], ["aten.trunc"], "aten")
    assert (
        cases(report, "wrong", "onnx") == cases(report, "not_checked", "onnxruntime") == ["aten.trunc(x) of x:i32[3,4]"]
    )
    assert [(each.target, each.stage) for each in report.findings] == [("onnx", "export")]
    assert {each.name: each.verdict for each in report.targets} == {"onnxruntime": "pass", "onnx": "fail"}


def test_rounding_in_a_folded_alpha_is_no_fault(monkeypatch):
    pytest.importorskip("torch")
    chosen = [probe for probe in probes("aten") if probe.call == "sub(x, y, alpha=3)" and probe.operands[1].constant]
    monkeypatch.setattr(part_runner, "probes", lambda _: chosen)
    report = run_part(SweepOptions(targets=["onnxruntime"]), part_of("aten", "aten.sub"))
    assert {row.outcome for row in report.cases} == {"right"}
