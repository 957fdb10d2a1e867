"""Files as users have them: caches of links, pointers, folders, hubs' ids, and names that are not harmless text."""

import json

import numpy as np
import onnx
import pytest

import opblame
from opblame.cli import main
from opblame.cli.remote_runs import attachments
from tests import models
from tests.models import normal, parse, save
from tests.verifier.checks import blamed, reproduce, verify

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 64\n"
X = normal(2, 4)


def with_external_data(folder):
    folder.mkdir(parents=True, exist_ok=True)
    model = parse("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=normal(4, 4))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx_data", size_threshold=0)
    return folder / "model.onnx"


def cached(hub, shared):
    """As huggingface_hub lays it out. Large files may be in a store that all repositories share."""
    model = with_external_data(hub / "models--acme--tiny" / "snapshots" / "abc" / "onnx")
    (blobs := hub / "models--acme--tiny" / "blobs").mkdir()
    for number, file in enumerate(sorted(model.parent.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../../blobs/{number}")
    if shared:
        (hub / "blobs" / "ab").mkdir(parents=True)
        (blobs / "1").rename(hub / "blobs" / "ab" / "abcd")
        (blobs / "1").symlink_to("../../blobs/ab/abcd")
    return model


@pytest.mark.parametrize("shared", [False, True])
def test_a_cache_of_links_works_on_every_runtime(tmp_path, shared):
    model = cached(tmp_path, shared)
    targets = ["onnxruntime", "openvino", "tensorrt-network"] if shared else ["planted"]
    report = opblame.verify(model, X, targets, converted=model if shared else None)
    assert report.verdict == "pass", str(report)
    assert [file.name for file in attachments(model, None, [])] == ["model.onnx", "model.onnx_data"]


def test_weights_that_link_to_anywhere_else_are_refused(tmp_path):
    data = cached(tmp_path / "hub", shared=False).with_name("model.onnx_data")
    (tmp_path / "private").write_bytes(data.read_bytes())
    data.unlink()
    data.symlink_to(tmp_path / "private")
    with pytest.raises(opblame.InputError, match="outside its folder"):
        verify(data.with_name("model.onnx"), X)


@pytest.mark.parametrize(("content", "cause"), [(POINTER, "Git LFS pointer"), ("<!DOCTYPE html>" * 9, "HTML")])
def test_what_stands_in_for_weights_is_refused_though_it_is_long_enough(tmp_path, content, cause):
    model = with_external_data(tmp_path)
    model.with_name("model.onnx_data").write_text(content)
    for use in (lambda: verify(model, X), lambda: attachments(model, None, [])):
        with pytest.raises(opblame.InputError, match=f"model.onnx_data is .*{cause}"):
            use()


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("repo", "Give one of these: repo/healthy.onnx, repo/onnx/model.onnx"),
        ("weights", "optimum-cli export onnx --model weights"),
        ("acme/tiny", "snapshots/abc/onnx/model.onnx"),
        ("acme/other-1.5", 'hf download acme/other-1.5 --include "*.onnx*"'),
        ("https://huggingface.co/acme/other/resolve/main/onnx/a.onnx", 'acme/other --include "onnx/a.onnx*"'),
    ],
)
def test_a_folder_or_an_id_gets_what_could_be_meant(tmp_path, monkeypatch, capsys, given, advice):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    cached(tmp_path / "hub", shared=False)
    models.healthy(with_external_data(tmp_path / "repo" / "onnx").parents[1])
    (tmp_path / "repo" / "config.json").write_text("{}")
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "model.safetensors").touch()
    (tmp_path / "opblame.toml").write_text(f'[[models]]\npath = "{given}"')
    for arguments in ([given], []):
        assert main(["verify", *arguments]) == 2
        assert advice in capsys.readouterr().err
    for use in (lambda: verify(given), lambda: attachments(type(tmp_path)(given), None, [])):
        with pytest.raises(opblame.InputError) as refusal:
            use()
        assert advice in str(refusal.value)


def test_a_mistyped_file_is_not_taken_for_an_id(tmp_path):
    with pytest.raises(opblame.InputError, match=r"Check the path\.$"):
        verify(tmp_path / "models" / "model.onnx")


STEERING = "\x1b]0;title\x07\n::error::x ##[error]x ##vso[task.complete]"


def assert_harmless(text):
    assert not any(mark in text for mark in ("\x1b]", "\x07", "\n::", "##[", "##vso["))


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_names_do_not_steer_a_terminal_through_a_reproducer(tmp_path, fault):
    model = parse("g (float[2, 4] x) => (float[2, 4] y) { y = Tanh(x) }")
    model.graph.node[0].name = f"{fault}_{STEERING}"
    model.graph.node[0].output[0] = model.graph.output[0].name = f"y{STEERING}"
    report = verify(model, X, "planted", repro=tmp_path)
    assert blamed(report) == [[f"{fault}_{STEERING}"]]
    done = reproduce(tmp_path, report.findings[0])
    assert done.returncode == 1
    assert ("values are wrong" in done.stdout) == (fault == "wrong")
    readme = (tmp_path / report.findings[0].reproducer / "README.txt").read_text()
    assert_harmless(done.stdout + done.stderr + readme + str(report))


def test_names_that_are_not_utf8_are_spelt_out_in_every_view(tmp_path, capsys):
    text = """gQQ (float[nQQ, 4] xQQ, bool c) => (float[nQQ, 4] yQQ, float[nQQ, 4] z) {
        wrong_QQ = MatMul(xQQ, wQQ)
        yQQ = If(c) <then_branch = a () => (float[?, 4] tQQ) { tQQ = Sin(wrong_QQ) },
                     else_branch = b () => (float[?, 4] e) { e = Cos(wrong_QQ) }>
        z = Tanh(xQQ)
    }"""
    path = save(tmp_path, "model.onnx", parse(text, wQQ=normal(4, 4)))
    path.write_bytes(path.read_bytes().replace(b"QQ", b"\xff\xfe"))
    np.savez(tmp_path / "in.npz", X, np.array(True))
    files = [f"--{view}={tmp_path}/{view}" for view in ("json", "junit", "markdown", "html", "repro")]
    arguments = ["verify", str(path), f"--inputs={tmp_path}/in.npz"]
    assert main([*arguments, "--target=planted", "--target=onnxruntime", *files]) == 1
    report = json.loads((tmp_path / "json").read_text())
    assert [(each["target"], each["nodes"]) for each in report["findings"]] == [("planted", [r"wrong_\xff\xfe"])]

    path.write_bytes(path.read_bytes().replace(b"Tanh", b"Ta\xffh"))
    assert main([*arguments, "--target=onnxruntime", *files]) in (1, 3)
    printed = capsys.readouterr()
    assert r"Ta\xffh" in printed.out
    assert "Traceback" not in printed.err
