"""Checks as both the API and the dashboard show them."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from opblame.service.presenters import runs as run_presenter
from opblame.service.schemas import webhooks as schemas
from opblame.store.core import Store
from opblame.store.runs import results
from opblame.store.tables import ACTIVE, Worker, now
from opblame.store.webhooks.checks import OPEN
from opblame.store.webhooks.tables import Check

DOING = {
    "waiting": "Waiting for the pipeline's jobs to end.",
    "announcing": "Posting the pending status.",
    "fetching": "Fetching the artifacts.",
    "verifying": "Posting the final status.",
}


def show_checks(store: Store, session: Session, checks: Sequence[Check]) -> list[schemas.Check]:
    workers = store.queues.live_workers(session)
    judged = results.of_runs(session, [run for check in checks for run in check.runs])
    shown = list(map(schemas.Check.model_validate, checks))
    for check, view in zip(checks, shown, strict=True):
        view.progress = _progress(check, workers) if check.status in OPEN else ""
        for run in view.runs:
            run.result = judged[run.id].result if run.id in judged else None
    return shown


def _progress(check: Check, workers: Sequence[Worker]) -> str:
    if active := [run for run in check.runs if run.status in ACTIVE]:
        ended = f"{len(check.runs) - len(active)} of {len(check.runs)} runs have ended. " if check.runs[1:] else ""
        return f"{ended}{active[-1].name}: {run_presenter.progress(active[-1], workers)}"
    if all(worker.draining for worker in workers):
        return f"Waiting for a worker. {run_presenter.NO_WORKER}"
    if check.tries and check.due_at and check.due_at > now():
        return f"Waiting to try again, at {check.due_at:%H:%M} UTC."
    return DOING[check.status]
