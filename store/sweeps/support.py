"""The support matrix: how each op fares on each version of each target, in one project or in one of its sweeps."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any, Literal

from sqlalchemy import ColumnElement, Select, and_, exists, func, select, true, union
from sqlalchemy.orm import Session, aliased

from opblame.store.errors import NotFoundError
from opblame.store.sweeps.tables import SweepCase, SweptVersion
from opblame.verifier.schema.options import base_of
from opblame.verifier.schema.report import ONNX
from opblame.verifier.schema.sweep import MERIT
from opblame.verifier.schema.upgrades import version_order

Change = Literal["broke", "mended"]
WORST_FIRST = ("crashed", "wrong", "refused", "disputed", "not_checked", "right")
TWINS = aliased(SweepCase), aliased(SweepCase)
"""Made once, since a new alias takes longer than the query."""


@dataclass(frozen=True)
class Scope:
    """The caller must be allowed to see `project`."""

    project: str
    sweep: str | None = None
    """Without one, each case has the result that stands."""
    suite: str | None = None
    search: str | None = None
    """Part of an op's name, in any case."""


@dataclass
class Cell:
    cases: Counter[str] = field(default_factory=Counter)
    """By outcome."""
    changes: Counter[str] = field(default_factory=Counter)
    """Since the version before."""

    @property
    def worst(self) -> str:
        return next((outcome for outcome in WORST_FIRST if self.cases[outcome]), "")

    @property
    def words(self) -> str:
        return ", ".join(f"{n} {word.replace('_', ' ')}" for word, n in (*self.cases.items(), *self.changes.items()))


@dataclass(frozen=True)
class Matrix:
    columns: Sequence[SweptVersion]
    totals: list[Cell]
    rows: dict[str, list[Cell]]
    """By op. Those with a case that is wrong or crashes come first."""


@dataclass(frozen=True)
class CaseChange:
    change: Change
    op: str
    name: str


def versions(session: Session, scope: Scope) -> list[SweptVersion]:
    """The versions of one target stand together, oldest first. The exporter comes last."""
    has_cases = exists().where(SweepCase.version_id == SweptVersion.id, _of(scope, SweepCase))
    found = session.scalars(select(SweptVersion).filter_by(project=scope.project).where(has_cases))
    return sorted(found, key=lambda it: (it.target == ONNX, base_of(it.target), version_order(it.version), it.id))


def version(session: Session, scope: Scope, version_id: int) -> SweptVersion:
    if not (found := session.scalar(select(SweptVersion).filter_by(project=scope.project, id=version_id))):
        raise NotFoundError("No sweep of this project has results for that version.")
    return found


def families(columns: Iterable[SweptVersion]) -> dict[str, list[SweptVersion]]:
    """By the target's name without its toolchain."""
    return {name: list(each) for name, each in groupby(columns, lambda column: base_of(column.target))}


def successive(columns: Iterable[SweptVersion]) -> Iterator[tuple[SweptVersion, SweptVersion]]:
    return (pair for family in families(columns).values() for pair in pairwise(family))


def matrix(session: Session, scope: Scope, columns: Sequence[SweptVersion]) -> Matrix:
    place, totals = {column.id: index for index, column in enumerate(columns)}, [Cell() for _ in columns]
    rows: defaultdict[str, list[Cell]] = defaultdict(lambda: [Cell() for _ in columns])
    # A count for each outcome, since to group by it would take a sort.
    counts = (func.count().filter(SweepCase.outcome == outcome) for outcome in WORST_FIRST)
    query = select(SweepCase.version_id, SweepCase.op, *counts).group_by(SweepCase.version_id, SweepCase.op)
    for version_id, op, *numbers in session.connection().execute(
        query.where(SweepCase.version_id.in_(place), *_wanted(scope, SweepCase))
    ):
        cell, total = rows[op][place[version_id]], totals[place[version_id]]
        for outcome, number in zip(WORST_FIRST, numbers, strict=True):
            if number:
                cell.cases[outcome] = number
                total.cases[outcome] += number
    for before, after in successive(columns):
        for case in changes(session, scope, before, after):
            rows[case.op][place[after.id]].changes[case.change] += 1
            totals[place[after.id]].changes[case.change] += 1

    def order(op: str) -> tuple[bool, str]:
        return not any(cell.cases["wrong"] or cell.cases["crashed"] for cell in rows[op]), op.lower()

    return Matrix(columns, totals, {op: rows[op] for op in sorted(rows, key=order)})


