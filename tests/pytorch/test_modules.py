"""Modules as their owners verify them: with the exporter's options, as decoders, and with state."""

import collections
import types
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim

import opblame
from opblame.converters.pytorch import capturing, original, signatures
from opblame.verifier.sources.program import Program
from tests.upstream.exporters import WRONG
from tests.verifier.checks import blamed, verify


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 4), nn.Linear(4, 20)

    def forward(self, ids, mask, past=None):
        new = self.embed(ids)
        seen = new if past is None else torch.cat([past, new], 1)
        is_causal = ids.shape[1] > 1 and mask is None  # As in transformers. It can't be traced on one token.
        mixed = nn.functional.scaled_dot_product_attention(
            new[:, None], seen[:, None], seen[:, None], mask[:, None, None] > 0, is_causal=is_causal
        )
        return {"logits": self.head(mixed), "present": [seen]}


def step(new, past):
    return torch.randint(20, (1, new)), torch.ones(1, past + new), torch.randn(1, past, 4)


def test_a_decoder_is_one_program_for_prefill_and_decode_and_its_keys_name_the_outputs():
    report = verify(Decoder().eval(), [step(7, 0), step(1, 7)])
    assert (report.verdict, report.findings) == ("pass", []), str(report)
    assert [sample.tensors["ids"] for sample in report.samples] == ["int64[1,7]", "int64[1,1]"]
    assert {output.name for output in report.outputs} == {"logits", "present.0"}


def test_a_first_step_with_no_cache_is_another_call():
    ids, mask, _ = step(7, 0)
    report = verify(Decoder().eval(), [{"ids": ids, "mask": mask}, step(1, 7), step(1, 8)])
    assert report.verdict == "pass", str(report)
    assert [sample.tensors["call2_past"] for sample in report.samples] == ["float32[1,7,4]", "float32[1,8,4]"]
    assert {"call1.logits", "call2.logits"} <= {output.name for output in report.outputs}


class Scaled(nn.Module):
    def forward(self, x, scale=None):
        y = x.sin() if scale is None else x.sin() * scale
        return collections.OrderedDict(wave=y, total=x.sum(1), other=x.cos())


def captured(module, sets, dynamic_shapes=None):
    module, sets, dynamic_shapes = signatures.in_one_signature(module, sets, dynamic_shapes)
    program = capturing.capture(module, sets, {}, dynamic_shapes)
    return module, program, [capturing.flatten(program, given) for given in sets]


def dynamic_axes(program):
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    return [[isinstance(size, torch.SymInt) for size in v.shape] for v in values if isinstance(v, torch.Tensor)]


ROW = torch.ones(1, 4)
COLLECTION = torch.export.ShapesCollection()
COLLECTION[ROW] = {0: Dim.DYNAMIC}


@pytest.mark.parametrize("axes", [{"x": {0: Dim("n", max=9)}}, ({0: "batch"},), [{0: Dim.AUTO}], COLLECTION])
def test_dynamic_shapes_reach_the_export_though_the_example_is_one_row(axes):
    assert dynamic_axes(captured(Scaled(), [ROW], axes)[1]) == [[True, False]]


def test_sets_may_differ_in_how_they_pass_their_arguments():
    assert [list(flat) for flat in captured(Scaled(), [(ROW, 2), {"scale": 2, "x": ROW}])[2]] == [["x"], ["x"]]
    program = captured(Scaled(), [ROW, (ROW, ROW)], {"x": {0: "n"}, "scale": None})[1]
    assert dynamic_axes(program) == [[True, False], [True, False], [False, False]]
    with pytest.raises(opblame.InputError, match="call it in 5 ways"):
        verify(Scaled(), [(ROW, scale) for scale in range(5)])


