"""Turns each way that a request can fail into a status and one message."""

import logging
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from opblame.service.dashboard.rendering import render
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
        response = render(request, "problem.html", status_code=status, status=status, detail=detail)
        response.headers.update(headers)
        return response
    return JSONResponse({"detail": detail}, status, headers)


def _explain(error: Exception) -> tuple[int, str]:
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case RequestValidationError():
            first = error.errors()[0]
            return 422, f"{first['loc'][-1]!r}: {first['msg']}."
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
