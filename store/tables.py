"""The tables that every room of the store builds on. A change here needs a migration in `migrations/versions`."""

from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    MetaData,
    Text,
    TypeDecorator,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from opblame.verifier.schema.options import Precision
from opblame.verifier.schema.report import Kind, Severity, Stage, Status, Verdict

RunStatus = Literal["queued", "running", "done", "error", "cancelled"]
Scope = Literal["read", "write"]
Role = Literal[
    "model",
    "model_data",
    "converted",
    "converted_data",
    "inputs",
    "given_engine",
    "reproducers",
    "engine",
    "fixed",
    "fixed_data",
]

ACTIVE: tuple[RunStatus, ...] = ("queued", "running")
KEY_CHARACTERS = 120
"""Keys hold users' text, and PostgreSQL limits the size of an index entry."""


def key_text(text: str) -> str:
    return text[:KEY_CHARACTERS].replace("\0", "\\x00")


def now() -> datetime:
    return datetime.now(UTC)


class AnyText(TypeDecorator[str]):
    """Text that may hold NUL, as a node's name can. PostgreSQL rejects that character, so it is spelled out."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\\x00")


class Moment(TypeDecorator[datetime]):
    """A time in UTC. SQLite keeps no zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: AnyText,
        float: Double,
        datetime: Moment,
        **dict.fromkeys([RunStatus, Scope, Role, Precision, Verdict, Severity, Stage, Kind, Status], AnyText),
    }


def insert_into(session: Session, table: type[Base]) -> sqlite.Insert | postgresql.Insert:
    """One that can say what to do on a conflict."""
    return sqlite.insert(table) if session.get_bind().dialect.name == "sqlite" else postgresql.insert(table)


class Project(Base):
    __tablename__ = "projects"

    name: Mapped[str] = mapped_column(primary_key=True)
    created_at: Mapped[datetime] = mapped_column(default=now)


class Token(Base):
    __tablename__ = "tokens"

    id: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str] = mapped_column(ForeignKey(Project.name))
    name: Mapped[str]
    scope: Mapped[Scope]
    digest: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[datetime] = mapped_column(default=now)
    revoked_at: Mapped[datetime | None]


class SignIn(Base):
    """A browser's session. It has the rights of the token that opened it, for as long as that is valid."""

    __tablename__ = "sign_ins"

    digest: Mapped[str] = mapped_column(primary_key=True)
    token_digest: Mapped[str]
    expires_at: Mapped[datetime]


class SentForm(Base):
    """A form that made a secret a moment ago."""

    __tablename__ = "sent_forms"

    digest: Mapped[str] = mapped_column(primary_key=True)
    answer: Mapped[str | None]
    expires_at: Mapped[datetime]


class Blob(Base):
    """An object in the file store. With no `sha256` it is on its way in or out, and nothing may use it."""

    __tablename__ = "blobs"
    __table_args__ = (Index(None, "project", "sha256"),)

    key: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str | None] = mapped_column(ForeignKey(Project.name))
    sha256: Mapped[str | None]
    size: Mapped[int] = mapped_column(BigInteger, default=0)
    used_at: Mapped[datetime] = mapped_column(default=now, index=True)


class Worker(Base):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    host: Mapped[str]
    pid: Mapped[int | None]
    abilities: Mapped[list[str]] = mapped_column(JSON)
    """The targets that it can complete, and `pt2` if it has PyTorch."""
    problems: Mapped[dict[str, str]] = mapped_column(JSON)
    """Why it lacks each other ability."""
    versions: Mapped[dict[str, str]] = mapped_column(JSON)
    gpu: Mapped[str | None]
    sandbox: Mapped[str]
    fingerprint: Mapped[str]
    """A hash of everything on the worker that a report depends on."""
    draining: Mapped[bool] = mapped_column(default=False)
    started_at: Mapped[datetime] = mapped_column(default=now)
    alive_until: Mapped[datetime]
    """By the database's clock."""


class Work:
    """What waits in a queue and is carried out by one worker: a run, or a part of a sweep."""

    id: Mapped[str] = mapped_column(primary_key=True)
    needs: Mapped[list[str]] = mapped_column(JSON)
    """The abilities that its worker must have."""

    status: Mapped[RunStatus]
    progress: Mapped[str] = mapped_column(default="")
    queue: Mapped[str | None]
    job: Mapped[str | None]
    """The one DBOS workflow that may act on it. It changes each time it is queued."""
    worker: Mapped[str | None]
    failed_attempts: Mapped[int] = mapped_column(default=0)
    error: Mapped[str | None]

    created_at: Mapped[datetime] = mapped_column(default=now, index=True)
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]
