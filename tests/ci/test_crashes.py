"""A crash of opblame's own exits 3, since 1 says that the model is wrong, and leaves no earlier run's files."""

import json
from pathlib import Path

import onnx
import pytest

from opblame.cli import main
from tests.ci.reports import finding, report
from tests.integrations.server import Reply, Server
from tests.models import normal, parse

CONFIG = """[[models]]
path = "a.onnx"
[[models]]
path = "b.onnx"
"""
OUTPUTS = {"--json": "out.json", "--junit": "out.xml", "--markdown": "out.md", "--html": "out.html"}
FLAGS = [f"{flag}={name}" for flag, name in OUTPUTS.items()]


def crash(*_, **__):
    raise KeyError("oops")


@pytest.fixture(autouse=True)
def earlier_outputs(outside_any_pipeline):
    Path("opblame.toml").write_text(CONFIG)
    for name in (*OUTPUTS.values(), "out.engine"):
        Path(name).write_text("an earlier pass")


def left():
    return {path.name: path.read_text() for path in Path().glob("out.*")}


@pytest.mark.parametrize(
    ("command", "broken"),
    [
        ("verify a.onnx", "verifier.pipeline.verify_files"),
        ("submit a.onnx", "cli.remote_runs.attachments"),
        ("sweep --target=onnxruntime", "verifier.sweep.running.run_sweep"),
        ("doctor", "verifier.execution.targets.survey"),
        ("toolchain list", "converters.toolchains.toolchains"),
        ("serve", "store.settings.read_settings"),
        ("worker", "store.settings.read_settings"),
    ],
)
def test_every_command_exits_3_with_the_traceback(command, broken, monkeypatch, capsys):
    monkeypatch.setenv("OPBLAME_TOKEN", "token")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(f"opblame.{broken}", crash)
    assert main(command.split()) == 3
    *traceback, message = capsys.readouterr().err.splitlines()
    assert "Traceback (most recent call last):" in traceback
    assert message.startswith("opblame: opblame itself failed") and "KeyError: 'oops'" in message


@pytest.mark.parametrize(("findings", "status", "result"), [([], 3, "pass"), ([finding("Softmax_1")], 1, "fail")])
def test_the_other_models_are_still_checked(findings, status, result, monkeypatch):
    def verify(model, *_, **__):
        return crash() if model.name == "a.onnx" else report(*findings)

    monkeypatch.setattr("opblame.verifier.pipeline.verify_files", verify)
    assert main(["verify", *FLAGS]) == status
    written = left()
    first, second = json.loads(written["out.json"])["models"]
    assert (first["result"], first["report"], second["result"]) == ("incomplete", None, result)
    assert all("opblame itself failed" in written[name] for name in OUTPUTS.values())


@pytest.mark.parametrize("broken", ["cli.destinations.make_plan", "cli.batch.summarise", "views.wording.op_tally"])
def test_no_file_speaks_of_a_pass_wherever_the_crash_is(broken, monkeypatch):
    monkeypatch.setattr("opblame.verifier.pipeline.verify_files", lambda *_, **__: report())
    monkeypatch.setattr(f"opblame.{broken}", crash)
    engine = left()["out.engine"]
    assert main(["verify", "a.onnx", *FLAGS, "--save-engine=out.engine"]) == 3
    written = left()
    assert "out.json" not in written
    assert written.pop("out.engine") == engine
    assert all("opblame itself failed" in text for text in written.values())


def test_a_sweep_leaves_no_earlier_report(monkeypatch):
    monkeypatch.setattr("opblame.verifier.sweep.running.run_sweep", crash)
    assert main(["sweep", "--target=onnxruntime", "--json=out.json"]) == 3
    assert "out.json" not in left()


def test_bad_usage_leaves_no_earlier_output_and_destroys_no_input():
    Path("opblame.toml").write_text(f'{CONFIG}inputs = "out.json"\nmisspelt = 1')
    assert main(["verify", *FLAGS]) == 2
    assert left().keys() == {"out.json", "out.engine"}


def test_a_baseline_that_is_also_the_output_outlives_a_crash(monkeypatch):
    Path("out.json").write_text(baseline := report().model_dump_json())
    monkeypatch.setattr("opblame.verifier.pipeline.verify_files", crash)
    assert main(["verify", "a.onnx", "--baseline=out.json", "--json=out.json"]) == 3
    assert left()["out.json"] == baseline


@pytest.mark.parametrize("name", ["out.engine", "weights.bin", "samples/x.npz"])
def test_no_output_overwrites_an_input(name, capsys):
    model = parse("g (float[4] x) => (float[4] y) { y = Add(x, w) }", w=normal(4))
    onnx.save(model, "a.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    Path("samples").mkdir()
    Path("samples/x.npz").write_text("a sample")
    before = Path(name).read_bytes()
    for flag in ("--save-engine", "--json"):
        assert main(["verify", "a.onnx", "--loadEngine=out.engine", "--inputs=samples", flag, name]) == 2
        assert ("would overwrite" in capsys.readouterr().err, Path(name).read_bytes()) == (True, before)


def test_a_link_is_kept_and_its_file_emptied(monkeypatch):
    Path("link.json").symlink_to("out.json")
    monkeypatch.setattr("opblame.verifier.pipeline.verify_files", crash)
    assert main(["verify", "a.onnx", "--json=link.json"]) == 3
    assert (Path("link.json").is_symlink(), left()["out.json"]) == (True, "")


def test_a_server_that_crashes_is_no_fault_of_the_user(monkeypatch, capsys):
    monkeypatch.setenv("OPBLAME_TOKEN", "token")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with Server() as server:
        server.answer = lambda call: Reply(500)
        assert main(["sweep", "--target=onnxruntime", f"--server={server.url}"]) == 3
    assert "answered 500" in capsys.readouterr().err
