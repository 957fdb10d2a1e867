"""Tells what kind of file a model is, by its content and without running any of it."""

import zipfile
from pathlib import Path
from typing import Literal

from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.file_content import ZIP, check_is_content, is_safetensors, read_head
from opblame.verifier.schema.model_names import OWN_SUFFIXES, SHARED_SUFFIXES
from opblame.verifier.sources import paddle_files
from opblame.verifier.sources.not_files import check_is_file

Format = Literal["onnx", "pt2", "torchscript", "paddle"]

SAVE_IT = "Save the model with torch.export.save(torch.export.export(model, inputs), 'model.pt2')."


def locate(path: Path) -> Path:
    """The model's own file. A Paddle model also goes by its folder, its prefix or its weights."""
    return paddle_files.locate(path)


def is_zip(path: Path) -> bool:
    return read_head(path).startswith(ZIP)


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


def model_format(path: Path) -> Format:
    check_is_file(path, is_model)
    head = check_is_content(path)
    if path.suffix.lower() in paddle_files.CHECKPOINTS:
        raise InputError(f"{path.name} holds Paddle's weights, with no graph. {paddle_files.SAVE_IT}")
    if head.startswith(b"\x80") or is_safetensors(head):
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
