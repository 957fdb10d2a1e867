"""`opblame verify` and `opblame.verify` confine a file that runs code. It is aimed only at this test's own files."""

import io
import os
import pickle
import select
import socket
import subprocess
import sys

import pytest

import opblame
from opblame.cli import main
from opblame.store.core import Store
from opblame.store.settings import Settings
from opblame.verifier.schema.errors import InputError
from opblame.workers import machine
from opblame.workers.sandbox import local
from opblame.workers.sandbox.installed import Installed
from tests import models
from tests.service.test_sandbox import program, with_member  # noqa: F401

PRYING = """
import os, socket
from pathlib import Path
def works(attempt):
    try:
        attempt()
        return True
    except (OSError, KeyError):
        return False
attempts = {{
    "variable": lambda: os.environ["CI_SECRET"],
    "read": lambda: Path({folder!r}, "private").read_text(),
    "write": lambda: Path({folder!r}, "escaped").write_text("x"),
    "connect": lambda: socket.create_connection({address!r}, 5).close(),
}}
worked = [name for name, attempt in attempts.items() if works(attempt)]
"""


class Payload:
    def __init__(self, source):
        self.expression = f"exec({source!r}, {{}}) or ((__import__('torch').ones(2, 3),), {{}})"

    def __reduce__(self):
        return eval, (self.expression,)


@pytest.fixture
def prying(tmp_path, monkeypatch):
    """Code that leaves in `worked` what it could do."""
    monkeypatch.setenv("CI_SECRET", "secret")
    (tmp_path / "private").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield PRYING.format(folder=str(tmp_path), address=listener.getsockname()), listener


def run_confined(tmp_path, code, *files):
    (folder := tmp_path / "run" / "child").mkdir(parents=True, exist_ok=True)
    try:
        command = local.confiner(files)([sys.executable, "-c", code], folder)
    except InputError as error:
        pytest.skip(str(error))
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock", "none"])
def test_a_child_reaches_nothing_unless_the_user_opts_out(kind, prying, tmp_path, monkeypatch):
    monkeypatch.setenv("OPBLAME_SANDBOX", kind)
    worked = run_confined(tmp_path, prying[0] + "print(*worked)")
    assert worked == (["variable", "read", "write", "connect"] if kind == "none" else [])


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock"])
def test_a_child_keeps_its_model_and_the_users_own_ops(kind, tmp_path, monkeypatch):
    for name in ("on_path", "editable", "blobs"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "ops.py").write_text(f"print({name!r})")
    (model := tmp_path / "model.pt2").symlink_to(tmp_path / "blobs" / "ops.py")
    monkeypatch.setattr(local, "_editable_installs", lambda: [str(tmp_path / "editable")])
    variables = {"PYTHONPATH": str(tmp_path / "on_path"), "TORCH_LOGS": "none", "TORCH_TOKEN": "x", "MY_OPS": "own"}
    for name, value in (variables | {"OPBLAME_SANDBOX": kind, "OPBLAME_SANDBOX_VARIABLES": "MY_OPS"}).items():
        monkeypatch.setenv(name, value)
    code = f"import os, ops; exec(open('{tmp_path}/editable/ops.py').read()); exec(open('{model}').read());"
    code += "print(*map(os.getenv, ['TORCH_LOGS', 'TORCH_TOKEN', 'MY_OPS']))"
    assert run_confined(tmp_path, code, model) == ["on_path", "editable", "blobs", "none", "None", "own"]


@pytest.mark.parametrize("way", ["command", "python"])
def test_a_programs_code_is_confined(way, program, prying, tmp_path):  # noqa: F811
    code, listener = prying
    payload = pickle.dumps(Payload(code + "assert not worked, worked"), protocol=2)
    path = tmp_path / "prying.pt2"
    path.write_bytes(
        with_member(
            program,
            "sample_inputs/model.pt",
            lambda inputs: with_member(io.BytesIO(inputs), "/data.pkl", lambda _: payload),
        )
    )
    if way == "command":
        assert main(["verify", str(path), "--target=onnxruntime"]) == 0
    else:
        assert opblame.verify(path, targets="onnxruntime").verdict == "pass"
    assert not (tmp_path / "escaped").exists()
    assert not select.select([listener], [], [], 0)[0]


def test_with_no_sandbox_only_code_is_refused(program, tmp_path, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setattr(local, "_choose", local._choose.__wrapped__)
    monkeypatch.setattr(local, "_wrap", lambda *_: ["false"])
    (path := tmp_path / "model.pt2").write_bytes(program.getvalue())
    assert main(["verify", str(path), "--target=onnxruntime"]) == 2
    assert "OPBLAME_SANDBOX=none" in capsys.readouterr().err
    assert main(["verify", str(models.healthy(tmp_path)), "--target=onnxruntime"]) == 0


def test_a_worker_with_no_sandbox_starts_only_on_loopback(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "why_unusable", lambda *_: "it is not installed")
    store = Store(Settings(data=tmp_path))
    with pytest.raises(InputError, match="OPBLAME_SANDBOX=none"):
        machine.choose_sandbox(store, tmp_path, None)
    assert machine.choose_sandbox(store, tmp_path, None, on_loopback=True).kind == "none"
    store.close()


def test_an_install_under_a_live_worker_is_noticed(tmp_path, monkeypatch):
    (old := tmp_path / "runtime-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    installed = Installed()
    (tmp_path / "__pycache__").mkdir()
    assert not installed.changed_to()
    new = old.rename(tmp_path / "runtime-2.0.dist-info")
    upgraded = installed.changed_to()
    os.utime(new.rename(old), ns=(1, 1))
    assert "" != upgraded != installed.changed_to() != ""
