"""What is said of runs to the outside: a check's final commit status, and a delivery's body."""

import json
from collections.abc import Mapping, Sequence

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from opblame.integrations.provider import UNDER_WAY, Status, shorten
from opblame.store.runs.tables import FindingRow, Run, is_waived
from opblame.store.webhooks.tables import Check, Delivery
from opblame.verifier.schema.report import Finding

FINDINGS_SENT = 20
NAMES_SENT = 10
NAME_CHARACTERS = 200
NO_MODEL = "No model was found in the pipeline's artifacts."
RUN_KEYS = ("id", "project", "name", "model", "status", "verdict", "error", "errors", "warnings", "precision", "fix")
ORIGIN_KEYS = ("repository", "commit", "branch", "pull_request")


def pending_status(check: Check) -> Status:
    doing = "Waiting to verify" if check.attempt == UNDER_WAY else "Verifying"
    return Status("pending", f"{doing} the models in the pipeline's artifacts.", _page(check))


def final_status(session: Session, check: Check, results: Mapping[str, str]) -> Status:
    """`success` only if there was a model, each passed or has only waived errors, and nothing was left out."""
    runs = check.runs
    wanting = [run for run in runs if results.get(run.id) not in ("pass", "accepted")]
    about = wanting or runs
    url = f"{check.site}/runs/{about[0].id}" if len(about) == 1 and not check.problems else _page(check)
    if failed := [run for run in runs if results.get(run.id) == "fail"]:
        return Status("failure", _blame(session, failed, len(runs)), url)
    if check.problems:
        return Status("error", f"Not verified: {check.problems[0]}", url)
    if wanting:
        run = wanting[0]
        cause = run.error or ("The run was cancelled." if run.status == "cancelled" else "Not all could be checked.")
        return Status("error", f"{_short(run)} was not verified. {cause}", url)
    if not runs:
        return Status("error", NO_MODEL, url)
    subject = f"{_short(runs[0])} passes" if len(runs) == 1 else f"All {len(runs)} models pass"
    counts = {"waived error": sum(run.errors for run in runs), "warning": sum(run.warnings for run in runs)}
    remarks = " and ".join(f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)
    subject += f", with {remarks}." if remarks else "."
    if check.notes:
        return Status("success", f"{subject} Some files were not used.", _page(check))
    return Status("success", subject, url)


def delivery_body(session: Session, delivery: Delivery, site: str) -> bytes:
    """The same at each attempt, since a run that has ended does not change."""
    kind, data = "ping", dict[str, object](project=delivery.endpoint.project)
    if delivery.run_id:
        run = session.get_one(Run, delivery.run_id)
        kind, data = "run.finished", {key: getattr(run, key) for key in (*RUN_KEYS, *ORIGIN_KEYS)}
        data |= {"url": f"{site}/runs/{run.id}", "findings": [_brief(each) for each in _findings(session, run)]}
    return json.dumps({"type": kind, "timestamp": delivery.created_at.isoformat(), "data": data}).encode()


def _blame(session: Session, failed: Sequence[Run], total: int) -> str:
    """The ops come first, since providers cut a description short."""
    errors = [each for run in failed for each in _findings(session, run, ~is_waived()) if each.severity == "error"]
    ops = list(dict.fromkeys(shorten(op, 40) for finding in errors for op in finding.ops))
    named = ", ".join(ops[:3]) + (f" and {len(ops) - 3} more" if len(ops) > 3 else "") or "The whole graph"
    if len(errors) == 1 and len(errors[0].nodes) == 1:
        named += f" at {shorten(errors[0].paths[0], 40)}"
    where = _short(failed[0]) if len(failed) == 1 else f"{len(failed)} of {total} models"
    places = ", ".join(dict.fromkeys(f"{finding.target} {finding.stage}" for finding in errors))
    return f"{named} {'fail' if len(ops) > 1 else 'fails'} in {where} ({places})."


def _findings(session: Session, run: Run, *wanted: ColumnElement[bool]) -> list[Finding]:
    rows = select(FindingRow.document).join(Run, Run.id == FindingRow.run_id).where(Run.id == run.id, *wanted)
    first = rows.order_by(FindingRow.severity != "error", FindingRow.position).limit(FINDINGS_SENT)
    return [Finding.model_validate(document) for document in session.scalars(first)]


def _brief(finding: Finding) -> dict[str, object]:
    names = {key: [name[:NAME_CHARACTERS] for name in getattr(finding, key)[:NAMES_SENT]] for key in ("ops", "nodes")}
    return finding.model_dump(include={"severity", "target", "stage", "kind", "fingerprint"}) | names


def _short(run: Run) -> str:
    return shorten(run.name.rpartition("/")[2] if len(run.name) > 40 else run.name, 40)


def _page(check: Check) -> str:
    return f"{check.site}/webhooks/checks/{check.id}"
