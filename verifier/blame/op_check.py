"""Checks each op of a graph on a target, with the reference's own tensors as its inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Tensor, Values
from opblame.converters.specs import SPECS
from opblame.verifier.blame.search import Joiner
from opblame.verifier.execution.runner import Runner, has_all
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Node, Piece, in_order
from opblame.verifier.judging.comparator import Scales, has_overflowed, is_all_nan
from opblame.verifier.judging.references import JUDGES, Panel, Ruling
from opblame.verifier.numerics.compare import Difference, Tolerance, compare
from opblame.verifier.results.findings import Evidence, Fault, describe_failure, kind_of
from opblame.verifier.results.target_results import Gap, Page
from opblame.verifier.schema.report import Stage

FELL_BACK = "fell back: "
FLOAT64_TOPIC = "float64"
FLOAT32_SHARE = 1e-5
"""Of an op's largest operand: the error that passing it through float32 explains."""


@dataclass
class OpCheck:
    runner: Runner
    panel: Panel
    scales: Scales
    page: Page
    whole_runs: bool
    """The untouched model runs, so an op that is refused alone is only refused for being cut out."""
    skip_overflowed: bool
    settled: list[Piece] = field(default_factory=list)
    """The units that are right alone. Only they can be part of a group."""
    open: list[Piece] = field(default_factory=list)
    """The units that may rightly give other values than the reference, so that what follows them can't be compared."""
    warnings: list[tuple[str, str]] = field(default_factory=list)
    refused: set[Node] = field(default_factory=set)

    def run(self, ready: Mapping[Piece, Outcome]) -> None:
        """`ready` has the outcomes of units that were run ahead."""
        units = list(filter(self._is_checkable, self.panel.units))
        fresh = self.runner.run_pieces([unit for unit in units if unit not in ready], self.panel.values)
        suspects: dict[Piece, tuple[Run, Difference]] = {}
        failures: dict[Piece, Failure] = {}
        for unit, outcome in chain(((unit, ready[unit]) for unit in units if unit in ready), fresh):
            if isinstance(outcome, Failure):
                failures[unit] = outcome
            elif self._is_complete(unit, outcome):
                difference = self.scales.weigh(unit, self.panel.values, outcome.outputs)
                if difference.agrees:
                    self._accept(unit, difference)
                else:
                    suspects[unit] = (outcome, difference)
        self.panel.consult(list(suspects))
        wrong = {name for unit in suspects for name in unit.outputs}
        for unit, (outcome, difference) in suspects.items():
            large = [
                n
                for n in (*unit.inputs, *unit.outputs)
                if n in self.panel.values and _is_past_int32(self.panel.values[n])
            ]
            if large and self.panel.graph.static.issuperset(unit.outputs):
                # A slice's "to the end" is such a number. Inside the model it is folded, and the outputs will tell.
                self._accept(unit, Difference(0))
            elif any(name in wrong and name in large for name in unit.inputs):
                self.page.miss(unit.nodes, "its input is an integer that the target lost upstream", Gap.HARMLESS)
            else:
                self._accuse(unit, outcome, difference)
        self._report_failures(self._retry_joined(failures))
        self._check_untraced()

    def evidence(self, piece: Piece, expected: Values | None = None, runner: Runner | None = None) -> Evidence:
        values = self.panel.values
        wanted = {name: (expected or values)[name] for name in piece.outputs if name in (expected or values)}
        tolerances = {name: self.scales.tolerance(piece, name, tensor.dtype) for name, tensor in wanted.items()}
        feeds = {name: values[name] for name in piece.inputs if name in values}
        return Evidence(runner or self.runner, piece, feeds, wanted, tolerances)

    @property
    def title(self) -> str:
        return self.runner.title

    def _is_checkable(self, unit: Piece) -> bool:
        values = self.panel.values
        if unit.nodes[-1] in self.panel.trace.refusals:
            return False
        if self.skip_overflowed and any(has_overflowed(values[name]) for name in unit.inputs if name in values):
            self.page.miss(unit.nodes, "its input is NaN or infinite after an earlier fault", Gap.UNLESS_CHECKED)
            self.open.append(unit)
            return False
        return True

    def _is_complete(self, unit: Piece, run: Run) -> bool:
        reason = next((run.why_missing(name) for name in unit.outputs if name not in run.outputs), "")
        fallback = next((text.removeprefix(FELL_BACK) for _, text in run.warnings if text.startswith(FELL_BACK)), "")
        self.warnings += [(node, text) for node, text in run.warnings if not text.startswith(FELL_BACK)]
        if reason or fallback:
            # GPU runtimes keep arithmetic on shapes on the CPU, by design.
            harmless = not reason and self.panel.graph.static.issuperset(unit.outputs)
            self.page.miss(unit.nodes, reason or fallback, Gap.HARMLESS if harmless else Gap.SERIOUS)
        return not (reason or fallback)

    def _accept(self, unit: Piece, difference: Difference) -> None:
        node, values = unit.nodes[-1], self.panel.values
        if reason := self.scales.why_open(unit):
            self.page.miss(unit.nodes, reason, Gap.HARMLESS)
        (self.open if reason or difference.permitted else self.settled).append(unit)
        if reason:
            return
        ruling = self.panel.rule(unit, values, self.runner.runtime.spec.family, agrees_with_trace=True)
        if all(is_all_nan(values[name]) for name in unit.outputs):
            self.page.miss(unit.nodes, "the reference gives only NaN for it; try other inputs", Gap.UNLESS_CHECKED)
        elif node in self.panel.vouched:
            self.page.measure(unit.nodes, difference)
        elif not ruling.independent:
            self.page.miss(unit.nodes, f"no reference but {self.title} itself can compute it", Gap.UNLESS_CHECKED)
        else:
            self.page.measure(unit.nodes, difference)
            # The tie-break is only asked for another target's sake once the first two references agree.
            if ruling.differs_from and not self.page.probe and not set(JUDGES[:2]) <= set(ruling.sides_with):
                other = self.panel.answer(unit, ruling.differs_from[0])
                assert other
                self._dispute(unit, ruling, other, values)

    def _accuse(self, unit: Piece, run: Run, difference: Difference) -> None:
        node = unit.nodes[-1]
        ruling = self.panel.rule(unit, run.outputs, self.runner.runtime.spec.family, agrees_with_trace=False)
        self.page.measure(unit.nodes, difference)
        fault = Fault(
            "error", self._stage(unit, ruling), difference.kind, (node,), difference.message, difference.worst
        )
        fault.evidence, fault.layers = self.evidence(unit), run.layers.get(node.name, [])
        if self._is_narrowed(unit, run):  # It becomes an error if the model's outputs show it.
            message = f"{self.title} computes float64 in float32: {difference.message}"
            self.page.faults.append(
                replace(fault, severity="warning", kind="dtype", topic=FLOAT64_TOPIC, message=message)
            )
        elif node in self.panel.vouched or (ruling.majority is not None and not ruling.backed):
            self.page.faults.append(fault)
        elif not self.page.probe:
            self._dispute(unit, ruling, self.panel.values, run.outputs)

    def _is_narrowed(self, unit: Piece, run: Run) -> bool:
        values = self.panel.values
        doubles = [
            values[n].array()
            for n in (*unit.inputs, *unit.outputs)
            if n in values and values[n].dtype == floats.FLOAT64
        ]
        if not doubles or self.runner.runtime.spec.family == "ort":
            return False
        room = FLOAT32_SHARE * max(float(np.abs(array[np.isfinite(array)]).max(initial=0)) for array in doubles)
        tolerance = Tolerance(absolute=room + floats.smallest_normal(floats.FLOAT32), same_dtype=False)
        return all(compare(name, values[name], run.outputs[name], tolerance).agrees for name in unit.outputs)

    def _dispute(self, unit: Piece, ruling: Ruling, expected: Values, actual: Values) -> None:
        node = unit.nodes[-1]
        differences = (
            compare(n, expected[n], actual[n], self.scales.tolerance(unit, n, expected[n].dtype)) for n in unit.outputs
        )
        difference = max(differences, key=lambda difference: difference.score)
        backers = [name for name in ruling.sides_with if SPECS[name].family != self.runner.runtime.spec.family]
        support = f", though it agrees with {_titles(backers)}" if backers else ""
        message = f"Disputed: {self.title} differs from {_titles(ruling.differs_from)}{support}: {difference.message}"
        fault = Fault("warning", self._stage(unit, ruling), difference.kind, (node,), message, difference.worst)
        self.page.faults.append(replace(fault, evidence=self.evidence(unit, expected), topic=f"disputed {node.op}"))

    def _stage(self, unit: Piece, ruling: Ruling) -> Stage:
        name = self.runner.runtime.spec.name
        if name == "tensorrt-network" or (name == "tensorrt" and is_parser_fault(self.runner, unit, self.scales)):
            return "convert"
        if name == "onnxruntime" and self.runner.runtime.toolchain:  # Our own judge says nothing of another release.
            plain = self.runner.using(level="DISABLE_ALL").run_piece(unit, self.panel.values)
            is_right = has_all(plain, unit) and self.scales.weigh(unit, self.panel.values, plain.outputs).agrees
            return "optimize" if is_right else "execute"
        right_unoptimised = name == "onnxruntime" and self.panel.answer(unit, "onnxruntime-plain") is self.panel.values
        return "optimize" if right_unoptimised and "onnxruntime-plain" not in ruling.sides_with else "execute"

    def _retry_joined(self, failures: dict[Piece, Failure]) -> dict[Piece, Failure]:
        """Some ops are only valid beside a neighbour, such as a quantiser beside its dequantiser."""
        joiner = Joiner(self.panel.graph, self.panel.units)
        for before, after in ((1, 0), (0, 1), (1, 1), (2, 2)):
            joined = {}
            for unit, failure in failures.items():
                if self.whole_runs or (failure.phase in ("build", "run") and before < 2):
                    around = {unit, *_reach(joiner.before, unit, before), *_reach(joiner.after, unit, after)}
                    if len(around) > 1:
                        joined[unit] = joiner.join(sorted(around, key=lambda unit: unit.nodes[-1].index))
            outcomes = dict(self.runner.run_pieces(list(dict.fromkeys(joined.values())), self.panel.values))
            for unit, piece in joined.items():
                outcome = outcomes[piece]
                if has_all(outcome, piece):
                    difference = self.scales.weigh(piece, self.panel.values, outcome.outputs)
                    if difference.agrees:
                        self._accept(unit, difference)
                        del failures[unit]
        self.settled.sort(key=lambda unit: unit.nodes[-1].index)
        return failures

    def _report_failures(self, failures: dict[Piece, Failure]) -> None:
        for unit, failure in failures.items():
            if self.whole_runs:
                self.page.miss(unit.nodes, f"{self.title} runs it only inside the model")
            else:
                self.refuse(unit, failure)

    def refuse(self, unit: Piece, failure: Failure) -> None:
        named = in_order(node for node in unit.nodes if node.name in failure.nodes) or unit.nodes[-1:]
        message = describe_failure(self.title, failure, failure.nodes.get(named[0].name, ""))
        stage: Stage = (
            "convert" if not failure.built or self.runner.runtime.spec.name == "tensorrt-network" else "execute"
        )
        self.refused.update(named)
        self.page.faults.append(Fault("error", stage, kind_of(failure), named, message, evidence=self.evidence(unit)))

    def _check_untraced(self) -> None:
        """With no reference for an op, all that can be learnt is whether the target builds it."""
        graph, trace = self.panel.graph, self.panel.trace
        for node in trace.refusals:
            unit = graph.closure(filter(graph.is_tensor, node.outputs), {*trace.values} - {*node.outputs})
            outcome = (
                None if self.whole_runs or trace.rejects_inputs(node) else self.runner.run_piece(unit, trace.values)
            )
            if isinstance(outcome, Failure) and outcome.phase != "run":
                self.refuse(unit, outcome)
            else:
                self.page.miss([node], trace.why_stuck(node))
        traced = {node for unit in self.panel.units for node in unit.nodes}
        if untraced := graph.live - traced - trace.refusals.keys():
            self.page.miss(
                in_order(untraced), "the reference gave no inputs for it" if trace.refusals else "it gives no tensor"
            )


def is_parser_fault(engine: Runner, piece: Piece, scales: Scales) -> bool:
    """Whether TensorRT's network is already wrong, before any kernel is chosen."""
    runtime = engine.space.runtime(engine.runtime.sibling("tensorrt-network"))
    network = replace(engine, runtime=runtime).using(compile=False)
    outcome = network.run_piece(piece, scales.feeds)
    if isinstance(outcome, Failure):
        return True
    return (
        outcome.outputs.keys() >= set(piece.outputs) and not scales.weigh(piece, scales.feeds, outcome.outputs).agrees
    )


def _reach(step: Callable[[Piece], list[Piece]], unit: Piece, steps: int) -> set[Piece]:
    return {found for near in step(unit) for found in (near, *_reach(step, near, steps - 1))} if steps else set()


def _is_past_int32(tensor: Tensor) -> bool:
    if tensor.dtype.kind not in "iu" or not tensor.size:
        return False
    limits, array = np.iinfo(np.int32), tensor.array()
    return bool(array.max() > limits.max or array.min() < limits.min)


def _titles(names: Sequence[str]) -> str:
    return " and ".join(SPECS[name].title for name in names)
