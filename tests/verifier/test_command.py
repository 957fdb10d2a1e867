"""`opblame verify`, as a user runs it."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

from opblame.cli import main
from opblame.verifier.schema.progress import TITLES
from opblame.verifier.schema.report import Report
from tests import models
from tests.models import normal, parse, save


def quiet_run(model, *flags):
    """The exit status, what is printed and the report's text, of a run that shows no library's noise."""
    path = model.parent / "out/report.json"
    command = [sys.executable, "-m", "opblame", "verify", model, "--json", path, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not [
        line for line in done.stderr.splitlines() if not line.startswith(("Loading", "Found", *TITLES.values()))
    ]
    assert "Chatter" not in done.stdout
    return done.returncode, done.stdout, path.read_text()


def test_a_failing_run_shows_the_finding_and_no_library_noise(tmp_path):
    status, shown, text = quiet_run(models.planted(tmp_path), "--target=onnxruntime", "--target=planted")
    assert status == 1
    assert "ERROR  Softsign at squash  [planted" in shown
    assert json.loads(text)["format"] == 1
    assert [target.verdict for target in Report.model_validate_json(text).targets] == ["pass", "fail"]


def test_the_default_targets_are_onnxruntime_and_tensorrt(tmp_path):
    status, _, text = quiet_run(models.healthy(tmp_path))
    names = [target.name.removesuffix("-network") for target in Report.model_validate_json(text).targets]
    assert (status, names) == (0, ["onnxruntime", "tensorrt"])


def test_help_imports_nothing_heavy():
    code = "import sys; from opblame.cli import make_parser; make_parser(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "onnx", "pydantic", "fastapi", "httpx"} & set(modules)


def test_external_data_and_shapes(tmp_path, capsys):
    model = parse("g (float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    arguments = [
        "verify",
        str(tmp_path / "m.onnx"),
        "--target=onnxruntime",
        "--shape=x=5x64",
        f"--json={tmp_path}/r.json",
    ]
    assert main(arguments) == 0
    assert json.loads((tmp_path / "r.json").read_text())["samples"][0]["tensors"] == {"x": "float32[5,64]"}
    (tmp_path / "m.data").unlink()
    assert main(arguments) == 2
    assert "m.data, which is missing" in capsys.readouterr().err


def checkpoint(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights/data.pkl", b"")


def huge(path):
    onnx.save(parse("g (float[100000,100000,100] x) => (float[n] y) { y = Sin(x) }"), path)


BAD_FILES = {
    "is empty": lambda path: path.touch(),
    "does not exist": lambda path: None,
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "HTML": lambda path: path.write_text("<!DOCTYPE html><title>404</title>"),
    "truncated": lambda path: path.write_bytes(models.healthy(path.parent).read_bytes()[:100]),
    "state_dict": checkpoint,
    "OPBLAME_MAX_TENSOR_BYTES": huge,
    "nothing makes the tensor q": lambda path: onnx.save(parse("g (float x) => (float y) { y = Sin(q) }"), path),
}


@pytest.mark.parametrize(("cause", "write"), BAD_FILES.items(), ids=BAD_FILES)
def test_a_bad_file_gets_one_message(cause, write, tmp_path, capsys):
    write(tmp_path / "bad.onnx")
    assert main(["verify", str(tmp_path / "bad.onnx"), "--target=onnxruntime"]) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert "bad.onnx" in message
    assert cause in message


def test_too_many_nodes(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OPBLAME_MAX_NODES", "2")
    assert main(["verify", str(models.healthy(tmp_path))]) == 2
    assert "has 3 nodes; the limit is 2" in capsys.readouterr().err


def test_a_missing_extra_gives_its_install_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert main(["verify", str(models.healthy(tmp_path)), "--target=openvino"]) == 2
    assert "pip install '.[openvino]'" in capsys.readouterr().err


def test_node_names_stay_text_and_need_not_be_unique(tmp_path, capsys):
    source, converted = (
        parse(f"g (float[4] x) => (float[4] y) {{ a = {op}(x) y = Tanh(a) }}") for op in ("Sin", "Cos")
    )
    for node in source.graph.node:
        node.name = "\x1b[2J"
    np.savez(tmp_path / "in.npz", x=normal(4))
    files = [str(save(tmp_path, "a.onnx", source)), f"--converted={save(tmp_path, 'b.onnx', converted)}"]
    assert main(["verify", *files, f"--inputs={tmp_path}/in.npz", "--target=onnxruntime"]) == 1
    assert "Sin at \\x1b[2J#0" in capsys.readouterr().out
