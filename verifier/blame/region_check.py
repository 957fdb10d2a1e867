"""Judges each region of a derived graph against the source's nodes that it stands for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from opblame.converters.process.runtime import Failure, Run
from opblame.converters.specs import SPECS
from opblame.verifier.blame.culprits import culprits
from opblame.verifier.blame.regions import Regions
from opblame.verifier.execution.runner import has_all
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Node, Piece, in_order
from opblame.verifier.judging.comparator import has_overflowed, is_all_nan
from opblame.verifier.judging.references import Panel
from opblame.verifier.numerics.compare import Difference
from opblame.verifier.results.findings import Evidence, Fault, describe_failure
from opblame.verifier.results.target_results import Gap, Page

STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


@dataclass
class RegionCheck:
    regions: Regions
    page: Page
    source_panel: Panel | None
    settled: list[Piece] = field(default_factory=list)
    open: list[Piece] = field(default_factory=list)
    """The regions that may rightly give other values than the source."""
    losses: list[Fault] = field(default_factory=list)
    """What the lower precision itself causes. It is an error only if it reaches the outputs."""

    def run(self) -> None:
        link, regions = self.regions.link, self.regions
        overruled: dict[Node, str] = {}
        for piece in regions.pieces:
            nodes = regions.source_nodes(piece)
            if self.source_panel and (made_up := [node for node in nodes if node in self.source_panel.trace.refusals]):
                self.page.miss(nodes, self.source_panel.trace.why_stuck(made_up[0]))
            elif regions.is_spoilt(piece):
                self.page.miss(nodes, "its input does not fit the lower precision", Gap.HARMLESS)
            elif regions.difference(piece).agrees:
                self._accept(piece, nodes)
            elif judge := self._judge_for(piece):
                overruled |= dict.fromkeys(piece.nodes, judge)
                self.page.measure(nodes, Difference(0))
            else:
                self._accuse(piece, nodes)
            for name in piece.outputs:
                self.page.spread(nodes[-1:], regions.expected[name], regions.panel.values.get(name))
        if overruled:
            regions.panel.overrule(overruled)
        if not self.source_panel:
            regions.panel.vouched |= {*overruled, *(node for piece in self.settled for node in piece.nodes)}
        covered = {node for piece in regions.pieces for node in regions.source_nodes(piece)}
        if untraced := [
            node for node in link.source.live - covered if not regions.source.keys() >= set(node.outputs[:1])
        ]:
            self.page.miss(in_order(untraced), "the reference could not compute it", Gap.UNLESS_CHECKED)

    def _accept(self, piece: Piece, nodes: Sequence[Node]) -> None:
        regions = self.regions
        if reason := regions.scales_for(piece).why_open(piece):
            self.page.miss(nodes, reason, Gap.HARMLESS)
            self.open.append(piece)
            return
        if all(is_all_nan(regions.expected[name]) for name in piece.outputs):
            self.page.miss(nodes, "the reference gives only NaN for it; try other inputs", Gap.UNLESS_CHECKED)
        elif regions.is_quantised(piece):
            self.page.measure(nodes, replace(regions.difference(piece), allowed=None))
        else:
            self.page.measure(nodes, regions.difference(piece))
        (self.open if regions.difference(piece).permitted else self.settled).append(piece)

    def _judge_for(self, piece: Piece) -> str:
        """A reference that gets from the piece what the source gives, unless more get something else."""
        regions = self.regions
        if not piece.nodes or isinstance(regions.outcomes[piece], Failure):
            return ""
        backers: list[str] = []
        against = 1
        for runner in regions.panel.runners:
            if runner.runtime.spec.name != regions.by[piece] and against < 2 and not backers:
                outcome = runner.run_piece(piece, regions.feeds)
                if has_all(outcome, piece):
                    if regions.weigh(piece, outcome.outputs).agrees:
                        backers.append(runner.runtime.spec.name)
                    else:
                        against += 1
        # A reference that ignores an attribute also passes a conversion that has that attribute wrong.
        if backers and self.source_panel and not self._source_is_confirmed(piece, backers[0]):
            return ""
        return backers[0] if backers else ""

    def _source_is_confirmed(self, piece: Piece, judge: str) -> bool:
        assert self.source_panel
        nodes = set(self.regions.source_nodes(piece))
        units = [unit for unit in self.source_panel.units if unit.nodes[-1] in nodes]
        self.source_panel.consult(units)
        ours, theirs = ({node.op for node in side} for side in (piece.nodes, nodes))
        return ours != theirs and all(
            self.source_panel.answer(unit, judge) is self.source_panel.values for unit in units
        )

    def _accuse(self, piece: Piece, nodes: Sequence[Node]) -> None:
        regions, outcome = self.regions, self.regions.outcomes[piece]
        difference = regions.difference(piece)
        if isinstance(outcome, Failure):
            if custom := next((node for node in piece.nodes if node.proto.domain not in STANDARD_DOMAINS), None):
                self.page.miss(nodes, f"no reference can compute the {custom.op} that it became")
                return
            title = SPECS[regions.panel.runners[0].runtime.spec.name].title
            difference = replace(
                difference, message=f"No reference can run what it became. {describe_failure(title, outcome)}"
            )
        fault = self.fault(piece, culprits(regions, piece) or tuple(regions.made_random(piece)), difference)
        self.page.measure([node for node in nodes if node not in fault.nodes], Difference(0))
        self.page.measure(fault.nodes, difference)
        (self.losses if self.is_loss(piece, fault) else self.page.faults).append(fault)

    def is_loss(self, piece: Piece, fault: Fault) -> bool:
        """Whether the lower precision is the cause, and not a mistake in converting. If so, reword the fault."""
        regions, outcome = self.regions, self.regions.outcomes.get(piece)
        if not self.regions.link.rounded or fault.kind not in ("values", "nan") or not isinstance(outcome, Run):
            return False
        if regions.made_random(piece):
            return False
        overflows = any(has_overflowed(tensor) for tensor in outcome.outputs.values() if floats.is_half(tensor.dtype))
        too_large = any(map(regions.exceeds, piece.outputs))
        rounding = replace(regions.scales, noise_limit=math.inf)
        is_sure = self.regions.link.stage == "precision" or overflows or too_large
        if not (is_sure or rounding.weigh(piece, regions.expected, outcome.outputs, regions.source_ops(piece)).agrees):
            return False
        cause = "It overflows" if too_large or (overflows and fault.worst and fault.worst.actual != "nan") else ""
        cause = cause or ("It makes a NaN or an infinity" if fault.kind == "nan" else "It loses its accuracy")
        fault.stage, fault.message = "precision", f"{cause} in the lower precision: {fault.message}"
        return True

    def fault(self, piece: Piece, nodes: tuple[Node, ...], difference: Difference) -> Fault:
        regions, link = self.regions, self.regions.link
        expected = {name: regions.expected[name] for name in piece.outputs}
        also = regions.source_ops(piece)
        tolerances = {
            name: regions.scales.tolerance(piece, name, tensor.dtype, also) for name, tensor in expected.items()
        }
        runner = next(
            (r for r in regions.panel.runners if r.runtime.spec.name == regions.by.get(piece)), regions.panel.runners[0]
        )
        feeds = {name: regions.fed[name] for name in piece.inputs if name in regions.fed}
        evidence = Evidence(runner, piece, feeds, expected, tolerances, untouched=not piece.nodes)
        if not piece.nodes:
            evidence = replace(evidence, feeds=regions.panel.feeds)
        fault = Fault(
            "error", link.stage, difference.kind, nodes, difference.message, difference.worst, evidence, piece.nodes
        )
        if link.stage == "export":
            fault.eager, fault.among = regions.source, regions.source_nodes(piece)
        return fault
