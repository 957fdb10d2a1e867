"""The tables of webhooks. In: an integration has a check per pipeline. Out: an endpoint has a delivery per run."""

from datetime import date, datetime
from typing import Any, Literal

from sqlalchemy import JSON, BigInteger, ForeignKey, Index, UniqueConstraint, false, text, true
from sqlalchemy.orm import Mapped, mapped_column, relationship

from opblame.integrations.provider import State
from opblame.integrations.providers import ProviderName
from opblame.store.runs.tables import Run
from opblame.store.tables import AnyText, Base, Project, now

CheckStatus = Literal["waiting", "announcing", "fetching", "verifying", "done", "ignored", "failed"]
DeliveryStatus = Literal["pending", "delivered", "failed"]


class Task:
    """A row that is also a job for a worker. See `tasks`."""

    id: Mapped[str] = mapped_column(primary_key=True)
    created_at: Mapped[datetime] = mapped_column(default=now, index=True)
    due_at: Mapped[datetime | None] = mapped_column(index=True)
    """When its job is to start. None while it has none."""
    lease: Mapped[str | None]
    """The one DBOS workflow that may act on it."""
    tries: Mapped[int] = mapped_column(default=0)
    """Those begun since it last moved on."""


class Integration(Base):
    __tablename__ = "integrations"

    id: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str] = mapped_column(ForeignKey(Project.name))
    provider: Mapped[ProviderName] = mapped_column(AnyText)
    base_url: Mapped[str]
    repository: Mapped[str]
    token: Mapped[str]
    """Encrypted, as is `secret`."""
    secret: Mapped[str]
    label: Mapped[str] = mapped_column(default="", server_default=text("''"))
    """What sets its statuses' names apart from those of the repository's other integrations."""
    workflows: Mapped[str]
    artifacts: Mapped[str]
    allow_forks: Mapped[bool]
    require_model: Mapped[bool]
    options: Mapped[dict[str, Any]] = mapped_column(JSON)
    enabled: Mapped[bool] = mapped_column(default=True, server_default=true())
    deleted: Mapped[bool] = mapped_column(default=False, server_default=false())
    made_by: Mapped[str | None]
    """The id of the token that set it up."""
    created_at: Mapped[datetime] = mapped_column(default=now)


class Check(Task, Base):
    __tablename__ = "checks"
    __table_args__ = (
        UniqueConstraint("integration_id", "pipeline_id", "attempt"),
        Index(None, "integration_id", "slot"),
    )

    integration_id: Mapped[str] = mapped_column(ForeignKey(Integration.id, ondelete="CASCADE"))
    pipeline_id: Mapped[int] = mapped_column(BigInteger)
    attempt: Mapped[int] = mapped_column(BigInteger)
    slot: Mapped[str]
    pipeline: Mapped[dict[str, Any]] = mapped_column(JSON)
    site: Mapped[str]
    """The service's own address, for the links in statuses."""
    expects_model: Mapped[bool] = mapped_column(default=True)
    status: Mapped[CheckStatus] = mapped_column(AnyText)
    message: Mapped[str] = mapped_column(default="")
    posted: Mapped[State | None] = mapped_column(AnyText)
    holds_until: Mapped[date | None] = mapped_column(index=True)
    """The last day of a `success` that rests on waivers."""
    problems: Mapped[list[str]] = mapped_column(JSON, default=list)
    """What could not be verified. Anything here rules out `success`."""
    notes: Mapped[list[str]] = mapped_column(JSON, default=list)

    integration: Mapped[Integration] = relationship()
    runs: Mapped[list[Run]] = relationship(secondary="check_runs", order_by=Run.name)


class CheckRun(Base):
    __tablename__ = "check_runs"

    check_id: Mapped[str] = mapped_column(ForeignKey("checks.id", ondelete="CASCADE"), primary_key=True)
    run_id: Mapped[str] = mapped_column(ForeignKey(Run.id), primary_key=True, index=True)


class Endpoint(Base):
    __tablename__ = "endpoints"

    id: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str] = mapped_column(ForeignKey(Project.name), index=True)
    name: Mapped[str] = mapped_column(default="", server_default=text("''"))
    url: Mapped[str]
    """Without its path and query, which are often a secret."""
    address: Mapped[str] = mapped_column(server_default=text("''"))
    """The whole URL. Encrypted, as is `secret`."""
    secret: Mapped[str]
    site: Mapped[str]
    enabled: Mapped[bool] = mapped_column(default=True)
    made_by: Mapped[str | None]
    created_at: Mapped[datetime] = mapped_column(default=now)


class Delivery(Task, Base):
    __tablename__ = "deliveries"

    endpoint_id: Mapped[str] = mapped_column(ForeignKey(Endpoint.id, ondelete="CASCADE"), index=True)
    run_id: Mapped[str | None] = mapped_column(ForeignKey(Run.id))
    """None for a ping."""
    status: Mapped[DeliveryStatus] = mapped_column(AnyText)
    attempts: Mapped[list[dict[str, Any]]] = mapped_column(JSON, default=list)

    endpoint: Mapped[Endpoint] = relationship()
