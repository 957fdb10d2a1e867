"""A loop that works through one kind of webhook task, beside the worker's run, so that neither waits for the other."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from threading import Event
from typing import ClassVar, Generic, TypeVar

from sqlalchemy import ColumnElement
from sqlalchemy.orm import Session

from opblame.integrations.errors import RemoteError, TransientError
from opblame.store.database import UNAVAILABLE
from opblame.store.errors import QueueFullError, WrongKeyError
from opblame.store.webhooks import tasks
from opblame.store.webhooks.tables import Task
from opblame.workers.context import AbandonedError, WorkerContext

log = logging.getLogger(__name__)
T = TypeVar("T", bound=Task)

TICK_SECONDS = 0.5
RENEWALS_PER_LEASE = 4


class TaskLoop(ABC, Generic[T]):
    table: type[T]
    condition: ClassVar[ColumnElement[bool]]
    max_tries: ClassVar[int]

    def __init__(self, context: WorkerContext) -> None:
        self.context, self.store = context, context.store
        self.dropped = Event()
        """Tells the threads of the task in hand to stop."""

    @abstractmethod
    async def perform(self, task: T) -> None:
        """Ends with `settle`, or raises."""

    @abstractmethod
    def fail(self, session: Session, task: T, error: RemoteError) -> None: ...

    def run_due(self, until: Event) -> None:
        """Return when nothing is due."""
        while not until.is_set() and (task := tasks.take(self.store, self.table, self.condition)):
            try:
                if task.tries > self.max_tries:
                    raise RemoteError("Its worker died each time.")
                asyncio.run(self._under_lease(task))
            except AbandonedError:
                self.settle(task, lambda session, row: tasks.hand_back(self.store, session, row))
            except Exception as error:
                self._record_failure(task, error)

    def settle(self, task: T, change: Callable[[Session, T], None]) -> bool:
        with self.store.database.write() as session:
            if row := tasks.held(session, task):
                change(session, row)
            return bool(row)

    async def _under_lease(self, task: T) -> None:
        self.dropped.clear()
        work, renewed = asyncio.create_task(self.perform(task)), time.monotonic()
        try:
            while not (await asyncio.wait([work], timeout=TICK_SECONDS))[0]:
                if self.context.abort.is_set():
                    raise AbandonedError
                if time.monotonic() - renewed > self.store.settings.worker_timeout_seconds / RENEWALS_PER_LEASE:
                    with suppress(*UNAVAILABLE):
                        if not self.settle(task, lambda session, row: tasks.extend(self.store, session, row)):
                            raise AbandonedError
                        renewed = time.monotonic()
            work.result()
        finally:
            self.dropped.set()

    def _record_failure(self, task: T, error: Exception) -> None:
        if isinstance(error, RemoteError):
            known = error
        elif isinstance(error, QueueFullError | WrongKeyError):
            known = TransientError(str(error))
        else:
            log.error("A webhook's task broke off", exc_info=error, extra={"task": task.id})
            known = TransientError(f"The worker failed; the log of worker {self.context.worker.id} says how.")
        log.warning("A webhook's task failed", extra={"task": task.id, "tries": task.tries, "cause": str(known)})
        self.settle(task, lambda session, row: self.fail(session, row, known))