def test_a_converted_file_is_paired_by_the_keys():
    converted = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 20]> g (float[1, 4] x) => (float[1, 4] other, float[1, 4] wave) {
            other = Cos(x) wave = Sin(x) }"""
    )
    report = verify(Scaled(), torch.randn(1, 4), converted=converted)
    assert blamed(report) == [["sum_1"]]
    assert report.findings[0].message == "converted.onnx lacks the output total"
    assert {output.name for output in report.outputs if output.target == "onnxruntime"} == {"wave", "other"}
    assert all(output.agrees for output in report.outputs)


def test_the_opset_reaches_the_exporter_and_the_reproducer(tmp_path):
    module = nn.Sequential(nn.Tanh(), WRONG.module()).eval()
    report = verify(module, torch.linspace(0, 1, 16).reshape(1, 1, 4, 4), opset=17, repro=tmp_path)
    assert blamed(report) == [[WRONG.node]]
    assert "OPSET: int | None = 17" in (tmp_path / report.findings[0].reproducer / "repro.py").read_text()


def test_an_opset_that_the_exporter_silently_misses_is_an_error():
    (finding,) = verify(nn.AdaptiveAvgPool2d(1), torch.randn(1, 2, 3, 3), opset=13).findings
    assert (finding.severity, finding.nodes) == ("error", [])
    assert "could not reach opset 13, and left the model at opset 18" in finding.message


@pytest.mark.parametrize("option", [{"opset": 18}, {"dynamic_shapes": {}}])
def test_the_exporters_options_are_refused_where_nothing_is_exported(option, tmp_path):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 20]> g (float x) => (float y) { y = Sin(x) }')
    with pytest.raises(opblame.InputError, match=next(iter(option))):
        verify(model, **option)


class Stateful(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.n, self.last, self.log = body, 0, None, []
        self.options = types.SimpleNamespace(step=0)
        self.register_buffer("a", torch.zeros(4))
        self.register_buffer("b", torch.zeros(4))

    def forward(self, x, at):
        return self.body(self, x, at)


def streaming(self, x, at):
    y = x + self.a
    self.a.copy_(x * 2)
    return y + self.b.copy_(x * 3)


def assigning(self, x, at):
    self.a = self.a / 2 + x
    return self.a.sin()


def caching(self, x, at):
    self.a.index_copy_(0, at, x[:1])
    return self.a.sum()


def scratching(self, x, at):
    self.a[1:] = x[1:]
    return self.a.sin()


def unread(self, x, at):
    self.a.add_(1)
    return x.sin()


SAMPLE = torch.arange(1.0, 5), torch.tensor([2])


@pytest.mark.parametrize(
    ("body", "decomposed", "expected"),
    [
        (streaming, False, [(["a"], ["copy_"], True)]),
        (assigning, False, [(["a"], ["copy__default"], True)]),
        (assigning, True, [(["a"], ["add"], True)]),
        (caching, False, [(["a"], ["index_copy_"], True)]),
        (scratching, False, [(["a"], ["copy_"], False)]),
        (unread, False, []),
    ],
)
def test_the_buffers_that_a_later_call_reads(body, decomposed, expected, space, tmp_path):
    program = torch.export.export(Stateful(body), SAMPLE)
    capturing.save(program.run_decompositions({}) if decomposed else program, tmp_path / "model.pt2")
    loaded = Program(space, tmp_path / "model.pt2")
    feeds = space.store(loaded.example)
    assert [tuple(state.values()) for state in loaded.kept_state(feeds)] == expected


def counting(self, x, at):
    self.n += 1
    return x * self.n


def counting_within(self, x, at):
    self.options.step += 1
    return x * self.options.step


def warming_up(self, x, at):
    self.n += 1
    return x * (self.n > 100)


def differencing(self, x, at):
    last, self.last = self.last, x
    return x - (x if last is None else last)


def appending(self, x, at):
    self.log.append(1)
    return x * len(self.log)


def memoising(self, x, at):
    self.last = self.last or 3
    return x * self.last


@pytest.mark.filterwarnings("ignore:.*assigned during export")
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (counting, [(["n"], [], True)]),
        (counting_within, [(["options.step"], [], True)]),
        (warming_up, [(["n"], [], True)]),
        (differencing, [(["last"], [], True)]),
        (appending, [(["log"], [], True)]),
        (memoising, [(["last"], [], False)]),
        (streaming, []),
    ],
)
def test_the_attributes_that_a_later_call_reads(body, expected):
    module, program, (flat,) = captured(Stateful(body), [SAMPLE])
    run = original.Original(module, program)
    assert not isinstance(run(list(flat.values())), str)
    assert [tuple(state.values()) for state in run.kept_state(list(flat.values()))] == expected
    assert (module.n, module.last, module.log, module.options.step, module.a.any()) == (0, None, [], 0, False)


def test_frozen_state_fails_the_export():
    report = verify(Stateful(lambda *arguments: counting(*arguments) + streaming(*arguments)), SAMPLE)
    assert [(finding.severity, finding.stage, finding.nodes) for finding in report.findings] == [
        ("error", "export", ["copy_"]),
        ("error", "export", []),
    ], str(report)
    assert "writes n, which the export freezes" in report.findings[1].message


class Shifted(nn.Module):
    def forward(self, x):
        return x + 1


@pytest.mark.parametrize("size", [5, 300])
def test_both_ends_of_a_declared_range_are_tried(size):
    converted = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 20]> g (float[n] x) => (float[n] y) <int64 end = {{{size}}}> {{
            n = Size(x) other = Equal(n, end) inner = Not(other) one = Cast<to = 1>(inner) y = Add(x, one) }}"""
    )
    report = verify(Shifted(), torch.randn(9), dynamic_shapes=({0: Dim("n", min=5, max=300)},), converted=converted)
    assert [(finding.nodes, finding.sample.partition("=")[2]) for finding in report.findings] == [(["add"], str(size))]


def test_the_manuals_test_passes():
    page = (Path(__file__).parents[2] / "docs/how-to/test-with-pytest.md").read_text()
    exec(page.partition("```python")[2].partition("```")[0], names := {})
    names["test_the_export_is_right"]()
