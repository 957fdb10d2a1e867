"""The life of a run. Each function is one step of it, inside the caller's write transaction.

    queued -> running -> done | error        queued | running -> cancelled        running -> queued

A step locks the run's row first. A worker's step counts only while the run's `job` is its own, so a worker that was
given up for dead, or whose run was cancelled, can change nothing.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from pathlib import PurePosixPath
from secrets import token_hex

from sqlalchemy import func, select
from sqlalchemy.orm import Session, object_session

from opblame.ci.waivers import Waiver
from opblame.store import abilities, files
from opblame.store.access import lock_project
from opblame.store.core import Store
from opblame.store.errors import ConflictError, QueueFullError
from opblame.store.queues import able
from opblame.store.runs import models, origins, reports
from opblame.store.runs.origins import Origin
from opblame.store.runs.tables import ASIDE, OUTPUT_ROLES, Run, RunFile, StoredFix
from opblame.store.tables import ACTIVE, Role, RunStatus, Worker, now
from opblame.store.webhooks import checks, deliveries
from opblame.verifier.schema.fix import Fix
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.report import Finding, Report

MAX_ATTEMPTS = 3
NAME_CHARACTERS = 50


@dataclass(frozen=True)
class File:
    role: Role
    name: str
    sha256: str


@dataclass(frozen=True)
class Submission:
    project: str
    files: Sequence[File]
    options: Options
    save_engine: bool = False
    idempotency_key: str | None = None
    rerun_of: str | None = None
    origin: Origin = field(default_factory=Origin)
    waivers: Sequence[Waiver] = ()
    fix: str | None = None
    fix_of: str | None = None

    @property
    def digest(self) -> str:
        by_role = sorted(self.files, key=lambda file: file.role)
        request = [[astuple(file) for file in by_role], self.options.model_dump(mode="json"), self.save_engine]
        request += [self.fix] if self.fix else []
        return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()


def check_room(store: Store, session: Session) -> None:
    limit = store.settings.max_queued_runs
    if session.scalars(select(func.count()).where(Run.status == "queued")).one() >= limit:
        raise QueueFullError(f"The queue is full, at {limit} runs. Try again later, or raise OPBLAME_MAX_QUEUED_RUNS.")


def submit(store: Store, session: Session, submission: Submission, uploads: Sequence[files.Upload] = ()) -> Run:
    project, options = submission.project, submission.options
    model = next(file for file in submission.files if file.role == "model")
    request = {"request_digest": submission.digest, **submission.origin.columns(model.name)}
    lock_project(session, project)
    if key := submission.idempotency_key:
        used = select(Run).filter_by(project=project, idempotency_key=key)
        earlier = session.scalar(used)
        if earlier and not session.scalar(used.filter_by(**request)):
            raise ConflictError("This Idempotency-Key was used for other files or options. Send a new one.")
        if earlier:
            return earlier
    abilities.check_targets(session, options.targets, options.source_toolchain)
    check_room(store, session)
    for upload in uploads:
        files.keep(session, project, upload)

    moment, has_engine = now(), any(file.role == "given_engine" for file in submission.files)
    own_waivers = [] if submission.origin.from_fork else submission.waivers
    run = Run(
        id=token_hex(8),
        project=project,
        model=model.name,
        model_sha256=model.sha256,
        precision=options.precision,
        options=options.model_dump(mode="json"),
        save_engine=submission.save_engine,
        needs=abilities.needs_of(session, model.name, options, has_engine),
        idempotency_key=submission.idempotency_key,
        rerun_of=submission.rerun_of,
        status="queued",
        created_at=moment,
        fix=submission.fix,
        fix_of=submission.fix_of,
        waivers=[each.model_dump(mode="json", exclude_none=True, exclude={"model"}) for each in own_waivers],
        **request,
    )
    models.register(session, run)
    origins.place(session, run)
    run.baseline = None if run.fix else origins.baseline(session, run)
    session.add(run)
    for file in submission.files:
        _attach(session, run, file)
    workers = able(store.queues.live_workers(session), run)
    if not _reuse(session, run, {worker.fingerprint for worker in workers}):
        store.queues.dispatch(session, run)
    session.flush()
    return run


def rerun(store: Store, session: Session, run: Run, key: str | None = None) -> Run:
    """A new run of the same files and options, which reuses no report."""
    return submit(store, session, replace(_like(run, key), rerun_of=run.id))


def start_fix(store: Store, session: Session, run: Run, key: str | None = None) -> Run:
    """A new run that repairs this one's model, with the same inputs and options."""
    if run.verdict != "fail" or run.fix:
        raise ConflictError("Only a run that has verified a model, and failed it, can be fixed.")
    same, stem = _like(run, key), PurePosixPath(run.model).stem[:NAME_CHARACTERS]
    given = [file for file in same.files if file.role != "given_engine"]
    # The user's engine can't be repaired, but the model from which to build the next can.
    options = (
        same.options
        if given == same.files
        else same.options.model_copy(update={"targets": same.options.targets or ["tensorrt"]})
    )
    wanted = replace(same, files=given, options=options, save_engine=False, fix=f"{stem}.fixed.onnx", fix_of=run.id)
    return submit(store, session, wanted)


