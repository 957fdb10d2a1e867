"""Sweeps, and names for endpoints."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("endpoints", sa.Column("name", sa.Text(), server_default="", nullable=False))
