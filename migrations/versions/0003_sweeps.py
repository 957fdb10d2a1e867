"""Sweeps, and names for endpoints."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("endpoints", sa.Column("name", sa.Text(), server_default="", nullable=False))
    op.create_table(
        "sweeps",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("options", sa.JSON(), nullable=False),
        sa.Column("idempotency_key", sa.Text(), nullable=True),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("verdict", sa.Text(), nullable=True),
        sa.Column("results", sa.JSON(), nullable=False),
        sa.Column("report", sa.Text(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("finished_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["project"], ["projects.name"], name="fk_sweeps_project"),
        sa.PrimaryKeyConstraint("id", name="pk_sweeps"),
        sa.UniqueConstraint("project", "idempotency_key", name="uq_sweeps_project_idempotency_key"),
    )
    op.create_index("ix_sweeps_project_created_at", "sweeps", ["project", "created_at"])
    op.create_table(
        "swept_versions",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("project", sa.Text(), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["project"], ["projects.name"], name="fk_swept_versions_project"),
        sa.PrimaryKeyConstraint("id", name="pk_swept_versions"),
        sa.UniqueConstraint("project", "target", "version", name="uq_swept_versions_project_target_version"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "sweep_cases",
        sa.Column("version_id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("sweep_id", sa.Text(), nullable=False),
        sa.Column("suite", sa.Text(), nullable=False),
        sa.Column("op", sa.Text(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=False),
        sa.Column("reproducer", sa.Text(), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("standing", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["sweep_id"], ["sweeps.id"], name="fk_sweep_cases_sweep_id", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["version_id"], ["swept_versions.id"], name="fk_sweep_cases_version_id"),
        sa.PrimaryKeyConstraint("version_id", "name", "sweep_id", name="pk_sweep_cases"),
    )
    op.create_index(
        "ix_sweep_cases_of_sweep", "sweep_cases", ["sweep_id", "version_id", "op", "name", "outcome", "suite"]
    )
    op.create_index(
        "ix_sweep_cases_standing", "sweep_cases", ["version_id", "standing", "op", "name", "outcome", "suite"]
    )
    op.create_table(
        "sweep_parts",
        sa.Column("sweep_id", sa.Text(), nullable=False),
        sa.Column("turn", sa.Integer(), nullable=False),
        sa.Column("target", sa.Text(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("version", sa.Text(), nullable=True),
        sa.Column("report", sa.Text(), nullable=True),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("needs", sa.JSON(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("progress", sa.Text(), nullable=False),
        sa.Column("queue", sa.Text(), nullable=True),
        sa.Column("job", sa.Text(), nullable=True),
        sa.Column("worker", sa.Text(), nullable=True),
        sa.Column("failed_attempts", sa.Integer(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("finished_at", sa.DateTime(timezone=True), nullable=True),
        sa.ForeignKeyConstraint(["sweep_id"], ["sweeps.id"], name="fk_sweep_parts_sweep_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name="pk_sweep_parts"),
        sa.UniqueConstraint("sweep_id", "turn", name="uq_sweep_parts_sweep_id_turn"),
    )
    op.create_index("ix_sweep_parts_created_at", "sweep_parts", ["created_at"])
    op.create_index("ix_sweep_parts_status", "sweep_parts", ["status"])
    op.create_table(
        "sweep_reproducers",
        sa.Column("sweep_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("start", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["sweep_id"], ["sweeps.id"], name="fk_sweep_reproducers_sweep_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("sweep_id", "name", name="pk_sweep_reproducers"),
    )
    op.create_index("ix_sweep_reproducers_sha256", "sweep_reproducers", ["sha256"])
