"""Finds the files of a Paddle inference model, without Paddle. Cheap to import."""

import re
from pathlib import Path

from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.file_content import check_is_weights
from opblame.verifier.schema.model_names import PADDLE_SUFFIXES

WEIGHTS = ".pdiparams"
CHECKPOINTS = (".pdparams", ".pdopt", WEIGHTS)
SAVE_IT = "Save an inference model with paddle.jit.save(layer, 'folder/model', input_spec), and give its model.json."
HEAD_BYTES = 256
MAGIC = re.compile(rb'\s*\{\s*"base_code"\s*:')
"""Paddle sorts its keys, so this one comes first. JSON that holds inputs never has it."""


def is_program(path: Path) -> bool:
    if path.suffix.lower() == ".pdmodel":  # A protobuf, which has no mark of its own.
        return True
    with path.open("rb") as file:
        return is_start_of_json_program(file.read(HEAD_BYTES))


def is_start_of_json_program(head: bytes) -> bool:
    return bool(MAGIC.match(head.removeprefix(b"\xef\xbb\xbf")))


def locate(path: Path) -> Path:
    """The program that a folder, a prefix or a file of weights stands for. Any other path comes back as it is."""
    if path.is_dir():
        files = [file for file in sorted(path.iterdir()) if file.suffix.lower() in PADDLE_SUFFIXES]
    elif path.exists() and path.suffix != WEIGHTS:
        return path
    else:
        prefix = path.name.removesuffix(WEIGHTS)
        files = [path.with_name(prefix + suffix) for suffix in PADDLE_SUFFIXES] if prefix else []
    found = newest_forms([file for file in files if file.is_file() and is_program(file)])
    if len(found) > 1:
        raise InputError(f"{path} holds several Paddle models: {', '.join(file.name for file in found)}. Give one.")
    return found[0] if found else path


def newest_forms(programs: list[Path]) -> list[Path]:
    """Where a model was saved in both forms, the .json stands for it."""
    return [path for path in programs if path.suffix != ".pdmodel" or path.with_suffix(".json") not in programs]


def weights_of(program: Path) -> Path | None:
    if not (weights := program.with_suffix(WEIGHTS)).is_file():
        return None
    check_is_weights(weights)
    return weights
