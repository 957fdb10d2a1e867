"""The body of a refusal, and what each status means in the OpenAPI document."""

from collections.abc import Mapping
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
PROJECT_NAME, OP_NAME, SHA256 = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$", r"^[\w.:]{1,100}$", "^[0-9a-f]{64}$"
PATTERNS = {
    PROJECT_NAME: "Use up to 64 letters, digits, dots, dashes and underscores, and begin with a letter or a digit",
    OP_NAME: "Write an op's name, such as Gather or aten.embedding",
    SHA256: "Write a SHA-256 as 64 hex digits, in lower case",
}


class Problem(BaseModel):
    detail: str


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": MEANINGS[status]} for status in statuses}


def explain(error: Mapping[str, Any]) -> str:
    """One of pydantic's errors, with words in the place of a pattern."""
    pattern = str(error.get("ctx", {}).get("pattern"))
    return PATTERNS.get(pattern) or str(error["msg"]).removeprefix("Value error, ")
