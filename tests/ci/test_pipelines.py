"""The GitHub Action and the GitLab template: their schemas, and their scripts on real models."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import check_jsonschema
import numpy as np
import pytest
import yaml

from opblame.ci.config import read_config
from opblame.cli import main
from tests.models import parse, save

ROOT = Path(__file__).parents[2]
ACTION, TEMPLATE = ROOT / "action.yml", ROOT / "ci/opblame.gitlab-ci.yml"
FILES = {"report.json", "report.html", "junit.xml", "summary.md", "reproducers"}
CONFIG = """targets = ["onnxruntime"]
[[models]]
path = "missing.onnx"
[[models]]
path = "my model.onnx"
converted = "converted.onnx"
inputs = "x.npz"
[[waivers]]
nodes = "guard"
reason = "Reported"
"""


@pytest.fixture
def repository(tmp_path):
    """The converted model loses a guard against dividing by 0."""
    text = (
        "g (float[4] x) => (float[4] y) <float e = {%s}> { guard = Add(x, e) flip = Reciprocal(guard) y = Neg(flip) }"
    )
    save(tmp_path, "my model.onnx", parse(text % 0.5))
    save(tmp_path, "converted.onnx", parse(text % 0.0))
    np.savez(tmp_path / "x.npz", x=np.arange(1, 5, dtype=np.float32))
    (tmp_path / "opblame.toml").write_text(CONFIG)
    return tmp_path


def check_schema(name, path):
    with pytest.raises(SystemExit) as ended:
        check_jsonschema.main([f"--builtin-schema=vendor.{name}", str(path)])
    return ended.value.code


def shell(script, variables):
    command = ["bash", "--noprofile", "--norc", "-e", "-o", "pipefail", "-c", script]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def run_action(folder, **inputs):
    """All but its installation, which needs a registry."""
    action = yaml.safe_load(ACTION.read_text())
    inputs = {name: each.get("default", "") for name, each in action["inputs"].items()} | inputs
    step = action["runs"]["steps"][-1]
    variables = {name: inputs[value.split()[1].removeprefix("inputs.")] for name, value in step["env"].items()}
    if not (folder / "opblame").exists():
        (folder / "opblame").symlink_to(sys.prefix)
    files = {"GITHUB_OUTPUT": "outputs", "GITHUB_STEP_SUMMARY": "step.md", "RUNNER_TEMP": str(folder)}
    return shell(step["run"], variables | files)


def test_the_schemas_accept_them(tmp_path):
    assert check_schema("github-actions", ACTION) == 0
    assert not any("${{" in step["run"] for step in yaml.safe_load(ACTION.read_text())["runs"]["steps"])
    # The schema takes anything under a hidden job's name.
    (job := tmp_path / "job.yml").write_text(TEMPLATE.read_text().replace("\n.opblame:", "\nopblame:"))
    assert check_schema("gitlab-ci", job) == 0
    job.write_text(job.read_text().replace("when: always", "when: ever"))
    assert check_schema("gitlab-ci", job) == 1


def test_the_examples_in_the_manual_are_valid(tmp_path):
    workflow, job = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/how-to/gate-ci.md").read_text(), re.DOTALL)
    (config,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/reference/config.md").read_text(), re.DOTALL)
    for schema, text in {"github-workflows": workflow, "gitlab-ci": job}.items():
        (tmp_path / "example.yml").write_text(text)
        assert check_schema(schema, tmp_path / "example.yml") == 0
    (tmp_path / "opblame.toml").write_text(config)
    assert len(read_config(tmp_path / "opblame.toml").models) == 2


def test_the_action_fails_until_it_has_a_baseline(repository):
    arguments = "--target onnxruntime\n--converted converted.onnx --inputs=x.npz\n"
    inputs = {"model": "my model.onnx", "args": arguments, "fail-on": "new", "baseline": "opblame-report/report.json"}
    first, second = run_action(repository, **inputs), run_action(repository, **inputs)
    assert (first.returncode, second.returncode) == (1, 0), first.stderr + second.stderr
    assert "::notice::There is no baseline yet" in first.stdout
    assert "ERROR (known)  Add at guard" in second.stdout
    assert (repository / "outputs").read_text() == "status=1\nstatus=0\n"
    assert {path.name for path in (repository / "opblame-report").iterdir()} == FILES
    headings = [line.split()[-1] for line in (repository / "step.md").read_text().splitlines() if line[:3] == "## "]
    assert headings == ["fail", "accepted"]


def test_the_template_checks_every_model_though_one_is_missing(repository, capsys):
    job = yaml.safe_load(TEMPLATE.read_text())[".opblame"]
    done = shell("\n".join(job["script"]), job["variables"] | {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"})
    assert done.returncode == 2
    assert "missing.onnx does not exist" in done.stderr
    assert "ERROR (waived)  Add at guard" in done.stdout
    assert {path.name for path in (repository / "opblame-report").iterdir()} == FILES
    assert ElementTree.parse(job["artifacts"]["reports"]["junit"]).getroot().get("errors") == "1"
    document = json.loads((repository / "opblame-report/report.json").read_text())
    assert [model["result"] for model in document["models"]] == ["error", "accepted"]
    reproducer = document["models"][1]["report"]["findings"][0]["reproducer"]
    assert (repository / "opblame-report/reproducers" / reproducer / "repro.py").exists()

    mended = ["my model.onnx", "--config=opblame.toml", "--converted=my model.onnx"]
    assert main(["verify", *mended, "--baseline=opblame-report/report.json"]) == 0
    assert "fixed: Add at guard" in capsys.readouterr().out


def test_a_waived_fault_that_feeds_an_op_infinity_leaves_that_unchecked(repository, capsys):
    np.savez(repository / "x.npz", x=np.arange(4, dtype=np.float32))
    assert main(["verify", "my model.onnx", "--config=opblame.toml"]) == 3
    assert "not checked: y: its input is NaN or infinite" in capsys.readouterr().out
