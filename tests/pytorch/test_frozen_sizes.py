"""Sizes and Python branches that tracing freezes, in a file that declares their axes dynamic."""

import io

import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim

import opblame
from tests.verifier.checks import assert_reproduces, blamed, verify

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"),
]

X = torch.linspace(-1, 2, 24).reshape(2, 3, 4)
LONG = torch.linspace(-1, 2, 240).reshape(2, 30, 4)


class Function(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x)


def traced(module, axes):
    file = io.BytesIO()
    torch.onnx.export(module, (X,), file, dynamo=False, input_names=["x"], dynamic_axes={"x": axes})
    return onnx.load_from_string(file.getvalue())


def notes(report):
    return [note for target in report.targets for note in target.notes]


@pytest.mark.parametrize(
    ("body", "nodes", "onnx_nodes"),
    [
        (lambda x: x.sum(0) / len(x), ["div"], ["/Div"]),
        (lambda x: x.reshape(len(x), -1).relu(), ["reshape"], ["/Reshape"]),
        (lambda x: x[: len(x)] + 1, [], ["/Slice"]),
    ],
    ids=["a divisor", "a shape", "a slice that the program lacks"],
)
def test_a_traced_length_is_an_error_on_what_holds_it(body, nodes, onnx_nodes, tmp_path):
    module = Function(body)
    report = verify(module, X, converted=traced(module, {0: "batch"}), repro=tmp_path)
    assert [(f.severity, f.nodes, f.onnx_nodes) for f in report.findings] == [("error", nodes, onnx_nodes)], str(report)
    assert "batch=4" in report.findings[0].message
    assert_reproduces(tmp_path, report.findings[0])


@pytest.mark.parametrize(
    "body",
    [lambda x: x.reshape(x.shape[0], -1) / x.shape[1], lambda x: x + torch.rand_like(x)],
    ids=["sizes", "random"],
)
def test_a_file_that_follows_the_module_passes(body):
    module = Function(body)
    report = verify(module, X, converted=traced(module, {0: "batch", 1: "seq"}))
    assert (report.verdict, report.findings, notes(report)) == ("pass", [], []), str(report)


def test_an_axis_that_the_source_has_fixed_is_reported_as_not_checked():
    module = nn.Linear(4, 2)
    converted = traced(module, {0: "batch", 2: "width"})
    (note,) = notes(verify(torch.export.export(module, (X,)), X, converted=converted))
    assert "batch, width, dynamic in converted.onnx, were not checked" in note
    (note,) = notes(verify(module, X, converted=converted))
    assert "of width, dynamic in converted.onnx, were not checked" in note


BRANCHING = Function(lambda x: x * 2 if x.shape[1] > 20 else x + 1)


@pytest.mark.parametrize("is_converted", [True, False])
def test_a_frozen_branch_is_tried_past_its_guard(is_converted, tmp_path):
    converted = traced(BRANCHING, {1: "t"}) if is_converted else None
    report = verify(BRANCHING, X, converted=converted, dynamic_shapes=({1: "t"},), repro=tmp_path)
    assert blamed(report) == [["add"]], str(report)
    assert report.findings[0].sample.endswith("=21")
    assert_reproduces(tmp_path, report.findings[0])


def test_the_users_own_range_is_kept_to():
    axes = ({1: Dim("t", max=20)},)
    report = verify(BRANCHING, X, converted=traced(BRANCHING, {1: "t"}), dynamic_shapes=axes)
    assert (report.verdict, report.findings, notes(report)) == ("pass", [], []), str(report)
    with pytest.raises(opblame.InputError, match="20"):
        verify(BRANCHING, [X, LONG], dynamic_shapes=axes)


@pytest.mark.parametrize(
    ("inputs", "shapes", "node"), [([X, LONG], None, "mul"), (X, {"x": [(2, 30, 4)]}, "add")], ids=["given", "shapes"]
)
def test_samples_on_both_sides_of_a_branch_are_no_bad_input(inputs, shapes, node):
    report = verify(BRANCHING, inputs, shapes=shapes)
    assert blamed(report) == [[node]], str(report)


def test_a_sample_of_another_size_than_the_export_has_frozen_is_an_error():
    report = verify(Function(lambda x: x / len(x)), [X, torch.cat([X, X])])
    assert blamed(report) == [[]], str(report)
    assert "The module takes these inputs" in report.findings[0].message


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)

    def forward(self, input_ids, attention_mask, past):
        new = self.embed(input_ids)
        seen = torch.cat([past, new], 1)
        weights = (new @ seen.transpose(1, 2) + (1 - attention_mask[:, None]) * -1e4).softmax(-1)
        return {"logits": self.head(weights @ seen), "present": seen}


@pytest.mark.parametrize("feed", [{"present": "past", "logits": "input_ids"}, None], ids=["fed", "by its names"])
def test_the_axes_that_grow_from_step_to_step_are_dynamic(feed):
    prompt = torch.randint(20, (1, 7)), torch.ones(1, 7), torch.zeros(1, 0, 8)
    report = verify(Decoder().eval(), prompt, steps=3, feed=feed)
    assert (report.verdict, report.findings) == ("pass", []), str(report)
    assert [sample.tensors["past"] for sample in report.samples] == [f"float32[1,{n},8]" for n in (0, 7, 8)]
