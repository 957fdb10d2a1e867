"""`doctor --full`, and the self-check of the targets that take a program. No test here runs on a GPU."""

import json
from functools import partial
from pathlib import Path

import pytest

from opblame.cli import main
from opblame.converters.process import launching
from opblame.converters.tensorrt.gpu import has_gpu
from opblame.verifier import gpu_suite
from opblame.verifier.execution import self_check, targets
from opblame.verifier.execution.workspace import Workspace
from tests.tensorrt import stand_in


@pytest.fixture(autouse=True)
def one_target(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "available", lambda: ["tensorrt"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("OPBLAME_SANDBOX", "none")  # It would hide the stand-in.
    monkeypatch.chdir(tmp_path)


def written():
    return json.loads(Path("opblame-doctor.json").read_text())


def test_with_no_gpu_the_file_says_so():
    if has_gpu():
        pytest.skip("needs a GPU to be absent")
    assert main(["doctor", "--full"]) == 3
    assert [(each["result"], each["detail"]) for each in written()["checks"]] == [
        ("skipped", "this machine shows no NVIDIA GPU")
    ]


def test_a_broken_gpu_fails_the_suite(monkeypatch):
    monkeypatch.setattr(launching, "CHILD", Path(stand_in.__file__))
    monkeypatch.setenv("STAND_IN", "wrong")
    assert main(["doctor", "--full"]) == 1
    assert self_check.HEALTH in written()["checks"][0]["detail"]


def test_the_suite_ends_in_time_whatever_hangs(monkeypatch):
    monkeypatch.setattr(gpu_suite, "GRACE_SECONDS", 0)
    monkeypatch.setattr(targets, "survey", lambda **_: gpu_suite.time.sleep(600))
    report = gpu_suite.run_suite(print, lambda _: None, seconds=1)
    assert (report.result, report.checks[0].detail) == ("skipped", "the time ran out")


@pytest.mark.slow
def test_the_whole_suite_on_the_stand_in(monkeypatch):
    """The stand-in runs ONNX Runtime, which gets Trilu right where TensorRT does not. The suite must notice."""
    cases = [case for case in gpu_suite.node_cases() if case.label.name in ("test_relu", "test_add", "test_triu")]
    monkeypatch.setattr(launching, "CHILD", Path(stand_in.__file__))
    monkeypatch.setattr(gpu_suite, "node_cases", lambda: cases)
    monkeypatch.setattr(gpu_suite, "PRECISIONS", ("fp32", "tf32"))
    assert main(["doctor", "--full"]) == 1
    report = written()
    assert [each["name"] for each in report["checks"] if each["result"] != "pass"] == ["the parser's Trilu is blamed"]
    assert {"Conv", "Softmax", "Gemm"} <= {each["op"] for each in report["margins"] if each["share"] < 1}
    assert (report["evaluator"][0]["compared"], list(report["evaluator"][0]["differences"])) == (3, ["test_triu"])


@pytest.mark.parametrize(("gpu", "problem"), [(False, ""), (True, "finds no CUDA GPU")])
def test_pytorch_runs_the_models_of_the_self_check(gpu, problem):
    if gpu and has_gpu():
        pytest.skip("needs a GPU to be absent")
    with Workspace({}) as space:
        child = space.child("opblame.converters.pytorch.controls", "controls", confined=False)
        said = self_check.judge(space, partial(self_check.on_program, space, child, gpu))
    assert (problem in said, bool(said)) == (True, gpu)
