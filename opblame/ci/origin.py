"""Where a model comes from, as GitHub Actions and GitLab CI tell a job."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import AliasPath, BaseModel, Field, ValidationError


@dataclass(frozen=True)
class Origin:
    repository: str | None = None
    commit: str | None = None
    branch: str | None = None
    pull_request: int | None = None
    default_branch: str | None = None
    from_fork: bool = False


class _GitHubEvent(BaseModel):
    default_branch: str | None = Field(default=None, validation_alias=AliasPath("repository", "default_branch"))
    number: int | None = Field(default=None, validation_alias=AliasPath("pull_request", "number"))
    commit: str | None = Field(default=None, validation_alias=AliasPath("pull_request", "head", "sha"))
    branch: str | None = Field(default=None, validation_alias=AliasPath("pull_request", "head", "ref"))
    head: dict[str, object] = Field(default={}, validation_alias=AliasPath("pull_request", "head"))
    issue: int | None = Field(default=None, validation_alias=AliasPath("issue", "number"))
    issue_is_pull: object = Field(default=None, validation_alias=AliasPath("issue", "pull_request"))
    # After another workflow, the variables describe the default branch, whatever that workflow built.
    run_commit: str | None = Field(default=None, validation_alias=AliasPath("workflow_run", "head_sha"))
    run_branch: str | None = Field(default=None, validation_alias=AliasPath("workflow_run", "head_branch"))
    run_repository: str | None = Field(
        default=None, validation_alias=AliasPath("workflow_run", "head_repository", "full_name")
    )


def read_origin(environment: Mapping[str, str]) -> Origin:
    variables = {name: value for name, value in environment.items() if value}
    if variables.get("GITHUB_ACTIONS") == "true":
        return _github(variables)
    return _gitlab(variables) if variables.get("GITLAB_CI") == "true" else Origin()


def _github(variables: Mapping[str, str]) -> Origin:
    event = _GitHubEvent()
    with suppress(KeyError, OSError, ValidationError):  # A container may get the variables without the file.
        event = _GitHubEvent.model_validate_json(Path(variables["GITHUB_EVENT_PATH"]).read_bytes())
    repository, ref = variables.get("GITHUB_REPOSITORY"), variables.get("GITHUB_REF", "")
    trigger = variables.get("GITHUB_EVENT_NAME", "")
    number = event.number or (_number(ref.split("/")[2]) if ref.startswith("refs/pull/") else None)
    own_branch = ref.removeprefix("refs/heads/") if ref.startswith("refs/heads/") else None
    branch = event.branch or variables.get("GITHUB_HEAD_REF") or own_branch
    # A fork's branch is often called main. It must not pass for the default branch, and so become the baseline.
    if trigger == "workflow_run":
        branch = event.run_branch if event.run_repository == repository else None
    elif trigger in ("issue_comment", "repository_dispatch"):  # These run from the default branch, on any code.
        branch, number = None, event.issue if event.issue_is_pull else None
    elif trigger.startswith("pull_request") and not number:
        branch = None
    return Origin(
        repository=repository,
        commit=event.commit or event.run_commit or variables.get("GITHUB_SHA"),
        branch=branch,
        pull_request=number,
        # A scheduled job runs on the default branch, and its event may not name the repository.
        default_branch=event.default_branch or (own_branch if trigger == "schedule" else None),
        from_fork=_head_repository(event, repository) != repository,
    )


def _head_repository(event: _GitHubEvent, own: str | None) -> object:
    """That of a fork which has been deleted is null."""
    head = event.head.get("repo", {"full_name": event.run_repository or own})
    return head.get("full_name") if isinstance(head, dict) else None


def _gitlab(variables: Mapping[str, str]) -> Origin:
    get = variables.get
    return Origin(
        repository=get("CI_MERGE_REQUEST_PROJECT_PATH") or get("CI_PROJECT_PATH"),
        # The first is set only where the second is a merge commit that no branch holds.
        commit=get("CI_MERGE_REQUEST_SOURCE_BRANCH_SHA") or get("CI_COMMIT_SHA"),
        branch=get("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME") or get("CI_COMMIT_BRANCH"),
        pull_request=_number(get("CI_MERGE_REQUEST_IID") or get("CI_EXTERNAL_PULL_REQUEST_IID") or ""),
        default_branch=get("CI_DEFAULT_BRANCH"),
        from_fork=get("CI_MERGE_REQUEST_SOURCE_PROJECT_PATH") not in (None, get("CI_MERGE_REQUEST_PROJECT_PATH")),
    )


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None
