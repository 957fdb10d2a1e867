"""The clients, against the stand-ins."""

import asyncio
import io
import json
from urllib.parse import urlencode

import httpx
import pytest

from opblame.integrations.errors import ArtifactError, RefusedError, RemoteError, TransientError
from opblame.integrations.outgoing import new_secret
from opblame.integrations.provider import Status, _redirected
from opblame.integrations.providers import PROVIDERS
from tests.integrations.server import LOOPBACK, Reply
from tests.integrations.stand_ins import API_TOKEN, COMMIT, REPOSITORY, standing_in

SECRET = new_secret()
only_github = pytest.mark.parametrize("remote", ["github"], indirect=True)
only_gitlab = pytest.mark.parametrize("remote", ["gitlab"], indirect=True)


@pytest.fixture(params=PROVIDERS)
def remote(request):
    with standing_in(request.param) as remote:
        yield remote


def client(remote, token=API_TOKEN):
    kind = PROVIDERS[remote.name]
    return kind(str(kind.api_url(httpx.URL(remote.url))), REPOSITORY, token, LOOPBACK)


def read(remote, **event):
    body = json.dumps(remote.event(**event)).encode()
    return client(remote).read_event(httpx.Headers(remote.headers(body, SECRET)), body)


def listed(remote, token=API_TOKEN):
    return asyncio.run(client(remote, token).artifacts(read(remote)))


def download(remote, artifact=None, max_bytes=1000):
    asyncio.run(client(remote).download(artifact or listed(remote)[0], file := io.BytesIO(), max_bytes))
    return file.getvalue()


def post(remote, state="pending", description="text"):
    asyncio.run(client(remote).post_status(read(remote), Status(state, description, "http://testserver/")))


@pytest.mark.parametrize(
    ("name", "given", "root"),
    [
        ("github", "https://github.com/", "https://api.github.com"),
        ("github", "https://api.github.com", "https://api.github.com"),
        ("github", "https://acme.ghe.com", "https://api.acme.ghe.com"),
        ("github", "https://notgithub.com:8443/api/v3/", "https://notgithub.com:8443/api/v3"),
        ("gitlab", "https://gitlab.com", "https://gitlab.com/api/v4"),
        ("gitlab", "https://acme.test/gitlab/api/v4/", "https://acme.test/gitlab/api/v4"),
    ],
)
def test_the_api_is_found_from_either_address(name, given, root):
    assert str(PROVIDERS[name].api_url(httpx.URL(given))) == root


def test_a_signature_covers_the_secret_and_the_body(remote):
    headers, check = httpx.Headers(remote.headers(b"body", SECRET)), client(remote).is_authentic
    assert check(SECRET, headers, b"body")
    assert not check(SECRET, headers, b"body ")
    assert not check(new_secret(), headers, b"body")
    assert not check(SECRET, {}, b"body")
    assert not check(SECRET, dict.fromkeys(headers, "é"), b"body")


def test_gitlab_may_send_the_secret_itself():
    check = PROVIDERS["gitlab"].is_authentic
    for secret in (SECRET, "not base64 at all!", "!" * 16):
        assert check(secret, {"x-gitlab-token": secret}, b"")
        assert not check(secret, {"x-gitlab-token": secret[:-1]}, b"")


@only_github
def test_github_may_send_a_form(remote):
    body = urlencode({"payload": json.dumps(remote.event(branch="a+b é"))}).encode()
    assert client(remote).read_event({"x-github-event": "workflow_run"}, body) == read(remote, branch="a+b é")


def test_an_event_tells_where_it_comes_from(remote):
    own, proposed, forked = read(remote), read(remote, branch="faster"), read(remote, fork=True)
    assert (own.commit, own.branch, own.default_branch, own.pull_request) == (COMMIT, "main", "main", None)
    assert (proposed.branch, proposed.pull_request, proposed.from_fork) == ("faster", 12, False)
    assert forked.from_fork
    assert forked.branch != "main"
    assert read(remote, finished=False) is None


def test_every_page_is_read_and_only_the_latest_of_a_name_counts(remote):
    for number in [*range(250), 0]:
        remote.add(f"model-{number}", b"")
    assert sorted(artifact.id for artifact in listed(remote)) == list(range(2, 252))


