"""Chooses the range of shapes that an engine is built for, from what was asked, what is declared and the samples."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations

from opblame.verifier.execution.deployment import ENDS, End, Profile, Sizes
from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.inputs.declared import dynamic_axes, mismatch, shape_problem, show
from opblame.verifier.inputs.roles import MASK_NAME
from opblame.verifier.inputs.symbols import size_of, terms
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options

Place = tuple[str, int]
"""An input and one of its axes."""
Flat = dict[Place, int]

UNBOUNDED = 2**63 - 1
AXES_SHOWN = 6
MADE_UP = re.compile(r"\?\d+|[su]\d+|unk__\d+")
"""Exporters' names for axes, which tell a user nothing."""


@dataclass(frozen=True)
class Range:
    covered: Profile
    """What is built for."""
    declared: Profile | None
    """The part of it that the user answers for. A fault that shows only outside that is a warning."""
    allowed: Profile
    """No input outside this will ever reach the engine."""
    is_asked: bool
    """The user gave it for this run, so its ends must be run whatever they cost."""


@dataclass
class Asked:
    """The ends that the user gave, each for some of the inputs."""

    ends: dict[End, Sizes] = field(default_factory=lambda: {end: {} for end in ENDS})
    by_value: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, inputs: Sequence[Input], options: Options) -> "Asked":
        """Raises InputError."""
        asked = cls()
        for end, shapes in zip(ENDS, (options.min_shapes, options.opt_shapes, options.max_shapes), strict=True):
            for pattern in sorted(shapes, key=lambda name: "*" not in name):  # A name overrules a wildcard.
                wanted = re.escape(pattern).replace(r"\*", ".*")
                if not (matches := [value for value in inputs if re.fullmatch(wanted, value.name)]):
                    raise mismatch(f"--{end}-shapes: the model has no input named {pattern!r}", inputs)
                for value in matches:
                    asked._add(end, value, tuple(shapes[pattern]), inputs)
        for lower, upper in combinations(ENDS, 2):
            for name in asked.ends[lower].keys() & asked.ends[upper].keys():
                low, high = asked.ends[lower][name], asked.ends[upper][name]
                if any(a > b for a, b in zip(low, high, strict=True)):
                    raise InputError(
                        f"--{lower}-shapes gives {name} {show(low)}, past the {show(high)} of --{upper}-shapes."
                    )
        return asked

    def __bool__(self) -> bool:
        return any(self.ends.values())

    def _add(self, end: End, value: Input, sizes: tuple[int, ...], inputs: Sequence[Input]) -> None:
        is_fixed = value.dims is not None and not dynamic_axes(value)
        if is_fixed and value.dtype.kind == "i" and sizes != value.dims and len(sizes) == _count(value):
            self.by_value.add(value.name)
        elif problem := shape_problem(value, sizes):
            raise mismatch(f"--{end}-shapes gives {value.name} the shape {show(sizes)}, but {problem}", inputs)
        elif not dynamic_axes(value):
            return
        self.ends[end][value.name] = sizes


