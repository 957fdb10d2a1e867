"""Checks a derived graph against its source: untouched, then region by region, then in groups."""

from dataclasses import dataclass, field, replace

from opblame.converters.process.tensors import Values
from opblame.verifier.blame.culprits import culprits, principals
from opblame.verifier.blame.matching import Skeleton
from opblame.verifier.blame.outputs import judge_outputs, sets_tolerance, unexplained
from opblame.verifier.blame.region_check import RegionCheck
from opblame.verifier.blame.regions import Regions
from opblame.verifier.blame.search import OUT_OF_TIME, UNFINISHED, Budget, Joiner, Search
from opblame.verifier.execution.runner import has_all
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.structure import Node, Piece, in_order
from opblame.verifier.judging.references import Panel
from opblame.verifier.numerics.compare import Difference
from opblame.verifier.results.target_results import Page
from opblame.verifier.schema.options import Options
from opblame.verifier.sources.conversion import Link
from opblame.verifier.stages.quantisation import judge_quantised


@dataclass
class PairStage:
    space: Workspace
    link: Link
    options: Options
    origins: dict[Node, tuple[Node, ...]] = field(default_factory=dict)
    """Filled in with the source nodes of each derived node."""

    def __post_init__(self) -> None:
        self.budget = Budget(self.options.search_seconds)
        self.skeletons = Skeleton(self.link.source, self.space.folder), Skeleton(self.link.derived, self.space.folder)
        self.origins |= self.link.origins
        self._anchors: dict[str, str] = {}

    def check(self, source: Values, source_panel: Panel | None, panel: Panel, page: Page) -> None:
        """`source_panel` is None where the source is a framework, whose word is final."""
        while True:
            regions = Regions(self.link, self.skeletons, source, panel, self._anchors | self.link.hints)
            failing = [
                piece for piece in regions.pieces if not (regions.is_spoilt(piece) or regions.difference(piece).agrees)
            ]
            suspects = [node for piece in failing for node in regions.source_nodes(piece)]
            if not (source_panel and suspects and source_panel.audit(suspects)):
                break
            source = source_panel.values
        if not page.probe:
            self._anchors = dict(regions.anchors)
            self._record_origins(regions)
        check = RegionCheck(regions, page, source_panel)
        check.run()
        self._judge_whole(check)

    def _record_origins(self, regions: Regions) -> None:
        for piece in regions.pieces:
            if any(node not in self.origins for node in piece.nodes):
                nodes = regions.source_nodes(piece)
                by_name = {node.name: (node,) for node in nodes}
                others = principals(regions, piece, nodes) if len(nodes) > 1 else nodes
                for node in regions.made_random(piece):
                    self.origins.setdefault(node, culprits(regions, piece))
                for node in piece.nodes:
                    same_op = tuple(other for other in nodes if other.op == node.op)
                    self.origins.setdefault(node, by_name.get(node.name) or (same_op if len(same_op) == 1 else others))

    def _judge_whole(self, check: RegionCheck) -> None:
        link, regions, page, panel = self.link, check.regions, check.page, check.regions.panel
        made_up = panel.graph.tainted(
            [*panel.trace.refusals, *(node for piece in check.open for node in piece.nodes[-1:])]
        )
        if check.source_panel:
            unknown = link.source.tainted(check.source_panel.trace.refusals)
            made_up |= {name for name, twin in link.outputs.items() if twin in unknown}
        names = [
            name for name in link.outputs if name in regions.expected and name in panel.values and name not in made_up
        ]
        whole, tight = link.derived.closure(names, ()), sets_tolerance(self.options)
        if link.quantised:
            judge_quantised(check, whole, judge_outputs=not tight)
            if not tight:
                page.faults += check.losses
                return
        scales = replace(
            regions.scales, feeds=panel.values, noise=replace(regions.scales.noise, shapes=panel.values), latitude=False
        )
        also = tuple(node.op for node in link.source.nodes)
        difference = judge_outputs(
            page, self.options, scales, whole, regions.expected, panel.values, also, link.outputs
        )
        for fault in check.losses:
            harmless = {
                "severity": "warning",
                "topic": "harmless loss",
                "message": f"{fault.message}; no output shows it",
            }
            page.faults.append(replace(fault, **harmless) if difference.agrees else fault)  # type: ignore[arg-type]
        if difference.agrees and len(names) == len(link.outputs):
            page.tolerated = tight
            return
        if not link.quantised:
            self._search(check)
        all_right = len(check.settled) + len(check.open) == len(regions.pieces) and not page.known
        if not (difference.agrees or page.has_error) and (tight or all_right):
            page.faults.append(
                check.fault(whole, (), replace(difference, message=unexplained(difference, self.options)))
            )

    def _search(self, check: RegionCheck) -> None:
        regions, known = check.regions, check.page.known

        def test(piece: Piece) -> Difference | None:
            outcome = regions.panel.runners[0].run_piece(piece, regions.feeds)
            if not has_all(outcome, piece) or (difference := regions.weigh(piece, outcome.outputs)).agrees:
                return None
            regions.outcomes[piece] = outcome
            return difference

        search = Search(Joiner(self.link.derived, regions.pieces), test, self.budget)
        for group in search.groups([p for p in check.settled if p.nodes and known.isdisjoint(regions.source_nodes(p))]):
            among = in_order(node for unit in group.units for node in regions.source_nodes(unit))
            message = f"The parts are right alone, but together: {group.symptom.message}" + OUT_OF_TIME * (
                not group.smallest
            )
            fault = check.fault(
                group.piece, principals(regions, group.piece, among), replace(group.symptom, message=message)
            )
            check.is_loss(group.piece, fault)
            check.page.faults.append(replace(fault, among=among))
        if search.unfinished:
            check.page.not_checked(UNFINISHED)
