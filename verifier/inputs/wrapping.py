"""Generates sequences, maps and optionals. A tensor is generated for each like any other, and is put into one here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from opblame.converters import containers
from opblame.converters.backend import Array
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Graph, Input
from opblame.verifier.graph.value_types import Wrapper
from opblame.verifier.inputs.flow import Flow
from opblame.verifier.inputs.sample import Sample
from opblame.verifier.inputs.values import WORDS

LENGTH = 3
LONGEST = 1024


@dataclass(frozen=True)
class Wrapping:
    inputs: Sequence[Input]
    graph: Graph | None
    folder: Path

    @cached_property
    def flow(self) -> Flow | None:
        return Flow(self.graph, self.folder) if self.graph else None

    def wrap(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        held = {each.name: self._held(each, each.wrappers, arrays[each.name]) for each in self.inputs if each.wrappers}
        return {**arrays, **{name: containers.pack(value, arrays[name].dtype) for name, value in held.items()}}

    def wrapped(self, sample: Sample) -> Sample:
        return replace(sample, arrays=self.wrap(sample.arrays))

    def without_optionals(self, sample: Sample) -> list[Sample]:
        """Variations of a wrapped sample: with each optional input empty in turn, and with all."""
        optionals = [each.name for each in self.inputs if each.wrappers[:1] == ("optional",)]
        choices = [*([name] for name in optionals), *([optionals] if len(optionals) > 1 else [])]
        return [
            replace(
                sample,
                name=f"{sample.name} without {', '.join(names)}",
                arrays=sample.arrays | {name: containers.pack(None, sample.arrays[name].dtype) for name in names},
            )
            for names in choices
        ]

    def unwrapped(self, sample: Sample) -> Sample | None:
        """With the first tensor of each container in its place. None where one has none."""
        arrays = dict(sample.arrays)
        for name, array in sample.arrays.items():
            if layout := containers.layout_of(array):
                if not (first := next(layout.tensors(), None)):
                    return None
                arrays[name] = np.asarray(array)[: int(np.prod(first[1]))].reshape(first[1])
        return replace(sample, arrays=arrays)

    def _held(self, declared: Input, wrappers: Sequence[Wrapper], tensor: Array) -> object:
        if not wrappers:
            return tensor
        kind, *inner = wrappers
        if kind == "optional":
            return self._held(declared, inner, tensor)
        keys = self._keys(declared) if kind == "map" else range(self._length(declared))
        items = [self._held(declared, inner, _varied(tensor, at)) for at in range(len(keys))]
        return dict(zip(keys, items, strict=True)) if kind == "map" else items

    def _length(self, declared: Input) -> int:
        """Enough for every position that the graph reads."""
        uses = self.flow.uses(declared.name) if self.flow else []
        positions = (self.flow.number(use.operand(1)) for use in uses if self.flow and use.op == "SequenceAt")
        return min(max([LENGTH, *(int(at + 1 if at >= 0 else -at) for at in positions if at is not None)]), LONGEST)

    def _keys(self, declared: Input) -> Sequence[containers.Key]:
        for use in self.flow.uses(declared.name) if self.flow else ():
            if known := use.attribute("string_vocabulary") or use.attribute("int64_vocabulary"):
                return list(dict.fromkeys(k.decode(errors="replace") if isinstance(k, bytes) else k for k in known))
            if use.attribute("map_form") == b"SPARSE":
                return range(0, min(use.attribute("max_map", 1), LONGEST), 2)
        return WORDS if declared.text_keys else range(LENGTH)


def _varied(tensor: Array, turn: int) -> Array:
    """Another tensor of like values, so that they stay valid, and yet items that are swapped show."""
    rolled = np.roll(tensor.reshape(-1), turn).reshape(tensor.shape)
    if floats.is_float(tensor.dtype):
        return np.asarray(rolled * (4 / (4 + turn)), tensor.dtype)
    if tensor.size == 1 and turn and tensor.dtype.kind in "OU":
        return np.full(tensor.shape, WORDS[turn % len(WORDS)], object)
    if tensor.size == 1 and tensor.dtype.kind in "iu":
        return np.asarray(rolled + turn % LENGTH, tensor.dtype)
    return rolled
