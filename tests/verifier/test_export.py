"""PyTorch programs, against a file of the user's own and on a device."""

import numpy as np
import torch

from opblame.verifier.blame.localise import localise
from opblame.verifier.blame.search import Budget
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.sources.program import Program
from opblame.verifier.stages.eager import DeviceSubject
from tests.models import normal, parse, save
from tests.verifier.checks import verify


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
        found = localise(DeviceSubject(program, traced, space.folder, device="cpu"), Budget(0))
    assert [[node.name for node in finding.nodes] for finding in found.findings] == [["sqrt"]]


class Sampling(torch.nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x), x.sin()


def test_a_random_op_keeps_only_the_outputs_behind_it_from_the_device_check(tmp_path):
    torch.export.save(torch.export.export(Sampling(), (torch.zeros(4),)), tmp_path / "sampling.pt2")
    with Workspace({}) as space:
        program = Program(space, tmp_path / "sampling.pt2")
        subject = DeviceSubject(program, program.trace(space.store({"x": normal(4)})), space.folder, device="cpu")
        assert [(row.name, row.agrees) for row in localise(subject, Budget(0)).outputs] == [("sin", True)]
        subject.whole().outputs.update(space.store({"sin": normal(4), "add": normal(4)}))
        assert [finding.nodes for finding in localise(subject, Budget(0)).errors] == [()]
