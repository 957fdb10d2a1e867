"""What one stage has shown of a target: on one sample, and over all of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

from opblame.converters.process.runtime import Outcome
from opblame.converters.process.tensors import Tensor
from opblame.verifier.graph.structure import Node, in_order
from opblame.verifier.numerics.compare import largest_error
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.obligations import About, Obligations, Proof
from opblame.verifier.schema.reasons import Caveat, Gap
from opblame.verifier.schema.report import Activity, Build, OutputResult


@dataclass
class SampleResults:
    findings: list[Finding] = field(default_factory=list)
    proofs: list[tuple[About, Proof]] = field(default_factory=list)
    obstacles: list[Gap] = field(default_factory=list)
    outputs: list[OutputResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """Clauses that hold for this sample only."""
    noise_db: dict[Node, float] = field(default_factory=dict)
    headroom: dict[Node, float] = field(default_factory=dict)
    cleared: set[Node] = field(default_factory=set)
    """The nodes that were run and gave the expected values."""
    taken: set[Node] = field(default_factory=set)
    """The nodes in bodies that were judged on values that the model does give them."""
    chaotic: set[str] = field(default_factory=set)
    """The outputs in which rounding alone has made an error as large as they are."""
    whole: Outcome | None = None
    """Of the untouched artifact."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]


class UnderWay(Protocol):
    """The search on a sample whose results have not been entered yet."""

    def sure(self) -> list[Finding]:
        """The errors that the rest of the search can't take back."""

    def cut_short(self) -> SampleResults:
        """What holds, though the search ends here."""


@dataclass
class TargetResults:
    name: str
    """Of the target. `onnx` has one of these for each stage."""
    obligations: Obligations = field(default_factory=Obligations)
    findings: list[Finding] = field(default_factory=list)
    outputs: list[OutputResult] = field(default_factory=list)
    accumulated: dict[Node, float] = field(default_factory=dict)
    noise_db: dict[Node, float] = field(default_factory=dict)
    headroom: dict[Node, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    builds: int = 0
    profiles: list[Build] = field(default_factory=list)
    taken: set[Node] = field(default_factory=set)
    chaotic: set[str] = field(default_factory=set)
    under_way: UnderWay | None = None
    on_step: Callable[[Activity], None] = lambda _: None
    """Called as its search goes on. It may raise Stopped."""

    def known(self, probe: bool) -> list[Finding]:
        """The findings of earlier samples, about whose nodes this one can tell nothing new."""
        return [finding for finding in self.findings if probe or finding.severity == "error"]

    def enter(self, results: SampleResults, sample: str, probe: bool) -> None:
        """A probe can only add warnings. So it settles no obligation, or a fault that it alone reached would pass."""
        self.under_way = None
        self.taken |= set() if probe else results.taken
        self.findings = list(filter(self._stands, self.findings))
        for finding in filter(self._stands, results.findings):
            finding = replace(finding, sample=sample)
            if probe:
                ops = () if finding.stage == "precision" else tuple(sorted({node.op for node in finding.nodes}))
                finding = replace(finding, caveat=Caveat.PROBE, topic=(finding.stage, ops))
            self._add(finding)
        if not probe:
            for about, proof in results.proofs:
                self.obligations.enter(about, proof)
            self.obligations.obstacles += results.obstacles
            self.outputs += results.outputs
            self.chaotic |= results.chaotic
            self.notes += [*results.notes, *(f"On {sample}, {remark}." for remark in results.remarks)]
            self.noise_db |= {node: min(db, self.noise_db.get(node, db)) for node, db in results.noise_db.items()}
            self.headroom |= {node: min(room, self.headroom.get(node, room)) for node, room in results.headroom.items()}

    def stop(self, sample: str, gap: Gap) -> None:
        """The run ends early, in the middle of this sample."""
        if self.under_way:
            self.enter(self.under_way.cut_short(), sample, probe=False)
        self.findings = [each.unconfirmed() if each.forced and not each.caveat else each for each in self.findings]
        self.obligations.obstacles.insert(0, gap)

    def spread(self, nodes: Iterable[Node], expected: Tensor, actual: Tensor | None) -> None:
        """Record the error of a tensor that was computed from the model's inputs, with nothing put right on the way."""
        if actual and actual.structure == expected.structure:
            error = largest_error(expected, actual)
            for node in nodes:
                self.accumulated[node] = max(error, self.accumulated.get(node, 0))

    def _stands(self, finding: Finding) -> bool:
        return not (finding.forced and self.taken.issuperset(finding.nodes))

    def _add(self, finding: Finding) -> None:
        """What another sample has shown is not added again, though an error replaces a warning."""
        for known in list(self.findings):
            if finding.topic is not None and (known.caveat, known.topic) == (finding.caveat, finding.topic):
                known.nodes = in_order((*known.nodes, *finding.nodes))
                known.forced &= finding.forced
                known.derived = in_order((*known.derived, *finding.derived))
                return
            if known.caveat and not finding.caveat:
                if set(known.nodes) <= set(finding.nodes) and (known.nodes or _repeats(finding, known)):
                    self.findings.remove(known)
            elif _repeats(finding, known):
                return
        self.findings.append(finding)


def _repeats(finding: Finding, known: Finding) -> bool:
    if not finding.nodes:
        return not known.nodes and known.kind == finding.kind
    # An op that is wrong alone is another fault than a group that it is part of. A waiver for one must not cover both.
    is_new_error = not finding.caveat and known.variant and not finding.variant
    return set(finding.nodes) <= set(known.nodes) and not is_new_error
