"""Tells a run on which opblame crashed from one that it refused."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("runs", sa.Column("crashed", sa.Boolean(), server_default=sa.false(), nullable=False))
