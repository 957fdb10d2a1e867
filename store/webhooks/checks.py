"""The life of a check: what is done about one pipeline. Each step is inside the caller's write transaction.

    announcing -> fetching -> verifying -> done        any of these -> failed | ignored

`announcing` posts the pending status, and `verifying` ends by posting the final one. Where a pipeline need not have a
model, the first two change places, so that one with none gets no status at all.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from secrets import token_hex

from sqlalchemy import Select, and_, delete, exists, func, select, tuple_
from sqlalchemy.orm import Session, aliased

from opblame.integrations.provider import Pipeline
from opblame.store.errors import ConflictError, NotFoundError
from opblame.store.runs.tables import Run
from opblame.store.tables import ACTIVE
from opblame.store.webhooks import tasks
from opblame.store.webhooks.tables import Check, CheckRun, CheckStatus, Integration

PAUSES: Sequence[float] = (5, 30, 120, 600, 1800, 3600, 2 * 3600, 4 * 3600)
OPEN: tuple[CheckStatus, ...] = ("announcing", "fetching", "verifying")
SUPERSEDED = "A later run of the pipeline has taken over its status."
MOST_REPORTED_AGAIN = 20
READY_TO_REPORT = and_(Check.status == "verifying", ~Check.runs.any(Run.status.in_(ACTIVE)))


def matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name.casefold(), pattern.strip().casefold()) for pattern in patterns.split(","))


def free_label(session: Session, integration: Integration) -> str:
    """The repository's first integration has none, so its statuses have the plain name."""
    same = (
        Integration.base_url == integration.base_url,
        func.lower(Integration.repository) == integration.repository.lower(),
    )
    taken = set(session.scalars(select(Integration.label).where(*same)))
    labels = ["", integration.project, *(f"{integration.project} {number + 2}" for number in range(len(taken)))]
    return next(label for label in labels if label not in taken)


def receive(session: Session, integration_id: str, pipeline: Pipeline, site: str) -> tuple[Check, bool]:
    """The pipeline's check, and whether the event is a repeat. One that was ignored is judged again."""
    integration = _lock(session, integration_id)
    key = {"integration_id": integration_id, "pipeline_id": pipeline.id, "attempt": pipeline.attempt}
    check = session.scalar(select(Check).filter_by(**key))
    if check and check.status != "ignored":
        return check, True
    if integration.label:
        pipeline = pipeline.model_copy(update={"context": f"{pipeline.context} [{integration.label}]"})
    check = check or Check(id=token_hex(8), **key)
    check.slot, check.pipeline, check.site = pipeline.slot, pipeline.model_dump(), site
    _start(session, integration, check)
    session.add(check)
    return check, False


def retry(session: Session, check: Check) -> None:
    """Start again from the artifacts, with the integration's present settings."""
    integration = _lock(session, check.integration_id)
    session.refresh(check, with_for_update=True)
    if check.status in OPEN and any(run.status in ACTIVE for run in check.runs):
        raise ConflictError("The check's runs have not ended. Wait for them, or cancel them.")
    _start(session, integration, check)
    if check.status == "ignored":
        raise ConflictError(check.message)


def report_again(session: Session, run_ids: Select[str]) -> None:
    """Post the final status of these runs' latest checks anew, as when a waiver has changed their results."""
    later = aliased(Check)
    superseded = exists().where(
        later.integration_id == Check.integration_id,
        later.slot == Check.slot,
        later.status != "ignored",
        tuple_(later.pipeline_id, later.attempt) > tuple_(Check.pipeline_id, Check.attempt),
    )
    theirs = Check.id.in_(select(CheckRun.check_id).where(CheckRun.run_id.in_(run_ids)))
    query = select(Check).where(theirs, Check.status.in_(("verifying", "done")), ~superseded).with_for_update()
    for check in session.scalars(query.order_by(Check.created_at.desc()).limit(MOST_REPORTED_AGAIN)).all():
        move(check, "verifying")


def forget_run(session: Session, run: Run) -> None:
    """What is left of a check must not pass for the whole."""
    for check in session.scalars(select(Check).join(CheckRun).where(CheckRun.run_id == run.id).with_for_update()).all():
        check.problems = [*check.problems, f"The run of {run.name} was deleted."]
        if check.status == "verifying":
            move(check, "verifying")
    session.execute(delete(CheckRun).filter_by(run_id=run.id))


def advance(check: Check) -> None:
    order: list[CheckStatus] = ["announcing", "fetching"] if check.expects_model else ["fetching", "announcing"]
    order += ["verifying", "done"]
    move(check, order[order.index(check.status) + 1])


def move(check: Check, status: CheckStatus, message: str = "") -> None:
    check.status, check.message = status, message
    tasks.reset(check, due=status in OPEN)


def _lock(session: Session, integration_id: str) -> Integration:
    """Its events take turns, so that two copies of one make one check."""
    if not (integration := session.get(Integration, integration_id, with_for_update={"key_share": True})):
        raise NotFoundError("There is no such integration.")
    return integration


def _start(session: Session, integration: Integration, check: Check) -> None:
    same_slot = select(Check).filter_by(integration_id=integration.id, slot=check.slot).with_for_update()
    rivals = session.scalars(same_slot).all()
    reason = _why_ignored(integration, Pipeline.model_validate(check.pipeline))
    later = [each for each in rivals if (each.pipeline_id, each.attempt) > (check.pipeline_id, check.attempt)]
    if reason or any(each.status != "ignored" for each in later):
        move(check, "ignored", reason or SUPERSEDED)
        return
    for rival in rivals:
        if rival is not check and rival.status in OPEN:
            move(rival, "ignored", SUPERSEDED)
    # A status that is already there must be replaced, even if there is no model this time.
    check.expects_model = integration.require_model or any(rival.posted for rival in rivals)
    check.runs, check.problems, check.notes = [], [], []
    move(check, "announcing" if check.expects_model else "fetching")


def _why_ignored(integration: Integration, pipeline: Pipeline) -> str:
    if pipeline.repository.casefold() != integration.repository.casefold():
        return f"It ran in {pipeline.repository}, and the integration is for {integration.repository}."
    if not matches(pipeline.workflow, integration.workflows):
        return f"Its name, {pipeline.workflow!r}, does not match the integration's workflows."
    if pipeline.from_fork and not integration.allow_forks:
        return "It comes from a fork, and the integration does not allow forks."
    return "" if pipeline.succeeded else "The pipeline did not succeed."
