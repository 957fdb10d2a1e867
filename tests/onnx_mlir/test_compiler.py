"""A real onnx-mlir. A test of one of its faults goes when a release mends that."""

import os
import sys

import numpy as np
import onnx
import pytest

import opblame
from opblame.cli import main
from opblame.converters import onnx_mlir
from opblame.converters.installs import ONNX_MLIR
from opblame.verifier.graph.onnx_names import respell
from tests.models import healthy, normal, parse, save
from tests.service.deployment import Deployment
from tests.verifier.checks import assert_reproduces, blamed, statuses, verify

pytestmark = pytest.mark.onnx_mlir

TARGET = "onnx-mlir"
SPOILER = """#!{python}
import os, sys
*flags, model = sys.argv[1:]
if "-O3" in flags:
    spoilt = open(model, "rb").read().replace(b'"\\x04Tanh', b'"\\x04Sinh')
    os.unlink(model)
    open(model, "wb").write(spoilt)
os.execv({program!r}, [{program!r}, *flags, model])
"""


@pytest.fixture(scope="module", autouse=True)
def compiler():
    return onnx_mlir.describe()


def recurrent(op, gates):
    text = f"""g (float[4, 3, 2] x, int32[3] lengths, float[1, 3, 5] h) => (float[4, 1, 3, 5] y) {{
        before = Tanh(x)
        cell = {op}<hidden_size = 5>(before, w, r, , lengths, h)
        y = Neg(cell)
    }}"""
    model = parse(text, w=normal(1, 5 * gates, 2), r=normal(1, 5 * gates, 5, seed=1))
    return model, {"x": normal(4, 3, 2), "lengths": np.int32([4, 2, 1]), "h": normal(1, 3, 5)}


def test_a_healthy_model_passes_with_every_op_compared(tmp_path, compiler):
    report = verify(healthy(tmp_path), target=TARGET)
    assert (report.verdict, report.findings) == ("pass", [])
    assert set(statuses(report, TARGET).values()) == {"agrees"}
    assert report.targets[-1].version == compiler["onnx-mlir"]


@pytest.mark.parametrize(("op", "gates", "kind"), [("GRU", 3, "values"), ("LSTM", 4, "values"), ("RNN", 1, "crash")])
def test_a_recurrent_op_with_lengths_is_named_reproduced_and_fixed(tmp_path, op, gates, kind):
    model, inputs = recurrent(op, gates)
    path = save(tmp_path, "model.onnx", model)
    [finding] = verify(path, inputs, TARGET, repro=tmp_path).findings
    assert (finding.severity, finding.nodes, finding.kind) == ("error", ["cell"], kind)
    assert finding.stage != "optimize"
    assert_reproduces(tmp_path, finding)

    np.savez(tmp_path / "inputs.npz", **inputs)
    fixed = tmp_path / "fixed.onnx"
    assert (
        main(["fix", str(path), f"--inputs={tmp_path / 'inputs.npz'}", f"--target={TARGET}", f"--output={fixed}"]) == 0
    )
    assert verify(fixed, inputs, TARGET).verdict == "pass"


def test_each_refused_op_is_named_and_the_rest_is_checked():
    text = """g (float[2, 3, 3] x) => (float[2] y, float[2, 3, 3] z) {
        before = Tanh(x)
        y = Det(before)
        z = com.microsoft.QuickGelu(before)
    }"""
    report = verify(parse(text), {"x": normal(2, 3, 3)}, TARGET)
    assert sorted(blamed(report)) == [["y"], ["z"]]
    assert statuses(report, TARGET)["before"] == "agrees"


def named(old, new):
    model = parse("g (float[3] x) => (float[3] y) { inner = Tanh(x) y = Neg(inner) }")
    respell(model, lambda name: new if name == old else name)
    return model


@pytest.mark.parametrize("name", ['say "hi"', "back\\slash", "at@sign", "100%s\né"])
def test_an_inner_name_does_no_harm_where_a_cut_makes_it_an_input(name):
    report = verify(named("inner", name), {"x": normal(3)}, TARGET)
    assert (report.verdict, set(statuses(report, TARGET).values())) == ("pass", {"agrees"})


