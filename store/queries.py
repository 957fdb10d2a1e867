"""Reads on behalf of a caller. Each starts from `Caller.runs`, which is what keeps projects apart."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import ColumnElement, Row, and_, exists, func, or_, select
from sqlalchemy.orm import Session, selectinload

from opblame.store import files
from opblame.store.access import Caller
from opblame.store.errors import ConflictError, NotFoundError
from opblame.store.tables import Blob, FindingOp, FindingRow, OpRow, Project, Role, Run, RunFile, StoredReport

NAMES_OP = and_(FindingOp.run_id == FindingRow.run_id, FindingOp.position == FindingRow.position)


def projects(session: Session, caller: Caller) -> Sequence[str]:
    return [caller.project] if caller.project else session.scalars(select(Project.name).order_by(Project.name)).all()


def run(session: Session, caller: Caller, run_id: str) -> Run:
    found = session.scalar(select(Run).where(caller.runs, Run.id == run_id))
    if not found:
        raise NotFoundError("There is no such run.")
    return found


def runs(session: Session, caller: Caller, *, limit: int, offset: int, **wanted: str | None) -> Sequence[Run]:
    query = select(Run).where(caller.runs, *_equal(wanted, Run)).options(selectinload(Run.files))
    return session.scalars(query.order_by(Run.created_at.desc(), Run.id).limit(limit).offset(offset)).all()


def key_is_known(session: Session, caller: Caller, idempotency_key: str) -> bool:
    return bool(session.scalar(select(exists().where(caller.runs, Run.idempotency_key == idempotency_key))))


def report(session: Session, caller: Caller, run_id: str) -> str:
    return session.get_one(StoredReport, _done(session, caller, run_id).id).document


def output(session: Session, caller: Caller, run_id: str, role: Role) -> tuple[RunFile, Blob]:
    found = _done(session, caller, run_id)
    file = next((file for file in found.files if file.role == role), None)
    if not file:
        raise NotFoundError(f"The run saved no {role}.")
    blob = files.find(session, found.project, file.sha256)
    if not blob:
        raise NotFoundError(f"{file.name} is no longer kept. Submit the model again.")
    return file, blob


def op_results(
    session: Session, caller: Caller, run_id: str, *, limit: int, offset: int, search: str = "", **wanted: str | None
) -> Sequence[OpRow]:
    query = select(OpRow).where(OpRow.run_id == _done(session, caller, run_id).id, *_equal(wanted, OpRow))
    if search:
        query = query.where(or_(*(column.icontains(search, autoescape=True) for column in (OpRow.node, OpRow.op))))
    order = OpRow.status != "guilty", OpRow.status == "agrees", OpRow.position
    return session.scalars(query.order_by(*order).limit(limit).offset(offset)).all()


def findings(
    session: Session, caller: Caller, *, limit: int, offset: int, op: str | None = None, **wanted: str | None
) -> Sequence[Row[Run, FindingRow]]:
    query = select(Run, FindingRow).join(FindingRow, FindingRow.run_id == Run.id)
    query = query.where(caller.runs, *_equal(wanted, FindingRow, Run))
    if op is not None:
        query = query.join(FindingOp, NAMES_OP).where(FindingOp.op == op)
    order = Run.created_at.desc(), Run.id, FindingRow.position
    return session.execute(query.order_by(*order).limit(limit).offset(offset)).all()


def failing_ops(
    session: Session, caller: Caller, *, limit: int, offset: int, **wanted: str | None
) -> Sequence[Row[str, str, str, int, int, int, datetime, datetime]]:
    """Ops that findings name, by target and precision, with those that affect the most models first."""
    group = FindingOp.op, FindingRow.target, Run.precision
    models = func.count(Run.model_sha256.distinct()).label("models")
    last_seen = func.max(Run.created_at).label("last_seen")
    query = (
        select(
            *group,
            models,
            func.count(Run.id.distinct()).label("runs"),
            func.count().label("findings"),
            func.min(Run.created_at).label("first_seen"),
            last_seen,
        )
        .join_from(FindingOp, FindingRow, NAMES_OP)
        .join(Run, Run.id == FindingRow.run_id)
        .where(caller.runs, *_equal(wanted, FindingRow, Run))
        .group_by(*group)
        .order_by(models.desc(), last_seen.desc(), *group)
    )
    return session.execute(query.limit(limit).offset(offset)).all()


def _done(session: Session, caller: Caller, run_id: str) -> Run:
    found = run(session, caller, run_id)
    if found.status != "done":
        raise ConflictError(f"The run has no report: its status is {found.status}. {found.error or ''}".strip())
    return found


def _equal(wanted: dict[str, str | None], *tables: type) -> list[ColumnElement[bool]]:
    """A condition for each value given, on the first of the tables that has a column of that name."""
    columns = {name: getattr(table, name) for table in reversed(tables) for name in wanted if hasattr(table, name)}
    return [columns[name] == value for name, value in wanted.items() if value is not None]
