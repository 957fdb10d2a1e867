"""GitHub and GitHub Enterprise: `workflow_run` events, Actions' artifacts and commit statuses."""

import hmac
from collections.abc import Mapping
from typing import ClassVar
from urllib.parse import unquote_to_bytes

import httpx
from pydantic import BaseModel

from opblame.integrations.provider import Artifact, Commit, Id, Name, Number, Pipeline, Provider, Status, shorten

DESCRIPTION_CHARACTERS = 140


class _Repository(BaseModel):
    id: Id
    full_name: Name
    default_branch: Name | None = None


class _PullRequest(BaseModel):
    number: Number


class _WorkflowRun(BaseModel):
    id: Id
    run_attempt: Id = 1
    name: Name | None
    event: Name
    conclusion: str | None
    head_sha: Commit
    head_branch: Name | None
    head_repository: _Repository | None
    pull_requests: list[_PullRequest | None] = []


class _Workflow(BaseModel):
    name: Name
    path: Name


class _Event(BaseModel):
    action: str
    workflow: _Workflow | None = None
    workflow_run: _WorkflowRun
    repository: _Repository


class _Artifact(BaseModel):
    id: Id
    name: Name
    size_in_bytes: int
    expired: bool
    digest: str | None = None


class _Artifacts(BaseModel):
    artifacts: list[_Artifact]


class GitHub(Provider):
    title = "GitHub"
    home = "https://github.com"
    headers: ClassVar[dict[str, str]] = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}
    permissions = "'Actions: read' and 'Commit statuses: write' on the repository"

    @staticmethod
    def api_url(url: httpx.URL) -> httpx.URL:
        if f".{url.host}".endswith((".github.com", ".ghe.com")):
            return url.copy_with(host="api." + url.host.removeprefix("api.").removeprefix("www."), path="")
        return url.copy_with(path="/api/v3")

    @staticmethod
    def is_authentic(secret: str, headers: Mapping[str, str], body: bytes) -> bool:
        expected = "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest()
        return hmac.compare_digest(expected.encode(), headers.get("x-hub-signature-256", "").encode())

    @staticmethod
    def read_event(headers: Mapping[str, str], body: bytes) -> Pipeline | None:
        if headers.get("x-github-event") != "workflow_run":
            return None
        if body.startswith(b"payload="):  # The content type that GitHub's form suggests.
            body = unquote_to_bytes(body.removeprefix(b"payload=").replace(b"+", b" "))
        event = _Event.model_validate_json(body)
        if event.action != "completed":
            return None
        run, head = event.workflow_run, event.workflow_run.head_repository
        from_fork = not head or head.id != event.repository.id
        workflow = event.workflow.name if event.workflow else run.name or ""  # `run-name` changes the run's own.
        pull_request = next(filter(None, run.pull_requests), None) if run.event.startswith("pull_request") else None
        file = event.workflow.path.rpartition("/")[2] if event.workflow else workflow  # Two may have one name.
        context = f"opblame / {shorten(file, 150)} ({shorten(run.event, 50)})"
        return Pipeline(
            id=run.id,
            attempt=run.run_attempt,
            repository=event.repository.full_name,
            workflow=workflow,
            context=context,
            slot=f"{run.head_sha} {context}",
            commit=run.head_sha,
            # A fork's `main` must not pass for the repository's own, which other runs are compared with.
            branch=f"{head.full_name if head else 'fork'}:{run.head_branch}" if from_fork else run.head_branch,
            default_branch=event.repository.default_branch,
            pull_request=pull_request.number if pull_request else None,
            from_fork=from_fork,
            succeeded=run.conclusion == "success",
        )

    async def artifacts(self, pipeline: Pipeline) -> list[Artifact]:
        path = f"/repos/{self.repository}/actions/runs/{pipeline.id}/artifacts"
        listed = await self._pages(path, lambda page: _Artifacts.model_validate_json(page).artifacts)
        # The list may hold those of earlier attempts too.
        latest = {each.name: each for each in sorted(listed, key=lambda each: each.id)}
        return [
            Artifact(
                id=each.id,
                name=each.name,
                filename=each.name if each.digest else "artifact.zip",  # Digests are older than unzipped artifacts.
                size=each.size_in_bytes,
                expired=each.expired,
                sha256=each.digest.removeprefix("sha256:") if each.digest else None,
            )
            for each in latest.values()
        ]

    async def post_status(self, pipeline: Pipeline, status: Status) -> None:
        fields = {
            "state": status.state,
            "context": pipeline.context,
            "description": shorten(status.description, DESCRIPTION_CHARACTERS),
            "target_url": status.url,
        }
        await self._post(f"/repos/{self.repository}/statuses/{pipeline.commit}", fields)

    def _download_path(self, artifact: Artifact) -> str:
        return f"/repos/{self.repository}/actions/artifacts/{artifact.id}/zip"
