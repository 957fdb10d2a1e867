"""Matches the arrays that a user gives to the model's inputs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opblame.converters import packing
from opblame.converters.backend import Array
from opblame.converters.process.tensors import type_name
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import DType, Input
from opblame.verifier.inputs.declared import mismatch, shape_problem, show, symbol_values
from opblame.verifier.inputs.files import read_path
from opblame.verifier.inputs.sample import Sample
from opblame.verifier.inputs.values import integer_limits, is_integer
from opblame.verifier.schema.errors import InputError

POSITIONAL = re.compile(r"(?:arr|input)_(\d+)")

Given = Sequence[Path | Mapping[str, Any] | Sequence[Any]]


@dataclass(frozen=True)
class _Item:
    label: str
    """Where it came from."""
    array: Array
    name: str | None = None
    """None where only its position tells which input it is."""
    hint: str = ""
    """The name of a file that holds nothing else."""


class _Undeclared(Input):
    def describe(self) -> str:
        return self.name


def read_inputs(sources: Given, inputs: Sequence[Input], notes: list[str]) -> list[Sample]:
    """One sample for each complete set of inputs."""
    return [_sample(items, inputs, notes) for items in _sets(sources, inputs)]


def read_undeclared(sources: Given, names: Sequence[str], needed: int) -> list[dict[str, Array]]:
    """The sets as they are, for a model that declares only its inputs' names. Those after `needed` have defaults."""
    inputs = [_Undeclared(name, np.dtype("V"), None) for name in names]
    parts = list(_parts(sources, inputs))
    named = {item.name or item.hint for items in parts for item in items}
    by_position = max([needed, *(len(items) for items in parts if not _names(items))])
    taken = [value for at, value in enumerate(inputs) if at < by_position or value.name in named]
    return [{name: item.array for name, item in _assign(items, taken, []).items()} for items in _sets(sources, taken)]


def _sets(sources: Given, inputs: Sequence[Input]) -> Iterator[list[_Item]]:
    """Neighbouring sources that each hold a part are combined."""
    pending: list[_Item] = []
    for items in _parts(sources, inputs):
        if pending and (len(pending) + len(items) > len(inputs) or _names(pending) & _names(items)):
            break
        pending += items
        if len(pending) >= len(inputs):
            yield pending
            pending = []
    if pending:
        missing = [declared.name for declared in inputs if declared.name not in _assign(pending, inputs, [])]
        raise mismatch(f"{_label(pending)}: no value for {', '.join(missing)}", inputs)


def _parts(sources: Sequence[object], inputs: Sequence[Input]) -> Iterator[list[_Item]]:
    names = [declared.name for declared in inputs]
    for number, source in enumerate(sources, 1):
        is_path = isinstance(source, Path | str)
        in_memory = [("given inputs" if len(sources) == 1 else f"given inputs {number}", source)]
        for label, content in read_path(Path(str(source)), names) if is_path else in_memory:
            several = isinstance(content, list | tuple) and content and all(isinstance(c, Mapping) for c in content)
            sets = list(content) if several and isinstance(content, list | tuple) else [content]
            for index, one in enumerate(sets, 1):
                where = label if len(sets) == 1 else f"{label} #{index}"
                if is_path and isinstance(one, np.ndarray):
                    yield [_Item(where, one, hint=Path(label).stem)]
                    continue
                try:
                    items = list(_items(where, one, names))
                except RecursionError:
                    raise InputError(f"{where} is nested too deeply to be a set of inputs.") from None
                if inputs and not items:
                    raise mismatch(f"{where} holds no arrays", inputs)
                yield items


def _items(label: str, content: object, names: list[str]) -> Iterator[_Item]:
    if isinstance(content, Mapping):
        placed = {}
        for key, value in content.items():
            if key not in names and (match := POSITIONAL.fullmatch(str(key))):
                placed[int(match[1])] = _as_array(value, f"{label}: {key}")
            elif value is not None:
                yield _Item(label, _as_array(value, f"{label}: {key}"), str(key))
        for position, array in sorted(placed.items()):
            yield _Item(label, array, hint=f"input_{position}")
    elif isinstance(content, list | tuple):
        for value in content:
            if _is_container(value):
                yield from _items(label, value, names)
            elif value is not None:
                yield _Item(label, _as_array(value, f"{label}: an item"))
    else:
        yield _Item(label, _as_array(content, label))


