"""Gathers what became of each case in one part, as rows, findings and reproducers."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opblame.verifier.repro.reproducers import write_reproducer
from opblame.verifier.results.findings import Fault
from opblame.verifier.schema.fingerprints import DIGITS
from opblame.verifier.schema.report import Finding
from opblame.verifier.schema.sweep import CaseResult, Outcome, SweepReport, SweptTarget, merge
from opblame.verifier.sources.conversions import Chain
from opblame.verifier.sweep.cases import Label

PARTICULARS = re.compile(r"\S*\d\S*")
"""Sizes, types and numbered names, in which two refusals for one reason may differ."""


@dataclass(frozen=True)
class Judgement:
    outcome: Outcome
    detail: str = ""
    fault: Fault | None = None
    is_gap: bool = False
    """It was not checked though it could have been, which rules out a pass."""


RIGHT = Judgement("right")
GRAVITY: tuple[Outcome, ...] = ("crashed", "wrong", "refused", "disputed")


def gravest(faults: Sequence[Fault]) -> Judgement:
    def outcome(fault: Fault) -> Outcome:
        if fault.severity == "warning":
            return "disputed"
        return "crashed" if fault.kind == "crash" else "refused" if fault.kind == "unsupported" else "wrong"

    fault = min(faults, key=lambda fault: GRAVITY.index(outcome(fault)))
    return Judgement(outcome(fault), fault.message, fault)


@dataclass
class Tally:
    repro: Path | None
    advance: Callable[[Label], None]
    """Is told of each case that is finished on all targets."""
    targets: dict[str, SweptTarget] = field(default_factory=dict)
    rows: list[CaseResult] = field(default_factory=list)
    findings: dict[tuple[str, ...], Finding] = field(default_factory=dict)

    def add(self, label: Label, target: str, judgement: Judgement, chain: Chain | None = None) -> None:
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
        if judgement.fault and chain:
            row.reproducer = self._report(row, judgement.fault, chain).reproducer

    def _report(self, row: CaseResult, fault: Fault, chain: Chain) -> Finding:
        """A target refuses hundreds of cases, so those of one op that are refused for one reason share a finding."""
        key = (row.target, row.op, PARTICULARS.sub("", row.detail) if row.outcome == "refused" else row.case)
        if finding := self.findings.get(key):
            finding.nodes.append(row.case)
            finding.ops.append(row.op)
            return finding
        finding = self.findings[key] = Finding(
            severity="error" if row.outcome in ("wrong", "crashed") else "warning",
            target=row.target,
            stage=fault.stage,
            kind=fault.kind,
            nodes=[row.case],
            ops=[row.op],
            message=fault.message,
            worst=fault.worst,
            layers=fault.layers,
            remedy=fault.remedy,
            fingerprint=hashlib.sha256(f"{row.target} {row.outcome} {row.case}".encode()).hexdigest()[:DIGITS],
        )
        if self.repro:
            finding.reproducer = write_reproducer(chain, fault, finding, self.repro, finding.fingerprint)
        return finding

    def report(self, part: int, environment: dict[str, str], seconds: float) -> SweepReport:
        own = SweepReport(
            findings=list(self.findings.values()),
            targets=list(self.targets.values()),
            cases=self.rows,
            parts=[part],
            environment=environment,
            seconds=seconds,
        )
        return merge([own])
