"""A worker's webhook lanes, run in the tests' own process for as long as anything is due."""

from threading import Event
from types import SimpleNamespace

from sqlalchemy import update

from opblame.store.tables import now
from opblame.store.webhook_tables import Check, Delivery
from opblame.workers.assignment import Bench
from opblame.workers.checks import Announcer, Fetcher, Reporter
from opblame.workers.deliveries import Courier
from opblame.workers.sandbox import make_sandbox


class Hooks:
    def __init__(self, desk, folder):
        self.desk = desk
        self.bench = Bench(desk.store, SimpleNamespace(id="worker"), make_sandbox("none"), folder, Event())

    def work(self):
        for lane in (Announcer, Fetcher, Announcer, Reporter, Courier):
            lane(self.bench).work_off(Event())

    def skip_pause(self):
        """Make whatever waits due, and return the seconds that it had left."""
        waits = []
        with self.desk.store.database.write() as session:
            for table in (Check, Delivery):
                waiting = table.due_at.is_not(None)
                waits += [(row.due_at - now()).total_seconds() for row in session.query(table).where(waiting)]
                session.execute(update(table).where(waiting).values(due_at=now()))
        return max(waits, default=None)

    def only(self, listing):
        [item] = self.desk.api.get(listing).raise_for_status().json()
        return item
