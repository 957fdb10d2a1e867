"""How an install of onnx-mlir is found, named and shown to a sandbox. None of this needs the compiler."""

import json
import os
from pathlib import Path

import pytest

from opblame.cli import main
from opblame.converters import specs, toolchains
from opblame.converters.installs import ONNX_MLIR
from opblame.verifier.execution.targets import state_of
from opblame.verifier.execution.workspace import Workspace
from opblame.workers.sandbox.confinement import make_sandbox
from opblame.workers.sandbox.installed import Installed
from tests.models import healthy
from tests.verifier.checks import verify


@pytest.fixture(autouse=True)
def no_install(tmp_path, monkeypatch):
    folders = os.environ["PATH"].split(os.pathsep)
    monkeypatch.setenv("PATH", os.pathsep.join(each for each in folders if not Path(each, "onnx-mlir").exists()))
    monkeypatch.delenv("ONNX_MLIR_HOME", raising=False)
    monkeypatch.setenv("OPBLAME_TOOLCHAINS", str(tmp_path / "toolchains"))
    monkeypatch.chdir(tmp_path)


def broken_install(home, script="echo no linker here; exit 14"):
    program = home / "bin" / "onnx-mlir"
    program.parent.mkdir(parents=True)
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return program


def problem_of(target):
    with Workspace({}) as space:
        return state_of(space, target).problem


def test_with_no_install_the_target_is_incomplete_and_says_what_helps(tmp_path, capsys):
    assert main(["verify", str(healthy(tmp_path)), "--target", "onnx-mlir"]) == 3
    assert "export ONNX_MLIR_HOME=DIR" in capsys.readouterr().out


def test_a_wrong_home_is_named_and_no_other_install_takes_its_place(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{broken_install(tmp_path / 'other').parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("ONNX_MLIR_HOME", "nowhere")
    assert "ONNX_MLIR_HOME is nowhere, which has no bin/onnx-mlir" in problem_of("onnx-mlir")


@pytest.mark.parametrize("script", ["echo no linker here; exit 14", "echo no linker here; kill -ABRT $$"])
def test_an_install_that_compiles_nothing_blames_no_op(tmp_path, monkeypatch, script):
    broken_install(tmp_path / "install", script)
    monkeypatch.setenv("ONNX_MLIR_HOME", "install")  # A child has another folder.
    report = verify(healthy(tmp_path), target="onnx-mlir")
    assert (report.verdict, report.findings) == ("incomplete", [])
    assert "no linker here" in str(report)


def test_a_library_that_does_not_load_is_reported_from_its_own_process(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX_MLIR_HOME", str(broken_install(tmp_path / "install", ": > model.so")))
    assert "model.so: file too short" in problem_of("onnx-mlir")


def test_it_is_found_through_a_link_on_the_path(tmp_path, monkeypatch):
    program = broken_install(tmp_path / "install")
    (tmp_path / "onnx-mlir").symlink_to(program)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert ONNX_MLIR.find() == program


def test_each_toolchain_runs_its_own_install(tmp_path, monkeypatch, capsys):
    for name in ("old", "new", "own"):
        broken_install(tmp_path / name, f"echo I am {name}; exit 14")
    assert main(["toolchain", "add", "old", "--onnx-mlir", "old"]) == 0
    assert "targets: onnx-mlir@old\n" in capsys.readouterr().out
    assert "I am old" in problem_of("onnx-mlir")
    assert main(["toolchain", "add", "new", "--onnx-mlir=new/bin/onnx-mlir"]) == 0
    assert "Name one, as in onnx-mlir@new" in problem_of("onnx-mlir")
    monkeypatch.setenv("ONNX_MLIR_HOME", "own")
    assert "I am own" in problem_of("onnx-mlir")
    assert "I am new" in problem_of("onnx-mlir@new")
    assert "has no onnxruntime" in problem_of("onnxruntime@new")

    (tmp_path / "new/bin/onnx-mlir").unlink()
    assert "is gone" in problem_of("onnx-mlir@new")
    assert main(["toolchain", "remove", "old"]) == 0
    assert (tmp_path / "old/bin/onnx-mlir").exists()


@pytest.mark.parametrize("arguments", [["--onnx-mlir", "."], ["--onnx-mlir", "install", "numpy"]])
def test_a_bad_request_makes_no_toolchain(tmp_path, arguments):
    broken_install(tmp_path / "install")
    assert main(["toolchain", "add", "bad", *arguments]) == 2
    assert not toolchains.toolchains()


def test_a_record_of_an_interpreter_has_no_install(tmp_path):
    (folder := toolchains.home() / "old").mkdir(parents=True)
    record = {"format": 1, "python": "/bin/sh", "import_path": [], "prefixes": [], "requirements": []}
    (folder / toolchains.RECORD).write_text(json.dumps(record))
    assert toolchains.named("old").command == ["/bin/sh", "-E"]
    assert "onnx-mlir@old" not in specs.available()


def test_a_sandbox_shows_the_install_and_its_tools_but_not_the_folder_around(tmp_path, monkeypatch):
    tool = broken_install(tmp_path / "llvm")
    program = broken_install(tmp_path / "home", f"echo '[/anywhere] {tool}: opt -O0'")
    (tmp_path / "home" / "lib").mkdir()
    monkeypatch.setenv("ONNX_MLIR_HOME", "home")
    sandbox = make_sandbox("bubblewrap")
    shown = {path for path in sandbox.libraries if path.is_relative_to(tmp_path)}
    assert shown == {program.parent, tmp_path / "home" / "lib", tool.parent}
    assert sandbox.environment(tmp_path)["ONNX_MLIR_HOME"] == str(program)


def test_a_worker_notices_a_rebuilt_install(tmp_path, monkeypatch):
    program = broken_install(tmp_path / "install")
    monkeypatch.setenv("ONNX_MLIR_HOME", "install")
    installed = Installed()
    assert not installed.changed_to()
    os.utime(program, (0, 0))
    assert installed.changed_to()
