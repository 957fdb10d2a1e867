"""Reads of webhooks on behalf of a caller, who sees only its own project's."""

from collections.abc import Sequence
from typing import TypeVar

from sqlalchemy import Select, select
from sqlalchemy.orm import Session, contains_eager, selectinload

from opblame.store.access import Caller
from opblame.store.errors import NotFoundError
from opblame.store.webhooks.tables import Check, Delivery, Endpoint, Integration

Row = TypeVar("Row", Integration, Check, Endpoint, Delivery)


def one(session: Session, caller: Caller, table: type[Row], row_id: str) -> Row:
    if not (row := session.scalar(_visible(caller, table).where(table.id == row_id))):
        raise NotFoundError(f"There is no such {table.__name__.lower()}.")
    return row


def newest(
    session: Session, caller: Caller, table: type[Row], *, limit: int, offset: int = 0, **wanted: str | None
) -> Sequence[Row]:
    query = _visible(caller, table, wanted.pop("project", None))
    query = query.where(*(getattr(table, name) == value for name, value in wanted.items() if value is not None))
    return session.scalars(query.order_by(table.created_at.desc(), table.id).limit(limit).offset(offset)).all()


def _visible(caller: Caller, table: type[Row], project: str | None = None) -> Select[Row]:
    query = select(table)
    if issubclass(table, Check):
        query = query.join(Integration).options(contains_eager(Check.integration), selectinload(Check.runs))
    elif issubclass(table, Delivery):
        query = query.join(Endpoint).options(contains_eager(Delivery.endpoint))
    query = query.where(~Integration.deleted) if issubclass(table, Integration | Check) else query
    owner = Integration.project if issubclass(table, Integration | Check) else Endpoint.project
    return query.where(*(owner == name for name in (caller.project, project) if name is not None))
