"""Makes samples of the files and values that a user gives."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph.structure import Input
from opblame.verifier.inputs.conforming import Conformer, as_array, is_literal
from opblame.verifier.inputs.declared import mismatch, symbol_values
from opblame.verifier.inputs.files import read_path, samples_in
from opblame.verifier.inputs.pairing import POSITIONAL as POSITIONAL
from opblame.verifier.inputs.pairing import Item, Pairing, Part, label_of, may_be_left_out
from opblame.verifier.inputs.protos import Serialised
from opblame.verifier.inputs.sample import Sample
from opblame.verifier.schema.errors import InputError

Given = Collection[Path | Mapping[str, Any] | Sequence[Any] | Sample]

FEW = 16
"""More samples than this are a data set."""


class _Undeclared(Input):
    def describe(self) -> str:
        return self.name


def read_inputs(
    sources: Given, inputs: Sequence[Input], notes: list[str], optional: Collection[str] = ()
) -> list[Sample]:
    """One sample for each complete set of inputs. No two have one name. A sample may lack the `optional` inputs."""
    return list(stream_inputs(sources, inputs, notes, optional))


def stream_inputs(
    sources: Given, inputs: Sequence[Input], notes: list[str], optional: Collection[str] = ()
) -> Iterator[Sample]:
    """The same, read as they are needed. Only the first few leave notes."""
    if isinstance(next(iter(sources), None), Sample):
        yield from (each for each in sources if isinstance(each, Sample))
        return
    uses = Counter[str]()
    for number, items in enumerate(_sets(sources, inputs, optional, notes)):
        said: list[str] = []
        sample = _sample(items, [each for each in inputs if each.name in items or each.name not in optional], said)
        notes += said if number < FEW else []
        uses[sample.name] += 1
        yield replace(sample, name=f"{sample.name} ({uses[sample.name]})") if uses[sample.name] > 1 else sample


def _sets(
    sources: Given, inputs: Sequence[Input], optional: Collection[str], notes: list[str]
) -> Iterator[dict[str, Item]]:
    """Files that each hold a part of a sample can only be paired once all have been read."""
    parts = _parts(_unfolded(sources, notes), inputs)
    first = list(islice(parts, FEW + 1))
    if len(first) <= FEW or not all(Pairing([part], inputs, optional).is_complete(part) for part in first):
        yield from Pairing([*first, *parts], inputs, optional).sets(notes)
        return
    for part in chain(first, parts):
        yield from Pairing([part], inputs, optional).sets([])


def _unfolded(sources: Given, notes: list[str]) -> Collection[object]:
    """With a folder's samples in the place of the folder."""
    if not any(isinstance(each, Path | str) and Path(each).is_dir() for each in sources):
        return sources
    return [
        one for each in sources for one in (samples_in(Path(each), notes) if isinstance(each, Path | str) else [each])
    ]


def names_given(sources: Given, inputs: Sequence[Input]) -> set[str]:
    """The inputs that any set has a value for."""
    return {name for items in _sets(sources, inputs, (), []) for name in items}


def read_undeclared(sources: Given, names: Sequence[str], needed: int) -> list[dict[str, Array]]:
    """The sets as they are, for a model that declares only its inputs' names. Those after `needed` have defaults."""
    inputs = [_Undeclared(name, np.dtype("V"), None) for name in names]
    parts = list(_parts(_unfolded(sources, []), inputs))
    named = {item.file.stem if item.file else item.name for items in parts for item in items}
    by_position = max([needed, *(len(items) for items in parts if not any(item.name for item in items))])
    taken = [value for at, value in enumerate(inputs) if at < by_position or value.name in named]
    return [
        {name: as_array(item.value, f"{item.label}: {name}") for name, item in items.items()}
        for items in Pairing(parts, taken).sets([])
    ]


def _sample(items: Mapping[str, Item], inputs: Sequence[Input], notes: list[str]) -> Sample:
    label, arrays = label_of(list(items.values())) or "given inputs", {}
    for declared in inputs:
        if (item := items.get(declared.name)) or declared.default is None:
            conformer = Conformer(declared, inputs, notes)
            arrays[declared.name] = (
                conformer.conform(item.value, item.label) if item else conformer.conform(None, label)
            )
        else:
            arrays[declared.name] = declared.default()
    # Exporters give one name to axes that may differ, so whether they must agree is left to the reference.
    shapes = {declared.name: arrays[declared.name].shape for declared in inputs if not declared.wrappers}
    for symbol, values in symbol_values(inputs, shapes).items():
        if len(values) > 1 and not symbol.startswith("?"):
            notes.append(f"{label}: the axes named {symbol} differ in size ({', '.join(map(str, values))}).")
    return Sample(label, "given", arrays)


