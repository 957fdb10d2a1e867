"""Sweeps and their reproducers, as both the API and the dashboard show them."""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta

from fastapi.responses import StreamingResponse
from sqlalchemy.orm import Session

from opblame.service.presenters import runs as run_presenter
from opblame.service.schemas import sweeps as schemas
from opblame.store.access import Caller
from opblame.store.core import Store
from opblame.store.queues import able
from opblame.store.sweeps import queries as sweep_queries
from opblame.store.sweeps.tables import Sweep, SweepPart
from opblame.store.tables import ACTIVE, Worker, now

LULL = timedelta(seconds=5)
"""A shorter gap between two parts is not worth a word."""


def show_sweeps(store: Store, session: Session, sweeps: Sequence[Sweep]) -> list[schemas.Sweep]:
    workers, parts = store.queues.live_workers(session), sweep_queries.parts(session, sweeps)
    return [_show(sweep, parts[sweep.id], workers) for sweep in sweeps]


def show_sweep(store: Store, session: Session, sweep: Sweep) -> schemas.Sweep:
    return show_sweeps(store, session, [sweep])[0]


def download(store: Store, caller: Caller, sweep_id: str, name: str) -> StreamingResponse:
    with store.database.read() as session:
        blob, byte_range = sweep_queries.reproducer(session, caller, sweep_id, name)
    return run_presenter.attachment(store, f"{name}.zip", blob, byte_range)


def _show(sweep: Sweep, parts: Sequence[SweepPart], workers: Sequence[Worker]) -> schemas.Sweep:
    shown, statuses = schemas.Sweep.model_validate(sweep), Counter(part.status for part in parts)
    shown.parts, shown.parts_done, shown.parts_failed = len(parts), statuses["done"], statuses["error"]
    if sweep.status in ACTIVE:
        counts = {"running": statuses["running"], "given up": shown.parts_failed}
        steps = [f"{shown.parts_done} of {shown.parts} parts done", *(f"{n} {word}" for word, n in counts.items() if n)]
        shown.progress = ". ".join(filter(None, [", ".join(steps), _wait(parts, workers)]))
    return shown


def _wait(parts: Sequence[SweepPart], workers: Sequence[Worker]) -> str:
    alive = {worker.id for worker in workers}
    for part in parts:
        if (
            part.worker not in alive
            if part.status == "running"
            else part.status == "queued" and not able(workers, part)
        ):
            return run_presenter.progress(part, workers)
    is_moving = any(
        part.status == "running" or (part.finished_at and now() - part.finished_at < LULL) for part in parts
    )
    return "" if is_moving else "Waiting for its turn, which comes after runs"
