"""Running totals over reports, so that a page about many runs reads neither runs nor findings.

A total that can be filtered by `branch` or `stage` is kept once more under `ANY`, since a model or a run may count
under several of either. Each key is in the order in which it is searched.
"""

from datetime import date, datetime

from sqlalchemy import BigInteger
from sqlalchemy.orm import Mapped, mapped_column

from opblame.store.tables import Base

ANY = ""
CHECKED = "checked"
CLUSTERED = {"sqlite_with_rowid": False}


class ModelTally(Base):
    """One op of one model."""

    __tablename__ = "model_tallies"
    __table_args__ = CLUSTERED

    branch: Mapped[str] = mapped_column(primary_key=True)
    stage: Mapped[str] = mapped_column(primary_key=True)
    outcome: Mapped[str] = mapped_column(primary_key=True)
    """A finding's severity, or `CHECKED` for any result."""
    op: Mapped[str] = mapped_column(primary_key=True)
    target: Mapped[str] = mapped_column(primary_key=True)
    precision: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str] = mapped_column(primary_key=True)
    model: Mapped[str] = mapped_column(primary_key=True)
    """A hash of its project, repository and name."""
    runs: Mapped[int]
    findings: Mapped[int]
    first_seen: Mapped[datetime]
    last_seen: Mapped[datetime]


class DayTally(Base):
    """One op's failures on one day in UTC."""

    __tablename__ = "day_tallies"
    __table_args__ = CLUSTERED

    branch: Mapped[str] = mapped_column(primary_key=True)
    stage: Mapped[str] = mapped_column(primary_key=True)
    outcome: Mapped[str] = mapped_column(primary_key=True)
    day: Mapped[date] = mapped_column(primary_key=True)
    op: Mapped[str] = mapped_column(primary_key=True)
    target: Mapped[str] = mapped_column(primary_key=True)
    precision: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str] = mapped_column(primary_key=True)
    runs: Mapped[int]
    findings: Mapped[int]


class TraitTally(Base):
    """An op's nodes that have these input types, these input shapes or this value of an attribute."""

    __tablename__ = "trait_tallies"
    __table_args__ = CLUSTERED

    op: Mapped[str] = mapped_column(primary_key=True)
    target: Mapped[str] = mapped_column(primary_key=True)
    precision: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str] = mapped_column(primary_key=True)
    facet: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str] = mapped_column(primary_key=True)
    errors: Mapped[int] = mapped_column(BigInteger)
    warnings: Mapped[int] = mapped_column(BigInteger)
    passes: Mapped[int] = mapped_column(BigInteger)


class VersionTally(Base):
    """The runs of one op of one model on one version of its target, by their worst result."""

    __tablename__ = "version_tallies"
    __table_args__ = CLUSTERED

    op: Mapped[str] = mapped_column(primary_key=True)
    target: Mapped[str] = mapped_column(primary_key=True)
    precision: Mapped[str] = mapped_column(primary_key=True)
    project: Mapped[str] = mapped_column(primary_key=True)
    model: Mapped[str] = mapped_column(primary_key=True)
    version: Mapped[str] = mapped_column(primary_key=True)
    errors: Mapped[int]
    warnings: Mapped[int]
    passes: Mapped[int]
