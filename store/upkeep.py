"""Chores that every worker does. Each looks only at the present state, so it is safe to repeat, race or cut short."""

import logging
from datetime import timedelta

from sqlalchemy import delete, exists, or_, select, update

from opblame.store import runs
from opblame.store.core import Store
from opblame.store.queues import VERIFY, able, queue_of
from opblame.store.tables import ACTIVE, Blob, Run, RunFile, SignIn, Worker, now
from opblame.store.webhook_tables import Check, Delivery

log = logging.getLogger(__name__)

LEFTOVERS_LAST = timedelta(days=1)
"""Broken-off uploads, dead workers' rows and finished DBOS workflows."""


def take_over(store: Store) -> None:
    """Queue again the runs whose worker has died."""
    with store.database.write() as session:
        alive = exists().where(Worker.id == Run.worker, Worker.alive_until > store.database.clock(session))
        lost = select(Run).where(Run.status == "running", ~alive).with_for_update(skip_locked=True)
        for run in session.scalars(lost).all():
            log.warning("Taking over the run of a dead worker", extra={"run": run.id, "worker": run.worker})
            runs.retry(store, session, run, "Its worker died each time, perhaps for lack of memory.")


def replace_failed_jobs(store: Store) -> None:
    """Queue again the runs whose job ended without settling them, as when a worker stops during a database outage."""
    client = store.queues.client
    for job in client.list_workflows(name=VERIFY, status="ERROR", load_output=False):
        with store.database.write() as session:
            if job.input and (run := runs.held(session, job.input["args"][0], job.workflow_id)):
                runs.retry(store, session, run, "Its job failed each time; the workers' logs say how.")
        client.delete_workflow(job.workflow_id)


def place_waiting(store: Store) -> None:
    """Move the runs that are on no live worker's queue to one that can take them."""
    with store.database.read() as session:
        workers = [worker for worker in store.queues.live_workers(session) if not worker.draining]
        unserved = Run.status == "queued", or_(Run.queue.is_(None), Run.queue.not_in(map(queue_of, workers)))
        waiting = session.scalars(select(Run).where(*unserved).order_by(Run.created_at))
        ready = [run.id for run in waiting if able(workers, run)]
    for run_id in ready:
        with store.database.write() as session:
            if run := session.scalar(select(Run).where(Run.id == run_id, *unserved).with_for_update(skip_locked=True)):
                store.queues.dispatch(session, run)


def sweep(store: Store) -> None:
    """Delete files that no run has used for the retention period, old webhook logs and leftovers. Reports stay."""
    stale = now() - LEFTOVERS_LAST
    expired = now() - timedelta(days=store.settings.keep_files_days)
    needed = exists().where(
        RunFile.sha256 == Blob.sha256, RunFile.run_id == Run.id, Run.project == Blob.project, Run.status.in_(ACTIVE)
    )
    with store.database.write() as session:
        unlist = update(Blob).where(Blob.sha256.is_not(None), Blob.used_at < expired, ~needed)
        session.execute(unlist.values(sha256=None, used_at=stale))
        session.execute(delete(SignIn).where(SignIn.expires_at < now()))
        session.execute(delete(Worker).where(Worker.alive_until < stale))
        for log_table in (Check, Delivery):
            session.execute(delete(log_table).where(log_table.due_at.is_(None), log_table.created_at < expired))
        keys = session.scalars(select(Blob.key).where(Blob.sha256.is_(None), Blob.used_at <= stale)).all()
    store.files.discard(keys)

    client = store.queues.client
    while old := client.list_workflows(
        completed_before=stale.isoformat(), limit=500, load_input=False, load_output=False
    ):
        client.delete_workflows([workflow.workflow_id for workflow in old])
