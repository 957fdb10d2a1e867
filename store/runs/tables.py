"""The tables of runs and their reports. A change here needs a migration in `migrations/versions`."""

import hashlib
import json
from datetime import date, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    ColumnElement,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    UniqueConstraint,
    exists,
    false,
    text,
)
from sqlalchemy.orm import InstrumentedAttribute, Mapped, mapped_column, relationship

from opblame.store.tables import Base, Project, Role, Work, now
from opblame.verifier.schema.options import Precision
from opblame.verifier.schema.report import Kind, Severity, Stage, Status, Verdict

OUTPUT_ROLES: tuple[Role, ...] = ("reproducers", "engine", "fixed", "fixed_data")
ASIDE, NO_BRANCH, DEFAULT_BRANCH = range(3)


class Run(Work, Base):
    __tablename__ = "runs"
    __table_args__ = (
        UniqueConstraint("project", "idempotency_key"),
        Index(None, "project", "created_at"),
        Index(None, "project", "request_digest"),
        Index(None, "project", "name", "on_default_branch", "created_at"),
        Index("ix_runs_history", "model_id", "tier", "as_of", "created_at"),
        *(Index(None, column, "created_at") for column in ("status", "verdict", "name", "branch", "model_id")),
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
    fix: Mapped[str | None]
    """For a run that repairs its model, the name of the file to make. Its report is of that file, so counts nowhere."""
    fix_of: Mapped[str | None]
    waivers: Mapped[list[dict[str, Any]]] = mapped_column(JSON, default=list, nullable=True)
    """Those that came with it."""

    name: Mapped[str]
    repository: Mapped[str | None]
    commit: Mapped[str | None] = mapped_column(index=True)
    branch: Mapped[str | None]
    default_branch: Mapped[str | None]
    pull_request: Mapped[int | None]
    on_default_branch: Mapped[bool]
    from_fork: Mapped[bool] = mapped_column(default=False, server_default=false())
    model_id: Mapped[str] = mapped_column(server_default=text("''"))
    as_of: Mapped[datetime | None]
    """Its place in the model's history: when it was submitted, or the first run of its commit or that it repeats."""
    tier: Mapped[int] = mapped_column(default=ASIDE, server_default=text("0"))
    """Only a model's runs of its highest tier count towards its state, and never those that are `ASIDE`."""
    baseline: Mapped[str | None]
    """Looked up when the run is submitted, and for good when it gets its report."""

    share: Mapped[float | None]
    """How much of its work is done, while it runs."""
    found: Mapped[list[dict[str, Any]] | None] = mapped_column(JSON(none_as_null=True), deferred=True)
    """Its findings so far, while it runs. They count nowhere."""
    stopped: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether a limit cut its report short."""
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
    sha256: Mapped[str] = mapped_column(index=True)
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
    waived_until: Mapped[date | None]
    """The last day of the run's own waivers for it."""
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


class TargetRow(Base):
    """One target of one report. It repeats what orders a model's history."""

    __tablename__ = "target_results"
    __table_args__ = (
        Index("ix_target_results_history", "model_id", "tier", "precision", "target", "as_of", "created_at"),
    )

    run_id: Mapped[str] = mapped_column(ForeignKey(StoredReport.run_id), primary_key=True)
    target: Mapped[str] = mapped_column(primary_key=True)
    verdict: Mapped[Verdict]
    has_gaps: Mapped[bool]
    metrics: Mapped[dict[str, dict[str, Any]]] = mapped_column(JSON)
    """The means, by output and metric."""
    model_id: Mapped[str]
    precision: Mapped[Precision]
    tier: Mapped[int]
    as_of: Mapped[datetime]
    created_at: Mapped[datetime]


class StoredFix(Base):
    __tablename__ = "fixes"

    run_id: Mapped[str] = mapped_column(ForeignKey(StoredReport.run_id), primary_key=True)
    document: Mapped[str]


class Model(Base):
    __tablename__ = "models"

    id: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str] = mapped_column(ForeignKey(Project.name))
    repository: Mapped[str | None]
    name: Mapped[str]
    retired_at: Mapped[datetime | None]
    """The runs before this do not count towards its state."""
    retired: Mapped[bool] = mapped_column(server_default=false())
    """No run has counted since."""


class ModelState(Base):
    """The run that speaks for a model on one target at one precision."""

    __tablename__ = "model_states"

    model_id: Mapped[str] = mapped_column(ForeignKey(Model.id, ondelete="CASCADE"), primary_key=True)
    precision: Mapped[Precision] = mapped_column(primary_key=True)
    target: Mapped[str] = mapped_column(primary_key=True)
    run_id: Mapped[str] = mapped_column(ForeignKey(Run.id))
    since_id: Mapped[str] = mapped_column(ForeignKey(Run.id))
    error_id: Mapped[str | None]
    """A later run that should have spoken for it, and ended with no report."""


class StoredWaiver(Base):
    """One that was made here, for one finding of one model."""

    __tablename__ = "waivers"
    __table_args__ = (UniqueConstraint("model_id", "fingerprint"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    model_id: Mapped[str] = mapped_column(ForeignKey(Model.id, ondelete="CASCADE"))
    fingerprint: Mapped[str]
    subject: Mapped[str]
    reason: Mapped[str]
    author: Mapped[str]
    expires: Mapped[date]
    made_by: Mapped[str | None]
    created_at: Mapped[datetime]


def model_id(project: str, repository: str | None, name: str) -> str:
    return hashlib.sha256(json.dumps([project, repository, name]).encode()).hexdigest()[:16]


def is_waived(model: InstrumentedAttribute[str] = Run.model_id) -> ColumnElement[bool]:
    """Of a `FindingRow`, today. `model` is the column of the query that holds its model's id."""
    today = now().date()
    made_here = (
        exists()
        .where(
            StoredWaiver.model_id == model,
            StoredWaiver.fingerprint == FindingRow.fingerprint,
            StoredWaiver.expires >= today,
        )
        .correlate_except(StoredWaiver)
    )
    return (FindingRow.waived_until.is_not(None) & (FindingRow.waived_until >= today)) | made_here
