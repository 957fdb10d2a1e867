"""The tables of sweeps. A change here needs a migration in `migrations/versions`."""

from datetime import datetime
from typing import Any, Literal

from sqlalchemy import JSON, BigInteger, ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column, relationship

from opblame.store.tables import AnyText, Base, Project, Work, now
from opblame.verifier.schema.report import Verdict
from opblame.verifier.schema.sweep import Outcome, Suite

SweepStatus = Literal["queued", "running", "done", "cancelled"]


class Sweep(Base):
    __tablename__ = "sweeps"
    __table_args__ = (UniqueConstraint("project", "idempotency_key"), Index(None, "project", "created_at"))

    id: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str] = mapped_column(ForeignKey(Project.name))
    options: Mapped[dict[str, Any]] = mapped_column(JSON)
    idempotency_key: Mapped[str | None]

    status: Mapped[SweepStatus] = mapped_column(AnyText)
    verdict: Mapped[Verdict | None]
    results: Mapped[list[dict[str, Any]]] = mapped_column(JSON, default=list)
    """For each version of a target: how many cases have had each outcome so far, and at the end what was left out."""
    report: Mapped[str | None] = mapped_column(deferred=True)

    created_at: Mapped[datetime] = mapped_column(default=now)
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]


class SweepPart(Work, Base):
    """One part of a sweep on one target, which is one job."""

    __tablename__ = "sweep_parts"
    __table_args__ = (UniqueConstraint("sweep_id", "turn"), Index(None, "status"))

    sweep_id: Mapped[str] = mapped_column(ForeignKey(Sweep.id, ondelete="CASCADE"))
    turn: Mapped[int]
    """Its place among the sweep's parts on all targets."""
    target: Mapped[str]
    number: Mapped[int]
    version: Mapped[str | None]
    report: Mapped[str | None] = mapped_column(deferred=True)
    """Kept until the sweep's own is made."""

    sweep: Mapped[Sweep] = relationship()


class SweptVersion(Base):
    """One version of a target, and so a column of the project's support matrix."""

    __tablename__ = "swept_versions"
    __table_args__ = (UniqueConstraint("project", "target", "version"), {"sqlite_autoincrement": True})

    id: Mapped[int] = mapped_column(primary_key=True)
    """Never used again, since pages' addresses hold it."""
    project: Mapped[str] = mapped_column(ForeignKey(Project.name))
    target: Mapped[str]
    version: Mapped[str]


class SweepCase(Base):
    """Each index holds all that the matrix reads: the first for a project, the second for one sweep."""

    __tablename__ = "sweep_cases"
    __table_args__ = (
        Index("ix_sweep_cases_standing", "version_id", "standing", "op", "name", "outcome", "suite"),
        Index("ix_sweep_cases_of_sweep", "sweep_id", "version_id", "op", "name", "outcome", "suite"),
    )

    version_id: Mapped[int] = mapped_column(ForeignKey(SweptVersion.id), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    sweep_id: Mapped[str] = mapped_column(ForeignKey(Sweep.id, ondelete="CASCADE"), primary_key=True)
    suite: Mapped[Suite] = mapped_column(AnyText)
    op: Mapped[str]
    outcome: Mapped[Outcome] = mapped_column(AnyText)
    detail: Mapped[str]
    reproducer: Mapped[str]
    created_at: Mapped[datetime]
    standing: Mapped[bool]
    """Whether this is the result that stands for the case on this version: the latest one that checked it."""


class SweepReproducer(Base):
    """A zip, as a byte range of a stored file. A part's zips are stored end to end, so that none need be opened."""

    __tablename__ = "sweep_reproducers"

    sweep_id: Mapped[str] = mapped_column(ForeignKey(Sweep.id, ondelete="CASCADE"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    sha256: Mapped[str] = mapped_column(index=True)
    start: Mapped[int] = mapped_column(BigInteger)
    size: Mapped[int] = mapped_column(BigInteger)
