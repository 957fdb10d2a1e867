"""What the running totals say about ops, within the projects that a caller may see."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, time, timedelta
from itertools import pairwise
from typing import Any

from sqlalchemy import ColumnElement, func, select, true
from sqlalchemy.orm import Session, aliased

from opblame.store.access import Caller
from opblame.store.runs.tables import FindingOp, FindingRow, ModelState, is_waived
from opblame.store.stats.steps import SHAPES, TYPES
from opblame.store.stats.tables import ANY, CHECKED, DayTally, ModelTally, TraitTally, VersionTally
from opblame.store.tables import key_text, now
from opblame.verifier.schema.options import base_of

MOST_DAYS = 90
TREND_DAYS = 30
"""Where no period is chosen."""
TRAITS_SHOWN = 6
NOT_SET = "not set"


@dataclass(frozen=True)
class Where:
    op: str | None = None
    project: str | None = None
    target: str | None = None
    precision: str | None = None
    branch: str | None = None
    stage: str | None = None
    severity: str = "error"
    days: int | None = None
    """Today in UTC, and the days before it."""

    @property
    def since(self) -> datetime | None:
        return datetime.combine(_last_days(self.days)[0], time(), UTC) if self.days else None


@dataclass
class FailingOp:
    op: str
    target: str
    precision: str
    models: int
    runs: int
    findings: int
    first_seen: datetime
    last_seen: datetime
    failing_now: int = 0
    waived_now: int = 0
    op_failing_now: int = 0
    op_models: int = 0
    models_checked: int = 0
    trend: list[int] = field(default_factory=list)

    @property
    def triple(self) -> tuple[str, str, str]:
        return self.op, self.target, self.precision

    @property
    def failure_rate(self) -> float:
        return self.models / self.models_checked if self.models_checked else 0


@dataclass(frozen=True)
class Trait:
    value: str
    failed: int
    passed: int


@dataclass
class Version:
    """In models."""

    name: str
    failed: int = 0
    passed: int = 0
    broke: int = 0
    mended: int = 0


def ranked(session: Session, caller: Caller, where: Where) -> list[FailingOp]:
    """An op's rows stand together. The ops that fail in the most models now come first, and then by their history.

    `complete` must follow, for the few that are shown.
    """
    tally, triple, failures = ModelTally, _triple(ModelTally), _failures(ModelTally, caller, where)
    seen = func.min(tally.first_seen), func.max(tally.last_seen)
    columns: list[Any] = [
        *triple,
        func.count().filter(_recent(where)),
        func.sum(tally.runs),
        func.sum(tally.findings),
        *seen,
    ]
    ops = [FailingOp(*row) for row in session.execute(select(*columns).where(*failures).group_by(*triple))]
    pairs = select(tally.op, tally.model).where(*failures, _recent(where)).distinct().subquery()
    affected = dict(session.execute(select(pairs.c.op, func.count()).group_by(pairs.c.op)).all())

    failing, waived = defaultdict[object, set[str]](set), defaultdict[object, set[str]](set)
    for op_name, target, precision, model, is_excused in _current(session, caller, where):
        (waived if is_excused else failing)[op_name, target, precision].add(model)
        failing[op_name].update(() if is_excused else [model])
    for op in ops:
        op.failing_now, op.waived_now = len(failing[op.triple]), len(waived[op.triple] - failing[op.triple])
        op.op_failing_now, op.op_models = len(failing[op.op]), affected.get(op.op, 0)
    return sorted(
        (op for op in ops if op.models or op.failing_now or op.waived_now),
        key=lambda op: (-op.op_failing_now, -op.op_models, op.op, -op.failing_now, -op.models, op.triple),
    )


def _current(session: Session, caller: Caller, where: Where) -> Iterable[Any]:
    """The ops that the models' present states blame, each with target, precision, model and whether it is waived."""
    named = (FindingOp.run_id == ModelState.run_id) & (FindingOp.target == ModelState.target)
    named &= FindingOp.run_id.in_(select(aliased(ModelState).run_id))  # Or SQLite goes through every finding there is.
    finding = (FindingRow.run_id == FindingOp.run_id) & (FindingRow.position == FindingOp.position)
    query = select(*_triple(FindingOp), ModelState.model_id, is_waived(ModelState.model_id)).select_from(ModelState)
    wanted = {"severity": where.severity, "stage": where.stage, "branch": where.branch}
    filters = [getattr(FindingOp, name) == value for name, value in wanted.items() if value]
    # The op is compared here, or its index would lead the search through all of its history.
    filters += _scope(FindingOp, caller, replace(where, op=None))
    rows = session.connection().execute(
        query.join(FindingOp, named).join(FindingRow, finding).where(*filters).distinct()
    )
    return (row for row in rows if not where.op or row[0] == key_text(where.op))


def complete(session: Session, caller: Caller, where: Where, ops: Sequence[FailingOp]) -> Sequence[FailingOp]:
    """Fill in the models checked and the trend, and narrow `runs` and `findings` to the period."""
    by_triple, days = {op.triple: op for op in ops}, _last_days(where.days or TREND_DAYS)
    tally, triple = ModelTally, _triple(ModelTally)
    checks = tally.branch == (where.branch or ANY), tally.stage == ANY, tally.outcome == CHECKED, _recent(where)
    query = select(*triple, func.count()).where(*checks, *_scope(tally, caller, where))
    for name, target, precision, models in session.execute(
        query.where(tally.op.in_({op.op for op in ops})).group_by(*triple)
    ):
        if op := by_triple.get((name, target, precision)):
            op.models_checked = models

    for op in ops:
        op.trend = [0] * len(days)
        if where.days:
            op.runs = op.findings = 0
    group = DayTally.day, *_triple(DayTally)
    daily = select(*group, func.sum(DayTally.runs), func.sum(DayTally.findings)).group_by(*group)
    joined = DayTally.op + DayTally.target + DayTally.precision  # PostgreSQL hashes a list of texts, but not of tuples.
    shown = DayTally.day.between(days[0], days[-1]), joined.in_(["".join(key) for key in by_triple])
    for day, name, target, precision, runs, findings in session.connection().execute(
        daily.where(*_failures(DayTally, caller, where), *shown)
    ):
        if op := by_triple.get((name, target, precision)):
            op.trend[(day - days[0]).days] = runs
            if where.days:
                op.runs, op.findings = op.runs + runs, op.findings + findings
    return ops


