"""Generates inputs that the model accepts and that can show a fault."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph import floats, limits
from opblame.verifier.graph.structure import Graph, Input
from opblame.verifier.inputs.categories import with_categories
from opblame.verifier.inputs.declared import Shapes
from opblame.verifier.inputs.flow import Flow
from opblame.verifier.inputs.roles import infer_roles
from opblame.verifier.inputs.sample import Sample, fingerprint
from opblame.verifier.inputs.sizes import Plan, Sizer, requested_shapes
from opblame.verifier.inputs.values import Caution, cast, fill
from opblame.verifier.schema.options import Options

Arrays = dict[str, Array]
Choose = Callable[[Iterator[Arrays]], Arrays]
"""Picks from endless draws of values for the same shapes."""

CHEAP_WEIGHT_BYTES = 2**24
CHEAP_ELEMENTS = 2**16
"""Within both, one more sample costs next to nothing."""
MOST_REFUSALS = 64
MOST_ALIKE = 12
"""So many refusals in the same words mean that the inputs are not the cause."""


def generate(
    inputs: Sequence[Input],
    graph: Graph | None,
    folder: Path,
    options: Options,
    rejects: Callable[[Arrays], str],
    example: Arrays | None = None,
    choose: Choose = next,
) -> list[Sample]:
    """Samples that `rejects` has nothing against or, if there are none, the first that was tried."""
    requests = requested_shapes(inputs, options)
    example = {one.name: cast(example[one.name], one.dtype) for one in inputs if example and one.name in example}
    search = _Search(inputs, Flow(graph, folder) if graph else None, options.seed, rejects, example, choose)
    samples = [Sample("example inputs", "given", example)] if inputs and len(example) == len(inputs) else []
    if requests:
        # A shape that was asked for is returned even if refused, so that the report says why.
        found = [search.find(turn, request) or search.first_try(turn, request) for turn, request in enumerate(requests)]
    else:
        found = []
        for turn in range(_count(inputs, graph, search, bool(samples))):
            if (arrays := search.find(turn, {})) is None:
                break
            found.append(arrays)
        if not found and not samples:
            found = [search.first_try(0, {})]
    seen = {fingerprint(sample.arrays) for sample in samples}
    for arrays in found:
        if (mark := fingerprint(arrays)) not in seen:
            seen.add(mark)
            name = f"generated {search.sizer.describe(_shapes(arrays))}".strip()
            repeated = any(sample.name == name for sample in samples)
            samples.append(Sample(f"{name} #{len(samples) + 1}" if repeated else name, "generated", arrays))
    return samples


def _count(inputs: Sequence[Input], graph: Graph | None, search: "_Search", has_example: bool) -> int:
    shapes = search.sizer.shapes(Plan(), 0, {}) or {}
    is_cheap = sum(map(math.prod, shapes.values())) <= CHEAP_ELEMENTS
    is_cheap &= graph is not None and graph.weight_bytes <= CHEAP_WEIGHT_BYTES
    if search.sizer.symbols:
        return 3 if is_cheap and not has_example else 2
    return 2 if is_cheap or not (has_example or all(floats.is_float(one.dtype) for one in inputs)) else 1


def _shapes(arrays: Arrays) -> Shapes:
    return {name: array.shape for name, array in arrays.items()}


class _Search:
    def __init__(
        self,
        inputs: Sequence[Input],
        flow: Flow | None,
        seed: int,
        rejects: Callable[[Arrays], str],
        example: Arrays,
        choose: Choose,
    ) -> None:
        self._choose = choose
        self._inputs, self._flow, self._seed, self._rejects, self._example = inputs, flow, seed, rejects, example
        self.sizer = Sizer(inputs, flow, _shapes(example))
        self._plans = list(self.sizer.plans())
        self._accepted: dict[bytes, bool] = {}
        self._refusals: list[str] = []

    def first_try(self, turn: int, request: Shapes) -> Arrays:
        return self._fill(self.sizer.shapes(self._plans[0], turn, request) or {}, turn, Caution.NONE)

    def find(self, turn: int, request: Shapes) -> Arrays | None:
        tried = []
        for plan in list(self._plans):
            if (shapes := self.sizer.shapes(plan, turn, request)) is None or shapes in tried:
                continue
            tried.append(shapes)
            if (arrays := self._at(shapes, turn)) is not None:
                self._plans.remove(plan)
                self._plans.insert(0, plan)
                return arrays
            if (
                len(self._refusals) >= MOST_REFUSALS
                or self._refusals[-MOST_ALIKE:].count(self._refusals[-1]) == MOST_ALIKE
            ):
                break
        return None

    def _at(self, shapes: Shapes, turn: int) -> Arrays | None:
        """The most varied values that are accepted. If even constants are not, the shapes are to blame."""
        if self._accepts(varied := self._fill(shapes, turn, Caution.NONE)):
            return varied
        if not self._accepts(constant := self._fill(shapes, turn, Caution.CONSTANT)):
            return None
        between = (self._fill(shapes, turn, caution) for caution in (Caution.LIKE_EXAMPLE, Caution.NARROW))
        return next(filter(self._accepts, between), constant)

    def _accepts(self, arrays: Arrays) -> bool:
        if (mark := fingerprint(arrays)) not in self._accepted:
            if refusal := self._rejects(arrays):
                self._refusals.append(refusal)
            self._accepted[mark] = not refusal
        return self._accepted[mark]

    def _fill(self, shapes: Shapes, turn: int, caution: Caution) -> Arrays:
        for one in self._inputs:
            limits.check_tensor(f"The input {one.name}", shapes[one.name], one.dtype.itemsize)
        roles = infer_roles(self._inputs, self._flow, shapes)
        streams = [np.random.default_rng([self._seed, turn, number]) for number in range(len(self._inputs))]

        def draw(one: Input, random: np.random.Generator) -> Array:
            example = self._example.get(one.name)
            array = fill(roles[one.name], one.dtype, shapes[one.name], random, turn, caution, example)
            return with_categories(array, one.name, self._flow, random)

        pairs = list(zip(self._inputs, streams, strict=True))
        return self._choose({one.name: draw(one, random) for one, random in pairs} for _ in count())
