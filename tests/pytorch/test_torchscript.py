"""TorchScript files, traced and scripted, through PyTorch's own exporter."""

import io
import subprocess
import sys

import onnx
import pytest
import torch
from torch import nn

import opblame
from opblame.converters.torchscript.dataflow import Step
from opblame.converters.torchscript.describing import describe
from tests.verifier.checks import blamed, statuses, verify

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout())
        self.body[1].running_mean.normal_()
        self.head = nn.Linear(4, 6)

    def forward(self, image):
        left, right = self.head(self.body(image).mean((2, 3))).tanh().chunk(2, 1)
        scores = torch.cat([right, left], 1).view(image.size(0), -1)
        return scores.softmax(1), scores.max(1)[1]


class ByName(Classifier):
    def forward(self, image):
        return dict(zip(("scores", "best"), super().forward(image), strict=True))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(4))

    def forward(self, pair: tuple[torch.Tensor, torch.Tensor], mask: torch.Tensor | None = None):
        self.calls.add_(1)
        x, y = pair
        if mask is not None:
            x = x * mask
        return [x + self.calls, y]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_traced_module_passes_at_each_size_that_is_given():
    images = [torch.randn(2, 3, 8, 8), torch.randn(3, 3, 6, 8).double()]
    report = verify(torch.jit.trace(ByName().eval(), images[0], strict=False), images)
    assert (report.verdict, report.model.format, report.findings) == ("pass", "torchscript", [])
    assert [sample.tensors["image"] for sample in report.samples] == ["float32[2,3,8,8]", "float32[3,3,6,8]"]
    rows = statuses(report, "onnx")
    assert {"convolution", "batch_norm", "relu", "chunk", "max"} <= rows.keys()
    assert set(rows.values()) == {"agrees"}


def test_a_tampered_conversion_is_blamed_on_each_op_that_was_changed(tmp_path):
    image = torch.randn(4, 3, 8, 8)
    module = torch.jit.trace(Classifier().eval(), image)
    module.save(tmp_path / "model.pt")
    torch.onnx.export(module, (image,), file := io.BytesIO(), dynamo=False)
    model = onnx.load_from_string(file.getvalue())
    for node in model.graph.node:
        if node.op_type == "Softmax":
            node.attribute[0].i = 0
        if node.op_type == "Relu":
            node.op_type = "Elu"
    report = verify(tmp_path / "model.pt", image, converted=model)
    assert blamed(report) == [["relu"], ["softmax"]]
    assert report.findings[0].module == "body.2"
    assert "test_torchscript.py:" in report.findings[0].source


def test_a_scripted_module_runs_in_the_toolchain_that_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("OPBLAME_TOOLCHAINS", str(tmp_path))
    subprocess.run(
        [sys.executable, "-m", "opblame", "toolchain", "add", "other", "--python", sys.executable], check=True
    )
    x = torch.randn(3, 4)
    report = verify(
        torch.jit.script(Counter()), {"pair_0": x, "pair_1": x + 1, "mask": x > 0}, source_toolchain="other"
    )
    assert report.environment["torch@other"] == torch.__version__
    assert blamed(report) == [["add"]]
    assert "writes calls, which the export freezes" in report.findings[0].message
    assert all(output.agrees for output in report.outputs)


def test_inputs_that_the_module_rejects_are_an_error_with_its_reason():
    with pytest.raises(opblame.InputError, match=r"model\.pt rejects the inputs: .*to have 3 channels"):
        verify(torch.jit.script(Classifier()), torch.randn(2, 5, 8, 8))


@pytest.mark.parametrize(
    ("save", "guilty"),
    [
        (lambda module, x: torch.jit.script(module.eval()), [["dropout"], ["dropout_1"]]),
        (lambda module, x: torch.export.export(module.eval(), (x,)), [["dropout"], ["dropout_1"]]),
        (lambda module, x: torch.jit.freeze(torch.jit.trace(module.eval(), x)), [[], []]),
        (lambda module, x: torch.jit.script(module), []),
    ],
    ids=["scripted", "exported", "without the nodes", "in training mode"],
)
def test_dropout_that_only_the_conversion_has_on_is_an_error(save, guilty):
    module = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8), nn.Tanh(), nn.Dropout(1e-6))
    x, training = torch.randn(3, 8), torch.onnx.TrainingMode.TRAINING
    torch.onnx.export(module, (x,), file := io.BytesIO(), dynamo=False, training=training, do_constant_folding=False)
    converted = onnx.load_from_string(file.getvalue())
    for node in converted.graph.node:
        node.name += "_refused" if node.op_type == "Dropout" else ""
    report = verify(save(module, x), x, "planted", converted=converted)
    own, refusals = ([f for f in report.findings if f.target == target] for target in ("onnx", "planted"))
    assert [finding.nodes for finding in own] == guilty
    assert all("made it random" in finding.message and finding.severity == "error" for finding in own)
    assert [finding.nodes for finding in refusals] == (guilty or [["dropout"], ["dropout_1"]])


class Thirds(nn.Module):
    def forward(self, i):
        return i // 3


def test_a_built_in_function_is_not_given_as_the_source():
    graph = torch.jit.script(Thirds()).inlined_graph
    step = Step(graph.findNode("aten::floor_divide"), "floor_divide", [])
    assert "<string>" in step.node.sourceRange()
    assert describe(step)["source"] == ""


def test_each_dropout_left_on_in_a_transformer_layer_is_named():
    layer, x = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16)), torch.randn(5, 2, 8)
    training = torch.onnx.TrainingMode.TRAINING
    torch.onnx.export(layer, (x,), file := io.BytesIO(), dynamo=False, training=training, do_constant_folding=False)
    report = verify(torch.export.export(layer.eval(), (x,)), x, converted=onnx.load_from_string(file.getvalue()))
    assert blamed(report) == [["dropout"], ["dropout_1"], ["dropout_2"]]
