"""Browser sessions: a token is traded for a cookie, and every form carries a value derived from that cookie."""

import hmac
import re
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Form, Header, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from opblame.service.api.auth import identify
from opblame.service.context import TheStore
from opblame.service.dashboard.rendering import COOKIE, csrf_token, render
from opblame.store import access
from opblame.store.access import SIGN_IN_LASTS, Caller

MAX_FORM_BYTES = 16 * 1024
router = APIRouter(include_in_schema=False, max_body_size=MAX_FORM_BYTES)


def visitor(request: Request, store: TheStore) -> Caller | None:
    with store.database.read() as session:
        caller = access.identify_browser(session, request.cookies.get(COOKIE, ""), request.app.state.admin_digest)
    request.state.caller = caller
    return caller


Visitor = Annotated[Caller | None, Depends(visitor)]


def _reader(request: Request, store: TheStore, caller: Visitor) -> Caller:
    if not caller:
        back = request.url.path + (f"?{request.url.query}" if request.url.query else "")
        query = f"?{urlencode({'next': back})}" if request.method == "GET" and back != "/" else ""
        raise HTTPException(303, "Sign in first.", {"Location": f"/sign-in{query}"})
    if project := request.query_params.get("project", "").strip():
        with store.database.read() as session:
            access.check_project(session, caller, project)
    return caller


Reader = Annotated[Caller, Depends(_reader)]


def signed_in_router() -> APIRouter:
    """For pages. A route that changes anything must also ask for a `Writer`."""
    return APIRouter(include_in_schema=False, max_body_size=MAX_FORM_BYTES, dependencies=[Depends(_reader)])


def _check_csrf(request: Request, csrf: Annotated[str, Form()] = "") -> None:
    secret = request.cookies.get(COOKIE)
    if not secret or not hmac.compare_digest(access.digest(csrf), access.digest(csrf_token(secret))):
        raise HTTPException(403, "The form has expired, or came from another site. Reload the page and try again.")


def _writer(caller: Reader, _: Annotated[None, Depends(_check_csrf)]) -> Caller:
    if not caller.writes:
        raise HTTPException(403, "You signed in with a token that may only read.")
    return caller


Writer = Annotated[Caller, Depends(_writer)]


def _script_writer(request: Request, caller: Reader, x_csrf: Annotated[str, Header()] = "") -> Caller:
    """Takes the value from a header, so that a large body stays unread until the sender is known."""
    _check_csrf(request, x_csrf)
    return _writer(caller, None)


ScriptWriter = Annotated[Caller, Depends(_script_writer)]


@router.get("/sign-in")
def sign_in_page(request: Request, caller: Visitor, next: str = "/") -> Response:
    if caller:
        # The fragment displaces that of a sign-in link, which a browser would carry over into the address bar.
        return RedirectResponse(f"{local(next)}#", 303)
    secret = request.cookies.get(COOKIE) or access.new_secret()  # It opens no session; it only anchors the form.
    return _with_cookie(request, render(request, "sign_in.html", csrf=csrf_token(secret), refused=False), secret)


@router.post("/sign-in", dependencies=[Depends(_check_csrf)])
def sign_in(request: Request, store: TheStore, token: Annotated[str, Form()] = "", next: str = "/") -> Response:
    token = token.strip()
    if not identify(request, token):
        return render(request, "sign_in.html", 401, refused=True)
    with store.database.write() as session:
        secret = access.sign_in(session, access.digest(token))
    return _with_cookie(request, RedirectResponse(local(next), 303), secret)


@router.post("/sign-out", dependencies=[Depends(_check_csrf)])
def sign_out(request: Request, store: TheStore) -> Response:
    with store.database.write() as session:
        access.sign_out(session, request.cookies[COOKIE])
    return RedirectResponse("/sign-in", 303)


def local(path: str) -> str:
    return path if re.fullmatch(r"/(\w[\w/.?=&%+-]*|\?[\w=&%+.-]*)?", path, re.ASCII) else "/"


def _with_cookie(request: Request, response: Response, secret: str) -> Response:
    lasts, secure = int(SIGN_IN_LASTS.total_seconds()), request.url.scheme == "https"
    response.set_cookie(COOKIE, secret, max_age=lasts, httponly=True, samesite="lax", secure=secure)
    return response
