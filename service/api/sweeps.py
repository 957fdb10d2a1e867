"""Starting sweeps, and reading them."""

from typing import Annotated, Any

from fastapi import Header, Query, Request, Response

from opblame.service.api.auth import Lister, TheCaller, guarded_router, project_for
from opblame.service.context import TheStore
from opblame.service.presenters import sweeps as sweep_presenter
from opblame.service.presenters.runs import BINARY
from opblame.service.schemas import sweeps as schemas
from opblame.service.schemas.problems import documented
from opblame.store.sweeps import queries
from opblame.store.sweeps import steps as sweep_steps
from opblame.verifier.schema.sweep import SweepReport

router = guarded_router("sweeps")
MAX_BODY_BYTES = 64 * 1024
DOWNLOAD: dict[int | str, dict[str, Any]] = {200: {"content": {BINARY: {}}}, **documented(404)}


@router.post("/sweeps", status_code=202, max_body_size=MAX_BODY_BYTES, responses=documented(400, 409, 413, 429))
def start_sweep(
    wanted: schemas.SweepRequest,
    request: Request,
    response: Response,
    store: TheStore,
    caller: TheCaller,
    idempotency_key: Annotated[str | None, Header(max_length=255)] = None,
) -> schemas.Sweep:
    """Have the workers find the ops that targets get wrong. A repeat with the same `Idempotency-Key` starts nothing."""
    project = project_for(store, caller, wanted.project)
    with store.database.write() as session:
        sweep = sweep_steps.start(store, session, project, wanted.options, idempotency_key or None)
        response.headers["Location"] = request.url_for("get_sweep", id=sweep.id).path
        return sweep_presenter.show_sweep(store, session, sweep)


@router.get("/sweeps", responses=documented(404))
def list_sweeps(store: TheStore, caller: Lister, where: Annotated[schemas.SweepFilter, Query()]) -> list[schemas.Sweep]:
    """Newest first."""
    with store.database.read() as session:
        return sweep_presenter.show_sweeps(store, session, queries.sweeps(session, caller, **where.model_dump()))


@router.get("/sweeps/{id}", responses=documented(404))
def get_sweep(id: str, store: TheStore, caller: TheCaller) -> schemas.Sweep:
    with store.database.read() as session:
        return sweep_presenter.show_sweep(store, session, queries.sweep(session, caller, id))


@router.get("/sweeps/{id}/report", response_model=SweepReport, responses=documented(404, 409))
def get_sweep_report(id: str, store: TheStore, caller: TheCaller) -> Response:
    """The findings, and the outcome of every case. A cancelled sweep has one too."""
    with store.database.read() as session:
        return Response(queries.report(session, caller, id), media_type="application/json")


@router.get("/sweeps/{id}/reproducers/{name}", response_class=Response, responses=DOWNLOAD)
def get_sweep_reproducer(id: str, name: str, store: TheStore, caller: TheCaller) -> Response:
    """A zip with the folder that a case or a finding names under `reproducer`."""
    return sweep_presenter.download(store, caller, id, name)


@router.post("/sweeps/{id}/cancel", responses=documented(404, 409))
def cancel_sweep(id: str, store: TheStore, caller: TheCaller) -> schemas.Sweep:
    """The parts that are done keep their results."""
    with store.database.write() as session:
        sweep_steps.cancel(session, sweep := queries.sweep(session, caller, id))
        return sweep_presenter.show_sweep(store, session, sweep)


@router.delete("/sweeps/{id}", status_code=204, responses=documented(404))
def delete_sweep(id: str, store: TheStore, caller: TheCaller) -> None:
    """Stop it, and take its results out of the support matrix."""
    with store.database.write() as session:
        sweep_steps.remove(session, queries.sweep(session, caller, id))
