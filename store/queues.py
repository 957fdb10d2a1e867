"""The DBOS queues, and the choice among them.

DBOS limits a worker's jobs per queue, and a worker runs one at a time. So each worker listens to one queue, which is
named for all that it can do, and work goes to a queue whose name covers what it needs.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from secrets import token_hex

from dbos import DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from opblame.store.database import Database
from opblame.store.runs.tables import Run
from opblame.store.sweeps.tables import SweepPart
from opblame.store.tables import ACTIVE, Work, Worker
from opblame.store.webhooks.tables import Check, Delivery, Task

APPLICATION = "opblame"
APPLICATION_VERSION = "1"
"""Pinned: DBOS gives a job only to workers of the version that queued it, and jobs must outlast an upgrade."""
WORKFLOWS: dict[type[Work], str] = {Run: "verify", SweepPart: "sweep"}
POLL_SECONDS = 0.1
FIRST, IN_TURN, BEHIND_RUNS = 1, 2, 3
"""Priorities. What lost its worker has already waited. Of two sweeps, the one that has had fewer turns goes first."""
TASK_WORKFLOWS: dict[type[Task], str] = {Check: "check", Delivery: "deliver"}
STATUSES, ARTIFACTS, DELIVERIES = "statuses", "artifacts", "deliveries"
TASK_QUEUES = {STATUSES: (16, 1), ARTIFACTS: (2, 1), DELIVERIES: (64, 4)}
"""How many of webhooks' jobs a worker does at once: in all, and for one project, which so can't hold up the others."""
TASK_POLL_SECONDS = 0.5


def queue_of(worker: Worker) -> str:
    return "verify:" + "+".join(sorted(worker.abilities))


def able(workers: Iterable[Worker], work: Work) -> list[Worker]:
    return [worker for worker in workers if not worker.draining and set(work.needs) <= set(worker.abilities)]


class Queues:
    def __init__(self, database: Database) -> None:
        self._database = database
        database.shared["queues"] = self
        self.client = DBOSClient(
            system_database_engine=database.engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            lazy=True,
            retry_connection_errors=False,
        )

    @staticmethod
    def of(session: Session) -> "Queues":
        """Those of the store whose write transaction this is."""
        queues: Queues = session.info["queues"]
        return queues

    def open(self, worker: Worker) -> None:
        for name, (in_all, of_one) in TASK_QUEUES.items():
            self.client.register_queue(
                name,
                worker_concurrency=in_all,
                partition_worker_concurrency=of_one,
                polling_interval_sec=TASK_POLL_SECONDS,
            )
        self.client.register_queue(queue_of(worker), worker_concurrency=1, polling_interval_sec=POLL_SECONDS)

    def live_workers(self, session: Session) -> Sequence[Worker]:
        alive = Worker.alive_until > self._database.clock(session)
        return session.scalars(select(Worker).where(alive).order_by(Worker.started_at)).all()

    def dispatch(self, session: Session, work: Work) -> None:
        """Queue the work as part of the transaction, and disown its earlier job. With no able worker it gets none."""
        work.status, work.progress, work.worker, work.queue, work.job = "queued", "", None, None, None
        if queue := self._choose(session, work):
            work.queue, work.job = queue, f"{work.id}-{token_hex(4)}"
            options = EnqueueOptions(
                workflow_name=WORKFLOWS[type(work)],
                queue_name=queue,
                workflow_id=work.job,
                app_version=APPLICATION_VERSION,
                priority=_priority(work),
            )
            self.client.enqueue_in_transaction(session, options, work.id, work.job)

    def dispatch_task(self, session: Session, task: Task, queue: str, project: str, seconds: float) -> None:
        assert task.lease
        options = EnqueueOptions(
            workflow_name=TASK_WORKFLOWS[type(task)],
            queue_name=queue,
            workflow_id=task.lease,
            app_version=APPLICATION_VERSION,
            queue_partition_key=project,
        )
        if seconds > 0:
            options["delay_seconds"] = seconds
        self.client.enqueue_in_transaction(session, options, task.id, task.lease)

    def misplaced_parts(self, session: Session) -> Iterator[SweepPart]:
        """Those that would start sooner on another queue, as when a worker of a new kind has joined."""
        live, load = self.live_workers(session), _load(session, Run) + _load(session, SweepPart)
        waiting = select(SweepPart).where(SweepPart.status == "queued").order_by(SweepPart.turn.desc())
        for part in session.scalars(waiting).all():
            workers = Counter(map(queue_of, able(live, part)))
            if part.queue and part.queue in workers:
                best = min(workers, key=lambda queue: load[queue] // workers[queue])
                if load[best] // workers[best] < (load[part.queue] - 1) // workers[part.queue]:
                    load.update({best: 1, part.queue: -1})
                    yield part

    def _choose(self, session: Session, work: Work) -> str | None:
        """The able queue with the least work ahead per worker. On a tie the least able, which keeps GPUs free."""
        workers = Counter(queue_of(worker) for worker in able(self.live_workers(session), work))
        if len(workers) < 2:
            return next(iter(workers), None)
        runs, parts = _load(session, Run), _load(session, SweepPart)
        loads = [runs, runs + parts] if isinstance(work, Run) else [runs + parts]
        return min(workers, key=lambda queue: ([load[queue] // workers[queue] for load in loads], queue.count("+")))


def _load(session: Session, table: type[Work]) -> Counter[str | None]:
    counts = select(table.queue, func.count()).where(table.status.in_(ACTIVE)).group_by(table.queue)
    return Counter(dict(session.execute(counts).all()))


def _priority(work: Work) -> int:
    if isinstance(work, SweepPart):
        return BEHIND_RUNS + (0 if work.started_at else work.turn)
    return FIRST if work.started_at else IN_TURN
