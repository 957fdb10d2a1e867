"""Runs, findings and files as both the API and the dashboard show them."""

from collections.abc import Iterable, Sequence

from fastapi.responses import StreamingResponse
from sqlalchemy import Row
from sqlalchemy.orm import Session

from opblame.service.api import schemas
from opblame.store import queries
from opblame.store.access import Caller
from opblame.store.core import Store
from opblame.store.queues import able
from opblame.store.runs import PT2
from opblame.store.tables import ACTIVE, FindingRow, Role, Run, Worker
from opblame.verifier.fingerprints import compare
from opblame.verifier.options import GPU_TARGETS
from opblame.verifier.report import Report

BINARY = "application/octet-stream"
OF_THE_RUN = ("project", "model", "name", "branch", "created_at")


def show_runs(store: Store, session: Session, runs: Sequence[Run]) -> list[schemas.Run]:
    workers = store.queues.live_workers(session) if any(run.status in ACTIVE for run in runs) else []
    return [schemas.Run.model_validate(run).model_copy(update={"progress": _progress(run, workers)}) for run in runs]


def show_run(store: Store, session: Session, run: Run) -> schemas.Run:
    return show_runs(store, session, [run])[0]


def show_findings(rows: Iterable[Row[Run, FindingRow]]) -> list[schemas.RunFinding]:
    return [
        schemas.RunFinding(**row.document, run=run.id, **{key: getattr(run, key) for key in OF_THE_RUN})
        for run, row in rows
    ]


def show_comparison(report: Report, baseline_id: str | None, baseline: Report | None) -> schemas.Comparison:
    if not baseline:
        return schemas.Comparison(baseline=None, new=report.findings, known=[], fixed=[], not_checked=[])
    return schemas.Comparison(baseline=baseline_id, **vars(compare(report, baseline)))


def download(store: Store, caller: Caller, run_id: str, role: Role) -> StreamingResponse:
    with store.database.read() as session:
        file, blob = queries.output(session, caller, run_id, role)
    headers = {
        "Content-Disposition": f'attachment; filename="{file.run_id}-{file.name}"',  # The worker chose both parts.
        "Content-Length": str(blob.size),
    }
    chunks = (bytes(chunk) for chunk in store.files.stream(blob))
    return StreamingResponse(chunks, headers=headers, media_type=BINARY)


def _progress(run: Run, workers: Sequence[Worker]) -> str:
    if run.status == "running" and all(worker.id != run.worker for worker in workers):
        return "Its worker has stopped answering. Waiting for another to take over."
    if run.status != "queued":
        return run.progress
    if able(workers, run):
        return "Waiting for its turn"
    kind = "a GPU worker" if set(run.needs) & set(GPU_TARGETS) else "a worker"
    wanted = " and ".join(".pt2 files" if need == PT2 else need for need in run.needs)
    taking = [worker for worker in workers if not worker.draining]
    if not taking:
        return f"Waiting for {kind} that can run {wanted}. No worker is ready; `opblame worker` starts one."
    nearest = min(taking, key=lambda worker: len(set(run.needs) - set(worker.abilities)))
    lacks = next(need for need in run.needs if need not in nearest.abilities)
    why = nearest.problems.get(lacks, "it does not know that target")
    return f"Waiting for {kind} that can run {wanted}. The worker on {nearest.host} can't: {why}"
