"""Variations of a sample that reach the edges where conversions go wrong and random values never land."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Graph, Input
from opblame.verifier.inputs.flow import Flow
from opblame.verifier.inputs.roles import Role, infer_roles
from opblame.verifier.inputs.sample import Sample, fingerprint
from opblame.verifier.inputs.shrinking import shrunk
from opblame.verifier.inputs.values import as_rows, cast, fill, integer_limits, is_integer
from opblame.verifier.schema.options import Options

Arrays = dict[str, Array]
Probe = tuple[str, Arrays]
"""A name, and the inputs that change."""

# Each is repeated to fill a tensor, so what matters most comes first: a tensor may have only a few elements.
# In float32, exp overflows past 88.7 and underflows to zero below -104; 1 + exp(x) is 1 below -17.
LARGE = (100, -60, 60, -100, 89, -30, 30, -110, 110, -89, 20)
HALVES = (2.5, -0.5, 0.5, -1.5, 1.5, -2.5, 1, -1, 0, 2, -2)
FACTORS = (3, -2, 1, -3, 5, -1, 7, 2, 0, 10, -6)
SIGNS = (1, 1, -1, 1, -1)
TESTED_FOR = {"IsNaN": (math.nan,), "IsInf": (math.inf, -math.inf)}
HUGE = 1e20
"""Its square overflows float32."""
TINY, TINY_HALF = 1e-10, 1e-4


def probes(
    base: Sample, inputs: Sequence[Input], graph: Graph | None, folder: Path, options: Options
) -> Iterator[Sample]:
    """Those at the shapes of `base` come first, since they can share its builds."""
    flow = Flow(graph, folder) if graph else None
    prober = _Prober(base.arrays, inputs, flow, options)
    seen = {fingerprint(base.arrays)}
    for name, changes in prober.all():
        arrays = base.arrays | {key: cast(array, base.arrays[key].dtype) for key, array in changes.items()}
        if changes and (mark := fingerprint(arrays)) not in seen:
            seen.add(mark)
            yield Sample(f"probe: {name}", "probe", arrays)


class _Prober:
    def __init__(self, base: Arrays, inputs: Sequence[Input], flow: Flow | None, options: Options) -> None:
        self._base, self._inputs, self._flow, self._precision = base, inputs, flow, options.precision
        self._random = np.random.default_rng([options.seed, 2**16])
        self._roles = infer_roles(inputs, flow, {name: array.shape for name, array in base.items()})
        values = [name for name in self._named("value") if not self._may_be_size(name)]
        self._floats = [name for name in values if floats.is_float(base[name].dtype)]
        self._integers = [name for name in values if is_integer(base[name].dtype)]
        self._numbers = self._floats + self._integers

    def _named(self, *kinds: str) -> list[str]:
        return [name for name, role in self._roles.items() if role.kind in kinds and self._base[name].size]

    def _may_be_size(self, name: str) -> bool:
        """As a size, 2^31 would exhaust memory. With no graph to ask, any lone integer may be one."""
        if not is_integer(self._base[name].dtype):
            return False
        return bool(self._flow.sizes_set_by(name)) if self._flow else self._base[name].size == 1

    def all(self) -> Iterator[Probe]:
        yield "zeros", self._each(self._numbers, np.zeros_like)
        yield "zero rows", self._each(self._numbers, _zero_rows)
        yield "rows that an offset makes zero", self._centred_rows()
        yield "fully masked rows", self._masks(keep=False)
        yield "masks the other way round", self._masks(keep=True)
        yield "exact multiples", self._multiples()
        yield "ties and halves", self._each(self._numbers, self._ties)
        yield "thresholds", self._thresholds()
        yield "values that it tests for", self._tested_for()
        yield "negative indices", self._negative_indices()
        yield "rows near 100", self._each(self._floats, self._offset_rows)
        # Floats and integers share these three runs.
        ranged = [name for name in self._floats if self._holds(name, HUGE)]
        for label, names, make, power in (
            ("magnitudes near 100", self._floats, self._large, 24),
            ("magnitudes near 1e20", ranged, self._huge, 31),
            ("tiny values", self._floats, self._tiny, 53),
        ):
            parts = [(label, self._each(names, make)), self._large_integers(power)]
            yield ", ".join(name for name, changes in parts if changes), parts[0][1] | parts[1][1]
        for label, shapes in shrunk(self._inputs, {name: array.shape for name, array in self._base.items()}):
            roles = infer_roles(self._inputs, self._flow, shapes)
            yield label, {name: self._resized(name, shape, roles[name]) for name, shape in shapes.items()}

    def _each(self, names: list[str], make: Callable[[Array], Array]) -> Arrays:
        return {name: self._valid(name, make(self._base[name])) for name in names}

    def _valid(self, name: str, values: Array) -> Array:
        """Floats may leave their domain, as NaN is a defined result. Dividing integers by zero has none."""
        base, avoid = self._base[name], self._roles[name].avoid
        if not is_integer(base.dtype):
            return values
        low, high = integer_limits(base.dtype)
        values = np.abs(values) if low == 0 else values
        values = np.clip(np.round(values), max(low, -(2**62)), min(high, 2**62)) if values.dtype.kind == "f" else values
        values = cast(values, base.dtype)
        return np.where(np.isin(values, list(avoid)), base, values) if avoid else values

    def _holds(self, name: str, value: float) -> bool:
        """That an input is past the range of the precision asked for is no news."""
        return self._precision != "fp16" and floats.largest(self._base[name].dtype) > value

    def _centred_rows(self) -> Arrays:
        centres = {name: centre for name in self._numbers if (centre := self._roles[name].centre)}
        return {name: self._valid(name, _zero_rows(self._base[name], centre)) for name, centre in centres.items()}

    def _masks(self, keep: bool) -> Arrays:
        """Which of true and false means "keep" is often unknown, so booleans get a row of each."""
        biases = self._named("bias") or [name for name, role in self._roles.items() if role.added_to_scores][-1:]
        changes = {}
        for name, role in self._roles.items():
            if not self._base[name].size:
                continue
            rows = as_rows(array := self._base[name].copy())
            is_either = array.dtype.kind == "b" or role.inverted
            if role.kind == "mask" and not keep:
                rows[-1] = 0
                if is_either and len(rows) > 1:
                    rows[0] = 1
            elif role.kind == "mask" and is_either and len(rows) == 1:
                rows[0] = 1
            elif name in biases and not keep:
                rows[-1] = -math.inf
            elif role.kind == "length" and not keep:
                array.flat[-1] = 0
            else:
                continue
            changes[name] = array
        return changes

    def _multiples(self) -> Arrays:
        divisors = [name for name in self._numbers if self._roles[name].divides]
        changes = {}
        for name in self._numbers:
            shape, grids = self._base[name].shape, self._roles[name].grids
            factors = _repeat(FACTORS, shape)
            others = [other for other in divisors or self._numbers[-1:] if _spreads(self._base[other].shape, shape)]
            if name in divisors and len(divisors) < len(self._numbers):
                continue
            if grids:
                starts, steps = (_repeat(column, shape) for column in zip(*grids, strict=True))
                changes[name] = self._valid(name, starts + steps * factors)
            elif name in others[-1:] and len(self._numbers) > 1:
                continue
            elif others and name != others[-1]:
                changes[name] = self._valid(name, factors * self._base[others[-1]].astype(np.float64))
            else:
                changes[name] = self._valid(name, factors * 6)
        return changes

    def _ties(self, base: Array) -> Array:
        """Inputs of one shape tie with each other, and the largest value of a row comes twice."""
        rows = as_rows(values := _repeat(HALVES, base.shape))
        if rows.shape[1] > 2:
            rows[:, -1] = rows[:, :-1].max(axis=1)
        if len(rows) > 2:
            rows[-1] = rows[0]
        return values

    def _thresholds(self) -> Arrays:
        changes = {}
        for name in self._numbers:
            if marks := list(dict.fromkeys(self._roles[name].thresholds)):
                changes[name] = self._valid(name, _repeat(marks, self._base[name].shape))
        return changes

    def _tested_for(self) -> Arrays:
        """A model that asks whether an input is NaN or infinite is meant to take such values."""
        changes = {}
        for name in self._floats:
            tests = {use.op for use in self._flow.uses(name) if not use.trail.mixed} if self._flow else set()
            if odd := [value for op, values in TESTED_FOR.items() if op in tests for value in values]:
                changes[name] = self._base[name].copy()
                changes[name].flat[::2] = _repeat(odd, ((self._base[name].size + 1) // 2,))
        return changes

    def _negative_indices(self) -> Arrays:
        changes = {}
        for name in self._named("index"):
            role, base = self._roles[name], self._base[name]
            if role.may_wrap and base.dtype.kind == "i":
                extent = np.array(role.columns or int(role.high) + 1)
                changes[name] = np.where(base < 0, base, base - extent)
        return changes

    def _noise(self, base: Array) -> Array:
        return np.asarray(self._random.standard_normal(base.shape))

    def _offset_rows(self, base: Array) -> Array:
        """Little spread about a large mean: variances cancel, and a row of exponentials all vanishes or overflows."""
        rows = as_rows(values := self._noise(base))
        middle = (len(rows) + 1) // 2
        rows[:middle] -= 110
        rows[middle:] += 100
        return values

    def _large(self, base: Array) -> Array:
        return _repeat(LARGE, base.shape) + self._noise(base) / 8

    def _huge(self, base: Array) -> Array:
        return np.asarray(_repeat(SIGNS[1:], base.shape) * HUGE * (1 + np.abs(self._noise(base))))

    def _tiny(self, base: Array) -> Array:
        is_half = self._precision == "fp16" or floats.smallest_normal(base.dtype) > TINY
        return self._noise(base) * (TINY_HALF if is_half else TINY)

    def _large_integers(self, power: int) -> Probe:
        """Neighbours that a float can't tell apart. A type too narrow for 2^31 gets values whose sum passes its end."""
        dividends = [name for name in self._integers if not self._roles[name].divides]
        changes: Arrays = {}
        label = f"integers past 2^{power}"
        for name in dividends or self._integers:
            base = self._base[name]
            most = integer_limits(base.dtype)[1]
            if most > 2 ** (power + 1):
                start = 2**power
            elif power == 31 and base.dtype.itemsize > 1:
                start = (most + 1) // 2
                label = f"integers near 2^{most.bit_length()}" if not changes else label
            else:
                continue
            steps = 2 * self._random.integers(0, 32, base.shape) + _repeat((1, 1, 2), base.shape).astype(np.int64)
            changes[name] = self._valid(name, (start + steps) * _repeat(SIGNS, base.shape).astype(np.int64))
        return label, changes

    def _resized(self, name: str, shape: tuple[int, ...], role: Role) -> Array:
        """A corner of the base where that stays valid, since the base is known to be accepted."""
        base = self._base[name]
        if role == self._roles[name] and all(new <= old for new, old in zip(shape, base.shape, strict=True)):
            return np.asarray(base[tuple(map(slice, shape))])
        return fill(role, base.dtype, shape, self._random)


def _repeat(pattern: Sequence[float], shape: tuple[int, ...]) -> Array:
    count = math.prod(shape)
    return np.tile(np.array(pattern, np.float64), -(-count // len(pattern)))[:count].reshape(shape)


def _spreads(small: tuple[int, ...], large: tuple[int, ...]) -> bool:
    return len(small) <= len(large) and all(a in (1, b) for a, b in zip(small[::-1], large[::-1], strict=False))


def _zero_rows(base: Array, zero: float = 0) -> Array:
    """The first slice along every axis, since any of them may be the one that is reduced."""
    values = base.astype(np.float64) if zero else base.copy()
    axes = [axis for axis, size in enumerate(base.shape) if size > 1]
    for axis in axes:
        np.moveaxis(values, axis, 0)[0] = zero
    return values if axes else np.full_like(values, zero)
