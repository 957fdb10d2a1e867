"""Puts one ONNX case to targets, alone, and has it judged as a verification would."""

from dataclasses import replace

from opblame.converters.process.runtime import Failure, Run
from opblame.converters.process.tensors import Values
from opblame.verifier.blame.regions import retype
from opblame.verifier.execution.runner import Runner
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.onnx_graph import load_graph
from opblame.verifier.graph.structure import DType, Piece
from opblame.verifier.judging.references import JUDGES, Panel
from opblame.verifier.numerics.compare import Difference, Tolerance, compare
from opblame.verifier.results.findings import Fault
from opblame.verifier.results.target_results import Book, Gap, Page
from opblame.verifier.schema.options import Options
from opblame.verifier.sources.conversions import Chain
from opblame.verifier.stages.target_stage import TargetStage
from opblame.verifier.sweep.cases import OnnxCase
from opblame.verifier.sweep.tally import RIGHT, Judgement, Tally, gravest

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
        self.panel = Panel(space, self.graph, space.store(case.feeds), probe=False, tf32=False)
        self.panel.audit()
        self.confirmed = bool(case.authority) and self._side_with_authority()

    def run(self, targets: list[str], tally: Tally) -> None:
        for target in targets:
            first = self._on(target)
            judgement = self._afresh(target) if first.outcome in FAULTY else first
            if first.fault and first.outcome in FAULTY and judgement.outcome == "right":
                message = f"{ONLY_ONCE}: {first.detail}"
                judgement = gravest([replace(first.fault, severity="warning", message=message)])
            tally.add(self.label, target, judgement, Chain(self.space, self.graph))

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
        panel = self.panel
        if all(sum(panel.answer(unit, judge) is panel.values for judge in JUDGES) > 1 for unit in panel.units):
            return self._is_stated(panel.values)
        for runner in self.panel.runners:
            if self._is_stated(self.panel.values):
                return True
            outcome = runner.run_piece(self.whole, self.panel.feeds)
            if isinstance(outcome, Run) and self._is_stated(outcome.outputs):
                self.panel.overrule(dict.fromkeys(self.graph.nodes, runner.runtime.spec.name))
        return self._is_stated(self.panel.values)

    def _is_stated(self, values: Values) -> bool:
        return values.keys() >= self.stated.keys() and self._against_authority(values).agrees

    def _against_authority(self, values: Values) -> Difference:
        assert self.authority
        tolerance = Tolerance(relative=self.authority.rtol, absolute=self.authority.atol)
        if all(compare(name, stated, values[name], tolerance).agrees for name, stated in self.stated.items()):
            return Difference(0)
        scales = replace(self.panel.scales, across_graphs=self.label.suite == "aten")
        return scales.weigh(self.whole, self.stated, values)

    def _on(self, target: str) -> Judgement:
        panel = self.panel
        if panel.trace.refusals and not self.authority:
            return Judgement("not_checked", panel.trace.why_stuck(next(iter(panel.trace.refusals))))
        stage = TargetStage(Runner(self.space, self.space.runtime(target), self.graph), Book(target), OPTIONS)
        run = stage.run_untouched(panel.feeds, probe=False)
        if isinstance(run, Failure):
            if stage.runner.refuses_any_file(run):
                return Judgement("not_checked", f"It takes no model of this IR version and opset: {run.message}")
            return gravest([stage.failure_of_whole(panel, run)])
        if missing := [name for name in self.graph.outputs if name not in run.outputs]:
            return Judgement("not_checked", run.why_missing(missing[0]), is_gap=True)
        judgement = self._judge(stage, run)
        if judgement.outcome == "wrong" and judgement.fault and judgement.fault.kind == "dtype":
            # That a target narrows every float64 must not hide that it also gets this op's values wrong.
            wide = {name: retype(self.space, run.outputs[name], self._dtype(name, run)) for name in self.graph.outputs}
            if (values := self._judge(stage, replace(run, outputs=wide))).outcome == "wrong":
                return values
        return judgement

    def _dtype(self, output: str, run: Run) -> DType:
        return (run.outputs | self.panel.values | self.stated)[output].dtype

    def _judge(self, stage: TargetStage, run: Run) -> Judgement:
        if self.authority and not self.confirmed:
            return self._by_authority_alone(stage, run)
        if self._needs_no_blame(run):
            return RIGHT
        judgement = self._by_panel(stage, run, vouched=self.confirmed)
        if judgement.outcome == "wrong" and self.confirmed and self._is_stated(run.outputs):
            return self._by_panel(stage, run, vouched=False)  # The authority is too coarse to tell who is right.
        return judgement

    def _needs_no_blame(self, run: Run) -> bool:
        """Where an aten op became several nodes and their result is right, no build is spent on each of them."""
        if len(self.graph.nodes) == 1 or not self.confirmed or run.warnings:
            return False
        return self.panel.scales.weigh(self.whole, self.panel.values, run.outputs).agrees

    def _by_panel(self, stage: TargetStage, run: Run, vouched: bool) -> Judgement:
        panel, book = self.panel, Book(stage.book.name)
        panel.vouched = set(self.graph.nodes) if vouched else set()
        # A lone node is judged by the untouched run, with its dynamic axes and variable operands.
        is_alone = len(self.graph.nodes) == 1
        page = Page(book, "", probe=False)
        replace(stage, book=book).check(panel, page, run, dict.fromkeys(panel.units, run) if is_alone else {}, False)
        for fault in page.faults:
            if is_alone:
                fault.evidence = fault.evidence and replace(fault.evidence, feeds=panel.feeds, untouched=True)
            elif not all(output.agrees for output in book.outputs.values()):  # The case is small enough as it is.
                fault.evidence = stage.untouched(panel)
        if page.faults:
            return gravest(page.faults)
        if book.not_checked:
            return Judgement("not_checked", book.not_checked[0], is_gap=True)
        if book.missed and not book.measured:
            gap, reason = max(book.missed.values())
            return Judgement("not_checked", reason, is_gap=gap == Gap.SERIOUS)
        return RIGHT

    def _by_authority_alone(self, stage: TargetStage, run: Run) -> Judgement:
        """The references do not give the stated outputs. A target that gives theirs instead is only disputed."""
        assert self.authority
        if (difference := self._against_authority(run.outputs)).agrees:
            return RIGHT
        evidence = stage.untouched(self.panel)
        tolerance = Tolerance(relative=self.authority.rtol, absolute=self.authority.atol)
        evidence = replace(evidence, expected=self.stated, tolerances=dict.fromkeys(self.stated, tolerance))
        message = f"{stage.runner.title} differs from {self.authority.title}: {difference.message}"
        fault = Fault("error", "execute", difference.kind, self.whole.nodes, message, difference.worst, evidence)
        if stage.runner.runtime.spec.name == "tensorrt-network":
            fault.stage = "convert"
        panel = self.panel
        if not panel.trace.refusals and panel.scales.weigh(self.whole, panel.values, run.outputs).agrees:
            fault.severity, fault.message = "warning", f"Disputed, as the references side with it: {message}"
        return gravest([fault])
