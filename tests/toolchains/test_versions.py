"""Two real releases of ONNX Runtime. 1.22 zeroes a sequence of length 0, which ReverseSequence must leave as it is."""

import json

import numpy as np
import pytest

import opblame
from opblame.cli import main
from tests.models import normal, parse, save
from tests.service.deployment import Deployment
from tests.service.waiting import wait_for
from tests.verifier.checks import blamed, statuses

pytestmark = pytest.mark.toolchain

OLD, NEW = "onnxruntime@ort-old", "onnxruntime"
BOTH = ["--target", NEW, "--target", OLD]
INPUTS = {"x": normal(3, 4), "lengths": np.array([0, 2, 4])}
TEXT = """backwards (float[3, 4] x, int64[3] lengths) => (float[3, 4] y) {
    squashed = Tanh(x)
    reverse = ReverseSequence<batch_axis = 0, time_axis = 1>(squashed, lengths)
    y = Softmax(reverse)
}"""


@pytest.fixture
def files(tmp_path):
    np.savez(tmp_path / "inputs.npz", **INPUTS)
    return [str(save(tmp_path, "model.onnx", parse(TEXT))), "--inputs", str(tmp_path / "inputs.npz")]


def assert_mended(report):
    [finding] = report["findings"]
    assert (finding["target"], finding["nodes"], finding["stage"]) == (OLD, ["reverse"], "execute")
    changes = {"broke": [], "mended": [finding["fingerprint"]], "not_compared": []}
    assert report["upgrades"] == [{"before": OLD, "after": NEW, **changes}]
    assert report["environment"][OLD] == "1.22.0" != report["environment"][NEW]


def test_one_run_shows_what_a_release_mended(files, tmp_path, capsys):
    views = {view: tmp_path / view for view in ("json", "html", "markdown")}
    assert main(["verify", *files, *BOTH, *(f"--{view}={path}" for view, path in views.items())]) == 1
    assert_mended(json.loads(views["json"].read_text()))
    for text in (capsys.readouterr().out, views["html"].read_text(), views["markdown"].read_text()):
        assert "From onnxruntime@ort-old (1.22.0) to onnxruntime (" in text
        assert "mended" in text


def test_a_file_that_is_too_new_blames_no_op():
    report = opblame.verify(parse(TEXT, opset=25), INPUTS, [OLD, NEW])
    assert blamed(report) == [[]]
    assert "opset" in report.findings[0].message
    assert set(statuses(report, OLD).values()) == {"not_checked"}


@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"])
def test_a_worker_announces_a_toolchain_and_runs_it_in_its_sandbox(files, tmp_path, toolchains, sandbox, monkeypatch):
    monkeypatch.setenv("OPBLAME_TOOLCHAINS", str(tmp_path / "toolchains"))
    python = json.loads((toolchains / "ort-old/toolchain.json").read_text())["python"]
    assert main(["toolchain", "add", "ort-old", "--python", python]) == 0
    with Deployment(tmp_path, {}) as service:
        service.serve("--no-worker")
        early = service.command("submit", *files, *BOTH)
        assert (early.returncode, "No worker has announced" in early.stderr) == (2, True)

        service.worker(toolchains=tmp_path / "toolchains", sandbox=sandbox)
        [worker] = wait_for(service.workers, "the worker")
        assert worker["versions"][OLD] == "1.22.0"
        assert service.command("submit", *files, *BOTH, "--json", "report.json").returncode == 1
        assert_mended(json.loads((tmp_path / "report.json").read_text()))