def targets(session: Session, caller: Caller, severity: str) -> Sequence[str]:
    """Those on which an op has ever had such a finding."""
    failed = _failures(ModelTally, caller, Where(severity=severity))
    return session.scalars(select(ModelTally.target).where(*failed).distinct()).all()


def ops(session: Session, caller: Caller) -> Sequence[str]:
    """Those that have ever been checked."""
    checked = _failures(ModelTally, caller, Where(severity=CHECKED))
    return session.scalars(select(ModelTally.op).where(*checked).distinct()).all()


def traits(session: Session, caller: Caller, where: Where) -> dict[str, list[Trait]]:
    """For the types, the shapes and each attribute: the values that fail most, and those that pass most."""
    tally = TraitTally
    failed, passed = func.sum(_failed(tally, where)), func.sum(tally.passes)
    ranks = [
        func.row_number().over(partition_by=tally.facet, order_by=[each.desc(), tally.value])
        for each in (failed, passed)
    ]
    whole = [func.sum(each).over(partition_by=tally.facet) for each in (failed, passed)]
    values = select(tally.facet, tally.value, *(each.label(None) for each in (failed, passed, *whole, *ranks)))
    found = values.where(*_scope(tally, caller, where)).group_by(tally.facet, tally.value).subquery()
    *columns, by_failed, by_passed = found.columns
    shown = ((by_failed <= TRAITS_SHOWN) & (columns[2] > 0)) | ((by_passed <= TRAITS_SHOWN) & (columns[3] > 0))

    facets: dict[str, list[Trait]] = {TYPES: [], SHAPES: []}
    totals = {}
    for facet, value, *counts in session.execute(select(*columns).where(shown).order_by(columns[0])):
        facets.setdefault(facet, []).append(Trait(value, *map(int, counts[:2])))
        totals[facet] = counts[2:]
    for facet, counted in totals.items():
        # Every node has types, so the difference is the nodes that leave this attribute at its default.
        if any(rest := [int(nodes - having) for nodes, having in zip(totals[TYPES], counted, strict=True)]):
            facets[facet].append(Trait(NOT_SET, *rest))
    return {
        facet: sorted(each, key=lambda trait: (-trait.failed, -trait.passed, trait.value))
        for facet, each in facets.items()
        if each
    }


def versions(session: Session, caller: Caller, where: Where) -> list[Version]:
    """Oldest first. A model broke or was mended if all its runs on one version differ from all on its next."""
    tally = VersionTally
    base = base_of(where.target or "")  # Another toolchain holds another version of the same runtime.
    family = (tally.target == base) | tally.target.startswith(f"{base}@", autoescape=True)
    query = select(tally.model, tally.version, func.sum(_failed(tally, where)), func.sum(tally.passes))
    query = query.where(family, *_scope(tally, caller, replace(where, target=None))).group_by(
        tally.model, tally.version
    )
    rows = session.execute(query).all()
    found = {name: Version(name) for name in sorted({row.version for row in rows}, key=_release_order)}
    order = {name: position for position, name in enumerate(found)}
    histories = defaultdict(list)
    for model, name, failed, passed in sorted(rows, key=lambda row: order[row.version]):
        found[name].failed += bool(failed)
        found[name].passed += bool(passed and not failed)
        histories[model].append((found[name], (bool(failed), bool(passed))))
    always_fails, always_passes = (True, False), (False, True)
    for history in histories.values():
        for (_, before), (version, after) in pairwise(history):
            version.broke += (before, after) == (always_passes, always_fails)
            version.mended += (before, after) == (always_fails, always_passes)
    return list(found.values())


def _release_order(name: str) -> list[str | int]:
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d+)", name))]


def _last_days(count: int) -> list[date]:
    today = now().date()
    return [today - timedelta(days=back) for back in reversed(range(count))]


def _triple(tally: Any) -> tuple[Any, Any, Any]:
    return tally.op, tally.target, tally.precision


def _recent(where: Where) -> ColumnElement[bool]:
    return ModelTally.last_seen >= where.since if where.since else true()


def _failed(tally: type[TraitTally | VersionTally], where: Where) -> Any:
    return tally.errors if where.severity == "error" else tally.warnings


def _scope(tally: Any, caller: Caller, where: Where) -> list[ColumnElement[bool]]:
    wanted = [
        (tally.project, caller.project),
        (tally.project, where.project),
        (tally.op, where.op and key_text(where.op)),
        (tally.target, where.target),
        (tally.precision, where.precision),
    ]
    return [column == value for column, value in wanted if value is not None]


def _failures(tally: Any, caller: Caller, where: Where) -> list[ColumnElement[bool]]:
    kept_under = tally.branch == (where.branch or ANY), tally.stage == (where.stage or ANY)
    return [*kept_under, tally.outcome == where.severity, *_scope(tally, caller, where)]
