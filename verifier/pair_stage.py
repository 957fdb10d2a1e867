"""Checks a derived graph against its source: untouched, then region by region, then in groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from opblame.converters.runtimes import SPECS, Failure, Run
from opblame.converters.tensors import Values
from opblame.verifier import floats
from opblame.verifier.book import Gap, Page
from opblame.verifier.compare import Difference, relative_noise
from opblame.verifier.culprits import culprits, principals
from opblame.verifier.faults import Evidence, Fault, describe_failure
from opblame.verifier.graph import Node, Piece, in_order
from opblame.verifier.link import Link
from opblame.verifier.matching import Skeleton
from opblame.verifier.options import Options
from opblame.verifier.outputs import judge_outputs, record_outputs, sets_tolerance
from opblame.verifier.panel import Panel
from opblame.verifier.regions import Regions
from opblame.verifier.runner import has_all
from opblame.verifier.scales import has_overflowed, is_all_nan
from opblame.verifier.search import OUT_OF_TIME, Budget, Joiner, Search
from opblame.verifier.workspace import Workspace

ERROR_DB = 6
"""At this ratio of signal to noise, the noise is half as large as the signal."""
WARNING_DB = 14
BEST_DB = 150.0
STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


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

    def check(self, source: Values, source_panel: Panel | None, panel: Panel, page: Page) -> Regions:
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
        _Check(self, regions, page, source_panel).run()
        return regions

    def _record_origins(self, regions: Regions) -> None:
        for piece in regions.pieces:
            if any(node not in self.origins for node in piece.nodes):
                nodes = regions.source_nodes(piece)
                by_name = {node.name: (node,) for node in nodes}
                others = principals(regions, piece, nodes) if len(nodes) > 1 else nodes
                for node in piece.nodes:
                    same_op = tuple(other for other in nodes if other.op == node.op)
                    self.origins.setdefault(node, by_name.get(node.name) or (same_op if len(same_op) == 1 else others))


@dataclass
class _Check:
    stage: PairStage
    regions: Regions
    page: Page
    source_panel: Panel | None
    settled: list[Piece] = field(default_factory=list)
    losses: list[Fault] = field(default_factory=list)
    """What the lower precision itself causes. It is an error only if it reaches the outputs."""

    def run(self) -> None:
        link, regions = self.stage.link, self.regions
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
        self._judge_whole()

    def _accept(self, piece: Piece, nodes: Sequence[Node]) -> None:
        regions = self.regions
        if reason := regions.scales.why_open(piece):
            self.page.miss(nodes, reason, Gap.HARMLESS)
            return
        if all(is_all_nan(regions.expected[name]) for name in piece.outputs):
            self.page.miss(nodes, "the reference gives only NaN for it; try other inputs", Gap.UNLESS_CHECKED)
        elif regions.is_quantised(piece):
            self._rate(piece, nodes)
        else:
            self.page.measure(nodes, regions.difference(piece))
        self.settled.append(piece)

    def _rate(self, piece: Piece, nodes: Sequence[Node]) -> None:
        regions, outcome = self.regions, self.regions.outcomes[piece]
        assert isinstance(outcome, Run)
        self.page.measure(nodes, replace(regions.difference(piece), allowed=None))
        if self.page.probe:  # A quantiser is only meant for the range that it was calibrated on.
            return
        db = _decibels(regions.expected, outcome.outputs, piece.outputs)
        named = principals(regions, piece, nodes)
        for node in named:
            self.page.book.noise_db[node] = min(db, self.page.book.noise_db.get(node, db))
        if db < WARNING_DB:
            message = f"Quantising it leaves a signal to noise ratio of only {db:.1f} dB"
            fault = self._fault(piece, named, Difference(math.inf, message=message))
            self.page.faults.append(
                replace(
                    fault,
                    stage="precision",
                    severity="error" if db < ERROR_DB else "warning",
                    topic="" if db < ERROR_DB else "noisy",
                )
            )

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
        fault = self._fault(piece, culprits(regions, piece), difference)
        self.page.measure([node for node in nodes if node not in fault.nodes], Difference(0))
        self.page.measure(fault.nodes, difference)
        (self.losses if self._is_loss(piece, fault) else self.page.faults).append(fault)

    def _is_loss(self, piece: Piece, fault: Fault) -> bool:
        """Whether the lower precision is the cause, and not a mistake in converting. If so, reword the fault."""
        regions, outcome = self.regions, self.regions.outcomes.get(piece)
        if not self.stage.link.rounded or fault.kind not in ("values", "nan") or not isinstance(outcome, Run):
            return False
        overflows = any(has_overflowed(tensor) for tensor in outcome.outputs.values() if floats.is_half(tensor.dtype))
        too_large = any(map(regions.exceeds, piece.outputs))
        rounding = replace(regions.scales, noise_limit=math.inf)
        is_sure = self.stage.link.stage == "precision" or overflows or too_large
        if not (is_sure or rounding.weigh(piece, regions.expected, outcome.outputs, regions.source_ops(piece)).agrees):
            return False
        cause = "It overflows" if too_large or (overflows and fault.worst and fault.worst.actual != "nan") else ""
        cause = cause or ("It makes a NaN or an infinity" if fault.kind == "nan" else "It loses its accuracy")
        fault.stage, fault.message = "precision", f"{cause} in the lower precision: {fault.message}"
        return True

    def _fault(self, piece: Piece, nodes: tuple[Node, ...], difference: Difference) -> Fault:
        regions, link = self.regions, self.stage.link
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

    def _judge_whole(self) -> None:
        link, regions, page, options = self.stage.link, self.regions, self.page, self.stage.options
        panel = regions.panel
        made_up = panel.graph.descendants(panel.trace.refusals) | {*panel.trace.refusals}
        names = [
            n
            for n in link.outputs
            if n in regions.expected and n in panel.values and panel.graph.producer.get(n) not in made_up
        ]
        whole = link.derived.closure(names, ())
        scales = replace(regions.scales, feeds=panel.values, noise=replace(regions.scales.noise, shapes=panel.values))
        if link.quantised and not sets_tolerance(options):
            self._judge_quantised(whole)
            return
        also = tuple(node.op for node in link.source.nodes)
        difference = judge_outputs(page, options, scales, whole, regions.expected, panel.values, also, link.outputs)
        for fault in self.losses:
            if difference.agrees:
                fault = replace(
                    fault,
                    severity="warning",
                    topic="harmless loss",
                    message=f"{fault.message}; the outputs are not affected",
                )
            page.faults.append(fault)
        if difference.agrees and len(names) == len(link.outputs) and not scales.why_open(whole):
            page.tolerated = sets_tolerance(options)
        elif not (link.quantised or self._search()) and not difference.agrees and not page.has_error:
            tight = sets_tolerance(options)
            if tight or (len(self.settled) == len(regions.pieces) and not self._known()):
                why = (
                    "beyond the tolerance that you set"
                    if tight
                    else "wrong, though no part of the model is wrong when cut out"
                )
                page.faults.append(
                    self._fault(whole, (), replace(difference, message=f"An output is {why}: {difference.message}"))
                )
        elif link.quantised and not difference.agrees:
            page.faults.append(
                self._fault(
                    whole,
                    (),
                    replace(
                        difference, message=f"An output is beyond the tolerance that you set: {difference.message}"
                    ),
                )
            )

    def _judge_quantised(self, whole: Piece) -> None:
        regions, page, link = self.regions, self.page, self.stage.link
        actual = regions.panel.values
        comparable = [name for name in whole.outputs if actual[name].shape == regions.expected[name].shape]
        db = _decibels(regions.expected, actual, [name for name in comparable if floats.is_float(actual[name].dtype)])
        page.faults += self.losses
        if page.probe:
            return
        record_outputs(
            page,
            {name: db >= ERROR_DB and name in comparable for name in whole.outputs},
            regions.expected,
            actual,
            link.outputs,
        )
        page.book.notes.append(f"On {page.sample}, the quantised outputs have a signal to noise ratio of {db:.1f} dB.")
        if db < WARNING_DB and not page.has_error:
            noisiest = sorted(page.book.noise_db, key=page.book.noise_db.__getitem__)[:1]
            message = (
                f"The outputs' signal to noise ratio is only {db:.1f} dB, and quantising this op adds the most noise"
            )
            fault = self._fault(whole, tuple(noisiest), Difference(math.inf, message=message))
            page.faults.append(
                replace(fault, stage="precision", severity="error" if db < ERROR_DB else "warning", derived=())
            )

    def _known(self) -> set[Node]:
        return self.page.book.blamed(errors_only=not self.page.probe)

    def _search(self) -> bool:
        regions, known = self.regions, self._known()

        def test(piece: Piece) -> Difference | None:
            outcome = regions.panel.runners[0].run_piece(piece, regions.feeds)
            if not has_all(outcome, piece):
                return None
            difference = regions.weigh(piece, outcome.outputs)
            if difference.agrees:
                return None
            regions.outcomes[piece] = outcome
            return difference

        search = Search(Joiner(self.stage.link.derived, regions.pieces), test, self.stage.budget)
        found = False
        for group in search.groups([p for p in self.settled if p.nodes and known.isdisjoint(regions.source_nodes(p))]):
            found = True
            among = in_order(node for unit in group.units for node in regions.source_nodes(unit))
            message = (
                f"Each is right alone, but together: {group.symptom.message}{'' if group.smallest else OUT_OF_TIME}"
            )
            fault = self._fault(
                group.piece, principals(regions, group.piece, among), replace(group.symptom, message=message)
            )
            self._is_loss(group.piece, fault)
            self.page.faults.append(replace(fault, among=among))
        if search.unfinished:
            self.page.not_checked("the time for searching ran out, so more faults may remain (--search-seconds)")
        return found


def _decibels(expected: Values, actual: Values, names: Sequence[str]) -> float:
    noise = max((relative_noise(expected[name], actual[name]) for name in names), default=0)
    return round(max(-BEST_DB, min(BEST_DB, -20 * math.log10(noise))), 1) if noise else BEST_DB
