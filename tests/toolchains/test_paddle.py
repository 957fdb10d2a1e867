"""Paddle inference models, with the real Paddle and Paddle2ONNX."""

import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

import opblame
from opblame.converters.toolchains import named
from tests.service.deployment import Deployment
from tests.verifier.checks import blamed, statuses, verify

pytestmark = pytest.mark.toolchain

RANDOM = np.random.default_rng(0)
SAMPLER_INPUTS = {"x": RANDOM.normal(size=(8, 8)).astype(np.float32), "index": RANDOM.integers(8, size=(8, 4))}


@pytest.fixture(scope="module")
def saved(tmp_path_factory, toolchains):
    folder = tmp_path_factory.mktemp("paddle")
    subprocess.run([named("paddle").python, Path(__file__).with_name("paddle_models.py"), folder], check=True)
    return folder


def test_index_sample_passes_on_generated_inputs(saved):
    report = opblame.verify(saved / "sampler", targets=["onnxruntime", "tensorrt-network"])
    assert (report.verdict, report.model.format, report.model.name) == ("pass", "paddle", "model.json")
    for target in ("onnx", "onnxruntime", "tensorrt-network"):
        assert statuses(report, target)["pd_op.index_sample.0"] == "agrees"
    generated = [sample for sample in report.samples if sample.origin == "generated"]
    assert len({sample.tensors["index"] for sample in generated}) > 1
    assert not any(sample.rejected for sample in generated)
    assert "paddle2onnx@paddle" in report.environment


def test_a_tampered_conversion_is_blamed_on_each_op_that_was_changed(saved):
    model = onnx.load(saved / "sampler.onnx")
    for node in model.graph.node:
        if node.op_type == "GatherElements":
            node.attribute[0].i = 0
        if node.op_type == "Tanh":
            node.op_type = "Sigmoid"
    report = verify(saved / "sampler" / "model", SAMPLER_INPUTS, converted=model)
    assert blamed(report) == [["pd_op.tanh.0"], ["pd_op.index_sample.0"]]
    assert report.findings[1].ops == ["pd_op.index_sample"]


def test_every_fault_of_the_converter_is_named_in_one_run(saved, tmp_path):
    inputs = {"x": RANDOM.normal(0.5, size=(3, 5, 4)).astype(np.float32), "lengths": np.array([5, 3, 2])}
    report = verify(saved / "faulty" / "model.json", inputs, repro=tmp_path / "repro")
    found = {finding.nodes[0]: finding for finding in report.findings}
    assert blamed(report) == [["pd_op.lgamma.0"], ["pd_op.rnn.0"], ["pd_op.gelu.0"]]
    assert (found["pd_op.lgamma.0"].kind, found["pd_op.rnn.0"].module) == ("unsupported", "GRU")
    untaken = [gap for target in report.targets for gap in target.gaps if gap.reason == "untaken"]
    assert any("the else_branch of pd_op.if.0" in str(gap) for gap in untaken)

    (tmp_path / "onnxruntime").symlink_to(Path(find_spec("onnxruntime").origin).parent)
    done = subprocess.run(
        [named("paddle").python, tmp_path / "repro" / found["pd_op.rnn.0"].reproducer / "repro.py"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "expected float32[5, 3, 4]" in done.stdout


def test_the_old_format_is_checked_at_a_lower_precision(saved):
    report = verify(saved / "old", RANDOM.normal(size=(2, 6)).astype(np.float32), precision="fp16")
    assert (report.verdict, report.precision) == ("pass", "fp16")
    assert statuses(report, "onnx")["pd_op.softmax.0"] == "agrees"


@pytest.mark.parametrize(("kept", "cause"), [(0, "is not beside it"), (100, "truncated")])
def test_weights_that_are_missing_or_cut_short_are_refused(saved, tmp_path, kept, cause):
    if kept:
        (tmp_path / "model.pdiparams").write_bytes((saved / "sampler" / "model.pdiparams").read_bytes()[:kept])
    with pytest.raises(opblame.InputError, match=cause):
        verify(shutil.copy(saved / "sampler" / "model.json", tmp_path))


def test_a_submitted_model_takes_its_weights_along(saved, tmp_path, toolchains):
    np.savez(tmp_path / "inputs.npz", **SAMPLER_INPUTS)
    (tmp_path / "opblame.toml").write_text(
        f'targets = "onnxruntime"\n[[models]]\npath = "{saved}/sampler"\ninputs = "inputs.npz"\n'
    )
    with Deployment(tmp_path, {"OPBLAME_TOOLCHAINS": str(toolchains)}) as deployment:
        deployment.serve()
        done = deployment.command("submit")
    assert (done.returncode, done.stdout[:4]) == (0, "PASS"), done.stdout + done.stderr
