"""Carries out one run: fetches its files, verifies them in the sandbox and stores what comes of it."""

import asyncio
import errno
import logging
import shutil
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from threading import Event
from typing import BinaryIO, TypeVar

from sqlalchemy.orm import Session

from opblame.store import files, runs
from opblame.store.core import Store
from opblame.store.database import UNAVAILABLE
from opblame.store.errors import DamagedError, StorageError, StorageFullError
from opblame.store.tables import Role, Run, RunFile, Worker
from opblame.verifier.errors import InputError
from opblame.verifier.options import Options
from opblame.workers import timing_cache
from opblame.workers.cell import Cell, Order, open_result, read_result
from opblame.workers.results import read_report
from opblame.workers.sandbox import Sandbox, script
from opblame.workers.supervise import DISK_FULL, LOG_BYTES, new_cell, supervise

log = logging.getLogger(__name__)
T = TypeVar("T")

CHECK_IN_SECONDS = 1
RETRY_SECONDS = 1
REPORT_PATIENCE_SECONDS = 120
"""How long a finished report waits for the database. One that is too big for a nearly full disk would wait for ever."""
MAX_PROGRESS_BYTES = 300


@dataclass(frozen=True)
class Bench:
    """What a worker brings to each of its runs."""

    store: Store
    worker: Worker
    sandbox: Sandbox
    folder: Path
    abort: Event


class AbandonedError(Exception):
    """The run was cancelled or taken over, or the worker must stop now."""


