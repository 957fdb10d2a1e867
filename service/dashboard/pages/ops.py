"""The dashboard's pages about ops, across runs."""

from dataclasses import replace
from datetime import timedelta
from itertools import groupby
from typing import Annotated, Any, get_args

from fastapi import Depends, Query, Request, Response
from sqlalchemy.orm import Session

from opblame.service.context import TheStore
from opblame.service.dashboard.rendering import PageNumber, chosen, render, window
from opblame.service.dashboard.sign_in import Reader, signed_in_router
from opblame.service.presenters import runs as run_presenter
from opblame.store import access
from opblame.store.access import Caller
from opblame.store.core import Store
from opblame.store.runs import models, queries
from opblame.store.stats import queries as stats_queries
from opblame.store.stats.queries import MOST_DAYS, TREND_DAYS, Where
from opblame.store.stats.steps import SHAPES, TYPES
from opblame.store.tables import now
from opblame.verifier.schema.options import Precision
from opblame.verifier.schema.report import ONNX, Severity, Stage

router = signed_in_router()

OP_ROWS = FINDING_ROWS = 20
LATEST_RUNS = 30
NEW_FOR = timedelta(days=7)
FACETS = {TYPES: "Input types", SHAPES: "Input shapes"}


def _where(
    request: Request, severity: Severity = "error", days: Annotated[int, Query(ge=0, le=MOST_DAYS)] = TREND_DAYS
) -> Where:
    return Where(**chosen(request, "project", "target", "precision", "branch", "stage"), severity=severity, days=days)


TheWhere = Annotated[Where, Depends(_where)]


def _filters(store: Store, session: Session, caller: Caller, where: Where) -> dict[str, Any]:
    targets = {*run_presenter.offered_targets(store, session), *stats_queries.targets(session, caller, where.severity)}
    choices = {
        "project": access.projects(session, caller),
        "target": [ONNX, *sorted(targets - {ONNX}, key=run_presenter.by_toolchain)],
        "precision": get_args(Precision),
        "stage": get_args(Stage),
    }
    return {
        "where": where,
        "choices": choices,
        "branches": queries.branches(session, caller),
        "unknown_branch": where.branch and not queries.has_branch(session, caller, where.branch, where.project),
        "new": now() - NEW_FOR,
    }


@router.get("/")
def front_page(request: Request, store: TheStore, caller: Reader, where: TheWhere, page: PageNumber = 1) -> Response:
    limit, offset = window(page, OP_ROWS)
    with store.database.read() as session:
        ranked = [list(rows) for _, rows in groupby(stats_queries.ranked(session, caller, where), lambda row: row.op)]
        shown = ranked[offset:][:limit]
        stats_queries.complete(session, caller, where, [row for rows in shown[:OP_ROWS] for row in rows])
        latest = queries.listed(
            session, caller, limit=LATEST_RUNS, offset=0, project=where.project, branch=where.branch
        )
        return render(
            request,
            "ops.html",
            ops=shown,
            ops_now=sum(bool(rows[0].op_failing_now) for rows in ranked),
            states=models.count_results(session, caller, where.project, target=where.target, precision=where.precision),
            latest=run_presenter.show_runs(store, session, [run for run in latest if not run.fix]),
            has_runs=bool(latest or queries.listed(session, caller, limit=1, offset=0)),
            period={0: "ever", 1: "today"}.get(where.days or 0, f"{where.days} days"),
            page=page,
            rows=OP_ROWS,
            **_filters(store, session, caller, where),
        )


@router.get("/op")
def op_page(
    op: str, request: Request, store: TheStore, caller: Reader, where: TheWhere, page: PageNumber = 1
) -> Response:
    """About one target and precision: the one chosen, or else the one in which most models fail."""
    anywhere = replace(where, op=op, target=None, precision=None)
    limit, offset = window(page, FINDING_ROWS)
    with store.database.read() as session:
        failures = stats_queries.complete(session, caller, anywhere, stats_queries.ranked(session, caller, anywhere))
        fitting = [
            it for it in failures if where.target in (None, it.target) and where.precision in (None, it.precision)
        ]
        values = {"op": op, "failures": failures, **_filters(store, session, caller, where)}
        if not fitting:
            return render(request, "op.html", selected=None, known_ops=stats_queries.ops(session, caller), **values)
        selected = fitting[0]
        here = replace(anywhere, target=selected.target, precision=selected.precision)
        wanted = {name: value for name, value in vars(here).items() if name != "days"}
        found = queries.findings(session, caller, limit=limit, offset=offset, since=here.since, **wanted)
        return render(
            request,
            "op.html",
            selected=selected,
            traits=stats_queries.traits(session, caller, here),
            facets=FACETS,
            versions=stats_queries.versions(session, caller, here),
            findings=run_presenter.show_findings(found),
            page=page,
            rows=FINDING_ROWS,
            **values,
        )
