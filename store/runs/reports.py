"""Writes a report: the document, its findings and per-op results as rows, and its part of the running totals."""

import math

from sqlalchemy import insert, literal, null, select
from sqlalchemy.orm import Session

from opblame.store.runs import models, origins, waivers
from opblame.store.runs.tables import FindingOp, FindingRow, OpRow, Run, StoredReport, TargetRow
from opblame.store.stats.steps import Tallies, contribution_of
from opblame.store.tables import Base, key_text
from opblame.verifier.schema.report import Number, Report

Rows = list[dict[str, object]]


def save(session: Session, run: Run, report: Report) -> None:
    for table, values in rows(report).items():
        _insert(session, run, table, values)
    _relate(session, run, report)


def copy(session: Session, source: Run, run: Run) -> None:
    for table in (StoredReport, FindingRow, OpRow):
        columns = table.__table__.columns
        own = {"run_id": literal(run.id), "waived_until": null()}
        values = [own.get(column.name, column) for column in columns]
        session.execute(insert(table).from_select(columns.keys(), select(*values).where(table.run_id == source.id)))
    _relate(session, run, Report.model_validate_json(session.get_one(StoredReport, source.id).document))


def rows(report: Report) -> dict[type[Base], Rows]:
    return {
        StoredReport: [{"summary": report.model_dump_json(exclude={"ops"}), "document": report.model_dump_json()}],
        FindingRow: [
            finding.model_dump(include={"severity", "target", "stage", "kind", "fingerprint"})
            | {"position": position, "document": finding.model_dump(mode="json")}
            for position, finding in enumerate(report.findings)
        ],
        OpRow: [
            op.model_dump(include={"target", "op", "status", "allowed"})
            | {
                "position": position,
                "node": op.path,
                "error": _magnitude(op.error),
                "document": op.model_dump(mode="json"),
            }
            for position, op in enumerate(report.ops)
        ],
    }


def named_ops(run: Run, report: Report) -> Rows:
    of_run = {"created_at": run.created_at, "project": run.project, "precision": run.precision, "branch": run.branch}
    return [
        finding.model_dump(include={"severity", "stage", "kind"})
        | {"position": position, "op": op, "target": key_text(finding.target), **of_run}
        for position, finding in enumerate(report.findings)
        for op in set(map(key_text, finding.ops))
    ]


def _relate(session: Session, run: Run, report: Report) -> None:
    """All that depends on the run as well as on its report."""
    run.baseline = None if run.fix else origins.baseline(session, run)
    waivers.mark(session, run, report.findings)
    _insert(session, run, TargetRow, models.rows(run, report))
    if not run.fix:
        _insert(session, run, FindingOp, named_ops(run, report))
        tallies = Tallies()
        tallies.add(run, contribution_of(report))
        tallies.write(session)
        models.refresh(session, run.model_id)


def _insert(session: Session, run: Run, table: type[Base], values: Rows) -> None:
    if values:
        session.connection().execute(insert(table), [{"run_id": run.id, **value} for value in values])


def _magnitude(error: Number | None) -> float | None:
    return math.inf if isinstance(error, str) else error
