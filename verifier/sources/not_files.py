"""Says what to give where a model's path is a folder, a hub's model id or an address. Nothing here uses the network."""

import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.model_names import OWN_SUFFIXES, SHARED_SUFFIXES

IsModel = Callable[[Path], bool]

FILES_SHOWN = 20
FILES_SEARCHED = 20_000
HUB_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
HUB_ADDRESS = re.compile(r"(?:https?:/(?:huggingface|hf)\.co|hf:)/([\w.-]+/[\w.-]+)(?:/(?:blob|resolve)/\w+/([^?]+))?")
"""As a Path spells it, with one slash after the scheme."""
WEIGHTS_ONLY = (".safetensors", ".bin", ".ckpt", ".h5", ".msgpack", ".gguf")
FILE_SUFFIXES = (*OWN_SUFFIXES, *SHARED_SUFFIXES, *WEIGHTS_ONLY, ".zip", ".tar", ".gz", ".tgz")
EXPORT_IT = "export it with `optimum-cli export onnx --model {} FOLDER`, or give the module to opblame.verify in Python"


def check_is_file(path: Path, is_model: IsModel) -> None:
    """Raises InputError with the files that could be meant, or with how to get them."""
    if path.is_dir():
        raise InputError(_about_folder(path, is_model))
    if path.exists():
        return
    if path.is_symlink():
        raise InputError(f"{path} is a link to {path.readlink()}, which is missing. Download or copy the file again.")
    if address := HUB_ADDRESS.search(path.as_posix()):
        raise InputError(f"opblame downloads nothing. {_about_hub(address[1], is_model, address[2])}")
    if {"http:", "https:"}.intersection(path.parts):
        raise InputError("opblame downloads nothing. Download the model, and give the path of its file.")
    if model_id := _hub_id(path):
        raise InputError(f"{path} does not exist. Check the path. {_about_hub(model_id, is_model)}")


def _about_folder(folder: Path, is_model: IsModel) -> str:
    if models := _models_in(folder, is_model):
        return f"{folder} is a folder. Give {_choice(models)}"
    if any(file.suffix in WEIGHTS_ONLY for file in _files_in(folder)):
        return f"{folder} is a folder of weights, with no graph: {EXPORT_IT.format(folder)}."
    return f"{folder} is a folder, and holds no ONNX, .pt2, TorchScript or Paddle model. Give a model's file."


def _hub_id(path: Path) -> str:
    """`OWNER/NAME` or `NAME`. An `opblame.toml` puts its own folder in front."""
    parts = [path.name] if path.parent.is_dir() else [path.parent.name, path.name]
    is_id = path.parents[len(parts) - 1].is_dir() and all(map(HUB_NAME.fullmatch, parts))
    return "/".join(parts) if is_id and path.suffix.lower() not in FILE_SUFFIXES else ""


def _about_hub(model_id: str, is_model: IsModel, file: str | None = None) -> str:
    lead = f"If you mean Hugging Face's {model_id}"
    snapshots = _hub_cache() / f"models--{model_id.replace('/', '--')}" / "snapshots"
    if models := [path for path in _models_in(snapshots, is_model) if path.match(file or "*")]:
        return f"{lead}, it is in your cache. Give {_choice(models)}"
    download = f'hf download {model_id} --include "{file or "*.onnx"}*" --local-dir FOLDER'
    return f"{lead}, run `{download}` and give a file from there. If it has no ONNX file, {EXPORT_IT.format(model_id)}."


def _hub_cache() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = Path(os.environ.get("HF_HOME") or caches / "huggingface")
    return Path(os.environ.get("HF_HUB_CACHE") or home / "hub").expanduser()


def _choice(models: list[Path]) -> str:
    more = f" and {len(models) - FILES_SHOWN} more" if len(models) > FILES_SHOWN else ""
    return f"{'one of these' if models[1:] else 'this file'}: {', '.join(map(str, models[:FILES_SHOWN]))}{more}"


def _models_in(folder: Path, is_model: IsModel) -> list[Path]:
    """The nearest first."""
    readable = (file for file in _files_in(folder) if os.access(file, os.R_OK) and file.is_file())
    return sorted(filter(is_model, readable), key=lambda file: (len(file.parts), file))


def _files_in(folder: Path) -> Iterator[Path]:
    def walk() -> Iterator[Path]:
        for parent, folders, files in os.walk(folder):
            # Installed packages hold models of their own, such as onnx's thousands of tests.
            folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "site-packages")
            yield from (Path(parent, name) for name in files)

    return islice(walk(), FILES_SEARCHED)
