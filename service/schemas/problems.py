"""The body of a refusal, and what each status means in the OpenAPI document."""

from typing import Any

from pydantic import BaseModel

MEANINGS = {
    400: "The body can't be parsed.",
    401: "The token is missing, unknown or revoked.",
    403: "The token may not do this.",
    404: "There is no such thing in the token's project.",
    409: "The request does not fit the present state.",
    413: "The body is over the limit.",
    415: "The body is not multipart/form-data.",
    422: "A value is not valid.",
    429: "The queue is full.",
    503: "The database or the file store is down. Try again.",
    507: "The server's disk is full.",
}


class Problem(BaseModel):
    detail: str


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": MEANINGS[status]} for status in statuses}
