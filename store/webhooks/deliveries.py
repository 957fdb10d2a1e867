"""The life of a delivery, and the endpoints that deliveries go to. Each step is inside the caller's transaction."""

from collections.abc import Sequence
from datetime import datetime
from secrets import token_hex

from pydantic import BaseModel, ConfigDict
from sqlalchemy import select
from sqlalchemy.orm import Session

from opblame.integrations.http import parse_url
from opblame.store.access import lock_project
from opblame.store.errors import ConflictError
from opblame.store.runs.tables import Run
from opblame.store.secrets import Secrets
from opblame.store.webhooks import tasks
from opblame.store.webhooks.tables import Delivery, DeliveryStatus, Endpoint

MINUTE, HOUR = 60, 3600
PAUSES: Sequence[float] = (5, 5 * MINUTE, 30 * MINUTE, 2 * HOUR, 5 * HOUR, 10 * HOUR, 14 * HOUR, 20 * HOUR, 24 * HOUR)
"""The schedule that Standard Webhooks suggests."""
GONE = 410
MAX_ENDPOINTS = 20
ATTEMPTS_KEPT = 50


class Attempt(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    at: datetime
    seconds: float
    response: int | None = None
    """The HTTP status."""
    error: str | None = None
    """Why there was no response."""


def add_endpoint(secrets: Secrets, session: Session, project: str, url: str, secret: str, site: str) -> Endpoint:
    lock_project(session, project)
    if len(session.scalars(select(Endpoint.id).filter_by(project=project)).all()) >= MAX_ENDPOINTS:
        raise ConflictError(f"The project has {MAX_ENDPOINTS} endpoints, which is the limit. Delete one.")
    parts = parse_url(url)
    shown = f"{parts.scheme}://{parts.netloc.decode()}" + ("" if parts.raw_path == b"/" else "/…")
    hidden = {"address": secrets.encrypt(url), "secret": secrets.encrypt(secret)}
    endpoint = Endpoint(id=token_hex(8), project=project, url=shown, site=site, **hidden)
    session.add(endpoint)
    return endpoint


def announce(session: Session, run: Run) -> None:
    """Owe each of the project's endpoints the news that the run has ended."""
    endpoints = select(Endpoint).filter_by(project=run.project, enabled=True)
    # The lock keeps an endpoint that is being deleted from failing the transaction that ends the run.
    for endpoint in session.scalars(endpoints.with_for_update(read=True, key_share=True)).all():
        add(session, endpoint, run.id)


def add(session: Session, endpoint: Endpoint, run_id: str | None) -> Delivery:
    delivery = Delivery(id=f"msg_{token_hex(12)}", endpoint=endpoint, run_id=run_id)
    queue(session, delivery)
    session.add(delivery)
    return delivery


def queue(session: Session, delivery: Delivery) -> None:
    if not delivery.endpoint.enabled:
        raise ConflictError("The endpoint is disabled. Enable it first.")
    delivery.status = "pending"
    tasks.start_afresh(session, delivery)


def record(session: Session, delivery: Delivery, attempt: Attempt, wait: float | None) -> None:
    """`wait` is the least pause before another attempt, or None where another can't help."""
    delivery.attempts = [*delivery.attempts, attempt.model_dump(mode="json")][-ATTEMPTS_KEPT:]
    if attempt.response and 200 <= attempt.response < 300:
        _end(delivery, "delivered")
    elif attempt.response == GONE:
        delivery.endpoint.enabled = False
        _end(delivery, "failed")
    elif wait is None or not tasks.back_off(session, delivery, PAUSES, wait):
        _end(delivery, "failed")


def _end(delivery: Delivery, status: DeliveryStatus) -> None:
    delivery.status = status
    tasks.rest(delivery)