class Verification:
    def __init__(self, bench: Bench, run_id: str, job: str) -> None:
        self.bench, self.store, self.run_id, self.job = bench, bench.store, run_id, job
        self._checked_in = time.monotonic()

    def carry_out(self) -> None:
        """Leaves the run ended or queued again, unless it has passed to another job."""
        store = self.store
        try:
            if run := self._persist(self._claim):
                log.info("Run started", extra={"run": run.id, "project": run.project})
                with new_cell(self.bench.folder) as cell:
                    self._verify(run, cell)
        except AbandonedError:
            self._settle(store.queues.dispatch)
        except InputError as error:
            self._fail(str(error))
        except StorageFullError:
            self._fail("The file store is full, so the results could not be kept. Free some space, then run again.")
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._fail(DISK_FULL)
                return
            log.exception("The attempt broke off", extra={"run": self.run_id})
            culprit = "file store" if isinstance(error, StorageError) else "worker"
            culprit = "database" if isinstance(error, UNAVAILABLE) else culprit
            cause = f"The {culprit} failed, or is full; the log of worker {self.bench.worker.id} says how."
            self._settle(lambda session, run: runs.retry(store, session, run, cause))

    def _claim(self, session: Session) -> Run | None:
        run = runs.claim(session, self.run_id, self.job, self.bench.worker)
        if run:
            session.refresh(run, ["files"])
        return run

    def _verify(self, run: Run, cell: Cell) -> None:
        settings, sandbox = self.store.settings, self.bench.sandbox
        if sum(file.size for file in run.files) > settings.run_disk_bytes:
            raise InputError("The run's files alone pass its limit on disk (OPBLAME_RUN_DISK_BYTES).")
        paths: dict[Role, list[Path]] = {"model": [], "converted": [], "inputs": []}
        input_sets: dict[object, int] = {}
        for file in run.files:
            name = PurePosixPath(file.name)
            folder = cell.given / file.role.removesuffix("_data")
            in_folder = file.role == "inputs" and len(name.parts) > 1
            if file.role == "inputs":  # Each set has a folder of its own, since two may have one name.
                folder /= str(input_sets.setdefault(name.parent if in_folder else file.position, len(input_sets)))
            self._fetch(run, file, folder / name, cell)
            paths.setdefault(file.role, []).append(folder / (name.parent if in_folder else name))
        order = Order(
            model=paths["model"][0],
            converted=next(iter(paths["converted"]), None),
            inputs=list(dict.fromkeys(paths["inputs"])),
            options=Options.model_validate(run.options),
            save_engine=run.save_engine,
            sandbox=sandbox,
            may_run_code=sandbox.kind != "none" or settings.allow_unsandboxed_code,
            max_unpacked_bytes=settings.run_disk_bytes,
        )
        cell.order.write_text(order.model_dump_json(), encoding="utf-8")

        with timing_cache.lend(settings.tensorrt_timing_cache, run.project, cell) as environment:
            command = [*script("job"), str(cell.folder)]
            status = supervise(command, cell, sandbox, settings, lambda: self._check_in(cell), environment)
        if status:
            output = read_result(cell.log, LOG_BYTES).decode(errors="replace")[-4000:]
            log.error("The verifier failed", extra={"run": run.id, "status": status, "output": output})
        report = read_report(cell, status, order.options)

        wanted: dict[Role, Path] = {"reproducers": cell.reproducers}
        if run.save_engine:
            wanted["engine"] = cell.engine
        outputs: list[tuple[runs.File, files.Upload]] = []
        try:
            for role, path in wanted.items():
                if result := open_result(path):
                    with result:
                        upload = asyncio.run(self.store.files.put(chunks(result, settings.run_disk_bytes)))
                    outputs.append((runs.File(role, path.name, upload.sha256), upload))
            fingerprint = self.bench.worker.fingerprint
            self._settle(
                lambda session, held: runs.finish(session, held, report, fingerprint, outputs), REPORT_PATIENCE_SECONDS
            )
        finally:
            self.store.files.discard(upload.key for _, upload in outputs)

    def _fetch(self, run: Run, file: RunFile, path: Path, cell: Cell) -> None:
        lost = InputError(f"{file.name} is missing from the file store, or damaged there. Upload it again.")
        if shutil.disk_usage(cell.folder).free < file.size:
            raise InputError(DISK_FULL)
        blob = self._persist(lambda session: files.find(session, run.project, file.sha256))
        if not blob:
            raise lost
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("xb") as target:
                for chunk in self.store.files.read(blob):
                    target.write(chunk)
                    self._check_in(cell)
        except DamagedError as error:
            log.error("A stored file is lost", extra={"run": run.id, "cause": str(error)})
            self._persist(lambda session: files.forget(session, blob))
            raise lost from None

    def _check_in(self, cell: Cell) -> None:
        """Pass on the job's progress, and stop if the run is no longer this job's."""
        if self.bench.abort.is_set():
            raise AbandonedError
        if time.monotonic() - self._checked_in < CHECK_IN_SECONDS:
            return
        step = read_result(cell.progress, MAX_PROGRESS_BYTES).decode(errors="replace")
        # The verification needs no database, so it goes on without.
        with suppress(*UNAVAILABLE), self.store.database.write() as session:
            if not (run := runs.held(session, self.run_id, self.job)):
                raise AbandonedError
            run.progress = step or run.progress
        self._checked_in = time.monotonic()

    def _fail(self, message: str) -> None:
        self._settle(lambda _, run: runs.fail(run, message))

    def _settle(self, change: Callable[[Session, Run], None], patience: float = float("inf")) -> None:
        def settle(session: Session) -> Run | None:
            if run := runs.held(session, self.run_id, self.job):
                change(session, run)
            return run

        if run := self._persist(settle, patience):
            log.info("Run settled", extra={"run": run.id, "status": run.status, "verdict": run.verdict})

    def _persist(self, transaction: Callable[[Session], T], patience: float = float("inf")) -> T:
        """Commit the transaction, waiting out a database that is down."""
        deadline = time.monotonic() + patience
        while True:
            try:
                with self.store.database.write() as session:
                    return transaction(session)
            except UNAVAILABLE as error:
                if self.bench.abort.is_set() or time.monotonic() > deadline:
                    raise
                log.warning("Waiting for the database", extra={"run": self.run_id, "cause": str(error)[:200]})
                time.sleep(RETRY_SECONDS)


async def chunks(file: BinaryIO, max_bytes: int) -> AsyncIterator[bytes]:
    while chunk := file.read(files.CHUNK_BYTES):
        if file.tell() > max_bytes:  # A sparse file takes no room until it is copied.
            raise InputError("The run's results pass its limit on disk (OPBLAME_RUN_DISK_BYTES).")
        yield chunk
