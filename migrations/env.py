"""Run by Alembic, inside the transaction that `opblame.store.core` has opened."""

from alembic import context

from opblame.store.tables import Base

context.configure(connection=context.config.attributes["connection"], target_metadata=Base.metadata)
context.run_migrations()