def _like(run: Run, key: str | None) -> Submission:
    return Submission(
        run.project,
        [File(file.role, file.name, file.sha256) for file in run.files if file.role not in OUTPUT_ROLES],
        Options.model_validate(run.options),
        run.save_engine,
        key,
        origin=Origin.model_construct(**{name: getattr(run, name) for name in Origin.model_fields}),
        waivers=[Waiver.model_validate(each) for each in run.waivers],
        fix=run.fix,
        fix_of=run.fix_of,
    )


def cancel(session: Session, run: Run) -> None:
    session.refresh(run, with_for_update=True)
    if run.status in ACTIVE:
        _end(run, "cancelled")
    elif run.status != "cancelled":
        raise ConflictError(f"The run has already ended, with status {run.status}.")


def cancel_all(session: Session, runs: Iterable[Run]) -> None:
    """Those that have ended meanwhile stay as they are."""
    for run in runs:
        with suppress(ConflictError):
            cancel(session, run)


def claim(session: Session, run_id: str, job: str, worker: Worker) -> Run | None:
    """Start the job, or return None where nothing is left for it to do."""
    run = held(session, run_id, job)
    # Its own worker may claim twice, when the answer to the first commit was lost.
    if not run or run.worker not in (None, worker.id):
        return None
    run.status, run.worker, run.started_at, run.progress = "running", worker.id, now(), "Fetching the files"
    run.share = run.found = None
    return None if _reuse(session, run, [worker.fingerprint]) else run


def watch(run: Run, share: float, findings: Sequence[Finding]) -> None:
    """Note how far a running job has come, and all that it has found so far."""
    run.share, found = share, [finding.model_dump(mode="json") for finding in findings]
    if found != run.found:
        run.found = found


def held(session: Session, run_id: str, job: str) -> Run | None:
    """The run, locked, if it has not ended, is still that job's and was not deleted."""
    run = session.get(Run, run_id, with_for_update=True, populate_existing=True)
    return run if run and run.job == job and run.status in ACTIVE else None


def finish(
    session: Session,
    run: Run,
    report: Report,
    fingerprint: str | None,
    outputs: Sequence[tuple[File, files.Upload]] = (),
    fix: Fix | None = None,
) -> None:
    reports.save(session, run, report)
    for file, upload in outputs:
        files.keep(session, run.project, upload)
        _attach(session, run, file)
    if fix:
        session.add(StoredFix(run_id=run.id, document=fix.model_dump_json()))
    run.verdict, run.stopped = fix.verdict if fix else report.verdict, bool(report.stopped)
    run.errors = sum(finding.severity == "error" for finding in report.findings)
    run.warnings = len(report.findings) - run.errors
    # A crash or an unfinished check may be the machine's doing, so the next run tries again.
    unfinished = report.verdict == "incomplete" or any(target.not_checked for target in report.targets)
    if not unfinished and all(finding.kind != "crash" for finding in report.findings):
        run.fingerprint = fingerprint
    _end(run, "done")


def fail(run: Run, message: str, crashed: bool = False) -> None:
    run.error, run.crashed = message, crashed
    _end(run, "error")


def retry(store: Store, session: Session, run: Run, cause: str) -> None:
    """Count an attempt that broke off, and queue another unless that was the last."""
    run.failed_attempts += 1
    if run.failed_attempts < MAX_ATTEMPTS:
        store.queues.dispatch(session, run)
    else:
        fail(run, f"Gave up after {MAX_ATTEMPTS} attempts. {cause}", crashed=True)


def _end(run: Run, status: RunStatus) -> None:
    run.status, run.progress, run.finished_at = status, "", now()
    run.share = run.found = None
    session = object_session(run)
    assert session
    if status == "error" and run.tier != ASIDE:
        models.refresh(session, run.model_id)
    deliveries.announce(session, run)
    checks.run_has_ended(session, run)


def _attach(session: Session, run: Run, file: File) -> None:
    size = files.use(session, run.project, file.sha256)
    if size is None:
        raise ConflictError(f"The project does not hold {file.name}, or no longer does. Upload it again.")
    run.files.append(RunFile(position=len(run.files), role=file.role, name=file.name, sha256=file.sha256, size=size))


def _reuse(session: Session, run: Run, fingerprints: Collection[str]) -> bool:
    """End the run with the latest report for the same request, if a worker like these wrote it."""
    if run.rerun_of or run.fix:
        return False
    same = select(Run).filter_by(project=run.project, request_digest=run.request_digest, status="done")
    source = session.scalar(same.filter_by(reused_from=None).order_by(Run.finished_at.desc()).limit(1))
    if not source or source.fingerprint not in fingerprints:
        return False
    outputs = [File(file.role, file.name, file.sha256) for file in source.files if file.role in OUTPUT_ROLES]
    if any(files.use(session, run.project, file.sha256) is None for file in outputs):
        return False
    reports.copy(session, source, run)
    for file in outputs:
        _attach(session, run, file)
    run.verdict, run.errors, run.warnings, run.reused_from = source.verdict, source.errors, source.warnings, source.id
    _end(run, "done")
    return True
