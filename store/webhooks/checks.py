"""The life of a check: what is done about one pipeline. Each step is inside the caller's write transaction.

    announcing -> fetching -> verifying -> done        any of these -> failed | ignored

`announcing` posts the pending status, and `verifying` ends by posting the final one. Where a pipeline need not have a
model, the first two change places, so that one with none gets no status at all. Before all this, a check may be
`waiting` to learn how its pipeline ends. A step that ends a check returns the runs that are no longer wanted.
"""

from collections.abc import Sequence
from datetime import date
from fnmatch import fnmatchcase
from secrets import token_hex

from sqlalchemy import ColumnElement, Select, delete, exists, func, select, tuple_, update
from sqlalchemy.orm import Session, aliased

from opblame.integrations.provider import UNDER_WAY, Pipeline
from opblame.store.errors import ConflictError, NotFoundError
from opblame.store.runs.tables import Run
from opblame.store.tables import ACTIVE, now
from opblame.store.webhooks import tasks
from opblame.store.webhooks.tables import Check, CheckRun, CheckStatus, Integration

PAUSES: Sequence[float] = (5, 30, 120, 600, 1800, 3600, 2 * 3600, 4 * 3600)
OPEN: tuple[CheckStatus, ...] = ("waiting", "announcing", "fetching", "verifying")
SUPERSEDED = "A later run of the pipeline has taken over its status."
NOT_SUCCEEDED = "The pipeline did not succeed."
MOST_REPORTED_AGAIN = 20


def matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name.casefold(), pattern.strip().casefold()) for pattern in patterns.split(","))


def free_label(session: Session, integration: Integration) -> str:
    """The repository's first integration has none, so its statuses have the plain name."""
    same = select(Integration.label).filter_by(base_url=integration.base_url, deleted=False)
    taken = set(session.scalars(same.where(func.lower(Integration.repository) == integration.repository.lower())))
    labels = ["", integration.project, *(f"{integration.project} {number + 2}" for number in range(len(taken)))]
    return next(label for label in labels if label not in taken)


def is_worth_waiting_for(integration: Integration, pipeline: Pipeline) -> bool:
    """Whether a pipeline that is under way gets its pending status now, so that no automatic merge gets ahead."""
    may_be_merged = pipeline.pull_request or pipeline.branch not in (None, pipeline.default_branch)
    return bool(may_be_merged and integration.require_model and not _why_ignored(integration, pipeline))


def receive(session: Session, integration_id: str, pipeline: Pipeline, site: str) -> tuple[Check, bool, list[Run]]:
    """The pipeline's check, and whether the event is a repeat. One that was ignored is judged again."""
    integration = lock(session, integration_id)
    if integration.label:
        pipeline = pipeline.model_copy(update={"context": f"{pipeline.context} [{integration.label}]"})
    check = _find(session, integration, pipeline)
    if check and _is_repeat(check, pipeline):
        return check, True, []
    return _begin(session, integration, check, pipeline, site)


def resolve(session: Session, check: Check, ended: Pipeline) -> list[Run]:
    """Go on with a check that was waiting, now that its pipeline has ended."""
    integration = lock(session, check.integration_id)
    twin = _find(session, integration, ended)
    if not ended.succeeded:
        return end(session, check, NOT_SUCCEEDED)
    if twin in (None, check):
        check.attempt = ended.attempt
        return _begin(session, integration, check, ended, check.site)[2]
    # Nothing that holds artifacts has run since the twin began, so its result stands.
    move(session, check, "ignored", SUPERSEDED)
    if twin.status != "done" or not twin.runs:
        return _begin(session, integration, twin, ended, check.site)[2]
    move(session, twin, "verifying")
    return []


def retry(session: Session, check: Check) -> list[Run]:
    """Start again from the artifacts, with the integration's present settings. A final status stays meanwhile."""
    integration = lock(session, check.integration_id)
    session.refresh(check, with_for_update=True)
    if check.status in OPEN and any(run.status in ACTIVE for run in check.runs):
        raise ConflictError("The check's runs have not ended. Wait for them, or cancel them.")
    unwanted = _start(session, integration, check, keeps_result=has_result(check))
    if check.status == "ignored":
        raise ConflictError(check.message)
    return unwanted


