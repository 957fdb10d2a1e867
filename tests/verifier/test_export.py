"""PyTorch programs, with faults that are live in the exporter. An export takes seconds, so faults share one."""

import numpy as np
import torch

from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.results.target_results import Book, Page
from opblame.verifier.schema.options import Options
from opblame.verifier.sources.program import Program
from opblame.verifier.stages.torch_stage import check_on_device
from tests.models import normal, parse, save
from tests.verifier.checks import assert_reproduces, blamed, statuses, verify


class Pool(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.avg_pool2d(x, 2, divisor_override=1)


class Faulty(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = Pool()

    def forward(self, x):
        pooled = self.pool(x).sin()
        logs = torch.log(pooled.relu() + 1e-8)
        return logs.median(dim=-1).values.exp()


def test_export_faults_are_named_in_the_programs_own_terms(tmp_path):
    report = verify(Faulty(), (torch.from_numpy(normal(1, 2, 6, 6)),), repro=tmp_path)
    findings = {tuple(finding.nodes): finding for finding in report.findings}
    assert findings.keys() == {("avg_pool2d",), ("add",), ("median",)}
    assert {(finding.severity, finding.stage) for finding in report.findings} == {("error", "export")}
    pool = findings["avg_pool2d",]
    assert (pool.ops, pool.module, pool.remedy) == (["aten.avg_pool2d.default"], "pool", "")
    assert "divisor_override=1" in pool.source
    assert "optimize=False" in findings["add",].remedy
    assert findings["median",].kind == "unsupported"
    assert statuses(report, "onnx")["exp"] == "downstream"
    assert all(finding.reproducer for finding in report.findings)
    assert_reproduces(tmp_path, findings["add",])


class Edges(torch.nn.Module):
    def forward(self, x, keep, count, flags):
        attended = torch.nn.functional.scaled_dot_product_attention(x, x, x, keep)
        unit = x / (x.norm(dim=-1, keepdim=True) + 1e-8)
        return attended, unit, torch.div(count.abs(), 3, rounding_mode="floor"), flags.any(dim=1)


def test_probes_find_what_ordinary_inputs_miss():
    inputs = (
        torch.from_numpy(normal(1, 2, 5, 4)),
        torch.ones(5, 5).tril().bool(),
        torch.arange(4),
        torch.ones(2, 3).bool(),
    )
    program = torch.export.export(Edges(), inputs, dynamic_shapes=(None, None, None, {1: torch.export.Dim("n")}))
    report = verify(program)
    named = {node for nodes in blamed(report, "warning") for node in nodes}
    assert report.verdict == "pass"
    assert named >= {"scaled_dot_product_attention", "add", "div_1", "any_1"}


class Small(torch.nn.Module):
    def forward(self, x):
        return (x.tanh() * 3).softmax(-1).sqrt()


def test_a_users_own_export_is_checked_against_the_program(tmp_path):
    graph = """g (float[2,4] input) => (float[2,4] out) <float c = {3}> {
        a = Tanh(input) b = Mul(a, c) d = Softmax<axis = 0>(b) out = Sqrt(d)
    }"""
    report = verify(Small(), (torch.from_numpy(normal(2, 4)),), converted=save(tmp_path, "own.onnx", parse(graph)))
    assert [(finding.nodes, finding.onnx_nodes) for finding in report.findings] == [(["softmax"], ["d"])]


def test_the_device_check_names_the_node_that_differs(tmp_path):
    """The CPU stands in for the device, so this shows the comparison and says nothing of CUDA."""
    torch.export.save(torch.export.export(Small(), (torch.zeros(2, 4),)), tmp_path / "small.pt2")
    with Workspace({}) as space:
        program = Program(space, tmp_path / "small.pt2")
        traced = program.trace(space.store({"x": normal(2, 4)}))
        traced |= space.store({"sqrt": np.float32(1.01) * traced["sqrt"].array()})
        page = Page(Book("torch-cuda"), "sample", probe=False)
        check_on_device(program, traced, page, Options(), device="cpu")
    assert [[node.name for node in fault.nodes] for fault in page.faults] == [["sqrt"]]
