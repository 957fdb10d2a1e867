"""Holds a model, and its conversion, to the dynamic axes that they declare.

Other sizes are screened by the outputs alone, and looked into only where those differ or a graph refuses them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from opblame.converters.process.runtime import Failure, Run
from opblame.converters.process.tensors import Values
from opblame.verifier.blame.baked import Diagnosis, diagnose
from opblame.verifier.blame.working_sizes import Sizes, working_sizes
from opblame.verifier.execution.runner import Runner
from opblame.verifier.graph.structure import Graph, Node, Piece, with_inner
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.flow import Flow
from opblame.verifier.inputs.resizing import Arrays, FreeAxis, free_axes, resized
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.results.findings import Evidence, Finding
from opblame.verifier.results.report_builder import ReportBuilder
from opblame.verifier.results.target_results import SampleResults, TargetResults
from opblame.verifier.schema.reasons import Caveat
from opblame.verifier.schema.report import ONNX, Stage
from opblame.verifier.sources.conversion import Conversion
from opblame.verifier.sources.conversions import Conversions, feeds_across
from opblame.verifier.stages import screening
from opblame.verifier.stages.stage import Progress

LONG = (64, 256, 2048)
"""Large sizes lie just past these, since tables tend to end at a power of two. A batch only gets the first."""
MOST_AXES = 4
MOST_WAYS = 4
CHEAP_BYTES = 2**25
MOST_BYTES = 2**29
"""Of all the tensors of one run. A conversion may take as many as the model has in weights, between these two."""


@dataclass
class Base:
    """The first sample that the model took."""

    sample: Sample
    axes: list[FreeAxis]
    linear_bytes: int
    square_bytes: int
    """Of the tensors that may grow with the square of an axis, as attention's scores do."""

    def bytes_at(self, sizes: Sizes) -> float:
        rows = math.prod(size / axis.value for axis, size in sizes.items() if axis.is_batch)
        growth = math.prod(size / axis.value for axis, size in sizes.items() if not axis.is_batch)
        return rows * growth * (self.linear_bytes + self.square_bytes * growth)


