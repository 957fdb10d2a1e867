"""Reads the arrays in a file or folder. The format is told by content, since uploads lose their suffixes."""

import base64
import json
import math
import pickle
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
import safetensors
from numpy.lib import format as npy

from opblame.converters.backend import Array
from opblame.verifier.graph import limits
from opblame.verifier.inputs.protos import Serialised
from opblame.verifier.inputs.torch_files import read_torch
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.file_content import ZIP, check_is_content, natural_order

FORMATS = "Inputs may be .npz, .npy, .safetensors, tensors from torch.save, ONNX test_data_set folders or JSON."
SUFFIXES = (".npz", ".npy", ".safetensors", ".pt", ".pth", ".json", ".pb")
"""Of the files that count in a folder of samples."""
TEST_INPUT, TEST_DATA_SET = r"input_(\d+)\.pb", r"test_data_set_?(\d+)"
SAFETENSORS_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# What the parsers raise on bytes that are not what they expect.
DAMAGE = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    ValueError,
    pickle.UnpicklingError,
    safetensors.SafetensorError,
    zipfile.BadZipFile,
    zlib.error,
)
JSON_START = re.compile(rb"[\xef\xbb\xbf\xff\xfe\s\0]*[\[{]")


def read_path(
    path: Path, names: list[str], has_containers: bool = False, label: str = ""
) -> Iterator[tuple[str, object]]:
    """Labels, each with arrays alone or in lists and dicts. `names` are the model's inputs.

    Where the model `has_containers`, a `.pb` file may hold one, and is left `Serialised`.
    """
    try:
        if path.is_dir():
            yield from _read_folder(path, names, has_containers, label or path.resolve().name)
        else:
            yield label or path.name, _read_file(path, names, has_containers, label or path.name)
    except OSError as error:
        raise InputError(f"Can't read {error.filename or path}: {error.strerror or error}.") from None


def samples_in(path: Path, notes: list[str]) -> list[Path]:
    """The files of a folder of samples, and its folders in turn. Anything else is a source by itself."""
    try:
        if not path.is_dir() or _numbered(path, TEST_INPUT) or _numbered(path, TEST_DATA_SET):
            return [path]
        inside = sorted((each for each in path.iterdir() if not each.name.startswith((".", "__"))), key=natural_order)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror or error}.") from None
    used = [each for each in inside if each.suffix.lower() in SUFFIXES or (each.is_dir() and not each.is_symlink())]
    if not used:
        raise InputError(
            f"The folder {path} holds no samples: no input_0.pb, and no file with a known suffix. {FORMATS}"
        )
    if others := sorted(each.name for each in set(inside).difference(used)):
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        notes.append(f"Not used from the folder {path.resolve().name}: {', '.join(others[:3])}{more}.")
    return [sample for each in used for sample in samples_in(each, notes)]


def _read_folder(folder: Path, names: list[str], has_containers: bool, label: str) -> Iterator[tuple[str, object]]:
    if files := _numbered(folder, TEST_INPUT):
        protos = [_proto(file, f"{label}/{file.name}") for file in files]
        if has_containers:
            yield label, tuple(protos)
            return
        tensors = [proto.tensor() for proto in protos]
        by_name = dict(tensors)
        named = len(by_name) == len(tensors) and by_name.keys() <= set(names)
        yield label, by_name if named else [array for _, array in tensors]
    elif parts := _numbered(folder, TEST_DATA_SET):
        for part in parts:
            yield from read_path(part, names, has_containers, f"{label}/{part.name}" if "/" in label else "")
    else:
        raise InputError(f"The folder {folder} holds no input_0.pb and no test_data_set_0. {FORMATS}")


def _numbered(folder: Path, pattern: str) -> list[Path]:
    found = [(int(match[1]), path) for path in folder.iterdir() if (match := re.fullmatch(pattern, path.name))]
    return [path for _, path in sorted(found)]


