"""The plugin of docs/reference/plugins.md, installed by pip as a user would."""

import shutil
from pathlib import Path

import pytest

from opblame.cli import main
from tests.models import healthy
from tests.verifier.checks import statuses, verify

pytestmark = pytest.mark.toolchain


def test_an_installed_plugin_is_a_target(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPBLAME_TOOLCHAINS", str(tmp_path / "toolchains"))
    source = shutil.copytree(Path(__file__).parents[2] / "examples/plugin", tmp_path / "plugin")
    assert main(["toolchain", "add", "edge", "--no-compile", str(source)]) == 0
    assert "targets: tract@edge" in capsys.readouterr().out

    report = verify(healthy(tmp_path), target="tract")
    assert (report.verdict, report.environment["tract@edge"]) == ("pass", "0.23.9")
    assert set(statuses(report, "tract").values()) == {"agrees"}

    assert main(["toolchain", "remove", "edge"]) == 0
    assert not (tmp_path / "toolchains/edge").exists()
