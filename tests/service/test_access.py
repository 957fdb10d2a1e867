"""Tokens, and the walls between projects."""

import asyncio
import hashlib
import re

import pytest
from sqlalchemy import select

from opblame.store.tables import Token
from tests.service.in_process import report_of

WEIGHTS = hashlib.sha256(b"weights").hexdigest()


def routes(service, prefix="/api/v1"):
    """Every documented route, so that one added later is covered too."""
    paths = service.app.openapi()["paths"]
    found = [
        (method, path.removeprefix("/api/v1")) for path in paths if path.startswith(prefix) for method in paths[path]
    ]
    assert found
    return found


@pytest.mark.parametrize("header", ["", "Bearer wrong", "Basic YTpi", "Bearer "])
def test_every_route_needs_a_token(service, header):
    for method, path in routes(service):
        response = service.api.request(method, re.sub(r"{\w+}", "x", path), headers={"Authorization": header})
        assert response.status_code == 401, (method, path)


@pytest.mark.parametrize(("method", "path"), [("POST", "runs"), ("PUT", f"files/{WEIGHTS}"), ("POST", "tokens")])
def test_the_token_is_checked_before_the_body_is_read(service, method, path):
    events = []

    async def receive():
        events.append("read")
        return {"type": "http.request"}

    async def send(message):
        events.append(message.get("status"))

    scope = {"type": "http", "method": method, "path": f"/api/v1/{path}", "headers": [], "query_string": b""}
    asyncio.run(service.app(scope, receive, send))
    assert events == [401, None]


def test_a_token_is_stored_as_a_hash_and_can_be_revoked(service):
    token = service.token("vision")
    with service.store.database.read() as session:
        assert token["token"] not in str(session.execute(select(Token.__table__)).all())
    assert token["token"] not in service.api.get("/tokens").text
    member = service.client(token["token"])
    assert member.get("/runs").status_code == 200
    assert service.api.delete(f"/tokens/{token['id']}").status_code == 204
    assert member.get("/runs").status_code == 401


def test_a_read_token_changes_nothing_and_only_the_admin_manages_tokens(service):
    run = service.start(project="vision")
    reader, writer = service.member("vision", "read"), service.member("vision")
    assert reader.get(f"/runs/{run['id']}").status_code == 200
    for method, path in routes(service):
        if method != "get" and not path.endswith("/events"):  # A provider's events are signed, and take no token.
            assert reader.request(method, path.format(id=run["id"], sha256=WEIGHTS)).status_code == 403, path
    for method, path in routes(service, "/api/v1/tokens"):
        assert writer.request(method, path.format(id="x")).status_code == 403, path
    assert service.get(run)["status"] == "queued"


def test_nothing_leaks_to_another_project(service):
    service.announce()
    owner, stranger, key = service.member("vision"), service.member("speech"), {"Idempotency-Key": "k"}
    run = service.start(client=owner, headers=key)
    service.finish(run, report_of(("mask", "Trilu")), reproducers=b"zip", engine=b"plan")

    for method, path in routes(service, "/api/v1/runs/{id}"):
        theirs, absent = (stranger.request(method, path.format(id=name)) for name in (run["id"], "absent"))
        assert (theirs.status_code, theirs.text) == (404, absent.text), path
    for path in ("/runs", "/ops", "/findings"):
        assert owner.get(path).json()
        assert stranger.get(path).json() == []
        real, unreal = (stranger.get(path, params={"project": name}) for name in ("vision", "visoin"))
        assert (real.status_code, real.text) == (404, unreal.text.replace("visoin", "vision"))

    assert owner.get(f"/files/{WEIGHTS}").status_code == 204
    assert stranger.get(f"/files/{WEIGHTS}").status_code == 404
    assert stranger.get(f"/files/{WEIGHTS}", params={"project": "vision"}).status_code == 403
    assert stranger.post("/runs", files={"model": (None, f"sha256:{WEIGHTS}/model.onnx")}).status_code == 409
    assert service.post(client=stranger, project="vision").status_code == 403

    same = service.start(client=stranger, headers=key)
    assert (same["project"], same["status"], same["reused_from"]) == ("speech", "queued", None)
