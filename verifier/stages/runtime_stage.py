"""Checks one deployment on a runtime that takes ONNX, sample after sample, and looks for remedies."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from weakref import WeakKeyDictionary

from opblame.converters.process.host import KEPT_WEIGHT_BYTES
from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Values
from opblame.verifier.blame.subject import STATIC
from opblame.verifier.execution.deployment import Deployment
from opblame.verifier.execution.runner import Runner, has_all, has_run
from opblame.verifier.execution.tracing import Trace, trace
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Piece
from opblame.verifier.inputs import Sample
from opblame.verifier.judging.references import References
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.rewrites.rewrite import Rewrite
from opblame.verifier.schema.reasons import Remedy
from opblame.verifier.stages import remedies, saturation
from opblame.verifier.stages.runtime_subject import RuntimeSubject, is_the_model, without_builder
from opblame.verifier.stages.stage import Stage

SLOW_REFERENCE_SECONDS = 1
SECOND_CHILD_BYTES = 2**28
"""With more weights, building the untouched model takes one core as long as all else. The units do not wait for it."""


@dataclass
class RuntimeStage(Stage):
    runner: Runner
    _ahead: WeakKeyDictionary[Trace, Future[dict[Piece, Outcome]]] = field(
        init=False, default_factory=WeakKeyDictionary
    )
    """By what the units were fed. Where a reference is outvoted, the trace is a new one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._unit_runner = runner = self.runner
        is_heavy = SECOND_CHILD_BYTES < runner.graph.weight_bytes <= KEPT_WEIGHT_BYTES and len(runner.graph.live) > 1
        if is_heavy and runner.runtime.spec.builds_unfed:
            self._unit_runner = replace(runner, runtime=runner.space.second(runner.runtime))
            runner.space.start(self._unit_runner.runtime.child.describe)

    @property
    def builds(self) -> int:
        return sum(runtime.builds for runtime in {self.runner.runtime, self._unit_runner.runtime})

    @property
    def deployment(self) -> Deployment:
        return Deployment(self.runner.graph, self.runner.settings)

    @property
    def has_tf32(self) -> bool:
        """Whether the untouched model is built with TF32 on, whatever the precision."""
        return False

    def takes(self, sample: Sample, feeds: Values) -> bool:
        return not sample.is_end

    def run_untouched(self, feeds: Values, probe: bool) -> Outcome:
        return self._run_whole(self.runner, feeds, probe)

    def build_ahead(self, feeds: Values) -> Future[Failure | None]:
        """While the reference works."""
        return self.runner.space.start(lambda: None if self._frozen else self.runner.build_untouched(feeds))

    def run_built(self, built: Future[Failure | None] | None, feeds: Values, probe: bool) -> Outcome:
        failure = built.result() if built else None
        # A build may fold what took the reference long, and that was not known when its time was set.
        was_hasty = failure and failure.phase == "hang" and self.runner.space.reference_seconds > SLOW_REFERENCE_SECONDS
        return failure if failure and not was_hasty else self.run_untouched(feeds, probe)

    @property
    def _frozen(self) -> list[str]:
        """The inputs that are fed, and that the runtime would not read."""
        freezes = self.runner.runtime.spec.freezes_defaults
        return [value.name for value in self.runner.graph.inputs if value.default and freezes]

    def _run_whole(self, runner: Runner, feeds: Values, probe: bool) -> Outcome:
        if fed := self._frozen:
            why = f"{self.runner.title} makes a constant of the input {fed[0]}, which has a default"
            return Run({}, unavailable=f"{why}. To feed it, remove its initializer from the model")
        return (without_builder(runner) if probe else runner).run_untouched(feeds)

    def start_units(self, references: References, whole: Future[Outcome]) -> None:
        """Run them while the references are still being asked. `whole` is of this sample, or of the one before."""
        if not (self.runner.runtime.spec.gpu or references.trace in self._ahead):
            units = [unit for unit in references.units_for(self.runner) if not is_the_model(unit, self.runner.graph)]
            work = partial(self._run_ahead, whole, units, references.values)
            self._ahead[references.trace] = self.runner.space.start(work)

    def units_run(self, references: References, whole: Outcome) -> dict[Piece, Outcome]:
        """The outcomes of those that were started. Where the untouched model is refused, they need the builder."""
        started = self._ahead.pop(references.trace, None)
        outcomes = started.result() if started else {}
        return outcomes if has_run(whole) else {}

    def _run_ahead(self, whole: Future[Outcome], units: Sequence[Piece], values: Values) -> dict[Piece, Outcome]:
        if self._unit_runner is self.runner and not has_run(whole.result()):
            return {}
        outcomes = without_builder(self._unit_runner).run_pieces(units, values)
        return dict(takewhile(lambda _: not whole.done() or has_run(whole.result()), outcomes))

    def on(self, references: References, whole: Outcome) -> RuntimeSubject:
        asked_for_halves = self.options.precision in floats.HALVES
        return RuntimeSubject(self.runner, references, whole, self.tolerance, asked_for_halves)

    def check(self, subject: RuntimeSubject) -> SampleResults:
        found, spec, references = self.localise(subject), self.runner.runtime.spec, subject.references
        if (
            isinstance(subject.untouched, Run)
            and found.errors
            and not (subject.probe or spec.gpu or self.results.accumulated)
        ):
            spread = trace([subject.piece_runner], references.feeds, {}, patient=False).values
            for unit in references.units:
                self.results.spread(unit.nodes[-1:], references.values[unit.outputs[0]], spread.get(unit.outputs[0]))
        cured: dict[tuple[str, ...], Remedy | None] = {}
        for finding in self.news(found, subject.probe) if spec.optimiser else ():
            if finding.stage == "optimize" and finding.evidence:
                cures = partial(self._cures, subject.found_in[finding])
                if not saturation.explain(finding, cures):
                    kind = tuple(node.op for node in finding.nodes)
                    finding.remedy = cured[kind] = remedies.for_optimiser(partial(cures, finding), cured.get(kind))
        if spec.optimiser and not subject.probe:
            known = [*self.results.findings, *found.findings]
            found.findings += saturation.foreseen(subject, known, partial(self._cures, subject))
        return found

    def _cures(self, subject: RuntimeSubject, finding: Finding, rewrite: Rewrite) -> bool:
        assert finding.evidence
        settings, piece = rewrite.apply(self.runner.space, self.deployment).settings, finding.evidence.piece
        cured = replace(subject, runner=replace(subject.runner, settings=settings))
        outcome = cured.together(piece, finding.variant or STATIC, subject.values)
        return has_all(outcome, piece) and (
            cured.compare(piece, outcome).difference.agrees
            or (not finding.caveat and cured.only_skips_rounding(piece, outcome))
        )
