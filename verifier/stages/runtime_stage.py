"""Checks one deployment on a runtime that takes ONNX, sample after sample, and looks for remedies."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Values
from opblame.verifier.blame.subject import STATIC
from opblame.verifier.execution.deployment import Deployment
from opblame.verifier.execution.runner import Runner, has_all
from opblame.verifier.execution.tracing import trace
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


@dataclass
class RuntimeStage(Stage):
    runner: Runner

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

    def run_ahead(self, whole: Future[Outcome], units: Sequence[Piece], values: Values) -> dict[Piece, Outcome]:
        """Run the units while the references are still being asked."""
        outcome = whole.result()
        runs = isinstance(outcome, Run) and not outcome.unavailable
        units = [unit for unit in units if not is_the_model(unit, self.runner.graph)]
        return dict(without_builder(self.runner).run_pieces(units, values)) if runs else {}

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
