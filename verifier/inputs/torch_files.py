"""Reads the tensors that torch.save wrote, without PyTorch and without running anything that the file names."""

import pickle
import zipfile
from collections import OrderedDict
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph import limits
from opblame.verifier.schema.errors import InputError

STORAGES = {
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "UntypedStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
WITHOUT_STORAGE = ("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
ELEMENT_TYPES = STORAGES | {name: name for name in WITHOUT_STORAGE}


class _Storage(NamedTuple):
    data: bytes
    element_type: str


def read_torch(archive: zipfile.ZipFile, pickle_name: str, label: str) -> object:
    """Arrays, in whatever tuples, lists and dicts they were saved."""
    return _Reader(archive, pickle_name, label).load()


class _Reader(pickle.Unpickler):
    """A pickle can change whatever it is handed, so it gets only strings, bound methods and a built-in type."""

    def __init__(self, archive: zipfile.ZipFile, pickle_name: str, label: str) -> None:
        self._archive, self._label = archive, label
        self._root = pickle_name.removesuffix("data.pkl")
        self._storages: dict[str, bytes] = {}
        self._big_endian = f"{self._root}byteorder" in archive.namelist() and self._entry("byteorder") == b"big"
        super().__init__(BytesIO(self._entry("data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.storage") and name in ELEMENT_TYPES:
            return ELEMENT_TYPES[name]
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return self._tensor
            case "torch._utils", "_rebuild_tensor_v3":
                return self._typed_tensor
            case "torch._utils", "_rebuild_parameter":
                return self._parameter
        raise InputError(
            f"{self._label} holds a {module}.{name}, and loading that could run code. "
            "Save only dense tensors, alone or in a plain tuple, list or dict."
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _, element_type, key, _, _ = saved
        if key not in self._storages:
            self._storages[key] = self._entry(f"data/{key}")
        return _Storage(self._storages[key], element_type)

    def _entry(self, name: str) -> bytes:
        entry = self._archive.getinfo(self._root + name)
        limits.check_tensor(f"A tensor of {self._label}", [entry.file_size], 1)
        return self._archive.read(entry)

    def _tensor(self, storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Array:
        """`rest` is requires_grad, the hooks, and perhaps the signs that PyTorch has yet to apply."""
        if storage.element_type not in ELEMENT_TYPES.values():
            raise pickle.UnpicklingError("unknown element type")
        dtype = np.dtype(storage.element_type)
        shape, size = [int(dim) for dim in shape], dtype.itemsize
        limits.check_tensor(f"A tensor of {self._label}", shape, size)
        if 0 in shape:
            return np.empty(shape, dtype)
        steps = [int(stride) * size for stride in strides]
        end = int(offset) * size + sum((dim - 1) * step for dim, step in zip(shape, steps, strict=True)) + size
        if min([offset, *steps]) < 0 or end > len(storage.data):
            raise pickle.UnpicklingError("a tensor lies outside its storage")
        array: Array = np.ndarray(shape, dtype, storage.data, offset * size, steps)
        array = array.byteswap() if self._big_endian else array
        pending = dict(rest[2] or {}) if len(rest) > 2 else {}
        array = array.conj() if pending.get("conj") else array
        return np.asarray(-array if pending.get("neg") else array)

    def _typed_tensor(self, storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Array:
        return self._tensor(_Storage(storage.data, rest[2]), offset, shape, strides, *rest[:2], *rest[3:])

    def _parameter(self, tensor: Array, *_: object) -> Array:
        return tensor
