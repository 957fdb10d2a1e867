"""The real Torch-TensorRT, in its toolchain. Starting it takes seconds, so each program holds many cases."""

import os
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import opblame
from opblame.converters import toolchains
from opblame.converters.specs import locate
from opblame.store.settings import Settings
from opblame.verifier.execution import self_check, targets
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.schema.options import Options
from opblame.workers.machine import why_unusable
from opblame.workers.sandbox.confinement import make_sandbox
from tests import models

pytestmark = pytest.mark.toolchain

NETWORK = "torch-tensorrt-network"
FAULTY = str(Path(__file__).with_name("faulty_converters.py"))
DYNAMIC = torch.export.Dim.DYNAMIC


class Program(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def verify(folder, model, inputs, dynamic=None, given=None, target=NETWORK, converters="", **options):
    path = folder / "model.pt2"
    torch.export.save(torch.export.export(model.eval(), inputs, dynamic_shapes=dynamic), path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPBLAME_TORCH_TENSORRT_CONVERTERS", converters)
        return opblame.verify(path, inputs=[given or inputs], targets=[target], **options)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def errors(report):
    return {tuple(finding.ops): finding for finding in report.findings if finding.severity == "error"}


def row(report, op):
    return next(row for row in report.ops if row.op == op)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.body(x)
        y += self.shortcut(x)
        return y.relu_()


class Healthy(nn.Module):
    """A ResNet, a transformer encoder, and ops that an honest converter may compute otherwise than PyTorch."""

    def __init__(self):
        super().__init__()
        self.resnet = nn.Sequential(
            *(nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
            *(Block(8, 8, 1), Block(8, 16, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)),
        )
        self.embedding = nn.Embedding(50, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    def forward(self, image, ids):
        logits = self.resnet(image)
        half = nn.functional.silu(logits.half()) + 0.1
        precise = (logits.double() * 3).float()
        return logits, self.encoder(self.embedding(ids)), half, precise, logits.exp().lgamma()


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    torch.manual_seed(0)
    example, given = ((random(n, 3, 32, 32), torch.randint(50, (n, length))) for n, length in ((2, 5), (3, 7)))
    dynamic = ({0: DYNAMIC}, {0: DYNAMIC, 1: DYNAMIC})
    return verify(tmp_path_factory.mktemp("healthy"), Healthy(), example, dynamic, given)


def test_a_resnet_and_a_transformer_encoder_pass(healthy):
    assert healthy.verdict == "pass", (healthy.findings, healthy.targets)
    assert [target.name for target in healthy.targets] == [NETWORK]
    for op in ("conv2d.default", "add_.Tensor", "layer_norm.default", "scaled_dot_product_attention.default"):
        assert row(healthy, f"aten.{op}").status == "agrees"
        assert row(healthy, f"aten.{op}").error is not None
    assert len(healthy.outputs) == 5
    assert all(output.agrees for output in healthy.outputs)


def test_ops_that_fall_back_are_listed_as_not_checked(healthy):
    lgamma = row(healthy, "aten.lgamma.default")
    assert lgamma.status == "not_checked"
    assert "falls back to PyTorch" in lgamma.reason
    assert "aten.lgamma.default has no converter" in lgamma.reason
    assert any("fall back" in note and "aten.lgamma.default" in note for note in healthy.targets[0].notes)


def test_float64_that_no_output_shows_is_a_warning(healthy):
    (finding,) = healthy.findings
    assert (finding.severity, finding.kind) == ("warning", "dtype")
    assert "aten.mul.Tensor" in finding.ops


@pytest.fixture(scope="module")
def wrong(tmp_path_factory):
    def forward(x, n):
        stacked = torch.stack([x.sum() * 2])
        return (x * 2).tanh().exp() + 1, -n + 1, x.sin().sinh().cosh().sqrt(), x.erf().abs(), stacked, x.floor().floor()

    folder, x, n = tmp_path_factory.mktemp("wrong"), random(4, 6), torch.arange(4) + 2**30
    report = verify(
        folder, Program(forward), (x, n), (({0: DYNAMIC}, None),), converters=FAULTY, repro=folder / "repro"
    )
    return report, folder / "repro"


def test_each_wrong_converter_is_blamed_on_its_op_and_no_other(wrong):
    report, _ = wrong
    assert report.verdict == "fail"
    assert errors(report).keys() == {
        ("aten.tanh.default",),
        ("aten.neg.default",),
        ("aten.erf.default",),
        ("aten.sinh.default", "aten.cosh.default"),
        ("aten.mul.Tensor",),  # Torch-TensorRT's own: a scalar times a number becomes a vector.
    }
    tanh = errors(report)["aten.tanh.default",]
    assert (tanh.nodes, tanh.stage, tanh.kind) == (["tanh"], "convert", "values")
    assert tanh.layers == ["ACTIVATION custom /tanh"]
    assert "test_torch_tensorrt.py" in tanh.source
    assert errors(report)["aten.mul.Tensor",].nodes == ["mul"]
    assert row(report, "aten.exp.default").status == "downstream"


def test_an_op_that_a_lowering_pass_has_cut_off_does_not_fall_back(wrong):
    report, _ = wrong
    assert [row.status for row in report.ops if row.op == "aten.floor.default"] == ["agrees", "agrees"]
    assert not any("aten.floor" in note for note in report.targets[0].notes)


def test_a_reproducer_shows_the_fault_without_opblame(wrong):
    report, root = wrong
    assert all((root / finding.reproducer / "model.pt2").exists() for finding in report.findings)
    python = toolchains.toolchains()["torch-trt"].python
    script = root / errors(report)["aten.erf.default",].reproducer / "repro.py"
    environment = {**os.environ, "OPBLAME_TORCH_TENSORRT_CONVERTERS": FAULTY}
    done = subprocess.run([python, script], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "Mismatched elements" in done.stdout, done.stdout


def test_a_refusal_and_a_crash_hide_no_other_op(tmp_path):
    def forward(x):
        return x.cos().asinh().atan().tanh().tan().abs()

    report = verify(tmp_path, Program(forward), (random(4, 6),), converters=FAULTY)
    kinds = {ops: finding.kind for ops, finding in errors(report).items()}
    assert kinds == {
        ("aten.asinh.default",): "unsupported",
        ("aten.atan.default",): "crash",
        ("aten.tanh.default",): "values",
    }
    assert "asinh is left for later" in errors(report)["aten.asinh.default",].message
    assert row(report, "aten.cos.default").status == "agrees"
    assert row(report, "aten.tan.default").status == "not_checked"
    assert "SCATTER" in row(report, "aten.tan.default").reason


def test_answers_that_pytorch_leaves_open_are_not_blamed(tmp_path):
    def forward(x, index):
        written = x * 2
        written[:, 1:3] += 1
        return written + x.sum() * 2, x + torch.rand_like(x), *x.round().topk(3), x.scatter(1, index, x.flip(1))

    report = verify(tmp_path, Program(forward), (random(4, 6), torch.zeros(4, 6, dtype=torch.int64)))
    assert report.verdict == "pass", (report.findings, report.targets)
    assert row(report, "aten.rand_like.default").status == "not_checked"
    assert row(report, "aten.add.Tensor").status == "agrees"
    assert [(finding.severity, finding.nodes) for finding in report.findings] == [("warning", ["mul_1"])]
    assert row(report, "aten.topk.default").status == "agrees"


def test_what_was_not_checked_rules_out_a_pass(tmp_path):
    report = verify(tmp_path, Program(torch.lgamma), (random(4).abs(),), target="torch-tensorrt", precision="fp16")
    assert (report.verdict, report.findings) == ("incomplete", [])
    reasons = {reason.partition(":")[0] for reason in report.targets[0].not_checked}
    assert reasons - {"the engine"} == {"TensorRT", "fp16"}
    assert ("the engine" in reasons) == ("gpu" not in {name.partition("@")[0] for name in report.environment})


def test_torch_tensorrt_starts_in_a_sandbox(tmp_path, monkeypatch):
    sandbox = make_sandbox("bubblewrap")
    if problem := why_unusable(sandbox, Settings(), tmp_path):
        pytest.skip(f"needs bubblewrap: {problem}")
    monkeypatch.setenv("USER", "opblame")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # Our own PyTorch sets it.
    with Workspace({}, confine=lambda command, folder: sandbox.wrap(command, [], [folder])) as space:
        assert targets.state_of(space, NETWORK).problem == ""


def test_tensorrt_of_a_toolchain_is_checked_with_that_toolchains_library(tmp_path):
    model = models.save(tmp_path, "model.onnx", models.parse("g (float[3] x) => (float[3] y) { y = Relu(x) }"))
    report = opblame.verify(model, inputs=[{"x": models.normal(3)}], targets=["tensorrt@torch-trt"])
    assert [(row.target, row.status) for row in report.ops] == [("tensorrt@torch-trt", "agrees")]
    assert [name for name in report.environment if name.startswith("tensorrt")] == ["tensorrt-rtx@torch-trt"]


def test_an_untested_release_is_refused_by_name(monkeypatch):
    from opblame.converters.backend import UnavailableError
    from opblame.converters.torch_trt import internals

    monkeypatch.setattr(internals.metadata, "version", lambda _: "9.1.0")
    with pytest.raises(UnavailableError, match=r"not been tested with torch-tensorrt-rtx 9\.1\.0.*toolchain add"):
        internals.load()


@pytest.fixture(scope="module")
def gpu():
    problem = "NVIDIA's driver is not installed"
    if targets.has_gpu():
        with Workspace(targets.runtime_settings(Options())) as space:
            problem = targets.state_of(space, "torch-tensorrt").problem
    if problem:
        (pytest.fail if os.environ.get("OPBLAME_REQUIRE_GPU") == "1" else pytest.skip)(f"needs a GPU: {problem}")


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
def test_a_resnet_and_a_transformer_encoder_pass_on_engines(tmp_path):
    torch.manual_seed(0)
    report = verify(tmp_path, Healthy(), (random(2, 3, 32, 32), torch.randint(50, (2, 5))), target="torch-tensorrt")
    assert report.verdict == "pass", (report.findings, report.targets)


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
def test_a_wrong_converter_is_blamed_on_an_engine(tmp_path):
    model = Program(lambda x: x.sin().tanh().exp())
    report = verify(tmp_path, model, (random(4, 6),), target="torch-tensorrt", converters=FAULTY)
    assert [(finding.nodes, finding.stage) for finding in report.findings] == [(["tanh"], "convert")]


def test_the_models_of_the_self_check_are_converted_rightly():
    """On their networks. Only on a GPU does the same check run engines."""
    with Workspace({}) as space:
        toolchain = locate("torch-tensorrt")[1]
        child = space.child("opblame.converters.torch_trt.controls", "controls", False, toolchain)
        assert self_check.judge(space, partial(self_check.on_program, space, child, False)) == ""
