"""Findings across runs."""

from typing import Annotated

from fastapi import Query

from opblame.service import views
from opblame.service.api.auth import TheCaller, guarded_router
from opblame.service.api.schemas import FailingOp, FailingOpFilter, FindingFilter, RunFinding
from opblame.service.context import TheStore
from opblame.store import queries

router = guarded_router("findings")


@router.get("/ops")
def list_failing_ops(store: TheStore, caller: TheCaller, where: Annotated[FailingOpFilter, Query()]) -> list[FailingOp]:
    """Ops that findings name, by target and precision. Those that affect the most models come first."""
    with store.database.read() as session:
        return [FailingOp.model_validate(row) for row in queries.failing_ops(session, caller, **where.model_dump())]


@router.get("/findings")
def list_findings(store: TheStore, caller: TheCaller, where: Annotated[FindingFilter, Query()]) -> list[RunFinding]:
    """Newest first."""
    with store.database.read() as session:
        return views.show_findings(queries.findings(session, caller, **where.model_dump()))
