"""Sizes that an ONNX graph declares and its source does not take.

A program takes only the sizes that follow its example's path through the Python code. An ONNX graph keeps no such
guard, so the module itself has to say what is right at the others. With no module, they are reported as not checked.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from opblame.converters.backend import Array
from opblame.verifier.blame.working_sizes import Sizes
from opblame.verifier.execution.runner import Runner, has_run
from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.declared import fit
from opblame.verifier.inputs.loosening import freed, without_guards
from opblame.verifier.inputs.resizing import Arrays, FreeAxis, free_axes, resized
from opblame.verifier.inputs.symbols import terms
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.numerics.compare import relative_noise
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.target_results import SampleResults, TargetResults
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.report import ONNX
from opblame.verifier.sources.conversion import derived_inputs
from opblame.verifier.sources.conversions import feeds_across
from opblame.verifier.stages import recapturing, screening
from opblame.verifier.stages.eager import Module
from opblame.verifier.stages.interface import outputs_across
from opblame.verifier.stages.sizes import MOST_AXES, Base, SizeChecks, describe

MOST_EXPORTS = 4
"""Each takes as long as the first did."""
GROSS = 0.1
"""Noise in the outputs that is a fault though the ops could not be compared."""
NAMES_SHOWN = 6
FROZEN = "tracing has frozen a size or a Python branch"


class _Result(Enum):
    REFUSED = auto()
    """By the module, so that there is nothing to compare with."""
    UNDECIDED = auto()
    AGREES = auto()
    DIFFERS = auto()


@dataclass
class UncapturedSizes:
    sizes: SizeChecks
    module: Module | None
    options: Options
    _exports: int = 0
    _is_close_on_base: bool = False
    """It is not where the outputs are random or quantised. Each size then takes an export, so one has to do."""
    _tried: set[str] = field(default_factory=set)
    """The symbols that were compared at another value, or whose range is the module's own."""
    _undecided: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.conversions, self.builder, self.step = self.sizes.conversions, self.sizes.builder, self.sizes.step

    def check_sample(self, sample: Sample) -> None:
        """One of the user's, which the program rejects."""
        if not self.module or self.module.is_captured(self._flat(sample.arrays)):
            return
        if self.step and fit(self._declared, sample.arrays):
            if self._compare(sample, "on these inputs") == _Result.AGREES:
                note = f"On {sample.name}, {self._file} agrees with the module. Give it alone to check the ops."
                self._results.notes.append(note)
        elif not self.conversions.converted and not isinstance(self.module(self._flat(sample.arrays)), str):
            message = f"The module takes these inputs, but torch.export made a program that does not: {FROZEN}"
            self._results.enter(SampleResults([Finding("export", "shape", (), message)]), sample.name, probe=False)

    def check_axes(self) -> None:
        if not (self.step and (base := self.sizes.base)):
            return
        is_wrong = any(stage.known(probe=False) for stage in self.builder.stages_of(ONNX))
        if self.module and not is_wrong and (axes := free_axes(self._declared, base.sample.arrays, None)):
            self._is_close_on_base = self._agrees_on(base.sample.arrays)
            for axis in axes[:MOST_AXES]:
                self._check_axis(replace(base, axes=axes), axis)
        if notes := list(self._notes(is_wrong)):
            self._results.notes += notes

    def _check_axis(self, base: Base, axis: FreeAxis) -> None:
        """As elsewhere, what only an odd size or an end shows is a warning. So is an axis that nobody asked for."""
        assert self.module
        past_guards = list(self._past_guards(axis))
        self._tried.update(axis.symbols if past_guards else ())
        near = [2 * axis.value, *past_guards, axis.value // 2]
        far = [axis.value + 1, 1, *self.sizes.large_sizes(base, axis)[-1:]]
        is_promised = bool(self.conversions.converted) or self.module.asked_bounds is not None
        for size in dict.fromkeys([*(size for size in near if size > 1), *far]):
            is_sure = is_promised and size in near and size > 1
            for sizes in self._with_ties(base, axis, size) if size != axis.value else ():
                arrays = resized(self._declared, base.sample.arrays, sizes)
                if self.module.is_captured(self._flat(arrays)):
                    break
                if not fit(self._allowed, arrays):
                    continue
                sample = Sample(f"generated {describe(sizes)}", "generated" if is_sure else "probe", arrays)
                if (result := self._compare(sample, f"at {describe(sizes)}")) == _Result.REFUSED:
                    continue
                if result == _Result.UNDECIDED:
                    self._undecided.append(describe(sizes))
                self._tried.update(symbol for each in sizes for symbol in each.symbols)
                if result != _Result.AGREES or not self._is_close_on_base:
                    return
                break

    def _with_ties(self, base: Base, axis: FreeAxis, size: int) -> Iterator[Sizes]:
        """Alone, with each other axis by as much, as a mask grows with its tokens, and with all in proportion."""
        if size > 2 * axis.value and not self.sizes.is_cheap(base, {axis: size}):
            self._undecided.append(describe({axis: size}))
            return
        yield {axis: size}
        others = [each for each in base.axes if each != axis and each.is_batch == axis.is_batch]
        for other in others[:MOST_AXES]:
            if (value := other.value + size - axis.value) > 0:
                yield {axis: size, other: value}
        if others and size == 2 * axis.value:
            yield {each: 2 * each.value for each in (axis, *others)}

    def _past_guards(self, axis: FreeAxis) -> Iterator[int]:
        """The sizes next to the range that the program takes, unless the user has asked for that."""
        for own, theirs in self._dims():
            if isinstance(own, Axis) and theirs.symbol in axis.symbols:
                if own.low not in self._asked:
                    yield own.size(own.low - 1)
                if own.high is not None and own.high not in self._asked:
                    yield own.size(own.high + 1)

    def _compare(self, sample: Sample, place: str) -> _Result:
        """By the outputs. Only a closer look tells a fault from noise, and which op it is in."""
        assert self.module
        assert self.step
        self.sizes.progress(f"Running the module itself on {sample.name}")
        if isinstance(outputs := self.module(self._flat(sample.arrays)), str):
            return _Result.REFUSED
        if self._is_close(sample.arrays, outputs):
            return _Result.AGREES
        self._exports += 1
        if self._exports > MOST_EXPORTS:
            return _Result.UNDECIDED
        errors = recapturing.errors_at(sample, self.module, self.conversions, self.step, self.options)
        if errors is None and self._is_close_on_base and not self._is_close(sample.arrays, outputs, roughly=True):
            errors = [Finding(self.step.stage, "values", (), "No op could be named for it")]
        if not errors:
            return _Result.UNDECIDED if errors is None else _Result.AGREES
        cause = f"The module differs {place} from {self._file}, which declares such sizes"
        cause += f": {FROZEN}" if self._is_close_on_base else ""
        findings = [replace(each, message=f"{cause}. {each.message}") for each in errors]
        self._results.enter(SampleResults(findings), sample.name, sample.origin == "probe")
        return _Result.DIFFERS

    def _is_close(self, arrays: Arrays, outputs: Sequence[Array], roughly: bool = False) -> bool:
        assert self.step
        step, space = self.step, self.conversions.space
        runner = Runner(space, space.runtime(REFERENCES[0]), step.derived, wide=True, limited=True)
        outcome = runner.run_untouched(feeds_across(space, step, space.store(arrays)))
        if not has_run(outcome):
            return False
        expected = space.store(dict(zip(self.conversions.model.outputs, outputs, strict=True)))
        expected = outputs_across(space, step, expected, outcome.outputs)
        if roughly:
            pairs = [(expected.get(old), outcome.outputs.get(new)) for new, old in step.outputs.items()]
            return all(a and b and a.structure == b.structure and relative_noise(a, b) <= GROSS for a, b in pairs)
        return screening.close(step.derived, expected, outcome.outputs, step.outputs)

    def _agrees_on(self, arrays: Arrays) -> bool:
        assert self.module
        return not isinstance(outputs := self.module(self._flat(arrays)), str) and self._is_close(arrays, outputs)

    def _notes(self, is_wrong: bool) -> Iterator[str]:
        narrower = [theirs for own, theirs in self._dims() if isinstance(own, int) or self._has_guards(own)]
        names = [name for dim in narrower for name in terms(dim.symbol) if name not in self._tried]
        if names and (self.module or self.conversions.converted) and not (self.module and is_wrong and self._exports):
            why = "the model does not take them"
            if self.module:
                why = "the errors come first" if is_wrong else "none was found that the module takes"
            listed = _listed([f"axis {name[1:]}" if name.startswith("?") else name for name in names])
            yield f"Further sizes of {listed}, dynamic in {self._file}, were not checked: {why}."
        if self._undecided:
            yield f"Against the module, {self._file} was not checked at {_listed(self._undecided)}."

    def _has_guards(self, own: Axis) -> bool:
        asked = self._asked
        return (own.low > 2 and own.low not in asked) or (own.high is not None and own.high not in asked)

    def _dims(self) -> Iterator[tuple[int | Axis, Axis]]:
        """Each dynamic axis of the ONNX graph, after the source's in its place."""
        for ours, theirs in zip(self.conversions.model.inputs, self._declared, strict=True):
            pairs = zip(ours.dims or (), theirs.dims or (), strict=False)
            yield from ((own, other) for own, other in pairs if isinstance(other, Axis))

    def _flat(self, arrays: Arrays) -> list[Array]:
        return [arrays[value.name] for value in self.conversions.model.inputs]

    @property
    def _declared(self) -> list[Input]:
        assert self.step
        return derived_inputs(self.step)

    @cached_property
    def _allowed(self) -> list[Input]:
        """What the user's own `dynamic_shapes` do not rule out."""
        return freed(without_guards(self.conversions.model.inputs, self._asked))

    @property
    def _asked(self) -> frozenset[int]:
        return (self.module and self.module.asked_bounds) or frozenset()

    @property
    def _file(self) -> str:
        return self.conversions.converted or "the export"

    @cached_property
    def _results(self) -> TargetResults:
        return self.builder.add_stage(ONNX)


def _listed(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more
