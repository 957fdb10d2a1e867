"""Encrypts tokens and secrets, and gives each further integration of a repository a status name of its own."""

from collections import Counter

import sqlalchemy as sa
from alembic import context, op

revision = "0005"
down_revision = "0004"

SECRETS = {"integrations": ("token", "secret"), "endpoints": ("secret",)}


def upgrade() -> None:
    connection, attributes = op.get_bind(), context.config.attributes
    for name, columns in SECRETS.items():
        table = sa.table(name, *map(sa.column, ("id", *columns)))
        for row in connection.execute(sa.select(table)).mappings().all():
            encrypted = {column: attributes["secrets"].encrypt(row[column]) for column in columns}
            connection.execute(table.update().where(table.c.id == row["id"]).values(encrypted))
            attributes.setdefault("vacuum", set()).add(name)

    op.add_column("integrations", sa.Column("label", sa.Text(), server_default=sa.text("''"), nullable=False))
    columns = ("id", "project", "base_url", "repository", "label", "created_at")
    table = sa.table("integrations", *map(sa.column, columns))
    seen, further = set(), Counter[tuple[str, ...]]()
    for row in connection.execute(sa.select(table).order_by(table.c.created_at, table.c.id)).mappings().all():
        place = row["base_url"], row["repository"].lower()
        if place in seen:
            further[*place, row["project"]] += 1
            number = further[*place, row["project"]]
            label = row["project"] + (f" {number}" if number > 1 else "")
            connection.execute(table.update().where(table.c.id == row["id"]).values(label=label))
        seen.add(place)
