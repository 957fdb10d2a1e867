"""Bearer tokens. FastAPI reads a body before it runs dependencies, so the check is in the route class instead."""

from collections.abc import Callable, Coroutine
from difflib import get_close_matches
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from opblame.service.context import TheStore
from opblame.service.schemas.problems import documented
from opblame.store import access
from opblame.store.access import DEFAULT_PROJECT, Caller
from opblame.store.core import Store
from opblame.verifier.schema.errors import InputError

bearer = HTTPBearer(auto_error=False, scheme_name="token")


def unauthorized() -> HTTPException:
    message = "Send a valid token, as 'Authorization: Bearer TOKEN'. opblame submit reads it from OPBLAME_TOKEN."
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def identify(request: Request, token: str) -> Caller | None:
    with request.app.state.store.database.read() as session:
        return access.identify(session, access.digest(token), request.app.state.admin_digest)


class GuardedRoute(APIRoute):
    """Needs a token, and one that may write unless the method only reads."""

    admin_only = False

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            credentials = await bearer(request)
            caller = await run_in_threadpool(identify, request, credentials.credentials) if credentials else None
            if not caller:
                raise unauthorized()
            if self.admin_only and caller != access.ADMIN:
                raise HTTPException(403, "This needs the admin token.")
            if request.method not in ("GET", "HEAD") and not caller.writes:
                raise HTTPException(403, "This token may only read. Use one with the write scope.")
            request.state.caller = caller
            return await handle(request)

        return guarded


class AdminRoute(GuardedRoute):
    admin_only = True


def guarded_router(tag: str, route_class: type[GuardedRoute] = GuardedRoute) -> APIRouter:
    return APIRouter(
        prefix="/api/v1",
        tags=[tag],
        route_class=route_class,
        dependencies=[Depends(bearer)],
        responses=documented(401, 403, 422, 503),
    )


def project_for(store: Store, caller: Caller, asked: str | None) -> str:
    """Only a token makes a project. One that a slip made would have no baseline, no waivers and no reader."""
    if caller.project and asked not in (None, caller.project):
        raise HTTPException(
            403, f"This token is for the project {caller.project!r}. Leave out project, or use another."
        )
    if asked and asked not in (caller.project, DEFAULT_PROJECT):
        with store.database.read() as session:
            known = access.projects(session, caller)
        if asked not in known:
            hint = "".join(
                f" Did you mean {name!r}?" for name in get_close_matches(asked, [*known, DEFAULT_PROJECT], 1)
            )
            raise InputError(f"There is no project {asked!r}.{hint} To start one, make a token for it.")
    return caller.project or asked or DEFAULT_PROJECT


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


TheCaller = Annotated[Caller, Depends(_caller)]


def _lister(request: Request, store: TheStore, caller: TheCaller) -> Caller:
    if (project := request.query_params.get("project")) is not None:
        with store.database.read() as session:
            access.check_project(session, caller, project)
    return caller


Lister = Annotated[Caller, Depends(_lister)]
"""The caller of a route that has the filter `project`."""
