"""Carries a new secret across the redirect that ends a form, so that a reload neither repeats the form nor shows it."""

from collections.abc import Callable

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

COOKIE = "opblame_new_secret"
SECONDS = 60


def redirect(request: Request, path: str, secret: str | None) -> Response:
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
