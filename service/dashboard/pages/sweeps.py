"""The dashboard's pages about single sweeps. Each form does what the API's route of the same name does."""

from typing import Annotated

from fastapi import Form, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, ValidationError

from opblame.service.api import sweeps as api
from opblame.service.api.auth import project_for
from opblame.service.context import TheStore
from opblame.service.dashboard.rendering import Once, PageNumber, chosen, render, window
from opblame.service.dashboard.sign_in import Reader, Writer, signed_in_router
from opblame.service.presenters import sweeps as sweep_presenter
from opblame.service.presenters.runs import offered_targets
from opblame.service.schemas.problems import explain
from opblame.service.schemas.sweeps import SweepRequest
from opblame.store import access
from opblame.store.access import Caller
from opblame.store.core import Store
from opblame.store.errors import QueueFullError
from opblame.store.sweeps import queries as sweep_queries
from opblame.store.sweeps import steps as sweep_steps
from opblame.verifier.schema.errors import InputError

router = signed_in_router()

ROWS = 20


class SweepForm(BaseModel):
    target: list[str] = []
    suite: list[str] = []
    ops: str = ""
    project: str = ""

    def request(self) -> SweepRequest:
        if not self.target:
            raise InputError("Tick at least one target.")
        lists = {"targets": self.target, "suites": self.suite, "ops": self.ops.replace(",", " ").split()}
        try:
            return SweepRequest.model_validate(lists | {"project": self.project.strip() or None})
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{first['loc'][0]} {str(first['input'])[:80]!r}: {explain(first)}.") from None


@router.get("/sweeps")
def sweep_list(request: Request, store: TheStore, caller: Reader, page: PageNumber = 1) -> Response:
    wanted = chosen(request, "project")
    limit, offset = window(page, ROWS)
    with store.database.read() as session:
        found = sweep_queries.sweeps(session, caller, limit=limit, offset=offset, **wanted)
        return render(
            request,
            "sweeps.html",
            sweeps=sweep_presenter.show_sweeps(store, session, found),
            chosen=wanted,
            choices={"project": access.projects(session, caller)},
            page=page,
            rows=ROWS,
        )


@router.get("/sweeps/new")
def sweep_form(request: Request, store: TheStore, caller: Reader, project: str = "") -> Response:
    return _form(request, store, caller, SweepForm(project=project))


@router.post("/sweeps/new")
def start(
    request: Request, store: TheStore, caller: Writer, form: Annotated[SweepForm, Form()], once: Once
) -> Response:
    try:
        wanted = form.request()
        project = project_for(store, caller, wanted.project)
        with store.database.write() as session:
            sweep = sweep_steps.start(store, session, project, wanted.options, once)
    except (InputError, QueueFullError) as error:
        return _form(request, store, caller, form, str(error))
    return RedirectResponse(f"/sweeps/{sweep.id}", 303)


@router.get("/sweeps/{id}")
def sweep_page(id: str, request: Request, store: TheStore, caller: Reader) -> Response:
    with store.database.read() as session:
        sweep = sweep_queries.sweep(session, caller, id)
        parts = sweep_queries.parts(session, [sweep])[sweep.id]
        return render(request, "sweep.html", sweep=sweep_presenter.show_sweep(store, session, sweep), jobs=parts)


@router.get("/sweeps/{id}/report.json")
def sweep_report_file(id: str, store: TheStore, caller: Reader) -> Response:
    return api.get_sweep_report(id, store, caller)


@router.get("/sweeps/{id}/reproducers/{name}")
def sweep_reproducer(id: str, name: str, store: TheStore, caller: Reader) -> Response:
    return sweep_presenter.download(store, caller, id, name)


@router.post("/sweeps/{id}/cancel")
def cancel(id: str, store: TheStore, caller: Writer) -> Response:
    return RedirectResponse(f"/sweeps/{api.cancel_sweep(id, store, caller).id}", 303)


@router.post("/sweeps/{id}/delete")
def delete(id: str, store: TheStore, caller: Writer) -> Response:
    api.delete_sweep(id, store, caller)
    return RedirectResponse("/sweeps", 303)


def _form(request: Request, store: Store, caller: Caller, typed: SweepForm, problem: str = "") -> Response:
    with store.database.read() as session:
        targets = offered_targets(store, session)
        projects = access.projects(session, caller)
    status = 422 if problem else 200
    return render(request, "sweep_form.html", status, targets=targets, projects=projects, typed=typed, problem=problem)
