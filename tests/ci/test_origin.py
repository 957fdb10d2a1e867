"""The repository, commit, branch and pull request, from each provider's variables."""

import json
from dataclasses import astuple

import pytest

from opblame.ci.origin import Origin, read_origin

REPOSITORY = {"repository": {"default_branch": "main"}}
COMMENT = {"issue": {"number": 7, "pull_request": {"url": "pulls/7"}}}
PULL = {"pull_request": {"number": 7, "head": {"sha": "head", "ref": "fix"}}, **REPOSITORY}


def after_workflow(repository):
    run = {"head_sha": "head", "head_branch": "main", "head_repository": {"full_name": repository}}
    return {"workflow_run": run, **REPOSITORY}


@pytest.mark.parametrize(
    ("trigger", "ref", "head", "event", "expected"),
    [
        ("push", "refs/heads/feature/x", "", REPOSITORY, ("sha", "feature/x", None, "main")),
        ("push", "refs/tags/main", "", REPOSITORY, ("sha", None, None, "main")),
        ("pull_request", "refs/pull/7/merge", "fix", PULL, ("head", "fix", 7, "main")),
        ("pull_request", "refs/pull/7/merge", "fix", None, ("sha", "fix", 7, None)),
        ("pull_request_target", "refs/heads/main", "fix", PULL, ("head", "fix", 7, "main")),
        ("pull_request_target", "refs/heads/main", "main", None, ("sha", None, None, None)),
        ("issue_comment", "refs/heads/main", "", COMMENT, ("sha", None, 7, None)),
        ("schedule", "refs/heads/trunk", "", {"schedule": "0 0 * * *"}, ("sha", "trunk", None, "trunk")),
        ("workflow_run", "refs/heads/main", "", after_workflow("acme/net"), ("head", "main", None, "main")),
        ("workflow_run", "refs/heads/main", "", after_workflow("fork/net"), ("head", None, None, "main")),
    ],
)
def test_github(trigger, ref, head, event, expected, tmp_path):
    if event:
        (tmp_path / "event.json").write_text(json.dumps(event))
    variables = {"ACTIONS": "true", "REPOSITORY": "acme/net", "SHA": "sha", "REF": ref, "HEAD_REF": head}
    variables |= {"EVENT_NAME": trigger, "EVENT_PATH": str(tmp_path / "event.json")}
    origin = read_origin({f"GITHUB_{name}": value for name, value in variables.items()})
    assert astuple(origin)[:5] == ("acme/net", *expected)


MERGE_REQUEST = {"CI_MERGE_REQUEST_IID": "7", "CI_MERGE_REQUEST_SOURCE_BRANCH_NAME": "fix"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CI_COMMIT_BRANCH": "main"}, ("sha", "main", None)),
        ({"CI_COMMIT_TAG": "main", "CI_COMMIT_REF_NAME": "main"}, ("sha", None, None)),
        (MERGE_REQUEST | {"CI_MERGE_REQUEST_SOURCE_BRANCH_SHA": ""}, ("sha", "fix", 7)),
        (MERGE_REQUEST | {"CI_MERGE_REQUEST_SOURCE_BRANCH_SHA": "head"}, ("head", "fix", 7)),
    ],
)
def test_gitlab(variables, expected):
    always = {"GITLAB_CI": "true", "CI_PROJECT_PATH": "acme/net", "CI_COMMIT_SHA": "sha", "CI_DEFAULT_BRANCH": "main"}
    assert astuple(read_origin(always | variables))[:5] == ("acme/net", *expected, "main")


def test_elsewhere_nothing_is_guessed():
    assert read_origin({"CI": "true", "GITHUB_SHA": "sha"}) == Origin()


@pytest.mark.parametrize(("source", "is_fork"), [("acme/net", False), ("stranger/net", True), (None, True)])
def test_a_fork_is_known(source, is_fork, tmp_path):
    (event := tmp_path / "event").write_text(
        json.dumps({"pull_request": {"head": {"repo": source and {"full_name": source}}}})
    )
    github = {"GITHUB_ACTIONS": "true", "GITHUB_REPOSITORY": "acme/net", "GITHUB_EVENT_PATH": str(event)}
    gitlab = {"GITLAB_CI": "true", "CI_MERGE_REQUEST_PROJECT_PATH": "acme/net"}
    assert read_origin(github).from_fork == is_fork
    assert not source or read_origin(gitlab | {"CI_MERGE_REQUEST_SOURCE_PROJECT_PATH": source}).from_fork == is_fork
