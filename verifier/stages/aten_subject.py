"""A PyTorch program on Torch-TensorRT, against eager PyTorch."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Tensor
from opblame.verifier.blame.subject import STATIC, Comparison, Subject, Symptom, after_overflow
from opblame.verifier.execution.runner import has_run
from opblame.verifier.graph import aten_ops, floats
from opblame.verifier.graph.structure import Graph, Node, Piece, in_order
from opblame.verifier.judging.ambiguity import overlay
from opblame.verifier.judging.aten_comparator import AtenComparator
from opblame.verifier.numerics.ambiguity import same
from opblame.verifier.numerics.compare import Difference, Tolerance
from opblame.verifier.results.findings import CompilerEvidence, Finding, Variant
from opblame.verifier.schema import report
from opblame.verifier.schema.reasons import Caveat, Gap, Reason

TITLE = "Torch-TensorRT"
FALLS_BACK = "it falls back to PyTorch"
NARROWED = (
    "Torch-TensorRT takes float64 only with truncate_double=True, and then computes it in float32, "
    "so this op keeps about 7 digits and overflows at 3.4e38"
)
UNFAITHFUL = Gap(
    Reason.NOT_EVALUATED, "the toolchain's PyTorch does not give the reference's values for it once it is cut out"
)


def program_units(graph: Graph, values: Mapping[str, Tensor]) -> list[Piece]:
    """An unused result would change the conversion: many converters take an op only if they need give just one.

    An in-place op that is cut out shares no memory with other views of what it writes, so its result stands for them.
    """
    read = {*graph.outputs, *(name for node in graph.live for name in node.inputs)}
    units = []
    for node in filter(graph.live.__contains__, graph.nodes):
        names = [name for name in node.outputs if name in values]
        results = [name for name in names if "@" not in name] or names
        used = [name for name in results if name in read]
        units += [Piece((node,), tuple(used or results[:1]))] if names else []
    return units


class AtenSubject(Subject):
    title = TITLE
    variants = (STATIC,)
    """A piece keeps the program's dynamic axes."""

    def __init__(self, comparator: AtenComparator, tolerance: Tolerance | None) -> None:
        self.comparator, self.runner, self.tolerance = comparator, comparator.runner, tolerance
        self.graph, self.values, self.probe = self.runner.graph, comparator.values, comparator.probe
        self.folder = self.runner.space.folder
        self.converted: set[Node] = set()
        self.fallbacks: set[Node] = set()
        self._last: tuple[Run, Comparison] | None = None

    @cached_property
    def _whole(self) -> Outcome:
        return self.runner.whole(self.comparator.values, build=not self.probe)

    def whole(self) -> Outcome:
        return self._whole

    def units(self) -> Sequence[Piece]:
        return program_units(self.graph, self.values)

    def unchecked(self) -> Mapping[Piece, Gap]:
        return after_overflow(self.units(), self.values) if self.probe else {}

    def alone(self, pieces: Sequence[Piece]) -> Iterable[tuple[Piece, Outcome]]:
        """Only what also shows in a program of the piece's own is held against it."""
        outcomes = self.runner.together(pieces, self.comparator.values, self._needs_builder)
        for piece in pieces:
            outcome = outcomes.pop(piece)
            if isinstance(outcome, Failure):
                is_final = outcome.phase in ("crash", "hang")
            else:
                is_final = not outcome.outputs or self.compare(piece, outcome).difference.agrees
            yield piece, outcome if is_final else self.together(piece, STATIC, self.values)

    def together(self, piece: Piece, variant: Variant, values: Mapping[str, Tensor]) -> Outcome:
        return self.runner.alone(piece, dict(values), self._needs_builder)

    def compare(self, piece: Piece, run: Run) -> Comparison:
        if not (self._last and self._last[0] is run):
            self._last = run, self._compare(piece, run)
        return self._last[1]

    def compare_outputs(
        self, piece: Piece, run: Run, expected: Mapping[str, Tensor], patient: bool
    ) -> dict[str, Difference]:
        return replace(self.comparator, whole=True).differences(piece, run, expected, patient)

    def review(self, unit: Piece, run: Run, comparison: Comparison, guilty: Collection[Node]) -> Comparison:
        node = unit.nodes[0]
        if not comparison.difference.agrees:
            gap = self._falls_back_in_program(node) if node.name in run.layers else None
            gap = gap or _after_wrong_sizes(run.helpers, guilty)
            return replace(
                comparison, gap=gap or (None if node.random or self.comparator.is_faithful(unit) else UNFAITHFUL)
            )
        # What counts is where it runs in the untouched program.
        placed = self._whole if has_run(self._whole) else run
        gap = comparison.gap
        if node.name in placed.layers:
            self.converted.add(node)
        if node.name in placed.fallbacks:
            gap = self._fall_back(node, placed)
        elif node.name in run.fallbacks:
            gap = Gap(Reason.LEFT_TO_OUTPUTS, f"once it is cut out, {FALLS_BACK} ({run.fallbacks[node.name]})")
        return replace(comparison, gap=gap, warnings=() if self.probe else list(self._warnings(unit, run)))

    def excuse(self, unit: Piece, outcome: Outcome, guilty: Collection[Node]) -> Gap | None:
        node, gap = unit.nodes[0], self._falls_back_in_program(unit.nodes[0])
        if gap or isinstance(outcome, Run) or isinstance(self._whole, Run):
            return gap
        if gap := _after_wrong_sizes(self._size_makers(node), guilty):
            return gap
        fails_anywhere = outcome.phase in ("build", "run") and self.runner.eager(unit, dict(self.values), {}) is None
        return UNFAITHFUL if fails_anywhere else None

    def accuse(self, piece: Piece | None, symptom: Symptom, variant: Variant | None = None) -> Finding:
        gpu = self.runner.gpu
        if isinstance(symptom, Failure):
            stage: report.Stage = "execute" if symptom.built and gpu else "convert"
            finding = Finding.of(stage, piece.nodes if piece else tuple(self.named_in(symptom)), symptom, TITLE)
        else:
            stage = "execute" if gpu and not (piece and self._is_wrong_as_network(piece)) else "convert"
            finding = Finding.of(stage, piece.nodes if piece else (), symptom.difference)
            finding.layers = [layer for node in finding.nodes for layer in symptom.run.layers.get(node.name, ())]
            if piece and not variant and piece.nodes[0].name not in symptom.run.layers:
                finding.message += ". No converter has a part in it: Torch-TensorRT's lowering does"
        finding.stage = "optimize" if variant and stage == "execute" else stage
        return replace(finding, compiled=CompilerEvidence(self.runner, piece, self.comparator.values))

    @property
    def _needs_builder(self) -> bool:
        return not (isinstance(self._whole, Run) or self.probe)

    def _compare(self, piece: Piece, run: Run) -> Comparison:
        comparator, node = self.comparator, piece.nodes[0]
        if len(piece.nodes) > 1:
            difference = comparator.compare(piece, run)
            return Comparison(
                difference, gap=None if difference.agrees or comparator.is_faithful(piece) else UNFAITHFUL
            )
        # A shape that broadcasts does no harm in most places, but it does as an output.
        if any(comparator.is_misshapen(name, run) for name in run.outputs if name in self.graph.outputs):
            comparator = replace(comparator, whole=True)
        is_void = node.random or aten_ops.is_uninitialised(node)
        difference = comparator.compare(piece, run, patient=not is_void)
        if not difference.agrees and difference.kind in ("shape", "dtype"):
            return Comparison(difference)
        if node.random:
            return Comparison(Difference(0), self.ambiguity.seeds([node]))
        if is_void:
            return Comparison(Difference(0), gap=Gap(Reason.UNDEFINED))
        if difference.agrees or (admitted := self.runner.ambiguity(node, comparator.values, run.outputs)) is None:
            return Comparison(difference)
        shaped = [name for name in run.outputs if run.outputs[name].shape == self.values[name].shape]
        masks = admitted or {name: ~same(self.values[name].array(), run.outputs[name].array()) for name in shaped}
        aligned = replace(run, outputs=overlay(self.folder, self.values, run.outputs, masks))
        return Comparison(comparator.compare(piece, aligned), {name: m for name, m in masks.items() if m.any()})

    def _warnings(self, unit: Piece, run: Run) -> Iterable[Finding]:
        node, values = unit.nodes[0], self.comparator.values
        shown = CompilerEvidence(self.runner, unit, values)
        warning = Finding("convert", "values", unit.nodes, "", layers=run.layers.get(node.name, []), compiled=shown)
        for _, text in run.warnings:
            yield replace(warning, message=text, caveat=Caveat.RUNTIME_WARNING, topic=text[:32])
        if node not in self.converted:
            return
        if any(values[name].dtype == floats.FLOAT64 for name in (*node.inputs, *node.outputs) if name in values):
            yield replace(warning, message=NARROWED).as_float64()
        for name in unit.outputs:
            if name in run.outputs and self.comparator.is_misshapen(name, run):
                shapes = f"expected shape {list(values[name].shape)}, got {list(run.outputs[name].shape)}"
                message = f"{shapes}, though the values fit"
                yield replace(
                    warning, kind="shape", message=message, caveat=Caveat.BROADCASTS, topic=shapes, harms=("shape",)
                )

    def _fall_back(self, node: Node, run: Run) -> Gap:
        self.fallbacks.add(node)
        part = " in part" if node.name in run.layers else ""
        why = f"{FALLS_BACK}{part}, so it was not checked on TensorRT: {run.fallbacks[node.name]}"
        return Gap(Reason.LEFT_TO_FRAMEWORK, why)

    def _falls_back_in_program(self, node: Node) -> Gap | None:
        whole = self._whole
        falls_back = isinstance(whole, Run) and node.name in whole.fallbacks and node.name not in whole.layers
        return self._fall_back(node, whole) if falls_back and isinstance(whole, Run) else None

    def _size_makers(self, node: Node) -> list[str]:
        """The nodes that give it a number or, in turn, give those one."""
        tensors = {name for name, tensor in self.values.items() if tensor.shape or tensor.dtype.kind != "i"}
        makers = self.graph.closure(node.outputs, tensors).nodes
        return [maker.name for maker in makers if maker.op.startswith(("aten.sym_", "operator.", "torch.sym_"))]

    def _is_wrong_as_network(self, piece: Piece) -> bool:
        """Whether it is wrong before any kernel is chosen."""
        run = self.runner.alone(piece, self.comparator.values, build=False, gpu=False)
        return isinstance(run, Failure) or not self.comparator.compare(piece, run).agrees


def _after_wrong_sizes(makers: Collection[str], guilty: Collection[Node]) -> Gap | None:
    culprit = next((node.name for node in in_order(guilty) if node.name in makers), "")
    return Gap(Reason.HIDDEN_BY_ERROR, f"its sizes come from {culprit}, which is at fault") if culprit else None
