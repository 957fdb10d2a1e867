"""Holds the targets that build for a range of shapes to that range: plans it, builds it, and runs its ends."""

import math
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from opblame.converters.process.tensors import Values
from opblame.verifier.blame.ranges import Fault, RangeSearch
from opblame.verifier.execution.deployment import End, Profile, Sizes
from opblame.verifier.execution.runner import Runner
from opblame.verifier.graph import floats, limits, ops
from opblame.verifier.graph.structure import Axis, Graph, Input, Piece
from opblame.verifier.inputs import Sample, generate
from opblame.verifier.inputs.declared import dynamic_axes
from opblame.verifier.inputs.given import FEW, Given, stream_inputs
from opblame.verifier.inputs.ranges import Asked, Place, Range, Ranging, describe, varying
from opblame.verifier.inputs.resizing import Arrays, FreeAxis, resized, stretched
from opblame.verifier.inputs.workload import Workload
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.results.findings import Evidence, Finding, Variant
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema import trtexec
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.reasons import Caveat, Effect, Gap, Reason
from opblame.verifier.schema.report import Build
from opblame.verifier.stages import screening
from opblame.verifier.stages.engine_stage import EngineStage
from opblame.verifier.stages.range_stage import OURS, RangeStage
from opblame.verifier.stages.sizes import CHEAP_BYTES
from opblame.verifier.stages.stepping import Stepping
from opblame.verifier.stages.verification import Verification

WORDS: dict[End, str] = {"min": "minimum", "opt": "optimum", "max": "maximum"}
MOST_GROWTH = 4
"""An end that nobody asked for is run if it is small, or at most this many times the sample."""
NAMES_SHOWN = 3


