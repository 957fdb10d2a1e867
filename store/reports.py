"""Writes a report: the document, and its findings and per-op results as rows."""

import math

from sqlalchemy import insert, literal, select
from sqlalchemy.orm import Session

from opblame.store import origins
from opblame.store.tables import Base, FindingOp, FindingRow, OpRow, Run, StoredReport
from opblame.verifier.report import Number, Report

OP_CHARACTERS = 200
"""An op's name is the user's text, and PostgreSQL limits the size of an index entry."""


def save(session: Session, run: Run, report: Report) -> None:
    run.baseline = origins.baseline(session, run)
    findings = list(enumerate(report.findings))
    rows: dict[type[Base], list[dict[str, object]]] = {
        StoredReport: [{"document": report.model_dump_json()}],
        FindingRow: [
            finding.model_dump(include={"severity", "target", "stage", "kind", "fingerprint"})
            | {"position": position, "document": finding.model_dump(mode="json")}
            for position, finding in findings
        ],
        FindingOp: [
            {"position": position, "op": op}
            for position, finding in findings
            for op in {op[:OP_CHARACTERS].replace("\0", "\\x00") for op in finding.ops}
        ],
        OpRow: [
            op.model_dump(include={"target", "node", "op", "status", "allowed"})
            | {"position": position, "error": _magnitude(op.error), "document": op.model_dump(mode="json")}
            for position, op in enumerate(report.ops)
        ],
    }
    for table, values in rows.items():
        if values:
            session.connection().execute(insert(table), [{"run_id": run.id, **value} for value in values])


def copy(session: Session, source: Run, run: Run) -> None:
    run.baseline = origins.baseline(session, run)
    for table in (StoredReport, FindingRow, FindingOp, OpRow):
        columns = table.__table__.columns
        values = [literal(run.id) if column.name == "run_id" else column for column in columns]
        session.execute(insert(table).from_select(columns.keys(), select(*values).where(table.run_id == source.id)))


def _magnitude(error: Number | None) -> float | None:
    return math.inf if isinstance(error, str) else error
