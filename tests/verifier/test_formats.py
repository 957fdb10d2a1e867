"""Telling Paddle models and TorchScript files from the files around them, with neither framework."""

import pytest

import opblame
from opblame.cli.remote_runs import attachments
from opblame.verifier.schema.model_names import ability
from opblame.verifier.sources.formats import locate, model_format, runs_code
from opblame.workers.sandbox.job_folder import JobFolder
from opblame.workers.sandboxed import archives, inventory
from tests.integrations.stand_ins import zipped

PROGRAM = b'{"base_code":{"magic":"pir","trainable":true,"version":4},"program":{}}'
POLYGRAPHY = b'[{"x": {"array": "", "polygraphy_class": "ndarray"}}]'
SCRIPT = zipped({"m/data.pkl": b"", "m/constants.pkl": b""})
TENSORS = zipped({"m/data.pkl": b""})


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)


@pytest.mark.parametrize("given", ["", "v1.2", "v1.2.json", "v1.2.pdiparams"])
def test_a_paddle_model_goes_by_its_folder_its_prefix_or_either_file(tmp_path, given):
    write(tmp_path, {"v1.2.json": PROGRAM, "v1.2.pdmodel": b"\n", "v1.2.pdiparams": b"w", "inputs.json": POLYGRAPHY})
    model = locate(tmp_path / given)
    assert (model.name, model_format(model), ability(model.name)) == ("v1.2.json", "paddle", "paddle")
    assert runs_code(model)
    sent = [(file.field, file.name) for file in attachments(tmp_path / given, None, [])]
    assert sent == [("model", "v1.2.json"), ("model_data", "v1.2.pdiparams")]


@pytest.mark.parametrize(
    ("files", "given", "options", "cause"),
    [
        ({"a.json": PROGRAM, "b.json": PROGRAM}, "", {}, "several Paddle models: a.json, b.json"),
        ({"inputs.json": POLYGRAPHY}, "inputs.json", {}, "not a Paddle model"),
        ({"best.pdparams": b"\x80"}, "best.pdparams", {}, "paddle.jit.save"),
        ({"m.json": PROGRAM}, "m.json", {}, "opblame toolchain add paddle paddlepaddle"),
        ({"m.json": PROGRAM}, "m.json", {"targets": "torch-cuda"}, r"\.pt2"),
        ({"m.pt": SCRIPT}, "m.pt", {}, "does not say what shapes and types it takes. Give inputs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_verified_is_refused_with_its_cause(tmp_path, files, given, options, cause):
    write(tmp_path, files)
    with pytest.raises(opblame.InputError, match=cause):
        opblame.verify(tmp_path / given, **{"targets": "onnxruntime"} | options)


@pytest.mark.parametrize(
    ("model", "files", "inputs"),
    [
        ("model.json", {"model.json": PROGRAM, "config.json": b"{}", "inputs.json": POLYGRAPHY}, "inputs.json"),
        ("input_net.pt", {"input_net.pt": SCRIPT, "inputs.pt": TENSORS, "index.ts": b"let x"}, "inputs.pt"),
    ],
    ids=["paddle", "torchscript"],
)
def test_in_an_archive_the_content_tells_the_model_from_its_inputs(tmp_path, model, files, inputs):
    write(tmp_path, {"m.zip": zipped(files)})
    contents = archives.unpack(tmp_path / "m.zip", tmp_path / "out", 2**30)
    assert (contents.model.name, [path.name for path in contents.inputs]) == (model, [inputs])
    assert set(contents.unused) == files.keys() - {model, inputs}


def test_in_an_artifact_each_model_gets_its_weights_inputs_and_conversion(tmp_path):
    files = {
        **{"a/model.json": PROGRAM, "a/model.pdiparams": b"w", "a/inputs.json": POLYGRAPHY, "a/converted.onnx": b"x"},
        **{"b/net.pt": SCRIPT, "b/net.inputs.pt": TENSORS, "b/best.pth": TENSORS, "coverage.json": b"{}"},
        "source.zip": zipped({"package.json": b"{}", "index.ts": b"let x", "../escapes": b""}),
    }
    job_folder = JobFolder(tmp_path / "job").make()
    write(job_folder.given, {"artifact": zipped(files)})
    manifest = inventory.survey(job_folder, "models", 2**30)
    assert not manifest.problems
    assert {model.path: [f"{part.role} {part.name}" for part in model.parts[1:]] for model in manifest.models} == {
        "a/model.json": ["model_data model.pdiparams", "converted converted.onnx", "inputs inputs.json"],
        "b/net.pt": ["inputs net.inputs.pt"],
    }
