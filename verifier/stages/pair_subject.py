"""A derived graph against its source: an export, a user's converted file, or a lower precision."""

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Tensor
from opblame.verifier.blame.culprits import culprits, principals
from opblame.verifier.blame.losses import LEAST_HEADROOM, as_source_lists, headroom, in_source_order, lost_before
from opblame.verifier.blame.regions import Regions
from opblame.verifier.blame.subject import STATIC, Comparison, Mismatch, Reach, Subject, Symptom
from opblame.verifier.blame.tables import wrong_tables
from opblame.verifier.execution.runner import has_all
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.declared import Declared
from opblame.verifier.graph.structure import Node, Piece, with_inner
from opblame.verifier.judging.ambiguity import Ambiguity, is_all_open
from opblame.verifier.judging.references import References
from opblame.verifier.judging.visits import Visit
from opblame.verifier.numerics.compare import Difference, Tolerance, has_overflowed
from opblame.verifier.results.findings import Evidence, Finding, Variant, describe_failure
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema.reasons import Caveat, Gap, Reason
from opblame.verifier.sources.conversion import Conversion
from opblame.verifier.stages.twins import Counterpart


@dataclass(eq=False)
class PairSubject(Subject):
    """The units are regions of the derived graph. The obligations, and so the blame, are on the source's nodes."""

    regions: Regions
    source: References | None
    """None for a framework."""
    tolerance: Tolerance | None = None
    enter: Callable[[Conversion, References, References, Tolerance | None], Subject] | None = None
    """Makes the subject of a body and what that became, from the references of both."""
    variants = (STATIC,)
    composed = True

    def __post_init__(self) -> None:
        regions = self.regions
        self.conversion, self.references = regions.conversion, regions.references
        self.graph, self.values, self.probe = self.conversion.derived, regions.expected, self.references.probe
        self.folder, self.title = regions.space.folder, self.references.runners[0].title
        self.ambiguity = Ambiguity(self.graph, regions.feeds, self.folder, self.references.runners[0])
        # A framework may not say which tensors are empty by construction. Its export does.
        any_empty = not self.source and not all(tensor.size for tensor in regions.expected.values())
        empty = Declared(self.graph).always_empty(regions.feeds) if any_empty else set()
        self.reach = Reach(
            self.conversion.source, regions.source, [regions.anchors[n] for n in empty & self.values.keys()]
        )

    @property
    def outputs(self) -> Mapping[str, str]:
        return self.conversion.outputs

    def whole(self) -> Outcome:
        trace = self.references.trace
        made_up = self.graph.tainted(trace.refusals)
        why = next((trace.why_stuck(node) for node in trace.refusals), "")
        return Run(
            {name: tensor for name, tensor in trace.values.items() if name not in made_up}, dict.fromkeys(made_up, why)
        )

    def units(self) -> Sequence[Piece]:
        return self.regions.pieces

    def nodes(self, piece: Piece) -> Sequence[Node]:
        return self.regions.source_nodes(piece)

    def unchecked(self) -> Mapping[Piece, Gap]:
        gaps, trace = {}, self.source.trace if self.source else None
        for piece in self.regions.pieces:
            if trace and (unknown := [node for node in self.nodes(piece) if node in trace.refusals]):
                gaps[piece] = Gap(Reason.NO_REFERENCE, trace.why_stuck(unknown[0]))
            elif self.regions.is_spoilt(piece):
                gaps[piece] = Gap(Reason.LEFT_TO_OUTPUTS, "its input does not fit the lower precision")
        return gaps

    def alone(self, pieces: Sequence[Piece]) -> Iterable[tuple[Piece, Outcome]]:
        return ((piece, self.regions.outcomes[piece]) for piece in pieces)

    def together(self, piece: Piece, variant: Variant, values: Mapping[str, Tensor]) -> Outcome:
        """By the first reference that can run it."""
        for runner in self.references.runners:
            if has_all(outcome := runner.run_piece(piece, self.regions.feeds), piece):
                return replace(outcome, outputs=self.regions.as_numbers(outcome.outputs))
        return outcome

    def compare(self, piece: Piece, run: Run) -> Comparison:
        regions = self.regions
        difference = (
            regions.difference(piece) if run is regions.outcomes.get(piece) else regions.compare(piece, run.outputs)
        )
        masks = regions.align(piece, run.outputs)[1]
        is_group = self.conversion.rounded and piece not in regions.outcomes
        if is_group and not difference.agrees and any(node.op == "NonMaxSuppression" for node in piece.nodes):
            return Comparison(difference, masks, Gap(Reason.LEFT_TO_OUTPUTS, "rounding may reorder its detections"))
        if difference.agrees and any(is_all_open(name, masks) for name in piece.outputs):
            source = self.conversion.source
            acting = [
                n for n in self.nodes(piece) if n.op not in ops.RESHAPING and not source.static.issuperset(n.outputs)
            ]
            parts = [Counterpart(regions, node, piece) for node in acting if node.bodies]
            is_changed = not all(part.differs_only_inside() for part in parts)
            if is_changed or len(principals(regions, piece, acting) if not source.is_onnx else acting) > 1:
                return Comparison(difference, masks, Gap(Reason.BESIDE_RANDOM))
        return Comparison(difference, masks)

    def compare_outputs(
        self, piece: Piece, run: Run, expected: Mapping[str, Tensor], patient: bool
    ) -> dict[str, Difference]:
        comparator, own = self.regions.comparator, self.references.values
        comparator = replace(comparator, feeds=own, noise=replace(comparator.noise, shapes=own))
        also = tuple(node.op for node in with_inner(self.conversion.source.nodes))
        actual = run.outputs
        if self.conversion.rounded:
            actual = as_source_lists(self.regions, in_source_order(self.regions, actual))
        return comparator.differences(piece, expected, actual, also, patient)

    def excuse(self, unit: Piece, outcome: Outcome, guilty: Collection[Node]) -> Gap | None:
        custom = next((node for node in unit.nodes if not node.is_standard), None)
        return Gap(Reason.NO_REFERENCE, f"no reference can compute the {custom.op} that it became") if custom else None

    def accuse(self, piece: Piece | None, symptom: Symptom, variant: Variant | None = None) -> Finding:
        regions = self.regions
        if isinstance(symptom, Failure):
            message = f"No reference can run what it became. {describe_failure(self.title, symptom)}"
            difference = Difference(math.inf, "crash", message=message)
        else:
            difference = symptom.difference
        if piece is None:
            return self.finding(self.whole_piece, (), difference)
        if variant:
            nodes = principals(regions, piece, self.nodes(piece))
        else:
            nodes = culprits(regions, piece) or tuple(regions.made_random(piece))
        finding = self.finding(piece, nodes, difference)
        is_alone = self.conversion.rounded and not variant and difference.kind != "nan"
        if is_alone and isinstance(symptom, Mismatch) and (makers := lost_before(regions, piece, symptom.run)):
            readers = ", ".join(f"{node.op} at {node.path}" for node in nodes)
            finding.message = f"Rounding its result loses what {readers} needs: {finding.message}"
            finding.nodes, finding.stage = makers, "precision"
            finding.caveat = finding.topic = Caveat.HARMLESS_LOSS
            finding.harms = ("values", "nan", "shape")
            return finding
        if not isinstance(symptom, Failure) and (cause := self._loss(piece, symptom.run, finding)):
            finding.stage, finding.message = "precision", f"{cause} in the lower precision: {finding.message}"
            if not variant:  # It is an error only if it reaches the outputs.
                finding.caveat = finding.topic = Caveat.HARMLESS_LOSS
                finding.harms = ("values", "nan")
        return finding

    def conclude(self, results: SampleResults) -> None:
        self._note_headroom(results)
        if self.conversion.stage == "convert" and not (self.probe or self.conversion.tables_compared):
            self.conversion.tables_compared = True
            for table in wrong_tables(self.regions):
                finding = Finding("convert", "values", (table.source,), table.message, derived=(table.derived,))
                results.findings.append(finding)

    def _note_headroom(self, results: SampleResults) -> None:
        """Warns where a tensor first comes near to overflowing."""
        regions, tight = self.regions, set[str]()
        for piece in (
            regions.pieces if self.conversion.rounded and not (self.probe or self.conversion.quantised) else ()
        ):
            if (room := headroom(regions, piece)) is None:
                continue
            nodes = principals(regions, piece, self.nodes(piece))
            results.headroom |= dict.fromkeys(nodes, room)
            if room < LEAST_HEADROOM:
                if room >= 1 and tight.isdisjoint(piece.inputs) and not self.graph.static.issuperset(piece.outputs):
                    message = f"Its results reach {1 / room:.1%} of what float16 holds, so other inputs may overflow it"
                    caveat = Caveat.HEADROOM
                    results.findings.append(Finding("precision", "values", nodes, message, caveat=caveat, topic=caveat))
                tight.update(piece.outputs)

    def branching(self) -> Iterable[tuple[Node, bool]]:
        """Where a branch has become one of the derived graph, that has obligations of its own."""
        source = self.regions.source
        for piece in self.regions.pieces if self.conversion.branching else ():
            for node in () if any(node.bodies for node in piece.nodes) else self.nodes(piece):
                if node in self.conversion.branching and node.condition in source:
                    yield node, bool(source[node.condition].array().all())

    def enclosing(self) -> Iterable[tuple[Node, References]]:
        """The derived graph's own too, unless they are searched with a source's."""
        parts = self._counterparts.values()
        searched = {part.twin for part in parts}.union(*(part.piece.nodes for part in parts if part.is_inlined))
        ours = [(node, self.references) for node in self.graph.nodes if node.bodies and node not in searched]
        return [*((n, self.source) for n in self.conversion.source.nodes if n.bodies and self.source), *ours]

    def inside(self, visit: Visit, references: References, refused: bool) -> Subject | None:
        part = self._counterparts.get(visit.body.holder)
        if not (self.enter and part and (pair := part.conversion_of(visit, references.feeds))):
            return None
        conversion, feeds = pair
        derived = references.of(conversion.derived, feeds)
        if derived.trace.refusals and not (refused or visit.taken):
            return None
        return self.enter(conversion, references, derived, None if visit.taken else self.tolerance)

    def lies_inside(self, holder: Node, charge: Finding) -> bool:
        return holder in self._counterparts and self._counterparts[holder].differs_only_inside()

    @property
    def whole_piece(self) -> Piece:
        return self.graph.closure([name for name in self.outputs if name in self.values], ())

    def finding(self, piece: Piece, nodes: tuple[Node, ...], difference: Difference) -> Finding:
        regions, runners = self.regions, self.references.runners
        expected = {name: (regions.fed if name in regions.grids else self.values)[name] for name in piece.outputs}
        also = regions.source_ops(piece)
        tolerances = regions.comparator.tolerances(piece, {name: each.dtype for name, each in expected.items()}, also)
        runner = next((r for r in runners if r.runtime.spec.name == regions.by.get(piece)), runners[0])
        fed = ChainMap(regions.fed, self.references.feeds)
        feeds = {name: fed[name] for name in piece.inputs if name in fed} if piece.nodes else self.references.feeds
        finding = Finding.of(self.conversion.stage, nodes, difference)
        finding.evidence = Evidence(runner, piece, feeds, expected, tolerances, untouched=not piece.nodes)
        finding.derived, finding.among = piece.nodes, regions.source_nodes(piece)
        finding.eager = regions.source if self.conversion.stage == "export" else None
        return finding

    def _loss(self, piece: Piece, run: Run, finding: Finding) -> str:
        """What the lower precision does, if that is the cause and not a mistake in converting."""
        regions = self.regions
        if not self.conversion.rounded or finding.kind not in ("values", "nan") or regions.made_random(piece):
            return ""
        overflows = any(has_overflowed(tensor) for tensor in run.outputs.values() if floats.is_half(tensor.dtype))
        too_large = any(map(regions.exceeds, piece.outputs))
        rounding = replace(regions.comparator, noise_limit=math.inf)
        is_sure = self.conversion.stage == "precision" or overflows or too_large
        if not (is_sure or rounding.compare(piece, self.values, run.outputs, regions.source_ops(piece)).agrees):
            return ""
        if too_large or (overflows and finding.worst and finding.worst.actual != "nan"):
            return "It overflows"
        return "It makes a NaN or an infinity" if finding.kind == "nan" else "It loses its accuracy"

    @cached_property
    def _counterparts(self) -> dict[Node, Counterpart]:
        """A node with several results may stand in several regions. One that is wrong comes first."""
        regions = self.regions
        any_bodies = self.source and any(node.bodies for node in self.conversion.source.nodes)
        pieces = sorted(regions.pieces if any_bodies else (), key=lambda each: not regions.difference(each).agrees)
        return {
            node: Counterpart(regions, node, piece) for piece in pieces for node in self.nodes(piece) if node.bodies
        }
