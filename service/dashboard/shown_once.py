"""Carries a new secret across the redirect that ends a form, so that a reload neither repeats the form nor shows it."""

import time
from collections.abc import Callable
from threading import Lock

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

COOKIE = "opblame_new_secret"
SECONDS, REPEAT_SECONDS = 60, 10

_made: dict[str, tuple[float, str, str | None]] = {}
_making = Lock()


def redirect(request: Request, once: str | None, make: Callable[[], tuple[str, str | None]]) -> Response:
    """`make` gives the path and the secret. A form sent twice gets the same: a browser shows the second answer."""
    with _making:
        for key in [key for key, (at, *_) in _made.items() if time.monotonic() - at > REPEAT_SECONDS]:
            del _made[key]
        _, path, secret = made = _made.get(once or "") or (time.monotonic(), *make())
        _made.update({once: made} if once else {})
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
