import site
import subprocess
import sys

import pytest

from opblame.cli import main

TOY = """
import os, pathlib, time
import onnx
from onnx.reference import ReferenceEvaluator

BUILT_ON = "onnx-reference"
spoilt = False

def describe():
    return {{"toy": "{version}"}}

def build(path, inputs):
    model = onnx.load(path)
    op = model.graph.node[0].op_type

    def run(inputs):
        global spoilt
        x = next(iter(inputs.values()))
        [y] = ReferenceEvaluator(model).run(None, inputs)
        {body}
        return {{model.graph.output[0].name: y}}

    return run
"""


@pytest.fixture(autouse=True)
def journals(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/opblame/sweeps"


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Installs a third party's target in a toolchain. `lines` may tamper with its result `y`."""
    monkeypatch.setenv("OPBLAME_TOOLCHAINS", str(tmp_path / "toolchains"))

    def install(name, *lines, version="1"):
        folder = tmp_path / name
        is_new = not folder.exists()
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        [packages] = folder.glob("lib/*/site-packages")
        (packages / "ours.pth").write_text(site.getsitepackages()[0])
        (packages / "toy.py").write_text(TOY.format(version=version, body="\n        ".join(lines)))
        (packages / "toy-1.dist-info").mkdir(exist_ok=True)
        (packages / "toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1\n")
        (packages / "toy-1.dist-info/entry_points.txt").write_text("[opblame.targets]\ntoy = toy\n")
        if is_new:
            assert main(["toolchain", "add", name, "--python", str(folder / "bin/python")]) == 0
        return folder / "bin/python"

    return install
