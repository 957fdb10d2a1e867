"""Starting runs, and reading them."""

from typing import Annotated, Any

from fastapi import Header, Query, Request, Response

from opblame.ci.waivers import Waiver
from opblame.service.api.auth import Lister, TheCaller, guarded_router
from opblame.service.api.form import request_body
from opblame.service.api.intake import receive_run
from opblame.service.context import TheStore
from opblame.service.presenters import comparisons
from opblame.service.presenters import runs as run_presenter
from opblame.service.schemas import runs as schemas
from opblame.service.schemas.problems import documented
from opblame.store.runs import queries, removal, waivers
from opblame.store.runs import steps as run_steps
from opblame.verifier.schema.fix import Fix
from opblame.verifier.schema.report import Finding, OpResult, Report

router = guarded_router("runs")
IdempotencyKey = Annotated[str | None, Header(max_length=255)]
DOWNLOAD: dict[int | str, dict[str, Any]] = {200: {"content": {run_presenter.BINARY: {}}}, **documented(404, 409)}


@router.post("/runs", status_code=202, openapi_extra=request_body(), responses=documented(400, 409, 413, 415, 429, 507))
async def start_run(
    request: Request,
    response: Response,
    store: TheStore,
    caller: TheCaller,
    idempotency_key: IdempotencyKey = None,
) -> schemas.Run:
    """Upload a model and queue its verification. A repeat with the same `Idempotency-Key` gives the same run."""
    run = await receive_run(request, store, caller, idempotency_key or None)
    response.headers["Location"] = request.url_for("get_run", id=run.id).path
    return run


@router.get("/runs", responses=documented(404))
def list_runs(store: TheStore, caller: Lister, where: Annotated[schemas.RunFilter, Query()]) -> list[schemas.Run]:
    """Newest first."""
    with store.database.read() as session:
        return run_presenter.show_runs(store, session, queries.runs(session, caller, **where.model_dump()))


@router.get("/runs/{id}", responses=documented(404))
def get_run(id: str, store: TheStore, caller: TheCaller) -> schemas.Run:
    with store.database.read() as session:
        return run_presenter.show_run(store, session, queries.run(session, caller, id))


@router.get("/runs/{id}/report", response_model=Report, responses=documented(404, 409))
def get_report(id: str, store: TheStore, caller: TheCaller) -> Response:
    with store.database.read() as session:
        return Response(queries.report(session, caller, id), media_type="application/json")


@router.get("/runs/{id}/found", responses=documented(404))
def list_found(id: str, store: TheStore, caller: TheCaller) -> list[Finding]:
    """A running job's findings so far, which its report may revise. Once there is a report, that one's."""
    with store.database.read() as session:
        run = queries.run(session, caller, id)
        found = queries.found_so_far(run)
        session.refresh(run)  # It may have ended just now.
        return queries.summary(session, caller, id).findings if run.status == "done" else found


@router.get("/runs/{id}/comparison", responses=documented(404, 409))
def get_comparison(
    id: str, store: TheStore, caller: TheCaller, where: Annotated[schemas.ComparisonFilter, Query()]
) -> schemas.Comparison:
    """Which findings are new, known and fixed since the baseline."""
    with store.database.read() as session:
        after = queries.reported(session, caller, id)
        other = where.baseline or after[0].baseline
        return comparisons.show(session, after, queries.reported(session, caller, other) if other else None)


@router.get("/runs/{id}/ops", responses=documented(404, 409))
def list_op_results(
    id: str, store: TheStore, caller: TheCaller, where: Annotated[schemas.OpResultFilter, Query()]
) -> list[OpResult]:
    """The report's row for each op: the guilty first, and those that agree last."""
    with store.database.read() as session:
        rows = queries.op_results(session, caller, id, **where.model_dump())
        return [OpResult.model_validate(row.document) for row in rows]


@router.get("/runs/{id}/reproducers", response_class=Response, responses=DOWNLOAD)
def get_reproducers(id: str, store: TheStore, caller: TheCaller) -> Response:
    """A zip with the folder that each finding names under `reproducer`."""
    return run_presenter.download(store, caller, id, "reproducers")


@router.get("/runs/{id}/engine", response_class=Response, responses=DOWNLOAD)
def get_engine(id: str, store: TheStore, caller: TheCaller) -> Response:
    """The TensorRT engine, if the run had `save_engine` and the `tensorrt` target passed."""
    return run_presenter.download(store, caller, id, "engine")


@router.post("/runs/{id}/cancel", responses=documented(404, 409))
def cancel_run(id: str, store: TheStore, caller: TheCaller) -> schemas.Run:
    with store.database.write() as session:
        run = queries.run(session, caller, id)
        run_steps.cancel(session, run)
        return run_presenter.show_run(store, session, run)


@router.post("/runs/{id}/rerun", status_code=202, responses=documented(404, 409, 429))
def rerun(id: str, store: TheStore, caller: TheCaller, idempotency_key: IdempotencyKey = None) -> schemas.Run:
    """Start a new run of the same files and options. It never reuses a report."""
    with store.database.write() as session:
        run = run_steps.rerun(store, session, queries.run(session, caller, id), idempotency_key or None)
        return run_presenter.show_run(store, session, run)


@router.delete("/runs/{id}", status_code=204, responses=documented(404))
def delete_run(id: str, store: TheStore, caller: TheCaller) -> None:
    """Stop it, and delete it with the files that only it uses. Counts, states and baselines follow."""
    with store.database.write() as session:
        keys = removal.remove(session, queries.run(session, caller, id))
    store.files.discard(keys)


@router.get("/runs/{id}/waivers", response_model_exclude_none=True, responses=documented(404))
def list_waivers_of_run(id: str, store: TheStore, caller: TheCaller) -> list[Waiver]:
    """Those that came with it, and those that were made here for its model, with the keys of `opblame.toml`."""
    with store.database.read() as session:
        return waivers.of_run(session, queries.run(session, caller, id))


@router.post("/runs/{id}/fix", status_code=202, responses=documented(404, 409, 429))
def start_fix(id: str, store: TheStore, caller: TheCaller, idempotency_key: IdempotencyKey = None) -> schemas.Run:
    """Start a run that repairs the model of a failed run."""
    with store.database.write() as session:
        run = run_steps.start_fix(store, session, queries.run(session, caller, id), idempotency_key or None)
        return run_presenter.show_run(store, session, run)


@router.get("/runs/{id}/fix", response_model=Fix, responses=documented(404, 409))
def get_fix(id: str, store: TheStore, caller: TheCaller) -> Response:
    """What a run that repairs has changed, and what it tried in vain."""
    with store.database.read() as session:
        return Response(queries.fix(session, caller, id), media_type="application/json")


@router.get("/runs/{id}/fixed", response_class=Response, responses=DOWNLOAD)
def get_fixed(id: str, store: TheStore, caller: TheCaller) -> Response:
    """The repaired model. Unless the run passed, it is only partly repaired, and its name says so."""
    return run_presenter.download(store, caller, id, "fixed")


@router.get("/runs/{id}/fixed_data", response_class=Response, responses=DOWNLOAD)
def get_fixed_data(id: str, store: TheStore, caller: TheCaller) -> Response:
    """The repaired model's external data, if it has any."""
    return run_presenter.download(store, caller, id, "fixed_data")
