"""A worker's life: it announces itself, takes work and webhooks' tasks, looks after its peers' leftovers and drains."""

import logging
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from secrets import token_hex
from threading import Event, Thread, Timer
from typing import Any

from dbos import DBOS, DBOSConfig, DBOSPortableJSONSerializer
from sqlalchemy import delete

from opblame.store import upkeep
from opblame.store.core import Store
from opblame.store.database import UNAVAILABLE
from opblame.store.logs import configure_logs
from opblame.store.queues import APPLICATION, APPLICATION_VERSION, TASK_QUEUES, TASK_WORKFLOWS, WORKFLOWS, queue_of
from opblame.store.settings import Settings
from opblame.store.tables import Worker
from opblame.workers.context import WorkerContext
from opblame.workers.jobs.base import Job
from opblame.workers.jobs.run import RunJob
from opblame.workers.jobs.sweep_part import SweepPartJob
from opblame.workers.machine import choose_sandbox, describe
from opblame.workers.sandbox.installed import Installed
from opblame.workers.slot import take_slot
from opblame.workers.webhooks.checks import CheckJob
from opblame.workers.webhooks.deliveries import DeliveryJob
from opblame.workers.webhooks.job import TaskJob

log = logging.getLogger(__name__)

BEATS_PER_TIMEOUT = 6
TIDY_SECONDS = 3600
HAND_BACK_SECONDS = 15
INSTALL_POLL_SECONDS = 1


class Shutdown:
    """SIGTERM lets the run in hand finish. SIGINT, a second signal or the end of the lifeline hands it back."""

    def __init__(self, lifeline: bool) -> None:
        self.drain, self.abort = Event(), Event()
        signal.signal(signal.SIGTERM, lambda *_: self._begin(abort=self.drain.is_set()))
        signal.signal(signal.SIGINT, lambda *_: self._begin(abort=True))
        if lifeline:
            Thread(target=self._watch_lifeline, daemon=True).start()

    def _begin(self, abort: bool) -> None:
        self.drain.set()
        if abort:
            self.abort.set()

    def _watch_lifeline(self) -> None:
        os.read(sys.stdin.fileno(), 1)
        self._begin(abort=True)


class Heartbeat:
    def __init__(self, store: Store, worker: Worker) -> None:
        self.store, self.worker = store, worker
        self.timeout = store.settings.worker_timeout_seconds
        self.interval = self.timeout / BEATS_PER_TIMEOUT
        self._last_beat = time.monotonic()
        self._last_gap = -math.inf

    def beat(self) -> None:
        with self.store.database.write() as session:
            self.worker.alive_until = self.store.database.clock(session) + timedelta(seconds=self.timeout)
            session.merge(self.worker)
        if time.monotonic() - self._last_beat > self.timeout / 2:
            self._last_gap = time.monotonic()
        self._last_beat = time.monotonic()

    @property
    def steady(self) -> bool:
        """After a database outage every worker looks dead. None is judged until all have had time to beat again."""
        moment = time.monotonic()
        return moment - self._last_beat < self.timeout / 2 < moment - self._last_gap


def run_worker(settings: Settings, lifeline: bool = False, on_loopback: bool = False) -> None:
    """With `lifeline`, stop when stdin closes."""
    configure_logs(settings)
    shutdown, worker_id = Shutdown(lifeline), token_hex(6)
    with closing(Store(settings)) as store, take_slot(settings.data, worker_id) as slot:
        if store.is_new and not lifeline:
            advice = (
                "To work for a server, give this worker the same --data, or OPBLAME_DATABASE_URL and OPBLAME_FILES_URL"
            )
            log.warning(f"Made a new, empty database. {advice}", extra={"database": str(store.database.url)})
        _sign_off(store, slot.dead_workers)
        sandbox = choose_sandbox(store, slot.folder, slot.gpu, on_loopback)
        installed = Installed()
        worker, environment = describe(worker_id, sandbox, settings, slot.folder)
        if not shutdown.drain.is_set():
            _work(WorkerContext(store, worker, sandbox, slot.folder, shutdown.abort, installed, environment), shutdown)
            _attempt(lambda: _sign_off(store, [worker_id]))
            log.info("Worker stopped", extra={"worker": worker_id})