def _read_file(path: Path, names: list[str], has_containers: bool, label: str) -> object:
    head = check_is_content(path)
    try:
        if head.startswith((npy.MAGIC_PREFIX, ZIP[:2])):
            with path.open("rb") as stream:
                return _read_binary(stream, path.stat().st_size, label)
        if head[5:9] == b"\0\0\0{":
            return _read_safetensors(path)
        if JSON_START.match(head) or path.suffix.lower() == ".json":
            return _read_json(path, label)
    except DAMAGE:
        raise InputError(f"{label} is truncated or damaged. Save or download it again.") from None
    if head.startswith(b"\x80"):
        raise InputError(
            f"{label} is a pickle, and loading one could run code. "
            "Save the arrays with numpy.savez, or with torch.save in its default format."
        )
    if has_containers:
        return _proto(path, label)
    name, array = _proto(path, label).tensor()
    return {name: array} if name in names else array


def _read_binary(stream: IO[bytes], size: int, label: str) -> object:
    is_npy = stream.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX
    stream.seek(0)
    if is_npy:
        return _read_npy(stream, size, label)
    with zipfile.ZipFile(stream) as archive:
        files = {entry.filename.rpartition("/")[2]: entry.filename for entry in archive.infolist()}
        if files.keys() & {"constants.pkl", "archive_format", "serialized_exported_program.json"}:
            raise InputError(f"{label} is a model, not its inputs. {FORMATS}")
        if "data.pkl" in files:
            return read_torch(archive, files["data.pkl"], label)
        arrays = {}
        for entry in archive.infolist():
            if not entry.filename.endswith(".npy"):
                raise InputError(f"{label} is a zip archive of other files than arrays. Unpack it first. {FORMATS}")
            name = entry.filename.removesuffix(".npy")
            with archive.open(entry) as member:
                arrays[name] = _read_npy(member, entry.file_size, f"{name} in {label}")
        return arrays


def _read_npy(stream: IO[bytes], size: int, label: str) -> Array:
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        raise InputError(
            f"{label} holds Python objects, and loading them could run code. "
            "Strings, as from pandas, need .astype(str) before they are saved, and numbers .astype(numpy.float32) or "
            "the like. Save one plain array for each input, with numpy.savez(file, **inputs), and lists and dicts "
            "as JSON."
        )
    limits.check_tensor(label, shape, dtype.itemsize)
    if math.prod(shape) * dtype.itemsize > size - stream.tell():
        raise EOFError
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def _read_safetensors(path: Path) -> dict[str, Array]:
    # The format stores every byte that it declares.
    limits.check_tensor(f"The tensors of {path.name}", [path.stat().st_size], 1)
    arrays = {}
    for name, tensor in safetensors.deserialize(path.read_bytes()):  # type: ignore[no-untyped-call]
        if tensor["dtype"] not in SAFETENSORS_TYPES:
            raise InputError(f"{name} in {path.name} is of type {tensor['dtype']}, which opblame does not read.")
        dtype = np.dtype(SAFETENSORS_TYPES[tensor["dtype"]])
        arrays[name] = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    return arrays


def _read_json(path: Path, label: str) -> object:
    """Plain lists, or Polygraphy's arrays."""

    def decode(pairs: list[tuple[str, Any]]) -> object:
        if len(entry := dict(pairs)) < len(pairs):
            ((twice, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{label} has the key {twice!r} twice. For several samples, write a list of objects.")
        text = entry.get("array", entry.get("tensor"))
        if isinstance(text, str):
            raw = base64.b64decode(text, validate=True)
            return _read_binary(BytesIO(raw), len(raw), f"An array in {label}")
        if entry.get("polygraphy_class") == "RunResults":
            raise InputError(f"{label} holds Polygraphy's outputs. Give the file from its --save-inputs.")
        return entry

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=decode)
    except json.JSONDecodeError as error:
        raise InputError(f"{label} is not valid JSON: {error}. Save it again.") from None
    except UnicodeDecodeError as error:
        raise InputError(
            f"{label} is not valid JSON: byte {error.start} is not {error.encoding}. Save it as UTF-8."
        ) from None


def _proto(path: Path, label: str) -> Serialised:
    check_is_content(path)
    return Serialised(path, label, FORMATS)
