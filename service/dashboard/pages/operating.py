"""The dashboard's pages for whoever runs the service: workers and the queue, and tokens."""

import os
import shlex
from typing import Annotated

from fastapi import Depends, Form, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from opblame.service.api import tokens as token_api
from opblame.service.context import TheStore
from opblame.service.dashboard import shown_once
from opblame.service.dashboard.rendering import ROWS, Once, render
from opblame.service.dashboard.sign_in import Reader, Writer, signed_in_router
from opblame.service.presenters import runs as run_presenter
from opblame.service.presenters import sweeps as sweep_presenter
from opblame.service.schemas.runs import ProjectName, TokenName
from opblame.store import access
from opblame.store.core import Store
from opblame.store.runs import queries
from opblame.store.sweeps import queries as sweep_queries
from opblame.store.tables import Scope, Worker
from opblame.store.work import busy_workers

router = signed_in_router()


def _admin(caller: Reader) -> None:
    if caller != access.ADMIN:
        raise HTTPException(403, "Tokens are managed with the admin token. Sign in with that.")


def _toolchains(worker: Worker) -> dict[str, dict[str, str]]:
    """The versions in each toolchain. The worker's own come first, under the empty name."""
    found: dict[str, dict[str, str]] = {"": {}}
    for label, version in worker.versions.items():
        name, _, toolchain = label.partition("@")
        found.setdefault(toolchain, {})[name] = version
    return dict(sorted(found.items()))


def _worker_command(store: Store) -> str:
    """With `...` in the place of each secret."""
    settings, url = store.settings, store.database.url
    variables = {
        "OPBLAME_DATABASE_URL": settings.database_url
        and str(url.set(query={})).replace("***", "...").replace("+psycopg", ""),
        "OPBLAME_FILES_URL": settings.files_url and str(store.files.folder or settings.files_url),
        **{name: os.environ.get(name) for name in ("AWS_ENDPOINT_URL", "AWS_REGION")},
        **{
            name: os.environ.get(name) and "..."
            for name in ("PGPASSWORD", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
        },
        "OPBLAME_SECRET_KEY": settings.secret_key and "...",
        "OPBLAME_PRIVATE_NETWORKS": ",".join(map(str, settings.private_networks)),
        "OPBLAME_PUBLIC_URL": settings.public_url,
    }
    lines = [f"{name}={shlex.quote(str(value))} \\\n" for name, value in variables.items() if value]
    needs_folder = store.database.file or not settings.files_url or not settings.secret_key
    return "".join(lines) + "opblame worker" + (f" --data {shlex.quote(str(settings.data))}" if needs_folder else "")


@router.get("/workers")
def workers_page(request: Request, store: TheStore, caller: Reader) -> Response:
    with store.database.read() as session:
        active = queries.active_runs(session, caller, ROWS)
        workers = store.queues.live_workers(session)
        return render(
            request,
            "workers.html",
            workers=workers,
            toolchains={worker.id: _toolchains(worker) for worker in workers},
            ability_name=run_presenter.ability_name,
            sweeps=sweep_presenter.show_sweeps(store, session, sweep_queries.active(session, caller)),
            command=_worker_command(store) if caller == access.ADMIN else "",
            busy=busy_workers(session),
            counts=queries.active_counts(session, caller),
            runs=run_presenter.show_runs(store, session, active),
        )


@router.get("/tokens", dependencies=[Depends(_admin)])
def tokens_page(request: Request, store: TheStore) -> Response:
    with store.database.read() as session:
        values = {"tokens": access.tokens(session), "projects": access.projects(session, access.ADMIN)}
        return shown_once.show(request, lambda secret: render(request, "tokens.html", 200, secret=secret, **values))


@router.post("/tokens", dependencies=[Depends(_admin)])
def make_token(
    request: Request,
    store: TheStore,
    _: Writer,
    project: Annotated[ProjectName, Form()],
    name: Annotated[TokenName, Form()],
    scope: Annotated[Scope, Form()],
    once: Once,
) -> Response:
    def make() -> tuple[str, str]:
        with store.database.write() as session:
            return "/tokens", access.make_token(session, project, name, scope)[1]

    return shown_once.redirect(request, once, make)


@router.get("/tokens/{id}/revoke", dependencies=[Depends(_admin)])
def token_page(id: str, request: Request, store: TheStore) -> Response:
    return render(request, "token.html", token=token_api.get_token(id, store))


@router.post("/tokens/{id}/revoke", dependencies=[Depends(_admin)])
def revoke_token(id: str, store: TheStore, _: Writer, disable: Annotated[bool, Form()] = False) -> Response:
    token_api.revoke_token(id, store, disable)
    return RedirectResponse("/tokens", 303)
