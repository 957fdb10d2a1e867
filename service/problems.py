"""Turns each way that a request can fail into a status and one message."""

import logging
from collections.abc import Mapping
from contextlib import suppress

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from opblame.service.dashboard.rendering import render
from opblame.service.dashboard.sign_in import local, visitor
from opblame.service.schemas.problems import explain
from opblame.store.database import UNAVAILABLE
from opblame.store.errors import (
    ConflictError,
    DamagedError,
    NotFoundError,
    QueueFullError,
    StorageError,
    StorageFullError,
    WrongKeyError,
)
from opblame.verifier.schema.errors import InputError

log = logging.getLogger(__name__)

USERS_FAULT: dict[type[Exception], int] = {NotFoundError: 404, ConflictError: 409, InputError: 422, QueueFullError: 429}
SECTIONS = ("models", "runs", "sweeps", "webhooks")
BARE = {
    "Not Found": "No page has this address. Check its spelling.",
    "Method Not Allowed": "Only a form's button leads here.",
}
DISK_FULL = "The server's disk is full, so nothing was stored. Ask its operator to free some space."


def install(app: FastAPI) -> None:
    for kind in (
        HTTPException,
        RequestValidationError,
        ClientDisconnect,
        StorageError,
        WrongKeyError,
        *USERS_FAULT,
        *UNAVAILABLE,
    ):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Exception) -> Response:
    status, detail = _explain(error)
    headers: Mapping[str, str] = {"Retry-After": "5"} if status in (429, 503) else getattr(error, "headers", None) or {}
    if status >= 500:
        log.error("The store failed", extra={"cause": str(error)[:500]})
    if "text/html" in request.headers.get("accept", "") and not request.url.path.startswith("/api/"):
        response = await run_in_threadpool(_page, request, status, detail)
        response.headers.update(headers)
        return response
    return JSONResponse({"detail": detail}, status, headers)


def _page(request: Request, status: int, detail: str) -> Response:
    if status < 500:
        with suppress(*UNAVAILABLE):  # An address that no route has would otherwise get no navigation.
            visitor(request, request.app.state.store)
    came_from = request.headers.get("referer", "")
    back = (
        local("/" + came_from.removeprefix(str(request.base_url)))
        if came_from.startswith(str(request.base_url))
        else ""
    )
    name = request.url.path.split("/")[1]
    onward = (f"/{name}", f"See the {name}") if name in SECTIONS else ("/", "Go to the front page")
    return render(
        request, "problem.html", status, status=status, detail=BARE.get(detail, detail), back=back, onward=onward
    )


def _explain(error: Exception) -> tuple[int, str]:
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case RequestValidationError():
            first = error.errors()[0]
            return 422, f"{first['loc'][-1]!r}: {explain(first)}."
        case ClientDisconnect():
            return 400, "The upload broke off."
        case StorageFullError():
            return 507, DISK_FULL
        case WrongKeyError():
            return 503, str(error)
        case DamagedError():
            return 404, "The file is missing from the file store."
        case StorageError():
            return 503, "The file store is not answering. Try again."
    if isinstance(error, UNAVAILABLE):
        cause = getattr(error, "orig", None)
        if getattr(cause, "sqlite_errorname", "") == "SQLITE_FULL" or getattr(cause, "sqlstate", "") == "53100":
            return 507, DISK_FULL
        return 503, "The database is not answering. Try again."
    return USERS_FAULT[type(error)], str(error)
