"""Fills a store with a year of made-up runs, by bulk loading the rows and totals that the store's own code derives.

Their report documents and per-op rows are left empty, since no list reads them.
"""

import json
import sqlite3
from collections.abc import Iterable, Sequence
from datetime import date, datetime, timedelta
from random import Random
from typing import Any

from sqlalchemy.orm import Session

from opblame.store.access import lock_project
from opblame.store.core import Store
from opblame.store.runs import models, reports
from opblame.store.runs.tables import (
    ASIDE,
    DEFAULT_BRANCH,
    FindingOp,
    FindingRow,
    Run,
    StoredReport,
    TargetRow,
    model_id,
)
from opblame.store.stats.steps import Tallies, contribution_of
from opblame.store.tables import Base, now
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.report import Finding, ModelInfo, OpResult, Report, Stage, TargetResult

PROJECTS, MODELS, RELEASES = 10, 500, 4
RUNS_PER_BRANCH = 10
FINDINGS_PER_RUN = 10
OPS = [f"Op{number}" for number in range(120)]
OPS_PER_MODEL, FAILING_PER_MODEL = 25, 4
TARGETS = ["onnxruntime", "tensorrt", "openvino"]
STAGES: list[Stage] = ["convert", "optimize", "execute"]


def fill(store: Store, runs: int) -> None:
    """Half of the runs are on `main`. Ops with low numbers are in more models, and fail in more."""
    random, today = Random(0), now()
    for first in range(PROJECTS):
        tallies, rows = Tallies(), dict[type[Base], list[Sequence[Any]]]()
        registered = []
        for model in range(first, MODELS, PROJECTS):
            ops = sorted(OPS, key=lambda op: random.random() * (1 + int(op[2:])))[:OPS_PER_MODEL]
            targets = random.sample(TARGETS, 2)
            each = runs // MODELS // RELEASES
            for release in range(RELEASES):
                report = _report(random, ops, targets, release)
                summary = contribution_of(report)
                for turn in range(release * each, (release + 1) * each):
                    age = timedelta(days=365 * (1 - (turn + random.random()) / (each * RELEASES)))
                    run = _run(random, model, turn, today - age)
                    tallies.add(run, summary)
                    if turn == release * each:
                        derived = reports.rows(report) | {FindingOp: reports.named_ops(run, report)}
                    _collect(rows, run, derived | {TargetRow: models.rows(run, report)})
            registered.append(run)
        with store.database.write() as session:
            lock_project(session, f"project-{first}")
            for table, values in rows.items():
                _load(session, table, values)
            for table, totals in tallies.rows():
                _load(session, table, totals)
            for run in registered:
                models.register(session, run)
                models.refresh(session, run.model_id)


def deep_report(nodes: int) -> Report:
    """A chain with skip connections on two targets, in which one node in a hundred is guilty."""
    random, targets = Random(0), TARGETS[:2]
    rows = [
        OpResult(
            target=target,
            node=f"/encoder/layer.{number // 50}/node_{number}",
            op=OPS[number % 40],
            status="guilty" if number % 100 == 99 and target == targets[1] else "agrees",
            error=random.random() * 1e-6,
            allowed=1e-5,
            accumulated=number * 1e-7,
            signature="(float32[8,128,768], const float32[768,768]) axis=-1",
            inputs=[f"/encoder/layer.{each // 50}/node_{each}" for each in (number - 1, number - 7) if each >= 0],
        )
        for target in targets
        for number in range(nodes)
    ]
    return _failing(rows, [_finding(row, "execute") for row in rows if row.status == "guilty"], {})


