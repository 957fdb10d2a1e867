"""Sends outgoing webhooks."""

import logging
import time

from sqlalchemy.orm import Session

from opblame.integrations import outgoing
from opblame.integrations.errors import RemoteError, TransientError
from opblame.store.tables import now
from opblame.store.webhooks import deliveries
from opblame.store.webhooks.deliveries import Attempt
from opblame.store.webhooks.messages import delivery_body
from opblame.store.webhooks.tables import Delivery
from opblame.workers.context import AbandonedError
from opblame.workers.webhooks.job import TaskJob

log = logging.getLogger(__name__)


class DeliveryJob(TaskJob[Delivery]):
    table = Delivery
    max_tries = len(deliveries.PAUSES) + 1

    async def perform(self, task: Delivery) -> None:
        settings = self.store.settings
        with self.store.database.read() as session:
            if not (delivery := session.get(Delivery, task.id)):
                raise AbandonedError
            endpoint = delivery.endpoint
            body = delivery_body(session, delivery, str(settings.public_url or endpoint.site).rstrip("/"))
        if not endpoint.enabled:
            raise RemoteError("The endpoint is disabled.")
        started, attempt = time.monotonic(), Attempt(at=now(), seconds=0)
        try:
            url, secret = map(self.store.secrets.decrypt, (endpoint.address, endpoint.secret))
            answer = await outgoing.send(url, secret, task.id, body, settings.private_networks)
            attempt.response, wait = answer.status, answer.wait
        except TransientError as error:
            attempt.error, wait = str(error), error.wait
        attempt.seconds = round(time.monotonic() - started, 3)
        log.info("Webhook sent", extra={"delivery": task.id, "response": attempt.response, "cause": attempt.error})
        self.settle(lambda session, row: deliveries.record(session, row, attempt, wait))

    def fail(self, session: Session, task: Delivery, error: RemoteError) -> None:
        wait = error.wait if isinstance(error, TransientError) else None
        deliveries.record(session, task, Attempt(at=now(), seconds=0, error=str(error)), wait)
