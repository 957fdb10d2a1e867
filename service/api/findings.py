"""Findings across runs."""

from typing import Annotated

from fastapi import Query

from opblame.service.api.auth import Lister, guarded_router
from opblame.service.context import TheStore
from opblame.service.presenters import runs as run_presenter
from opblame.service.schemas.problems import documented
from opblame.service.schemas.runs import FailingOp, FailingOpFilter, FindingFilter, RunFinding
from opblame.store.runs import queries
from opblame.store.stats import queries as stats_queries

router = guarded_router("findings")


@router.get("/ops", responses=documented(404))
def list_failing_ops(store: TheStore, caller: Lister, where: Annotated[FailingOpFilter, Query()]) -> list[FailingOp]:
    """Ops that findings name, by target and precision. The ops that fail in the most models now come first."""
    with store.database.read() as session:
        wanted = stats_queries.Where(**where.model_dump(exclude={"limit", "offset"}))
        ops = stats_queries.ranked(session, caller, wanted)[where.offset :][: where.limit]
        return [FailingOp.model_validate(op) for op in stats_queries.complete(session, caller, wanted, ops)]


@router.get("/findings", responses=documented(404))
def list_findings(store: TheStore, caller: Lister, where: Annotated[FindingFilter, Query()]) -> list[RunFinding]:
    """Newest first."""
    with store.database.read() as session:
        since = stats_queries.Where(days=where.days).since
        return run_presenter.show_findings(
            queries.findings(session, caller, since=since, **where.model_dump(exclude={"days"}))
        )