@dataclass
class SizeChecks:
    conversions: Conversions
    builder: ReportBuilder
    progress: Progress
    base: Base | None = None
    _seen: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """The values of each symbol that the model has taken."""
    _fixed: dict[str, tuple[int, bool]] = field(default_factory=dict)
    """The symbols that work at one value only, with that, and with whether it is a fault."""
    _substitutes: list[Sample] = field(default_factory=list)
    """Refused samples, at the sizes that work."""
    _given: bool = False
    _other_ways: list[Sample] = field(default_factory=list)
    """Samples of the base's shapes, which may take other branches."""
    _unexplained: list[Sample] = field(default_factory=list)
    """Samples that the model refused, and from which no size was found that works."""
    _ahead: tuple[list[FreeAxis], Future[bool]] | None = None
    """Whether the model refuses the first trial of those axes of the base."""

    def note(self, sample: Sample, traces: Iterable[tuple[Graph, Values]]) -> None:
        """Of a sample that the model took, with each graph's tensors."""
        axes = self.axes(sample.arrays)
        for axis in axes:
            for symbol in axis.symbols:
                self._seen[symbol].add(axis.value)
        if self.base and self._has_branches and _shapes(sample) == _shapes(self.base.sample):
            self._other_ways.append(sample)
        if not self.base:
            tensors = max(
                ([tensor for name, tensor in values.items() if name not in graph.constant] for graph, values in traces),
                key=lambda tensors: sum(tensor.nbytes for tensor in tensors),
            )
            square = sum(each.nbytes for each in tensors if len(each.shape) > 2 and each.shape[-1] == each.shape[-2])
            self.base = Base(sample, axes, sum(tensor.nbytes for tensor in tensors) - square, square)

    def start_ahead(self) -> None:
        """Once the last sample is noted, the reference has time for the run that `further_samples` will begin with."""
        if (base := self.base) and self.conversions.model.is_onnx and (axes := self._single_sized(base)):
            runner, arrays = self._runner(self.conversions.model), self._at(base.sample.arrays, _trials(base, axes)[0])
            self._ahead = axes, runner.space.start(partial(self._refuses, runner, arrays, keep=True))

    def explains(self, sample: Sample) -> bool:
        """Whether a baked size is why the ONNX model fails on a sample. It is then reported."""
        inputs, runner = self.conversions.inputs, self._runner(self.conversions.model)
        if not (axes := self.axes(sample.arrays)) or not self._refuses(runner, sample.arrays):
            return False
        if not any(self._is_baked_against(axis) for axis in axes):
            self.progress(f"Checking for a baked size on {sample.name}")
            if not (sizes := working_sizes(runner, axes, lambda sizes: resized(inputs, sample.arrays, sizes))):
                self._unexplained.append(sample)
                return False
            working = resized(inputs, sample.arrays, sizes)
            self._check_against(working, sample)
            if any(map(self._is_baked_against, axes)):
                self._substitutes.append(Sample(f"generated {describe(sizes)}", "generated", working))
        return any(map(self._is_baked_against, axes))

    def further_samples(self, given: bool, unsound: Sequence[Sample]) -> Iterator[Sample]:
        """Those that need the full check. With `given` inputs, what only another size shows is a warning.

        The model fails on the `unsound` samples, which alone take some branch. A size may be baked into that.
        """
        self._given = given
        if self._substitutes and not self.base:
            yield self._substitutes[-1]
        for sample in unsound[:MOST_WAYS] if self.conversions.model.is_onnx else ():
            self._substitutes.clear()
            if self.explains(sample):
                yield from self._substitutes
        if not (base := self.base) or not base.axes:
            return
        self.progress("Checking other sizes")
        self.conversions.space.reuse_builds = True
        for sample in self._unexplained:
            self._check_against(base.sample.arrays, sample)
        if self.conversions.model.is_onnx:
            self._check_single_sizes(base)
            for sample in self._other_ways[:MOST_WAYS]:
                self._check_doubled(replace(base, sample=sample), base.axes)
        for axis in [axis for axis in base.axes if axis.symbols[0] not in self._fixed][:MOST_AXES]:
            yield from self._try_ends(base, axis)

    def _check_against(self, working: Arrays, refused: Sample) -> None:
        asked = {symbol: axis.value for axis in self.axes(refused.arrays) for symbol in axis.symbols}
        for axis in self.axes(working):
            if asked.get(axis.symbols[0], axis.value) != axis.value:
                self._check_fixed(working, axis, asked[axis.symbols[0]], refused.name)

    def _single_sized(self, base: Base) -> list[FreeAxis]:
        axes = [axis for axis in base.axes if len(self._seen[axis.symbols[0]]) == 1]
        return [axis for axis in axes if axis.symbols[0] not in self._fixed]

    def _check_single_sizes(self, base: Base) -> None:
        axes = self._single_sized(base)
        if not (self._ahead and self._ahead[0] == axes and not self._ahead[1].result()):
            self._check_doubled(base, axes)

    def _check_doubled(self, base: Base, axes: Sequence[FreeAxis]) -> None:
        runner, arrays = self._runner(self.conversions.model), base.sample.arrays
        if axes and all(self._refuses(runner, self._at(arrays, sizes)) for sizes in _trials(base, axes)):
            for axis in axes[:MOST_AXES]:
                self._check_fixed(arrays, axis, 2 * axis.value)

    def _check_fixed(self, working: Arrays, axis: FreeAxis, other: int, sample: str = "") -> None:
        """Report it if the axis works at its value in `working` only. One that takes multiples is no such axis."""
        runner = self._runner(self.conversions.model)
        sizes = dict.fromkeys((axis.value // 2 or 3, other, 2 * axis.value))
        if not all(self._refuses(runner, self._at(working, {axis: size})) for size in sizes):
            return
        failing, is_batch = self._at(working, {axis: other}), "batch" in axis.name.lower()
        store = self.conversions.space.store
        found = diagnose(runner, store(working), store(failing), (axis.value, other), is_batch)
        holders = found.holders if axis.is_batch or not found.stuck else []
        holders += [found.limit] if found.limit and found.limit.op == "Squeeze" else []
        fact = f"The file declares {axis.name} dynamic, but it runs only at {axis.value}"
        if holders:
            message = f"{fact}: that size is baked in here. Take it from the input's shape, or declare it fixed"
            if found.stuck and found.stuck not in holders:
                message += f". With that done, {found.stuck.path} would still fail"
            caveat = Caveat.PROBE if self._given and not sample else None
            self._report(runner, "export", holders, message, failing, caveat, sample)
        elif limit := found.limit or (found.stuck if is_batch else None):
            message = f"{fact}, which a weight or a size here is made for"
            self._report(runner, "export", [limit], message, failing, Caveat.SIZE_LIMIT, sample)
        self._fixed |= dict.fromkeys(axis.symbols, (axis.value, bool(holders)))

    def _is_baked_against(self, axis: FreeAxis) -> bool:
        value, is_fault = self._fixed.get(axis.symbols[0], (0, False))
        return is_fault and value != axis.value

    def _try_ends(self, base: Base, axis: FreeAxis) -> Iterator[Sample]:
        seen = self._seen[axis.symbols[0]]
        # Without given inputs, the probes try a size of 1.
        is_untried = axis.low < min(seen) and (self._given or axis.low > 1)
        if self.step and is_untried and not isinstance(expected := self._expected(base, {axis: axis.low}), str):
            yield from self._compare(base, axis, {axis: axis.low}, expected)
        sizes = [size for size in self.large_sizes(base, axis) if size > max(seen)]
        refused = None
        for size in reversed(sizes):
            for trial in self._with_ties(base, axis, size):
                if not isinstance(expected := self._expected(base, trial), str):
                    yield from self._compare(base, axis, trial, expected)
                    self._check_limit(base, axis, refused)
                    return
            refused = size
        self._check_limit(base, axis, refused)

    def large_sizes(self, base: Base, axis: FreeAxis) -> list[int]:
        """Multiples of one that works, for a model that halves the axis, and the end of its range."""
        steps = LONG[:1] if axis.is_batch else LONG
        sizes = [*((step // axis.value + 1) * axis.value for step in steps), axis.high or 0]
        return sorted({size for size in sizes if axis.allows(size) and self.is_cheap(base, {axis: size})})

    def _with_ties(self, base: Base, axis: FreeAxis, size: int) -> Iterator[Sizes]:
        """The axis alone, and then with the others that may have to grow with it."""
        yield {axis: size}
        factor = size // axis.value
        together = {each: each.value * factor for each in base.axes if not each.is_batch}
        if axis in together and len(together) > 1 and all(each.allows(n) for each, n in together.items()):
            yield from [together] if self.is_cheap(base, together) else []

    def is_cheap(self, base: Base, sizes: Sizes) -> bool:
        weights = self.step.derived.weight_bytes if self.step else 0
        return base.bytes_at(sizes) <= min(max(weights, CHEAP_BYTES), MOST_BYTES)

    def _check_limit(self, base: Base, axis: FreeAxis, size: int | None) -> None:
        """Published models have tables of positions, so that the model's own ends is only a warning."""
        if size and self.conversions.model.is_onnx:
            runner, failing = self._runner(self.conversions.model), self._at(base.sample.arrays, {axis: size})
            store = self.conversions.space.store
            if limit := diagnose(runner, store(base.sample.arrays), store(failing), (axis.value, size), False).limit:
                message = f"The file declares {axis.name} dynamic, but a table or a size here does not reach {size}"
                self._report(runner, "export", [limit], message, failing, Caveat.SIZE_LIMIT)

    def _compare(self, base: Base, axis: FreeAxis, sizes: Sizes, expected: Values) -> Iterator[Sample]:
        """The conversion against the model, which takes these sizes."""
        if not (step := self.step):
            return
        arrays, runner = self._at(base.sample.arrays, sizes), self._runner(step.derived)
        outcome = runner.run_untouched(self._across(arrays))
        if isinstance(outcome, Run):
            if self._agrees(expected, outcome) or not self._agrees_on_base:
                return
        elif outcome.phase != "run" or self._blames_conversion(base, axis, sizes, outcome):
            return
        if self._given:
            yield Sample(f"probe: {describe(sizes)}", "probe", arrays)
        else:
            yield Sample(f"generated {describe(sizes)}", "generated", arrays)

    def _blames_conversion(self, base: Base, axis: FreeAxis, sizes: Sizes, failure: Failure) -> bool:
        """False where the full check has to say what is wrong."""
        assert self.step
        runner, arrays = self._runner(self.step.derived), self._at(base.sample.arrays, sizes)
        working = self._across(base.sample.arrays)
        found = diagnose(runner, working, self._across(arrays), (axis.value, sizes[axis]), axis.is_batch)
        if found == Diagnosis():  # It fails on the base too, which has been reported.
            return True
        nodes = found.holders or ([found.limit] if found.limit else [])
        if not self.builder.own(nodes):
            return False
        message = (
            f"The model runs at {describe(sizes)}, and {self.conversions.converted or 'its export'} declares that "
            f"it does, but a size is baked in here. {Finding.of('convert', (), failure, runner.title).message}"
        )
        self._report(runner, self.step.stage, nodes, message, arrays, Caveat.PROBE if self._given else None)
        return True

    def _agrees(self, expected: Values, run: Run) -> bool:
        assert self.step
        step = self.step
        return (
            bool(run.unavailable)
            or step.quantised
            or screening.close(step.derived, expected, run.outputs, step.outputs)
        )

    @cached_property
    def _agrees_on_base(self) -> bool:
        """Where the outputs are random, or wrong already, another size tells nothing."""
        assert self.base
        assert self.step
        expected = self._expected(self.base, {})
        outcome = self._runner(self.step.derived).run_untouched(self._across(self.base.sample.arrays))
        return not isinstance(expected, str) and isinstance(outcome, Run) and self._agrees(expected, outcome)

    def _expected(self, base: Base, sizes: Sizes) -> Values | str:
        """The model's outputs, or why there are none."""
        feeds = self.conversions.space.store(self._at(base.sample.arrays, sizes))
        if self.conversions.program:
            return self.conversions.program.trace(feeds, outputs_only=True)
        outcome = self._runner(self.conversions.model).run_untouched(feeds)
        return outcome.message if isinstance(outcome, Failure) else outcome.unavailable or outcome.outputs

    def _report(
        self,
        runner: Runner,
        stage: Stage,
        nodes: Sequence[Node],
        message: str,
        failing: Arrays,
        caveat: Caveat | None,
        sample: str = "",
    ) -> None:
        is_own = runner.graph is self.conversions.model
        feeds = self.conversions.space.store(failing) if is_own else self._across(failing)
        evidence = Evidence(runner, Piece((), ()), feeds, {}, {}, untouched=True)
        finding = Finding(stage, "shape", tuple(nodes), message, evidence=evidence, caveat=caveat)
        # A target with a warning and nothing compared would be incomplete, so `onnx` is not made for one.
        if not (caveat or self.builder.stages_of(ONNX)):
            self.builder.stages.insert(0, TargetResults(ONNX))
        (self.builder.stages_of(ONNX) or self.builder.stages)[0].enter(SampleResults([finding]), sample, probe=False)

    def _refuses(self, runner: Runner, arrays: Arrays, keep: bool = False) -> bool:
        outcome = runner.run_untouched(self.conversions.space.store(arrays), keep)
        return isinstance(outcome, Failure) and outcome.phase == "run"

    def _runner(self, graph: Graph) -> Runner:
        space = self.conversions.space
        return Runner(space, space.runtime(REFERENCES[0]), graph, limited=True)

    def _at(self, arrays: Arrays, sizes: Sizes) -> Arrays:
        return resized(self.conversions.inputs, arrays, sizes)

    def _across(self, arrays: Arrays) -> Values:
        assert self.step
        return feeds_across(self.conversions.space, self.step, self.conversions.space.store(arrays))

    def axes(self, arrays: Arrays) -> list[FreeAxis]:
        conversions = self.conversions
        has_graph = conversions.model.is_onnx or self.step
        return free_axes(conversions.inputs, arrays, self._flow) if has_graph and conversions.model.is_dynamic else []

    @cached_property
    def _has_branches(self) -> bool:
        return any(node.condition for node in with_inner(self.conversions.model.nodes))

    @cached_property
    def _flow(self) -> Flow | None:
        graph = self.conversions.as_onnx
        return Flow(graph, self.conversions.space.folder) if graph else None

    @cached_property
    def step(self) -> Conversion | None:
        """The export or the user's conversion. A lower precision changes no size."""
        steps = [step for step in self.conversions.steps if step.stage != "precision"]
        return steps[0] if steps and not self.conversions.has_holes else None


def _trials(base: Base, axes: Sequence[FreeAxis]) -> list[Sizes]:
    """Mostly one run shows that all axes can change. Doubling keeps sums such as mask = cache + tokens."""
    doubled, halved = {axis: 2 * axis.value for axis in axes}, {axis: axis.value // 2 or 2 for axis in axes}
    return [halved, doubled] if base.bytes_at(doubled) > CHEAP_BYTES else [doubled, halved]


def _shapes(sample: Sample) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in sample.arrays.items()}


def describe(sizes: Sizes) -> str:
    return " ".join(f"{axis.name}={size}" for axis, size in sizes.items())