def changes(session: Session, scope: Scope, before: SweptVersion, after: SweptVersion) -> list[CaseChange]:
    """The cases that were checked on both and fare differently. Those that broke come first."""
    old, new = TWINS
    columns = select(new.op, new.name, old.outcome, new.outcome)
    # Most cases are right on both, so twins are looked up only for the others, from each side.
    from_new = columns.join_from(new, old, _twin(scope, new, old, before)).where(*_not_right(scope, new, after))
    from_old = columns.join_from(old, new, _twin(scope, old, new, after)).where(*_not_right(scope, old, before))
    query = union(*(side.where(old.outcome != new.outcome) for side in (from_new, from_old)))
    found = [
        CaseChange("mended" if gain > 0 else "broke", op, name)
        for op, name, was, now in session.connection().execute(query)
        if was in MERIT and now in MERIT and (gain := MERIT[now] - MERIT[was])
    ]
    return sorted(found, key=lambda case: (case.change, case.op.lower(), case.name))


def checked_on_both(session: Session, scope: Scope, before: SweptVersion, after: SweptVersion) -> int:
    return session.scalars(select(func.count()).select_from(_on_both(scope, before, after).subquery())).one()


def any_on_both(session: Session, scope: Scope, before: SweptVersion, after: SweptVersion) -> bool:
    return session.scalar(_on_both(scope, before, after).limit(1)) is not None


def _on_both(scope: Scope, before: SweptVersion, after: SweptVersion) -> Select[str]:
    old, new = TWINS
    query = select(new.name).join_from(new, old, _twin(scope, new, old, before))
    return query.where(new.version_id == after.id, *_wanted(scope, new), old.outcome.in_(MERIT), new.outcome.in_(MERIT))


def cases(session: Session, scope: Scope, column: SweptVersion, op: str) -> list[SweepCase]:
    """Those of one cell, the worst first."""
    query = select(SweepCase).filter_by(version_id=column.id, op=op).where(*_wanted(scope, SweepCase))
    return sorted(session.scalars(query), key=lambda case: (WORST_FIRST.index(case.outcome), case.name))


def named(session: Session, scope: Scope, column: SweptVersion, names: Iterable[str]) -> dict[str, SweepCase]:
    query = select(SweepCase).filter_by(version_id=column.id).where(SweepCase.name.in_(list(names)))
    return {case.name: case for case in session.scalars(query.where(_of(scope, SweepCase)))}


def _of(scope: Scope, case: Any) -> ColumnElement[bool]:
    return and_(case.sweep_id == scope.sweep if scope.sweep else case.standing == true())


def _wanted(scope: Scope, case: Any) -> list[ColumnElement[bool]]:
    return [
        _of(scope, case),
        case.suite == scope.suite if scope.suite else true(),
        case.op.icontains(scope.search, autoescape=True) if scope.search else true(),
    ]


def _not_right(scope: Scope, case: Any, column: SweptVersion) -> list[ColumnElement[bool]]:
    return [case.version_id == column.id, case.outcome != "right", *_wanted(scope, case)]


def _twin(scope: Scope, case: Any, twin: Any, column: SweptVersion) -> ColumnElement[bool]:
    return and_(twin.version_id == column.id, _of(scope, twin), twin.op == case.op, twin.name == case.name)
