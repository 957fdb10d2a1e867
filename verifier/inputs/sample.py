"""One value for each input of a model."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from opblame.converters.backend import Array
from opblame.converters.containers import layout_of


@dataclass(frozen=True)
class Sample:
    name: str
    """Short, for people."""
    origin: Literal["given", "generated", "probe"]
    arrays: dict[str, Array]
    """By the model's input names, in the model's exact dtypes. A sequence or a map is a `Container`."""
    step: int = 0
    """Its place in a run of steps, from 1. 0 where no step follows from it."""
    is_end: bool = False
    """It lies at an end of a range of shapes, and is only for the targets that build for one."""
    screened: bool = False
    """Its ops are checked only if its outputs differ."""


def fingerprint(arrays: Mapping[str, Array]) -> bytes:
    """Equal for equal arrays, so that repeats can be told without keeping them."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(repr((name, layout_of(array) or array.shape)).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes())
    return digest.digest()
