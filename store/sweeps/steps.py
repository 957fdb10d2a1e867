"""The life of a sweep, whose parts live as runs do (see `runs`). Each function is one step, in a write transaction.

A step locks the parts that it changes, and then the project. So the parts of a project's sweeps end one at a time, and
exactly one finds that it was the last.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import product
from secrets import token_hex

from sqlalchemy import delete, exists, func, select, update
from sqlalchemy.orm import Session, undefer

from opblame.converters import specs
from opblame.store import files
from opblame.store.abilities import check_targets
from opblame.store.access import lock_project
from opblame.store.core import Store
from opblame.store.errors import ConflictError, NotFoundError, QueueFullError
from opblame.store.runs import steps as run_steps
from opblame.store.sweeps import cases
from opblame.store.sweeps.tables import Sweep, SweepPart, SweepReproducer, SweepStatus
from opblame.store.tables import ACTIVE, Blob, RunStatus, Worker, now
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.model_names import PT2
from opblame.verifier.schema.sweep import SweepOptions, SweepReport, SweptTarget, merge, parts_of, unchecked_part

MAX_TARGETS = 16
LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Reproducers:
    """Zips, stored end to end."""

    upload: files.Upload
    byte_ranges: Mapping[str, range]


def start(store: Store, session: Session, project: str, options: SweepOptions, key: str | None = None) -> Sweep:
    lock_project(session, project)
    wanted = {name: list(dict.fromkeys(values)) for name, values in options.model_dump(mode="json").items()}
    if key and (earlier := session.scalar(select(Sweep).filter_by(project=project, idempotency_key=key))):
        if earlier.options != wanted:
            raise ConflictError("This Idempotency-Key was used for other options. Send a new one.")
        return earlier
    targets = wanted["targets"]
    if len(targets) > MAX_TARGETS:
        raise InputError(f"A sweep takes at most {MAX_TARGETS} targets. Start a second one for the others.")
    check_targets(session, targets)
    plan = [
        (number, suite, target)
        for (number, suite), target in product(parts_of(options).items(), targets)
        if suite == "aten" or specs.declared(target).takes == "onnx"
    ]
    if idle := [target for target in targets if all(target != each for *_, each in plan)]:
        raise InputError(
            f"These suites and ops leave no case for {idle[0]}. Only the suite aten has ops such as aten.gather, and "
            "a target that takes PyTorch programs has no other."
        )
    limit = store.settings.max_active_sweeps
    if session.scalars(select(func.count()).where(Sweep.project == project, Sweep.status.in_(ACTIVE))).one() >= limit:
        raise QueueFullError(
            f"The project has {limit} sweeps under way. Wait for one, cancel one, or raise OPBLAME_MAX_ACTIVE_SWEEPS."
        )

    sweep = Sweep(id=token_hex(8), project=project, options=wanted, idempotency_key=key, status="queued")
    workers = store.queues.live_workers(session)
    with_torch = {ability for worker in workers if PT2 in worker.abilities for ability in worker.abilities}
    for turn, (number, suite, target) in enumerate(plan):
        # Where no worker has PyTorch, the part does not wait for one: it reports its cases as not checked.
        needs = [target, *([PT2] if suite == "aten" and target in with_torch else [])]
        part = SweepPart(id=token_hex(8), sweep=sweep, turn=turn, target=target, number=number, needs=needs)
        part.status = "queued"
        session.add(part)
        store.queues.dispatch(session, part)
    session.flush()
    return sweep


def cancel(session: Session, sweep: Sweep) -> None:
    """The parts that are done keep their results, and the report lists the others as not checked."""
    for part in _lock(session, sweep):
        if part.status in ACTIVE:
            part.status, part.progress, part.finished_at = "cancelled", "", now()
    if sweep.status in ACTIVE:
        _conclude(session, sweep, "cancelled")
    elif sweep.status != "cancelled":
        raise ConflictError("The sweep has already ended.")


def remove(session: Session, sweep: Sweep) -> None:
    """Its jobs stop, the results that it had displaced stand again, and the next upkeep deletes its files."""
    _lock(session, sweep)
    its_files = Blob.sha256.in_(select(SweepReproducer.sha256).filter_by(sweep_id=sweep.id))
    session.execute(update(Blob).where(Blob.project == sweep.project, its_files).values(used_at=LONG_AGO))
    cases.remove(session, sweep)
    session.execute(delete(Sweep).filter_by(id=sweep.id))


def claim(session: Session, part_id: str, job: str, worker: Worker) -> SweepPart | None:
    part = held(session, part_id, job)
    if not part or part.worker not in (None, worker.id):
        return None
    part.status, part.worker, part.started_at, part.progress = "running", worker.id, now(), "Starting"
    begin = update(Sweep).filter_by(id=part.sweep_id, status="queued")
    session.execute(begin.values(status="running", started_at=now()))
    return part


def held(session: Session, part_id: str, job: str) -> SweepPart | None:
    """The part, locked, if it has not ended, is still that job's and was not deleted."""
    part = session.get(SweepPart, part_id, with_for_update=True, populate_existing=True)
    return part if part and part.job == job and part.status in ACTIVE else None


