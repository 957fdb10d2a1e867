"""The dashboard's pages for whoever runs the service: workers and the queue, and tokens."""

from typing import Annotated

from fastapi import Depends, Form, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from opblame.service.context import TheStore
from opblame.service.dashboard import shown_once
from opblame.service.dashboard.rendering import ROWS, render
from opblame.service.dashboard.sign_in import Reader, Writer, signed_in_router
from opblame.service.presenters import runs as run_presenter
from opblame.service.presenters import sweeps as sweep_presenter
from opblame.service.schemas.runs import ProjectName, TokenName
from opblame.store import access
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
) -> Response:
    with store.database.write() as session:
        secret = access.make_token(session, project, name, scope)[1]
    return shown_once.redirect(request, "/tokens", secret)


@router.post("/tokens/{id}/revoke", dependencies=[Depends(_admin)])
def revoke_token(id: str, store: TheStore, _: Writer) -> Response:
    with store.database.write() as session:
        access.revoke_token(session, id)
    return RedirectResponse("/tokens", 303)
