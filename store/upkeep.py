"""Chores that every worker does. Each looks only at the present state, so it is safe to repeat, race or cut short."""

import logging
from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import delete, exists, or_, select, update

from opblame.store.core import Store
from opblame.store.queues import TASK_WORKFLOWS, WORKFLOWS, able, queue_of
from opblame.store.runs.tables import Run, RunFile
from opblame.store.sweeps.tables import Sweep, SweepCase, SweepReproducer
from opblame.store.tables import ACTIVE, Blob, SentForm, SignIn, Work, Worker, now
from opblame.store.webhooks import checks, tasks
from opblame.store.webhooks.tables import Check, Delivery
from opblame.store.work import NOUNS, STEPS

log = logging.getLogger(__name__)

LEFTOVERS_LAST = timedelta(days=1)
"""Broken-off uploads, dead workers' rows and finished DBOS workflows."""


def take_over(store: Store) -> None:
    """Queue again the work whose worker has died."""
    for table, steps in STEPS.items():
        with store.database.write() as session:
            alive = exists().where(Worker.id == table.worker, Worker.alive_until > store.database.clock(session))
            lost = select(table).where(table.status == "running", ~alive).with_for_update(skip_locked=True)
            for work in session.scalars(lost).all():
                log.warning("Taking over from a dead worker", extra={NOUNS[table]: work.id, "worker": work.worker})
                steps.retry(store, session, work, "Its worker died each time, perhaps for lack of memory.")


def replace_failed_jobs(store: Store) -> None:
    """Queue again the work whose job ended without settling it, as when a worker stops during a database outage."""
    client = store.queues.client
    for table, steps in STEPS.items():
        for job in client.list_workflows(name=WORKFLOWS[table], status="ERROR", load_output=False):
            with store.database.write() as session:
                if job.input and (work := steps.held(session, job.input["args"][0], job.workflow_id)):
                    steps.retry(store, session, work, "Its job failed each time; the workers' logs say how.")
            client.delete_workflow(job.workflow_id)


def queue_lost_tasks(store: Store) -> None:
    """Give a job to each webhook's task whose own has failed, or that an earlier release left due."""
    client = store.queues.client
    for table, name in TASK_WORKFLOWS.items():
        failed = [
            job.workflow_id
            for job in client.list_workflows(name=name, status="ERROR", load_input=False, load_output=False)
        ]
        lost = select(table).where(table.due_at.is_not(None), table.lease.is_(None) | table.lease.in_(failed))
        with store.database.read() as session:
            is_any = session.scalar(lost.limit(1)) is not None
        if is_any:
            with store.database.write() as session:
                for task in session.scalars(lost.with_for_update(skip_locked=True)).all():
                    tasks.schedule(session, task, ((task.due_at or now()) - now()).total_seconds())
        if failed:
            client.delete_workflows(failed)


def place_waiting(store: Store) -> None:
    """Move the work that is on no live worker's queue to one that can take it, and share out sweeps' parts."""
    for table in STEPS:
        with store.database.read() as session:
            workers = [worker for worker in store.queues.live_workers(session) if not worker.draining]
            unserved = or_(table.queue.is_(None), table.queue.not_in(map(queue_of, workers)))
            waiting = session.scalars(
                select(table).where(table.status == "queued", unserved).order_by(table.created_at)
            )
            ready = [work for work in waiting if able(workers, work)]
        _move(store, ready)
    with store.database.read() as session:
        misplaced = list(store.queues.misplaced_parts(session))
    _move(store, misplaced)


def _move(store: Store, waiting: Sequence[Work]) -> None:
    """Queue each anew, unless it has been started or moved since it was read."""
    for seen in waiting:
        with store.database.write() as session:
            unchanged = select(type(seen)).filter_by(id=seen.id, status="queued", job=seen.job)
            if work := session.scalar(unchanged.with_for_update(skip_locked=True)):
                store.queues.dispatch(session, work)


def tidy(store: Store) -> None:
    """Delete files past their retention, old webhook logs and leftovers, and take back statuses whose waivers ended."""
    stale = now() - LEFTOVERS_LAST
    expired = now() - timedelta(days=store.settings.keep_files_days)
    needed = exists().where(
        RunFile.sha256 == Blob.sha256, RunFile.run_id == Run.id, Run.project == Blob.project, Run.status.in_(ACTIVE)
    )
    in_matrix = exists().where(
        SweepReproducer.sha256 == Blob.sha256,
        SweepReproducer.sweep_id == Sweep.id,
        Sweep.project == Blob.project,
        or_(Sweep.status.in_(ACTIVE), exists().where(SweepCase.sweep_id == Sweep.id, SweepCase.standing)),
    )
    with store.database.write() as session:
        unlist = update(Blob).where(Blob.sha256.is_not(None), Blob.used_at < expired, ~needed, ~in_matrix)
        session.execute(unlist.values(sha256=None, used_at=stale))
        session.execute(delete(SignIn).where(SignIn.expires_at < now()))
        session.execute(delete(Worker).where(Worker.alive_until < stale))
        session.execute(delete(SentForm).where(SentForm.expires_at < now()))
        checks.report_expired(session)
        is_settled = Check.status.not_in(checks.OPEN) & Check.holds_until.is_(None)
        session.execute(delete(Check).where(is_settled, Check.created_at < expired))
        session.execute(delete(Delivery).where(Delivery.due_at.is_(None), Delivery.created_at < expired))
        checks.purge(session)
        keys = session.scalars(select(Blob.key).where(Blob.sha256.is_(None), Blob.used_at <= stale)).all()
    store.files.discard(keys)

    client = store.queues.client
    while old := client.list_workflows(
        completed_before=stale.isoformat(), limit=500, load_input=False, load_output=False
    ):
        client.delete_workflows([workflow.workflow_id for workflow in old])
