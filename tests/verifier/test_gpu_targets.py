"""The targets that need a GPU. Only the tests with the gpu mark say anything about one."""

from dataclasses import replace

import pytest
import torch

from opblame.cli import main
from opblame.converters import ort_cuda
from opblame.converters.specs import SPECS
from opblame.verifier.pipeline import verify_files
from opblame.verifier.schema.options import Options
from tests import models
from tests.gpu import TorchCuda, require_gpu
from tests.models import normal, parse
from tests.upstream.runtimes import CASES, INTEGERS, TWO_FUSIONS, trilu
from tests.verifier.checks import assert_reproduces, blamed, statuses, verify
from tests.verifier.test_converted import IMAGES, network
from tests.verifier.test_export import Small

PARSER_CASES = {name: case for name, case in CASES.items() if case.target == "tensorrt-network"}


def test_a_fault_is_the_parsers_only_if_the_network_has_it(tmp_path, monkeypatch):
    """Other backends stand in for the engine, so this shows our reasoning and nothing about TensorRT's kernels."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(SPECS, "tensorrt", replace(SPECS["tensorrt"], backend="tensorrt.network"))
    report = verify(trilu(tmp_path), {"x": normal(4, 4)}, "tensorrt")
    assert [(finding.nodes, finding.stage) for finding in report.findings] == [(["mask"], "convert")]
    assert verify(network(), IMAGES, "tensorrt").targets[0].builds == 2

    monkeypatch.setitem(SPECS, "tensorrt", replace(SPECS["tensorrt"], backend="ort"))
    report = verify(parse(TWO_FUSIONS.replace("c = Clip(r, lo, hi)", "c = Abs(r)")), INTEGERS, "tensorrt")
    assert [(finding.nodes, finding.stage) for finding in report.findings] == [(["d", "m"], "optimize")]


@pytest.mark.gpu
@pytest.mark.parametrize("case", PARSER_CASES.values(), ids=PARSER_CASES)
def test_the_engine_has_the_parsers_faults(case, tmp_path):
    require_gpu()
    (finding,) = verify(parse(case.graph, 22, **case.weights), case.inputs, "tensorrt", repro=tmp_path).findings
    assert (finding.nodes, finding.stage) == (case.nodes, "convert")
    assert_reproduces(tmp_path, finding)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
def test_a_healthy_model_passes_and_its_engine_is_saved(precision, tmp_path):
    require_gpu()
    model, options = models.save(tmp_path, "model.onnx", network()), Options(targets=["tensorrt"], precision=precision)
    report = verify_files(model, options, inputs=[IMAGES], save_engine=tmp_path / "model.plan")
    assert (report.verdict, blamed(report)) == ("pass", [])
    assert (tmp_path / "model.plan").stat().st_size


@pytest.mark.gpu
def test_onnxruntime_on_cuda_does_not_pass_what_ran_on_the_cpu():
    require_gpu(ort_cuda)
    assert verify(network(), IMAGES, "onnxruntime-cuda").verdict == "pass"
    report = verify(
        parse("g (float[2,2] x) => (float y) { t = Tanh(x) y = Det(t) }"), {"x": normal(2, 2)}, "onnxruntime-cuda"
    )
    assert (report.verdict, statuses(report, "onnxruntime-cuda")) == ("incomplete", {"t": "agrees", "y": "not_checked"})


@pytest.mark.gpu
def test_a_healthy_program_passes_on_cuda():
    require_gpu(TorchCuda)
    assert verify(Small(), (torch.from_numpy(normal(2, 4)),), "torch-cuda").verdict == "pass"


@pytest.mark.gpu
def test_the_gpu_suite_finds_nothing_amiss(tmp_path):
    require_gpu()
    assert main(["doctor", "--full", str(tmp_path / "doctor.json")]) != 1
