"""Moderate variations of a sample, of which one may take the other side of a branch."""

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Input
from opblame.verifier.inputs.flow import COMPARISONS, Flow
from opblame.verifier.inputs.roles import Role, infer_roles
from opblame.verifier.inputs.shrinking import resized
from opblame.verifier.inputs.values import Random, cast, fill, integer_limits, is_integer

Arrays = dict[str, Array]
Variant = tuple[str, Arrays]
"""What was changed, in words, and the inputs that it changes."""

SCALE = 8
SIZES = (1, 2, 64)
LARGEST_FLOAT = 1e3
"""Larger values are for probes, which only warn."""
LARGEST_SIZE = 2048
MOST_ELEMENTS = 2**20
MOST_MARKS = 4
MOST_NODES = 64
"""Behind a condition, among which its comparisons are looked for."""


@dataclass(frozen=True)
class Variants:
    inputs: Sequence[Input]
    flow: Flow | None
    random: Random

    def of_values(self, base: Arrays, names: Collection[str], marks: Sequence[float]) -> Iterator[Variant]:
        """Of the inputs that have these `names`: each alone, and then all together."""
        roles = infer_roles(self.inputs, self.flow, {name: array.shape for name, array in base.items()})
        chosen = [name for name in base if name in names and base[name].size]
        each = {name: dict(self._values(name, base[name], roles[name], marks)) for name in chosen}
        alone = ([(f"{name} {how}", {name: array}) for how, array in each[name].items()] for name in chosen)
        yield from filter(None, chain(*zip_longest(*alone)))
        for how in dict.fromkeys(how for found in each.values() for how in found):
            if len(changes := {name: found[how] for name, found in each.items() if how in found}) > 1:
                yield f"all {how}", changes

    def of_sizes(self, base: Arrays, marks: Sequence[float]) -> Iterator[Variant]:
        old = {name: array.shape for name, array in base.items()}
        near = [int(mark) + step for mark in marks if 0 < mark < LARGEST_SIZE for step in (0, 1, -1)]
        for label, shapes in resized(self.inputs, old, [size for size in dict.fromkeys([*near, *SIZES]) if size]):
            if sum(map(math.prod, shapes.values())) <= max(MOST_ELEMENTS, 2 * sum(map(math.prod, old.values()))):
                roles = infer_roles(self.inputs, self.flow, shapes)
                changed = [name for name in base if shapes[name] != old[name]]
                yield label, {name: fill(roles[name], base[name].dtype, shapes[name], self.random) for name in changed}

    def marks(self, conditions: Collection[str]) -> list[float]:
        """The constants that the conditions of branches compare something with, those of `conditions` first."""
        if not (flow := self.flow):
            return []
        every = [node.input[0] for node in flow.producer.values() if node.op_type == "If" and node.input]
        pending, seen, found = deque([name for name in every if name in conditions] or every), set[str](), []
        while pending and len(seen) < MOST_NODES:
            if (name := pending.popleft()) not in seen and (node := flow.producer.get(name)):
                seen.add(name)
                pending += node.input
                found += [flow.number(operand) for operand in node.input if node.op_type in COMPARISONS]
        return [mark for mark in dict.fromkeys(found) if mark is not None and math.isfinite(mark)][:MOST_MARKS]

    def _values(self, name: str, base: Array, role: Role, marks: Sequence[float]) -> Iterator[tuple[str, Array]]:
        if role.kind == "mask":
            yield "all true" if base.size > 1 else "true", np.ones_like(base)
            yield "flipped", cast(base == 0, base.dtype)
            # A mask with nothing to attend to is for probes.
            yield from [("all false", np.zeros_like(base))] if base.ndim < 2 else []
        elif floats.is_float(base.dtype) and role.kind != "bias":
            yield from ((how, cast(values, base.dtype)) for how, values in _floats(base.astype(np.float64), marks))
        elif is_integer(base.dtype):
            low, high = integer_limits(base.dtype)
            high = min(high, LARGEST_SIZE) if not self.flow or self.flow.sizes_set_by(name) else high
            for value in dict.fromkeys([*(int(mark) + step for mark in marks for step in (0, 1, -1)), 0, 1]):
                if low <= value <= high and value not in role.avoid and (role.kind == "value" or value >= role.low):
                    yield f"at {value}", np.full_like(base, value)


def _floats(base: Array, marks: Sequence[float]) -> Iterator[tuple[str, Array]]:
    size = np.abs(base)
    yield from (("negated", -base), ("positive", size), ("negative", -size))
    yield from (("scaled up", base * SCALE), ("scaled down", base / SCALE))
    for mark in marks:
        if mark and abs(mark) <= LARGEST_FLOAT:
            yield f"beyond {mark:g}", mark * (1.1 + size)
            yield f"within {mark:g}", base * abs(mark) / (2 * size.sum() + 1)
        if base.size == 1 and abs(mark) <= LARGEST_FLOAT:
            yield f"at {mark:g}", np.full_like(base, mark)
