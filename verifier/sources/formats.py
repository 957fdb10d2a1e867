"""Tells what kind of file a model is, by its content and without running any of it."""

import zipfile
from pathlib import Path
from typing import Literal

from opblame.verifier.schema.errors import InputError
from opblame.verifier.sources import paddle_files

Format = Literal["onnx", "pt2", "torchscript", "paddle"]

ZIP = b"PK\x03\x04"
SAVE_IT = "Save the model with torch.export.save(torch.export.export(model, inputs), 'model.pt2')."
NOT_CONTENT = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull`.",
    b"<": "is an HTML or XML page, most likely from a download that failed. Download the raw file again.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
}
TORCHSCRIPT_SUFFIXES = (".pt", ".pth", ".ts", ".jit", ".torchscript")
OWN_SUFFIXES = (".onnx", ".pt2", ".pdmodel")
SHARED_SUFFIXES = (".json", *TORCHSCRIPT_SUFFIXES)
"""Models have these, and so have other files."""
ABILITIES = dict.fromkeys((".pt2", *TORCHSCRIPT_SUFFIXES), "pt2") | dict.fromkeys(paddle_files.PROGRAMS, "paddle")


def ability(file_name: str) -> str:
    """What a worker needs for a model of this name: "pt2" for PyTorch's files, "paddle", or nothing."""
    return ABILITIES.get(Path(file_name).suffix.lower(), "")


def locate(path: Path) -> Path:
    """The model's own file. A Paddle model also goes by its folder, its prefix or its weights."""
    return paddle_files.locate(path)


def is_zip(path: Path) -> bool:
    return _head(path).startswith(ZIP)


def runs_code(path: Path) -> bool:
    """Whether opening this file as a model could run code that it holds. Paddle's ops read and write files."""
    return is_zip(path) or paddle_files.is_program(path)


def is_model(path: Path) -> bool:
    """For picking models from among other files. A .json or .pt file may be inputs, so there the content decides."""
    if (suffix := path.suffix.lower()) not in SHARED_SUFFIXES:
        return suffix in OWN_SUFFIXES
    try:
        return model_format(path) == ("paddle" if suffix == ".json" else "torchscript")
    except InputError:
        return False


def check_is_content(path: Path) -> bytes:
    """Refuse the things that take a binary file's place by accident. Returns the file's first bytes."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the file inside it.")
    if not (head := _head(path)):
        raise InputError(f"{path.name} is empty. Save or download it again.")
    for start, problem in NOT_CONTENT.items():
        # A safetensors file begins with a length, which may be any byte.
        if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(start) and not _is_safetensors(head):
            raise InputError(f"{path.name} {problem}")
    return head


def model_format(path: Path) -> Format:
    head = check_is_content(path)
    if path.suffix.lower() in paddle_files.CHECKPOINTS:
        raise InputError(f"{path.name} holds Paddle's weights, with no graph. {paddle_files.SAVE_IT}")
    if head.startswith(b"\x80") or _is_safetensors(head):
        raise InputError(f"{path.name} holds weights or a pickle, with no graph. {SAVE_IT}")
    if paddle_files.is_program(path):
        return "paddle"
    if path.suffix.lower() == ".json":
        raise InputError(
            f"{path.name} is not a Paddle model: give the .json file that paddle.jit.save wrote, as it wrote it. "
            "If it holds inputs, give it as inputs."
        )
    if not head.startswith(ZIP):
        return "onnx"
    try:
        with zipfile.ZipFile(path) as archive:
            names = {Path(name).name for name in archive.namelist()}
    except zipfile.BadZipFile:
        raise InputError(f"{path.name} is truncated or damaged. Save or download it again.") from None
    if names & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    if "constants.pkl" in names:
        return "torchscript"
    if "data.pkl" in names:
        raise InputError(f"{path.name} is a state_dict or checkpoint from torch.save, with no graph. {SAVE_IT}")
    raise InputError(f"{path.name} is a zip archive, not a model. Give the model's file itself.")


def external_files(model: Path) -> list[Path]:
    """The files beside a model that hold its weights."""
    if (kind := model_format(model)) == "paddle":
        return [file for file in [paddle_files.weights_of(model)] if file]
    from opblame.verifier.graph.onnx_files import external_paths

    return external_paths(model) if kind == "onnx" else []


def _is_safetensors(head: bytes) -> bool:
    return head[5:10] == b'\0\0\0{"'


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)
