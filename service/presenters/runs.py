"""Runs, findings and files as both the API and the dashboard show them."""

from collections.abc import Iterable, Sequence
from urllib.parse import quote

from fastapi.responses import StreamingResponse
from sqlalchemy import Row
from sqlalchemy.orm import Session

from opblame.converters import specs
from opblame.service.schemas import runs as schemas
from opblame.store.abilities import is_target
from opblame.store.access import Caller
from opblame.store.core import Store
from opblame.store.queues import able
from opblame.store.runs import queries, results
from opblame.store.runs.tables import FindingRow, Run
from opblame.store.tables import ACTIVE, Blob, Role, Work, Worker
from opblame.verifier.schema.model_names import PADDLE, PT2
from opblame.verifier.schema.options import TARGETS, base_of

BINARY = "application/octet-stream"
OF_THE_RUN = ("project", "model", "name", "branch", "created_at")
NO_WORKER = "No worker is ready; the dashboard's page /workers has the command that starts one."
MODELS = {PT2: "PyTorch models", PADDLE: "Paddle models"}


def show_runs(store: Store, session: Session, runs: Sequence[Run]) -> list[schemas.Run]:
    workers = store.queues.live_workers(session) if any(run.status in ACTIVE for run in runs) else []
    judged, shown = results.of_runs(session, runs), list(map(schemas.Run.model_validate, runs))
    for run, view in zip(runs, shown, strict=True):
        view.progress, view.share = progress(run, workers), run.share if run.status == "running" else None
        if run.id in judged:
            view.result, view.waived = judged[run.id].result, judged[run.id].waived
    return shown


def show_run(store: Store, session: Session, run: Run) -> schemas.Run:
    return show_runs(store, session, [run])[0]


def show_findings(rows: Iterable[Row[Run, FindingRow]]) -> list[schemas.RunFinding]:
    return [
        schemas.RunFinding(**row.document, run=run.id, **{key: getattr(run, key) for key in OF_THE_RUN})
        for run, row in rows
    ]


def download(store: Store, caller: Caller, run_id: str, role: Role) -> StreamingResponse:
    with store.database.read() as session:
        file, blob = queries.output(session, caller, run_id, role)
    return attachment(store, file.name if role.startswith("fixed") else f"{file.run_id}-{file.name}", blob)


def attachment(store: Store, name: str, blob: Blob, byte_range: range | None = None) -> StreamingResponse:
    headers = {
        "Content-Disposition": f'attachment; filename="{quote(name, safe="@")}"',
        "Content-Length": str(len(byte_range) if byte_range else blob.size),
    }
    chunks = (bytes(chunk) for chunk in store.files.stream(blob, byte_range))
    return StreamingResponse(chunks, headers=headers, media_type=BINARY)


def offered_targets(store: Store, session: Session) -> dict[str, bool]:
    """The built-in targets and those that workers announce, each with whether a worker is ready for it."""
    ready = {name for worker in store.queues.live_workers(session) if not worker.draining for name in worker.abilities}
    return {name: name in ready for name in sorted({*TARGETS, *filter(is_target, ready)}, key=by_toolchain)}


def ability_name(ability: str) -> str:
    return f"the toolchain {ability[1:]}" if ability.startswith("@") else MODELS.get(ability, ability)


def progress(work: Work, workers: Sequence[Worker]) -> str:
    if work.status == "running" and all(worker.id != work.worker for worker in workers):
        return "Its worker has stopped answering. Waiting for another to take over."
    if work.status != "queued":
        return work.progress
    if able(workers, work):
        return "Waiting for its turn"
    kind = "a GPU worker" if any(specs.declared(need).gpu for need in work.needs) else "a worker"
    wanted = " and ".join(map(ability_name, work.needs))
    taking = [worker for worker in workers if not worker.draining]
    if not taking:
        return f"Waiting for {kind} that can run {wanted}. {NO_WORKER}"
    nearest = min(taking, key=lambda worker: len(set(work.needs) - set(worker.abilities)))
    lacks = next(need for need in work.needs if need not in nearest.abilities)
    why = nearest.problems.get(lacks, f"it has not announced {ability_name(lacks)}")
    return f"Waiting for {kind} that can run {wanted}. The worker {nearest.id} on {nearest.host} can't: {why}"


def by_toolchain(target: str) -> tuple[str, str]:
    return base_of(target), target
