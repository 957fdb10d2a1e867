"""Turns the stages' results, which speak of derived graphs, into a report's rows, which speak of the user's model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from opblame.converters.process.tensors import Tensor
from opblame.verifier.graph.signatures import signature
from opblame.verifier.graph.structure import Graph, Node, in_order, with_inner
from opblame.verifier.numerics.compare import number_of
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.obligations import About, Branch, Obligation, Obligations, Output
from opblame.verifier.results.target_results import TargetResults
from opblame.verifier.results.verdict import verdict
from opblame.verifier.schema import report
from opblame.verifier.schema.reasons import Caveat, Gap, Reason
from opblame.verifier.schema.report import (
    ONNX,
    Activity,
    NotChecked,
    Number,
    OpResult,
    OutputResult,
    Status,
    TargetResult,
    Verdict,
)

NAMES_SHOWN = 3
NOTHING_COMPARED = Gap(Reason.NOT_EVALUATED, "no op has values that can be checked")
NOT_RUN = Gap(Reason.REJECTED, "no sample could be run")
CONSEQUENCES = (Reason.NOT_COMPARED, Reason.BEHIND_UNCHECKED)
"""These are only worth a line where nothing else says why the run is incomplete."""


@dataclass
class ReportBuilder:
    model: Graph
    stages: list[TargetResults] = field(default_factory=list)
    origins: dict[Node, tuple[Node, ...]] = field(default_factory=dict)
    """For a node of a derived graph, the nodes of the graph before it that it came from."""
    signatures: dict[Node, str] = field(default_factory=dict)
    on_step: Callable[[Activity, str], None] = lambda _, __: None
    """Called with the target, as the search of one of the stages goes on."""

    def __post_init__(self) -> None:
        self._nodes = list(with_inner(self.model.nodes))
        self._own = set(self._nodes)

    def add_stage(self, target: str, obligations: Obligations | None = None) -> TargetResults:
        self.stages.append(TargetResults(target, obligations or Obligations()))
        self.stages[-1].on_step = lambda activity: self.on_step(activity, target)
        return self.stages[-1]

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(stage.name for stage in self.stages))

    def stages_of(self, target: str) -> list[TargetResults]:
        return [stage for stage in self.stages if stage.name == target]

    def sign(self, values: Mapping[str, Tensor]) -> None:
        self.signatures = self.signatures or {node: signature(self.model, node, values) for node in self._nodes}

    def own(self, abouts: Iterable[About]) -> tuple[Node, ...]:
        """The user's nodes that these came from. Failing that, those that what holds them came from."""
        nodes = [
            about.node if isinstance(about, Branch) else about for about in abouts if not isinstance(about, Output)
        ]
        sources = {node: self.origins.get(node) or node.holders[-1:] for node in nodes if node not in self._own}
        return in_order(each for node in nodes for each in (self.own(sources[node]) if node in sources else (node,)))

    def findings(self) -> list[tuple[str, Finding]]:
        """Each with its target, errors first."""
        found = [(stage.name, finding) for stage in self.stages for finding in stage.findings]
        # That references dispute what a node became is beside the point once that is known to be wrong.
        wrong = set(self._blamed(self.stages_of(ONNX), errors_only=True))
        found = [
            (t, f)
            for t, f in found
            if f.caveat != Caveat.DISPUTED or not wrong.issuperset(self.own(f.nodes) or f.nodes)
        ]
        # Several nodes of a derived graph may stand for one of the user's. Errors of two stages are two faults.
        first: dict[object, tuple[str, Finding]] = {}
        stages: defaultdict[object, set[str]] = defaultdict(set)
        for target, finding in sorted(found, key=lambda each: each[1].severity != "error"):
            key = target, finding.kind, self.own(finding.nodes) or (finding.nodes, finding.message)
            if not stages[key] or (finding.severity == "error" and finding.stage not in stages[key]):
                first[key, finding.stage] = target, finding
                stages[key].add(finding.stage)
        return list(first.values())

    def finding(self, target: str, finding: Finding) -> report.Finding:
        nodes = self.own(finding.nodes)
        derived = [node for node in in_order(finding.nodes) if node not in self._own] or in_order(finding.derived)
        return report.Finding(
            severity=finding.severity,
            caveat=finding.caveat,
            target=target,
            stage=finding.stage,
            kind=finding.kind,
            nodes=[node.name for node in nodes],
            ops=[node.op for node in nodes],
            paths=[node.path for node in nodes],
            holders=[[report.Holder(path=each.path, op=each.op) for each in node.holders] for node in nodes],
            message=finding.message,
            cause=finding.cause,
            advice=finding.advice,
            waiver=finding.waiver,
            requirement=finding.requirement,
            sample=finding.sample,
            worst=finding.worst,
            onnx_nodes=[] if finding.stage == "precision" and self.model.is_onnx else [node.path for node in derived],
            layers=finding.layers,
            module=next((node.module for node in nodes if node.module), ""),
            source=next((node.source for node in nodes if node.source), ""),
            remedy=str(finding.remedy or ""),
            rewrite=finding.remedy,
        )

    def verdict(self) -> Verdict:
        """The worst of the targets'."""
        order: list[Verdict] = ["fail", "incomplete", "pass"]
        return min((self.result(target).verdict for target in self.targets), key=order.index, default="incomplete")

    def result(self, target: str) -> TargetResult:
        stages = self.stages_of(target)
        obligations = [stage.obligations for stage in stages]
        findings = [finding for stage in stages for finding in stage.findings]
        gaps = self._not_checked(obligations)
        if not gaps and verdict(obligations, findings) == "incomplete":
            gaps = [_entry(NOTHING_COMPARED)]
        return TargetResult(
            name=target,
            verdict=verdict(obligations, findings),
            builds=sum(stage.builds for stage in stages),
            not_checked=[gap.message for gap in gaps],
            gaps=gaps,
            notes=list(dict.fromkeys(note for stage in stages for note in stage.notes)),
            profiles=[profile for stage in stages for profile in stage.profiles],
        )

    def outputs(self, target: str) -> list[OutputResult]:
        """Each at its worst."""
        by_name = defaultdict(list)
        for row in (row for stage in self.stages_of(target) for row in stage.outputs):
            by_name[row.name].append(row)
        return [
            OutputResult(
                target=target,
                name=name,
                agrees=all(row.agrees for row in rows),
                atol_needed=_largest([row.atol_needed for row in rows]),
                rtol_needed=_largest([row.rtol_needed for row in rows]),
                zeros_pass=sorted({flag for row in rows for flag in row.zeros_pass}),
            )
            for name, rows in by_name.items()
        ]

    def obligations_by_node(self, target: str) -> dict[Node, list[Obligation]]:
        """For each of the user's nodes, those of all that it became, and those inside it that are open."""
        found = defaultdict(list)
        for stage in self.stages_of(target):
            for about, obligation in stage.obligations.each.items():
                for node in self.own([about]) if obligation.is_open or isinstance(about, Node) else ():
                    for each in (node, *(node.holders if obligation.is_open else ())):
                        found[each].append(obligation)
        return found

    def rows(self, target: str) -> list[OpResult]:
        stages, obligations = self.stages_of(target), self.obligations_by_node(target)
        guilty, doubted = (set(self._blamed(stages, errors_only)) for errors_only in (True, False))
        around = {holder for node in guilty for holder in node.holders}
        victims = around.union(
            *((node.body or self.model).descendants([node]) for node in guilty | around if node.body)
        )
        victims |= self.model.descendants(node for node in guilty | around if not node.body)
        noise = {own: db for stage in stages for node, db in stage.noise_db.items() for own in self.own([node])}
        rooms = sorted(
            ((room, node) for stage in stages for node, room in stage.headroom.items()), key=lambda each: -each[0]
        )
        headroom = {own: float(f"{room:.3g}") for room, node in rooms for own in self.own([node])}
        spread = {own: e for stage in stages for node, e in stage.accumulated.items() for own in self.own([node])}
        obstacle = next((gap for stage in stages for gap in stage.obligations.obstacles), None)
        rows = []
        for node in self._nodes:
            graph = node.body or self.model
            gap = _gap_of(obligations[node]) if node in obligations else Gap(Reason.FOLDED)
            if any(each not in (each.body or self.model).live for each in (node, *node.holders)):
                gap = Gap(Reason.UNUSED)
            elif node in around:
                gap = None
            elif gap and (gap.reason == Reason.NOT_COMPARED or not obligations):
                gap = obstacle or gap
            status: Status = "not_checked" if gap else "downstream" if node in victims else "agrees"
            if node in doubted:
                status, gap = "guilty" if node in guilty else "disputed", None
            measured = [each.worst for each in obligations.get(node, ()) if each.worst]
            worst = max(measured, key=lambda difference: difference.score, default=None)
            rows.append(
                OpResult(
                    target=target,
                    node=node.name,
                    path=node.path,
                    holder=node.body.holder.path if node.body else "",
                    op=node.op,
                    status=status,
                    error=number_of(worst.error) if worst and worst.error is not None else None,
                    allowed=worst.allowed if worst else None,
                    accumulated=number_of(spread[node]) if node in spread else None,
                    noise_db=noise.get(node),
                    headroom=headroom.get(node),
                    reason=str(gap or ""),
                    reason_code=gap.reason if gap else None,
                    signature=self.signatures.get(node, ""),
                    arguments=node.arguments,
                    inputs=list(dict.fromkeys(p.path for name in node.inputs if (p := graph.producer.get(name)))),
                )
            )
        return rows

    def _blamed(self, stages: Iterable[TargetResults], errors_only: bool) -> tuple[Node, ...]:
        findings = (finding for stage in stages for finding in stage.known(probe=not errors_only))
        return self.own(node for finding in findings for node in finding.nodes)

    def _not_checked(self, stages: Sequence[Obligations]) -> list[NotChecked]:
        """Empty exactly where nothing is open, since the gate tells from it what a waived error leaves."""
        obstacles = list(dict.fromkeys(gap for stage in stages for gap in stage.obstacles))
        by_gap = defaultdict(list)
        for about, gap in (each for stage in stages for each in stage.open.items()):
            if gap not in obstacles:
                by_gap[gap].append(about)
        causes = {gap: abouts for gap, abouts in by_gap.items() if gap.reason not in CONSEQUENCES}
        if not (self.signatures or obstacles or causes) and by_gap:
            obstacles.append(NOT_RUN)
        listed = causes if causes or obstacles else by_gap
        return [*map(_entry, obstacles), *(self._open(gap, abouts) for gap, abouts in listed.items())]

    def _open(self, gap: Gap, abouts: list[About]) -> NotChecked:
        """A body stands for the nodes in it."""
        bodies = {(about.node, about.name) for about in abouts if isinstance(about, Branch)}
        inner = {n for holder, name in bodies for b in holder.bodies if b.name == name for n in with_inner(b.nodes)}
        names = []
        for about in abouts:
            if isinstance(about, Output):
                names.append(f"the output {about.name}")
            elif isinstance(about, Branch):
                place = self._names([about.node])[0]
                names += [] if about.node in inner else [f"the {about.name} of {place}"]
            elif about not in inner:
                names += self._names([about])
        entry = _entry(gap, list(dict.fromkeys(names)))
        entry.nodes = [node.path for node in self.own(about for about in abouts if about not in inner)]
        entry.outputs = list(dict.fromkeys(about.name for about in abouts if isinstance(about, Output)))
        return entry

    def _names(self, nodes: list[Node]) -> list[str]:
        return [node.path for node in self.own(nodes) or nodes]


def _entry(gap: Gap, names: Sequence[str] = ()) -> NotChecked:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    lead = f"{', '.join(names[:NAMES_SHOWN])}{more}: " if names else ""
    return NotChecked(reason=gap.reason, message=f"{lead}{gap}")


def _gap_of(obligations: Sequence[Obligation]) -> Gap | None:
    """None where values of the node were compared, and nothing of it is open or random."""
    unsettled = [
        each.gap for each in obligations if each.is_open or (each.gap.reason == Reason.RANDOM and not each.compared)
    ]
    if unsettled or not any(each.compared for each in obligations):
        return max(unsettled or [each.gap for each in obligations], key=lambda gap: gap.effect)
    return None


def _largest(numbers: list[Number | None]) -> Number | None:
    known = [number for number in numbers if number is not None]
    return max(known, key=float) if len(known) == len(numbers) else None