@dataclass
class Ranging:
    """Axes that belong together are kept so: those of one name, formulas such as `past + 1`, and a cache's mask."""

    inputs: Sequence[Input]
    """Of the graph that is built."""
    asked: Asked
    bounds: Mapping[Place, tuple[int, int]]
    """What a program declares."""
    seen: Sequence[Sizes]
    """The samples' sizes. The first is the optimum, unless another was asked for."""

    def chosen(self) -> Range:
        seen = list(map(_flat, self.seen))
        covered = self._profile(seen)
        opt = _flat(covered.opt)
        within = [opt | {place: each[place] for place in self.bounds} for each in seen]
        declared = self._profile([opt, *within]) if self.asked or self.bounds else None
        low = dict.fromkeys(opt, -UNBOUNDED) | _flat(self.asked.ends["min"])
        high = dict.fromkeys(opt, UNBOUNDED) | _flat(self.asked.ends["max"])
        return Range(covered, declared, replace(covered, min=_sizes(low), max=_sizes(high)), bool(self.asked))

    def single(self, profile: Profile) -> set[Place]:
        """The axes that have one size, though the user did not ask for that."""
        low, high = _flat(profile.min), _flat(profile.max)
        fixed = self._given["min"].keys() & self._given["max"].keys()
        return {place for place in self._axes if low[place] == high[place] and place not in fixed}

    def consistent(self, sizes: Sizes) -> Sizes:
        return _sizes(self._with_formulas(_flat(sizes), {}))

    def _profile(self, seen: Sequence[Flat]) -> Profile:
        given, ends = self._given, {}
        for at, end in enumerate(ENDS):
            flat = {}
            for place in seen[0]:
                sizes = [*(each[place] for each in seen), *self.bounds.get(place, ())]
                size = (min(sizes), sizes[0], max(sizes))[at]
                size = max([size, *(given[lower][place] for lower in ENDS[:at] if place in given[lower])])
                flat[place] = min([size, *(given[upper][place] for upper in ENDS[at + 1 :] if place in given[upper])])
            ends[end] = self._with_formulas(flat | given[end], _flat(self.asked.ends[end]))
        low, opt, high = ends["min"], ends["opt"], ends["max"]
        opt |= {
            place: min(max(size, given["min"].get(place, size)), given["max"].get(place, size))
            for place, size in opt.items()
        }
        low, high = {p: min(low[p], opt[p]) for p in opt}, {p: max(high[p], opt[p]) for p in opt}
        return Profile(_sizes(low), _sizes(opt), _sizes(high), tuple(sorted(self.asked.by_value)))

    @cached_property
    def _axes(self) -> dict[Place, Axis]:
        own = (value for value in self.inputs if value.name in self.seen[0])
        return {(value.name, at): axis for value in own for at, axis in dynamic_axes(value)}

    @cached_property
    def _history(self) -> dict[Place, list[int]]:
        return {(name, at): [each[name][at] for each in self.seen] for name, at in self._axes}

    @cached_property
    def _given(self) -> dict[End, Flat]:
        """An axis that was not asked for follows one that was, if it has its name or place and always its size."""
        given = {}
        for end, sizes in self.asked.ends.items():
            flat = _flat(sizes)
            given[end] = dict(flat)
            for place, axis in self._axes.items():
                twins = [
                    other for other in self._axes if other in flat and self._history[other] == self._history[place]
                ]
                named = [other for other in twins if self._axes[other].symbol == axis.symbol]
                if place not in flat and (leaders := named or [other for other in twins if other[1] == place[1]]):
                    given[end][place] = flat[leaders[0]]
        return given

    @cached_property
    def _sums(self) -> dict[Place, tuple[Place, Place]]:
        """A mask covers the cached tokens and the new ones, whatever its axis is called."""
        sums: dict[Place, tuple[Place, Place]] = {}
        for mask in (place for place in self._axes if MASK_NAME.search(place[0]) and place[1]):
            symbol = self._axes[mask].symbol
            others = {a.symbol: p for p, a in self._axes.items() if p[1] and p[0] != mask[0] and a.symbol != symbol}
            for a, b in combinations(others.values(), 2):
                if self._history[mask] == list(map(sum, zip(self._history[a], self._history[b], strict=True))):
                    sums.setdefault(mask, (a, b))
        return sums

    def _with_formulas(self, flat: Flat, fixed: Flat) -> Flat:
        plain = {place: axis for place, axis in self._axes.items() if terms(axis.symbol) == [axis.symbol]}
        symbols = {axis.symbol: flat[place] for place, axis in plain.items()}
        derived = {place: flat[a] + flat[b] for place, (a, b) in self._sums.items()}
        for place, axis in self._axes.items():
            if place not in plain and symbols.keys() >= set(terms(axis.symbol)):
                derived[place] = size_of(axis, symbols)
        return flat | derived | fixed


def varying(inputs: Sequence[Input], asked: Asked) -> list[str]:
    """The inputs that a profile speaks of."""
    return [each.name for each in inputs if (dynamic_axes(each) and not each.wrappers) or each.name in asked.by_value]


def describe(inputs: Sequence[Input], profile: Profile) -> str:
    """Such as `batch 1 to 8, x[1] 64`."""
    spans: dict[str, str] = {}
    for label, (name, at) in _labels(inputs, profile):
        low, high = profile.min[name][at], profile.max[name][at]
        spans.setdefault(label, str(low) if low == high else f"{low} to {high}")
    more = f" and {len(spans) - AXES_SHOWN} more axes" if len(spans) > AXES_SHOWN else ""
    return ", ".join(f"{label} {span}" for label, span in list(spans.items())[:AXES_SHOWN]) + more


def _labels(inputs: Sequence[Input], profile: Profile) -> Iterator[tuple[str, Place]]:
    for value in (each for each in inputs if each.name in profile.opt):
        name = value.name
        if name in profile.by_value:
            yield from ((f"{name}[{at}]", (name, at)) for at in range(len(profile.opt[name])))
        for at, axis in dynamic_axes(value):
            yield (
                f"axis {at} of {name}" if _is_made_up(axis) else axis.symbol,
                (name, at),
            )


def _is_made_up(axis: Axis) -> bool:
    return any(map(MADE_UP.fullmatch, terms(axis.symbol)))


def _count(value: Input) -> int:
    return math.prod(dim for dim in value.dims or () if isinstance(dim, int))


def _flat(sizes: Sizes) -> Flat:
    return {(name, at): size for name, shape in sizes.items() for at, size in enumerate(shape)}


def _sizes(flat: Flat) -> Sizes:
    sizes: Sizes = {}
    for (name, _), size in flat.items():
        sizes[name] = (*sizes.get(name, ()), size)
    return sizes
