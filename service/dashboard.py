"""The dashboard's pages."""

from typing import Annotated, get_args

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from opblame.service import views
from opblame.service.context import TheStore
from opblame.service.pages import render
from opblame.service.sign_in import MAX_FORM_BYTES, Reader, Writer
from opblame.store import queries, runs
from opblame.store.tables import RunStatus
from opblame.verifier.options import TARGETS
from opblame.verifier.report import ONNX, OpResult, Report, Stage, Status, Verdict

router = APIRouter(include_in_schema=False, max_body_size=MAX_FORM_BYTES)

ROWS = 50
FINDINGS_SHOWN = 100
PageNumber = Annotated[int, Query(ge=1, le=10**6)]


def _window(page: int) -> tuple[int, int]:
    """A limit and an offset. The one row too many tells the page that there is a next one."""
    return ROWS + 1, (page - 1) * ROWS


def _chosen(request: Request, *names: str) -> dict[str, str | None]:
    return {name: request.query_params.get(name) or None for name in names}


@router.get("/")
def failing_ops(request: Request, store: TheStore, caller: Reader, page: PageNumber = 1) -> Response:
    chosen = _chosen(request, "project", "target", "stage", "severity")
    chosen["severity"] = chosen["severity"] or "error"
    limit, offset = _window(page)
    with store.database.read() as session:
        ops = queries.failing_ops(session, caller, limit=limit, offset=offset, **chosen)
        projects = queries.projects(session, caller)
        has_runs = bool(ops or queries.runs(session, caller, limit=1, offset=0))
    choices = {"project": projects, "target": (ONNX, *TARGETS), "stage": get_args(Stage)}
    return render(request, "ops.html", ops=ops, page=page, rows=ROWS, chosen=chosen, choices=choices, has_runs=has_runs)


@router.get("/findings")
def findings(request: Request, store: TheStore, caller: Reader, page: PageNumber = 1) -> Response:
    chosen = _chosen(request, "op", "project", "target", "precision", "stage", "severity")
    limit, offset = _window(page)
    with store.database.read() as session:
        found = views.show_findings(queries.findings(session, caller, limit=limit, offset=offset, **chosen))
    return render(request, "findings.html", findings=found, page=page, rows=ROWS, chosen=chosen)


@router.get("/runs")
def run_list(request: Request, store: TheStore, caller: Reader, page: PageNumber = 1) -> Response:
    chosen = _chosen(request, "project", "status", "verdict")
    limit, offset = _window(page)
    with store.database.read() as session:
        found = views.show_runs(store, session, queries.runs(session, caller, limit=limit, offset=offset, **chosen))
        projects = queries.projects(session, caller)
    choices = {"project": projects, "status": get_args(RunStatus), "verdict": get_args(Verdict)}
    return render(request, "runs.html", runs=found, page=page, rows=ROWS, chosen=chosen, choices=choices)


@router.get("/runs/{id}")
def run_page(id: str, request: Request, store: TheStore, caller: Reader, page: PageNumber = 1, q: str = "") -> Response:
    chosen = _chosen(request, "target", "status")
    limit, offset = _window(page)
    with store.database.read() as session:
        run = views.show_run(store, session, queries.run(session, caller, id))
        if run.status != "done":
            return render(request, "run.html", run=run)
        report = Report.model_validate_json(queries.report(session, caller, id))
        rows = queries.op_results(session, caller, id, limit=limit, offset=offset, search=q, **chosen)
    return render(
        request,
        "report.html",
        run=run,
        report=report,
        findings_shown=FINDINGS_SHOWN,
        ops=[OpResult.model_validate(row.document) for row in rows],
        page=page,
        rows=ROWS,
        q=q,
        chosen=chosen,
        choices={"target": [target.name for target in report.targets], "status": get_args(Status)},
    )


@router.get("/runs/{id}/report.json")
def report_file(id: str, store: TheStore, caller: Reader) -> Response:
    with store.database.read() as session:
        return Response(queries.report(session, caller, id), media_type="application/json")


@router.get("/runs/{id}/reproducers")
def reproducers(id: str, store: TheStore, caller: Reader) -> Response:
    return views.download(store, caller, id, "reproducers")


@router.get("/runs/{id}/engine")
def engine(id: str, store: TheStore, caller: Reader) -> Response:
    return views.download(store, caller, id, "engine")


@router.post("/runs/{id}/cancel")
def cancel(id: str, store: TheStore, caller: Writer) -> Response:
    with store.database.write() as session:
        run = queries.run(session, caller, id)
        runs.cancel(session, run)
    return RedirectResponse(f"/runs/{run.id}", 303)


@router.post("/runs/{id}/rerun")
def rerun(id: str, store: TheStore, caller: Writer) -> Response:
    with store.database.write() as session:
        run = runs.rerun(store, session, queries.run(session, caller, id))
    return RedirectResponse(f"/runs/{run.id}", 303)


@router.get("/docs")
def api_docs(request: Request) -> Response:
    return render(request, "docs.html")
