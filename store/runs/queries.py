"""Reads on behalf of a caller. Each starts from `Caller.sees`, which is what keeps projects apart."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime

from sqlalchemy import ColumnElement, Row, and_, exists, func, or_, select, true
from sqlalchemy.orm import Session, selectinload

from opblame.store import files
from opblame.store.access import Caller
from opblame.store.errors import ConflictError, NotFoundError
from opblame.store.runs.tables import (
    FindingOp,
    FindingRow,
    Model,
    OpRow,
    Run,
    RunFile,
    StoredFix,
    StoredReport,
    is_waived,
)
from opblame.store.tables import ACTIVE, Blob, Role, key_text
from opblame.verifier.schema.report import Finding, Report

RECENT_RUNS = 500
FILES_LISTED = 8
FEW_MODELS = 20


def branches(session: Session, caller: Caller) -> list[str]:
    """Those of the latest runs."""
    latest = select(Run.branch).where(caller.sees(Run.project)).order_by(Run.created_at.desc()).limit(RECENT_RUNS)
    return [branch for branch in dict.fromkeys(session.scalars(latest)) if branch]


def run(session: Session, caller: Caller, run_id: str) -> Run:
    found = session.scalar(select(Run).where(caller.sees(Run.project), Run.id == run_id))
    if not found:
        raise NotFoundError("There is no such run. It may have been deleted, or be of another project.")
    return found


def runs(session: Session, caller: Caller, *, limit: int, offset: int, **wanted: str | None) -> Sequence[Run]:
    query = select(Run).where(caller.sees(Run.project), *_equal(wanted, Run)).options(selectinload(Run.files))
    return session.scalars(query.order_by(Run.created_at.desc(), Run.id.desc()).limit(limit).offset(offset)).all()


def listed(
    session: Session, caller: Caller, *, limit: int, offset: int, search: str | None = None, **wanted: str | None
) -> Sequence[Run]:
    """For a table, so with only the first files of each. `search` is a part of a name, or starts an id or a commit."""
    query = select(Run).where(caller.sees(Run.project), *_equal(wanted, Run), _found_by(session, caller, search))
    query = query.options(selectinload(Run.files.and_(RunFile.position < FILES_LISTED)))
    return session.scalars(query.order_by(Run.created_at.desc(), Run.id.desc()).limit(limit).offset(offset)).all()


def _found_by(session: Session, caller: Caller, search: str | None) -> ColumnElement[bool]:
    if not search:
        return true()
    named = select(Model.id).where(caller.sees(Model.project), Model.name.icontains(search, autoescape=True))
    keys = session.scalars(named.limit(FEW_MODELS + 1)).all()
    if len(keys) > FEW_MODELS:  # Then the newest runs soon fill a page, and all of theirs would take long to sort.
        return Run.name.icontains(search, autoescape=True)
    if not keys and re.fullmatch(r"[0-9a-f]{6,}", start := search.lower()):
        return Run.id.between(start, f"{start}g") | Run.commit.between(start, f"{start}g")
    return Run.model_id.in_(keys)


def has_branch(session: Session, caller: Caller, branch: str, project: str | None) -> bool:
    wanted = _equal({"branch": branch, "project": project}, Run)
    return bool(session.scalar(select(exists().where(caller.sees(Run.project), *wanted))))


def existing(session: Session, run_ids: Iterable[str | None]) -> set[str]:
    return set(session.scalars(select(Run.id).where(Run.id.in_(list(filter(None, run_ids))))))


def fix(session: Session, caller: Caller, run_id: str) -> str:
    if not (found := session.get(StoredFix, _done(session, caller, run_id).id)):
        raise NotFoundError("The run did not fix a model. POST to this address to start one that does.")
    return found.document


def latest_fix(session: Session, run: Run) -> Run | None:
    query = select(Run).filter_by(model_id=run.model_id, fix_of=run.id).order_by(Run.created_at.desc())
    return session.scalar(query.limit(1))


def active_runs(session: Session, caller: Caller, limit: int) -> Sequence[Run]:
    """The running, then the queued by how long they have waited."""
    query = select(Run).where(caller.sees(Run.project), Run.status.in_(ACTIVE)).options(selectinload(Run.files))
    return session.scalars(query.order_by(Run.status.desc(), Run.created_at).limit(limit)).all()


def active_counts(session: Session, caller: Caller) -> dict[str, int]:
    query = (
        select(Run.status, func.count()).where(caller.sees(Run.project), Run.status.in_(ACTIVE)).group_by(Run.status)
    )
    counts = dict(session.execute(query).all())
    return {status: counts.get(status, 0) for status in ACTIVE}


def blamed_ops(session: Session, shown: Iterable[str]) -> dict[str, list[str]]:
    """For runs that the caller has been shown: the ops that their errors name, or else their warnings."""
    group = FindingOp.run_id, FindingOp.severity, FindingOp.op
    query = select(*group).where(FindingOp.run_id.in_(list(shown))).group_by(*group)
    named: dict[str, dict[str, list[str]]] = {}
    for run_id, severity, op in session.execute(query.order_by(func.min(FindingOp.position), FindingOp.op)):
        named.setdefault(run_id, {}).setdefault(severity, []).append(op)
    return {run_id: ops.get("error") or ops["warning"] for run_id, ops in named.items()}


def blamed_now(session: Session, shown: Iterable[str]) -> dict[tuple[str, str], list[str]]:
    """For runs that the caller has been shown: by run and target, the ops of the errors that are not waived."""
    query = (
        select(FindingRow.run_id, FindingRow.target, FindingOp.op)
        .join(FindingOp)
        .join(Run, Run.id == FindingRow.run_id)
    )
    query = query.where(FindingRow.run_id.in_(list(shown)), FindingRow.severity == "error", ~is_waived())
    named: dict[tuple[str, str], dict[str, None]] = {}
    for run_id, target, op in session.execute(query.order_by(FindingRow.position, FindingOp.op)):
        named.setdefault((run_id, target), {})[op] = None
    return {key: list(ops) for key, ops in named.items()}


def found_so_far(run: Run) -> list[Finding]:
    return list(map(Finding.model_validate, run.found or [])) if run.status == "running" else []


def key_is_known(session: Session, caller: Caller, idempotency_key: str) -> bool:
    return bool(
        session.scalar(select(exists().where(caller.sees(Run.project), Run.idempotency_key == idempotency_key)))
    )


def report(session: Session, caller: Caller, run_id: str) -> str:
    return session.get_one(StoredReport, _done(session, caller, run_id).id).document


def summary(session: Session, caller: Caller, run_id: str) -> Report:
    """The report without `ops`."""
    query = select(StoredReport.summary).filter_by(run_id=_done(session, caller, run_id).id)
    return Report.model_validate_json(session.scalars(query).one())


def reported(session: Session, caller: Caller, run_id: str) -> tuple[Run, Report]:
    return run(session, caller, run_id), summary(session, caller, run_id)


def output(session: Session, caller: Caller, run_id: str, role: Role) -> tuple[RunFile, Blob]:
    found = _done(session, caller, run_id)
    file = next((file for file in found.files if file.role == role), None)
    if not file:
        raise NotFoundError(f"The run saved no {role.replace('fixed', 'fixed model').replace('_', ' ')}.")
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
    session: Session,
    caller: Caller,
    *,
    limit: int,
    offset: int,
    op: str | None = None,
    since: datetime | None = None,
    **wanted: str | None,
) -> Sequence[Row[Run, FindingRow]]:
    query = select(Run, FindingRow).join_from(Run, FindingRow, FindingRow.run_id == Run.id)
    query = query.order_by(Run.created_at.desc(), Run.id.desc(), FindingRow.position)
    if op is None:
        # The runs are picked first, or SQLite would sort every finding.
        of_run = {name: wanted.pop(name, None) for name in ("project", "branch", "precision")}
        fits = _equal(wanted, FindingRow)
        latest = select(Run.id).where(
            caller.sees(Run.project),
            Run.fix.is_(None),
            *_equal(of_run, Run),
            Run.created_at >= since if since else true(),
            exists().where(FindingRow.run_id == Run.id, *fits).correlate(Run),
        )
        picked = latest.order_by(Run.created_at.desc(), Run.id.desc()).limit(offset + limit).correlate(None)
        return session.execute(query.where(Run.id.in_(picked), *fits).limit(limit).offset(offset)).all()
    named = select(FindingOp.run_id, FindingOp.position).where(
        *_equal(wanted, FindingOp),
        *_equal({"op": key_text(op), "project": caller.project}, FindingOp),
        FindingOp.created_at >= since if since else true(),
    )
    order = FindingOp.created_at.desc(), FindingOp.run_id.desc(), FindingOp.position
    page = named.order_by(*order).limit(limit).offset(offset).subquery()
    on_page = and_(page.c.run_id == FindingRow.run_id, page.c.position == FindingRow.position)
    return session.execute(query.join(page, on_page).where(caller.sees(Run.project))).all()


def _done(session: Session, caller: Caller, run_id: str) -> Run:
    found = run(session, caller, run_id)
    if found.status != "done":
        raise ConflictError(f"The run has no report: its status is {found.status}. {found.error or ''}".strip())
    return found


def _equal(wanted: dict[str, str | None], table: type) -> list[ColumnElement[bool]]:
    return [getattr(table, name) == value for name, value in wanted.items() if value is not None]