def has_result(check: Check) -> bool:
    return check.posted not in (None, "pending")


def end(session: Session, check: Check, cause: str) -> list[Run]:
    """Cut a check short. A status that is pending, or may be about to be, gets its last word."""
    unwanted = [run for run in check.runs if run.status in ACTIVE]
    if check.posted == "pending" or (check.status == "announcing" and check.tries) or unwanted:
        check.problems = [cause, *check.problems]
        move(session, check, "verifying")
    else:
        move(session, check, "done" if has_result(check) else "ignored", check.message if has_result(check) else cause)
    return unwanted


def end_all(session: Session, integration: Integration, cause: str) -> list[Run]:
    still_open = select(Check).filter_by(integration_id=integration.id).where(Check.status.in_(OPEN))
    return [run for check in session.scalars(still_open.with_for_update()).all() for run in end(session, check, cause)]


def purge(session: Session) -> None:
    """A deleted integration lasts until its last status is posted, which takes its token."""
    session.flush()
    still_open = exists().where(Check.integration_id == Integration.id, Check.status.in_(OPEN))
    session.execute(delete(Integration).where(Integration.deleted, ~still_open))


def run_has_ended(session: Session, run: Run) -> None:
    waiting = select(Check).join(CheckRun).where(CheckRun.run_id == run.id, Check.status == "verifying")
    for check in session.scalars(waiting.with_for_update(of=Check)).all():
        tasks.start_afresh(session, check)


def report_again(session: Session, run_ids: Select[str], doubtful_after: date) -> None:
    """A waiver has changed these runs' results. Post their latest checks anew, and each success after that day."""
    theirs = Check.id.in_(select(CheckRun.check_id).where(CheckRun.run_id.in_(run_ids)))
    _post_anew(session, theirs, MOST_REPORTED_AGAIN)
    too_long = Check.holds_until.is_(None) | (Check.holds_until > doubtful_after)
    session.execute(update(Check).where(theirs, Check.posted == "success", too_long).values(holds_until=doubtful_after))


def report_expired(session: Session) -> None:
    """Post anew each success whose waivers no longer hold."""
    expired = Check.holds_until < now().date()
    _post_anew(session, expired)
    session.execute(update(Check).where(expired, Check.status.not_in(OPEN)).values(holds_until=None))


def _post_anew(session: Session, which: ColumnElement[bool], most: int | None = None) -> None:
    later = aliased(Check)
    superseded = exists().where(
        later.integration_id == Check.integration_id,
        later.slot == Check.slot,
        later.status != "ignored",
        later.id != Check.id,
        (tuple_(later.pipeline_id, later.attempt) > tuple_(Check.pipeline_id, Check.attempt)) | later.status.in_(OPEN),
    )
    query = select(Check).where(which, Check.status.in_(("verifying", "done")), ~superseded).with_for_update()
    for check in session.scalars(query.order_by(Check.created_at.desc()).limit(most)).all():
        move(session, check, "verifying")


def forget_run(session: Session, run: Run) -> None:
    """What is left of a check must not pass for the whole, nor by waivers that can no longer be followed."""
    theirs = Check.id.in_(select(CheckRun.check_id).filter_by(run_id=run.id))
    for check in session.scalars(select(Check).where(theirs).with_for_update()).all():
        check.problems = [*check.problems, f"The run of {run.name} was deleted."]
    run_has_ended(session, run)
    if run.errors:
        _post_anew(session, theirs & (Check.posted == "success"))
    session.execute(delete(CheckRun).filter_by(run_id=run.id))


def advance(session: Session, check: Check) -> None:
    order: list[CheckStatus] = ["announcing", "fetching"] if check.expects_model else ["fetching", "announcing"]
    order = ["announcing", "waiting"] if check.attempt == UNDER_WAY else [*order, "verifying"]
    move(session, check, order[order.index(check.status) + 1])


def move(session: Session, check: Check, status: CheckStatus, message: str = "") -> None:
    """While it is checked again, its message stays that of the status which stands."""
    check.status, check.message = status, message or (check.message if has_result(check) else "")
    if status in OPEN:
        tasks.start_afresh(session, check)
    else:
        tasks.rest(check)


