"""The waivers that hold for a run: those that came with it, and those that were made here for its model."""

from collections.abc import Sequence
from datetime import date, timedelta
from secrets import token_hex

from sqlalchemy import exists, select, update
from sqlalchemy.orm import Session

from opblame.ci.waivers import Waiver
from opblame.store.access import Caller, lock_project
from opblame.store.errors import NotFoundError
from opblame.store.runs.tables import FindingRow, Model, Run, StoredWaiver
from opblame.store.tables import now
from opblame.store.webhooks import checks
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.report import Finding


def mark(session: Session, run: Run, findings: Sequence[Finding]) -> None:
    """Note how long the run's own waivers cover each finding. A fork gets the default branch's in place of its own."""
    if run.from_fork:
        run.waivers = session.scalar(select(Run.waivers).filter_by(id=run.baseline)) or []
    own = [Waiver.model_validate(each) for each in run.waivers]
    for position, finding in enumerate(findings):
        if ends := [waiver.expires or date.max for waiver in own if waiver.matches(run.name, finding)]:
            row = update(FindingRow).filter_by(run_id=run.id, position=position)
            session.execute(row.values(waived_until=max(ends)))


def of_run(session: Session, run: Run) -> list[Waiver]:
    """Expired ones too, so that a client can say so."""
    made = session.scalars(select(StoredWaiver).filter_by(model_id=run.model_id).order_by(StoredWaiver.created_at))
    return [
        *map(Waiver.model_validate, run.waivers),
        *(Waiver(fingerprint=it.fingerprint, reason=f"{it.reason} ({it.author})", expires=it.expires) for it in made),
    ]


def apply(session: Session, run: Run, findings: Sequence[Finding]) -> None:
    """Fill in `waived`, as of today."""
    valid = [waiver for waiver in of_run(session, run) if not waiver.has_expired(now().date())]
    for finding in findings:
        finding.waived = next((waiver.excuse for waiver in valid if waiver.matches(run.name, finding)), "")


def last_day(session: Session, runs: Sequence[Run]) -> date | None:
    """The last on which all the errors of these runs are waived, or None if that never comes."""
    made = (StoredWaiver.model_id == Run.model_id) & (StoredWaiver.fingerprint == FindingRow.fingerprint)
    ends = select(FindingRow.waived_until, StoredWaiver.expires).join(Run, Run.id == FindingRow.run_id)
    ends = ends.outerjoin(StoredWaiver, made).where(
        Run.id.in_([run.id for run in runs]), FindingRow.severity == "error"
    )
    day = min((max(own or date.min, here or date.min) for own, here in session.execute(ends)), default=date.max)
    return None if day == date.max else day


def add(
    session: Session, caller: Caller, run: Run, fingerprint: str, reason: str, author: str, expires: date
) -> StoredWaiver:
    """It holds for that finding in every run of the model, and replaces an earlier one for it."""
    if expires < now().date():
        raise InputError(f"{expires} has passed. Give the last day on which the waiver is to hold.")
    lock_project(session, run.project)
    row = session.scalar(select(FindingRow).filter_by(run_id=run.id, fingerprint=fingerprint))
    if not row:
        raise NotFoundError("The run has no finding with that fingerprint.")
    key = {"model_id": run.model_id, "fingerprint": fingerprint}
    waiver = session.scalar(select(StoredWaiver).filter_by(**key)) or StoredWaiver(id=token_hex(8), **key)
    waiver.subject = f"{', '.join(dict.fromkeys(row.document['ops'])) or 'The whole model'} on {row.target}"[:300]
    waiver.reason, waiver.author, waiver.expires = reason, author, expires
    waiver.made_by, waiver.created_at = caller.token, now()
    session.add(waiver)
    session.flush()
    _report_again(session, waiver, expires)
    return waiver


def remove(session: Session, waiver: StoredWaiver) -> None:
    _report_again(session, waiver, now().date() - timedelta(days=1))
    session.delete(waiver)


def one(session: Session, caller: Caller, waiver_id: str) -> StoredWaiver:
    query = select(StoredWaiver).join(Model).where(caller.sees(Model.project), StoredWaiver.id == waiver_id)
    if not (found := session.scalar(query)):
        raise NotFoundError("There is no such waiver.")
    return found


def newest(
    session: Session,
    caller: Caller,
    *,
    limit: int,
    offset: int = 0,
    project: str | None = None,
    model: str | None = None,
) -> Sequence[StoredWaiver]:
    wanted = [column == value for column, value in ((Model.project, project), (Model.id, model)) if value is not None]
    query = select(StoredWaiver).join(Model).where(caller.sees(Model.project), *wanted)
    return session.scalars(query.order_by(StoredWaiver.created_at.desc()).limit(limit).offset(offset)).all()


def _report_again(session: Session, waiver: StoredWaiver, end: date) -> None:
    has_finding = exists().where(FindingRow.run_id == Run.id, FindingRow.fingerprint == waiver.fingerprint)
    checks.report_again(session, select(Run.id).where(Run.model_id == waiver.model_id, has_finding), end)