def _parts(sources: Collection[object], inputs: Sequence[Input]) -> Iterator[Part]:
    names, has_containers = [each.name for each in inputs], any(each.wrappers for each in inputs)
    paths = {number: Path(source) for number, source in enumerate(sources, 1) if isinstance(source, Path | str)}
    labels = _labels(paths.values())
    for number, source in enumerate(sources, 1):
        path = paths.get(number)
        in_memory = [("given inputs" if len(sources) == 1 else f"given inputs {number}", source)]
        contents = read_path(path, names, has_containers, labels[path]) if path else in_memory
        for label, content in contents:
            several = isinstance(content, list | tuple) and content and all(isinstance(c, Mapping) for c in content)
            sets = list(content) if several and isinstance(content, list | tuple) else [content]
            for index, one in enumerate(sets, 1):
                where = label if len(sets) == 1 else f"{label} #{index}"
                if path and _is_one_value(one, path, inputs):
                    yield [Item(where, one, file=path)]
                    continue
                try:
                    items = list(_items(where, one, inputs))
                except RecursionError:
                    raise InputError(f"{where} is nested too deeply to be a set of inputs.") from None
                if not (items or all(map(may_be_left_out, inputs))):
                    raise mismatch(f"{where} holds no arrays", inputs)
                yield items


def _labels(paths: Iterable[Path]) -> dict[Path, str]:
    """As much of each one's end as tells it from the others."""
    parts = {path: (path.absolute() if path.name not in ("", "..") else path.resolve()).parts for path in paths}
    ends = Counter(own[-n:] for own in set(parts.values()) for n in range(1, len(own) + 1))
    return {
        path: str(Path(*next(own[-n:] for n in range(1, len(own) + 1) if ends[own[-n:]] == 1)))
        for path, own in parts.items()
    }


def _is_one_value(content: object, path: Path, inputs: Sequence[Input]) -> bool:
    """A bare list may be one input's value, or hold one for each input. Its depth tells which."""
    if not isinstance(content, list):
        return isinstance(content, np.ndarray | Serialised)
    ordered = [declared for declared in inputs if declared.default is None]
    meant = ordered if len(ordered) == 1 else [declared for declared in inputs if declared.name == path.stem]
    if not (meant and content and (is_literal(content) or meant[0].wrappers)):
        return False
    if meant[0].dims is None:
        return len(content) != len(ordered)
    depth, first = 0, content
    while isinstance(first, list) and first:
        depth, first = depth + 1, first[0]
    rank = len(meant[0].dims) + meant[0].wrappers.count("sequence")
    return len(content) != len(ordered) or depth + len(getattr(first, "shape", ())) <= rank


def _items(label: str, content: object, inputs: Sequence[Input]) -> Iterator[Item]:
    by_name = {declared.name: declared for declared in inputs}
    if isinstance(content, Mapping):
        for key, value in content.items():
            if key not in by_name and (match := POSITIONAL.fullmatch(str(key))):
                yield Item(label, value, position=int(match[1]))
            elif value is not None or (key in by_name and by_name[key].wrappers):
                yield Item(label, value, str(key))
    elif isinstance(content, list | tuple):
        has_containers = any(declared.wrappers for declared in inputs)
        for value in content:
            # PyTorch flattens nested arguments, and drops those that are None. ONNX has inputs for both.
            if _is_nested(value) and not has_containers:
                yield from _items(label, value, inputs)
            elif value is not None or has_containers:
                yield Item(label, value)
    else:
        yield Item(label, content)


def _is_nested(value: object) -> bool:
    """Whether it holds arrays. A list of numbers is itself an array."""
    if isinstance(value, list | tuple) and value:
        return _is_nested(value[0]) or (hasattr(value[0], "shape") and not np.isscalar(value[0]))
    return isinstance(value, Mapping) or (isinstance(value, tuple) and not value)
