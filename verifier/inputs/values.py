"""Random values that are valid for an input's role."""

import math
import re
from enum import IntEnum

import ml_dtypes
import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import DType
from opblame.verifier.inputs.declared import Shape
from opblame.verifier.inputs.roles import Role

Random = np.random.Generator

WORDS = ("a", "the", "Cat", "two words", "7", "naïve")
SMALL = 9
"""Ordinary integers lie within this of zero."""
MASKED = -1e4


class Caution(IntEnum):
    """How far to retreat from varied values, after the reference has refused them."""

    NONE = 0
    LIKE_EXAMPLE = 1
    NARROW = 2
    CONSTANT = 3


def is_integer(dtype: DType) -> bool:
    return re.fullmatch(r"u?int\d+", dtype.name) is not None


def integer_limits(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    if not is_integer(dtype):
        return -(2**24), 2**24
    info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(info.min), int(info.max)


def as_rows(array: Array) -> Array:
    """A view with the last axis as rows."""
    width = array.shape[-1] if array.ndim else 1
    return array.reshape(array.size // width if width else 0, width)


def cast(values: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.asarray(values).astype(dtype), order="C")


def fill(
    role: Role,
    dtype: DType,
    shape: Shape,
    random: Random,
    turn: int = 0,
    caution: Caution = Caution.NONE,
    example: Array | None = None,
) -> Array:
    """`turn` counts the samples, so that what has few valid values takes each in turn."""
    if not math.prod(shape):
        return np.empty(shape, dtype)
    if example is not None and example.size and _follows_example(role, dtype, caution):
        if example.shape == shape and (role.kind == "setting" or caution > Caution.LIKE_EXAMPLE):
            return example
        if not is_integer(dtype) or caution > Caution.LIKE_EXAMPLE:
            return np.resize(example, shape)
        values = random.integers(int(example.min()), int(example.max()), shape, _wide(dtype), endpoint=True)
        return cast(_avoiding(values, role, int(example.max())), dtype)
    if role.exactly is not None and caution < Caution.CONSTANT:
        values = np.resize(np.array(role.exactly), shape)
    elif dtype.kind in "OU":
        values = np.array(WORDS)[random.integers(len(WORDS), size=shape)]
    elif role.kind == "mask":
        values = _mask(shape, dtype, random, turn, caution) != role.inverted
    elif role.kind == "bias":
        values = np.where(_mask(shape, dtype, random, turn, caution), 0, MASKED)
    elif dtype.kind == "c":
        values = random.standard_normal(shape) + 1j * random.standard_normal(shape)
    elif floats.is_float(dtype) and role.kind in ("value", "setting"):
        values = _floats(role, shape, random, turn)
    else:
        values = _integers(role, dtype, shape, random, caution)
    return cast(values, dtype)


def _wide(dtype: DType) -> type[np.uint64 | np.int64]:
    return np.uint64 if dtype.name == "uint64" else np.int64


def _follows_example(role: Role, dtype: DType, caution: Caution) -> bool:
    if caution == Caution.NONE:
        return role.kind == "setting" or (role.kind == "index" and role.high == math.inf)
    return caution == Caution.CONSTANT or is_integer(dtype)


def _mask(shape: Shape, dtype: DType, random: Random, turn: int, caution: Caution) -> Array:
    """Every row keeps its first element and, where it can, drops another, so no row is empty either way round."""
    if math.prod(shape) == 1 and len(shape) < 2:
        return np.full(shape, (turn + bool(caution)) % 2 == 0)
    mask = np.ones(shape, bool)
    rows = as_rows(mask)
    count, width = rows.shape
    if width == 1 or caution == Caution.CONSTANT:
        return mask
    if dtype.kind == "b":
        rows[:, 1:] = random.random((count, width - 1)) < 0.6
        rows[np.arange(count), random.integers(1, width, count)] = False
    else:
        # As a tokenizer pads: on the right, up to the longest row.
        rows[:] = np.arange(width) < random.integers((width + 1) // 2, width, (count, 1))
        rows[0] |= count > 1
    return mask


def _floats(role: Role, shape: Shape, random: Random, turn: int) -> Array:
    if math.isfinite(role.low) and math.isfinite(role.high):
        return np.asarray(role.low + (role.high - role.low) * random.uniform(0.05, 0.95, shape))
    values = np.asarray(random.standard_normal(shape))
    if math.isfinite(role.low):
        return np.asarray(role.low + 0.1 + np.abs(values))
    if math.isfinite(role.high):
        return np.asarray(role.high - 0.1 - np.abs(values))
    if role.likely_positive and turn == 0:
        return np.asarray(0.1 + np.abs(values))
    if values.size > 1 and abs(np.sign(values).sum()) == values.size:
        values.flat[-1] *= -1
    return np.asarray(values + np.copysign(0.1, values)) if role.divides else values


def _integers(role: Role, dtype: DType, shape: Shape, random: Random, caution: Caution) -> Array:
    low, high = _integer_range(role, dtype, caution)
    count, span = math.prod(shape), high - low + 1
    if role.columns and caution == Caution.NONE:
        places = _distinct(math.prod(role.columns), count // len(role.columns), random)
        return np.stack(np.unravel_index(places, role.columns), axis=-1).reshape(shape)
    if role.distinct_along is not None and count > span:
        lanes = np.moveaxis(values := np.empty(shape, np.int64), role.distinct_along, -1)
        starts = random.integers(span, size=(*lanes.shape[:-1], 1))
        lanes[...] = low + (starts + _distinct(span, lanes.shape[-1], random)) % span
        return values
    if role.distinct_along is not None or role.kind == "length":
        values = low + _distinct(span, count, random)
        if role.kind == "length" and count == 1:
            values[0] = max(low, high - 1)
        elif role.kind == "length" and high not in values:
            values[0] = high
        return values.reshape(shape)
    values = random.integers(low, high, count, endpoint=True)
    if role.kind != "setting" and count > 1:
        # Both ends of the range, where a narrowed type or a bound that is off by one shows.
        values[random.choice(count, 2, replace=False)] = low, high
    return _avoiding(values, role, high).reshape(shape)


def _integer_range(role: Role, dtype: DType, caution: Caution) -> tuple[int, int]:
    least, most = integer_limits(dtype)
    reach = SMALL if dtype.itemsize > 1 else 255
    if role.kind == "value":
        low = max(role.low, min(-reach, role.high - reach))
        high = min(role.high, max(reach, role.low + reach))
    else:
        low = role.low if math.isfinite(role.low) else 0
        high = role.high if math.isfinite(role.high) else low + reach
    first = min(max(math.ceil(low), least), most)
    last = max(min(math.floor(high), most), first)
    if caution:
        first = min(max(first, 0), last)
        last = min(last, first + {Caution.LIKE_EXAMPLE: 3, Caution.NARROW: 1, Caution.CONSTANT: 0}[caution])
    return first, last


def _distinct(span: int, count: int, random: Random) -> Array:
    """Values below `span` that repeat only when they must."""
    return np.resize(random.choice(span, min(span, count), replace=False), count)


def _avoiding(values: Array, role: Role, high: int) -> Array:
    if not role.avoid:
        return values
    spare = next(value for step in range(len(role.avoid) + 1) if (value := high + step) not in role.avoid)
    if high in role.avoid and high - 1 not in role.avoid and high - 1 >= max(role.low, 1):
        spare = high - 1
    return np.where(np.isin(values, list(role.avoid)), spare, values)
