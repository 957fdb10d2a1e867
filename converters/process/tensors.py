"""Tensors at rest in files, which is how they travel between processes."""

import math
import mmap
import os
import uuid
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.containers import Layout, layout_of, with_layout
from opblame.converters.process.messages import Stored
from opblame.converters.sharing import Shared

ALIGNMENT = 64
STRIDE = 2**16
SMALL_BYTES = 1024
WINDOW_BYTES = 2**15
MAPPED_BYTES = 2**18
"""A map holds a file descriptor, and a graph may have thousands of smaller inputs."""


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float4", "float6_", "float8", "int2", "uint2", "int4", "uint4")):
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return dtype
    return np.dtype(name)


class DataFile:
    """A file of tensors. One that is `owned` is deleted when the last tensor in it is dropped."""

    def __init__(self, path: Path, owned: bool = False) -> None:
        self.path = path
        self._window = 0, b""
        if owned:
            weakref.finalize(self, path.unlink, missing_ok=True)

    def read(self, offset: int, length: int) -> bytes:
        """Small tensors lie side by side and are mostly read in order, so one read serves many."""
        start, data = self._window
        if not start <= offset <= start + len(data) - length:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                start, data = offset, os.pread(descriptor, max(length, WINDOW_BYTES), offset)
            finally:
                os.close(descriptor)
            if length < WINDOW_BYTES:
                self._window = start, data
        return data[offset - start : offset - start + length]


@dataclass(frozen=True, eq=False)
class Tensor(Shared):
    file: DataFile
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    layout: Layout | None = None
    """Of a sequence, a map or an optional with no value. The rest then describes all its elements, end to end."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def content(self) -> Hashable:
        """Equal for two small tensors of the same type, shape and bits. A large one is only equal to itself."""
        return object() if self.nbytes > SMALL_BYTES or self.layout else (self.dtype, self.shape, self.bits())

    def bits(self) -> bytes:
        return self._kept_bits if self.nbytes <= SMALL_BYTES else self.file.read(self.offset, self.nbytes)

    @cached_property
    def _kept_bits(self) -> bytes:
        return self.file.read(self.offset, self.nbytes) if self.nbytes else b""

    def array(self) -> Array:
        """A read-only view of the file. It holds memory only for as long as it is kept."""
        if not (nbytes := self.nbytes):
            return np.empty(self.shape, self.dtype)
        if nbytes < MAPPED_BYTES:
            return np.frombuffer(self.bits(), self.dtype).reshape(self.shape)
        with self.file.path.open("rb") as file:
            lead = self.offset % mmap.ALLOCATIONGRANULARITY
            view = mmap.mmap(file.fileno(), lead + self.nbytes, access=mmap.ACCESS_READ, offset=self.offset - lead)
        return np.frombuffer(view, self.dtype, self.size, lead).reshape(self.shape)

    def holds(self, array: Array) -> bool:
        """Bit for bit."""
        is_alike = (array.dtype, array.shape) == (self.dtype, self.shape)
        return is_alike and not (self.layout or layout_of(array)) and same_bits(self.array(), array)

    @property
    def structure(self) -> Layout:
        """What the shape is to a plain tensor."""
        return self.layout or Layout("tensor", self.shape)

    def describe(self) -> str:
        return self.structure.describe(type_name(self.dtype))


Values = dict[str, Tensor]


def same_bits(one: Array, other: Array) -> bool:
    """Of two arrays of one type and size. It ends soon after the first difference."""
    a, b = (np.ascontiguousarray(each).reshape(-1).view(np.uint8) for each in (one, other))
    if a.size % 8 == 0:
        a, b = a.view(np.uint64), b.view(np.uint64)
    return all(np.array_equal(a[at : at + STRIDE], b[at : at + STRIDE]) for at in range(0, a.size, STRIDE))


def type_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "UO" else _name(dtype)


@cache
def _name(dtype: np.dtype[Any]) -> str:
    """numpy works it out anew each time."""
    return dtype.name


def describe(array: Array) -> str:
    return (layout_of(array) or Layout("tensor", array.shape)).describe(type_name(array.dtype))


class Writer:
    """Appends tensors to one new file in `folder`."""

    def __init__(self, folder: Path, owned: bool = False) -> None:
        self.file = DataFile(folder / f"{uuid.uuid4().hex}.bin", owned)
        self._stream = self.file.path.open("wb")

    def add(self, array: Array) -> Tensor:
        layout, array = layout_of(array), np.asarray(array)
        if array.dtype.kind in "OS":
            array = array.astype(str)
        offset = self._stream.tell()
        self._stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self._stream.write(bytes(-array.nbytes % ALIGNMENT))
        return Tensor(self.file, offset, array.dtype, array.shape, layout)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()


def store(folder: Path, arrays: Mapping[str, Array], owned: bool = False) -> Values:
    with Writer(folder, owned) as writer:
        return {name: writer.add(array) for name, array in arrays.items()}


def to_json(values: Mapping[str, Tensor]) -> Stored:
    return {
        name: (str(t.file.path), t.offset, t.dtype.str if t.dtype.kind == "U" else _name(t.dtype), t.shape, t.layout)
        for name, t in values.items()
    }


def from_json(message: Stored, owned_in: Path | None = None) -> Values:
    """With `owned_in`, take over the files. They must lie in that folder, since a child may not be honest."""
    files = {}
    for name in {entry[0] for entry in message.values()}:
        if owned_in and Path(name).resolve().parent != owned_in:
            raise ValueError(f"a child process named a file outside its folder: {name}")
        files[name] = DataFile(Path(name), owned=owned_in is not None)
    return {
        name: Tensor(files[path], offset, dtype_named(dtype), tuple(shape), layout and Layout.from_json(layout))
        for name, (path, offset, dtype, shape, layout) in message.items()
    }


def arrays_from_json(message: Stored) -> dict[str, Array]:
    """Read-only views. Each file is mapped once, as a call may be fed thousands of its tensors."""
    mapped = cache(map_file)

    def view(tensor: Tensor) -> Array:
        if not tensor.nbytes:
            return tensor.array()
        return np.ndarray(tensor.shape, tensor.dtype, mapped(tensor.file.path), tensor.offset)

    return {name: with_layout(view(tensor), tensor.layout) for name, tensor in from_json(message).items()}


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
