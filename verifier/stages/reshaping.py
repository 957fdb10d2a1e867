"""Relates the model's samples to the sizes of the graph that is built, whose inputs may be renamed or transposed."""

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from opblame.verifier.execution.deployment import Profile, Sizes
from opblame.verifier.graph import floats, limits
from opblame.verifier.graph.structure import Axis, Graph, Input
from opblame.verifier.inputs import generate
from opblame.verifier.inputs.declared import dynamic_axes
from opblame.verifier.inputs.ranges import Place
from opblame.verifier.inputs.resizing import Arrays, stretched
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.stages import screening
from opblame.verifier.stages.sizes import CHEAP_BYTES, SizeChecks

MOST_GROWTH = 4
"""Sizes are cheap if their tensors are small, or at most this many times the sample's."""


@dataclass
class Reshaping:
    conversions: Conversions
    graph: Graph
    options: Options
    size_checks: SizeChecks
    by_value: Collection[str]
    """The inputs whose values are their sizes."""
    first: Arrays = field(default_factory=dict)
    """The first sample."""

    def narrowed(self, inputs: Sequence[Input], low: Sizes, high: Sizes, by_value: Collection[str]) -> list[Input]:
        """The model's inputs, with their axes held to these ends."""
        dims = {value.name: list(value.dims or ()) for value in inputs}
        for (own, position), (name, at) in self.places.items():
            if own not in by_value and isinstance(axis := dims[name][at], Axis):
                least, most = (end[own][position] if own in end else None for end in (low, high))
                dims[name][at] = _within(axis, least, most)
        return [replace(value, dims=value.dims and tuple(dims[value.name])) for value in inputs]

    @cached_property
    def _sources(self) -> dict[str, tuple[str, Sequence[int] | None]]:
        """Each input of the graph that is built, to the model's, and to the order in which it has that one's axes."""
        step = next((each for each in self.conversions.steps if each.stage != "precision"), None)
        names = [value.name for value in self.graph.inputs]
        return {name: (step.inputs[name], step.orders.get(name)) if step else (name, None) for name in names}

    @cached_property
    def places(self) -> dict[Place, Place]:
        """Each dynamic axis of the graph that is built, to the model's."""
        ranks = {value.name: len(value.dims or ()) for value in self.conversions.inputs}
        return {
            (value.name, at): (name, order[at] if order else at)
            for value in self.graph.inputs
            for name, order in [self._sources[value.name]]
            for at, _ in dynamic_axes(value)
            if ranks.get(name) == len(value.dims or ()) and not value.wrappers
        }

    def sizes(self, arrays: Arrays, names: Iterable[str], by_value: Collection[str] | None = None) -> Sizes:
        sizes, dims = {}, {value.name: value.dims for value in self.graph.inputs}
        for name in names:
            source, order = self._sources[name]
            shape = arrays[source].shape
            shape = tuple(shape[axis] for axis in order) if order and len(order) == len(shape) else shape
            if name in (self.by_value if by_value is None else by_value):
                sizes[name] = tuple(map(int, arrays[source].flat))
            else:
                declared = dims[name] or shape
                padded = (*shape, *(1 for _ in declared))
                sizes[name] = tuple(dim if isinstance(dim, int) else padded[at] for at, dim in enumerate(declared))
        return sizes

    def arrays_at(self, sizes: Sizes, profile: Profile) -> Arrays:
        """The first sample that the model took, cut off or repeated. Raises InputError past the limits."""
        taken = self.size_checks.base
        arrays = dict(taken.sample.arrays if taken else self.first)
        shapes = {name: list(array.shape) for name, array in arrays.items()}
        for (own, axis), (name, at) in self.places.items():
            if own in sizes and own not in profile.by_value:
                shapes[name][at] = sizes[own][axis]
        for name, array in arrays.items():
            limits.check_tensor(f"{name} at that end of the range", shapes[name], array.itemsize)
            if floats.is_float(array.dtype) and not array.size:
                arrays[name] = (
                    np.random.default_rng(self.options.seed).standard_normal(shapes[name]).astype(array.dtype)
                )
            elif tuple(shapes[name]) != array.shape:
                arrays[name] = stretched(array, shapes[name])
        for own in profile.by_value:
            name = self._sources[own][0]
            arrays[name] = np.array(sizes[own], arrays[name].dtype).reshape(arrays[name].shape)
        return arrays

    def generated(self, refused: Arrays) -> Arrays:
        """Values such as indices and lengths may not survive a change of shape."""
        conversions = self.conversions
        asking = self.options.model_copy(update={"shapes": {n: [list(a.shape)] for n, a in refused.items()}})
        with suppress(InputError):
            made = generate(conversions.inputs, conversions.as_onnx, conversions.space.folder, asking, self.rejection)
            return refused if self.rejection(made[0].arrays) else made[0].arrays
        return refused

    def rejection(self, arrays: Arrays) -> str:
        outputs = screening.reference_outputs(self.conversions, self.conversions.space.store(arrays))
        return outputs if isinstance(outputs, str) else ""

    def bytes_at(self, sizes: Sizes) -> float:
        """Of all the tensors of one run, roughly."""
        if not (base := self.size_checks.base):
            return math.inf
        growth = self._growth(sizes)
        return growth * (base.linear_bytes + base.square_bytes * max(growth, 1))

    def _growth(self, sizes: Sizes) -> float:
        base = self.size_checks.base
        own = self.sizes(base.sample.arrays if base else self.first, sizes, ())
        ratios = (math.prod(max(n, 1) for n in sizes[k]) / math.prod(max(n, 1) for n in own[k]) for k in sizes)
        return max(ratios, default=1)

    def is_cheap(self, sizes: Sizes) -> bool:
        most = max(CHEAP_BYTES, self.graph.weight_bytes)
        return bool(self.size_checks.base) and (self.bytes_at(sizes) <= most or self._growth(sizes) <= MOST_GROWTH)


def _within(axis: Axis, least: int | None, most: int | None) -> Axis:
    low = axis.low if least is None else max(axis.low, -((axis.shift - least) // axis.scale))
    highs = [
        each for each in (axis.high, None if most is None else (most - axis.shift) // axis.scale) if each is not None
    ]
    return replace(axis, low=low, high=min(highs, default=None))