def test_a_name_that_aborts_the_users_own_build_fails_and_blames_no_op(tmp_path):
    report = verify(named("x", 'say "hi"'), {'say "hi"': normal(3)}, TARGET, repro=tmp_path)
    assert blamed(report) == [[]]
    assert "Rename the input" in report.findings[0].message
    assert_reproduces(tmp_path, report.findings[0])


def test_a_path_that_is_built_again_runs_the_new_model(tmp_path):
    feeds = {"x": np.float32([1, -2])}
    models = (parse(f"g (float[2] x) => (float[2] y) {{ y = {op}(x) }}") for op in ("Neg", "Abs"))
    programs = [onnx_mlir.build(save(tmp_path, "same.onnx", model), feeds, {}) for model in models]
    assert [program(feeds).outputs["y"].tolist() for program in programs] == [[-1, 2], [1, 2]]


def test_float16_is_right_with_no_other_runtime_in_the_process():
    text = "g (float[5] x) => (float16[5] half, float[5] y) { half = Cast<to = 10>(x) y = Cast<to = 1>(half) }"
    report = verify(parse(text), {"x": normal(5)}, TARGET)
    assert (report.verdict, report.findings) == ("pass", [])


def test_scalars_booleans_strings_and_unused_inputs_keep_their_places():
    text = """g (int64 unused, bool[2] b, string[2] s, double x) => (bool[2] n, bool[2] e, string[2] t, double y) {
        n = Not(b) t = Identity(s) e = Equal(s, t) y = Neg(x)
    }"""
    inputs = {"unused": np.int64(1), "b": np.array([True, False]), "s": np.array(["é", ""]), "x": np.float64(2)}
    report = verify(parse(text, 19), inputs, TARGET)
    assert (report.verdict, report.findings) == ("pass", [])


def test_external_weights_are_read_in_the_sandbox_and_flags_beside_them_are_not(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "omconfig.json").write_text('{"compile_options": ["--no-such-flag"]}')
    model = parse("g (float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights/w.bin")
    assert verify(tmp_path / "model.onnx", {"x": normal(2, 64)}, TARGET).verdict == "pass"


def test_two_installs_meet_and_a_fault_that_only_o3_has_is_of_the_optimiser(tmp_path, monkeypatch):
    """The second is the real one, behind a script that turns Tanh into Sinh at -O3."""
    monkeypatch.setenv("OPBLAME_TOOLCHAINS", str(tmp_path / "toolchains"))
    (spoiler := tmp_path / "onnx-mlir").write_text(SPOILER.format(python=sys.executable, program=str(ONNX_MLIR.find())))
    spoiler.chmod(0o755)
    assert main(["toolchain", "add", "spoilt", "--onnx-mlir", str(spoiler)]) == 0
    path = save(tmp_path, "model.onnx", named("", ""))
    report = opblame.verify(path, {"x": normal(3)}, [TARGET, f"{TARGET}@spoilt"])
    [finding] = report.findings
    assert (finding.target, finding.nodes, finding.stage) == (f"{TARGET}@spoilt", ["inner"], "optimize")
    assert finding.remedy == "compile with -O0"
    assert report.upgrades[0].broke == [finding.fingerprint]


@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"])
def test_a_worker_runs_it_in_its_sandbox(tmp_path, sandbox):
    model, _ = recurrent("RNN", 1)
    with Deployment(tmp_path, {"OPBLAME_TOOLCHAINS": os.environ["OPBLAME_TOOLCHAINS"]}) as deployment:
        deployment.serve(sandbox=sandbox)
        assert deployment.report(deployment.upload(healthy(tmp_path), target=TARGET))["verdict"] == "pass"
        report = deployment.report(deployment.upload(save(tmp_path, "rnn.onnx", model), target=TARGET))
    assert [finding["nodes"] for finding in report["findings"] if finding["severity"] == "error"] == [["cell"]]
