"""A run's result as of today: its verdict, in the light of the waivers that still hold."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from opblame.store.runs.tables import FindingRow, Run, TargetRow, is_waived
from opblame.verifier.schema.report import Verdict

Result = Literal["fail", "incomplete", "accepted", "pass"]
WORST_FIRST: tuple[Result, ...] = ("fail", "incomplete", "accepted", "pass")


@dataclass(frozen=True)
class Judged:
    """One target of a run, or all of them."""

    result: Result
    errors: int = 0
    waived: int = 0
    """Of those errors."""

    @classmethod
    def of(cls, verdict: Verdict, has_gaps: bool, errors: int = 0, waived: int = 0) -> "Judged":
        """As the command's gate has it."""
        if errors and errors == waived:
            return cls("incomplete" if has_gaps else "accepted", errors, waived)
        return cls(verdict, errors, waived)

    @classmethod
    def together(cls, parts: Collection["Judged"]) -> "Judged":
        worst = min((part.result for part in parts), key=WORST_FIRST.index)
        return cls(worst, sum(part.errors for part in parts), sum(part.waived for part in parts))


def error_counts(session: Session, run_ids: Collection[str] | Select[str]) -> dict[tuple[str, str], tuple[int, int]]:
    """For each run and target: its errors, and how many of them are waived."""
    group = FindingRow.run_id, FindingRow.target
    query = select(*group, func.count(), func.count().filter(is_waived())).join(Run, Run.id == FindingRow.run_id)
    query = query.where(FindingRow.run_id.in_(run_ids), FindingRow.severity == "error").group_by(*group)
    return {(run_id, target): (errors, waived) for run_id, target, errors, waived in session.execute(query)}


def by_target(session: Session, run_ids: Collection[str]) -> dict[str, dict[str, Judged]]:
    counts, found = error_counts(session, run_ids), defaultdict[str, dict[str, Judged]](dict)
    rows = select(TargetRow.run_id, TargetRow.target, TargetRow.verdict, TargetRow.has_gaps)
    for run_id, target, verdict, has_gaps in session.execute(rows.where(TargetRow.run_id.in_(run_ids))):
        found[run_id][target] = Judged.of(verdict, has_gaps, *counts.get((run_id, target), ()))
    return found


def of_runs(session: Session, runs: Collection[Run]) -> dict[str, Judged]:
    """For those that have a report."""
    failed = by_target(session, [run.id for run in runs if run.verdict == "fail" and not run.fix])
    return {
        run.id: Judged.together(failed[run.id].values()) if run.id in failed else Judged(run.verdict, run.errors)
        for run in runs
        if run.verdict
    }
