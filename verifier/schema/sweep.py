"""What may be asked of a sweep, and the document that it gives. Cheap to import.

Stored sweeps must open in every later release, so keys are only ever added, and with a default.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from opblame.verifier.schema.options import Target, base_of
from opblame.verifier.schema.report import Finding, Verdict
from opblame.verifier.schema.upgrades import version_order

Suite = Literal["node", "onnx", "aten"]
Outcome = Literal["right", "wrong", "refused", "crashed", "disputed", "not_checked"]
SUITES: tuple[Suite, ...] = get_args(Suite)
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)

PARTS = 24
"""A sweep is cut into parts 0 to PARTS - 1. All cases of one op in one suite are in the same part."""

MERIT: dict[Outcome, int] = {"right": 2, "disputed": 2, "refused": 1, "wrong": 0, "crashed": 0}
"""Between two versions, a case whose merit falls broke, and one whose merit rises was mended."""


class SweepOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    targets: list[Target] = Field(min_length=1)
    suites: list[Suite] = []
    """Empty means all."""
    ops: list[str] = []
    """Such as `Gather` or `aten.gather`, in any case. Empty means all."""

    def wants(self, op: str) -> bool:
        return not self.ops or op.lower() in (name.lower() for name in self.ops)


def suite_of(part: int) -> Suite:
    return SUITES[part * len(SUITES) // PARTS]


def part_of(suite: Suite, op: str) -> int:
    each = PARTS // len(SUITES)
    return SUITES.index(suite) * each + zlib.crc32(op.lower().encode()) % each


def parts_of(options: SweepOptions) -> dict[int, Suite]:
    """The parts that may hold a case that is asked for."""
    suites = options.suites or SUITES
    parts = [part for part in range(PARTS) if suite_of(part) in suites]
    if options.ops:
        pairs = [(suite, op) for suite in suites for op in options.ops]
        parts = [part_of(suite, op) for suite, op in pairs if op.lower().startswith("aten.") == (suite == "aten")]
    return {part: suite_of(part) for part in sorted(parts)}


class CaseResult(BaseModel):
    """One case on one target."""

    case: str
    """Unique among all suites, and the same in every sweep."""
    suite: Suite
    op: str
    target: str
    version: str = ""
    """That of its entry in `SweepReport.targets`."""
    outcome: Outcome
    detail: str = ""
    reproducer: str = ""
    """The name of a folder, where reproducers were written. Refusals of one op for one reason share it."""


class SweptTarget(BaseModel):
    """One version of a target. The target `onnx` is PyTorch's exporter."""

    name: str
    version: str = ""
    """The converter's own, such as `1.32.0`."""
    versions: dict[str, str] = {}
    verdict: Verdict = "incomplete"
    """Filled in by `merge`."""
    not_checked: list[str] = []
    """What was asked for and could not be checked. Anything here rules out `pass`."""
    notes: list[str] = []


class CaseChange(BaseModel):
    """A case that fares better or worse on a target than on its next older version."""

    change: Literal["broke", "mended"]
    before: CaseResult
    after: CaseResult


class SweepReport(BaseModel):
    format: Literal[1] = 1
    verdict: Verdict = "incomplete"
    findings: list[Finding] = []
    """`nodes` holds the names of cases."""
    targets: list[SweptTarget] = []
    cases: list[CaseResult] = []
    changes: list[CaseChange] = []
    parts: list[int] = []
    environment: dict[str, str] = {}
    """The versions of opblame and the references, and the hardware."""
    seconds: float = 0


def unchecked_part(target: str, part: int, reason: str) -> SweepReport:
    """Stands in for a part that could not be run."""
    return SweepReport(targets=[SweptTarget(name=target, not_checked=[f"part {part}: {reason}"])], parts=[part])


def merge(parts: Iterable[SweepReport]) -> SweepReport:
    """One report of parts of any targets. Targets keep the order in which they first appear."""
    parts = list(parts)
    # Each target's part has its own copy of the exporter's results.
    rows = {(row.target, row.version, row.case): row for part in parts for row in part.cases}
    found = {(each.target, each.fingerprint): each for part in parts for each in part.findings}
    findings = sorted(found.values(), key=lambda each: (each.severity != "error", each.target, each.ops, each.nodes))
    cases = sorted(rows.values(), key=lambda row: (SUITES.index(row.suite), row.op, row.case))
    targets = _merge_targets([target for part in parts for target in part.targets], cases)
    verdicts: list[Verdict] = ["fail", "incomplete", "pass"]
    return SweepReport(
        verdict=min((target.verdict for target in targets), key=verdicts.index, default="incomplete"),
        findings=findings,
        targets=targets,
        cases=cases,
        changes=_changes(targets, cases),
        parts=sorted({number for part in parts for number in part.parts}),
        environment={name: value for part in parts for name, value in part.environment.items()},
        seconds=round(sum(part.seconds for part in parts), 2),
    )


def _merge_targets(entries: Sequence[SweptTarget], cases: Sequence[CaseResult]) -> list[SweptTarget]:
    """An entry with no version ran nothing, so it joins the first version of its name."""
    first = {entry.name: entry.version for entry in reversed(entries) if entry.version}
    merged: dict[tuple[str, str], SweptTarget] = {}
    for entry in entries:
        version = entry.version or first.get(entry.name, "")
        target = merged.setdefault((entry.name, version), SweptTarget(name=entry.name, version=version))
        target.versions |= entry.versions
        target.not_checked = list(dict.fromkeys(target.not_checked + entry.not_checked))
        target.notes = list(dict.fromkeys(target.notes + entry.notes))
    for key, target in merged.items():
        outcomes = {row.outcome for row in cases if (row.target, row.version) == key}
        is_complete = not target.not_checked and not outcomes.isdisjoint(("right", "disputed"))
        target.verdict = "fail" if outcomes & {"wrong", "crashed"} else "pass" if is_complete else "incomplete"
    return list(merged.values())


def _changes(targets: Sequence[SweptTarget], cases: Sequence[CaseResult]) -> list[CaseChange]:
    rows: defaultdict[tuple[str, str], dict[str, CaseResult]] = defaultdict(dict)
    for row in cases:
        if row.outcome in MERIT:
            rows[row.target, row.version][row.case] = row
    versions = defaultdict(list)
    for target in sorted(targets, key=lambda target: version_order(target.version)):
        versions[base_of(target.name)].append(rows[target.name, target.version])
    return [
        CaseChange(change="mended" if gain > 0 else "broke", before=old[case], after=new[case])
        for each in versions.values()
        for old, new in pairwise(each)
        for case in old
        if case in new and (gain := MERIT[new[case].outcome] - MERIT[old[case].outcome])
    ]
