"""Checks a graph on one target: untouched, then op by op, then in groups where that does not explain it."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Values
from opblame.verifier.blame.op_check import FELL_BACK, FLOAT64_TOPIC, OpCheck, is_parser_fault
from opblame.verifier.blame.outputs import judge_outputs, sets_tolerance, unexplained
from opblame.verifier.blame.search import OUT_OF_TIME, UNFINISHED, Budget, Group, Joiner, Search, shrink
from opblame.verifier.execution.runner import Runner
from opblame.verifier.execution.tracing import trace
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Piece
from opblame.verifier.judging.comparator import Scales
from opblame.verifier.judging.references import Panel
from opblame.verifier.numerics.compare import Difference, relative_noise
from opblame.verifier.results.findings import Evidence, Fault, describe_failure, kind_of
from opblame.verifier.results.target_results import Book, Gap, Page
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.report import Stage
from opblame.verifier.stages import remedies

SMALL_QUANTISATION_NOISE = 0.25


@dataclass(frozen=True)
class Mismatch:
    run: Run
    difference: Difference


Symptom = Failure | Mismatch


@dataclass
class TargetStage:
    runner: Runner
    book: Book
    options: Options
    budget: Budget = field(init=False)

    def __post_init__(self) -> None:
        self.budget = Budget(self.options.search_seconds)

    def run_untouched(self, feeds: Values, probe: bool) -> Outcome:
        return (self._without_builder() if probe else self.runner).run_untouched(feeds)

    def run_ahead(self, whole: Future[Outcome], units: Sequence[Piece], values: Values) -> dict[Piece, Outcome]:
        """Run the units while the references are still being asked."""
        outcome = whole.result()
        runs = isinstance(outcome, Run) and not outcome.unavailable
        return dict(self._without_builder().run_pieces(units, values)) if runs else {}

    def check(
        self, panel: Panel, page: Page, whole: Outcome, ready: Mapping[Piece, Outcome], after_fault: bool
    ) -> None:
        if isinstance(whole, Run) and whole.unavailable:
            page.not_checked(whole.unavailable)
            return
        if isinstance(whole, Failure) and self.runner.refuses_any_file(whole):
            page.faults.append(self.failure_of_whole(panel, whole))
            page.miss(panel.graph.nodes, f"{self.runner.title} takes no model of this IR version and opset")
            return
        spec = self.runner.runtime.spec
        scales = self._scales(panel)
        runs = isinstance(whole, Run)
        check = OpCheck(
            self._without_builder() if runs else self.runner, panel, scales, page, runs, page.probe or after_fault
        )
        check.run(ready)
        self._pass_on_warnings(check, whole)
        if self.options.precision in floats.HALVES:  # The user asked for the precision, not for each of our casts.
            check.scales = _unrounded(scales)
        if runs and page.has_error and not (page.probe or spec.gpu or self.book.accumulated):
            spread = trace([check.runner], panel.feeds, {}, patient=False).values
            for unit in panel.units:
                page.spread(unit.nodes[-1:], panel.values[unit.outputs[0]], spread.get(unit.outputs[0]))
        if isinstance(whole, Run):
            self._explain_outputs(check, whole)
        else:
            self._explain_failure(check, whole)
        if spec.name == "onnxruntime":
            for fault in page.faults:
                if fault.evidence and not set(fault.nodes) & page.known:
                    fault.remedy = remedies.for_onnxruntime(fault.evidence, scales) if fault.stage == "optimize" else ""

    def failure_of_whole(self, panel: Panel, failure: Failure) -> Fault:
        stage: Stage = "execute" if failure.built else "convert"
        message = describe_failure(self.runner.title, failure)
        return Fault("error", stage, kind_of(failure), (), message, evidence=self.untouched(panel))

    def untouched(self, panel: Panel) -> Evidence:
        piece = Piece(tuple(panel.graph.nodes), tuple(panel.graph.outputs))
        wanted = {name: panel.values[name] for name in piece.outputs if name in panel.values}
        scales = self._scales(panel)
        tolerances = {name: scales.tolerance(piece, name, tensor.dtype) for name, tensor in wanted.items()}
        return Evidence(self.runner, piece, panel.feeds, wanted, tolerances, untouched=True)

    def _scales(self, panel: Panel) -> Scales:
        gpu = self.runner.runtime.spec.gpu
        return replace(panel.scales, gpu=gpu, noise=replace(panel.scales.noise, tf32=gpu and panel.tf32))

    def _without_builder(self) -> Runner:
        return self.runner.using(compile=False) if self.runner.runtime.spec.name == "tensorrt-network" else self.runner

    def _explain_outputs(self, check: OpCheck, whole: Run) -> None:
        graph, values, page = check.panel.graph, check.panel.values, check.page
        made_up = graph.tainted([*check.panel.trace.refusals, *(unit.nodes[-1] for unit in check.open)])
        names = [name for name in graph.outputs if name in values and name in whole.outputs and name not in made_up]
        piece = graph.closure(names, ())
        comparable = len(names) == len(graph.outputs)
        explained = any(gap == Gap.SERIOUS for gap, _ in self.book.missed.values())
        for name in graph.outputs:
            if name not in whole.outputs and not explained:
                page.not_checked(f"the output {name}: {whole.why_missing(name)}")
        difference = judge_outputs(page, self.options, check.scales, piece, values, whole.outputs)
        narrowed = [fault for fault in page.faults if fault.topic == FLOAT64_TOPIC]
        if narrowed and (
            difference.kind == "dtype"
            or not check.scales.within_precision(piece, values, whole.outputs, floats.FLOAT32)
        ):
            for fault in narrowed:
                fault.severity = "error"
        if difference.agrees and comparable:
            page.tolerated = sets_tolerance(self.options)
            return
        if self._search(check) or difference.agrees:
            return
        tight = sets_tolerance(self.options) and not page.has_error
        if tight or (len(check.settled) + len(check.open) == len(check.panel.units) and not check.page.known):
            fault = Fault(
                "error", "execute", difference.kind, (), unexplained(difference, self.options), difference.worst
            )
            page.faults.append(replace(fault, evidence=self.untouched(check.panel)))

    def _explain_failure(self, check: OpCheck, failure: Failure) -> None:
        graph, page, trace = check.panel.graph, check.page, check.panel.trace
        if failure.phase == "run" and any(map(trace.rejects_inputs, trace.refusals)):
            return
        # What the runtime names though it took it alone is refused for its dynamic shapes, or no output needs it.
        victims = check.refused | graph.descendants(check.refused)
        for node in graph.nodes:
            if node.key in failure.nodes and node not in victims:
                check.refused.add(node)
                victims |= graph.descendants([node])
                message = describe_failure(check.title, failure, failure.nodes[node.key])
                page.faults.append(
                    Fault("error", "convert", kind_of(failure), (node,), message, evidence=self.untouched(check.panel))
                )
        check.settled = [unit for unit in check.settled if check.refused.isdisjoint(unit.nodes)]
        self._search(check)
        faults = [*page.faults, *self.book.faults]
        if not any(
            fault.kind in ("unsupported", "crash") and (page.probe or fault.severity == "error") for fault in faults
        ):
            page.faults.append(self.failure_of_whole(check.panel, failure))

    def _search(self, check: OpCheck) -> bool:
        """Look for faults that need several nodes. True if one was found."""
        known = check.page.known
        units = [unit for unit in check.settled if known.isdisjoint(unit.nodes)]
        found = False
        for dynamic in (False, True):
            if dynamic and (found or known or check.page.has_error):
                break
            runner = replace(check.runner, dynamic=dynamic)
            search = Search(Joiner(check.panel.graph, check.panel.units), partial(_test, check, runner), self.budget)
            for group in search.groups(units):
                found = True
                check.page.faults.append(self._fault(check, *self._without_bystanders(check, runner, group)))
            if search.unfinished:
                check.page.not_checked(UNFINISHED)
        return found

    def _without_bystanders(
        self, check: OpCheck, runner: Runner, group: Group[Symptom]
    ) -> tuple[Runner, Group[Symptom]]:
        """Drop the nodes that are only needed because the fault needs some node there."""
        if runner.runtime.spec.family != "ort" or not group.smallest:
            return runner, group
        padded, joiner = replace(runner, padded=True), Joiner(check.panel.graph, check.panel.units)

        def symptom(units: Sequence[Piece]) -> Symptom | None:
            found = _test(check, padded, joiner.join(units))
            return found if type(found) is type(group.symptom) else None

        units = tuple(shrink(group.units, lambda units: symptom(units) is not None))
        if len(units) < len(group.units) and (found := symptom(units)):
            return padded, Group(units, joiner.join(units), found, smallest=True)
        return runner, group

    def _fault(self, check: OpCheck, runner: Runner, group: Group[Symptom]) -> Fault:
        nodes, symptom, name = tuple(unit.nodes[-1] for unit in group.units), group.symptom, runner.runtime.spec.name
        converts = name == "tensorrt-network" or (
            name == "tensorrt" and is_parser_fault(runner, group.piece, check.scales)
        )
        lead = "Each is right alone, but together" if len(nodes) > 1 else "It is right alone, but between other ops"
        lead = "With dynamic shapes" if runner.dynamic else lead
        fault = Fault(
            "error",
            "convert" if converts else "optimize",
            "crash",
            nodes,
            "",
            evidence=check.evidence(group.piece, runner=runner),
        )
        if isinstance(symptom, Failure):
            fault.kind = kind_of(symptom) if len(nodes) == 1 else "crash"
            fault.message = f"{lead}, {describe_failure(check.title, symptom)}"
        else:
            fault.kind, fault.worst = symptom.difference.kind, symptom.difference.worst
            fault.message = f"{lead}: {symptom.difference.message}"
            fault.layers = [layer for node in nodes for layer in symptom.run.layers.get(node.name, [])]
            if fault.kind in ("values", "nan") and _only_skips_rounding(check, group.piece, symptom.run):
                fault.severity, fault.topic = "warning", "rounding"
                fault.message += f". {check.title} rounds elsewhere than the model says, which runtimes do on purpose"
        if not group.smallest:
            fault.message += OUT_OF_TIME
        return fault

    def _pass_on_warnings(self, check: OpCheck, whole: Outcome) -> None:
        """Cutting a graph can make a parser rename inputs, so the untouched model's warnings are preferred."""
        graph, runs = check.panel.graph, isinstance(whole, Run)
        nodes = {node.key if runs else node.name: node for node in graph.nodes}
        units = {unit.nodes[-1]: unit for unit in check.panel.units}
        warnings = whole.warnings if isinstance(whole, Run) else [w for w in check.warnings if "renamed" not in w[1]]
        for key, text in () if check.page.probe else warnings:
            if text.startswith(FELL_BACK):
                continue
            if not (node := nodes.get(key)):
                self.book.notes.append(f"{check.title} warns: {text}")
                continue
            fault = Fault("warning", "convert", "dtype" if "float64" in text else "values", (node,), text)
            fault.topic = FLOAT64_TOPIC if fault.kind == "dtype" else f"warning {text[:32]}"
            fault.layers = whole.layers.get(key, []) if isinstance(whole, Run) else []
            fault.evidence = check.evidence(units[node]) if node in units else self.untouched(check.panel)
            check.page.faults.append(fault)


