"""A check's three tasks: post the pending status, turn the artifacts into runs, and post the final status."""

import logging

from sqlalchemy.orm import Session

from opblame.integrations.errors import RemoteError, TransientError
from opblame.integrations.provider import Pipeline, Provider
from opblame.integrations.providers import PROVIDERS
from opblame.store.runs import results
from opblame.store.runs import steps as run_steps
from opblame.store.runs.origins import LABEL_CHARACTERS, Origin
from opblame.store.webhooks import checks, messages, tasks
from opblame.store.webhooks.tables import Check, Integration
from opblame.verifier.schema.options import Options
from opblame.workers.context import AbandonedError
from opblame.workers.webhooks.artifacts import ArtifactFetcher
from opblame.workers.webhooks.loop import TaskLoop

log = logging.getLogger(__name__)


class CheckLoop(TaskLoop[Check]):
    table = Check
    max_tries = len(checks.PAUSES) + 1

    def connect(self, check: Check) -> tuple[Integration, Provider, Pipeline]:
        with self.store.database.read() as session:
            if not (found := session.get(Integration, check.integration_id)):
                raise AbandonedError
        private = self.store.settings.private_networks
        token = self.store.secrets.decrypt(found.token)
        provider = PROVIDERS[found.provider](found.base_url, found.repository, token, private)
        return found, provider, Pipeline.model_validate(check.pipeline)

    def fail(self, session: Session, task: Check, error: RemoteError) -> None:
        if isinstance(error, TransientError) and tasks.back_off(self.store, session, task, checks.PAUSES, error.wait):
            task.message = f"{error} It will be tried again."
        else:
            self.give_up(task, str(error))

    def give_up(self, check: Check, cause: str) -> None:
        checks.move(check, "failed", f"The status could not be posted. {cause}")


class PendingStatusLoop(CheckLoop):
    condition = Check.status == "announcing"

    async def perform(self, task: Check) -> None:
        _, provider, pipeline = self.connect(task)
        await provider.post_status(pipeline, messages.pending_status(task))

        def announced(_: Session, check: Check) -> None:
            check.posted = "pending"
            checks.advance(check)

        self.settle(task, announced)


class ArtifactLoop(CheckLoop):
    condition = Check.status == "fetching"

    async def perform(self, task: Check) -> None:
        integration, provider, pipeline = self.connect(task)
        fetcher = ArtifactFetcher(self.context, provider, integration.project, self.dropped)
        for artifact in await provider.artifacts(pipeline):
            if checks.matches(artifact.name, integration.artifacts):
                await fetcher.add(artifact)

        def submit(session: Session, check: Check) -> None:
            options = Options.model_validate(integration.options)
            for name, files, waivers in fetcher.models():
                submission = run_steps.Submission(
                    integration.project, files, options, origin=_origin(pipeline, name), waivers=waivers
                )
                check.runs.append(run_steps.submit(self.store, session, submission))
            check.problems, check.notes = fetcher.problems, fetcher.notes
            if check.runs or check.problems or check.expects_model:
                checks.advance(check)
            else:
                checks.move(check, "done", messages.NO_MODEL)

        self.settle(task, submit)

    def give_up(self, check: Check, cause: str) -> None:
        """The status must still be ended."""
        check.problems = [cause]
        checks.advance(check)


class FinalStatusLoop(CheckLoop):
    condition = checks.READY_TO_REPORT

    async def perform(self, task: Check) -> None:
        _, provider, pipeline = self.connect(task)
        with self.store.database.read() as session:
            if not (check := session.get(Check, task.id)) or check.lease != task.lease:
                raise AbandonedError
            judged = results.of_runs(session, check.runs)
            status = messages.final_status(session, check, {run: each.result for run, each in judged.items()})
        await provider.post_status(pipeline, status)
        log.info("Status posted", extra={"check": task.id, "state": status.state})

        def reported(_: Session, check: Check) -> None:
            check.posted = status.state
            checks.move(check, "done", status.description)

        self.settle(task, reported)


def _origin(pipeline: Pipeline, name: str) -> Origin:
    labels = pipeline.model_dump(include={"repository", "commit", "branch", "default_branch"}) | {"name": name}
    cut = {key: (text or "").strip()[-LABEL_CHARACTERS:] or None for key, text in labels.items()}
    return Origin.model_validate(cut | {"pull_request": pipeline.pull_request, "from_fork": pipeline.from_fork})
