"""A check's steps: await the pipeline, post the pending status, turn the artifacts into runs, post the final status."""

import logging

from sqlalchemy.orm import Session

from opblame.integrations.errors import RemoteError, TransientError
from opblame.integrations.provider import Pipeline, Provider
from opblame.integrations.providers import PROVIDERS
from opblame.store.runs import results, waivers
from opblame.store.runs import steps as run_steps
from opblame.store.runs.origins import LABEL_CHARACTERS, Origin
from opblame.store.tables import ACTIVE, now
from opblame.store.webhooks import checks, messages, tasks
from opblame.store.webhooks.tables import Check, Integration
from opblame.verifier.schema.options import Options
from opblame.workers.context import AbandonedError
from opblame.workers.webhooks.artifacts import ArtifactFetcher
from opblame.workers.webhooks.job import TaskJob

log = logging.getLogger(__name__)

FASTEST_POLL_SECONDS, SLOWEST_POLL_SECONDS = 10, 120


class CheckJob(TaskJob[Check]):
    table = Check
    max_tries = len(checks.PAUSES) + 1

    async def perform(self, task: Check) -> None:
        with self.store.database.read() as session:
            if not (integration := session.get(Integration, task.integration_id)):
                raise AbandonedError
        token, private = self.store.secrets.decrypt(integration.token), self.store.settings.private_networks
        provider = PROVIDERS[integration.provider](integration.base_url, integration.repository, token, private)
        pipeline = Pipeline.model_validate(task.pipeline)
        match task.status:
            case "waiting":
                await self._await_end(provider, pipeline)
            case "announcing":
                await self._announce(task, provider, pipeline)
            case "fetching":
                await self._fetch(integration, provider, pipeline)
            case _:
                await self._report(provider, pipeline)

    def fail(self, session: Session, task: Check, error: RemoteError) -> None:
        if isinstance(error, TransientError) and tasks.back_off(session, task, checks.PAUSES, error.wait):
            task.message = task.message if checks.has_result(task) else f"{error} It will be tried again."
        elif task.status == "fetching":  # The status must still be ended.
            _go_on_without_runs(session, task, [str(error)])
        elif task.status == "waiting":
            checks.end(session, task, str(error))
        else:
            checks.move(session, task, "failed", f"The status could not be posted. {error}")
            checks.purge(session)

    async def _await_end(self, provider: Provider, pipeline: Pipeline) -> None:
        ended = await provider.ended(pipeline)

        def go_on(session: Session, check: Check) -> None:
            if ended:
                run_steps.cancel_all(session, checks.resolve(session, check, ended))
            else:
                pause = FASTEST_POLL_SECONDS + (now() - check.created_at).total_seconds() / 60
                tasks.start_afresh(session, check, min(pause, SLOWEST_POLL_SECONDS))

        self.settle(go_on)

    async def _announce(self, task: Check, provider: Provider, pipeline: Pipeline) -> None:
        await provider.post_status(pipeline, messages.pending_status(task))

        def announced(session: Session, check: Check) -> None:
            check.posted = "pending"
            checks.advance(session, check)

        self.settle(announced)

    async def _fetch(self, integration: Integration, provider: Provider, pipeline: Pipeline) -> None:
        fetcher = ArtifactFetcher(self.context, provider, integration.project, self.dropped)
        for artifact in await provider.artifacts(pipeline):
            if checks.matches(artifact.name, integration.artifacts):
                await fetcher.add(artifact)

        def submit(session: Session, check: Check) -> None:
            options, runs = Options.model_validate(integration.options), []
            for name, files, own in fetcher.models():
                origin = _origin(pipeline, name)
                submission = run_steps.Submission(integration.project, files, options, origin=origin, waivers=own)
                runs.append(run_steps.submit(self.store, session, submission))
            if runs:
                check.runs, check.problems, check.notes = runs, fetcher.problems, fetcher.notes
                checks.advance(session, check)
            else:
                _go_on_without_runs(session, check, fetcher.problems)

        self.settle(submit)

    async def _report(self, provider: Provider, pipeline: Pipeline) -> None:
        status = None

        def conclude(session: Session, check: Check) -> None:
            nonlocal status
            if any(run.status in ACTIVE for run in check.runs):  # The end of each queues this step again.
                tasks.rest(check)
            else:
                judged = results.of_runs(session, check.runs)
                status = messages.final_status(session, check, {run: each.result for run, each in judged.items()})
                check.holds_until = waivers.last_day(session, check.runs) if status.state == "success" else None

        self.settle(conclude)
        if not (final := status):
            return
        await provider.post_status(pipeline, final)
        log.info("Status posted", extra={"check": self.task_id, "state": final.state})

        def reported(session: Session, check: Check) -> None:
            check.posted = final.state
            checks.move(session, check, "done", final.description)
            checks.purge(session)

        self.settle(reported)


def _go_on_without_runs(session: Session, check: Check, problems: list[str]) -> None:
    if problems and check.runs and checks.has_result(check):
        check.notes = [f"It could not be checked again, so the earlier result stands. {problems[0]}"]
        checks.move(session, check, "done")
    elif problems or check.expects_model:
        check.runs, check.problems = [], problems
        checks.advance(session, check)
    else:
        checks.move(session, check, "done", messages.NO_MODEL)


def _origin(pipeline: Pipeline, name: str) -> Origin:
    labels = pipeline.model_dump(include={"repository", "commit", "branch", "default_branch"}) | {"name": name}
    cut = {key: (text or "").strip()[-LABEL_CHARACTERS:] or None for key, text in labels.items()}
    return Origin.model_validate(cut | {"pull_request": pipeline.pull_request, "from_fork": pipeline.from_fork})
