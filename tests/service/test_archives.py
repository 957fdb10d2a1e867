"""Archives as people pack them, and as attackers do."""

import io
import stat
import tarfile
import zipfile

import pytest

from opblame.verifier.schema.errors import InputError
from opblame.workers.sandboxed import archives

ROOM = 2**40


def pack(path, members):
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
            for name, content in members.items():
                info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return path


def refusal(archive, room=ROOM):
    """The message, once it is sure that nothing was written outside the folder given."""
    with pytest.raises(InputError, match=archive.name) as caught:
        archives.unpack(archive, archive.parent / "deep" / "out", room)
    assert {path for path in archive.parent.rglob("*") if path.is_file() and "out" not in path.parts} == {archive}
    return str(caught.value)


@pytest.mark.parametrize("name", ["m.zip", "M.ZIP", "m.tar", "m.tar.gz"])
@pytest.mark.parametrize("prefix", ["", "./", "export/v2/", "export\\"])
def test_the_model_and_its_inputs_are_found_among_litter(tmp_path, name, prefix):
    wanted = ["model.onnx", "model.onnx.data", "inputs.npz", "test_data_set_0/input_0.pb", "config.json", "logits.npy"]
    litter = ["__MACOSX/._model.onnx", f"{prefix}._model.onnx", f"{prefix}.DS_Store"]
    members = {prefix + file: file.encode() for file in wanted} | dict.fromkeys(litter, b"litter")
    contents = archives.unpack(pack(tmp_path / name, members), tmp_path / "out", ROOM)
    assert contents.model.read_bytes() == b"model.onnx"
    assert contents.model.with_name("model.onnx.data").exists()
    assert [path.name for path in contents.inputs] == ["inputs.npz", "test_data_set_0"]
    assert [file.rpartition("/")[2] for file in contents.unused] == ["config.json", "logits.npy", "model.onnx.data"]


@pytest.mark.parametrize("name", ["m.zip", "m.tar"])
@pytest.mark.parametrize("path", ["../escaped", "a/../../escaped", "..\\escaped", "{folder}/escaped"])
def test_a_path_that_escapes_is_refused(tmp_path, name, path):
    assert "leads out" in refusal(pack(tmp_path / name, {"m.onnx": b"m", path.format(folder=tmp_path): b"x"}))


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.CHRTYPE])
def test_links_and_devices_in_a_tar_are_refused(tmp_path, kind):
    link = tarfile.TarInfo("weights")
    link.type, link.linkname = kind, "m.onnx"
    assert "link or a device" in refusal(pack(tmp_path / "m.tar", {"m.onnx": b"m", link: b""}))


def test_a_link_in_a_zip_is_refused(tmp_path):
    link = zipfile.ZipInfo("weights")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert "link or a device" in refusal(pack(tmp_path / "m.zip", {"m.onnx": b"m", link: b"m.onnx"}))


@pytest.mark.parametrize("name", ["m.zip", "m.tgz"])
def test_a_bomb_is_refused_before_anything_is_written(tmp_path, monkeypatch, name):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1000)
    assert "unpacks to more" in refusal(pack(tmp_path / name, {"m.onnx": bytes(2**22)}))
    assert not (tmp_path / "deep").exists()


def test_the_limits_on_disk_and_entries_hold(tmp_path, monkeypatch):
    archive = pack(tmp_path / "m.zip", {"m.onnx": bytes(100), "a": b"", "b": b""})
    assert "99 bytes allowed" in refusal(archive, room=99)
    monkeypatch.setattr(archives, "MAX_FILES", 2)
    assert "more than 2 entries" in refusal(archive)


@pytest.mark.parametrize(("names", "found"), [(["notes.txt"], "none"), (["a.onnx", "b.pt2"], "a.onnx, b.pt2")])
def test_which_model_is_meant_is_never_guessed(tmp_path, names, found):
    assert f"holds {found}" in refusal(pack(tmp_path / "m.zip", dict.fromkeys(names, b"x")))


@pytest.mark.parametrize("name", ["m.zip", "m.tar", "m.tgz"])
@pytest.mark.parametrize("size", [0, 700])
def test_a_truncated_archive_is_named(tmp_path, name, size):
    archive = pack(tmp_path / name, {"m.onnx": str([n**5 for n in range(999)]).encode()})
    archive.write_bytes(archive.read_bytes()[:size])
    assert "can't be unpacked" in refusal(archive)
