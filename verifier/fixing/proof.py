"""Holds a rewritten excerpt to the original: on the references for many inputs, and on the targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opblame.converters.process.runtime import Failure, Outcome
from opblame.converters.process.tensors import Values
from opblame.verifier.execution.deployment import Profile
from opblame.verifier.execution.runner import Runner, has_all
from opblame.verifier.fixing.excerpt import Excerpt
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Axis, Piece, with_inner
from opblame.verifier.inputs import Sample, probes
from opblame.verifier.inputs.resizing import stretched
from opblame.verifier.judging.references import TIE_BREAK, References
from opblame.verifier.numerics.compare import Difference
from opblame.verifier.schema.fix import Setback
from opblame.verifier.schema.options import Options
from opblame.verifier.stages.runtime_subject import without_builder

GROWTHS = ((1, 1), (2, 0), (4, 3))
"""A factor and a term for a dynamic axis. The last is only for small inputs."""
SMALL_BYTES = 2**14


@dataclass(frozen=True)
class Objection:
    setback: Setback
    detail: str
    is_of_type: bool = False
    """The target gives an output another type, which nothing before that output can change."""


@dataclass(frozen=True)
class Case:
    """One input of the original, with the answers that are right for it."""

    name: str
    references: References
    answers: list[Values]


@dataclass(eq=False)
class Proof:
    original: Excerpt
    targets: Sequence[Runner]
    options: Options
    profile: Profile | None = None
    """The range of the excerpt's inputs, for the targets that build for one."""

    @cached_property
    def samples(self) -> list[Case]:
        first = self.original.references
        others = [first.of(first.graph, feeds) for feeds in self.original.feeds[1:]]
        for references in others:
            references.audit()
        return [Case("a sample", each, [each.values]) for each in (first, *others) if not each.trace.refusals]

    def at_first_sight(self, rewritten: Excerpt) -> Objection | None:
        """On the one sample that showed the fault."""
        references = rewritten.references
        if refusals := references.trace.refusals:
            return Objection("not_checked", references.trace.why_stuck(next(iter(refusals))))
        difference = self._compare(self.samples[0], rewritten, references.values)
        return None if difference.agrees else Objection("differs", difference.message)

    def on_references(self, rewritten: Excerpt) -> Objection | None:
        for case in (*self.samples[1:], *self.edges):
            why = ""
            for runner in rewritten.references.runners:
                if why and runner.runtime.spec.name == TIE_BREAK:  # Its optimiser may turn it back into the original.
                    continue
                if has_all(
                    outcome := replace(runner, limited=True).run_untouched(case.references.feeds), rewritten.whole
                ):
                    if (difference := self._compare(case, rewritten, outcome.outputs)).agrees:
                        break
                    why = difference.message
            else:
                return Objection("differs", f"on {case.name}: {why or 'no reference can run it'}")
        return None

    def on_targets(self, rewritten: Excerpt) -> Objection | None:
        for target in self.targets:
            runner = replace(target, graph=rewritten.graph)
            for number, case in enumerate(self.samples):
                outcome = (without_builder(runner) if number else runner).run_untouched(case.references.feeds)
                if objection := _refusal(runner, outcome, rewritten.whole):
                    return objection
                assert not isinstance(outcome, Failure)
                if not (difference := self._compare(case, rewritten, outcome.outputs)).agrees:
                    return Objection("wrong", f"{runner.title}: {difference.message}", difference.kind == "dtype")
            if self.profile and runner.runtime.spec.ranges and (objection := self._over_range(runner, self.profile)):
                return objection
        return None

    def _over_range(self, runner: Runner, profile: Profile) -> Objection | None:
        """A builder holds only the optimum to all of its limits."""
        for each in (profile, replace(profile, opt=profile.max)):
            outcome = runner.using(profile=each, build_only=True).run_untouched(self.original.feeds[0])
            if isinstance(outcome, Failure):
                return Objection("refused", f"{runner.title}: {outcome.message}")
            for _, _, reason in outcome.unfit:
                return Objection("refused", f"{runner.title}: {reason}")
        return None

    def suspects(self, rewritten: Excerpt) -> list[Piece]:
        """The ops of the rewritten excerpt that some target refuses or gets wrong, each alone."""
        references, found = rewritten.references, {}
        for target in self.targets:
            runner = replace(target, graph=rewritten.graph)
            for unit, outcome in runner.run_pieces(references.units_for(runner), references.values):
                if has_all(outcome, unit):
                    actual = references.ambiguity.align(unit, references.values, outcome.outputs)[0]
                    if references.comparator.compare(unit, references.values, actual).agrees:
                        continue
                found[unit.nodes[-1]] = unit
        return sorted(found.values(), key=lambda unit: unit.nodes[-1].index)

    @cached_property
    def edges(self) -> list[Case]:
        """Probes and other shapes. Where the references differ on one, each of their answers is right."""
        original, cases = self.original, []
        for sample in self._variations():
            feeds = original.space.store(sample.arrays)
            references = References(original.space, original.graph, feeds, probe=True, tf32=False)
            if not (references.trace.refusals or _casts_out_of_range(references)):
                others = [each for each in references.runners[1:] if each.runtime.spec.name != TIE_BREAK]
                outcomes = (replace(runner, limited=True).run_untouched(feeds) for runner in others)
                answers = [outcome.outputs for outcome in outcomes if has_all(outcome, original.whole)]
                cases.append(Case(sample.name, references, [references.values, *answers]))
        return cases

    def _variations(self) -> Iterator[Sample]:
        graph, feeds = self.original.graph, self.original.feeds[0]
        if any(value.wrappers for value in graph.inputs):
            return
        arrays = {name: tensor.array() for name, tensor in feeds.items()}
        yield from probes(Sample("", "given", arrays), graph.inputs, graph, self.original.space.folder, self.options)
        # Nothing says which dynamic axes are tied, so those of one size change together.
        free = {value.name: [isinstance(dim, Axis) for dim in value.dims or ()] for value in graph.inputs if value.dims}
        sizes = sorted(
            {size for name in free for size, is_free in zip(arrays[name].shape, free[name], strict=True) if is_free}
        )
        for chosen in dict.fromkeys([*((size,) for size in sizes), tuple(sizes)] if sizes else []):
            for scale, shift in (
                GROWTHS if sum(tensor.nbytes for tensor in feeds.values()) < SMALL_BYTES else GROWTHS[:2]
            ):
                grown = {
                    name: stretched(
                        arrays[name],
                        [
                            scale * size + shift if is_free and size in chosen else size
                            for size, is_free in zip(arrays[name].shape, axes, strict=True)
                        ],
                    )
                    for name, axes in free.items()
                }
                yield Sample("other shapes", "probe", arrays | grown)

    def _compare(self, case: Case, rewritten: Excerpt, actual: Values) -> Difference:
        """Only the original's own rounding and ties excuse anything."""
        references, whole = case.references, self.original.whole
        also = tuple(node.op for node in with_inner(rewritten.whole.nodes))
        comparator = references.comparator
        for expected in case.answers:
            aligned = references.ambiguity.align(whole, expected, actual)[0]
            if (difference := comparator.compare(whole, expected, aligned, also)).agrees:
                break
        return difference


def _refusal(runner: Runner, outcome: Outcome, whole: Piece) -> Objection | None:
    if isinstance(outcome, Failure):
        return Objection("refused", f"{runner.title}: {outcome.message}")
    if missing := [name for name in whole.outputs if name not in outcome.outputs]:
        return Objection("not_checked", outcome.why_missing(missing[0]))
    return None


def _casts_out_of_range(references: References) -> bool:
    """ONNX leaves it undefined what a float becomes in an integer type that can't hold it."""
    for node in (node for node in references.graph.nodes if node.op == "Cast"):
        source, result = (references.values.get(name) for name in (node.inputs[0], node.outputs[0]))
        if source and result and floats.is_float(source.dtype) and result.dtype.kind in "iu":
            limits, array = np.iinfo(result.dtype), np.trunc(source.array().astype(np.float64))
            if not ((array >= limits.min) & (array < float(limits.max + 1))).all():
                return True
    return False
