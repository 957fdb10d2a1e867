"""A deployment on a runtime that takes ONNX, against the references."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Tensor, Values
from opblame.converters.specs import SPECS
from opblame.verifier.blame.subject import Comparison, Subject, Symptom, after_overflow, variants_of
from opblame.verifier.execution.runner import Runner, has_all, has_run
from opblame.verifier.execution.widening import unrounded
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Graph, Node, Piece, in_order, with_inner
from opblame.verifier.judging.comparator import Comparator
from opblame.verifier.judging.references import REFERENCES, References, Ruling, Standing
from opblame.verifier.judging.visits import Visit, Visits
from opblame.verifier.numerics.compare import Difference, Tolerance, compare
from opblame.verifier.results.findings import Evidence, Finding, Variant
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema import report
from opblame.verifier.schema.reasons import Caveat, Gap, Reason, Remedy

FLOAT32_SHARE = 1e-5
"""Of an op's largest operand: the error that passing it through float32 explains."""
MOST_TRIPS_UNROLLED = 256


@dataclass(eq=False)
class RuntimeSubject(Subject):
    runner: Runner
    references: References
    untouched: Outcome
    tolerance: Tolerance | None = None
    asked_for_halves: bool = False
    """The user asked for the precision, and not for each of our casts, so a target may leave those out."""
    ready: Mapping[Piece, Outcome] = field(default_factory=dict)
    """The outcomes of units that were run ahead."""
    after_fault: bool = False
    """The reference's tensors may hold NaN or infinity that the model is not meant to see."""
    found_in: dict[Finding, "RuntimeSubject"] = field(default_factory=dict)
    """Filled in with the subject of each finding: this one, or that of a body."""
    deployed: Runner | None = None
    """What ran the untouched model, where that has other settings than its pieces."""

    def __post_init__(self) -> None:
        references, self.spec = self.references, self.runner.runtime.spec
        self.graph, self.values, self.probe = references.graph, references.values, references.probe
        self.folder, self.title, self.ambiguity = references.space.folder, self.runner.title, references.ambiguity
        self.variants, self.spares_edges = variants_of(self.graph), self.spec.spares_edges
        noise = replace(references.comparator.noise, tf32=self.spec.gpu and references.tf32)
        self.comparator = replace(references.comparator, gpu=self.spec.gpu, noise=noise)
        self.rounds_elsewhere = any(node.op in ops.QUANTISING for node in self.graph.nodes)
        self._warned: list[Run] = []

    @cached_property
    def piece_runner(self) -> Runner:
        return without_builder(self.runner) if isinstance(self.untouched, Run) else self.runner

    @cached_property
    def refuses_any_file(self) -> bool:
        return isinstance(self.untouched, Failure) and self.runner.refuses_any_file(self.untouched)

    def obstacle(self) -> Gap | None:
        unavailable = isinstance(self.untouched, Run) and self.untouched.unavailable
        return Gap(Reason.UNAVAILABLE, unavailable) if unavailable else None

    def whole(self) -> Outcome:
        trace = self.references.trace
        if isinstance(self.untouched, Failure) and self.untouched.phase == "run":
            for node in filter(trace.rejects_inputs, trace.refusals):
                return Run({}, unavailable=trace.why_stuck(node))
        return self.untouched

    def units(self) -> Sequence[Piece]:
        return () if self.refuses_any_file else self.references.units_for(self.runner)

    def unchecked(self) -> Mapping[Piece, Gap]:
        graph, trace, values = self.graph, self.references.trace, self.values
        if self.refuses_any_file:
            gap = Gap(Reason.UNAVAILABLE, f"{self.title} takes no model of this IR version and opset")
            return {Piece(in_order(graph.live), ()): gap}
        gaps = {}
        for node in trace.refusals:
            piece = graph.closure(filter(graph.can_cut, node.outputs), {*values} - {*node.outputs})
            gaps[piece] = Gap(
                Reason.REJECTED if trace.rejects_inputs(node) else Reason.NO_REFERENCE, trace.why_stuck(node)
            )
        gaps |= after_overflow(self.units(), values) if self.probe or self.after_fault else {}
        if untraced := graph.live.difference(trace.refusals, *(unit.nodes for unit in self.units())):
            why = "the reference gave no inputs for it" if trace.refusals else "it gives no tensor"
            gaps[Piece(in_order(untraced), ())] = Gap(Reason.NOT_EVALUATED, why)
        return gaps

    def alone(self, pieces: Sequence[Piece]) -> Iterable[tuple[Piece, Outcome]]:
        ready = {**self.ready, **{piece: run for piece in pieces if (run := self._as_untouched(piece))}}
        fresh = self.piece_runner.run_pieces([piece for piece in pieces if piece not in ready], self.values)
        return chain(((piece, ready[piece]) for piece in pieces if piece in ready), fresh)

    def _as_untouched(self, unit: Piece) -> Run | None:
        """Where the untouched model has shown it right, with no remark, it need not be built again."""
        if not (is_the_model(unit, self.graph) and has_all(run := self.untouched, unit)):
            return None
        is_plain = not (run.warnings or run.fallbacks or run.narrowed or run.renamed)
        return Run(run.outputs) if is_plain and self.compare(unit, run).difference.agrees else None

    def together(self, piece: Piece, variant: Variant, values: Mapping[str, Tensor]) -> Outcome:
        return self._runner_for(variant).run_piece(piece, values)

    def compare(self, piece: Piece, run: Run) -> Comparison:
        actual, masks = self.ambiguity.align(piece, self.values, run.outputs)
        is_unit = sum(node in self.references.trace.by for node in piece.nodes) == 1 and not any(
            node.bodies for node in piece.nodes
        )
        comparator = self.comparator if is_unit else self._joined_comparator
        return Comparison(comparator.compare(piece, self.values, actual), masks)

    def compare_outputs(
        self, piece: Piece, run: Run, expected: Mapping[str, Tensor], patient: bool
    ) -> dict[str, Difference]:
        comparator = self._joined_comparator
        if self.spec.gpu and self.deployed and self.deployed.settings.tf32:
            comparator = replace(comparator, noise=replace(comparator.noise, tf32=True))
        return comparator.differences(piece, expected, run.outputs, patient=patient)

    def consult(self, suspects: Sequence[Piece]) -> None:
        self.references.consult(suspects)

    def review(self, unit: Piece, run: Run, comparison: Comparison, guilty: Collection[Node]) -> Comparison:
        if self.spec.overruns and not comparison.difference.agrees:
            apart = self.piece_runner.run_piece(unit, self.values)
            if has_all(apart, unit):
                run, comparison = apart, self.compare(unit, apart)
        if run.warnings or run.narrowed:
            self._warned.append(replace(run, outputs={}))
        agrees, is_static = comparison.difference.agrees, self.graph.static.issuperset(unit.outputs)
        for why in run.fallbacks.values():
            # GPU runtimes keep arithmetic on shapes on the CPU, by design.
            return replace(comparison, gap=Gap(Reason.LEFT_TO_OUTPUTS if is_static else Reason.FELL_BACK, why))
        if not agrees:
            large = [n for n in (*unit.inputs, *unit.outputs) if n in self.values and _is_past_int32(self.values[n])]
            if large and is_static:  # A slice's "to the end" is such a number. Inside the model it is folded.
                return Comparison(Difference(0), gap=Gap(Reason.LEFT_TO_OUTPUTS, "it is arithmetic on a huge size"))
            if any(self.graph.producer.get(name) in guilty for name in large):
                lost = Gap(Reason.HIDDEN_BY_ERROR, "its input is an integer that the target lost upstream")
                return replace(comparison, gap=lost)
            if self._is_narrowed(unit, run):
                return comparison
        ruling = self.references.rule(unit, run.outputs, self.spec.family, agrees)
        if ruling.standing in (Standing.RIGHT, Standing.WRONG):
            return comparison
        if ruling.standing == Standing.UNJUDGED:
            return replace(comparison, gap=Gap(Reason.OWN_JUDGE, self.title))
        gap = None if agrees else Gap(Reason.ADMISSIBLE)
        if ruling.standing == Standing.UNDECIDED or (self.probe and not agrees):
            why = f"two agree against {self.title}" if ruling.backers else f"only its own code sides with {self.title}"
            gap = Gap(Reason.DISPUTED, why)
        return replace(comparison, gap=gap, warnings=() if self.probe else [self._dispute(unit, run, ruling, agrees)])

    def accuse(self, piece: Piece | None, symptom: Symptom, variant: Variant | None = None) -> Finding:
        finding = self._accuse(piece, symptom, variant)
        if self.spec.unoptimised and finding.evidence and self._is_right_unoptimised(finding.evidence):
            finding.stage, finding.remedy = "optimize", Remedy(action="compiler_flag", values=(self.spec.unoptimised,))
        return finding

    def _accuse(self, piece: Piece | None, symptom: Symptom, variant: Variant | None) -> Finding:
        if piece is None:
            nodes = tuple(self.named_in(symptom)) if isinstance(symptom, Failure) else ()
            is_built = not isinstance(symptom, Failure) or (symptom.built and not nodes)
            finding = self._finding("execute" if is_built else "convert", nodes, symptom)
            return replace(finding, evidence=self.evidence_of_whole())
        if variant:
            finding = self._on_group(piece, symptom)
        elif isinstance(symptom, Failure):
            nodes = in_order(node for node in piece.nodes if node.name in symptom.nodes) or piece.nodes[-1:]
            finding = self._finding(
                "execute" if symptom.built and not self.spec.simulated else "convert", nodes, symptom
            )
        else:
            finding = self._finding(self._stage(piece, symptom.run), self._acting(piece), symptom)
            if self._is_narrowed(piece, symptom.run):
                message = f"{self.title} computes float64 in float32: {finding.message}"
                finding = replace(finding, message=message).as_float64()
        return replace(finding, evidence=self._evidence(piece, self.values, variant))

    def warnings(self, results: SampleResults) -> Iterable[Finding]:
        """The untouched model's are preferred, as cutting a graph gives a parser new causes."""
        whole = self.untouched
        if self.probe or not self.graph.path:
            return
        nodes = {node.key if isinstance(whole, Run) else node.name: node for node in self.graph.nodes}
        units = {unit.nodes[-1]: unit for unit in self.units()}
        for run in [whole] if isinstance(whole, Run) else self._warned:
            renamed = run.renamed if run is whole else []
            for key, text in [*run.warnings, *renamed, *run.narrowed.items()]:
                if not (node := nodes.get(key)):
                    results.notes.append(f"{self.title} warns: {text}")
                    continue
                warning = Finding("convert", "values", (node,), text, caveat=Caveat.RUNTIME_WARNING, topic=text[:32])
                warning.evidence = (
                    self._evidence(units[node], self.values) if node in units else self.evidence_of_whole()
                )
                warning.layers = run.layers.get(key, [])
                yield warning.as_float64() if (key, text) in run.narrowed.items() else warning

    def concedes(self, piece: Piece, run: Run, warnings: Sequence[Finding]) -> bool:
        caveats = {warning.caveat for warning in warnings}
        if Caveat.ROUNDING in caveats and self.only_skips_rounding(piece, run):
            return True
        same_types = all(self.values[name].dtype == run.outputs[name].dtype for name in piece.outputs)
        return (
            Caveat.FLOAT64 in caveats
            and same_types
            and self.comparator.within_precision(piece, self.values, run.outputs, floats.FLOAT32)
        )

    def enclosing(self) -> Iterable[tuple[Node, References]]:
        return [(node, self.references) for node in self.graph.nodes if node.bodies]

    def inside(self, visit: Visit, references: References, refused: bool) -> Subject:
        runner = replace(self.piece_runner, graph=visit.body)
        units, values = references.units_for(runner), references.values

        def run() -> tuple[Outcome, dict[Piece, Outcome]]:
            whole = runner.run_untouched(references.feeds)
            is_due = has_run(whole) and not self.spec.gpu
            return whole, dict(without_builder(runner).run_pieces(units, values)) if is_due else {}

        started = runner.space.start(run)
        is_retraced = references.audit()
        whole, ready = started.result()
        if isinstance(whole, Failure) and not refused:  # The target takes it inside its node.
            whole = Run({}, dict.fromkeys(visit.body.outputs, whole.message))
        elif isinstance(whole, Failure) and whole.phase == "run" and not visit.taken:
            whole = Run({}, unavailable=whole.message)
        return replace(
            self,
            runner=runner,
            references=references,
            untouched=whole,
            tolerance=None if visit.taken else self.tolerance,
            ready={} if is_retraced else ready,
            deployed=None,
            after_fault=self.after_fault or not visit.taken,
        )

    def lies_inside(self, holder: Node, charge: Finding) -> bool:
        def run(visit: Visit) -> Values | None:
            piece = Piece((), tuple(visit.body.outputs))
            runner = replace(self.piece_runner, graph=visit.body)
            return (
                got.outputs
                if visit.feeds is not None and has_all(got := runner.run_untouched(visit.feeds), piece)
                else None
            )

        if charge.caveat:
            return True
        assert charge.evidence
        unit = charge.evidence.piece
        unrolled = Visits(self.runner.space, holder, self.values, MOST_TRIPS_UNROLLED).unroll(run)
        if not (unrolled and has_all(outcome := self.piece_runner.run_piece(unit, self.values), unit)):
            return False
        actual = self.ambiguity.align(unit, unrolled, outcome.outputs)[0]
        return self._joined_comparator.compare(unit, unrolled, actual).agrees

    def conclude(self, results: SampleResults) -> None:
        self.found_in.update(dict.fromkeys(results.findings, self))

    def evidence_of_whole(self) -> Evidence:
        piece = Piece(tuple(self.graph.nodes), tuple(self.graph.outputs))
        evidence = self._evidence(piece, self.values)
        return replace(evidence, runner=self.deployed or self.runner, feeds=self.references.feeds, untouched=True)

    @cached_property
    def _joined_comparator(self) -> Comparator:
        return self.comparator.unrounded() if self.asked_for_halves else self.comparator

    def _acting(self, unit: Piece) -> tuple[Node, ...]:
        """Where a target can't hand over a sequence, the ops on both its sides are a unit, and any may be wrong."""
        return (*(node for node in unit.nodes[:-1] if not self.graph.constant.issuperset(node.outputs)), unit.nodes[-1])

    def _runner_for(self, variant: Variant | None) -> Runner:
        return (
            replace(self.piece_runner, dynamic=variant.dynamic, padded=variant.padded) if variant else self.piece_runner
        )

    def _evidence(self, piece: Piece, expected: Mapping[str, Tensor], variant: Variant | None = None) -> Evidence:
        wanted = {name: expected[name] for name in piece.outputs if name in expected}
        tolerances = self.comparator.tolerances(piece, {name: tensor.dtype for name, tensor in wanted.items()})
        feeds = {name: self.values[name] for name in piece.inputs if name in self.values}
        return Evidence(self._runner_for(variant), piece, feeds, wanted, tolerances)

    def _is_right_unoptimised(self, evidence: Evidence) -> bool:
        runner, piece = evidence.runner.using(level="DISABLE_ALL"), evidence.piece
        if evidence.untouched:
            outcome = runner.run_untouched(dict(evidence.feeds))
            piece = replace(piece, outputs=tuple(evidence.expected))
        else:
            outcome = runner.run_piece(piece, self.values)
        return bool(evidence.expected) and has_all(outcome, piece) and self.compare(piece, outcome).difference.agrees

    def _finding(self, stage: report.Stage, nodes: tuple[Node, ...], symptom: Symptom) -> Finding:
        if isinstance(symptom, Failure):
            return Finding.of(stage, nodes, symptom, self.title)
        layers = [layer for node in nodes for layer in symptom.run.layers.get(node.name, [])]
        return replace(Finding.of(stage, nodes, symptom.difference), layers=layers)

    def _on_group(self, piece: Piece, symptom: Symptom) -> Finding:
        nodes = tuple(node for node in piece.nodes if node in self.references.trace.by)
        finding = self._finding("convert" if self._is_wrong_as_converted(piece) else "optimize", nodes, symptom)
        if isinstance(symptom, Failure):
            finding.kind = finding.kind if len(nodes) == 1 else "crash"
        elif finding.kind != "dtype" and self.only_skips_rounding(piece, symptom.run):
            finding.caveat = finding.topic = Caveat.ROUNDING
            finding.message += f". {self.title} rounds elsewhere than the model says, which runtimes do on purpose"
        return finding

    def only_skips_rounding(self, piece: Piece, run: Run) -> bool:
        piece = replace(piece, outputs=tuple(name for name in piece.outputs if name in run.outputs))
        halves = any(
            floats.is_half((n.body or self.graph).dtype(name)) for n in with_inner(piece.nodes) for name in n.outputs
        )
        steps = any(node.op in ops.QUANTISING for node in with_inner(piece.nodes))
        comparator = replace(self.comparator.unrounded(steps), probe=halves or self.probe)
        if (halves or steps) and comparator.compare(piece, self.values, run.outputs).agrees:
            return True
        return halves and self._keeps_float32(piece, run)

    def _keeps_float32(self, piece: Piece, run: Run) -> bool:
        """Whether it gives what the piece does with no rounding between its ops, which is the better answer."""
        runner = self.references.runners[0]
        better = runner.run_extraction(runner.extract([piece], self.values, partial(unrounded, piece.outputs)))
        strict = self.comparator.strict()
        return has_all(better, piece) and strict.compare(piece, better.outputs, run.outputs).agrees

    def _dispute(self, unit: Piece, run: Run, ruling: Ruling, agrees: bool) -> Finding:
        expected = self.references.answer(unit, ruling.critics[0]) if agrees else self.values
        assert expected
        actual = self.references.values if agrees else run.outputs
        difference = self.comparator.differences(unit, expected, actual, patient=False)
        worst = Difference.worst_of(difference.values())
        support = f", though it agrees with {_titles(ruling.backers)}" if ruling.backers else ""
        message = f"Disputed: {self.title} differs from {_titles(ruling.critics)}{support}: {worst.message}"
        stage = self._stage(unit, replace(run, outputs=actual))
        finding = Finding.of(stage, unit.nodes[-1:], replace(worst, message=message))
        return replace(
            finding, evidence=self._evidence(unit, expected), caveat=Caveat.DISPUTED, topic=unit.nodes[-1].op
        )

    def _stage(self, unit: Piece, run: Run) -> report.Stage:
        if self._is_wrong_as_converted(unit):
            return "convert"
        if not self.spec.optimiser or run.outputs is self.values:
            return "execute"
        if self.runner.runtime.toolchain:  # Our own reference says nothing of another release.
            plain = self.runner.using(level="DISABLE_ALL").run_piece(unit, self.values)
            return "optimize" if has_all(plain, unit) and self.compare(unit, plain).difference.agrees else "execute"
        return "optimize" if self.references.answer(unit, REFERENCES[0]) is self.values else "execute"

    def _is_wrong_as_converted(self, piece: Piece) -> bool:
        """Whether it is wrong before any kernel is chosen."""
        if not self.spec.twin:
            return self.spec.simulated
        twin = self.runner.space.runtime(self.runner.runtime.sibling(self.spec.twin))
        outcome = without_builder(replace(self.runner, runtime=twin)).run_piece(piece, self.values)
        return isinstance(outcome, Failure) or (
            has_all(outcome, piece) and not self.compare(piece, outcome).difference.agrees
        )

    def _is_narrowed(self, unit: Piece, run: Run) -> bool:
        tensors = [self.values[name] for name in (*unit.inputs, *unit.outputs) if name in self.values]
        doubles = [tensor.array() for tensor in tensors if tensor.dtype == floats.FLOAT64]
        if not doubles or self.spec.keeps_float64:
            return False
        room = FLOAT32_SHARE * max(float(np.abs(array[np.isfinite(array)]).max(initial=0)) for array in doubles)
        tolerance = Tolerance(absolute=room + floats.smallest_normal(floats.FLOAT32), same_dtype=False)
        return all(compare(name, self.values[name], run.outputs[name], tolerance).agrees for name in unit.outputs)


def is_the_model(unit: Piece, graph: Graph) -> bool:
    """As the one If of a merged decoder is, which holds all its weights."""
    return bool(unit.nodes[-1].bodies) and len(unit.nodes) == len(graph.live) == 1 and bool(graph.path)


def without_builder(runner: Runner) -> Runner:
    return runner.using(compile=False) if runner.runtime.spec.simulated else runner


def _is_past_int32(tensor: Tensor) -> bool:
    if tensor.dtype.kind not in "iu" or not tensor.size:
        return False
    limits, array = np.iinfo(np.int32), tensor.array()
    return bool(array.max() > limits.max or array.min() < limits.min)


def _titles(names: Sequence[str]) -> str:
    return " and ".join(SPECS[name].title for name in names)
