"""The dashboard's pages about runs."""

import re
from collections import Counter
from datetime import timedelta
from typing import Annotated, Any, get_args

from fastapi import HTTPException, Query, Request, Response
from fastapi.responses import RedirectResponse

from opblame.service.api import runs as api
from opblame.service.context import TheStore
from opblame.service.dashboard.drawings import error_plot
from opblame.service.dashboard.drawings.neighbourhood import Graph, of_change
from opblame.service.dashboard.rendering import ROWS, Once, PageNumber, chosen, render, window
from opblame.service.dashboard.sign_in import Reader, Writer, signed_in_router
from opblame.service.presenters import comparisons, words
from opblame.service.presenters import runs as run_presenter
from opblame.store import access
from opblame.store.runs import queries, results
from opblame.store.runs import steps as run_steps
from opblame.store.runs.tables import OUTPUT_ROLES
from opblame.store.tables import RunStatus, now
from opblame.verifier.schema.causes import by_cause, merged
from opblame.verifier.schema.fix import Fix
from opblame.verifier.schema.report import OpResult, Report, Stage, Status, Verdict
from opblame.views import wording

router = signed_in_router()

FINDING_ROWS = 20
RUNS_OFFERED = CHANGES_SHOWN = 30
WAIVER_LASTS = timedelta(days=30)


@router.get("/runs")
def run_list(request: Request, store: TheStore, caller: Reader, page: PageNumber = 1) -> Response:
    wanted = chosen(request, "project", "name", "branch", "status", "verdict")
    limit, offset = window(page)
    with store.database.read() as session:
        branch, filters = wanted["branch"], {key: value for key, value in wanted.items() if key != "name"}
        found = queries.listed(session, caller, limit=limit, offset=offset, search=wanted["name"], **filters)
        return render(
            request,
            "runs.html",
            runs=run_presenter.show_runs(store, session, found),
            blamed=queries.blamed_ops(session, (run.id for run in found)),
            branches=queries.branches(session, caller),
            unknown_branch=branch and not found and not queries.has_branch(session, caller, branch, wanted["project"]),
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
        row = queries.run(session, caller, id)
        run = run_presenter.show_run(store, session, row)
        about: dict[str, Any] = {"run": run, "present": queries.existing(session, [run.rerun_of, run.fix_of])}
        if run.status != "done":
            return render(request, "run.html", 200, found=queries.found_so_far(row), **about)
        report = Report.model_validate_json(queries.report(session, caller, id))
        baseline = queries.reported(session, caller, run.baseline) if run.baseline else None
        rows = queries.op_results(session, caller, id, limit=limit, offset=offset, search=q.strip(), **wanted)
        comparison = comparisons.show(session, (row, report), baseline)
        about["judged"], about["fixing"] = results.by_target(session, [id])[id], queries.latest_fix(session, row)
        fix = Fix.model_validate_json(queries.fix(session, caller, id)) if run.fix else None

    known = {finding.fingerprint for finding in comparison.known}
    for finding in report.findings if comparison.baseline else ():
        finding.change = "known" if finding.fingerprint in known else "new"
    ordered = sorted(report.findings, key=lambda it: (it.severity, bool(it.waived), it.change == "known"))
    limit, offset = window(findings, FINDING_ROWS)
    shown = by_cause(ordered)[offset:][:limit]
    by_target = {name: _rows(report, name) for name in (target.name for target in report.targets)}
    groups = {name: error_plot.wrong_together(each, report.findings) for name, each in by_target.items()}
    graphs = {name: Graph(_rows(report, name)) for name in {group[0].target for group in shown}}
    return render(
        request,
        "report.html",
        200,
        **about,
        fix=fix,
        changes=[
            (it, of_change(it.before), of_change(it.after, it.added))
            for it in (fix.changes if fix else [])[:CHANGES_SHOWN]
        ],
        problems=list(dict.fromkeys(words.sentence(it) for it in ordered if it.severity == "error" and not it.waived)),
        today=now().date(),
        waiver_ends=now().date() + WAIVER_LASTS,
        report=report,
        comparison=comparison,
        upgrades=[(wording.upgrade_title(report, it), wording.upgrade_changes(report, it)) for it in report.upgrades],
        stages=get_args(Stage),
        statuses={name: Counter(row.status for row in each) for name, each in by_target.items()},
        plots={name: error_plot.plot(each, groups[name]) for name, each in by_target.items()},
        groups=groups,
        findings=[(merged(group), graphs[group[0].target].around(group[0].paths)) for group in shown],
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
    """Another run may be given by its id or its address. Whichever is older stands as "before"."""
    with store.database.read() as session:
        run, report = queries.reported(session, caller, id)
        same = queries.listed(session, caller, limit=RUNS_OFFERED, offset=0, model_id=run.model_id, status="done")
        offered = [each for each in same if each.id != id and not each.fix]
        earlier = [each for each in offered if each.created_at < run.created_at]
        wanted = re.split("[?#/]", other_id.strip().rpartition("/runs/")[2])[0] or run.baseline
        if not (wanted := wanted or next((each.id for each in (*earlier, *offered[::-1])), None)):
            return render(request, "compare.html", run=run, other=None, offered=offered)
        other = queries.reported(session, caller, wanted)
        before, after = sorted([other, (run, report)], key=lambda each: each[0].created_at)
        return render(
            request,
            "compare.html",
            run=run,
            other=other[0],
            sides=run_presenter.show_runs(store, session, [before[0], after[0]]),
            offered=offered,
            comparison=comparisons.show(session, after, before),
            differences=comparisons.differences(after, before),
        )


@router.get("/runs/{id}/report.json")
def report_file(id: str, store: TheStore, caller: Reader) -> Response:
    with store.database.read() as session:
        return Response(queries.report(session, caller, id), media_type="application/json")


@router.get("/runs/{id}/fix.json")
def fix_file(id: str, store: TheStore, caller: Reader) -> Response:
    return api.get_fix(id, store, caller)


@router.get("/runs/{id}/{role}")
def download(id: str, role: str, store: TheStore, caller: Reader) -> Response:
    if role not in OUTPUT_ROLES:
        raise HTTPException(404)
    return run_presenter.download(store, caller, id, role)


@router.post("/runs/{id}/cancel")
def cancel(id: str, store: TheStore, caller: Writer) -> Response:
    with store.database.write() as session:
        run = queries.run(session, caller, id)
        run_steps.cancel(session, run)
    return RedirectResponse(f"/runs/{run.id}", 303)


@router.post("/runs/{id}/rerun")
def rerun(id: str, store: TheStore, caller: Writer, once: Once) -> Response:
    return RedirectResponse(f"/runs/{api.rerun(id, store, caller, once).id}", 303)


@router.post("/runs/{id}/fix")
def start_fix(id: str, store: TheStore, caller: Writer, once: Once) -> Response:
    return RedirectResponse(f"/runs/{api.start_fix(id, store, caller, once).id}", 303)


@router.post("/runs/{id}/delete")
def delete(id: str, store: TheStore, caller: Writer) -> Response:
    api.delete_run(id, store, caller)
    return RedirectResponse("/runs", 303)
