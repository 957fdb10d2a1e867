"""What a GPU asks of the child processes. Only the tests with the gpu mark say anything about one."""

import runpy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from opblame.converters import ort_cuda
from opblame.converters.backend import RefusedError, Result, UnavailableError
from opblame.converters.process import tensors
from opblame.converters.process.host import Host
from opblame.converters.process.runtime import Runtime
from opblame.converters.specs import SPECS
from opblame.verifier.repro import scripts
from tests import models
from tests.gpu import TorchCuda, require_gpu
from tests.models import normal
from tests.verifier.checks import verify

# A model's name says where it fails. Each run gives the number of its process.
PLUGIN = """
import os

GPU = {gpu}
built = []

def describe():
    return {{}}

def build(model, inputs):
    if model.name == "build":
        raise RuntimeError("refused")
    if model.name == "memory":
        raise MemoryError
    if model.name == "large" and built:
        raise MemoryError
    built.append(model)
    if model.name == "assertion":
        import torch

        torch.ones(2, device="cuda")[torch.tensor([5], device="cuda")].item()

    def run(inputs):
        if model.name == "run":
            raise RuntimeError("an illegal memory access was encountered")
        return {{"process": os.getpid()}}

    return run
"""


def is_restarted(folder, monkeypatch, failure, gpu):
    (folder / "numbered.py").write_text(PLUGIN.format(gpu=gpu))
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("PYTHONPATH", folder.name, prepend=":")  # Relative, though a child starts in another folder.
    runtime = Runtime(replace(SPECS["onnxruntime"], plugin="numbered"), folder)
    try:
        before, _, after = (runtime.run(folder / name, {}, 120, 0, False, {}) for name in ("good", failure, "good"))
        return before.outputs["process"].array() != after.outputs["process"].array()
    finally:
        runtime.child.close()


@pytest.mark.parametrize(
    ("failure", "gpu", "restarted"),
    [("run", True, True), ("memory", True, True), ("build", True, False), ("run", False, False)],
)
def test_a_child_that_may_have_spoilt_its_gpu_is_replaced(failure, gpu, restarted, tmp_path, monkeypatch):
    assert is_restarted(tmp_path, monkeypatch, failure, gpu) == restarted


def test_kept_builds_give_way_when_the_gpu_is_full(tmp_path, monkeypatch):
    (tmp_path / "numbered.py").write_text(PLUGIN.format(gpu=True))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    runtime = Runtime(replace(SPECS["onnxruntime"], plugin="numbered"), tmp_path)
    try:
        runs = [runtime.run(tmp_path / name, {}, 120, 0, True, {}) for name in ("good", "large", "memory")]
    finally:
        runtime.child.close()
    assert [bool(run.unavailable) for run in runs] == [False, False, True]


@pytest.mark.gpu
def test_the_driver_tells_of_a_build_that_spoilt_the_gpu(tmp_path, monkeypatch):
    require_gpu(TorchCuda)
    assert is_restarted(tmp_path, monkeypatch, "assertion", gpu=True)


def test_a_kept_build_is_not_reused_for_values_that_it_does_not_accept(tmp_path):
    def build(model, built_for, settings):
        def program(feeds):
            return Result({})

        program.accepts = lambda feeds: np.array_equal(feeds["pads"], built_for["pads"])
        return program

    host = Host(SimpleNamespace(build=build), tmp_path)
    stored = [tensors.to_json(tensors.store(tmp_path, {"pads": np.full(10, pad)})) for pad in (1, 1, 2)]
    assert [host.run("model", feeds, {}, 0, keep=True)["built"] for feeds in stored] == [True, False, True]


@pytest.mark.parametrize(
    ("message", "raised"),
    [
        ("Failed to allocate memory for requested buffer of size 1024", UnavailableError),
        ("libcudnn.so.9: cannot open shared object file: No such file or directory", UnavailableError),
        ("Could not find an implementation for Det(22)", RefusedError),
    ],
)
def test_what_the_machine_lacks_is_no_refusal_of_cuda(message, raised):
    with pytest.raises(raised), ort_cuda.sparing_the_model():
        raise RefusedError(message)


def test_a_reproducer_keeps_tf32(tmp_path):
    model = models.parse("g (float[4] x) => (float[4] wrong) { wrong = Tanh(x) }")
    report = verify(model, {"x": normal(4)}, "planted", precision="tf32", repro=tmp_path)
    assert "SETTINGS = {'tf32': True}" in (tmp_path / report.findings[0].reproducer / "repro.py").read_text()


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_reproducer_for_cuda_does_not_run_on_the_cpu(tmp_path):
    if ort_cuda.CUDA in ort_cuda.onnxruntime.get_available_providers():
        pytest.skip("needs a GPU to be absent")
    models.save(tmp_path, "model.onnx", models.parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    scripts.render(tmp_path, spec=SPECS["onnxruntime-cuda"], outputs=[], inputs=[], settings={}, containers=False)
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(tmp_path / "repro.py")["run"]({"x": normal(2)})
