"""Wrong exports. An export takes seconds, so faults share one."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import opblame
from opblame.converters.pytorch import identities
from opblame.converters.pytorch.decomposing import decompositions_of
from tests.fixing.aten import CALLS, parts

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")


def test_every_identity_has_a_row():
    own = {each.__name__ for listed in identities.BY_OP.values() for each in listed}
    assert CALLS.keys() == own | {each.__name__ for each in identities.GENERAL}


@pytest.mark.parametrize(
    ("name", "call"),
    [(name, call) for name in CALLS for call in CALLS[name]],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_it_equals_the_op(name, call):
    op, args, keywords = parts(call)
    decomposition = decompositions_of(op.overloadpacket.__name__)[name]
    torch.testing.assert_close(decomposition(op, *args, **keywords), op(*args, **keywords))


def run(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)})


class Faulty(nn.Module):
    """One op is exported wrongly, one is optimised away, and one has no translation."""

    def forward(self, x):
        pooled = nn.functional.avg_pool2d(x, 2, divisor_override=3)
        return pooled.median(-1).values, (x.relu() + 1e-8).log()


@pytest.mark.slow
def test_three_faults_are_mended_and_the_script_does_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = torch.randn(3, 2, 6, 6, generator=torch.manual_seed(0))
    program = torch.export.export(Faulty(), (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    fix = opblame.fix(program, (x,), "onnxruntime", output="fixed.onnx")
    assert fix.verdict == "pass", str(fix)
    assert sorted(change.nodes for change in fix.changes) == [["add"], ["avg_pool2d"], ["median"]]
    (script,) = [change.script for change in fix.changes if change.script]
    exec(script, {"program": program})
    other = torch.randn(5, 2, 6, 6)
    for file in ("fixed.onnx", "model.onnx"):
        for got, expected in zip(run(file, other), Faulty()(other), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-6)


class Invalid(nn.Module):
    def forward(self, x, i, ids):
        mean = x.scatter_reduce(1, ids.long().reshape(1, 2), x * 2, "mean")
        return x[ids].squeeze(1), i.floor(), torch.ops.aten.elu(mean, 0.5, 2, 3), i ** x[0].abs(), (i > 1) + (x > 0)


@pytest.mark.slow
def test_types_and_attributes_that_the_exporter_mishandles(tmp_path):
    inputs = (torch.randn(3, 4, generator=torch.manual_seed(0)), torch.arange(1, 5).int(), torch.tensor([2, 0]).int())
    fix = opblame.fix(Invalid(), inputs, "onnxruntime", output=tmp_path / "fixed.onnx")
    assert fix.verdict == "pass", str(fix)
    for got, expected in zip(run(tmp_path / "fixed.onnx", *inputs), Invalid()(*inputs), strict=True):
        torch.testing.assert_close(torch.from_numpy(got), expected)


class Pooled(nn.Module):
    def forward(self, x):
        return nn.functional.avg_pool2d(x.sin(), 2, divisor_override=3).triu()


X = torch.randn(1, 2, 6, 6, generator=torch.manual_seed(0))


@pytest.mark.slow
def test_torchscript_goes_through_the_other_exporter(tmp_path):
    fix = opblame.fix(torch.jit.trace(Pooled(), X), X, "onnxruntime", output=tmp_path / "fixed.onnx")
    assert fix.verdict == "pass", str(fix)
    np.testing.assert_allclose(run(tmp_path / "fixed.onnx", X)[0], Pooled()(X), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_users_own_export_keeps_its_names_and_the_rest(tmp_path):
    program = torch.export.export(Pooled(), (X,))
    torch.onnx.export(program, f=tmp_path / "own.onnx", input_names=["image"], output_names=["result"], verbose=False)
    fix = opblame.fix(program, X, "onnxruntime", converted=tmp_path / "own.onnx", output=tmp_path / "fixed.onnx")
    assert [change.kind for change in fix.changes] == ["restore"], str(fix)
    own, fixed = (onnx.load(tmp_path / name).graph for name in ("own.onnx", "fixed.onnx"))
    assert (fixed.input, fixed.output, fixed.node[0], fixed.node[-1]) == (
        own.input,
        own.output,
        own.node[0],
        own.node[-1],
    )
    np.testing.assert_allclose(run(tmp_path / "fixed.onnx", X)[0], Pooled()(X), rtol=1e-4, atol=1e-6)
