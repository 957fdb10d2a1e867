"""Checks and deliveries as jobs. Each step of one is queued in the transaction that makes it due.

A task's `lease` names the one job that may act on it. Queuing it anew, or ending it, disowns the job that has it.
"""

import random
from collections.abc import Sequence
from datetime import timedelta
from secrets import token_hex
from typing import TypeVar

from sqlalchemy.orm import Session

from opblame.store.queues import ARTIFACTS, DELIVERIES, STATUSES, Queues
from opblame.store.tables import now
from opblame.store.webhooks.tables import Check, Delivery, Task

T = TypeVar("T", bound=Task)

JITTER = 0.1


def schedule(session: Session, task: Task, seconds: float = 0) -> None:
    task.due_at, task.lease = now() + timedelta(seconds=seconds), f"{task.id}-{token_hex(4)}"
    if isinstance(task, Check):
        queue, project = ARTIFACTS if task.status == "fetching" else STATUSES, task.integration.project
    else:
        assert isinstance(task, Delivery)
        queue, project = DELIVERIES, task.endpoint.project
    Queues.of(session).dispatch_task(session, task, queue, project, seconds)


def held(session: Session, table: type[T], task_id: str, job: str) -> T | None:
    """The task's row, locked, if it is still that job's."""
    row = session.get(table, task_id, with_for_update=True, populate_existing=True)
    return row if row and row.lease == job else None


def hand_back(session: Session, task: Task) -> None:
    task.tries -= 1
    schedule(session, task)


def back_off(session: Session, task: Task, pauses: Sequence[float], at_least: float = 0) -> bool:
    """Queue the next try, unless the pauses are used up."""
    if task.tries > len(pauses):
        return False
    schedule(session, task, max(pauses[task.tries - 1], at_least) * random.uniform(1, 1 + JITTER))
    return True


def start_afresh(session: Session, task: Task, seconds: float = 0) -> None:
    task.tries = 0
    schedule(session, task, seconds)


def rest(task: Task) -> None:
    task.due_at, task.lease, task.tries = None, None, 0
