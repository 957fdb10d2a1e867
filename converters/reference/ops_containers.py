"""Sequences, maps and optionals. An optional is its value, or None."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..backend import Array
from .corrections import ML, Call, choose, corrects


@corrects("Optional")
def optional(call: Call, value: Any = None, *, type: Any = None) -> tuple[Any]:
    return (value,)


@corrects("Identity")
def identity(call: Call, value: Any) -> tuple[Any]:
    return (value,)


@corrects("SequenceInsert")
def sequence_insert(call: Call, items: list[Array], item: Array, position: Array | None = None) -> list[Array]:
    at = len(items) if position is None else position.item()
    if abs(at) > len(items):
        raise IndexError(f"position {at} in a sequence of {len(items)}")
    return [*items[:at], item, *items[at:]]


@corrects("ZipMap", domain=ML)
def zip_map(
    call: Call, x: Array, *, classlabels_strings: Sequence[str] = (), classlabels_int64s: Sequence[int] = ()
) -> list[dict[Any, Any]]:
    labels = classlabels_strings or classlabels_int64s
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x)]


@corrects("DictVectorizer", domain=ML)
def dict_vectorizer(
    call: Call, x: Mapping[Any, Any], *, string_vocabulary: Sequence[str] = (), int64_vocabulary: Sequence[int] = ()
) -> Array:
    if not x:
        raise NotImplementedError("an empty map, which does not tell its type")
    dtype = np.asarray(next(iter(x.values()))).dtype
    missing, dtype = ("", np.dtype(object)) if dtype.kind in "OU" else (0, dtype)
    return np.array([[np.asarray(x.get(key, missing)).item() for key in string_vocabulary or int64_vocabulary]], dtype)


@corrects("CastMap", domain=ML)
def cast_map(
    call: Call, x: Mapping[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Array:
    keys = sorted(x) if map_form == "DENSE" else range(max_map)
    values = np.array([[np.asarray(x.get(key, 0)).item() for key in keys]], object)
    if cast_to == "TO_STRING" and not all(isinstance(value, str) for value in values.flat):
        raise NotImplementedError("numbers as text, whose form the specification leaves open")
    return values.astype(choose({"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": object}, cast_to))
