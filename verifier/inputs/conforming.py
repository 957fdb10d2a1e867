"""Makes of a given value the array that an input takes, or says why it can't be."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opblame.converters import containers, packing
from opblame.converters.backend import Array
from opblame.converters.process.tensors import type_name
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import DType, Input
from opblame.verifier.graph.value_types import Wrapper
from opblame.verifier.inputs.declared import mismatch, shape_problem, show
from opblame.verifier.inputs.protos import Serialised
from opblame.verifier.inputs.values import integer_limits, is_integer
from opblame.verifier.schema.errors import InputError


@dataclass(frozen=True)
class Conformer:
    declared: Input
    inputs: Sequence[Input]
    notes: list[str]

    def conform(self, value: object, label: str) -> Array:
        declared, subject = self.declared, f"{label}: {self.declared.name}"
        if isinstance(value, Serialised):
            value = value.read(declared.wrappers)
        if not declared.wrappers:
            return self._tensor(value, subject, subject)
        return containers.pack(self._held(value, declared.wrappers, subject, subject), declared.dtype)

    def _held(self, value: object, wrappers: Sequence[Wrapper], place: str, subject: str) -> object:
        if not wrappers:
            return self._tensor(value, place, subject)
        kind, *inner = wrappers
        if kind == "optional":
            return None if value is None else self._held(value, inner, place, subject)
        if kind == "map":
            if not isinstance(value, Mapping):
                raise mismatch(f"{place} must be a map: a dict, or an object in JSON", self.inputs)
            held = {self._key(k, place): self._held(v, inner, f"{place}[{k!r}]", subject) for k, v in value.items()}
            if len(held) < len(value):
                raise mismatch(f"{place} has a key twice", self.inputs)
            return held
        if not isinstance(value, list | tuple):
            # A file of arrays has no lists, so the items lie along the first axis.
            stacked = as_array(value, place) if hasattr(value, "shape") else np.empty(())
            if not stacked.ndim or (not inner and shape_problem(self.declared, stacked.shape[1:])):
                raise mismatch(f"{place} must be a sequence: a list, or an array with an axis more", self.inputs)
            value = [stacked[at, ...] for at in range(len(stacked))]
        return [self._held(item, inner, f"{place}[{at}]", subject) for at, item in enumerate(value)]

    def _key(self, key: object, place: str) -> str | int:
        """JSON writes every key as a string."""
        if self.declared.text_keys and isinstance(key, str):
            return str(key)
        if not self.declared.text_keys and re.fullmatch(r"-?\d{1,18}", str(key)):
            return int(str(key))
        kind = "a string" if self.declared.text_keys else "an integer"
        raise mismatch(f"{place} has the key {key!r}, which is not {kind}", self.inputs)

    def _tensor(self, value: object, place: str, subject: str) -> Array:
        array = as_array(value, place)
        if problem := shape_problem(self.declared, array.shape):
            raise mismatch(f"{place} has the shape {show(array.shape)}, but {problem}", self.inputs)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        have, want, written = array.dtype, self.declared.dtype, is_literal(value)
        if have.name == f"void{8 * want.itemsize}" and not have.names and not packing.is_native(want):
            # This is how numpy saves the types that it lacks.
            array = array.view(want)
        elif want.kind in "UO" and (have.kind in "USO" or not array.size):
            texts = [text.decode(errors="replace") if isinstance(text, bytes) else str(text) for text in array.flat]
            array = np.array(texts, want).reshape(array.shape)
        elif have != want:
            try:
                array = _cast(_as_kind(array, want) if written else array, want)
            except ValueError as error:
                raise mismatch(f"{place} is {type_name(have)}, {error} {type_name(want)}", self.inputs) from None
            if not written and (note := f"{subject} was cast from {have.name} to {want.name}.") not in self.notes:
                self.notes.append(note)
        return np.asarray(array, order="C")


def is_literal(value: object) -> bool:
    """Whether it is written out, in JSON or as Python's own lists and numbers, and so has no element type."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return not (hasattr(value, "dtype") or isinstance(value, Mapping | Serialised))


def as_array(value: Any, what: str) -> Array:
    if is_literal(value):
        return _from_literal(value, what)
    try:
        if hasattr(value, "detach"):
            # PyTorch hands numpy no bfloat16 or float8, but float32 holds both exactly.
            name = str(value.dtype).removeprefix("torch.")
            if name.startswith(("bfloat", "float8")):
                return np.asarray(value.float().numpy(force=True)).astype(name)
            value = value.numpy(force=True)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} is not an array: {error}") from None
    if array.dtype.kind == "O" and not all(isinstance(element, str | bytes) for element in array.flat):
        advice = " Convert it first, with .astype(str) or .astype(numpy.float32)." if array.ndim else ""
        raise InputError(
            f"{what} is not an array of numbers or strings, but a {type(value).__name__} of other things.{advice}"
        )
    return array


def _from_literal(value: object, what: str) -> Array:
    """numpy would make text of numbers that stand beside a string, and objects of much else."""
    try:
        elements = np.array(value, object)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} is not an array: {error}") from None
    flat = elements.reshape(-1)
    kinds = set(map(type, flat))
    if any(issubclass(kind, list | tuple) for kind in kinds):
        raise InputError(f"{what} is not an array: its rows differ in length.")
    if type(None) in kinds:
        raise InputError(f'{what} holds a null. Write NaN for a missing number, or "" for a missing string.')
    if kinds and all(issubclass(kind, str | bytes) for kind in kinds):
        return elements
    if odd := [element for element in flat if not isinstance(element, int | float | complex | np.number | np.bool_)][
        :1
    ]:
        raise InputError(f"{what} is not an array of only numbers or only strings: it holds {odd[0]!r:.40}.")
    array = np.array(flat.tolist()).reshape(elements.shape)
    try:  # Whole numbers past 64 bits are left as objects.
        return array.astype(np.float64) if array.dtype.kind == "O" else array
    except OverflowError:
        raise InputError(f"{what} holds a number that is too large for any type.") from None


def _as_kind(array: Array, want: DType) -> Array:
    """Writers differ on `1` and `1.0`, so in text either stands for both."""
    if array.dtype.kind in "iu" and floats.is_float(want):
        return array.astype(np.float64)
    is_whole = array.dtype.kind == "f" and bool(((np.abs(array) <= 2**53) & (array == np.round(array))).all())
    return array.astype(np.int64) if is_whole and (is_integer(want) or want.kind == "b") else array


def _cast(array: Array, want: DType) -> Array:
    """Between floats, or between integers and booleans. A change of kind is more likely a mistake than a shorthand."""
    if all(floats.is_float(dtype) or dtype.kind == "c" for dtype in (array.dtype, want)):
        if (array.dtype.kind == "c") != (want.kind == "c"):
            raise ValueError("not")
        cast = np.asarray(floats.narrow(array, want))
        fits = np.array_equal(np.isfinite(cast), np.isfinite(array))
    elif all(is_integer(dtype) or dtype.kind == "b" for dtype in (array.dtype, want)):
        low, high = integer_limits(want)
        cast = array.astype(want)
        fits = not array.size or (low <= int(array.min()) and int(array.max()) <= high)
    else:
        raise ValueError("not")
    if not fits:
        raise ValueError("with values that do not fit")
    return cast
