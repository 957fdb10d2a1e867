"""The DBOS queues, and the choice among them.

DBOS limits a worker's jobs per queue, and a worker runs one at a time. So each worker listens to one queue, which is
named for all that it can do, and a run goes to a queue whose name covers what it needs.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from secrets import token_hex

from dbos import DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from opblame.store.database import Database
from opblame.store.tables import ACTIVE, Run, Worker

APPLICATION = "opblame"
APPLICATION_VERSION = "1"
"""Pinned: DBOS gives a job only to workers of the version that queued it, and jobs must outlast an upgrade."""
VERIFY = "verify"
POLL_SECONDS = 0.1
FIRST, IN_TURN = 1, 2
"""Priorities. A run that lost its worker has already waited its turn."""


def queue_of(worker: Worker) -> str:
    return "verify:" + "+".join(sorted(worker.abilities))


def able(workers: Iterable[Worker], run: Run) -> list[Worker]:
    return [worker for worker in workers if not worker.draining and set(run.needs) <= set(worker.abilities)]


class Queues:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.client = DBOSClient(
            system_database_engine=database.engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            lazy=True,
            retry_connection_errors=False,
        )

    def open(self, worker: Worker) -> None:
        self.client.register_queue(queue_of(worker), worker_concurrency=1, polling_interval_sec=POLL_SECONDS)

    def live_workers(self, session: Session) -> Sequence[Worker]:
        alive = Worker.alive_until > self._database.clock(session)
        return session.scalars(select(Worker).where(alive).order_by(Worker.started_at)).all()

    def dispatch(self, session: Session, run: Run) -> None:
        """Queue the run as part of the transaction, and disown its earlier job. With no able worker it gets none."""
        priority = FIRST if run.started_at else IN_TURN
        run.status, run.progress, run.worker, run.queue, run.job = "queued", "", None, None, None
        if queue := self._choose(session, run):
            run.queue, run.job = queue, f"{run.id}-{token_hex(4)}"
            options = EnqueueOptions(
                workflow_name=VERIFY,
                queue_name=queue,
                workflow_id=run.job,
                app_version=APPLICATION_VERSION,
                priority=priority,
            )
            self.client.enqueue_in_transaction(session, options, run.id, run.job)

    def _choose(self, session: Session, run: Run) -> str | None:
        """The able queue with the fewest runs per worker. On a tie the least able, which keeps GPUs free."""
        workers = Counter(queue_of(worker) for worker in able(self.live_workers(session), run))
        if len(workers) < 2:
            return next(iter(workers), None)
        counts = select(Run.queue, func.count()).where(Run.status.in_(ACTIVE)).group_by(Run.queue)
        load = dict(session.execute(counts).all())
        return min(workers, key=lambda queue: (load.get(queue, 0) // workers[queue], queue.count("+")))
