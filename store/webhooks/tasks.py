"""Checks and deliveries as jobs. Each is a row with the time at which it is due, so it commits with what caused it.

A worker takes a task by writing a lease and moving `due_at` to the lease's end, and keeps moving it while it works. If
the worker dies, the task comes due by itself. A step counts only while the lease is its own.
"""

import random
from collections.abc import Sequence
from datetime import timedelta
from secrets import token_hex
from typing import TypeVar

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from opblame.store.core import Store
from opblame.store.tables import now
from opblame.store.webhooks.tables import Task

T = TypeVar("T", bound=Task)
JITTER = 0.1


def take(store: Store, table: type[T], condition: ColumnElement[bool]) -> T | None:
    with store.database.read() as session:  # Most polls find nothing, and so need no lock.
        due = select(table).where(table.due_at <= store.database.clock(session), condition).order_by(table.due_at)
        if not session.scalar(due.limit(1)):
            return None
    with store.database.write() as session:
        if task := session.scalar(due.limit(1).with_for_update(skip_locked=True, of=table)):
            task.lease, task.tries = token_hex(8), task.tries + 1
            extend(store, session, task)
        return task


def held(session: Session, task: T) -> T | None:
    """The task's row, locked, if it is still under the same lease."""
    row = session.get(type(task), task.id, with_for_update=True, populate_existing=True)
    return row if row and row.lease == task.lease else None


def extend(store: Store, session: Session, task: Task) -> None:
    task.due_at = store.database.clock(session) + timedelta(seconds=store.settings.worker_timeout_seconds)


def hand_back(store: Store, session: Session, task: Task) -> None:
    task.due_at, task.lease, task.tries = store.database.clock(session), None, task.tries - 1


def back_off(store: Store, session: Session, task: Task, pauses: Sequence[float], at_least: float = 0) -> bool:
    """Set the time of the next try, unless the pauses are used up."""
    if task.tries > len(pauses):
        return False
    seconds = max(pauses[task.tries - 1], at_least) * random.uniform(1, 1 + JITTER)
    task.due_at, task.lease = store.database.clock(session) + timedelta(seconds=seconds), None
    return True


def reset(task: Task, due: bool) -> None:
    """Have it start afresh, or never again. Whoever holds it loses it."""
    task.due_at, task.lease, task.tries = now() if due else None, None, 0
