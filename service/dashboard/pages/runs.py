"""The dashboard's pages about runs."""

import re
from collections import Counter
from typing import Annotated, get_args

from fastapi import Query, Request, Response
from fastapi.responses import RedirectResponse

from opblame.service.context import TheStore
from opblame.service.dashboard.drawings import error_plot
from opblame.service.dashboard.drawings.neighbourhood import Graph
from opblame.service.dashboard.rendering import ROWS, PageNumber, chosen, render, window
from opblame.service.dashboard.sign_in import Reader, Writer, signed_in_router
from opblame.service.presenters import runs as run_presenter
from opblame.store import access
from opblame.store.runs import queries
from opblame.store.runs import steps as run_steps
from opblame.store.runs.tables import Run
from opblame.store.tables import RunStatus
from opblame.verifier.schema.report import OpResult, Report, Stage, Status, Verdict
from opblame.views import wording

router = signed_in_router()

FINDING_ROWS = 20
RUNS_OFFERED = 30


@router.get("/runs")
def run_list(request: Request, store: TheStore, caller: Reader, page: PageNumber = 1) -> Response:
    wanted = chosen(request, "project", "name", "branch", "status", "verdict")
    limit, offset = window(page)
    with store.database.read() as session:
        found = queries.runs(session, caller, limit=limit, offset=offset, **wanted)
        return render(
            request,
            "runs.html",
            runs=run_presenter.show_runs(store, session, found),
            blamed=queries.blamed_ops(session, (run.id for run in found)),
            branches=queries.branches(session, caller),
            chosen=wanted,
            choices={
                "project": access.projects(session, caller),
                "status": get_args(RunStatus),
                "verdict": get_args(Verdict),
            },
            page=page,
            rows=ROWS,
        )


@router.get("/runs/{id}")
def run_page(
    id: str,
    request: Request,
    store: TheStore,
    caller: Reader,
    page: PageNumber = 1,
    findings: PageNumber = 1,
    q: str = "",
) -> Response:
    wanted = chosen(request, "target", "status")
    limit, offset = window(page)
    with store.database.read() as session:
        run = run_presenter.show_run(store, session, queries.run(session, caller, id))
        if run.status != "done":
            return render(request, "run.html", run=run)
        report = Report.model_validate_json(queries.report(session, caller, id))
        baseline = queries.summary(session, caller, run.baseline) if run.baseline else None
        rows = queries.op_results(session, caller, id, limit=limit, offset=offset, search=q.strip(), **wanted)
    comparison = run_presenter.show_comparison(report, run.baseline, baseline)
    known = {finding.fingerprint for finding in comparison.known}
    ordered = sorted(report.findings, key=lambda finding: (finding.severity, finding.fingerprint in known))
    limit, offset = window(findings, FINDING_ROWS)
    shown = ordered[offset:][:limit]
    by_target = {name: _rows(report, name) for name in (target.name for target in report.targets)}
    groups = {name: error_plot.wrong_together(each, report.findings) for name, each in by_target.items()}
    graphs = {name: Graph(_rows(report, name)) for name in {finding.target for finding in shown}}
    return render(
        request,
        "report.html",
        run=run,
        report=report,
        comparison=comparison,
        known=known,
        upgrades=[(wording.upgrade_title(report, it), wording.upgrade_changes(report, it)) for it in report.upgrades],
        stages=get_args(Stage),
        statuses={name: Counter(row.status for row in each) for name, each in by_target.items()},
        plots={name: error_plot.plot(each, groups[name]) for name, each in by_target.items()},
        groups=groups,
        findings=[(finding, graphs[finding.target].around(finding.paths)) for finding in shown],
        finding_page=findings,
        finding_rows=FINDING_ROWS,
        ops=[OpResult.model_validate(row.document) for row in rows],
        page=page,
        rows=ROWS,
        q=q,
        chosen=wanted,
        choices={"target": list(by_target), "status": get_args(Status)},
    )


def _rows(report: Report, target: str) -> list[OpResult]:
    return [row for row in report.ops if row.target == target]


@router.get("/runs/{id}/compare")
def compare_page(
    id: str, request: Request, store: TheStore, caller: Reader, other_id: Annotated[str, Query(alias="with")] = ""
) -> Response:
    """Another run may be given by its id or its address."""
    with store.database.read() as session:
        run, report = queries.run(session, caller, id), queries.summary(session, caller, id)
        same = {"project": run.project, "name": run.name, "status": "done"}
        offered = [
            each for each in queries.runs(session, caller, limit=RUNS_OFFERED, offset=0, **same) if each.id != id
        ]
        wanted = re.split("[?#/]", other_id.strip().rpartition("/runs/")[2])[0] or run.baseline
        other = queries.run(session, caller, wanted) if wanted else next(iter(offered), None)
        if not other:
            return render(request, "compare.html", run=run, other=None, offered=offered)
        before = queries.summary(session, caller, other.id)
        old, new = _facts(other, before), _facts(run, report)
        pairs = [(name, old.get(name, "none"), new.get(name, "none")) for name in old | new]
        return render(
            request,
            "compare.html",
            run=run,
            other=other,
            offered=offered,
            comparison=run_presenter.show_comparison(report, other.id, before),
            differences=[(name, was, now) for name, was, now in pairs if was != now],
        )


def _facts(run: Run, report: Report) -> dict[str, object]:
    verdicts = {f"verdict on {target.name}": target.verdict for target in report.targets}
    model = {"model's SHA-256": run.model_sha256[:16], "nodes": report.model.nodes}
    options = {name: value for name, value in run.options.items() if name != "targets"}
    return {**verdicts, **model, **options, **report.environment}


@router.get("/runs/{id}/report.json")
def report_file(id: str, store: TheStore, caller: Reader) -> Response:
    with store.database.read() as session:
        return Response(queries.report(session, caller, id), media_type="application/json")


@router.get("/runs/{id}/reproducers")
def reproducers(id: str, store: TheStore, caller: Reader) -> Response:
    return run_presenter.download(store, caller, id, "reproducers")


@router.get("/runs/{id}/engine")
def engine(id: str, store: TheStore, caller: Reader) -> Response:
    return run_presenter.download(store, caller, id, "engine")


@router.post("/runs/{id}/cancel")
def cancel(id: str, store: TheStore, caller: Writer) -> Response:
    with store.database.write() as session:
        run = queries.run(session, caller, id)
        run_steps.cancel(session, run)
    return RedirectResponse(f"/runs/{run.id}", 303)


@router.post("/runs/{id}/rerun")
def rerun(id: str, store: TheStore, caller: Writer) -> Response:
    with store.database.write() as session:
        run = run_steps.rerun(store, session, queries.run(session, caller, id))
    return RedirectResponse(f"/runs/{run.id}", 303)