@dataclass
class Ranges:
    verification: Verification
    stepping: Stepping
    model_name: str
    saves: bool
    _seen: list[Sizes] = field(default_factory=list)
    _base: Arrays = field(default_factory=dict)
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
        inputs = {value.name: value for value in self.conversions.inputs}
        for low, high, by_value in ends:
            for place, (name, at) in self._places.items() if self.stages else ():
                dims = list(inputs[name].dims or ())
                if place[0] not in by_value and isinstance(axis := dims[at], Axis):
                    least, most = (end[place[0]][place[1]] if place[0] in end else None for end in (low, high))
                    dims[at] = _within(axis, least, most)
                    inputs[name] = replace(inputs[name], dims=tuple(dims))
        return list(inputs.values())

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
        self._base = self._base or samples[0].arrays
        stepping = replace(self.stepping, obstacles=[], notes=[])

        def note(sample: Sample) -> Values | None:
            if (sizes := self._sizes(sample.arrays, self._names)) not in self._seen:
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
                if stage in self.own:
                    self._search(stage, chosen)
                if any(finding.variant == Variant(dynamic=True) for finding in stage.results.known(probe=False)):
                    gap = Gap(Reason.HIDDEN_BY_ERROR, "the ends of the range were not run")
                    stage.results.obligations.obstacles += [gap] if chosen.declared else []
                else:
                    for end in WORDS:
                        yield from self._run_end(stage, chosen, end)
                self._report(stage, chosen)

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
    def _names(self) -> list[str]:
        return varying(self.graph.inputs, self.asked)

    @cached_property
    def _sources(self) -> dict[str, tuple[str, Sequence[int] | None]]:
        """Each input of the graph that is built, to the model's, and to the order in which it has that one's axes."""
        step = next((each for each in self.conversions.steps if each.stage != "precision"), None)
        names = [value.name for value in self.graph.inputs]
        return {name: (step.inputs[name], step.orders.get(name)) if step else (name, None) for name in names}

    @cached_property
    def _places(self) -> dict[Place, Place]:
        """Each dynamic axis of the graph that is built, to the model's."""
        ranks = {value.name: len(value.dims or ()) for value in self.conversions.inputs}
        return {
            (value.name, at): (name, order[at] if order else at)
            for value in self.graph.inputs
            for name, order in [self._sources[value.name]]
            for at, _ in dynamic_axes(value)
            if ranks.get(name) == len(value.dims or ()) and not value.wrappers
        }

    def _sizes(self, arrays: Arrays, names: Iterable[str], by_value: Iterable[str] | None = None) -> Sizes:
        sizes, dims = {}, {value.name: value.dims for value in self.graph.inputs}
        for name in names:
            source, order = self._sources[name]
            shape = arrays[source].shape
            shape = tuple(shape[axis] for axis in order) if order and len(order) == len(shape) else shape
            if name in (self.asked.by_value if by_value is None else by_value):
                sizes[name] = tuple(map(int, arrays[source].flat))
            else:
                declared = dims[name] or shape
                padded = (*shape, *(1 for _ in declared))
                sizes[name] = tuple(dim if isinstance(dim, int) else padded[at] for at, dim in enumerate(declared))
        return sizes

    def _choose(self) -> Range:
        model = {value.name: value.dims or () for value in self.conversions.inputs}
        bounds = {
            place: (max(axis.size(axis.low), 1), axis.size(axis.high))
            for place, (name, at) in self._places.items()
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
        inputs, base, sizes = self.conversions.inputs, self._base, self._seen[0]

        def moved(axis: FreeAxis) -> set[Place]:
            other = self._sizes(resized(inputs, base, {axis: axis.value + 1}), self._names)
            return {(name, at) for name, at in self._places if other[name][at] != sizes[name][at]}

        axes = [axis for axis in self.verification.sizes.axes(base) if moved(axis) & single] if single else []
        filled = {
            name: tuple(size or int((name, at) in single) for at, size in enumerate(own)) for name, own in sizes.items()
        }
        wider = [filled] if filled != sizes else []
        for factors in ((0.5, 2), (2, 0.5)) if axes else ():
            choices = {axis: [int(axis.value * factor) for factor in factors] for axis in axes}
            trial = resized(inputs, base, {a: next(filter(a.allows, choices[a]), a.value) for a in axes})
            if not self._rejection(trial):
                break
        return wider + ([self._sizes(trial, self._names)] if axes else [])

    def _check_inside(self, stage: RangeStage, sample: Sample) -> None:
        ranges = [each.allowed for each in stage.ranges]
        found = [self._sizes(sample.arrays, each.opt, each.by_value) for each in ranges]
        if not any(map(Profile.holds, ranges, found)):
            first = ranges[0]
            name = next(n for n in first.opt if not replace(first, min={n: first.min[n]}).holds(found[0]))
            shape, covered = trtexec.write_shapes({name: found[0][name]})[0], stage.ranges[0].covered
            whose = "your engine's profile" if isinstance(stage, EngineStage) else "the range that you gave"
            raise InputError(
                f"{sample.name} has {shape}, which lies outside {whose}: {describe(self.graph.inputs, covered)}."
            )

    def _search(self, stage: RangeStage, chosen: Range) -> None:
        """Builds for the range all that lies around the ops which are refused anyway."""
        results, graph, space = stage.results, self.graph, self.conversions.space
        refused = (
            [each for each in results.known(probe=False) if each.kind == "unsupported"] if stage.is_refused else []
        )
        out = {(*node.holders, node)[0] for finding in refused for node in finding.nodes}
        is_open = any(gap.reason == Reason.HIDDEN_BY_ERROR for gap in results.obligations.open.values())
        if not stage.first or (stage.is_refused and (is_open or not out)):
            return
        reference = Runner(space, space.runtime(REFERENCES[0]), graph, wide=True, limited=True)
        assert self._ranging

        def feeds_at(sizes: Sizes) -> Values | None:
            if not (chosen.is_asked or self._is_cheap(sizes)):
                return None
            return self.conversions.feeds(space.store(self._arrays_at(sizes, chosen.covered)))[graph]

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
                self.verification.progress(f"Checking the range of shapes, on {results.name}")
                found.findings += [self._finding(stage, f, is_declared) for f in search.faults(profile, is_declared)]
            if search.unbuilt and is_declared:
                found.obstacles.append(Gap(Reason.NOT_EVALUATED, f"the range of shapes: {search.unbuilt}"))
        results.enter(found, "", probe=False)

    def _finding(self, stage: RangeStage, fault: Fault, is_declared: bool) -> Finding:
        trouble, inputs, title = fault.trouble, self.graph.inputs, stage.runner.title
        failure, profile = trouble.failure, trouble.profile
        finding = Finding.of("convert", fault.nodes, failure, title)
        if trouble.end:
            where = describe(inputs, profile.only(profile.ends[trouble.end]))
            reason = finding.message.partition(": ")[2] or finding.message
            reason = reason.removeprefix(f"{fault.nodes[0].name}: ") if fault.nodes else reason
            message = f"{title} builds the range, but can't run its {WORDS[trouble.end]}, {where}: {reason}"
        elif profile.is_single:
            message = f"It builds for one size, but here the data decides the size. {finding.message}"
        else:
            message = f"It builds for one shape, but not for {describe(inputs, profile)}. {finding.message}"
        finding.message, finding.variant = message, Variant(dynamic=True)
        if better := fault.would_build:
            flags = [f"--{end}-shapes {trtexec.write_shapes(better.ends[end])[0]}" for end in ("min", "max")]
            spelled = " ".join(flags) if len(better.opt) <= NAMES_SHOWN else ""
            finding.advice = f"It builds for {describe(inputs, better)}{f' ({spelled})' if spelled else ''}."
        if not is_declared:
            finding.caveat, finding.advice = Caveat.RANGE, f"{finding.advice} {OURS}.".strip()
        if not stage.is_refused and stage.first:
            showing = stage.deployed.using(profile=replace(profile, opt=profile.ends[trouble.end or "opt"]))
            finding.evidence = Evidence(showing, Piece((), ()), stage.first, {}, {}, untouched=True)
        return finding

    def _run_end(self, stage: RangeStage, chosen: Range, end: End) -> Iterator[Sample]:
        """The end that is declared must be right. The one that we chose is a probe."""
        for profile, is_declared in ((chosen.declared, True), (chosen.covered, False)):
            if not profile or (not is_declared and chosen.declared and chosen.declared.ends[end] == profile.ends[end]):
                continue
            sizes, is_owed = profile.ends[end], is_declared and chosen.is_asked
            if not stage.has_run(sizes):
                is_useless = not is_declared and (stage.lost or stage.results.known(probe=False))
                if not (is_owed or (self._is_cheap(sizes) and not is_useless)) or not self._base:
                    continue
                arrays = self._arrays_at(sizes, profile)
                if is_declared and self._rejection(arrays):
                    if not is_owed:
                        continue
                    arrays = self._generated(arrays)
                label = f"the {WORDS[end]} of {f'profile {stage.preferred}' if stage.ranges[1:] else 'the range'}"
                is_open = any(gap.effect == Effect.OPEN for gap in stage.results.obligations.open.values())
                is_screened = not (is_declared and (is_open or stage.tolerance or self._bytes_at(sizes) < CHEAP_BYTES))
                name = label if is_declared else f"probe: {label}"
                yield Sample(name, "generated" if is_declared else "probe", arrays, is_end=True, screened=is_screened)

    def _arrays_at(self, sizes: Sizes, profile: Profile) -> Arrays:
        """The first sample that the model took, cut off or repeated. Raises InputError past the limits."""
        taken = self.verification.sizes.base
        arrays = dict(taken.sample.arrays if taken else self._base)
        shapes = {name: list(array.shape) for name, array in arrays.items()}
        for (own, axis), (name, at) in self._places.items():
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

    def _generated(self, refused: Arrays) -> Arrays:
        """Values such as indices and lengths may not survive a change of shape."""
        conversions = self.conversions
        asking = self.options.model_copy(update={"shapes": {n: [list(a.shape)] for n, a in refused.items()}})
        with suppress(InputError):
            made = generate(conversions.inputs, conversions.as_onnx, conversions.space.folder, asking, self._rejection)
            return refused if self._rejection(made[0].arrays) else made[0].arrays
        return refused

    def _rejection(self, arrays: Arrays) -> str:
        outputs = screening.reference_outputs(self.conversions, self.conversions.space.store(arrays))
        return outputs if isinstance(outputs, str) else ""

    def _bytes_at(self, sizes: Sizes) -> float:
        """Of all the tensors of one run, roughly."""
        if not (base := self.verification.sizes.base):
            return math.inf
        growth = self._growth(sizes)
        return growth * (base.linear_bytes + base.square_bytes * max(growth, 1))

    def _growth(self, sizes: Sizes) -> float:
        base = self.verification.sizes.base
        own = self._sizes(base.sample.arrays if base else self._base, sizes, ())
        ratios = (math.prod(max(n, 1) for n in sizes[k]) / math.prod(max(n, 1) for n in own[k]) for k in sizes)
        return max(ratios, default=1)

    def _is_cheap(self, sizes: Sizes) -> bool:
        most = max(CHEAP_BYTES, self.graph.weight_bytes)
        return bool(self.verification.sizes.base) and (
            self._bytes_at(sizes) <= most or self._growth(sizes) <= MOST_GROWTH
        )

    def _report(self, stage: RangeStage, chosen: Range) -> None:
        results, is_own = stage.results, stage in self.own
        profile, is_unbuilt = (is_own and stage.profile) or chosen.covered, not stage.profile or stage.is_refused
        flags = [] if stage.deployed.settings.weakly_typed else ["--stronglyTyped"]
        flags += ["--noTF32"] if self.options.no_tf32 else []
        flags += [f"--staticPlugins={Path(path).name}" for path in self.conversions.space.settings.get("plugins", ())]
        low, opt, high = ({name: list(shape) for name, shape in end.items()} for end in profile.ends.values())
        build = Build(min_shapes=low, opt_shapes=opt, max_shapes=high, declared=chosen.declared == profile)
        build.run_at = [end for end, sizes in profile.ends.items() if stage.has_run(sizes) and not is_unbuilt]
        if is_own:
            build.flags, build.command = flags, trtexec.command(self._file, profile.ends.items(), flags)
        results.profiles.append(build)
        if covered := "" if profile.is_single and not is_own else describe(self.graph.inputs, profile):
            whose = (
                "as declared"
                if build.declared
                else "in part from the samples"
                if chosen.declared
                else "from the samples"
            )
            lead = f"Range ({whose})" if is_own else f"Profile {stage.preferred}"
            unrun = " or ".join(word for end, word in WORDS.items() if end not in build.run_at)
            state = (
                " No engine was built for it." if is_unbuilt else f" It was not run at its {unrun}." if unrun else ""
            )
            results.notes.append(f"{lead}: {covered}.{state}")
        if is_own and not stage.is_refused:
            results.notes.append(f"The same build: {build.command}")
        if outside := list(stage.outside):
            more = f" and {len(outside) - NAMES_SHOWN} more" if len(outside) > NAMES_SHOWN else ""
            results.notes.append(f"Outside the range, and so not run: {', '.join(outside[:NAMES_SHOWN])}{more}.")

    @property
    def _file(self) -> str:
        """In capitals, for a graph that opblame made."""
        conversions = self.conversions
        if self.graph is conversions.model:
            return self.model_name
        if self.graph is not conversions.steps[0].derived or conversions.steps[0].stage == "precision":
            return f"{self.options.precision.upper()}.onnx"
        return conversions.converted or "EXPORTED.onnx"


def _within(axis: Axis, least: int | None, most: int | None) -> Axis:
    low = axis.low if least is None else max(axis.low, -((axis.shift - least) // axis.scale))
    highs = [
        each for each in (axis.high, None if most is None else (most - axis.shift) // axis.scale) if each is not None
    ]
    return replace(axis, low=low, high=min(highs, default=None))


def _hollow(sample: Sample) -> Sample:
    """With only its shapes, and the values that are few enough to be a shape."""
    arrays = {
        n: a if a.size <= 64 else np.broadcast_to(np.zeros((), a.dtype), a.shape) for n, a in sample.arrays.items()
    }
    return replace(sample, arrays=arrays)
