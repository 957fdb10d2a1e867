"""What the steps of `localise` have learnt of one subject so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from opblame.converters.backend import Array
from opblame.converters.process.runtime import Outcome, Run
from opblame.converters.process.tensors import Tensor
from opblame.verifier.blame.joining import Joiner
from opblame.verifier.blame.search import Budget
from opblame.verifier.blame.subject import Subject
from opblame.verifier.graph.structure import Node, Piece
from opblame.verifier.judging.ambiguity import Masks
from opblame.verifier.numerics.compare import Difference
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.obligations import Proof
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema.reasons import Gap, Reason
from opblame.verifier.schema.report import Activity


@dataclass(frozen=True, eq=False)
class Deviation:
    """Units that give other values than expected, and the finding that says so."""

    units: tuple[Piece, ...]
    finding: Finding


@dataclass
class Inquiry:
    subject: Subject
    budget: Budget
    known: Sequence[Finding]
    on_step: Callable[[Activity], None] = lambda _: None
    results: SampleResults = field(default_factory=SampleResults)
    proofs: dict[Piece, Proof] = field(default_factory=dict)
    """For each unit."""
    settled: set[Piece] = field(default_factory=set)
    """The units that are right alone. Only they can be part of a group."""
    deviations: list[Deviation] = field(default_factory=list)
    masks: dict[str, Array | None] = field(default_factory=dict)
    """The elements of units' results that have more than one right answer."""
    unknown: set[Node] = field(default_factory=set)
    """The nodes whose right results nobody knows, so that nothing behind them can be compared."""
    rest_doubt: Gap | None = None
    """Why the settled units were not shown to be right together, once that was tried."""
    right_apart: dict[str, tuple[Tensor, Difference]] = field(default_factory=dict)
    """The model's outputs that a part of it gave rightly."""
    wrong_outputs: set[str] = field(default_factory=set)
    within_tolerance: bool = False
    """The user has set one, and all outputs keep to it."""
    is_closed: bool = False

    @cached_property
    def whole(self) -> Outcome:
        return self.subject.whole()

    @property
    def builds(self) -> bool:
        """Then an op that is refused alone is only refused for being cut out."""
        return isinstance(self.whole, Run) and not self.subject.composed

    @cached_property
    def units(self) -> Sequence[Piece]:
        return self.subject.units()

    @cached_property
    def spread_masks(self) -> Masks:
        """The open elements of every tensor, once the units have been checked."""
        ambiguity, nodes = self.subject.ambiguity, self.subject.graph.nodes
        return ambiguity.spread(nodes, self.masks if self.units else ambiguity.seeds(nodes))

    @cached_property
    def joiner(self) -> Joiner:
        return Joiner(self.subject.graph, self.units)

    @property
    def errors(self) -> list[Finding]:
        """On a probe, any earlier finding accounts for what is wrong behind it."""
        return [*self.known, *self.results.errors]

    @property
    def guilty(self) -> set[Node]:
        return {node for finding in self.errors for node in finding.nodes}

    def report(self, finding: Finding, units: Sequence[Piece] = ()) -> None:
        self.results.findings.append(finding)
        if units:
            self.deviations.append(Deviation(tuple(units), finding))

    def sure(self) -> list[Finding]:
        """A finding on an export, or on a node with bodies, may yet be narrowed."""
        errors = [] if self.subject.probe else self.results.errors
        named = (each for each in errors if each.stage != "export" and not any(node.bodies for node in each.nodes))
        return list(filter(self._is_confirmed, named))

    def cut_short(self) -> SampleResults:
        """Only what was measured is kept. Every other proof may rest on a step that was not taken."""
        if self.subject.probe:
            return SampleResults()
        if not self.is_closed:
            self.close()
        results = self.results
        findings = [
            each if each.caveat or self._is_confirmed(each) else each.unconfirmed() for each in results.findings
        ]
        if self.wrong_outputs and not self.errors and not any(each.is_unconfirmed for each in findings):
            names = ", ".join(sorted(self.subject.outputs.get(name, name) for name in self.wrong_outputs)[:3])
            message = f"Each op is right alone, but the output {names} differs"
            findings += [] if results.outputs else [Finding("execute", "values", (), message).unconfirmed()]
        return replace(results, findings=findings, proofs=[each for each in results.proofs if each[1].difference])

    def _is_confirmed(self, error: Finding) -> bool:
        """The outputs decide whether the user's tolerance covers wrong values."""
        may_be_tolerated = self.subject.tolerance and error.kind in ("values", "nan") and not self.results.outputs
        return bool(error.nodes) and not may_be_tolerated

    def is_error(self, finding: Finding) -> bool:
        return finding.severity == "error" or finding in self.known

    def fates(self) -> dict[Node, Proof]:
        """The proof of each unit, by the nodes on either side of it."""
        return {n: proof for unit, proof in self.proofs.items() for n in (*unit.nodes, *self.subject.nodes(unit))}

    def close(self) -> None:
        """Turn the units' proofs into those of the nodes that they answer for."""
        subject, self.is_closed = self.subject, True
        named = {node for finding in self.results.findings for node in finding.nodes}
        behind_wrong = set(subject.graph.closure(self.wrong_outputs, ()).nodes)
        for unit, proof in self.proofs.items():
            if proof.gap and proof.gap.reason == Reason.LEFT_TO_OUTPUTS and not behind_wrong.isdisjoint(unit.nodes):
                proof = Proof(gap=Gap(Reason.HIDDEN_BY_ERROR, proof.gap.detail))
            if proof.compares:
                self.results.cleared.update(unit.nodes)
            for node in subject.nodes(unit):
                own = proof
                if proof.compares and (gap := subject.reach.gap(node)):
                    own = Proof(gap=gap)
                elif proof.gap and proof.gap.reason == Reason.AT_FAULT and node not in named:
                    own = Proof(gap=proof.gap)
                self.results.proofs.append((node, own))