def _report(random: Random, ops: list[str], targets: list[str], release: int) -> Report:
    def row(target: str, op: str, node: str, guilty: bool) -> OpResult:
        signature = f"(float32[8,{random.choice([64, 128, 768])}]) axis={random.randrange(2)}"
        return OpResult(target=target, node=node, op=op, status="guilty" if guilty else "agrees", signature=signature)

    faults = [(random.choice(targets), op, random.choice(STAGES)) for op in random.sample(ops[:12], FAILING_PER_MODEL)]
    rows, findings = [row(target, op, op, guilty=False) for target in targets for op in ops], []
    for number in range(FINDINGS_PER_RUN):
        target, op, stage = faults[number % len(faults)]
        rows.append(row(target, op, f"{op}_{number}", guilty=True))
        findings.append(_finding(rows[-1], stage))
    return _failing(rows, findings, dict.fromkeys(targets, f"1.{release}"))


def _finding(row: OpResult, stage: Stage) -> Finding:
    where: dict[str, Any] = {"target": row.target, "nodes": [row.node], "ops": [row.op]}
    return Finding(severity="error", stage=stage, kind="values", message="It differs from the reference.", **where)


def _failing(rows: list[OpResult], findings: list[Finding], versions: dict[str, str]) -> Report:
    targets = [TargetResult(name=name, verdict="fail") for name in dict.fromkeys(row.target for row in rows)]
    model = ModelInfo(name="model.onnx", format="onnx", nodes=len(rows) // len(targets))
    return Report(verdict="fail", model=model, findings=findings, ops=rows, targets=targets, environment=versions)


def _run(random: Random, model: int, turn: int, moment: datetime) -> Run:
    precision: Any = "fp16" if model % 3 == 0 else "fp32"
    identity = random.randbytes(32).hex()
    return Run(
        id=identity[:16],
        project=f"project-{model % PROJECTS}",
        model=f"model-{model}.onnx",
        name=f"model-{model}.onnx",
        model_sha256=identity,
        request_digest=identity,
        precision=precision,
        options=Options(precision=precision).model_dump_json(),
        needs="[]",
        waivers="[]",
        from_fork=False,
        model_id=model_id(f"project-{model % PROJECTS}", None, f"model-{model}.onnx"),
        as_of=moment,
        tier=DEFAULT_BRANCH if turn % 2 else ASIDE,
        stopped=False,
        commit=identity[-40:],
        save_engine=False,
        crashed=False,
        branch="main" if turn % 2 else f"change-{model}-{turn // (2 * RUNS_PER_BRANCH)}",
        on_default_branch=bool(turn % 2),
        status="done",
        progress="",
        failed_attempts=0,
        verdict="fail",
        errors=FINDINGS_PER_RUN,
        warnings=0,
        created_at=moment,
        finished_at=moment,
    )


def _collect(rows: dict[type[Base], list[Sequence[Any]]], run: Run, derived: dict[type[Base], reports.Rows]) -> None:
    own = {"run_id": run.id, "created_at": run.created_at, "branch": run.branch}
    rows.setdefault(Run, []).append([getattr(run, column.name) for column in Run.__table__.columns])
    rows.setdefault(StoredReport, []).append([run.id, "", ""])
    for table in (FindingRow, FindingOp, TargetRow):
        names = table.__table__.columns.keys()
        rows.setdefault(table, []).extend([own.get(name, row.get(name)) for name in names] for row in derived[table])


def _load(session: Session, table: type[Base], rows: Iterable[Sequence[Any]]) -> None:
    names = ", ".join(f'"{column.name}"' for column in table.__table__.columns)
    driver: Any = session.connection().connection.driver_connection
    rows = ([json.dumps(each) if isinstance(each, dict) else each for each in row] for row in rows)
    if isinstance(driver, sqlite3.Connection):
        sqlite3.register_adapter(datetime, lambda moment: moment.isoformat(" ", "microseconds")[:-6])
        sqlite3.register_adapter(date, date.isoformat)
        marks = ", ".join("?" * len(table.__table__.columns))
        driver.executemany(f"INSERT INTO {table.__tablename__} ({names}) VALUES ({marks})", rows)
    else:
        with driver.cursor().copy(f"COPY {table.__tablename__} ({names}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
