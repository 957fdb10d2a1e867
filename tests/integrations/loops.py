"""A worker's webhook jobs, run in the tests' own process for as long as anything is due."""

from threading import Event
from types import SimpleNamespace

from sqlalchemy import select, update

from opblame.store.tables import now
from opblame.store.webhooks.tables import Check, Delivery
from opblame.workers.context import WorkerContext
from opblame.workers.sandbox.confinement import make_sandbox
from opblame.workers.webhooks.checks import CheckJob
from opblame.workers.webhooks.deliveries import DeliveryJob


class WebhookLoops:
    def __init__(self, service, folder):
        self.service = service
        self.context = WorkerContext(service.store, SimpleNamespace(id="worker"), make_sandbox("none"), folder, Event())

    def work(self):
        for kind in (CheckJob, DeliveryJob):
            while task := self.next_due(kind.table):
                [job] = self.service.store.queues.client.list_workflows(workflow_ids=[task.lease])
                kind(self.context, *job.input["args"]).carry_out()

    def next_due(self, table):
        with self.service.store.database.read() as session:
            return session.scalar(select(table).where(table.due_at <= now()).order_by(table.due_at).limit(1))

    def skip_pause(self):
        """Make whatever waits due, and return the seconds that it had left."""
        waits = []
        with self.service.store.database.write() as session:
            for table in (Check, Delivery):
                waiting = table.due_at.is_not(None)
                waits += [(row.due_at - now()).total_seconds() for row in session.query(table).where(waiting)]
                session.execute(update(table).where(waiting).values(due_at=now()))
        return max(waits, default=None)

    def only(self, listing):
        [item] = self.service.api.get(listing).raise_for_status().json()
        return item
