"""Chooses the sizes of dynamic axes. A model rarely declares all that it needs, so there is a ladder of plans."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from opblame.verifier.graph import limits
from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.inputs.declared import Shapes, dynamic_axes, mismatch, shape_problem, show, symbol_values
from opblame.verifier.inputs.flow import Flow
from opblame.verifier.inputs.roles import MASK_NAME
from opblame.verifier.inputs.symbols import Symbol, find_symbols, size_of, terms
from opblame.verifier.schema.options import Options

# One entry for each sample. Odd sizes show faults in padding and rounding; 33 leaves a tail after any vector width.
BATCHES = (2, 3, 4)
LENGTHS = ((7, 5, 9, 3), (16, 12, 10, 6), (33, 8, 6, 11))
IMAGES = ((32, 48, 16), (45, 37, 19), (64, 40, 24))
UNITS = (8, 32, 64)
"""For models that halve an axis several times and join the results."""
FIXED = (224, 128, 256, 384, 512, 28, 32, 64, 3000, 16000)
"""For models that work at one size, or need a long signal."""
LARGEST_SIDE = {1: 16000, 2: 512}
"""By how many axes of an input grow together."""


@dataclass(frozen=True)
class Plan:
    tie: Literal["none", "position", "from the end", "all but batch", "all"] = "none"
    """Which symbols are made equal."""
    unit: int | None = None
    """Sizes are multiples of this."""
    fixed: int | None = None
    """Sizes are this."""
    batch: int | None = None
    from_example: Literal["", "multiple", "all but batch", "same"] = ""
    whole_mask: bool = False
    """A mask covers the cached tokens and the new ones, whatever its axis is called."""
    one_step: bool = False
    """With a cache, there is one new token."""
    rank: int = 2
    """Of inputs that declare none."""


def requested_shapes(inputs: Sequence[Input], options: Options) -> list[Shapes]:
    """What `--shape` asks for, one entry for each sample."""
    by_name = {declared.name: declared for declared in inputs}
    count = max(map(len, options.shapes.values()), default=0)
    for name, shapes in options.shapes.items():
        if name not in by_name:
            raise mismatch(f"--shape: the model has no input named {name!r}", inputs)
        if len(shapes) not in (1, count):
            problem = f"--shape gives {name} {len(shapes)} shapes and another input {count}; give it one or {count}"
            raise mismatch(problem, inputs)
        for shape in shapes:
            if problem := shape_problem(by_name[name], shape):
                raise mismatch(f"--shape gives {name} the shape {show(shape)}, but {problem}", inputs)
            limits.check_tensor(f"{name} at the shape {show(shape)}", shape, by_name[name].dtype.itemsize)
    return [
        {name: tuple(shapes[turn % len(shapes)]) for name, shapes in options.shapes.items()} for turn in range(count)
    ]


class Sizer:
    def __init__(self, inputs: Sequence[Input], flow: Flow | None, example: Shapes) -> None:
        self._inputs, self._flow, self._example = inputs, flow, example
        self._ranked: dict[int, tuple[list[Input], list[Symbol]]] = {}
        self.symbols = self._with_rank(Plan.rank)[1]

    def _with_rank(self, rank: int) -> tuple[list[Input], list[Symbol]]:
        if rank not in self._ranked:
            unknown = tuple(Axis(f"?{position}") for position in range(rank))
            inputs = [
                replace(declared, dims=self._example.get(declared.name, unknown)) if declared.dims is None else declared
                for declared in self._inputs
            ]
            self._ranked[rank] = inputs, find_symbols(inputs, self._flow)
        return self._ranked[rank]

    def plans(self) -> Iterator[Plan]:
        """Those that can show most come first."""
        has_cache = any(map(_is_past, self.symbols))
        if has_cache and any("total" in symbol.name.lower() for symbol in self.symbols):
            yield Plan(whole_mask=True)
        yield Plan()
        if has_cache:
            yield from (Plan(whole_mask=True), Plan(whole_mask=True, one_step=True), Plan(one_step=True))
        if self._example:
            yield from (Plan(from_example=how) for how in ("multiple", "all but batch", "same"))
        yield from (Plan(tie="position"), Plan(tie="from the end"))
        if any(declared.dims is None for declared in self._inputs):
            yield from (Plan(rank=rank) for rank in (4, 3, 1, 0))
        yield from (Plan(unit=unit) for unit in UNITS)
        yield from (Plan(tie="all but batch"), Plan(tie="all"), Plan(batch=1), Plan(tie="position", unit=32))
        yield from (Plan(tie="position", fixed=size) for size in FIXED)
        yield from (Plan(batch=1, unit=32), Plan(batch=1, fixed=224), Plan(batch=1, tie="all but batch"))
        yield from (Plan(fixed=1), Plan(batch=1, fixed=1))

    def shapes(self, plan: Plan, turn: int, requested: Shapes) -> Shapes | None:
        """None where the plan would cost too much."""
        inputs, symbols = self._with_rank(plan.rank)
        shapeless = {declared.name for declared in self._inputs if declared.dims is None}
        values = _first_values([declared for declared in inputs if declared.name not in shapeless], requested)
        _solve_formulas(inputs, symbols, values)
        values = {s.name: s.required for s in symbols if s.required is not None} | values
        free = {symbol.name for symbol in symbols if symbol.name not in values and not symbol.is_batch}
        growing = max((sum(axis.symbol in free for _, axis in dynamic_axes(one)) for one in inputs), default=0)
        if (plan.fixed or plan.unit or 0) > LARGEST_SIDE.get(growing, 32):
            return None
        self._choose(plan, turn % len(BATCHES), inputs, symbols, values)
        shapes = {
            one.name: tuple(size_of(dim, values) if isinstance(dim, Axis) else dim for dim in one.dims or ())
            for one in inputs
        }
        if plan.whole_mask:
            past = next(values[symbol.name] for symbol in symbols if _is_past(symbol))
            new = next((values[symbol.name] for symbol in symbols if _is_new(symbol)), 1)
            for one in inputs:
                if MASK_NAME.search(one.name) and one.dims and isinstance(one.dims[-1], Axis):
                    shapes[one.name] = (*shapes[one.name][:-1], past + new)
        return shapes | requested

    def _choose(
        self, plan: Plan, turn: int, inputs: list[Input], symbols: list[Symbol], values: dict[str, int]
    ) -> None:
        example = _first_values(inputs, self._example)
        taken = {dim for one in inputs for dim in one.dims or () if isinstance(dim, int)} | set(values.values())
        groups = {_group(plan, symbol): values[symbol.name] for symbol in symbols if symbol.name in values}
        order = 0
        for symbol in sorted(symbols, key=lambda symbol: not symbol.is_batch):
            if symbol.name in values:
                continue
            group = _group(plan, symbol)
            if group in groups:
                value = groups[group]
            elif plan.from_example and symbol.name in example:
                grows = plan.from_example == ("all but batch" if symbol.is_batch else "multiple")
                value = max(example[symbol.name], 1) * (turn % 2 + 2) if grows else example[symbol.name]
            elif symbol.is_batch:
                value = plan.batch or _unused(symbol, BATCHES[turn], taken, turn)
            elif plan.one_step and _is_new(symbol):
                value = 1
            elif plan.fixed or plan.unit:
                value = plan.fixed or (plan.unit or 1) * (1 + (turn + order) % 3)
                order += 1
            else:
                choices = (IMAGES if symbol.is_spatial else LENGTHS)[turn]
                value = _unused(symbol, choices[order % len(choices)], taken, turn)
                order += 1
            values[symbol.name] = groups[group] = symbol.clamp(value)
            taken.add(values[symbol.name])

    def describe(self, shapes: Shapes) -> str:
        """Such as `batch=2 seq=7`; for axes with no useful name, `x=2x7`."""
        words = {}
        for one in self._inputs:
            axes = dynamic_axes(one)
            if one.dims is None or any(not axis.symbol.isidentifier() for _, axis in axes):
                words[one.name] = "x".join(map(str, shapes[one.name]))
            else:
                for position, axis in axes:
                    words.setdefault(axis.symbol, str((shapes[one.name][position] - axis.shift) // axis.scale))
        return " ".join(f"{name}={size}" for name, size in list(words.items())[:4])


def _first_values(inputs: Sequence[Input], shapes: Shapes) -> dict[str, int]:
    return {name: found[0] for name, found in symbol_values(inputs, shapes).items()}


def _solve_formulas(inputs: Sequence[Input], symbols: list[Symbol], values: dict[str, int]) -> None:
    """Where a size was asked for an axis such as `past + 1`, find the one symbol in it that is still open."""
    for axis in (axis for one in inputs for _, axis in dynamic_axes(one) if axis.symbol in values):
        if len(unknown := set(terms(axis.symbol)) - values.keys()) == 1:
            name = unknown.pop()
            others = {symbol.name: values[symbol.name] for symbol in symbols if symbol.name in values}
            start, after = (size_of(Axis(axis.symbol), others | {name: value}) for value in (64, 65))
            if after != start:
                values[name] = max(64 + (values[axis.symbol] - start) // (after - start), 0)


def _group(plan: Plan, symbol: Symbol) -> object:
    return {
        "none": symbol.name,
        "position": symbol.position,
        "from the end": symbol.rank - symbol.position,
        "all but batch": symbol.is_batch,
        "all": None,
    }[plan.tie]


def _unused(symbol: Symbol, wanted: int, taken: set[int], turn: int) -> int:
    """A value near `wanted` that no other axis has, so that swapped axes show."""
    low = max(symbol.low, 2)
    if wanted < low:
        wanted = low + turn
    if symbol.high is not None and wanted > symbol.high:
        wanted = symbol.high - turn % max(symbol.high - low + 1, 1)
    near = (wanted + step for step in (0, 1, -1, 2, -2, 3, -3, 4))
    return next(
        (value for value in near if value >= low and value == symbol.clamp(value) and value not in taken), wanted
    )


def _is_past(symbol: Symbol) -> bool:
    return not symbol.is_batch and any(word in symbol.name.lower() for word in ("past", "cache"))


def _is_new(symbol: Symbol) -> bool:
    return not (symbol.is_batch or _is_past(symbol) or "total" in symbol.name.lower() or symbol.required)
