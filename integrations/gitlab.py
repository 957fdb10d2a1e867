"""GitLab, hosted or self-managed: pipeline events, jobs' artifacts and commit statuses."""

import hmac
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import quote

import httpx
from pydantic import AwareDatetime, BaseModel, TypeAdapter
from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook, WebhookVerificationError

from opblame.integrations.errors import RefusedError
from opblame.integrations.provider import Artifact, Commit, Id, Name, Number, Pipeline, Provider, State, Status, shorten

DESCRIPTION_CHARACTERS = 255
STATES: dict[State, str] = {"pending": "pending", "success": "success", "failure": "failed", "error": "failed"}
SOURCES_WITHOUT_STATUS = ("external", "parent_pipeline")
"""The first has only statuses, and no jobs. A status for the second, a child, would start a new pipeline."""


class _File(BaseModel):
    filename: str | None = None
    size: int | None = None


class _Job(BaseModel):
    id: Id
    name: Name
    status: str
    allow_failure: bool = False
    artifacts_file: _File | None = None
    artifacts_expire_at: AwareDatetime | None = None
    erased_at: AwareDatetime | None = None

    @property
    def has_archive(self) -> bool:
        return bool(self.artifacts_file and self.artifacts_file.filename)


class _Attributes(BaseModel):
    id: Id
    name: Name | None = None
    ref: Name
    tag: bool = False
    sha: Commit
    source: str = ""
    status: str


class _MergeRequest(BaseModel):
    iid: Number
    source_branch: Name
    source_project_id: Id | None
    target_project_id: Id


class _Project(BaseModel):
    path_with_namespace: Name
    default_branch: Name | None = None


class _Event(BaseModel):
    object_attributes: _Attributes
    merge_request: _MergeRequest | None = None
    project: _Project
    builds: list[_Job] = []


class GitLab(Provider):
    title = "GitLab"
    home = "https://gitlab.com"
    permissions = "the api scope and a role that may run pipelines on the branch"

    @staticmethod
    def api_url(url: httpx.URL) -> httpx.URL:
        return url.copy_with(path=url.path.rstrip("/").removesuffix("/api/v4") + "/api/v4")

    @staticmethod
    def is_authentic(secret: str, headers: Mapping[str, str], body: bytes) -> bool:
        """The secret may be the hook's signing token or its plain secret token."""
        with suppress(WebhookVerificationError, EmptyWebhookSecretError, ValueError):
            Webhook(secret).verify(body, dict(headers), json_parse=False)
            return True
        return hmac.compare_digest(secret.encode(), headers.get("x-gitlab-token", "").encode())

    @staticmethod
    def read_event(headers: Mapping[str, str], body: bytes) -> Pipeline | None:
        if headers.get("x-gitlab-event") != "Pipeline Hook":
            return None
        event = _Event.model_validate_json(body)
        pipeline, request = event.object_attributes, event.merge_request
        if pipeline.status not in ("success", "failed") or pipeline.source in SOURCES_WITHOUT_STATUS:
            return None
        from_fork = bool(request and request.source_project_id != request.target_project_id)
        branch = request.source_branch if request else None if pipeline.tag else pipeline.ref
        return Pipeline(
            id=pipeline.id,
            # Our status becomes a part of the pipeline, which then ends again, as failed if we say so. So the jobs
            # tell whether anything is new, a retried one having a new id, and whether the pipeline itself succeeded.
            attempt=max((job.id for job in event.builds if job.has_archive), default=0),
            succeeded=not any(job.status in ("failed", "canceled") and not job.allow_failure for job in event.builds),
            repository=event.project.path_with_namespace,
            workflow=pipeline.name or "",
            context="opblame",
            slot=str(pipeline.id),
            commit=pipeline.sha,
            branch=f"fork:{branch}" if from_fork else branch,
            default_branch=event.project.default_branch,
            pull_request=request.iid if request else None,
            from_fork=from_fork,
        )

    async def artifacts(self, pipeline: Pipeline) -> list[Artifact]:
        jobs = await self._pages(f"{self._project}/pipelines/{pipeline.id}/jobs", TypeAdapter(list[_Job]).validate_json)
        found = []
        for job in sorted(jobs, key=lambda job: job.id):
            # The latest artifacts of a branch are kept past their date, so that counts only once the file is gone.
            lapsed = job.erased_at or (job.artifacts_expire_at and job.artifacts_expire_at < datetime.now(UTC))
            if job.has_archive or lapsed or job.id == pipeline.attempt:
                size = job.artifacts_file.size or 0 if job.artifacts_file else 0
                found.append(Artifact(job.id, job.name, "artifacts.zip", size, expired=not job.has_archive))
        return found

    async def post_status(self, pipeline: Pipeline, status: Status) -> None:
        fields = {
            "state": STATES[status.state],
            "name": pipeline.context,
            "description": shorten(status.description, DESCRIPTION_CHARACTERS),
            "target_url": status.url,
            "pipeline_id": pipeline.id,
        }
        try:
            await self._post(f"{self._project}/statuses/{pipeline.commit}", fields)
        except RefusedError as error:
            if not (status.state == "pending" and "Cannot transition" in error.said):  # It is pending already.
                raise

    def _download_path(self, artifact: Artifact) -> str:
        return f"{self._project}/jobs/{artifact.id}/artifacts"

    @property
    def _project(self) -> str:
        return f"/projects/{quote(self.repository, safe='')}"
