"""Faults that are live in the pinned runtimes, found by sweeps that are told only which ops to try."""

from dataclasses import dataclass

import pytest

from tests.sweep.sweeping import cases, ops, sweep
from tests.upstream.tensorrt_node_suite import TENSORRT_FAULTS
from tests.verifier.checks import assert_reproduces

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_journals(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@dataclass
class Swept:
    target: str
    op: str
    outcome: str
    mark: str
    """What the name of each case with that outcome holds."""
    fewest_right: int


PROBED = {
    "a last window that starts past the input": Swept("tensorrt-network", "MaxPool", "wrong", "ceil_mode=1", 1),
    "an empty Gather": Swept("openvino", "Gather", "crashed", "[0", 41),
}
WARNED = {"LogSoftmax": ("tensorrt-network", "underflows")}
NODE_SUITE_KINDS = {"test_triu": "values", "test_mvn_epsilon": "values"}
EXPORTED_WRONGLY = {"aten.trunc": ["aten.trunc(x) of x:i32[3,4]"]}


@pytest.mark.parametrize("row", PROBED.values(), ids=PROBED)
def test_the_probes_show_a_fault_in_the_cases_that_have_it(row, tmp_path):
    report = sweep(tmp_path, [row.target], [row.op])
    assert ops(report, row.outcome) == {row.op}
    assert all(row.mark in name for name in cases(report, row.outcome))
    assert len(cases(report, "right")) >= row.fewest_right
    finding = next(each for each in report.findings if set(each.nodes) & set(cases(report, row.outcome)))
    assert (finding.kind == "crash") == (row.outcome == "crashed")
    assert_reproduces(tmp_path / "repro", finding)


@pytest.mark.parametrize("op", WARNED)
def test_the_probes_pass_on_a_warning(op, tmp_path):
    target, warning = WARNED[op]
    report = sweep(tmp_path, [target], [op])
    assert not cases(report, "wrong")
    assert any(warning in each.message for each in report.findings if each.severity == "warning")


@pytest.mark.parametrize(("op", "wrong"), EXPORTED_WRONGLY.items())
def test_a_fault_of_the_exporter_is_not_held_against_the_target(op, wrong, tmp_path):
    report = sweep(tmp_path, ["onnxruntime"], [op], "aten")
    assert cases(report, "wrong", "onnx") == cases(report, "not_checked", "onnxruntime") == wrong
    assert [(each.target, each.stage) for each in report.findings] == [("onnx", "export")]
    assert {each.name: each.verdict for each in report.targets} == {"onnxruntime": "pass", "onnx": "fail"}


def test_the_node_suite_shows_the_faults_of_the_tensorrt_parser(tmp_path):
    wanted = ["Trilu", "RNN", "GlobalLpPool", "Pad", "SpaceToDepth", "MeanVarianceNormalization", "Squeeze"]
    report = sweep(tmp_path, ["tensorrt-network"], wanted, "node")
    assert {row.op for row in report.cases} == set(wanted)
    listed = {f"test_{name}" for fault in TENSORRT_FAULTS for name in fault.published}
    swept = listed & {row.case for row in report.cases}
    assert swept <= set(cases(report, "wrong"))
    right = {"test_tril", "test_simple_rnn_defaults", "test_wrap_pad", "test_squeeze with constants"}
    assert right <= set(cases(report, "right"))
    findings = {name: each for each in report.findings for name in each.nodes}
    assert {name: findings[name].kind for name in NODE_SUITE_KINDS} == NODE_SUITE_KINDS
    assert_reproduces(tmp_path / "repro", findings[next(iter(NODE_SUITE_KINDS))])
