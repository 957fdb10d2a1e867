"""Connections and transactions, alike on SQLite and PostgreSQL."""

import fcntl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any

from sqlalchemy import URL, create_engine, event, exc, func, make_url, select
from sqlalchemy.orm import Session

from opblame.store.settings import Settings
from opblame.store.tables import Moment, now
from opblame.verifier.schema.errors import InputError

UNAVAILABLE = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)
"""What is raised while the database is down, full or overloaded, so that trying again later may succeed."""

MIGRATION_LOCK = int.from_bytes(b"opblame")


class Database:
    def __init__(self, settings: Settings) -> None:
        self.url = _url(settings)
        self.file = Path(self.url.database or "").resolve() if self.url.get_backend_name() == "sqlite" else None
        self.engine = create_engine(
            self.url,
            connect_args={"timeout": 30} if self.file else {"connect_timeout": 5, "tcp_user_timeout": 20_000},
            pool_pre_ping=not self.file,
            hide_parameters=True,
        )
        event.listen(self.engine, "connect", self._prepare)
        self._writer = Lock()
        self.shared: dict[str, object] = {}
        """What each write transaction has in its `info`."""

    @contextmanager
    def read(self) -> Iterator[Session]:
        with Session(self.engine) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction, committed unless the block raises. Rows read `with_for_update` stay as they were read."""
        with Session(self.engine, expire_on_commit=False, info=self.shared) as session:
            if self.file:
                # SQLite has one lock, and its waiters poll. Threads that queue here get their turns sooner.
                with self._writer, session.begin():
                    session.connection().exec_driver_sql("BEGIN IMMEDIATE")
                    yield session
            else:
                with session.begin():
                    yield session

    def clock(self, session: Session) -> datetime:
        """The database's time, on which workers agree even when their own clocks differ."""
        return now() if self.file else session.scalars(select(func.clock_timestamp(type_=Moment))).one()

    @contextmanager
    def migrating(self) -> Iterator[None]:
        """Keep out other processes that are starting too."""
        if self.file:
            with self.file.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        else:
            # Outside a transaction, since CREATE INDEX CONCURRENTLY waits for every open one.
            with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
                while not connection.scalar(select(func.pg_try_advisory_lock(MIGRATION_LOCK))):
                    connection.execute(select(func.pg_sleep(0.1)))
                try:
                    yield
                finally:
                    connection.execute(select(func.pg_advisory_unlock(MIGRATION_LOCK)))

    def vacuum(self, tables: Iterable[str]) -> None:
        """Leave no trace of the earlier values of these tables' rows in the database's files."""
        statements = (
            ["VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"] if self.file else [f"VACUUM FULL {', '.join(tables)}"]
        )
        with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            for statement in statements:
                connection.exec_driver_sql(statement)

    def _prepare(self, connection: Any, _: object) -> None:
        if self.file:
            for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
                connection.execute(f"PRAGMA {pragma}")
        else:
            # A frozen worker must not keep the lock on its run from those who would take it over.
            connection.execute("SET idle_in_transaction_session_timeout = '30s'")
            connection.commit()


def _url(settings: Settings) -> URL:
    if not settings.database_url:
        return URL.create("sqlite", database=str(settings.data / "opblame.db"))
    advice = "OPBLAME_DATABASE_URL must look like postgresql://user:password@host/name or sqlite:///path."
    try:
        url = make_url(settings.database_url.get_secret_value())
    except (exc.ArgumentError, ValueError):
        raise InputError(advice) from None
    if url.get_backend_name() == "sqlite" and url.database:
        return url
    if url.get_backend_name() not in ("postgres", "postgresql"):
        raise InputError(advice)
    if not find_spec("psycopg"):
        raise InputError("PostgreSQL needs the postgres extra. In opblame's source folder: pip install '.[postgres]'")
    return url.set(drivername="postgresql+psycopg")
