"""Toolchains and plugins, on small environments that borrow our own packages."""

import site
import subprocess
import sys
import textwrap

import pytest

import opblame
from opblame.cli import main
from tests.models import healthy, normal
from tests.verifier.checks import assert_reproduces, blamed, statuses, verify

INPUTS = {"x": normal(3, 8)}
PLUGIN = """
import os
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

BUILT_ON = "onnx-reference"

class {op}(OpRun):
    def _run(self, x, **attributes):
        return ({result},)

def describe():
    return {{"toy": "{version}"}}

def build(model, inputs):
    evaluator = ReferenceEvaluator(onnx.load(model), new_ops=[{op}])
    return lambda inputs: dict(zip(evaluator.output_names, evaluator.run(None, inputs)))
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("OPBLAME_TOOLCHAINS", str(tmp_path / "toolchains"))
    return tmp_path / "toolchains"


@pytest.fixture
def register(tmp_path):
    def register(name, plugin):
        folder = tmp_path / name
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        [packages] = folder.glob("lib/*/site-packages")
        (packages / "ours.pth").write_text(site.getsitepackages()[0])
        (packages / "toy.py").write_text(textwrap.dedent(plugin))
        (packages / "toy-1.dist-info").mkdir()
        (packages / "toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1\n")
        (packages / "toy-1.dist-info/entry_points.txt").write_text("[opblame.targets]\ntoy = toy\n")
        assert main(["toolchain", "add", name, str(folder / "bin/python")]) == 0
        return folder

    return register


def wrong_at(op, result="abs(x) / 2", version="1"):
    return PLUGIN.format(op=op, result=result, version=version)


def test_versions_are_ordered_by_number_and_their_faults_compared(register, tmp_path):
    register("a", wrong_at("Softmax", version="1.10"))
    register("b", wrong_at("Sqrt", version="1.9"))
    report = opblame.verify(healthy(tmp_path), INPUTS, ["toy@a", "toy@b"], repro=tmp_path / "repro")
    nodes = {finding.fingerprint: finding.nodes for finding in report.findings}
    [upgrade] = report.upgrades
    assert (upgrade.before, upgrade.after) == ("toy@b", "toy@a")
    assert ([nodes[each] for each in upgrade.broke], [nodes[each] for each in upgrade.mended]) == (
        [["softmax"]],
        [["y"]],
    )
    with pytest.raises(opblame.InputError, match="Name one, as in toy@a"):
        verify(healthy(tmp_path), target="toy")


def test_a_fault_is_not_called_mended_by_a_version_that_did_not_run(register, tmp_path):
    register("a", wrong_at("Softmax"))
    register("b", "import a_library_that_is_missing")
    report = opblame.verify(healthy(tmp_path), INPUTS, ["toy@a", "toy@b"])
    [upgrade] = report.upgrades
    assert (upgrade.mended, upgrade.not_compared) == ([], [report.findings[0].fingerprint])
    assert "a_library_that_is_missing" in report.targets[1].not_checked[0]


def test_a_plugins_crash_is_blamed_on_its_op_and_can_be_reproduced(register, tmp_path, monkeypatch):
    folder = register("a", wrong_at("Softmax", "os.abort()"))
    report = verify(healthy(tmp_path), INPUTS, "toy", repro=tmp_path / "repro")
    assert (blamed(report), report.findings[0].kind) == ([["softmax"]], "crash")
    monkeypatch.setattr(sys, "executable", str(folder / "bin/python"))
    assert_reproduces(tmp_path / "repro", report.findings[0])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("build = lambda model, inputs: lambda inputs: {}", "gave no tensor"),
        ("build = lambda model, inputs: lambda inputs: []", "not a dict"),
        ("build = lambda model, inputs: None", "not a function"),
        ("", "has no function build"),
    ],
)
def test_a_plugin_that_gives_nothing_does_not_pass(register, tmp_path, body, reason):
    register("a", f"describe = dict\n{body}")
    report = verify(healthy(tmp_path), INPUTS, "toy@a")
    assert (report.verdict, set(statuses(report, "toy@a").values())) == ("incomplete", {"not_checked"})
    assert reason in report.targets[0].not_checked[0]


def test_removing_a_registered_interpreter_only_forgets_it(register, home, capsys):
    folder = register("a", "")
    assert main(["toolchain", "add", "a", "numpy"]) == 2
    assert "exists" in capsys.readouterr().err
    assert main(["toolchain", "remove", "a"]) == 0
    assert (folder / "bin/python").exists()
    assert not (home / "a").exists()


def test_a_folder_that_is_not_ours_is_left_alone(home, capsys):
    (home / "work").mkdir(parents=True)
    (home / "work/notes.txt").write_text("mine")
    assert main(["toolchain", "add", "work", "--python", sys.executable]) == 2
    assert main(["toolchain", "remove", "work"]) == 2
    assert (home / "work/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "../up", "numpy"], "can't name a toolchain"),
        (["add", "a"], "Give requirements"),
        (["add", "a", "--python", "/bin/true"], "is not a Python interpreter"),
        (["add", "a", "not a requirement!"], "pip failed"),
        (["remove", "a"], "there is no toolchain a"),
    ],
)
def test_a_mistake_leaves_no_toolchain(home, capsys, arguments, message):
    assert main(["toolchain", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(home.glob("[!.]*"))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("onnxruntime@old", "opblame toolchain add old"),
        ("onnxruntim", "Did you mean onnxruntime"),
        ("onnxruntime-plain", "no such target"),
        ("onnxruntime@../../bin", "NAME@TOOLCHAIN"),
        ("torch-tensorrt-network", "opblame toolchain add torch-trt"),
    ],
)
def test_a_target_that_is_not_here_names_the_fix(tmp_path, target, message):
    with pytest.raises(opblame.InputError, match=message):
        verify(healthy(tmp_path), target=target)
