"""Gathers what became of each case in one part, as rows, findings and reproducers."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opblame.verifier.repro.reproducers import write_reproducer
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.obligations import Obligation
from opblame.verifier.schema import report
from opblame.verifier.schema.fingerprints import DIGITS
from opblame.verifier.schema.reasons import Effect, Gap, Reason
from opblame.verifier.schema.sweep import CaseResult, Outcome, SweepReport, SweptTarget, merge
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.sweep.cases import Label

PARTICULARS = re.compile(r"\S*\d\S*")
"""Sizes, types and numbered names, in which two refusals for one reason may differ."""


@dataclass(frozen=True)
class Judgement:
    outcome: Outcome
    detail: str = ""
    found: Finding | None = None
    is_gap: bool = False
    """It was not checked though it could have been, which rules out a pass."""


RIGHT = Judgement("right")
GRAVITY: tuple[Outcome, ...] = ("crashed", "wrong", "refused", "disputed")


def unchecked(gap: Gap) -> Judgement:
    """A case is one model on one sample, so what only another sample could settle is no shortcoming of the sweep."""
    return Judgement("not_checked", str(gap), is_gap=gap.effect == Effect.BLOCKED)


def judgement_of(obligations: Sequence[Obligation]) -> Judgement:
    """Of a case with no finding. Some are empty on purpose, and then its shapes and types are all there is to it."""
    gaps = [each.gap for each in obligations if not each.compared or each.is_open]
    if fallback := next((gap for gap in gaps if gap.reason == Reason.LEFT_TO_FRAMEWORK), None):
        return Judgement("refused", str(fallback))
    shapes_only = [gap for gap in gaps if gap.reason in (Reason.EMPTY, Reason.DECLARED_EMPTY)]
    unsettled = [gap for gap in gaps if gap not in shapes_only and gap.effect != Effect.SETTLED]
    if not unsettled and (shapes_only or any(each.compared for each in obligations)):
        return RIGHT
    return unchecked(max(unsettled or gaps, key=lambda gap: gap.effect, default=Gap(Reason.NOT_COMPARED)))


def gravest(findings: Sequence[Finding]) -> Judgement:
    def outcome(found: Finding) -> Outcome:
        if found.severity == "warning":
            return "disputed"
        return "crashed" if found.kind == "crash" else "refused" if found.kind == "unsupported" else "wrong"

    found = min(findings, key=lambda found: GRAVITY.index(outcome(found)))
    return Judgement(outcome(found), found.message, found)


@dataclass
class Tally:
    repro: Path | None
    advance: Callable[[Label], None]
    """Is told of each case that is finished on all targets."""
    targets: dict[str, SweptTarget] = field(default_factory=dict)
    rows: list[CaseResult] = field(default_factory=list)
    findings: dict[tuple[str, ...], report.Finding] = field(default_factory=dict)

    def add(self, label: Label, target: str, judgement: Judgement, conversions: Conversions | None = None) -> None:
        entry = self.targets[target]
        row = CaseResult(
            case=label.name,
            suite=label.suite,
            op=label.op,
            target=target,
            version=entry.version,
            outcome=judgement.outcome,
            detail=judgement.detail,
        )
        self.rows.append(row)
        if judgement.is_gap:
            entry.not_checked.append(f"{label.op}: {judgement.detail}")
        if judgement.found and conversions:
            row.reproducer = self._report(row, judgement.found, conversions).reproducer

    def _report(self, row: CaseResult, found: Finding, conversions: Conversions) -> report.Finding:
        """A target refuses hundreds of cases, so those of one op that are refused for one reason share a finding."""
        key = (row.target, row.op, PARTICULARS.sub("", row.detail) if row.outcome == "refused" else row.case)
        if finding := self.findings.get(key):
            finding.nodes.append(row.case)
            finding.ops.append(row.op)
            return finding
        finding = self.findings[key] = report.Finding(
            severity="error" if row.outcome in ("wrong", "crashed") else "warning",
            target=row.target,
            stage=found.stage,
            kind=found.kind,
            nodes=[row.case],
            ops=[row.op],
            message=found.message,
            worst=found.worst,
            layers=found.layers,
            caveat=found.caveat,
            remedy=str(found.remedy or ""),
            rewrite=found.remedy,
            fingerprint=hashlib.sha256(f"{row.target} {row.outcome} {row.case}".encode()).hexdigest()[:DIGITS],
        )
        if self.repro:
            finding.reproducer = write_reproducer(
                conversions, found, finding, self.repro, finding.fingerprint, private=False
            )
        return finding

    def document(self, part: int, environment: dict[str, str], seconds: float) -> SweepReport:
        own = SweepReport(
            findings=list(self.findings.values()),
            targets=list(self.targets.values()),
            cases=self.rows,
            parts=[part],
            environment=environment,
            seconds=seconds,
        )
        return merge([own])
