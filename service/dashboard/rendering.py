"""Renders the templates. Everything put into one is escaped."""

import hashlib
import hmac
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime
from difflib import get_close_matches
from secrets import token_hex
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends, Query, Request
from fastapi.responses import HTMLResponse
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from opblame.service.presenters import words
from opblame.store.tables import now
from opblame.verifier.schema import measures
from opblame.verifier.schema.report import Number
from opblame.views import wording

COOKIE = "opblame_session"
UNITS = (("d", 86400), ("h", 3600), ("min", 60))
ROWS = 50
PageNumber = Annotated[int, Query(ge=1, le=10**6)]


def window(page: int, rows: int = ROWS) -> tuple[int, int]:
    """A limit and an offset. The one row too many tells the page that there is a next one."""
    return rows + 1, (page - 1) * rows


def chosen(request: Request, *names: str) -> dict[str, str | None]:
    """A form sends the filters that were left blank too."""
    return {name: request.query_params.get(name, "").strip() or None for name in names}


async def _once(request: Request) -> str | None:
    form = await request.form()
    return hashlib.sha256(repr((request.url.path, form.multi_items())).encode()).hexdigest() if "once" in form else None


Once = Annotated[str | None, Depends(_once)]
"""The same for a form that is sent twice from one rendering of its page."""


def csrf_token(secret: str) -> str:
    """Another site can make a browser send the cookie, but can't read it to work this out."""
    return hmac.new(secret.encode(), b"csrf", "sha256").hexdigest()


def ago(moment: datetime) -> str:
    seconds = (now() - moment).total_seconds()
    return next((f"{seconds // size:.0f} {unit} ago" for unit, size in UNITS if seconds >= size), "just now")


def number(value: Number | None, digits: int = 3) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else "" if value is None else str(value)


def percent(share: float) -> str:
    """Never rounds to none or all."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def bars(counts: list[int]) -> str:
    """An SVG path, 24 high and 1 wide for each count."""
    most = max(counts)
    return "".join(f"M{x},24v-{3 + 21 * count // most}h.75V24z" for x, count in enumerate(counts) if count)


def tail(text: str, most: int) -> str:
    """A long name differs from its neighbours at the end."""
    return text if len(text) <= most else f"…{text[1 - most :]}"


def query(values: Mapping[str, object]) -> str:
    return urlencode({key: value for key, value in values.items() if value})


def summed(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts), Counter[str]())


templates = Environment(
    loader=ChoiceLoader([PackageLoader("opblame.service.dashboard"), PackageLoader("opblame.views", ".")]),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.globals.update(measures=measures, wording=wording, words=words, close_to=get_close_matches)
templates.filters.update(
    ago=ago,
    bars=bars,
    number=number,
    percent=percent,
    tail=tail,
    query=query,
    summed=summed,
    shell=shlex.quote,
    thousands="{:,}".format,
)


def render(request: Request, template: str, status_code: int = 200, **values: object) -> HTMLResponse:
    def with_query(**changes: object) -> str:
        return "?" + query({**request.query_params, **changes})

    context = {
        "request": request,
        "caller": getattr(request.state, "caller", None),
        "csrf": csrf_token(request.cookies.get(COOKIE, "")),
        "once": token_hex(8),
        "with_query": with_query,
    }
    return HTMLResponse(templates.get_template(template).render(context | values), status_code)
