"""Finding the models in artifacts as people upload them."""

import io
import tarfile

import onnx
import pytest

from opblame.workers.sandbox.job_folder import JobFolder
from opblame.workers.sandboxed import inventory
from tests import models
from tests.integrations.stand_ins import zipped

PT2 = zipped({"model/archive_format": b"pt2"})


def tarred(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture
def job_folder(tmp_path):
    return JobFolder(tmp_path / "job").make()


def survey(job_folder, content, filename="models", max_bytes=2**40):
    (job_folder.given / "artifact").write_bytes(zipped(content) if isinstance(content, dict) else content)
    return inventory.survey(job_folder, filename, max_bytes)


def layout(manifest):
    return {model.path: [f"{part.role} {part.name}" for part in model.parts[1:]] for model in manifest.models}


@pytest.mark.parametrize(
    ("filename", "content", "path", "model"),
    [
        ("models", zipped({"out/m.onnx": b"x", "__MACOSX/out/._m.onnx": b""}), "out/m.onnx", b"x"),
        ("m.onnx", zipped({"m.onnx": b"x"}), "m.onnx", b"x"),
        ("m.onnx", b"x", "m.onnx", b"x"),
        ("m.pt2", PT2, "m.pt2", PT2),
        ("m.pt2", zipped({"m.pt2": PT2}), "m.pt2", PT2),
        ("m.tar.gz", tarred({"./M.ONNX": b"x"}), "M.ONNX", b"x"),
        ("models", zipped({"v1.2.tar.gz": tarred({"m.onnx": b"x"})}), "v1.2.tar.gz/m.onnx", b"x"),
        ("models", zipped({"a.zip": zipped({"b.tgz": tarred({"m.onnx": b"x"})})}), "a.zip/b.tgz/m.onnx", b"x"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_is_found_however_it_is_wrapped(job_folder, filename, content, path, model):
    manifest = survey(job_folder, content, filename)
    assert (layout(manifest), manifest.problems) == ({path: []}, [])
    assert (job_folder.results / "0").read_bytes() == model


def test_each_model_gets_its_own_files(job_folder, tmp_path):
    model = onnx.load(models.healthy(tmp_path))
    onnx.save(model, tmp_path / "big.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    files = {f"a/{name}": (tmp_path / name).read_bytes() for name in ("big.onnx", "weights.bin")}
    others = """a/test_data_set_0/input_0.pb a/inputs/x.npy a/README.md b/one.onnx b/one.inputs.npz b/two.pt2
        b/two.converted.onnx b/inputs.npz c/net.onnx c/net.pt2 c/input.npy d/net.pt2 d/converted.onnx"""
    manifest = survey(job_folder, files | dict.fromkeys(others.split(), b"x"))
    assert layout(manifest) == {
        "a/big.onnx": ["model_data weights.bin", "inputs x.npy", "inputs test_data_set_0/input_0.pb"],
        "b/one.onnx": ["inputs one.inputs.npz"],
        "b/two.pt2": ["converted two.converted.onnx"],
        "c/net.onnx": ["inputs input.npy"],
        "c/net.pt2": ["inputs input.npy"],
        "d/net.pt2": ["converted converted.onnx"],
    }
    assert [note.split()[0] for note in manifest.notes] == ["b/inputs.npz"]


def test_a_data_set_is_used_and_other_data_is_named(job_folder):
    names = [
        "m.onnx",
        "m.engine",
        "inputs/a/x.npz",
        "inputs/b/x.npz",
        "input_0.pb",
        "x.pb",
        "x.safetensors",
        "x.json",
        "config.json",
        "log.txt",
    ]
    manifest = survey(job_folder, dict.fromkeys(names, b"x"))
    assert layout(manifest) == {"m.onnx": ["inputs input_0.pb", "inputs 1/a/x.npz", "inputs 2/b/x.npz"]}
    assert [note.split()[0] for note in manifest.notes] == ["m.engine", "x.json", "x.pb", "x.safetensors"]


@pytest.mark.parametrize(
    ("filename", "content"),
    [("coverage", zipped({"index.html": b""})), ("report.pdf", b"%PDF")],
    ids=["zip", "bare"],
)
def test_an_artifact_with_no_model_is_no_problem(job_folder, filename, content):
    manifest = survey(job_folder, content, filename)
    assert (manifest.models, manifest.problems) == ([], [])


def test_an_archive_with_no_model_is_not_unpacked(job_folder):
    manifest = survey(job_folder, {"m.onnx": b"x", "source.tar.gz": tarred({"link": "elsewhere"})})
    assert (layout(manifest), manifest.problems) == ({"m.onnx": []}, [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"../m.onnx": b"x"}, "leads out"),
        ({"m.tgz": tarred({"m.onnx": "../../../given/artifact"})}, "is a link"),
        (zipped({"m.onnx": b"x"})[:-10], "can't be unpacked"),
        (b"<html>", "can't be unpacked"),
        ({"m.onnx": bytes(200_000)}, "bytes allowed"),
        ({"m.tgz": tarred({"filler": bytes(200_000), "m.onnx": b"x"})}, "bytes allowed"),
        ({f"{number}.zip": zipped({"m.onnx": bytes(60_000)}) for number in range(2)}, "bytes allowed"),
        ({"a.zip": zipped({"b.zip": zipped({"c.zip": zipped({"m.onnx": b"x"})})})}, "3 deep"),
        ({f"{number}.onnx": b"x" for number in range(101)}, "more than 100 models"),
        (dict.fromkeys(["a.onnx", "b.onnx", "converted.onnx"], b"x"), "unclear which model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_verified_is_a_problem(job_folder, content, cause):
    [problem] = survey(job_folder, content, "artifacts.zip", max_bytes=100_000).problems
    assert cause in problem
    assert not list(job_folder.results.glob("work/*.onnx"))
