"""Models and their present states, waivers, runs that fix, which token set a thing up, and webhooks on DBOS."""

import hashlib
import json
from collections import defaultdict
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

MOMENT = sa.DateTime(timezone=True)
BATCH = 500
ASIDE, NO_BRANCH, DEFAULT_BRANCH = range(3)


def _text(name: str, *references: str, nullable: bool = False, key: bool = False) -> sa.Column[Any]:
    targets = [sa.ForeignKey(each, ondelete="CASCADE" if each == "models.id" else None) for each in references]
    return sa.Column(name, sa.Text(), *targets, nullable=nullable, primary_key=key)


def upgrade() -> None:
    models = op.create_table(
        "models",
        _text("id", key=True),
        _text("project", "projects.name"),
        _text("repository", nullable=True),
        _text("name"),
        sa.Column("retired_at", MOMENT),
        sa.Column("retired", sa.Boolean(), server_default=sa.false(), nullable=False),
    )
    targets = op.create_table(
        "target_results",
        _text("run_id", "reports.run_id", key=True),
        _text("target", key=True),
        _text("verdict"),
        sa.Column("has_gaps", sa.Boolean(), nullable=False),
        sa.Column("metrics", sa.JSON(), nullable=False),
        _text("model_id"),
        _text("precision"),
        sa.Column("tier", sa.Integer(), nullable=False),
        sa.Column("as_of", MOMENT, nullable=False),
        sa.Column("created_at", MOMENT, nullable=False),
    )
    states = op.create_table(
        "model_states",
        _text("model_id", "models.id", key=True),
        _text("precision", key=True),
        _text("target", key=True),
        _text("run_id", "runs.id"),
        _text("since_id", "runs.id"),
    )
    op.create_table(
        "waivers",
        _text("id", key=True),
        _text("model_id", "models.id"),
        *map(_text, ("fingerprint", "subject", "reason", "author")),
        sa.Column("expires", sa.Date(), nullable=False),
        _text("made_by", nullable=True),
        sa.Column("created_at", MOMENT, nullable=False),
        sa.UniqueConstraint("model_id", "fingerprint"),
    )
    op.create_table("fixes", _text("run_id", "reports.run_id", key=True), _text("document"))

    op.add_column("runs", sa.Column("model_id", sa.Text(), server_default=sa.text("''"), nullable=False))
    op.add_column("runs", sa.Column("as_of", MOMENT))
    op.add_column("runs", sa.Column("from_fork", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.add_column("runs", sa.Column("waivers", sa.JSON()))
    op.execute("UPDATE runs SET waivers = '[]'")
    op.add_column("runs", _text("fix", nullable=True))
    op.add_column("runs", _text("fix_of", nullable=True))
    op.add_column("findings", sa.Column("waived_until", sa.Date()))
    for table in ("integrations", "endpoints"):
        op.add_column(table, _text("made_by", nullable=True))
    op.add_column("integrations", sa.Column("enabled", sa.Boolean(), server_default=sa.true(), nullable=False))
    op.add_column("integrations", sa.Column("deleted", sa.Boolean(), server_default=sa.false(), nullable=False))
    op.add_column("workers", sa.Column("pid", sa.Integer()))
    for table in ("checks", "deliveries"):  # A worker's upkeep queues each that is due and has no job.
        op.execute(f"UPDATE {table} SET lease = NULL")

    _fill(models, targets, states)
    history = ["model_id", "tier", "precision", "target", "as_of", "created_at"]
    op.create_index("ix_target_results_history", "target_results", history)
    op.create_index("ix_runs_model_id_created_at", "runs", ["model_id", "created_at"])
    op.create_index("ix_runs_commit", "runs", ["commit"])
    op.create_index("ix_run_files_sha256", "run_files", ["sha256"])
    op.create_index("ix_check_runs_run_id", "check_runs", ["run_id"])


def _fill(models: sa.Table, targets: sa.Table, states: sa.Table) -> None:
    connection = op.get_bind()
    texts = (
        "id project repository name precision branch default_branch rerun_of model_id pull_request on_default_branch"
    )
    moments = sa.column("created_at", MOMENT), sa.column("as_of", MOMENT)
    runs = sa.table("runs", *map(sa.column, texts.split()), *moments, sa.column("from_fork", sa.Boolean))
    reports = sa.table("reports", sa.column("run_id"), sa.column("summary"))
    as_of: dict[str, datetime] = {}
    known: dict[str, dict[str, str]] = {}
    histories: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)

    every = connection.execute(sa.select(runs).order_by(runs.c.created_at)).all()
    for start in range(0, len(every), BATCH):
        batch = every[start : start + BATCH]
        query = sa.select(reports).where(reports.c.run_id.in_([run.id for run in batch]))
        summaries = {row.run_id: row.summary for row in connection.execute(query)}
        changes: list[dict[str, Any]] = []
        rows: list[dict[str, Any]] = []
        for run in batch:
            key = hashlib.sha256(json.dumps([run.project, run.repository, run.name]).encode()).hexdigest()[:16]
            known[key] = {"id": key, "project": run.project, "repository": run.repository, "name": run.name}
            as_of[run.id] = as_of.get(run.rerun_of, run.created_at)
            own = {"model_id": key, "as_of": as_of[run.id]}
            changes.append(own | {"run": run.id, "from_fork": ":" in (run.branch or "")})
            own |= {"run_id": run.id, "precision": run.precision, "tier": _tier(run), "created_at": run.created_at}
            rows += [own | each for each in _targets(json.loads(summaries.get(run.id) or "{}"))]
        connection.execute(runs.update().where(runs.c.id == sa.bindparam("run")), changes)
        op.bulk_insert(targets, rows)
        for row in rows:
            histories[row["model_id"]].append(row | {"metrics": None})
    op.bulk_insert(models, list(known.values()))
    op.bulk_insert(states, [state for rows in histories.values() for state in _states(rows)])


def _tier(run: Any) -> int:
    if run.pull_request:
        return ASIDE
    if run.on_default_branch or (not run.default_branch and run.branch in ("main", "master")):
        return DEFAULT_BRANCH
    return ASIDE if run.branch else NO_BRANCH


def _targets(report: dict[str, Any]) -> list[dict[str, Any]]:
    found = {each["target"]: ("fail", False) for each in report.get("findings", []) if each["severity"] == "error"}
    found |= {each["name"]: (each["verdict"], bool(each["not_checked"])) for each in report.get("targets", [])}
    return [
        {"target": name.replace("\0", "\\x00"), "verdict": verdict, "has_gaps": gaps, "metrics": {}}
        for name, (verdict, gaps) in found.items()
    ]


def _states(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of one model: on each target the latest run that counts, and the first since which the verdict has held."""
    tier = max(row["tier"] for row in rows) or NO_BRANCH
    states: dict[tuple[str, str], dict[str, Any]] = {}
    verdicts: dict[tuple[str, str], str] = {}
    latest = {}
    for row in sorted((row for row in rows if row["tier"] == tier), key=lambda row: (row["as_of"], row["created_at"])):
        key = row["precision"], row["target"]
        since = states[key]["since_id"] if verdicts.get(key) == row["verdict"] else row["run_id"]
        states[key] = {name: row[name] for name in ("model_id", "precision", "target", "run_id")} | {"since_id": since}
        verdicts[key], latest[row["precision"]] = row["verdict"], row["run_id"]
    return [it for it in states.values() if it["target"] != "onnx" or it["run_id"] == latest[it["precision"]]]
