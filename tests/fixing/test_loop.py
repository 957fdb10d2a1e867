"""What `fix` promises of its result, its files and its exit status."""

import json
import shlex
from pathlib import Path
from typing import get_args

import numpy as np
import onnx
import onnxruntime
import pytest

import opblame
from opblame.cli import main
from opblame.converters.process.stopping import Stop
from opblame.verifier.fixing import files
from opblame.verifier.fixing.loop import fix_files
from opblame.verifier.schema.fix import Attempt, Change, ChangeKind, Fix, GraphNode, Setback
from opblame.verifier.schema.options import Options
from opblame.views.fix import render
from tests.models import faulty_pair, healthy, normal, parse, planted, save


def fix(*words):
    return main(["fix", *map(str, words)])


def run(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)


def test_a_healthy_model_is_written_as_it_is(tmp_path, capsys):
    model = healthy(tmp_path)
    assert fix(model, "--target", "onnxruntime", "-o", tmp_path / "new" / "fixed.onnx") == 0
    assert (tmp_path / "new" / "fixed.onnx").read_bytes() == model.read_bytes()
    assert capsys.readouterr().out.startswith("PASS  healthy.onnx: no changes")


def test_the_result_is_right_keeps_the_rest_and_is_the_same_each_time(tmp_path, capsys):
    text = "g (float[batch,64] x) => (float[batch,64] y) { m = MatMul(x, w) squash = Softsign(m) y = Sin(squash) }"
    model = parse(text, w=normal(64, 64) / 8)
    model.producer_name, model.doc_string, model.model_version = "ours", "Read me", 7
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    path = save(tmp_path, "model.onnx", model)
    for name in ("one", "two"):
        assert (
            fix(path, "--target", "planted", "-o", tmp_path / name / "fixed.onnx", "--json", tmp_path / "fix.json") == 0
        )
    assert (tmp_path / "one/fixed.onnx").read_bytes() == (tmp_path / "two/fixed.onnx").read_bytes()
    assert "  Softsign at squash: " in capsys.readouterr().out

    fixed = onnx.load(tmp_path / "one/fixed.onnx")
    onnx.checker.check_model(fixed, full_check=True)
    assert "Softsign" not in [node.op_type for node in fixed.graph.node]
    assert (fixed.graph.node[0], fixed.graph.node[-1]) == (model.graph.node[0], model.graph.node[-1])
    x = normal(9, 64)
    np.testing.assert_allclose(run(tmp_path / "one/fixed.onnx", x=x)[0], run(path, x=x)[0], atol=1e-6)
    for each in (fixed, model):
        del each.graph.node[:], each.graph.initializer[1:]
    assert fixed == model

    result = Fix.model_validate_json((tmp_path / "fix.json").read_text())
    (change,) = result.changes
    assert (change.kind, change.nodes, change.targets) == ("op", ["squash"], ["planted"])
    assert [node.op for node in change.before] == ["Softsign"]
    assert change.after[-1].outputs == ["squash"]
    assert (result.before.verdict, result.after.verdict, result.unseen.verdict) == ("fail", "pass", "pass")
    assert result.unseen.seed != result.after.seed


def test_a_fault_that_remains_leaves_only_a_partial_file(tmp_path, capsys):
    text = "g (float[n,4] x) => (float[n,4] y) { s = Softsign(x) refused = Atan(s) y = Neg(refused) }"
    model, output = save(tmp_path, "model.onnx", parse(text)), tmp_path / "fixed.onnx"
    assert fix(model, "--target", "planted", "-o", output, "--json", tmp_path / "fix.json") == 1
    assert not output.exists()
    assert [node.op_type for node in onnx.load(tmp_path / "fixed.partial.onnx").graph.node].count("Softsign") == 0
    said = capsys.readouterr().out
    assert all(words in said for words in ("NOT FIXED", "Atan at refused", "What was tried", "fixed.partial.onnx"))
    assert {each["setback"] for each in json.loads((tmp_path / "fix.json").read_text())["attempts"]} == {"refused"}


