"""Run by Alembic, inside the transaction that `opblame.store.core` has opened.

Importing the rooms' tables puts them in the metadata.
"""

from alembic import context

from opblame.store.runs import tables as run_tables  # noqa: F401
from opblame.store.stats import tables as stats_tables  # noqa: F401
from opblame.store.sweeps import tables as sweep_tables  # noqa: F401
from opblame.store.tables import Base
from opblame.store.webhooks import tables as webhook_tables  # noqa: F401

context.configure(connection=context.config.attributes["connection"], target_metadata=Base.metadata)
context.run_migrations()