def _work(context: WorkerContext, shutdown: Shutdown) -> None:
    store, worker, settings = context.store, context.worker, context.store.settings
    heartbeat, stopped = Heartbeat(store, worker), Event()
    while not (_attempt(lambda: store.queues.open(worker)) and _attempt(heartbeat.beat)):
        if shutdown.drain.wait(heartbeat.interval):
            return
    beating = _repeat(heartbeat.beat, heartbeat.interval, stopped)
    _launch(context)
    log.info("Worker ready", extra={"worker": worker.id, "abilities": worker.abilities, "sandbox": worker.sandbox})

    def look_after_peers() -> None:
        if heartbeat.steady:
            upkeep.take_over(store)
            _recover_jobs(store)
            upkeep.replace_failed_jobs(store)
            upkeep.queue_lost_tasks(store)
            upkeep.place_waiting(store)

    announced = worker.fingerprint

    def watch_installs() -> None:
        nonlocal announced
        if (fingerprint := context.fingerprint()) != announced:
            log.warning("Packages or toolchains have changed. Restart this worker to have it announce their versions")
            heartbeat.beat()
            announced = fingerprint

    _repeat(watch_installs, INSTALL_POLL_SECONDS, shutdown.drain)
    _repeat(lambda: upkeep.tidy(store), TIDY_SECONDS, shutdown.drain)
    _repeat(look_after_peers, heartbeat.interval, shutdown.drain).join()

    log.info("Worker draining", extra={"worker": worker.id})
    worker.draining = True
    deadline = Timer(settings.drain_seconds, shutdown.abort.set)
    deadline.start()
    DBOS.destroy(workflow_completion_timeout_sec=math.ceil(settings.drain_seconds) + HAND_BACK_SECONDS)
    deadline.cancel()
    stopped.set()
    beating.join()


def _launch(context: WorkerContext) -> None:
    DBOS(
        config=DBOSConfig(
            name=APPLICATION,
            application_version=APPLICATION_VERSION,
            executor_id=context.worker.id,
            system_database_url=context.store.database.url.render_as_string(hide_password=False),
            system_database_engine=context.store.database.engine,
            serializer=DBOSPortableJSONSerializer(),
            run_migrations=False,
            use_listen_notify=False,
            log_level="WARNING",
        )
    )
    for job in (RunJob, SweepPartJob):
        _register(context, WORKFLOWS[job.table], job)
    for step in (CheckJob, DeliveryJob):
        _register(context, TASK_WORKFLOWS[step.table], step)
    DBOS.listen_queues([queue_of(context.worker), *TASK_QUEUES])
    DBOS.launch()


def _register(
    context: WorkerContext, name: str, kind: Callable[[WorkerContext, str, str], Job[Any] | TaskJob[Any]]
) -> None:
    # The work's row counts the attempts and makes a repeat harmless, so DBOS need not limit them.
    @DBOS.workflow(name=name, max_recovery_attempts=None)
    def carry_out(work_id: str, job: str) -> None:
        DBOS.run_step({"name": name}, kind(context, work_id, job).carry_out)


def _recover_jobs(store: Store) -> None:
    """Put back the jobs that dead workers had taken from a queue. One may not have reached its run yet."""
    pending = store.queues.client.list_workflows(status="PENDING", load_input=False, load_output=False)
    with store.database.read() as session:
        alive = {worker.id for worker in store.queues.live_workers(session)}
    if dead := {job.executor_id for job in pending if job.executor_id} - alive:
        DBOS.recover_workflows(sorted(dead))


def _sign_off(store: Store, worker_ids: list[str]) -> None:
    with store.database.write() as session:
        session.execute(delete(Worker).where(Worker.id.in_(worker_ids)))


def _repeat(chore: Callable[[], None], seconds: float, until: Event) -> Thread:
    def loop() -> None:
        while not until.is_set():
            _attempt(chore)
            until.wait(seconds)

    thread = Thread(target=loop, daemon=True)
    thread.start()
    return thread


def _attempt(chore: Callable[[], None]) -> bool:
    try:
        chore()
        return True
    except UNAVAILABLE as error:
        log.warning("The database is unavailable", extra={"cause": str(error)[:200]})
    except Exception:
        log.exception("A chore failed")
    return False
