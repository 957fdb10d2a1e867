"""An export takes seconds, so faults share one."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.models import normal
from tests.upstream.exporters import (
    MISSING,
    OPTIMISED_AWAY,
    SCRIPT_MISSING,
    SCRIPT_WRONG,
    WRONG,
    DynamicallyQuantised,
    Edges,
    QuantisedElu,
    StaleView,
)
from tests.verifier.checks import assert_reproduces, blamed, statuses, verify

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def findings_of(report, **faults):
    """The finding of each fault, by the name of its submodule. There is no other."""
    assert sorted(finding.nodes for finding in report.findings) == sorted([fault.node] for fault in faults.values())
    by_node = {finding.nodes[0]: finding for finding in report.findings}
    for module, fault in faults.items():
        finding = by_node[fault.node]
        assert (finding.severity, finding.stage, finding.kind) == ("error", "export", fault.kind)
        assert (finding.ops, finding.module) == ([fault.op], module)
        assert finding.source.endswith(fault.line)
        assert fault.remedy in finding.remedy
    return {module: by_node[fault.node] for module, fault in faults.items()}


class Exported(nn.Module):
    def __init__(self):
        super().__init__()
        self.wrong, self.optimised, self.missing = WRONG.module(), OPTIMISED_AWAY.module(), MISSING.module()

    def forward(self, x):
        return self.missing(self.optimised(self.wrong(x).sin())).exp()


@pytest.mark.slow
def test_export_faults_are_named_in_the_programs_own_terms(tmp_path):
    report = verify(Exported(), (torch.from_numpy(normal(1, 2, 6, 6)),), repro=tmp_path)
    findings = findings_of(report, wrong=WRONG, optimised=OPTIMISED_AWAY, missing=MISSING)
    assert findings["wrong"].remedy == ""
    assert statuses(report, "onnx")["exp"] == "downstream"
    assert all(finding.reproducer for finding in report.findings)
    assert_reproduces(tmp_path, findings["optimised"])


def test_probes_find_what_ordinary_inputs_miss():
    inputs = (
        torch.from_numpy(normal(1, 2, 5, 4)),
        torch.ones(5, 5).tril().bool(),
        torch.arange(4),
        torch.ones(2, 3).bool(),
    )
    program = torch.export.export(Edges(), inputs, dynamic_shapes=(None, None, None, {1: torch.export.Dim("n")}))
    report = verify(program)
    assert report.verdict == "pass"
    assert {node for nodes in blamed(report, "warning") for node in nodes} >= Edges.NODES


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.missing, self.wrong = SCRIPT_MISSING.module(), SCRIPT_WRONG.module()

    def forward(self, x, steps: int, scale: float = 2.0):
        if x.dim() == 4:
            x = self.missing(x.exp()).sin()
        y = self.wrong(x)
        y[:, 0] = 1.0
        y = y * scale if y.sum() > 0 else y.cos()
        for _ in range(steps):
            y = y + y.tanh()
        return y.sigmoid()


def test_every_fault_of_torchscripts_exporter_is_named_in_one_run(tmp_path):
    torch.jit.script(Scripted()).save(tmp_path / "model.pt")
    np.savez(tmp_path / "inputs.npz", x=np.random.default_rng(0).normal(size=(2, 2, 4, 4)).astype("f"), steps=2)
    report = verify(tmp_path / "model.pt", tmp_path / "inputs.npz", repro=tmp_path)
    assert blamed(report) == [[SCRIPT_MISSING.node], [SCRIPT_WRONG.node]]
    wrong = findings_of(report, missing=SCRIPT_MISSING, wrong=SCRIPT_WRONG)["wrong"]
    assert [gap.nodes for gap in report.targets[0].gaps if gap.reason == "untaken"] == [["if"]]
    assert (tmp_path / wrong.reproducer / "model.pt").exists()
    assert_reproduces(tmp_path, wrong)


def verify_traced(module, **options):
    x = torch.randn(3, 8)
    return verify(torch.jit.trace(module, x), x, **options)


def test_dynamically_quantised_ops_are_named_and_the_rest_is_checked():
    report = verify_traced(DynamicallyQuantised())
    assert blamed(report) == [[node] for node in DynamicallyQuantised.NODES]
    assert {row.node for row in report.ops if row.error is not None} >= {"tanh"}


def test_the_reader_of_an_unsupported_quantised_op_is_not_blamed():
    assert blamed(verify_traced(QuantisedElu())) == [[node] for node in QuantisedElu.NODES]


def test_the_reproducer_of_a_write_keeps_the_view_that_misses_it(tmp_path):
    report = verify_traced(StaleView(), repro=tmp_path)
    assert blamed(report) == [[node] for node in StaleView.NODES]
    assert (tmp_path / report.findings[0].reproducer / "model.pt").exists()
    assert_reproduces(tmp_path, report.findings[0])
