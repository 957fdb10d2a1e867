"""Puts one ONNX case to targets, alone, and has it judged as a verification would."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.blame.subject import Subject, Symptom
from opblame.verifier.execution.runner import Runner
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.onnx_graph import load_graph
from opblame.verifier.graph.structure import DType, Node, Piece
from opblame.verifier.judging.references import REFERENCES, References
from opblame.verifier.numerics.compare import Difference, Tolerance, compare
from opblame.verifier.results.findings import Finding, Variant
from opblame.verifier.results.obligations import Obligations, Output
from opblame.verifier.results.target_results import SampleResults, TargetResults
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.reasons import Caveat
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.stages.runtime_stage import RuntimeStage
from opblame.verifier.stages.runtime_subject import RuntimeSubject
from opblame.verifier.sweep.cases import OnnxCase
from opblame.verifier.sweep.tally import RIGHT, Judgement, Tally, gravest, judgement_of, unchecked

OPTIONS = Options()
FAULTY = ("wrong", "crashed")
FRESH_RUNS = 3
ONLY_ONCE = "Seen once, but not in a new process. It varies from run to run, or an earlier case spoilt the process"
SECOND_THOUGHTS = 1.0
"""Seconds added to the yardstick for hangs, so that a slow build on a busy machine is not taken for one twice."""


def try_case(space: Workspace, case: OnnxCase, targets: list[str], tally: Tally) -> None:
    if case.unfit:
        for target in targets:
            tally.add(case.label, target, Judgement("not_checked", case.unfit))
    else:
        Trial(space, case).run(targets, tally)


class Trial:
    def __init__(self, space: Workspace, case: OnnxCase) -> None:
        self.space, self.label, self.authority = space, case.label, case.authority
        self.graph = load_graph(space.write_model(case.model.SerializeToString()), space.folder)
        self.whole = Piece(tuple(self.graph.nodes), tuple(self.graph.outputs))
        self.stated = space.store(case.authority.outputs) if case.authority else {}
        space.reference_seconds = 0
        self.references = References(space, self.graph, space.store(case.feeds), probe=False, tf32=False)
        self.references.audit()
        self.confirmed = bool(case.authority) and self._side_with_authority()

    def run(self, targets: list[str], tally: Tally) -> None:
        for target in targets:
            first = self._on(target)
            judgement = self._afresh(target) if first.outcome in FAULTY else first
            if first.found and first.outcome in FAULTY and judgement.outcome == "right":
                message = f"{ONLY_ONCE}: {first.detail}"
                judgement = gravest([replace(first.found, caveat=Caveat.INTERMITTENT, message=message)])
            tally.add(self.label, target, judgement, Conversions(self.space, self.graph))

    def _afresh(self, target: str) -> Judgement:
        """An earlier case may have spoilt the process. But some faults show only at times, so one pass is too few."""
        self.space.reference_seconds += SECOND_THOUGHTS
        for _ in range(FRESH_RUNS):
            self.space.runtime(target).child.restart()
            if (judgement := self._on(target)).outcome in FAULTY:
                break
        return judgement

    def _side_with_authority(self) -> bool:
        """Have the trace computed by a reference that gives the stated outputs, unless two agree on others.

        Those are not compared with a target's directly, since many have too few digits for the error allowed.
        """
        references = self.references
        if all(
            sum(references.answer(unit, name) is references.values for name in REFERENCES) > 1
            for unit in references.units
        ):
            return self._is_stated(references.values)
        for runner in self.references.runners:
            if self._is_stated(self.references.values):
                return True
            outcome = runner.run_piece(self.whole, self.references.feeds)
            if isinstance(outcome, Run) and self._is_stated(outcome.outputs):
                self.references.overrule(dict.fromkeys(self.graph.nodes, runner.runtime.spec.name))
        return self._is_stated(self.references.values)

    def _is_stated(self, values: Values) -> bool:
        return values.keys() >= self.stated.keys() and self.against_authority(values).agrees

    def against_authority(self, values: Values) -> Difference:
        assert self.authority
        tolerance = Tolerance(relative=self.authority.rtol, absolute=self.authority.atol)
        if all(compare(name, stated, values[name], tolerance).agrees for name, stated in self.stated.items()):
            return Difference(0)
        from_framework = self.label.suite == "aten"
        aligned, _ = replace(self.references.ambiguity, free_ties=from_framework).align(self.whole, self.stated, values)
        return replace(self.references.comparator, across_graphs=from_framework).compare(
            self.whole, self.stated, aligned
        )

    def _on(self, target: str) -> Judgement:
        references = self.references
        if references.trace.refusals and not self.authority:
            return Judgement("not_checked", references.trace.why_stuck(next(iter(references.trace.refusals))))
        stage = RuntimeStage(TargetResults(target), OPTIONS, Runner(self.space, self.space.runtime(target), self.graph))
        run = stage.run_untouched(references.feeds, probe=False)
        if isinstance(run, Failure):
            if stage.runner.refuses_any_file(run):
                return Judgement("not_checked", f"It takes no model of this IR version and opset: {run.message}")
            return gravest([stage.on(references, run).accuse(None, replace(run, nodes={}))])
        if missing := [name for name in self.graph.outputs if name not in run.outputs]:
            return Judgement("not_checked", run.why_missing(missing[0]), is_gap=True)
        judgement = self._judge(stage, run)
        if judgement.outcome == "wrong" and judgement.found and judgement.found.kind == "dtype":
            # That a target narrows every float64 must not hide that it also gets this op's values wrong.
            wide = {name: self.space.retype(run.outputs[name], self._dtype(name, run)) for name in self.graph.outputs}
            if (values := self._judge(stage, replace(run, outputs=wide))).outcome == "wrong":
                return values
        return judgement

    def _dtype(self, output: str, run: Run) -> DType:
        return (run.outputs | self.references.values | self.stated)[output].dtype

    def _judge(self, stage: RuntimeStage, run: Run) -> Judgement:
        if self.authority and not self.confirmed:
            return self._by_authority_alone(stage, run)
        if self._needs_no_blame(run):
            return RIGHT
        judgement = self._by_references(stage, run, vouched=self.confirmed)
        if judgement.outcome == "wrong" and self.confirmed and self._is_stated(run.outputs):
            return self._by_references(stage, run, vouched=False)  # The authority is too coarse to tell who is right.
        return judgement

    def _needs_no_blame(self, run: Run) -> bool:
        """Where an aten op became several nodes and their result is right, no build is spent on each of them."""
        if len(self.graph.nodes) == 1 or not self.confirmed or run.warnings:
            return False
        return self.references.comparator.compare(self.whole, self.references.values, run.outputs).agrees

    def _by_references(self, stage: RuntimeStage, run: Run, vouched: bool) -> Judgement:
        references = self.references
        references.vouched = set(self.graph.nodes) if vouched else set()
        subject = stage.on(references, run)
        # A lone node is judged by the untouched run, with its dynamic axes and variable operands.
        is_alone = len(self.graph.nodes) == 1
        subject.ready = dict.fromkeys(references.units, run) if is_alone else {}
        found = stage.check(subject)
        for finding in found.findings:
            if is_alone:
                finding.evidence = finding.evidence and replace(
                    finding.evidence, feeds=references.feeds, untouched=True
                )
            elif not all(output.agrees for output in found.outputs):  # The case is small enough as it is.
                finding.evidence = subject.evidence_of_whole()
        return self._judgement(found)

    def _by_authority_alone(self, stage: RuntimeStage, run: Run) -> Judgement:
        """The references do not give the stated outputs. A target that gives theirs instead is only disputed."""
        found = stage.localise(StatedOutputs(self, stage.on(self.references, run)))
        return gravest(found.findings) if found.findings else RIGHT

    def _judgement(self, found: SampleResults) -> Judgement:
        if found.findings or found.obstacles:
            return gravest(found.findings) if found.findings else unchecked(found.obstacles[0])
        obligations = Obligations.of_graph(self.graph)
        for about, proof in found.proofs:
            obligations.enter(about, proof)
        # A case's op is its outer nodes. A branch that it does not take is another case's.
        own = {about for about in obligations.each if isinstance(about, Node) and not about.body}
        return judgement_of(
            [
                each
                for about, each in obligations.each.items()
                if about in own or (isinstance(about, Output) and not own)
            ]
        )


@dataclass(eq=False)
class StatedOutputs(Subject):
    """A case as a whole, against the outputs that its authority states."""

    trial: Trial
    on_target: RuntimeSubject

    def __post_init__(self) -> None:
        self.graph, self.folder, self.title = self.trial.graph, self.trial.space.folder, self.on_target.title
        self.values = self.trial.references.values | self.trial.stated

    def whole(self) -> Outcome:
        return self.on_target.untouched

    def compare_outputs(
        self, piece: Piece, run: Run, expected: Mapping[str, Tensor], patient: bool
    ) -> dict[str, Difference]:
        return dict.fromkeys(piece.outputs, self.trial.against_authority(run.outputs))

    def accuse(self, piece: Piece | None, symptom: Symptom, variant: Variant | None = None) -> Finding:
        trial, subject, authority = self.trial, self.on_target, self.trial.authority
        assert authority
        assert not isinstance(symptom, Failure)
        difference = trial.against_authority(symptom.run.outputs)
        finding = Finding.of("convert" if subject.spec.simulated else "execute", trial.whole.nodes, difference)
        finding.message = f"{self.title} differs from {authority.title}: {difference.message}"
        tolerances = dict.fromkeys(trial.stated, Tolerance(relative=authority.rtol, absolute=authority.atol))
        finding.evidence = replace(subject.evidence_of_whole(), expected=trial.stated, tolerances=tolerances)
        if not trial.references.trace.refusals and subject.compare(trial.whole, symptom.run).difference.agrees:
            finding.caveat = Caveat.DISPUTED
            finding.message = f"Disputed, as the references side with it: {finding.message}"
        return finding
