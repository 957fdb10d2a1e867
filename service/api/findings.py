"""Findings across runs."""

from typing import Annotated

from fastapi import Query

from opblame.service import views
from opblame.service.api.auth import Lister, guarded_router
from opblame.service.api.schemas import FailingOp, FailingOpFilter, FindingFilter, RunFinding
from opblame.service.context import TheStore
from opblame.service.problems import documented
from opblame.store import failing_ops, queries

router = guarded_router("findings")


@router.get("/ops", responses=documented(404))
def list_failing_ops(store: TheStore, caller: Lister, where: Annotated[FailingOpFilter, Query()]) -> list[FailingOp]:
    """Ops that findings name, by target and precision. Those that affect the most models come first."""
    with store.database.read() as session:
        wanted = failing_ops.Where(**where.model_dump(exclude={"limit", "offset"}))
        ops = failing_ops.ranked(session, caller, wanted)[where.offset :][: where.limit]
        return [FailingOp.model_validate(op) for op in failing_ops.complete(session, caller, wanted, ops)]


@router.get("/findings", responses=documented(404))
def list_findings(store: TheStore, caller: Lister, where: Annotated[FindingFilter, Query()]) -> list[RunFinding]:
    """Newest first."""
    with store.database.read() as session:
        since = failing_ops.Where(days=where.days).since
        return views.show_findings(queries.findings(session, caller, since=since, **where.model_dump(exclude={"days"})))
