"""A worker announces a GPU target only after its self-check, here on the stand-in for a GPU."""

from dataclasses import replace
from pathlib import Path

import pytest

from opblame.converters.process import launching
from opblame.store.settings import Settings
from opblame.verifier.execution import targets
from opblame.verifier.execution.self_check import PASSED
from opblame.verifier.execution.workspace import Workspace
from opblame.workers import machine
from opblame.workers.jobs import base
from opblame.workers.jobs.run import RunJob
from opblame.workers.sandbox.confinement import make_sandbox
from opblame.workers.sandbox.job_folder import JobFolder
from opblame.workers.sandboxed import survey
from tests.integrations.loops import WebhookLoops
from tests.tensorrt import stand_in


@pytest.fixture
def describe(tmp_path, monkeypatch):
    """The survey runs in this process, as the stand-in does not reach into another."""
    monkeypatch.setattr(launching, "CHILD", Path(stand_in.__file__))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(targets, "available", lambda: ["tensorrt"])
    monkeypatch.setattr(machine, "supervise", lambda _, job_folder, *__: survey.main(job_folder))
    return lambda: machine.describe("worker", make_sandbox("none", gpu="0"), Settings(), tmp_path)


def test_a_target_that_fails_is_not_announced(describe, monkeypatch):
    monkeypatch.setenv("STAND_IN", "wrong")
    worker, environment = describe()
    assert ("tensorrt" in worker.abilities, environment) == (False, {PASSED: ""})
    assert "fails its self-check" in worker.problems["tensorrt"]


def test_a_job_does_not_repeat_a_check_that_has_passed(describe, service, tmp_path, monkeypatch):
    worker, environment = describe()
    assert "tensorrt" in worker.abilities
    monkeypatch.setattr(base, "supervise", lambda *given: told.update(given[5]))
    told, context = {}, replace(WebhookLoops(service, tmp_path).context, environment=environment)
    RunJob(context, "run", "job").run_sandboxed("run", JobFolder(tmp_path / "job"))

    for name, value in (told | {"STAND_IN": "wrong", "XDG_CACHE_HOME": str(tmp_path / "job")}).items():
        monkeypatch.setenv(name, value)
    with Workspace({}, confine=lambda command, _: command) as space:
        assert targets.state_of(space, "tensorrt").problem == ""
