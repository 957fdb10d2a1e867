"""Deletes a run, so that all is as if it had never been submitted."""

from collections.abc import Iterator

from sqlalchemy import delete, exists, select, update
from sqlalchemy.orm import Session

from opblame.store.access import lock_project
from opblame.store.errors import NotFoundError
from opblame.store.runs import models, origins
from opblame.store.runs.tables import (
    FindingOp,
    FindingRow,
    Model,
    ModelState,
    OpRow,
    Run,
    RunFile,
    StoredFix,
    StoredReport,
    TargetRow,
)
from opblame.store.stats import steps as stats_steps
from opblame.store.tables import Blob
from opblame.store.webhooks import checks
from opblame.store.webhooks.tables import Delivery
from opblame.verifier.schema.report import Report


def remove(session: Session, run: Run) -> list[str]:
    """Its job stops. Returns the keys of the files that only it used, to be discarded after the commit."""
    lock_project(session, run.project)
    if not session.get(Run, run.id, with_for_update=True, populate_existing=True):
        raise NotFoundError("There is no such run.")
    if run.status == "done" and not run.fix:
        others = _reports(session, run, newest_first=False), _reports(session, run, newest_first=True)
        stats_steps.take_back(session, run, _report(session, run), *others)
    checks.forget_run(session, run)
    keys = _release_files(session, run)
    session.get_one(Model, run.model_id, with_for_update={"key_share": True})
    session.execute(delete(ModelState).filter_by(model_id=run.model_id))
    for table in (Delivery, TargetRow, FindingOp, FindingRow, OpRow, StoredFix, StoredReport, RunFile):
        session.execute(delete(table).where(table.run_id == run.id))
    session.execute(delete(Run).filter_by(id=run.id))

    same_request = update(Run).filter_by(project=run.project, request_digest=run.request_digest)
    session.execute(same_request.filter_by(reused_from=run.id).values(reused_from=None))
    for later in session.scalars(select(Run).filter_by(model_id=run.model_id, baseline=run.id)).all():
        later.baseline = origins.baseline(session, later)
    if session.scalar(select(exists().where(Run.model_id == run.model_id))):
        models.refresh(session, run.model_id)
    else:
        session.execute(delete(Model).filter_by(id=run.model_id))
    return keys


def _release_files(session: Session, run: Run) -> list[str]:
    own = Blob.sha256.in_(select(RunFile.sha256).filter_by(run_id=run.id))
    shared = exists().where(
        RunFile.sha256 == Blob.sha256, RunFile.run_id == Run.id, Run.project == run.project, Run.id != run.id
    )
    unlist = update(Blob).where(Blob.project == run.project, own, ~shared).values(sha256=None)
    return list(session.scalars(unlist.returning(Blob.key)))


def _report(session: Session, run: Run) -> Report:
    return Report.model_validate_json(session.scalars(select(StoredReport.document).filter_by(run_id=run.id)).one())


def _reports(session: Session, run: Run, newest_first: bool) -> Iterator[tuple[Run, Report]]:
    """Of the model's other runs, each read only when it is asked for."""
    same = select(Run).filter_by(model_id=run.model_id, precision=run.precision, status="done", fix=None)
    order = Run.created_at.desc() if newest_first else Run.created_at
    for other in session.scalars(same.where(Run.id != run.id).order_by(order)).all():
        yield other, _report(session, other)
