"""The dashboard's support matrix, the cases of one of its cells, and what changed between two versions."""

from collections import Counter
from dataclasses import replace
from typing import Annotated

from fastapi import Depends, Query, Request, Response

from opblame.service.context import TheStore
from opblame.service.dashboard.rendering import PageNumber, chosen, render, window
from opblame.service.dashboard.sign_in import Reader, signed_in_router
from opblame.service.presenters import sweeps as sweep_presenter
from opblame.store import access
from opblame.store.sweeps import queries as sweep_queries
from opblame.store.sweeps import support
from opblame.store.sweeps.support import WORST_FIRST, Cell, Scope
from opblame.verifier.schema.options import base_of
from opblame.verifier.schema.sweep import SUITES

router = signed_in_router()

OP_ROWS, CASE_ROWS = 60, 100
NEWEST_VERSIONS = 3
"""Of each target, unless one target is chosen."""
SHOWN = {
    **{outcome: (outcome,) for outcome in WORST_FIRST},
    "failing": ("wrong", "crashed"),
    "changed": ("broke", "mended"),
}
VersionId = Annotated[int, Query(ge=0, le=2**31 - 1)]


def _scope(request: Request, store: TheStore, caller: Reader) -> Scope:
    """The matrix is of one project. For the admin, that is by default `default`, or else the first to have a sweep."""
    wanted = chosen(request, "project", "sweep", "suite", "q")
    project = caller.project or wanted["project"]  # `Reader` has checked that.
    with store.database.read() as session:
        if wanted["sweep"]:
            project = sweep_queries.sweep(session, caller, wanted["sweep"]).project
        elif not project:
            project = sweep_queries.usual_project(session)
    return Scope(project, wanted["sweep"], wanted["suite"], wanted["q"] and _without_overload(wanted["q"]))


def _without_overload(op: str) -> str:
    """A report says `aten.avg_pool2d.default`, and a sweep `aten.avg_pool2d`."""
    return ".".join(op.replace("::", ".").removeprefix("torch.ops.").split(".")[:2])


TheScope = Annotated[Scope, Depends(_scope)]


@router.get("/support")
def matrix_page(request: Request, store: TheStore, caller: Reader, scope: TheScope, page: PageNumber = 1) -> Response:
    wanted = chosen(request, "target", "suite", "outcome")
    with store.database.read() as session:
        # First, or a sweep that ends meanwhile would leave a page that lacks its last part and is never renewed.
        running = [sweep for sweep in sweep_queries.active(session, caller) if sweep.project == scope.project]
        families = support.families(support.versions(session, scope))
        newest = [column for family in families.values() for column in family[-NEWEST_VERSIONS:]]
        columns = families.get(wanted["target"], []) if wanted["target"] else newest
        matrix = support.matrix(session, scope, columns)
        rows = [(op, cells) for op, cells in matrix.rows.items() if _has(cells, wanted["outcome"])]
        limit, offset = window(page, OP_ROWS)
        return render(
            request,
            "support.html",
            scope=scope,
            projects=access.projects(session, caller),
            running=sweep_presenter.show_sweeps(store, session, running),
            families=families,
            shown=support.families(columns),
            matrix=matrix,
            earlier={after.id: before for before, after in support.successive(columns)},
            compared={
                after.id: support.any_on_both(session, scope, before, after)
                for before, after in support.successive(columns)
            },
            ops=rows[offset:][:limit],
            op_count=len(rows),
            chosen=wanted,
            choices={"target": list(families), "suite": SUITES},
            page=page,
            rows=OP_ROWS,
        )


@router.get("/support/cases")
def cases_page(
    op: str, column: VersionId, request: Request, store: TheStore, scope: TheScope, page: PageNumber = 1
) -> Response:
    """Beside each case stands its outcome on the target's other versions."""
    scope, op = replace(scope, search=None), _without_overload(op)
    limit, offset = window(page, CASE_ROWS)
    with store.database.read() as session:
        here = support.version(session, scope, column)
        cases = support.cases(session, scope, here, op)
        shown, columns = cases[offset:][:limit], support.versions(session, scope)
        family = support.families(columns).get(base_of(here.target), [])
        nearest = sorted(family, key=lambda other: abs(family.index(other) - family.index(here)))[1:NEWEST_VERSIONS]
        others = [other for other in family if other in nearest]
        return render(
            request,
            "support_cases.html",
            scope=scope,
            op=op,
            column=here,
            columns=columns,
            cases=shown,
            counts=Counter(case.outcome for case in cases),
            others=[(other, support.named(session, scope, other, (case.name for case in shown))) for other in others],
            page=page,
            rows=CASE_ROWS,
        )


@router.get("/support/changes")
def changes_page(
    request: Request,
    store: TheStore,
    caller: Reader,
    scope: TheScope,
    before: VersionId = 0,
    after: VersionId = 0,
    page: PageNumber = 1,
) -> Response:
    """By default, between the two newest versions of the first target that has two."""
    with store.database.read() as session:
        columns, projects = support.versions(session, scope), access.projects(session, caller)
        pairs = [family[-2:] for family in support.families(columns).values() if len(family) > 1]
        if before and after:
            pairs = [[support.version(session, scope, each) for each in (before, after)]]
        if not pairs:
            return render(request, "support_changes.html", scope=scope, projects=projects, columns=columns, pair=None)
        old, new = pairs[0]
        changes = support.changes(session, scope, old, new)
        limit, offset = window(page, CASE_ROWS)
        shown = changes[offset:][:limit]
        was, now = (support.named(session, scope, each, (case.name for case in shown)) for each in (old, new))
        return render(
            request,
            "support_changes.html",
            scope=scope,
            columns=columns,
            projects=projects,
            pair=(old, new),
            counts=Counter(case.change for case in changes),
            compared=support.checked_on_both(session, scope, old, new),
            # A sweep that is being deleted may have taken a row away since.
            changes=[(it.change, was[it.name], now[it.name]) for it in shown if it.name in was and it.name in now],
            page=page,
            rows=CASE_ROWS,
        )


def _has(cells: list[Cell], outcome: str | None) -> bool:
    return not outcome or any(
        cell.cases[word] or cell.changes[word] for cell in cells for word in SHOWN.get(outcome, ())
    )