def test_the_token_does_not_follow_a_redirect_to_another_server(remote):
    remote.add("model", b"content")
    assert download(remote) == b"content"
    [call] = remote.storage.calls
    assert API_TOKEN not in str(call) + str(call.headers)


def test_the_token_does_not_come_back_with_a_second_redirect(remote):
    remote.add("model", b"content")
    remote.storage.mishaps.append(("/", Reply(302, headers={"Location": f"{remote.url}/private"})))
    with pytest.raises(RemoteError):
        download(remote)
    assert (remote.calls[-1].path, remote.calls[-1].headers["authorization"]) == ("/private", None)


def test_a_status_follows_a_redirect_only_within_the_api(remote):
    post(remote, "success")
    remote.mishaps.append(("statuses", Reply(301, headers={"Location": remote.calls[-1].path})))
    post(remote, "failure")
    assert remote.states == ["success", remote.failure]
    remote.mishaps.append(("statuses", Reply(307, headers={"Location": remote.storage.url})))
    with pytest.raises(RemoteError, match="base_url"):
        post(remote)
    assert not remote.storage.calls


def test_redirects_end(remote):
    remote.mishaps += [("/", Reply(302, headers={"Location": "/again"}))] * 10
    with pytest.raises(RemoteError, match="redirected more than"):
        listed(remote)
    for location in ("http://a.test/", "file:///etc/passwd", "https://[broken"):
        with pytest.raises(RemoteError, match="redirected"):
            _redirected(httpx.URL("https://a.test/"), location)


@pytest.mark.parametrize(
    ("reply", "wait"),
    [
        (Reply(429, headers={"Retry-After": 120}), 120),
        (Reply(403, headers={"Retry-After": 90}), 90),
        (Reply(403, {"message": "You have exceeded a secondary rate limit"}), 60),
        (Reply(409), 0),
        (Reply(502, b"<html>"), 0),
    ],
)
def test_limits_and_outages_are_waited_out(remote, reply, wait):
    remote.mishaps.append(("/", reply))
    with pytest.raises(TransientError) as caught:
        post(remote)
    assert caught.value.wait == wait


def test_a_refusal_names_the_cause_and_not_the_token(remote):
    with pytest.raises(RefusedError, match=r"401: Bad credentials\. Check that the token"):
        listed(remote, "wrong")
    remote.mishaps.append(("/", Reply(403, {"message": f"{API_TOKEN} is no good"})))
    with pytest.raises(RefusedError, match=r"\[token\] is no good"):
        listed(remote)
    assert API_TOKEN not in repr(client(remote))


@pytest.mark.parametrize("action", [listed, post])
def test_a_sign_in_page_is_not_taken_for_an_answer(remote, action):
    remote.mishaps.append(("/", Reply(200, b"<html>Sign in</html>")))
    with pytest.raises(RemoteError, match="base_url"):
        action(remote)


def test_an_artifact_may_expire_before_or_after_it_is_listed(remote):
    stored = remote.add("model", b"content")
    [before] = listed(remote)
    stored.expired = True
    for artifact in (before, *listed(remote)):
        with pytest.raises(ArtifactError, match="expired"):
            download(remote, artifact)
    assert len(listed(remote)) == 1


def test_a_download_keeps_to_its_limit_whatever_size_was_listed(remote):
    stored = remote.add("model", b"small")
    [artifact] = listed(remote)
    with pytest.raises(ArtifactError, match="limit"):
        download(remote, artifact, max_bytes=4)
    assert not remote.storage.calls
    stored.content = b"large" * 1000
    with pytest.raises(ArtifactError, match="limit"):
        download(remote, artifact)


@only_github
def test_a_download_must_match_its_digest(remote):
    remote.add("model", b"content")
    remote.storage.mishaps.append(("/", Reply(200, b"cont")))
    with pytest.raises(TransientError, match="digest"):
        download(remote)


def test_any_text_makes_a_valid_status(remote):
    post(remote, "failure", "Gelu\n\0\N{BUG} " + "x" * 1000)
    assert remote.statuses[0]["description"].startswith("Gelu ?? xxx")


@only_gitlab
def test_pending_may_be_posted_twice(remote):
    post(remote)
    post(remote)
    assert (remote.states, len(remote.calls)) == (["pending"], 2)
