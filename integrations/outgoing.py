"""Sends one message as Standard Webhooks describes: https://www.standardwebhooks.com."""

import base64
from dataclasses import dataclass
from datetime import UTC, datetime
from secrets import token_bytes

import httpx
from standardwebhooks.webhooks import Webhook

from opblame.integrations import http
from opblame.integrations.addresses import Networks

SECONDS = 15


@dataclass(frozen=True)
class Answer:
    """Without the body, which would let a user read whatever the service can reach."""

    status: int
    wait: float


def new_secret() -> str:
    return "whsec_" + base64.b64encode(token_bytes(32)).decode()


async def send(url: str, secret: str, message_id: str, body: bytes, private: Networks) -> Answer:
    moment = datetime.now(UTC)
    headers = {
        "Content-Type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(moment.timestamp())),
        "webhook-signature": Webhook(secret).sign(message_id, moment, body),
    }
    async with http.exchange("POST", httpx.URL(url), headers, body, private, SECONDS) as response:
        return Answer(response.status_code, http.retry_after(response.headers))
