"""The operator's own converters for Torch-TensorRT, as the environment names them. Cheap to import."""

import os
from pathlib import Path

VARIABLE = "OPBLAME_TORCH_TENSORRT_CONVERTERS"


def converters() -> list[str]:
    """Names of modules, and absolute paths of files."""
    entries = filter(None, map(str.strip, os.environ.get(VARIABLE, "").split(os.pathsep)))
    return [str(Path(entry).expanduser().resolve()) if entry.endswith(".py") else entry for entry in entries]


def files() -> list[Path]:
    return [Path(entry) for entry in converters() if entry.endswith(".py")]