def lock(session: Session, integration_id: str) -> Integration:
    """Its events take turns, so that two copies of one make one check."""
    integration = session.get(Integration, integration_id, with_for_update={"key_share": True}, populate_existing=True)
    if not integration or integration.deleted:
        raise NotFoundError("There is no such integration.")
    return integration


def _find(session: Session, integration: Integration, pipeline: Pipeline) -> Check | None:
    key = {"integration_id": integration.id, "pipeline_id": pipeline.id, "attempt": pipeline.attempt}
    return session.scalar(select(Check).filter_by(**key).with_for_update())


def _is_repeat(check: Check, pipeline: Pipeline) -> bool:
    if pipeline.attempt == UNDER_WAY:
        return check.status in ("announcing", "waiting")
    # At a manual job, a pipeline may still build its models. At its end, it no longer can.
    had_excuse = (
        check.pipeline.get("is_paused") and not pipeline.is_paused and check.status == "done" and not check.runs
    )
    return check.status != "ignored" and not had_excuse


def _begin(
    session: Session, integration: Integration, check: Check | None, pipeline: Pipeline, site: str
) -> tuple[Check, bool, list[Run]]:
    check = check or Check(id=token_hex(8), pipeline_id=pipeline.id, attempt=pipeline.attempt)
    check.integration, check.slot, check.pipeline, check.site = integration, pipeline.slot, pipeline.model_dump(), site
    check.status = "ignored"
    session.add(check)
    session.flush()
    return check, False, _start(session, integration, check)


def _start(session: Session, integration: Integration, check: Check, keeps_result: bool = False) -> list[Run]:
    pipeline = Pipeline.model_validate(check.pipeline)
    same_slot = select(Check).filter_by(integration_id=integration.id, slot=check.slot).where(Check.id != check.id)
    rivals = session.scalars(same_slot.with_for_update()).all()
    is_under_way, reason = check.attempt == UNDER_WAY, _why_ignored(integration, pipeline)
    later = [each for each in rivals if (each.pipeline_id, each.attempt) > (check.pipeline_id, check.attempt)]
    if not is_under_way and any(each.status != "ignored" for each in later):
        move(session, check, "ignored", reason or SUPERSEDED)
        return []
    earlier = [rival for rival in rivals if rival.status in OPEN]
    if reason:
        if reason == NOT_SUCCEEDED:  # No status of this attempt will replace theirs.
            earlier = [rival for rival in earlier if reason not in rival.problems]
        unwanted = [run for rival in earlier if reason == NOT_SUCCEEDED for run in end(session, rival, reason)]
        return unwanted + (
            end(session, check, reason) if check.posted == "pending" else _ignore(session, check, reason)
        )
    unwanted = [run for rival in earlier for run in rival.runs if run.status in ACTIVE]
    for rival in earlier:
        move(session, rival, "ignored", SUPERSEDED)
    # A status that is already there must be replaced, even if there is no model this time.
    needs_model = integration.require_model and not pipeline.is_paused
    check.expects_model = needs_model or any(each.posted for each in (check, *rivals))
    if keeps_result and not is_under_way:
        move(session, check, "fetching")
        return unwanted
    check.runs, check.problems, check.notes = [], [], []
    check.posted = "pending" if check.posted == "pending" else None
    first: CheckStatus = "announcing" if check.expects_model else "fetching"
    move(session, check, "waiting" if pipeline.succeeded is None and not is_under_way else first)
    return unwanted


def _ignore(session: Session, check: Check, reason: str) -> list[Run]:
    move(session, check, "ignored", reason)
    return []


def _why_ignored(integration: Integration, pipeline: Pipeline) -> str:
    if not integration.enabled:
        return "The integration is disabled."
    if pipeline.repository.casefold() != integration.repository.casefold():
        return f"It ran in {pipeline.repository}, and the integration is for {integration.repository}."
    if not matches(pipeline.workflow, integration.workflows):
        return f"Its name, {pipeline.workflow!r}, does not match the integration's workflows."
    if pipeline.from_fork and not integration.allow_forks:
        return "It comes from a fork, and the integration does not allow forks."
    return NOT_SUCCEEDED if pipeline.succeeded is False else ""
