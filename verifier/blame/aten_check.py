"""Checks each op of a program on Torch-TensorRT, with eager PyTorch's own tensors as its inputs."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import partial

from opblame.converters.process.runtime import Failure
from opblame.verifier.blame.op_check import FLOAT64_TOPIC
from opblame.verifier.blame.search import Joiner
from opblame.verifier.execution.aten_runner import AtenRun, Outcome
from opblame.verifier.graph import aten_ops, floats
from opblame.verifier.graph.structure import Node, Piece, in_order
from opblame.verifier.judging.aten_comparator import AtenScales
from opblame.verifier.judging.comparator import has_overflowed, is_all_nan
from opblame.verifier.numerics.compare import Difference
from opblame.verifier.results.findings import Fault, describe_failure, kind_of
from opblame.verifier.results.target_results import Gap, Page
from opblame.verifier.schema.report import Kind, Stage
from opblame.verifier.sources.program import Program

TITLE = "Torch-TensorRT"
FALLS_BACK = "it falls back to PyTorch"
NARROWED = (
    "Torch-TensorRT takes float64 only with truncate_double=True, and then computes it in float32, "
    "so this op keeps about 7 digits and overflows at 3.4e38"
)
UNFAITHFUL = "the toolchain's PyTorch does not give the reference's values for it once it is cut out"


@dataclass
class AtenCheck:
    program: Program
    scales: AtenScales
    page: Page
    whole: Outcome
    units: list[Piece] = field(init=False)
    settled: list[Piece] = field(default_factory=list)
    """The units that are right alone. Only they can be part of a group."""
    open: list[Node] = field(default_factory=list)
    """The nodes that may rightly give other values than the reference, so that what follows them can't be compared."""
    fallbacks: dict[Node, str] = field(default_factory=dict)
    converted: set[Node] = field(default_factory=set)

    def __post_init__(self) -> None:
        graph, values = self.program.graph, self.scales.values
        # An unused result would change the conversion: many converters take an op only if they need give just one.
        read = {*graph.outputs, *(name for node in graph.live for name in node.inputs)}
        self.units = []
        for node in filter(graph.live.__contains__, graph.nodes):
            names = [name for name in node.outputs if name in values]
            used = [name for name in names if name in read]
            own = [] if any("@" not in name for name in used) else names[:1]
            self.units.append(Piece((node,), tuple(dict.fromkeys([*own, *used]))))
        self.joiner = Joiner(graph, self.units)

    @property
    def whole_builds(self) -> bool:
        return isinstance(self.whole, AtenRun)

    @property
    def blamed(self) -> set[Node]:
        return self.page.known | {node for each in self.page.faults if each.severity == "error" for node in each.nodes}

    def run(self) -> None:
        erring = self.page.book.blamed(errors_only=True)
        units = [unit for unit in self.units if unit.nodes[0] not in erring]
        outcomes = self.scales.runner.together(units, self.scales.values, self._needs_builder)
        known = self.page.known
        failures = {}
        for unit in units:
            node, outcome = unit.nodes[0], outcomes[unit]
            if node in known or self._is_past_overflow(node):
                continue
            crashed = isinstance(outcome, Failure) and outcome.phase in ("crash", "hang")
            if not (crashed or (isinstance(outcome, AtenRun) and self._accepts(unit, outcome))):
                # Only what also shows in a program of the op's own is held against it.
                outcome = self.alone(unit)
                if isinstance(outcome, AtenRun) and not self._accepts(unit, outcome):
                    self._accuse(unit, outcome)
            if isinstance(outcome, Failure):
                failures[unit] = outcome
        for unit, failure in failures.items():
            self._settle_failure(unit, failure)
        self.settled.sort(key=lambda unit: unit.nodes[0].index)

    def alone(self, piece: Piece) -> Outcome:
        return self.scales.runner.alone(piece, self.scales.values, self._needs_builder)

    def fault(self, piece: Piece, symptom: Failure | Difference, run: AtenRun | None = None) -> Fault:
        """An error on all of a piece's nodes."""
        runner = self.scales.runner
        if isinstance(symptom, Failure):
            stage: Stage = "execute" if symptom.built and runner.gpu else "convert"
            fault = Fault("error", stage, kind_of(symptom), piece.nodes, describe_failure(TITLE, symptom))
        else:
            stage = "execute" if runner.gpu and not self._is_wrong_as_network(piece) else "convert"
            fault = Fault("error", stage, symptom.kind, piece.nodes, symptom.message, symptom.worst)
        fault.layers = [layer for node in piece.nodes for layer in (run.layers.get(node.name, ()) if run else ())]
        allowed = fault.worst.allowed if fault.worst else None
        return replace(fault, write=partial(runner.write_reproducer, piece, self.scales.values, allowed))

    def escalate(self, kind: Kind, among: Container[Node], consequence: str) -> bool:
        """A wrong shape or type is a warning while it does no harm. True if one of these nodes had such a warning."""
        warnings = (each for each in self.page.faults if (each.severity, each.kind) == ("warning", kind))
        latent = [each for each in warnings if each.nodes[0] in among]
        for each in latent:
            each.severity, each.message = "error", f"{each.message}. {consequence}"
        return bool(latent)

    @property
    def _needs_builder(self) -> bool:
        return not (self.whole_builds or self.page.probe)

    def _is_past_overflow(self, node: Node) -> bool:
        values = self.scales.values
        return self.page.probe and any(has_overflowed(values[name]) for name in node.inputs if name in values)

    def _accepts(self, unit: Piece, run: AtenRun) -> bool:
        """Enters a unit's result in the book, unless it is wrong."""
        node, values = unit.nodes[0], self.scales.values
        if run.unavailable or not run.outputs:
            if not self._falls_back_in_program(node):
                self.page.miss([node], run.unavailable or "it gives no tensor once it is cut out")
            return True
        reason = ""
        if node.name in self.program.random:
            reason = "it is random, so only its shape and type were checked"
        elif aten_ops.is_uninitialised(node):
            reason = "its values are uninitialised, so only its shape and type were checked"
        difference = self._scales_for(unit, run).weigh(unit, run, patient=not reason)
        if difference.kind in ("shape", "dtype") and not difference.agrees:
            return False
        if not (reason or difference.agrees):
            if (ambiguity := self.scales.runner.ambiguity(node, values, run.outputs)) is None:
                return False
            reason, difference = ambiguity, Difference(0, permitted=True)
        if node.name in self.program.random or difference.permitted:
            self.open.append(node)
        elif not reason:
            self.settled.append(unit)
        if self._note_placement(unit, run):
            return True
        if reason:
            self.page.miss([node], reason, Gap.HARMLESS)
        elif all(is_all_nan(values[name]) for name in run.outputs):
            self.page.miss([node], "the reference gives only NaN for it; try other inputs", Gap.UNLESS_CHECKED)
        else:
            self.page.measure([node], difference)
        return True

    def _scales_for(self, unit: Piece, run: AtenRun) -> AtenScales:
        """A shape that broadcasts does no harm in most places, but it does as an output."""
        shows = any(self.scales.is_misshapen(name, run) for name in run.outputs if name in self.program.graph.outputs)
        return replace(self.scales, whole=True) if shows else self.scales

    def _note_placement(self, unit: Piece, run: AtenRun) -> bool:
        """True if the node was not checked on TensorRT. What counts is where it runs in the untouched program."""
        node, values = unit.nodes[0], self.scales.values
        known = self.whole if isinstance(self.whole, AtenRun) and not self.whole.unavailable else run
        if node.name in known.layers:
            self.converted.add(node)
            if any(values[name].dtype == floats.FLOAT64 for name in (*node.inputs, *node.outputs) if name in values):
                self._warn(unit, run, Difference(0, "dtype", message=NARROWED), FLOAT64_TOPIC)
            for name in unit.outputs:
                if name in run.outputs and self.scales.is_misshapen(name, run):
                    shapes = f"expected shape {list(values[name].shape)}, got {list(run.outputs[name].shape)}"
                    self._warn(unit, run, Difference(0, "shape", message=f"{shapes}, though the values fit"), shapes)
        for _, text in run.warnings:
            self._warn(unit, run, Difference(0, message=text), f"warning {text[:32]}")
        if node.name in known.fallbacks:
            self._fall_back(node, known)
        elif node.name in run.fallbacks:
            # It is converted in the program and not alone, so its converters are judged by the outputs only.
            self.page.miss([node], f"once it is cut out, {FALLS_BACK}: {run.fallbacks[node.name]}", Gap.HARMLESS)
        return node.name in known.fallbacks or node.name in run.fallbacks

    def _fall_back(self, node: Node, run: AtenRun) -> None:
        self.fallbacks[node] = why = run.fallbacks[node.name]
        part = " in part" if node.name in run.layers else ""
        self.page.miss([node], f"{FALLS_BACK}{part}, so it was not checked on TensorRT: {why}", Gap.HARMLESS)

    def _falls_back_in_program(self, node: Node) -> bool:
        whole = self.whole
        if isinstance(whole, AtenRun) and node.name in whole.fallbacks and node.name not in whole.layers:
            self._fall_back(node, whole)
            return True
        return False

    def _warn(self, unit: Piece, run: AtenRun, about: Difference, topic: str) -> None:
        if not self.page.probe:
            layers = run.layers.get(unit.nodes[0].name, [])
            write = partial(self.scales.runner.write_reproducer, unit, self.scales.values, None)
            self.page.faults.append(
                Fault(
                    "warning", "convert", about.kind, unit.nodes, about.message, layers=layers, topic=topic, write=write
                )
            )

    def _accuse(self, unit: Piece, run: AtenRun) -> None:
        node = unit.nodes[0]
        if node.name in run.layers and self._falls_back_in_program(node):
            return
        if culprit := self._blamed_among(run.helpers):
            self.page.miss([node], f"its sizes come from {culprit}, which is at fault")
        elif node.name not in self.program.random and not self.scales.is_faithful(unit):
            self.page.miss([node], UNFAITHFUL)
        else:
            difference = self._scales_for(unit, run).weigh(unit, run, patient=False)
            self.page.measure([node], difference)
            fault = self.fault(unit, difference, run)
            if node.name not in run.layers:
                fault.message += ". No converter has a part in it: Torch-TensorRT's lowering does"
            self.page.faults.append(fault)

    def _settle_failure(self, unit: Piece, failure: Failure) -> None:
        node = unit.nodes[0]
        if self._falls_back_in_program(node):
            return
        if failure.phase in ("build", "run") and self._is_right_beside_neighbours(unit):
            return
        if self.whole_builds:
            self.page.miss([node], f"{TITLE} takes it only inside the program")
            self.settled.append(unit)  # It may still be part of a group that is wrong.
        elif culprit := self._blamed_among(self._size_makers(node)):
            self.page.miss([node], f"its sizes come from {culprit}, which is at fault")
        elif failure.phase in ("build", "run") and self.scales.runner.eager(unit, self.scales.values, {}) is None:
            self.page.miss([node], UNFAITHFUL)
        else:
            self.page.faults.append(self.fault(unit, failure))

    def _is_right_beside_neighbours(self, unit: Piece) -> bool:
        """A converter may count on what a neighbour does, as on a cast, or on a pass that fuses the two."""
        near = {*self.joiner.before(unit), *self.joiner.after(unit)}.intersection(self.settled)
        if not near:
            return False
        piece = self.joiner.join([unit, *near])
        run = self.alone(piece)
        if not (isinstance(run, AtenRun) and run.outputs and (difference := self.scales.weigh(piece, run)).agrees):
            return False
        self.settled.append(unit)
        if not self._note_placement(unit, replace(run, warnings=[])):
            self.page.measure(unit.nodes, difference)
        return True

    def _size_makers(self, node: Node) -> list[str]:
        """The nodes that give it a number or, in turn, give those one."""
        graph, values = self.program.graph, self.scales.values
        tensors = {name for name, tensor in values.items() if tensor.shape or tensor.dtype.kind != "i"}
        makers = graph.closure(node.outputs, tensors).nodes
        return [maker.name for maker in makers if maker.op.startswith(("aten.sym_", "operator.", "torch.sym_"))]

    def _blamed_among(self, names: list[str]) -> str:
        return next((node.name for node in in_order(self.blamed) if node.name in names), "")

    def _is_wrong_as_network(self, piece: Piece) -> bool:
        """Whether it is wrong before any kernel is chosen."""
        run = self.scales.runner.alone(piece, self.scales.values, build=False, gpu=False)
        return isinstance(run, Failure) or not self.scales.weigh(piece, run).agrees
