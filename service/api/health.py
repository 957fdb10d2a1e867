"""Liveness, readiness and Prometheus metrics."""

import hmac
from collections.abc import Iterator
from typing import Annotated, get_args

from fastapi import APIRouter, Depends, Request, Response
from fastapi.security import HTTPAuthorizationCredentials
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from opblame.service.api.auth import bearer, unauthorized
from opblame.service.context import TheStore
from opblame.service.schemas.problems import documented
from opblame.store.access import digest
from opblame.store.core import Store
from opblame.store.queues import queue_of
from opblame.store.runs.tables import Run
from opblame.store.sweeps.tables import Sweep, SweepPart, SweepStatus
from opblame.store.tables import Blob, RunStatus, Work, now

router = APIRouter(tags=["operating"])


@router.get("/healthz")
async def alive() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@router.get("/readyz", responses=documented(503))
def ready(store: TheStore) -> dict[str, str]:
    """The database and the file store answer too."""
    with store.database.read() as session:
        session.execute(select(Run.id).limit(1))
    store.files.check()
    return {"status": "ok"}


@router.get(
    "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}, **documented(401, 503)}
)
def metrics(
    request: Request, store: TheStore, credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(bearer)]
) -> Response:
    """For Prometheus. Takes `OPBLAME_METRICS_TOKEN` or the admin token, since it counts across projects."""
    accepted = [request.app.state.admin_digest]
    if store.settings.metrics_token:
        accepted.append(digest(store.settings.metrics_token.get_secret_value()))
    if not credentials or not any(hmac.compare_digest(digest(credentials.credentials), known) for known in accepted):
        raise unauthorized()
    return Response(generate_latest(request.app.state.metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class StoreCollector(Collector):
    """Read from the database at each scrape, so that any one API process speaks for the whole fleet."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with self.store.database.read() as session:
            families = [
                _by_status(session, "opblame_runs", "Runs", Run, RunStatus),
                _by_status(session, "opblame_sweeps", "Sweeps", Sweep, SweepStatus),
                _by_status(session, "opblame_sweep_parts", "Parts of sweeps", SweepPart, RunStatus),
            ]
            oldest = session.scalar(select(func.min(Run.created_at)).where(Run.status == "queued"))
            stored = session.scalar(select(func.sum(Blob.size)))
            workers = self.store.queues.live_workers(session)
            served = [queue_of(worker) for worker in workers if not worker.draining]
            runs, parts = (_unserved(session, table, served) for table in (Run, SweepPart))

        yield from families
        yield GaugeMetricFamily("opblame_runs_without_worker", "Queued runs that no live worker serves.", runs)
        yield GaugeMetricFamily("opblame_sweep_parts_without_worker", "Queued parts that no live worker serves.", parts)
        age = (now() - oldest).total_seconds() if oldest else 0
        yield GaugeMetricFamily("opblame_oldest_queued_seconds", "Age of the oldest queued run.", age)
        yield GaugeMetricFamily("opblame_workers", "Live workers.", len(workers))
        gpus = sum(bool(worker.gpu) for worker in workers)
        yield GaugeMetricFamily("opblame_gpu_workers", "Live workers that have a GPU.", gpus)
        yield GaugeMetricFamily("opblame_stored_bytes", "Size of the stored files.", float(stored or 0))


def _by_status(
    session: Session, name: str, what: str, table: type[Work | Sweep], statuses: object
) -> GaugeMetricFamily:
    counts = dict(session.execute(select(table.status, func.count()).group_by(table.status)).all())
    family = GaugeMetricFamily(name, f"{what}, by status.", labels=["status"])
    for status in get_args(statuses):
        family.add_metric([status], counts.get(status, 0))
    return family


def _unserved(session: Session, table: type[Work], served: list[str]) -> int:
    waiting = table.status == "queued", func.coalesce(table.queue, "").not_in(served)
    return session.scalars(select(func.count()).where(*waiting)).one()
