"""Writes sweeps' cases as rows, and marks the one that stands for each. The caller holds the project's lock."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, delete, exists, func, insert, select, update
from sqlalchemy.orm import Session

from opblame.store.sweeps.tables import Sweep, SweepCase, SweptVersion
from opblame.store.tables import now
from opblame.verifier.schema.sweep import CaseResult


def save(session: Session, sweep: Sweep, cases: Sequence[CaseResult]) -> None:
    by_version = defaultdict(list)
    for case in cases:
        by_version[case.target, case.version].append(case)
    for (target, version), rows in by_version.items():
        version_id = _version_id(session, project=sweep.project, target=target, version=version)
        # The exporter's results come with the parts of every target.
        known = set(session.scalars(select(SweepCase.name).filter_by(sweep_id=sweep.id, version_id=version_id)))
        common = {"sweep_id": sweep.id, "version_id": version_id, "created_at": now(), "standing": False}
        fields = {"suite", "op", "outcome", "detail", "reproducer"}
        if new := [
            row.model_dump(include=fields) | common | {"name": row.case} for row in rows if row.case not in known
        ]:
            session.connection().execute(insert(SweepCase), new)
            _elect(session, SweepCase.version_id == version_id, SweepCase.name.in_([row["name"] for row in new]))


def remove(session: Session, sweep: Sweep) -> None:
    versions = session.scalars(select(SweepCase.version_id).filter_by(sweep_id=sweep.id).distinct()).all()
    session.execute(delete(SweepCase).filter_by(sweep_id=sweep.id))
    _elect(session, SweepCase.version_id.in_(versions))
    unused = ~exists().where(SweepCase.version_id == SweptVersion.id)
    session.execute(delete(SweptVersion).where(SweptVersion.id.in_(versions), unused))


def counts(session: Session, sweep: Sweep) -> list[dict[str, Any]]:
    """As `Sweep.results` has them."""
    group = SweptVersion.target, SweptVersion.version, SweepCase.outcome
    query = select(*group, func.count()).join_from(SweepCase, SweptVersion).where(SweepCase.sweep_id == sweep.id)
    found: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for target, version, outcome, count in session.execute(query.group_by(*group).order_by(*group)):
        found[target, version][outcome] = count
    return [{"target": target, "version": version, "cases": cases} for (target, version), cases in found.items()]


def _version_id(session: Session, **identity: str) -> int:
    found = session.scalar(select(SweptVersion.id).filter_by(**identity))
    return found or session.scalars(insert(SweptVersion).values(identity).returning(SweptVersion.id)).one()


def _elect(session: Session, *cases: ColumnElement[bool]) -> None:
    """A result that says `not_checked` stands only where there is no other, so that it can't hide a known fault."""
    order = SweepCase.outcome == "not_checked", SweepCase.created_at.desc(), SweepCase.sweep_id
    rank = func.row_number().over(partition_by=[SweepCase.version_id, SweepCase.name], order_by=order)
    key = SweepCase.version_id, SweepCase.name, SweepCase.sweep_id
    ranked = select(*key, (rank == 1).label("elected")).where(*cases).subquery()
    same = [column == ranked.c[column.key] for column in key]
    changed = update(SweepCase).where(*same, SweepCase.standing != ranked.c.elected)
    session.connection().execute(changed.values(standing=ranked.c.elected))
