"""A baseline and waivers keep their meaning: each finding has the fingerprint that it had."""

import json
import shutil
from pathlib import Path

import onnx.parser
import pytest

from opblame.cli import main
from tests.models import save

WRITTEN = Path(__file__).with_name("written")


def errors(summary, key):
    """For each model, the `key` of each error by its fingerprint."""
    return {
        model["name"]: {it["fingerprint"]: it[key] for it in model["report"]["findings"] if it["severity"] == "error"}
        for model in summary["models"]
    }


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for text in (WRITTEN / "models").iterdir():
        save(folder, f"{text.stem}.onnx", onnx.parser.parse_model(text.read_text()))
    config, result = shutil.copy(WRITTEN / "waived.toml", folder), folder / "result.json"
    status = main(["verify", f"--config={config}", f"--baseline={WRITTEN / 'baseline.json'}", f"--json={result}"])
    return status, json.loads(result.read_text())


def test_each_finding_keeps_its_fingerprint(outcome):
    assert errors(outcome[1], "nodes") == errors(json.loads((WRITTEN / "baseline.json").read_text()), "nodes")


def test_the_baseline_knows_each_finding(outcome):
    assert [change for model in errors(outcome[1], "change").values() for change in model.values()] == ["known"] * 7


def test_the_waivers_excuse_each_finding(outcome):
    status, summary = outcome
    assert all(excuse for model in errors(summary, "waived").values() for excuse in model.values())
    assert (status, summary["result"], summary["notices"]) == (0, "accepted", [])
