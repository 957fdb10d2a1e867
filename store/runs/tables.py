"""The tables of runs and their reports. A change here needs a migration in `migrations/versions`."""

from datetime import datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    UniqueConstraint,
    false,
)
from sqlalchemy.orm import Mapped, mapped_column, relationship

from opblame.store.tables import Base, Project, Role, Work
from opblame.verifier.schema.options import Precision
from opblame.verifier.schema.report import Kind, Severity, Stage, Status, Verdict

OUTPUT_ROLES: tuple[Role, ...] = ("reproducers", "engine")


class Run(Work, Base):
    __tablename__ = "runs"
    __table_args__ = (
        UniqueConstraint("project", "idempotency_key"),
        Index(None, "project", "created_at"),
        Index(None, "project", "request_digest"),
        Index(None, "project", "name", "on_default_branch", "created_at"),
        *(Index(None, column, "created_at") for column in ("status", "verdict", "name", "branch")),
    )

    project: Mapped[str] = mapped_column(ForeignKey(Project.name))
    model: Mapped[str]
    model_sha256: Mapped[str]
    precision: Mapped[Precision]
    options: Mapped[dict[str, Any]] = mapped_column(JSON)
    save_engine: Mapped[bool]
    request_digest: Mapped[str]
    idempotency_key: Mapped[str | None]
    rerun_of: Mapped[str | None]

    name: Mapped[str]
    repository: Mapped[str | None]
    commit: Mapped[str | None]
    branch: Mapped[str | None]
    default_branch: Mapped[str | None]
    pull_request: Mapped[int | None]
    on_default_branch: Mapped[bool]
    baseline: Mapped[str | None]
    """Looked up when the run is submitted, and for good when it gets its report."""

    crashed: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether its `error` is a failure of opblame or its workers, and not of what was sent."""
    verdict: Mapped[Verdict | None]
    errors: Mapped[int] = mapped_column(default=0)
    warnings: Mapped[int] = mapped_column(default=0)
    fingerprint: Mapped[str | None]
    """That of the worker that wrote the report, if other runs may reuse it."""
    reused_from: Mapped[str | None]

    files: Mapped[list["RunFile"]] = relationship(order_by="RunFile.position")


class RunFile(Base):
    """A file that a run was given or wrote. The row outlives the content."""

    __tablename__ = "run_files"

    run_id: Mapped[str] = mapped_column(ForeignKey(Run.id), primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    role: Mapped[Role]
    name: Mapped[str]
    sha256: Mapped[str]
    size: Mapped[int] = mapped_column(BigInteger)


class StoredReport(Base):
    __tablename__ = "reports"

    run_id: Mapped[str] = mapped_column(ForeignKey(Run.id), primary_key=True)
    summary: Mapped[str]
    """The document without its rows of ops, which are most of it."""
    document: Mapped[str]


class FindingRow(Base):
    __tablename__ = "findings"

    run_id: Mapped[str] = mapped_column(ForeignKey(StoredReport.run_id), primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    severity: Mapped[Severity]
    target: Mapped[str]
    stage: Mapped[Stage]
    kind: Mapped[Kind]
    fingerprint: Mapped[str]
    document: Mapped[dict[str, Any]] = mapped_column(JSON)


class FindingOp(Base):
    """Each distinct op that a finding names. It repeats all that is filtered on, so a search reads one index."""

    __tablename__ = "finding_ops"
    __table_args__ = (
        ForeignKeyConstraint(["run_id", "position"], [FindingRow.run_id, FindingRow.position]),
        Index(
            "ix_finding_ops_search",
            *("op", "created_at", "run_id", "position"),
            *("project", "branch", "precision", "target", "severity", "stage", "kind"),
        ),
    )

    run_id: Mapped[str] = mapped_column(primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    op: Mapped[str] = mapped_column(primary_key=True)
    created_at: Mapped[datetime]
    project: Mapped[str]
    branch: Mapped[str | None]
    precision: Mapped[Precision]
    target: Mapped[str]
    severity: Mapped[Severity]
    stage: Mapped[Stage]
    kind: Mapped[Kind]


class OpRow(Base):
    __tablename__ = "op_results"

    run_id: Mapped[str] = mapped_column(ForeignKey(StoredReport.run_id), primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    target: Mapped[str]
    node: Mapped[str]
    op: Mapped[str]
    status: Mapped[Status]
    error: Mapped[float | None]
    """Infinite where the report says `nan`, which SQLite can't hold."""
    allowed: Mapped[float | None]
    document: Mapped[dict[str, Any]] = mapped_column(JSON)
