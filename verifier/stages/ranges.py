"""Holds the targets that build for a range of shapes to that range: plans it, builds it, and runs its ends."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from opblame.converters.process.tensors import Values
from opblame.verifier.blame.ranges import RangeSearch
from opblame.verifier.execution.deployment import End, Profile, Sizes
from opblame.verifier.execution.runner import Runner
from opblame.verifier.graph import ops
from opblame.verifier.graph.structure import Axis, Graph, Input
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.given import FEW, Given, stream_inputs
from opblame.verifier.inputs.ranges import Asked, Place, Range, Ranging, describe, varying
from opblame.verifier.inputs.resizing import FreeAxis, resized
from opblame.verifier.inputs.workload import Workload
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.results.findings import Variant
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema import trtexec
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.reasons import Effect, Gap, Reason
from opblame.verifier.stages import range_wording, screening
from opblame.verifier.stages.engine_stage import EngineStage
from opblame.verifier.stages.range_stage import RangeStage
from opblame.verifier.stages.range_wording import WORDS
from opblame.verifier.stages.reshaping import Reshaping
from opblame.verifier.stages.sizes import CHEAP_BYTES
from opblame.verifier.stages.stepping import Stepping
from opblame.verifier.stages.verification import Verification


@dataclass
class Ranges:
    verification: Verification
    stepping: Stepping
    model_name: str
    saves: bool
    _seen: list[Sizes] = field(default_factory=list)
    _wider: list[Sizes] | None = None
    _ranging: Ranging | None = None

    def __post_init__(self) -> None:
        """Raises InputError."""
        verification = self.verification
        self.conversions, self.options = verification.conversions, verification.options
        self.stages = [stage for stage in verification.runtimes if isinstance(stage, RangeStage)]
        self.own = [stage for stage in self.stages if not isinstance(stage, EngineStage)]
        self.asked = Asked.of(self.graph.inputs, self.options) if self.own else Asked()
        for stage in [each for each in self.own if each.runner.runtime.spec.builds_engine][:1]:
            stage.saves = self.saves
        self.notes: list[str] = []
        if self.options.min_shapes or self.options.opt_shapes or self.options.max_shapes:
            self.notes += [] if self.own else ["The range of shapes was not used: it is for TensorRT's builder."]
            for compiler in verification.compilers:
                why = "the range of shapes: Torch-TensorRT builds for the one that the program declares"
                compiler.results.obligations.obstacles.append(Gap(Reason.NOT_EVALUATED, why))
        if self.conversions.has_holes:
            self.stages = self.own = []

    @property
    def graph(self) -> Graph:
        return self.stages[0].runner.graph

    def inputs(self) -> list[Input]:
        """The model's, with axes that keep generated samples inside what was asked for."""
        ends = [(self.asked.ends["min"], self.asked.ends["max"], self.asked.by_value)]
        engines = [each.ranges[0].covered for each in self.stages if isinstance(each, EngineStage)]
        ends += [(profile.min, profile.max, set(profile.by_value)) for profile in engines]
        inputs = self.conversions.inputs
        for low, high, by_value in ends if self.stages else ():
            inputs = self._reshaping.narrowed(inputs, low, high, by_value)
        return inputs

    def scan(self, inputs: Given) -> None:
        """Plans for a data set, which is run before any sample is chosen. Raises InputError."""
        if not (self.stages and inputs):
            return
        samples: list[Sample] = []
        with suppress(InputError):  # Reading them again says what is wrong.
            stream = stream_inputs(inputs, self.conversions.inputs, [])
            samples += islice(stream, FEW + 1)
            samples += map(_hollow, stream) if self._names or len(self.own) < len(self.stages) else ()
        if len(samples) > FEW:
            self.plan(samples, are_given=True)

    def plan(self, samples: Sequence[Sample], are_given: bool) -> None:
        """With the steps that will follow from the samples. Raises InputError."""
        if not (self.stages and samples):
            return
        self._reshaping.first = self._reshaping.first or samples[0].arrays
        stepping = replace(self.stepping, obstacles=[], notes=[])

        def note(sample: Sample) -> Values | None:
            if (sizes := self._reshaping.sizes(sample.arrays, self._names)) not in self._seen:
                self._seen.append(sizes)
            if not (self._names and 0 < sample.step < stepping.steps):
                return None
            outputs = screening.reference_outputs(self.conversions, self.conversions.space.store(sample.arrays))
            return None if isinstance(outputs, str) else outputs

        Workload(samples, stepping.following).run(note)
        if self.own:
            chosen = self._choose()
            for stage in self.own:
                stage.ranges = [chosen]
        for sample in samples if are_given else ():
            for stage in self.stages if sample.origin == "given" else ():
                self._check_inside(stage, sample)

    def further_samples(self) -> Iterator[Sample]:
        """The ends of each range, once it is known to build."""
        for stage in self.stages:
            for index, chosen in enumerate(stage.ranges):
                stage.preferred = index
                if not stage.first and chosen.is_asked:
                    yield from self._run_end(stage, chosen, "opt")
                is_faulty = stage in self.own and self._search(stage, chosen)
                if is_faulty or any(each.variant == Variant(dynamic=True) for each in stage.results.known(probe=False)):
                    gap = Gap(Reason.HIDDEN_BY_ERROR, "the ends of the range were not run")
                    stage.results.obligations.obstacles += [gap] if chosen.declared else []
                else:
                    for end in WORDS:
                        yield from self._run_end(stage, chosen, end)
                range_wording.report(stage, chosen, self._file if stage in self.own else "")

    def keep_engine(self, destination: Path) -> str:
        """Moves it there, and returns a note."""
        stage = next((each for each in self.own if each.saves), None)
        if stage and stage.is_spoilt:
            return "No engine was saved: the one for this range is wrong."
        if not (stage and stage.saved.exists()):
            return ""
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(stage.saved, destination)
        if not stage.profile:
            return "The saved engine takes only the shapes of the first sample, as none was built for the range."
        covered = describe(self.graph.inputs, stage.profile)
        return f"The saved engine takes {covered}." if covered else "The engine was saved."

    @cached_property
    def _reshaping(self) -> Reshaping:
        return Reshaping(self.conversions, self.graph, self.options, self.verification.sizes, self.asked.by_value)

    @property
    def _file(self) -> str:
        """The name of the graph that is built. It is in capitals for one that opblame made."""
        conversions = self.conversions
        if self.graph is conversions.model:
            return self.model_name
        if self.graph is not conversions.steps[0].derived or conversions.steps[0].stage == "precision":
            return f"{self.options.precision.upper()}.onnx"
        return conversions.converted or "EXPORTED.onnx"

    @cached_property
    def _names(self) -> list[str]:
        return varying(self.graph.inputs, self.asked)

    def _choose(self) -> Range:
        model = {value.name: value.dims or () for value in self.conversions.inputs}
        bounds = {
            place: (max(axis.size(axis.low), 1), axis.size(axis.high))
            for place, (name, at) in self._reshaping.places.items()
            if isinstance(axis := model[name][at], Axis) and axis.high is not None
        }
        ranging = Ranging(self.graph.inputs, self.asked, bounds, self._seen)
        if self._wider is None:
            self._wider = self._widened(ranging.single(ranging.chosen().covered))
        self._ranging = replace(ranging, seen=[*self._seen, *self._wider])
        chosen = self._ranging.chosen()
        return replace(chosen, declared=ranging.chosen().declared)

    def _widened(self, single: set[Place]) -> list[Sizes]:
        """Other sizes for the axes that the samples give one. Smaller ones are preferred, as they cost less to run."""
        inputs, base, sizes = self.conversions.inputs, self._reshaping.first, self._seen[0]

        def moved(axis: FreeAxis) -> set[Place]:
            other = self._reshaping.sizes(resized(inputs, base, {axis: axis.value + 1}), self._names)
            return {(name, at) for name, at in self._reshaping.places if other[name][at] != sizes[name][at]}

        axes = [axis for axis in self.verification.sizes.axes(base) if moved(axis) & single] if single else []
        filled = {
            name: tuple(size or int((name, at) in single) for at, size in enumerate(own)) for name, own in sizes.items()
        }
        wider = [filled] if filled != sizes else []
        for factors in ((0.5, 2), (2, 0.5)) if axes else ():
            choices = {axis: [int(axis.value * factor) for factor in factors] for axis in axes}
            trial = resized(inputs, base, {a: next(filter(a.allows, choices[a]), a.value) for a in axes})
            if not self._reshaping.rejection(trial):
                break
        return wider + ([self._reshaping.sizes(trial, self._names)] if axes else [])

    def _check_inside(self, stage: RangeStage, sample: Sample) -> None:
        ranges = [each.allowed for each in stage.ranges]
        found = [self._reshaping.sizes(sample.arrays, each.opt, each.by_value) for each in ranges]
        if not any(map(Profile.holds, ranges, found)):
            first = ranges[0]
            name = next(n for n in first.opt if not replace(first, min={n: first.min[n]}).holds(found[0]))
            shape, covered = trtexec.write_shapes({name: found[0][name]})[0], stage.ranges[0].covered
            whose = "your engine's profile" if isinstance(stage, EngineStage) else "the range that you gave"
            raise InputError(
                f"{sample.name} has {shape}, which lies outside {whose}: {describe(self.graph.inputs, covered)}."
            )

    def _search(self, stage: RangeStage, chosen: Range) -> bool:
        """Builds for the range all that lies around the ops which are refused anyway. True if that shows an error."""
        results, graph, space = stage.results, self.graph, self.conversions.space
        refused = (
            [each for each in results.known(probe=False) if each.kind == "unsupported"] if stage.is_refused else []
        )
        out = {(*node.holders, node)[0] for finding in refused for node in finding.nodes}
        is_open = any(gap.reason == Reason.HIDDEN_BY_ERROR for gap in results.obligations.open.values())
        if not stage.first or (stage.is_refused and (is_open or not out)):
            return False
        reference = Runner(space, space.runtime(REFERENCES[0]), graph, wide=True, limited=True)
        assert self._ranging

        def feeds_at(sizes: Sizes) -> Values | None:
            if not (chosen.is_asked or self._reshaping.is_cheap(sizes)):
                return None
            return self.conversions.feeds(space.store(self._reshaping.arrays_at(sizes, chosen.covered)))[graph]

        search = RangeSearch(
            stage.keeping, reference, stage.first, feeds_at, self._ranging.consistent, stage.budget, out, stage.built
        )
        declared = chosen.declared
        if not declared and any(node.op in ops.DATA_SIZED for node in out):
            declared = chosen.covered.only(chosen.covered.sizes_of(stage.first))
        passes = [(declared, True)] if declared and (chosen.declared or out) else []
        passes += [(chosen.covered, False)] if declared != chosen.covered else []
        found = SampleResults()
        for profile, is_declared in passes:
            if not profile.is_single or any(node.op in ops.DATA_SIZED for node in out):
                self.verification.tracker.enter("ranges", results.name)
                found.findings += [
                    range_wording.finding_of(stage, f, is_declared) for f in search.faults(profile, is_declared)
                ]
            if search.unbuilt and is_declared and not found.errors:
                found.obstacles.append(Gap(Reason.NOT_EVALUATED, f"the range of shapes: {search.unbuilt}"))
        if sized := sorted({node.op for node in out if node.op in ops.DATA_SIZED}):
            found.notes.append(
                f"The data decides how much {' and '.join(sized)} gives. What follows was checked only for as much as "
                "the samples give, so include your densest."
            )
        results.enter(found, "", probe=False)
        return bool(found.errors)

    def _run_end(self, stage: RangeStage, chosen: Range, end: End) -> Iterator[Sample]:
        """The end that is declared must be right. The one that we chose is a probe."""
        for profile, is_declared in ((chosen.declared, True), (chosen.covered, False)):
            if not profile or (not is_declared and chosen.declared and chosen.declared.ends[end] == profile.ends[end]):
                continue
            sizes, is_owed = profile.ends[end], is_declared and chosen.is_asked
            if not stage.has_run(sizes, or_probed=not is_declared):
                is_useless = not is_declared and (stage.lost or stage.results.known(probe=False))
                if not (is_owed or (self._reshaping.is_cheap(sizes) and not is_useless)) or not self._reshaping.first:
                    continue
                arrays = self._reshaping.arrays_at(sizes, profile)
                if is_declared and self._reshaping.rejection(arrays):
                    if not is_owed:
                        continue
                    arrays = self._reshaping.generated(arrays)
                label = f"the {WORDS[end]} of {f'profile {stage.preferred}' if stage.ranges[1:] else 'the range'}"
                is_open = any(gap.effect == Effect.OPEN for gap in stage.results.obligations.open.values())
                is_screened = not (
                    is_declared and (is_open or stage.tolerance or self._reshaping.bytes_at(sizes) < CHEAP_BYTES)
                )
                name = label if is_declared else f"probe: {label}"
                yield Sample(name, "generated" if is_declared else "probe", arrays, is_end=True, screened=is_screened)
                if is_owed and not stage.has_run(sizes, or_probed=False):
                    stage.results.obligations.obstacles.append(Gap(Reason.NOT_EVALUATED, f"{label} could not be run"))


def _hollow(sample: Sample) -> Sample:
    """With only its shapes, and the values that are few enough to be a shape."""
    arrays = {
        n: a if a.size <= 64 else np.broadcast_to(np.zeros((), a.dtype), a.shape) for n, a in sample.arrays.items()
    }
    return replace(sample, arrays=arrays)