def _is_container(value: object) -> bool:
    """Whether it holds arrays. A list of numbers is itself an array."""
    if isinstance(value, list | tuple) and value:
        return _is_container(value[0]) or (hasattr(value[0], "shape") and not np.isscalar(value[0]))
    return isinstance(value, Mapping) or (isinstance(value, tuple) and not value)


def _as_array(value: Any, what: str) -> Array:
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
        raise InputError(f"{what} is not an array of numbers or strings, but a {type(value).__name__} of other things.")
    return array


def _names(items: list[_Item]) -> set[str]:
    return {item.name for item in items if item.name is not None}


def _label(items: list[_Item]) -> str:
    return " + ".join(dict.fromkeys(item.label for item in items))


def _sample(items: list[_Item], inputs: Sequence[Input], notes: list[str]) -> Sample:
    assigned = _assign(items, inputs, notes)
    arrays = {declared.name: _conform(assigned[declared.name], declared, inputs, notes) for declared in inputs}
    label = _label(items) or "given inputs"
    # Exporters give one name to axes that may differ, so whether they must agree is left to the reference.
    for symbol, values in symbol_values(inputs, {name: array.shape for name, array in arrays.items()}).items():
        if len(values) > 1 and not symbol.startswith("?"):
            notes.append(f"{label}: the axes named {symbol} differ in size ({', '.join(map(str, values))}).")
    return Sample(label, "given", arrays)


def _assign(items: list[_Item], inputs: Sequence[Input], notes: list[str]) -> dict[str, _Item]:
    """By name, then by the name of the file, then in order."""
    names = [declared.name for declared in inputs]
    assigned: dict[str, _Item] = {}
    for item in items:
        if item.name is not None:
            if item.name not in names:
                raise mismatch(f"{item.label}: the model has no input named {item.name!r}", inputs)
            assigned[item.name] = item
    if len(items) > len(inputs):
        raise mismatch(f"{_label(items)} holds {len(items)} arrays, which is too many", inputs)
    unnamed = [item for item in items if item.name is None]
    guessed = {}
    for matches in (_same_name, _same_position, _shared_words, None):
        for item in unnamed:
            if any(item is other for other in assigned.values()):
                continue
            free = [name for name in names if name not in assigned]
            found = [name for name in free if matches(item.hint, name, names)] if matches else free[:1]
            if len(found) == 1:
                assigned[found[0]] = item
                if item.hint and matches in (_shared_words, None):
                    guessed[found[0]] = item.label
    if guessed and len(inputs) > 1:
        notes.append(f"Took {', '.join(f'{guessed[name]} as {name}' for name in names if name in guessed)}.")
    return assigned


def _same_name(hint: str, name: str, _: list[str]) -> bool:
    return hint == name


def _same_position(hint: str, name: str, names: list[str]) -> bool:
    match = POSITIONAL.fullmatch(hint)
    return match is not None and names.index(name) == int(match[1])


def _shared_words(hint: str, name: str, _: list[str]) -> bool:
    ours, theirs = (set(re.findall(r"[^\W_]+", text.lower())) for text in (hint, name))
    return bool(ours and theirs) and (ours <= theirs or theirs <= ours)


def _conform(item: _Item, declared: Input, inputs: Sequence[Input], notes: list[str]) -> Array:
    array, subject = item.array, f"{item.label}: {declared.name}"
    if problem := shape_problem(declared, array.shape):
        raise mismatch(f"{subject} has the shape {show(array.shape)}, but {problem}", inputs)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    have, want = array.dtype, declared.dtype
    if have.name == f"void{8 * want.itemsize}" and not have.names and not packing.is_native(want):
        # This is how numpy saves the types that it lacks.
        array = array.view(want)
    elif have.kind in "USO" and want.kind in "UO":
        texts = [text.decode(errors="replace") if isinstance(text, bytes) else str(text) for text in array.flat]
        array = np.array(texts, want).reshape(array.shape)
    elif have != want:
        try:
            array = _cast(array, want)
        except ValueError as error:
            raise mismatch(f"{subject} is {type_name(have)}, {error} {type_name(want)}", inputs) from None
        notes.append(f"{subject} was cast from {have.name} to {want.name}.")
    return np.asarray(array, order="C")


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
