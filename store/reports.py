"""Writes a report: the document, its findings and per-op results as rows, and its part of the running totals."""

import math

from sqlalchemy import insert
from sqlalchemy.orm import Session

from opblame.store import origins
from opblame.store.tables import Base, FindingOp, FindingRow, OpRow, Run, StoredReport
from opblame.store.tallies import Tallies, digest, key_text
from opblame.verifier.report import Number, Report


def save(session: Session, run: Run, report: Report) -> None:
    run.baseline = origins.baseline(session, run)
    for table, values in rows(run, report).items():
        if values:
            session.connection().execute(insert(table), [{"run_id": run.id, **value} for value in values])
    tallies = Tallies()
    tallies.add(run, digest(report))
    tallies.write(session)


def copy(session: Session, source: Run, run: Run) -> None:
    save(session, run, Report.model_validate_json(session.get_one(StoredReport, source.id).document))


def rows(run: Run, report: Report) -> dict[type[Base], list[dict[str, object]]]:
    findings = list(enumerate(report.findings))
    of_run = {"created_at": run.created_at, "project": run.project, "precision": run.precision, "branch": run.branch}
    return {
        StoredReport: [{"document": report.model_dump_json()}],
        FindingRow: [
            finding.model_dump(include={"severity", "target", "stage", "kind", "fingerprint"})
            | {"position": position, "document": finding.model_dump(mode="json")}
            for position, finding in findings
        ],
        FindingOp: [
            finding.model_dump(include={"severity", "stage", "kind"})
            | {"position": position, "op": op, "target": key_text(finding.target), **of_run}
            for position, finding in findings
            for op in set(map(key_text, finding.ops))
        ],
        OpRow: [
            op.model_dump(include={"target", "node", "op", "status", "allowed"})
            | {"position": position, "error": _magnitude(op.error), "document": op.model_dump(mode="json")}
            for position, op in enumerate(report.ops)
        ],
    }


def _magnitude(error: Number | None) -> float | None:
    return math.inf if isinstance(error, str) else error
