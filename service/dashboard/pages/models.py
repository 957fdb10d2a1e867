"""The dashboard's pages about models, and their waivers. Each form does what the API's route of the same name does."""

from collections import Counter
from typing import Annotated, Literal

from fastapi import Form, Request, Response
from fastapi.responses import RedirectResponse

from opblame.service.api import models as api
from opblame.service.context import TheStore
from opblame.service.dashboard.drawings.trend import trends
from opblame.service.dashboard.rendering import ROWS, PageNumber, chosen, render, window
from opblame.service.dashboard.sign_in import Reader, Writer, signed_in_router
from opblame.service.presenters import runs as run_presenter
from opblame.service.schemas import models as schemas
from opblame.store import access
from opblame.store.runs import models, queries, results, waivers
from opblame.store.tables import now

router = signed_in_router()

RUN_ROWS, RUNS_DRAWN, WAIVERS_SHOWN = 20, 60, 200


class WaiverForm(schemas.WaiverRequest):
    csrf: str = ""
    once: str = ""


@router.get("/models")
def model_list(request: Request, store: TheStore, caller: Reader, page: PageNumber = 1) -> Response:
    wanted = chosen(request, "project", "name", "result")
    limit, offset = window(page)
    with store.database.read() as session:
        found = models.ranked(session, caller, wanted["project"], wanted["name"])
        keys = [key for key, word in found if wanted["result"] in (None, word)][offset:][:limit]
        shown = models.standings(session, caller, keys)
        return render(
            request,
            "models.html",
            models=shown,
            counts=Counter(word for _, word in found),
            blamed=queries.blamed_now(session, {state.latest.run for each in shown for state in each.states}),
            chosen=wanted,
            choices={"project": access.projects(session, caller), "result": [*results.WORST_FIRST, models.RETIRED]},
            page=page,
            rows=ROWS,
        )


@router.get("/models/{id}")
def model_page(id: str, request: Request, store: TheStore, caller: Reader, page: PageNumber = 1) -> Response:
    limit, offset = window(page, RUN_ROWS)
    with store.database.read() as session:
        standing = models.standing(session, caller, id)
        states = sorted(standing.states, key=lambda state: results.WORST_FIRST.index(state.judged.result))
        histories = [(state, models.history(session, standing.model, state, RUNS_DRAWN)) for state in states]
        found = queries.listed(session, caller, limit=limit, offset=offset, model_id=id)
        return render(
            request,
            "model.html",
            standing=standing,
            model=standing.model,
            histories=[(state, history, trends(history)) for state, history in histories],
            blamed_now=queries.blamed_now(session, {state.latest.run for state in standing.states}),
            waivers=waivers.newest(session, caller, limit=WAIVERS_SHOWN, model=id),
            runs=run_presenter.show_runs(store, session, found),
            blamed=queries.blamed_ops(session, (run.id for run in found)),
            today=now().date(),
            page=page,
            rows=RUN_ROWS,
        )


@router.post("/models/{id}/{action}")
def act_on_model(id: str, action: Literal["retire", "restore"], store: TheStore, caller: Writer) -> Response:
    model = api.change_model(id, schemas.ModelChange(retired=action == "retire"), store, caller)
    return RedirectResponse(f"/models/{model.id}", 303)


@router.post("/waivers")
def add_waiver(form: Annotated[WaiverForm, Form()], store: TheStore, caller: Writer) -> Response:
    """A card may stand for several findings with one cause, whose fingerprints are parted by spaces."""
    fingerprints = form.fingerprint.split(" ")
    with store.database.write() as session:
        run = queries.run(session, caller, form.run)
        for fingerprint in fingerprints:
            waivers.add(session, caller, run, fingerprint, form.reason, form.author, form.expires)
    return RedirectResponse(f"/runs/{run.id}#finding-{fingerprints[0]}", 303)


@router.post("/waivers/{id}/delete")
def delete_waiver(id: str, store: TheStore, caller: Writer) -> Response:
    with store.database.write() as session:
        waivers.remove(session, waiver := waivers.one(session, caller, id))
    return RedirectResponse(f"/models/{waiver.model_id}", 303)
