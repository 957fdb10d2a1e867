"""One step of a webhook's task. It runs beside the worker's run, so that neither waits for the other."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from threading import Event
from typing import ClassVar, Generic, TypeVar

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
CHECK_IN_SECONDS = 5


class TaskJob(ABC, Generic[T]):
    table: type[T]
    max_tries: ClassVar[int]

    def __init__(self, context: WorkerContext, task_id: str, job_id: str) -> None:
        self.context, self.store, self.task_id, self.job_id = context, context.store, task_id, job_id
        self.dropped = Event()
        """Tells the job's threads to stop."""

    @abstractmethod
    async def perform(self, task: T) -> None:
        """Ends with `settle`, or raises."""

    @abstractmethod
    def fail(self, session: Session, task: T, error: RemoteError) -> None: ...

    def carry_out(self) -> None:
        def claim(_: Session, task: T) -> None:
            task.tries += 1

        if not (task := self.settle(claim)):
            return
        try:
            if task.tries > self.max_tries:
                raise RemoteError("Its worker died each time.")
            asyncio.run(self._while_held(task))
        except AbandonedError:
            self.settle(tasks.hand_back)
        except Exception as error:
            self._record_failure(task, error)

    def settle(self, change: Callable[[Session, T], None]) -> T | None:
        with self.store.database.write() as session:
            if task := tasks.held(session, self.table, self.task_id, self.job_id):
                change(session, task)
            return task

    async def _while_held(self, task: T) -> None:
        work, checked_in = asyncio.create_task(self.perform(task)), time.monotonic()
        try:
            while not (await asyncio.wait([work], timeout=TICK_SECONDS))[0]:
                if self.context.abort.is_set():
                    raise AbandonedError
                if time.monotonic() - checked_in > CHECK_IN_SECONDS:
                    with suppress(*UNAVAILABLE):
                        if not self.settle(lambda *_: None):
                            raise AbandonedError
                    checked_in = time.monotonic()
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
        self.settle(lambda session, row: self.fail(session, row, known))