def finish(session: Session, part: SweepPart, report: SweepReport, reproducers: Reproducers | None = None) -> None:
    sweep = part.sweep
    lock_project(session, sweep.project)
    if reproducers:
        files.keep(session, sweep.project, reproducers.upload)
        for name, byte_range in reproducers.byte_ranges.items():  # The exporter's come with the parts of every target.
            place = {"sha256": reproducers.upload.sha256, "start": byte_range.start, "size": len(byte_range)}
            session.merge(SweepReproducer(sweep_id=sweep.id, name=name, **place))
    cases.save(session, sweep, report.cases)
    sweep.results = cases.counts(session, sweep)
    part.version = next((target.version for target in report.targets if target.name == part.target), None) or None
    part.report, part.error = report.model_dump_json(), None
    _end(session, part, "done")


def retry(store: Store, session: Session, part: SweepPart, cause: str) -> None:
    """Count an attempt that broke off, and queue another unless that was the last."""
    part.failed_attempts += 1
    if part.failed_attempts < run_steps.MAX_ATTEMPTS:
        store.queues.dispatch(session, part)
    else:
        part.error = f"Gave up after {run_steps.MAX_ATTEMPTS} attempts. {cause}"
        lock_project(session, part.sweep.project)
        _end(session, part, "error")


def _lock(session: Session, sweep: Sweep) -> Sequence[SweepPart]:
    parts = session.scalars(select(SweepPart).filter_by(sweep_id=sweep.id).order_by(SweepPart.turn).with_for_update())
    locked = parts.all()
    lock_project(session, sweep.project)
    if not session.get(Sweep, sweep.id, populate_existing=True):
        raise NotFoundError("There is no such sweep.")
    return locked


def _end(session: Session, part: SweepPart, status: RunStatus) -> None:
    part.status, part.progress, part.finished_at = status, "", now()
    _conclude_if_complete(session, part.sweep)


def _conclude_if_complete(session: Session, sweep: Sweep) -> None:
    session.flush()
    if not session.scalar(select(exists().where(SweepPart.sweep_id == sweep.id, SweepPart.status.in_(ACTIVE)))):
        _conclude(session, sweep, "done")


def _conclude(session: Session, sweep: Sweep, status: SweepStatus) -> None:
    query = select(SweepPart).filter_by(sweep_id=sweep.id).order_by(SweepPart.turn).options(undefer(SweepPart.report))
    parts = session.scalars(query).all()
    reports = list(map(_report_of, parts))
    report = merge([_asked(sweep, reports), *reports, _split_versions(reports)])
    sweep.status, sweep.verdict, sweep.finished_at = status, report.verdict, now()
    sweep.report = report.model_dump_json()
    counts = {(each["target"], each["version"]): each["cases"] for each in cases.counts(session, sweep)}
    sweep.results = [
        {"target": target.name, "cases": counts.get((target.name, target.version), {})}
        | target.model_dump(include={"version", "verdict", "not_checked"})
        for target in report.targets
    ]
    for part in parts:
        part.report = None


def _report_of(part: SweepPart) -> SweepReport:
    if part.report:
        return SweepReport.model_validate_json(part.report)
    return unchecked_part(part.target, part.number, part.error or "The sweep was cancelled.")


def _asked(sweep: Sweep, parts: Sequence[SweepReport]) -> SweepReport:
    """Neither a target nor an op that no part spoke of may pass. Only workers know which ops have cases."""
    seen = {case.op.lower() for part in parts for case in part.cases}
    unseen = [op for op in sweep.options["ops"] if op.lower() not in seen]
    gaps = [f"No case of {', '.join(unseen)} was run. Ops are written like Gather or aten.gather."] if unseen else []
    return SweepReport(targets=[SweptTarget(name=name, not_checked=gaps) for name in sweep.options["targets"]])


def _split_versions(parts: Sequence[SweepReport]) -> SweepReport:
    """Where workers have different versions under one name, each version sees only some cases, and can't pass."""
    seen: defaultdict[str, defaultdict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for part in parts:
        for target in part.targets:
            if target.version:
                seen[target.name][target.version].update(part.parts)
    entries = []
    for name, versions in seen.items():
        for version, own in versions.items():
            gaps = [
                f"{len(missed)} of the parts ran only on {other}, since the workers' versions of {name} differ."
                for other, theirs in versions.items()
                if (missed := theirs - own)
            ]
            entries.append(SweptTarget(name=name, version=version, not_checked=gaps))
    return SweepReport(targets=entries)
