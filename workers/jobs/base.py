"""What a worker does with any work that it takes: it claims it, supervises its job, and leaves it settled."""

import errno
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from sqlalchemy.orm import Session

from opblame.store.database import UNAVAILABLE
from opblame.store.errors import StorageError, StorageFullError
from opblame.store.work import NOUNS, STEPS, Steps, W
from opblame.verifier.schema.errors import InputError, InternalError
from opblame.workers.context import AbandonedError, WorkerContext
from opblame.workers.jobs import timing_cache
from opblame.workers.sandbox.confinement import script
from opblame.workers.sandbox.job_folder import JobFolder, read_result
from opblame.workers.sandbox.supervise import DISK_FULL, LOG_BYTES, new_job_folder, supervise

log = logging.getLogger(__name__)
T = TypeVar("T")

CHECK_IN_SECONDS = 1
RETRY_SECONDS = 1
REPORT_PATIENCE_SECONDS = 120
"""How long a finished report waits for the database. One that is too big for a nearly full disk would wait for ever."""
MAX_PROGRESS_BYTES = 300


class Job(ABC, Generic[W]):
    table: type[W]

    def __init__(self, context: WorkerContext, work_id: str, job_id: str) -> None:
        self.context, self.store, self.work_id, self.job_id = context, context.store, work_id, job_id
        self.steps: Steps[W] = STEPS[self.table]
        self.noun = NOUNS[self.table]
        self.logged = {self.noun: work_id}
        self.project = self.fingerprint = ""
        self._checked_in = time.monotonic()

    @abstractmethod
    def load(self, session: Session, work: W, /) -> str:
        """Read what `perform` needs, which has no session. Returns the project."""

    @abstractmethod
    def perform(self, work: W, job_folder: JobFolder, /) -> None:
        """Ends with `settle`, or raises."""

    @abstractmethod
    def fail(self, message: str, crashed: bool = False) -> None:
        """For an attempt whose job was refused, passed a limit or gave no valid report."""

    def pass_on(self, work: W, job_folder: JobFolder, /) -> None:
        """Store what else a job tells while it is under way."""
        return

    def carry_out(self) -> None:
        """Leaves the work ended or queued again, unless it has passed to another job."""
        try:
            if work := self.persist(self._claim):
                log.info(f"{self.noun.capitalize()} started", extra=self.logged | {"project": self.project})
                with new_job_folder(self.context.folder) as job_folder:
                    self.perform(work, job_folder)
        except AbandonedError:
            self.settle(self.store.queues.dispatch)
        except InputError as error:
            self.fail(str(error))
        except InternalError as error:
            self.fail(f"{error} The log of worker {self.context.worker.id} has more.", crashed=True)
        except StorageFullError:
            self.fail("The file store is full, so the results could not be kept. Free some space, then run again.")
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                self.fail(DISK_FULL)
                return
            log.exception("The attempt broke off", extra=self.logged)
            culprit = "file store" if isinstance(error, StorageError) else "worker"
            culprit = "database" if isinstance(error, UNAVAILABLE) else culprit
            self.retry(f"The {culprit} failed, or is full; the log of worker {self.context.worker.id} says how.")

    def run_sandboxed(self, module: str, job_folder: JobFolder, can_stop: bool = False) -> int:
        """Run a module of `sandboxed` in the sandbox, and return its exit status."""
        settings, command = self.store.settings, [*script(f"sandboxed.{module}"), str(job_folder.path)]
        with timing_cache.lend(settings.tensorrt_timing_cache, self.project, job_folder) as cache:
            environment = self.context.environment | cache
            status = supervise(
                command,
                job_folder,
                self.context.sandbox,
                settings,
                lambda: self.check_in(job_folder),
                environment,
                can_stop,
            )
        if status:
            output = read_result(job_folder.log, LOG_BYTES).decode(errors="replace")[-4000:]
            log.error("The verifier failed", extra=self.logged | {"status": status, "output": output})
        return status

    def check_in(self, job_folder: JobFolder) -> None:
        """Pass on the job's progress, and stop if the work is no longer this job's."""
        if self.context.abort.is_set():
            raise AbandonedError
        if time.monotonic() - self._checked_in < CHECK_IN_SECONDS:
            return
        step = read_result(job_folder.progress, MAX_PROGRESS_BYTES).decode(errors="replace")
        # The job needs no database, so it goes on without.
        with suppress(*UNAVAILABLE), self.store.database.write() as session:
            if not (work := self.steps.held(session, self.work_id, self.job_id)):
                raise AbandonedError
            work.progress = step or work.progress
            self.pass_on(work, job_folder)
        self._checked_in = time.monotonic()

    def retry(self, cause: str) -> None:
        self.settle(lambda session, work: self.steps.retry(self.store, session, work, cause))

    def settle(self, change: Callable[[Session, W], None], patience: float = float("inf")) -> None:
        def settle(session: Session) -> W | None:
            if work := self.steps.held(session, self.work_id, self.job_id):
                change(session, work)
            return work

        if work := self.persist(settle, patience):
            outcome = {"status": work.status, "verdict": getattr(work, "verdict", None)}
            log.info(f"{self.noun.capitalize()} settled", extra=self.logged | outcome)

    def persist(self, transaction: Callable[[Session], T], patience: float = float("inf")) -> T:
        """Commit the transaction, waiting out a database that is down."""
        deadline = time.monotonic() + patience
        while True:
            try:
                with self.store.database.write() as session:
                    return transaction(session)
            except UNAVAILABLE as error:
                if self.context.abort.is_set() or time.monotonic() > deadline:
                    raise
                log.warning("Waiting for the database", extra=self.logged | {"cause": str(error)[:200]})
                time.sleep(RETRY_SECONDS)

    def _claim(self, session: Session) -> W | None:
        self.fingerprint = self.context.fingerprint()
        if work := self.steps.claim(session, self.work_id, self.job_id, self.context.worker):
            self.project = self.load(session, work)
        return work