def test_what_can_not_be_checked_is_not_written(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = local.Unknown(x) }")
    result = opblame.fix(
        parse("g (float[0] x) => (float[0] y) { y = Sin(x) }"), None, "onnxruntime", output=tmp_path / "a.onnx"
    )
    assert (result.verdict, result.files, list(tmp_path.iterdir())) == ("incomplete", [], [])
    assert opblame.fix(model, None, "onnxruntime", output=tmp_path / "a.onnx").verdict != "pass"


def test_a_fault_that_only_unseen_inputs_show_is_mended_too(tmp_path):
    model = parse("g (float[n] x) => (float[n] y) { s = Sin(x) y = Add(s, x) }")
    converted = parse("g (float[n] x) => (float[n] y) { s = Sin(x) r = Relu(s) y = Add(r, x) }")
    result = opblame.fix(model, np.float32([1, 2]), "onnxruntime", converted=converted, output=tmp_path / "fixed.onnx")
    assert (result.before.verdict, result.verdict, len(result.changes)) == ("pass", "pass", 1)
    np.testing.assert_allclose(run(tmp_path / "fixed.onnx", x=np.float32([-1]))[0], np.sin(-1) - 1, rtol=1e-6)


@pytest.mark.parametrize("victim", ["model", "link", "converted", "inputs", "weights", "partial"])
def test_inputs_are_never_overwritten(tmp_path, victim, capsys):
    model, converted = faulty_pair(tmp_path)
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="w.onnx.data", size_threshold=0)
    converted = converted.rename(tmp_path / "c.partial.onnx")
    np.save(inputs := tmp_path / "x.npy", normal(2, 8))
    (link := tmp_path / "link.onnx").symlink_to(model)
    outputs = {"model": model, "link": link, "converted": converted, "inputs": inputs}
    output = (outputs | {"weights": tmp_path / "w.onnx", "partial": tmp_path / "c.onnx"})[victim]
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert fix(model, "--converted", converted, "--inputs", inputs, "-o", output) == 2
    assert fix(model, "--converted", converted, "-o", tmp_path / "new.onnx", "--json", model) == 2
    assert "would be overwritten" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("most", [2**30, 0])
def test_external_data_is_carried_over(tmp_path, monkeypatch, most):
    monkeypatch.setattr(files, "MOST_INLINE_BYTES", most)
    model = parse("g (float[n,32] x) => (float[n,32] y) { m = MatMul(x, w) y = Softsign(m) }", w=normal(32, 32))
    (tmp_path / "in").mkdir()
    onnx.save(model, path := tmp_path / "in" / "model.onnx", save_as_external_data=True, location="weights")
    expected = run(path, x=normal(2, 32))[0]
    results = [
        opblame.fix(path, normal(2, 32), name, output=tmp_path / f"{name}.onnx") for name in ("onnxruntime", "planted")
    ]
    (tmp_path / "in" / "weights").unlink()
    for result in results:
        assert len(result.files) == (1 if most else 2)
        np.testing.assert_allclose(run(result.files[0], x=normal(2, 32))[0], expected, atol=1e-6)


