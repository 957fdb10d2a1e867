"""Alembic migrations of the tables in `opblame.store`."""