def _test(check: OpCheck, runner: Runner, piece: Piece) -> Symptom | None:
    outcome = runner.run_piece(piece, check.panel.values)
    if isinstance(outcome, Failure):
        return None if check.whole_runs else outcome
    piece = replace(piece, outputs=tuple(name for name in piece.outputs if name in outcome.outputs))
    if not piece.outputs:
        return None
    difference = check.scales.weigh(piece, check.panel.values, outcome.outputs)
    return None if difference.agrees else Mismatch(outcome, difference)


def _only_skips_rounding(check: OpCheck, piece: Piece, run: Run) -> bool:
    """Whether the group casts to half precision or quantises, and is off by no more than that does."""
    values, graph = check.panel.values, check.panel.graph
    piece = replace(piece, outputs=tuple(name for name in piece.outputs if name in run.outputs))
    if any(floats.is_half(graph.dtype(name)) for node in piece.nodes for name in node.outputs):
        return replace(_unrounded(check.scales), probe=True).weigh(piece, values, run.outputs).agrees
    quantises = any(node.op in ops.QUANTISING for node in piece.nodes)
    return quantises and all(
        relative_noise(values[n], run.outputs[n]) < SMALL_QUANTISATION_NOISE for n in piece.outputs
    )


def _unrounded(scales: Scales) -> Scales:
    """Scales that also accept results for which a rounding to half precision was left out."""
    return replace(scales, noise=replace(scales.noise, rounded=True), noise_limit=math.inf)
