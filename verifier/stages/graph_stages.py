"""The stages before any target: the export, the user's conversion and the lower precision."""

from collections.abc import Callable

from opblame.converters.process.tensors import Values
from opblame.verifier.blame.matching import Matcher, Skeleton
from opblame.verifier.graph.structure import Graph
from opblame.verifier.inputs import Sample
from opblame.verifier.judging.references import Panel
from opblame.verifier.results.report_builder import Ledger
from opblame.verifier.results.target_results import Book, Page
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.report import ONNX
from opblame.verifier.sources.conversion import Link, has_halves, name_hints
from opblame.verifier.sources.conversions import Chain, feeds_across, link_export
from opblame.verifier.stages import remedies
from opblame.verifier.stages.overflow import check_overflows
from opblame.verifier.stages.pair_stage import PairStage

Progress = Callable[[str], None]


class GraphStages:
    def __init__(self, chain: Chain, ledger: Ledger, options: Options, progress: Progress) -> None:
        self.chain, self.space, self.options, self.progress = chain, chain.space, options, progress
        self.stages = [PairStage(self.space, link, options, ledger.origins) for link in chain.links]
        self.given_in_half = not chain.program and has_halves(chain.model)
        has_stage = chain.links or chain.faults or self.given_in_half or chain.not_checked
        self.book = ledger.book(ONNX) if has_stage else None
        if self.book:
            self.book.faults += chain.faults
            self.book.not_checked += chain.not_checked
        self._unoptimised: PairStage | None = None

    def panel(self, graph: Graph, feeds: Values, probe: bool) -> Panel:
        return Panel(self.space, graph, feeds, probe, self.options.precision == "tf32")

    def check(self, draw: Sample, values: Values, feeds: dict[Graph, Values], panels: dict[Graph, Panel]) -> bool:
        """`values` are the model's tensors. Adds a panel for each derived graph. True if an error was found."""
        chain, probe = self.chain, draw.origin == "probe"
        if not self.book:
            return False
        for fault in chain.faults:
            fault.eager = fault.eager or (values if fault.stage == "export" else None)
        page = Page(self.book, draw.name, probe)
        if self.given_in_half:
            check_overflows(panels[chain.model], page)
        found = page.has_error
        page.close()
        for stage in self.stages:
            link, page = stage.link, Page(self.book, draw.name, probe)
            self.progress(f"Checking the {link.stage} stage on {draw.name}")
            panel = panels[link.derived] = panels.get(link.derived) or self.panel(
                link.derived, feeds[link.derived], probe
            )
            source = panels.get(link.source)
            if chain.bridge and not source:
                link.hints |= self._hints_across(chain.bridge, link, values, panel)
                chain.bridge = None
            stage.check(source.values if source else values, source, panel, page)
            if link.stage == "export":
                self._try_unoptimised(page, values)
            elif link.stage == "precision" and source and not link.tf32 and not probe:
                self._try_keeping(page, link, source.values)
            found |= page.has_error
            page.close()
        return found

    def _hints_across(self, bridge: Link, link: Link, values: Values, panel: Panel) -> dict[str, str]:
        """A program has no structure in common with an ONNX graph, but its export does."""
        if not values.keys() >= set(bridge.inputs.values()):
            return {}
        ours = self.panel(bridge.derived, feeds_across(self.space, bridge, values), probe=False).values
        to_ours = {tensor: name for name, tensor in (bridge.inputs | bridge.outputs).items() if name in ours}
        fixed = {name: to_ours[tensor] for name, tensor in (link.inputs | link.outputs).items() if tensor in to_ours}
        source, derived = (Skeleton(graph, self.space.folder) for graph in (bridge.derived, link.derived))
        matcher = Matcher(source, derived, ours, link.closeness, fixed)
        # An exporter names a tensor after the op that it stands for. Its other names are only counted, so may mislead.
        same = {name: name for name in link.derived.producer if name in bridge.hints}
        matcher.match(panel.values, same or name_hints(bridge.derived, link.derived), list(link.derived.producer))
        anchors = {name: twin for name, twin in matcher.anchors.items() if twin not in same or name in same}
        anchors |= {name: name for name in same if anchors.get(name) not in bridge.hints}
        return {name: bridge.hints[twin] for name, twin in anchors.items() if twin in bridge.hints}

    def _try_unoptimised(self, page: Page, values: Values) -> None:
        """The exporter's optimiser has faults of its own, and it blurs which node another fault comes from."""
        known = page.known
        faults = [fault for fault in page.faults if fault.nodes and not known.issuperset(fault.nodes)]
        program = self.chain.program
        if not (faults and program and program.unoptimised):
            return
        if not self._unoptimised and (link := link_export(self.space, program, optimize=False)[0]):
            self._unoptimised = PairStage(self.space, link, self.options)
        if not ((stage := self._unoptimised) and values.keys() >= set(stage.link.inputs.values())):
            return
        trial = Page(Book(ONNX), page.sample, page.probe)
        stage.check(
            values,
            None,
            self.panel(stage.link.derived, feeds_across(self.space, stage.link, values), page.probe),
            trial,
        )
        for fault in faults:
            again = [other for other in trial.faults if not other.nodes or set(other.nodes) & set(fault.among)]
            if not again:
                fault.remedy = program.unoptimised
            elif len(again) == 1 and again[0].nodes and set(again[0].nodes) < set(fault.among):
                fault.nodes = min(again[0].nodes, fault.nodes, key=len)

    def _try_keeping(self, page: Page, link: Link, values: Values) -> None:
        known = page.book.blamed(errors_only=True)
        faults = [fault for fault in page.faults if fault.severity == "error"]
        if any(not known.issuperset(fault.nodes) for fault in faults):
            blamed = [node for fault in faults for node in fault.nodes]
            kept = remedies.nodes_to_keep(self.space, link.source, self.options.precision, values, blamed)
            for fault in faults if kept else ():
                fault.remedy = f"keep these ONNX nodes in float32: {', '.join(node.name for node in kept)}"