def test_a_failing_verify_ends_with_a_command_that_mends_it(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = planted(tmp_path).rename("my model.onnx")
    assert main(["verify", str(model), "--target", "planted", "--seed", "3"]) == 1
    _, *words = shlex.split(capsys.readouterr().out.splitlines()[-1].partition(": ")[2])
    assert words == ["fix", "my model.onnx", "--target", "planted", "--seed", "3", "-o", "my model.fixed.onnx"]
    assert main(words) == 0


def test_a_target_that_takes_no_onnx_is_refused(tmp_path):
    with pytest.raises(opblame.InputError):
        opblame.fix(healthy(tmp_path), None, "torch-cuda", output=tmp_path / "fixed.onnx")


def test_the_reference_explains_every_key():
    page = (Path(__file__).parents[2] / "docs/reference/fix.md").read_text()
    keys = [key for model in (Fix, Change, Attempt, GraphNode) for key in model.model_fields]
    assert [word for word in (*keys, *get_args(ChangeKind), *get_args(Setback)) if f"`{word}`" not in page] == []


def test_a_model_that_takes_no_generated_inputs_is_proved_on_varied_ones(tmp_path):
    text = "g (float[4] x, int64[2] s) => (float[2,2] y) { d = Sub(s, k) r = Reshape(x, d) y = Softsign(r) }"
    model = parse(text, k=np.int64([40, 50]))
    inputs = {"x": np.float32([1000.5, 2000, 3000, 4000]), "s": np.int64([42, 52])}
    result = opblame.fix(model, inputs, "planted", output=tmp_path / "fixed.onnx")
    assert result.verdict == "pass", str(result)
    assert result.unseen.samples[0].name == "given inputs, varied"


@pytest.mark.parametrize(
    ("guard", "edge"),
    [
        ("a = Min(x, top)", 1e6),
        ("n = IsNaN(x) a = Where(n, top, x)", np.nan),
        ("n = IsInf(x) a = Where(n, top, x)", np.inf),
    ],
)
def test_a_guard_that_the_converter_lost_is_put_back(tmp_path, guard, edge):
    model, converted = (
        parse(f"g (float[n] x) => (float[n] y) {{ {first} y = Neg(a) }}", top=np.float32(6e4))
        for first in (guard, "a = Identity(x)")
    )
    result = opblame.fix(model, normal(4), "onnxruntime", converted=converted, output=tmp_path / "fixed.onnx")
    assert (result.before.verdict, result.verdict, result.unseen.findings) == ("pass", "pass", [])
    assert run(tmp_path / "fixed.onnx", x=np.float32([edge]))[0] == -6e4


@pytest.mark.slow
def test_with_edges_a_targets_warning_is_mended_too(tmp_path):
    model = parse("g (float[n] x) => (float[n] y) { s = Softplus(x) y = Log(s) }")
    plain, edged = (
        opblame.fix(model, normal(4), "openvino", output=tmp_path / "fixed.onnx", edges=edges)
        for edges in (False, True)
    )
    assert (plain.verdict, plain.changes, {each.caveat for each in plain.unseen.findings}) == ("pass", [], {"probe"})
    assert (edged.verdict, edged.changes[0].nodes) == ("pass", ["s"])
    verdicts = [opblame.verify(each, np.float32([-30]), "openvino").verdict for each in (model, edged.files[0])]
    assert verdicts == ["fail", "pass"]


def test_generated_inputs_settle_what_the_given_ones_leave_empty(tmp_path):
    model = parse("g (float[n] x) => (float[n] y) { y = Softsign(x) }")
    result = opblame.fix(model, np.float32([]), "planted", output=tmp_path / "fixed.onnx")
    assert (result.before.verdict, result.verdict, len(result.changes)) == ("incomplete", "pass", 1)


def test_unseen_inputs_that_give_only_empty_outputs_prove_nothing(tmp_path):
    text = "g (float[n] x) => (float[k] y) { c = Greater(x, far) k = Compress(x, c) y = Softsign(k) }"
    model = parse(
        text.replace("c = Greater(x, far)", "s = Mul(x, x) t = Sqrt(s) c = Greater(t, far)"), far=np.float32(5e3)
    )
    result = opblame.fix(model, np.float32([1e4 + 0.5, 2e4]), "planted", output=tmp_path / "fixed.onnx")
    assert (result.verdict, result.unseen.samples[0].name) == ("pass", "given inputs, varied")


@pytest.mark.parametrize(
    ("moment", "verdict", "written"),
    [("Loading", "incomplete", []), ("Trying", "fail", []), ("Checking inputs", "incomplete", ["fixed.partial.onnx"])],
)
def test_a_repair_that_is_stopped_never_passes(tmp_path, moment, verdict, written):
    stop, model = Stop(), planted(tmp_path)

    def progress(message):
        if message.startswith(moment):
            stop.request("a test")

    result = fix_files(
        model, Options(targets=["planted"]), tmp_path / "out" / "fixed.onnx", progress=progress, stop=stop
    )
    assert (result.verdict, [path.name for path in tmp_path.glob("out/*")]) == (verdict, written)
    assert "stopped by a test" in render(result)
