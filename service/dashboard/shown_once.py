"""Carries a new secret across the redirect that ends a form, so that a reload neither repeats the form nor shows it."""

import json
from collections.abc import Callable

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from opblame.store import forms

COOKIE = "opblame_new_secret"
SECONDS = 60


def redirect(request: Request, once: str | None, make: Callable[[], tuple[str, str | None]]) -> Response:
    """`make` gives the path and the secret. A form sent twice gets the same: a browser shows the second answer."""
    path, secret = json.loads(forms.once(request.app.state.store, once, lambda: json.dumps(make()))) if once else make()
    response = RedirectResponse(path, 303)
    if secret:
        secure = request.url.scheme == "https"
        response.set_cookie(COOKIE, secret, max_age=SECONDS, path=path, httponly=True, samesite="strict", secure=secure)
    return response


def show(request: Request, page: Callable[[str | None], Response]) -> Response:
    """The page that `redirect` led to, which is given the secret the first time and None after."""
    response = page(request.cookies.get(COOKIE))
    if COOKIE in request.cookies:
        response.delete_cookie(COOKIE, path=request.url.path)
    return response
