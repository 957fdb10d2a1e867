"""Runs that leave a model unverified, live findings, statuses that rest on waivers, and encrypted endpoint URLs."""

from urllib.parse import urlsplit

import sqlalchemy as sa
from alembic import context, op

revision = "0007"
down_revision = "0006"

MOMENT = sa.DateTime(timezone=True)
TIERS = """
UPDATE runs SET tier = CASE
    WHEN pull_request IS NOT NULL OR fix IS NOT NULL OR from_fork THEN 0
    WHEN on_default_branch OR (default_branch IS NULL AND branch IN ('main', 'master')) THEN 2
    WHEN branch IS NULL THEN 1
    ELSE 0
END
"""


def upgrade() -> None:
    op.add_column("runs", sa.Column("tier", sa.Integer(), server_default=sa.text("0"), nullable=False))
    op.add_column("runs", sa.Column("stopped", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.add_column("runs", sa.Column("share", sa.Double()))
    op.add_column("runs", sa.Column("found", sa.JSON()))
    op.execute(TIERS)
    op.create_index("ix_runs_history", "runs", ["model_id", "tier", "as_of", "created_at"])
    op.add_column("model_states", sa.Column("error_id", sa.Text()))
    _mark_unverified()

    op.add_column("checks", sa.Column("holds_until", sa.Date()))
    op.create_index("ix_checks_holds_until", "checks", ["holds_until"])
    op.create_table(
        "sent_forms",
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("answer", sa.Text()),
        sa.Column("expires_at", MOMENT, nullable=False),
    )
    op.add_column("endpoints", sa.Column("address", sa.Text(), server_default=sa.text("''"), nullable=False))
    _encrypt_urls()


def _mark_unverified() -> None:
    connection = op.get_bind()
    names = "id", "model_id", "precision", "status", "tier", "as_of", "request_digest"
    runs = sa.table("runs", *map(sa.column, names), sa.column("options", sa.JSON))
    states = sa.table("model_states", *map(sa.column, ("model_id", "precision", "target", "run_id", "error_id")))
    for run in connection.execute(sa.select(runs).filter_by(status="error").order_by(runs.c.as_of)).all():
        earlier = sa.select(runs.c.id).where(
            runs.c.model_id == run.model_id,
            runs.c.tier <= run.tier,
            runs.c.as_of < run.as_of,
            runs.c.request_digest != run.request_digest,
        )
        marked = states.update().filter_by(model_id=run.model_id, precision=run.precision)
        if targets := run.options.get("targets"):
            marked = marked.where(states.c.target.in_([*targets, "onnx"]))
        connection.execute(marked.where(states.c.run_id.in_(earlier)).values(error_id=run.id))


def _encrypt_urls() -> None:
    connection, attributes = op.get_bind(), context.config.attributes
    table = sa.table("endpoints", *map(sa.column, ("id", "url", "address")))
    for row in connection.execute(sa.select(table)).all():
        url = urlsplit(row.url)
        shown = f"{url.scheme}://{url.netloc}" + ("/…" if url.path.strip("/") or url.query else "")
        values = {"url": shown, "address": attributes["secrets"].encrypt(row.url)}
        connection.execute(table.update().where(table.c.id == row.id).values(values))
        attributes.setdefault("vacuum", set()).add("endpoints")
