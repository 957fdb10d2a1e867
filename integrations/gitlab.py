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
from opblame.integrations.provider import (
    UNDER_WAY,
    Artifact,
    Commit,
    Id,
    Name,
    Number,
    Pipeline,
    Provider,
    State,
    Status,
    shorten,
)

DESCRIPTION_CHARACTERS = 255
STATES: dict[State, str] = {"pending": "pending", "success": "success", "failure": "failed", "error": "failed"}
SOURCES_WITHOUT_STATUS = (
    *("external", "parent_pipeline", "webide", "ondemand_dast_scan", "ondemand_dast_validation", "duo_workflow"),
    *("security_orchestration_policy", "container_registry_push", "pipeline_execution_policy_schedule"),
    "dependency_management_security_update",
)
"""The first has only statuses, and no jobs. The others stay out of a branch's status, and GitLab's source calls them
dangling. A status for one of those would start a new pipeline."""
BUSY = ("pending", "preparing", "running", "canceling", "waiting_for_resource", "waiting_for_callback")
PAUSED = ("manual", "scheduled")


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


def _attempt(jobs: list[_Job]) -> int:
    """Our status becomes a part of the pipeline, which then ends again. So the jobs tell whether anything is new."""
    return max((job.id for job in jobs if job.has_archive), default=0)


def _has_failed(jobs: list[_Job]) -> bool:
    return any(job.status in ("failed", "canceled") and not job.allow_failure for job in jobs)


def _succeeded(status: str, jobs: list[_Job]) -> bool | None:
    """A YAML error leaves no job. Where none failed, our status may have, or a trigger job, which no event lists."""
    if _has_failed(jobs) or status == "canceled" or (status == "failed" and not jobs):
        return False
    return None if status == "failed" else True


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
        # Our own pending status reopens a pipeline too, but with no job at work.
        is_under_way = pipeline.status in BUSY and any(job.status in BUSY for job in event.builds)
        has_ended = pipeline.status in ("success", "failed", "canceled") or (
            pipeline.status in PAUSED and _attempt(event.builds)
        )
        if not (is_under_way or has_ended) or pipeline.source in SOURCES_WITHOUT_STATUS:
            return None
        from_fork = bool(request and request.source_project_id != request.target_project_id)
        branch = request.source_branch if request else None if pipeline.tag else pipeline.ref
        return Pipeline(
            id=pipeline.id,
            attempt=UNDER_WAY if is_under_way else _attempt(event.builds),
            succeeded=None if is_under_way else _succeeded(pipeline.status, event.builds),
            is_paused=pipeline.status in PAUSED,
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

    async def ended(self, pipeline: Pipeline) -> Pipeline | None:
        """By its jobs, since our pending status keeps the pipeline itself running, and so from sending an event."""
        jobs = [*await self._jobs(pipeline, "jobs"), *await self._jobs(pipeline, "bridges")]
        is_paused = any(job.status == "scheduled" or (job.status == "manual" and not job.allow_failure) for job in jobs)
        if any(job.status in BUSY or (job.status == "created" and not is_paused) for job in jobs):
            return None
        attempt = _attempt(jobs) if pipeline.attempt == UNDER_WAY else pipeline.attempt
        return pipeline.model_copy(
            update={"attempt": attempt, "succeeded": not _has_failed(jobs), "is_paused": is_paused}
        )

    async def _jobs(self, pipeline: Pipeline, kind: str) -> list[_Job]:
        return await self._pages(
            f"{self._project}/pipelines/{pipeline.id}/{kind}", TypeAdapter(list[_Job]).validate_json
        )

    async def artifacts(self, pipeline: Pipeline) -> list[Artifact]:
        jobs = await self._jobs(pipeline, "jobs")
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
