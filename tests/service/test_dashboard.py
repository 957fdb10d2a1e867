"""The dashboard's sessions and pages."""

import re

import pytest
from fastapi.testclient import TestClient

from tests.service.deployment import TOKEN
from tests.service.desk import report_of


def csrf(page):
    return re.search(r'name="csrf" value="(\w+)"', page.text)[1]


def sign_in(desk, token=TOKEN, path="/sign-in"):
    browser = TestClient(desk.app, headers={"Accept": "text/html"})
    return browser, browser.post(path, data={"token": token, "csrf": csrf(browser.get(path))})


def test_pages_need_a_session(desk):
    run = desk.finish(desk.start(), report_of(), engine=b"plan")
    browser, page = sign_in(desk, "wrong")
    assert page.status_code == 401
    for path in ("/", "/runs", "/findings", *(f"/runs/{run['id']}{end}" for end in ("", "/report.json", "/engine"))):
        assert browser.get(path).url.path == "/sign-in"


def test_the_cookie_is_hidden_from_scripts_and_is_no_token(desk):
    browser, page = sign_in(desk)
    cookie = page.history[0].headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert "SameSite=lax" in cookie
    assert TOKEN not in cookie
    assert "opblame submit model.onnx" in page.text
    assert browser.get("/api/v1/runs").status_code == 401


@pytest.mark.parametrize(("asked", "reached"), [("/runs", "/runs"), ("//elsewhere.invalid", "/"), ("/%5Cx", "/")])
def test_signing_in_leads_only_to_this_site(desk, asked, reached):
    assert sign_in(desk, path=f"/sign-in?next={asked}")[1].history[0].headers["location"] == reached


def test_forms_need_their_own_sessions_csrf_value(desk):
    run = desk.start()
    (browser, page), (_, other_page) = sign_in(desk), sign_in(desk)
    for path in (f"/runs/{run['id']}/cancel", f"/runs/{run['id']}/rerun", "/sign-out", "/sign-in"):
        for form in ({}, {"csrf": csrf(other_page)}):
            assert browser.post(path, data=form).status_code == 403
    assert desk.get(run)["status"] == "queued"
    browser.post(f"/runs/{run['id']}/cancel", data={"csrf": csrf(page)})
    assert desk.get(run)["status"] == "cancelled"


def test_signing_out_or_revoking_the_token_ends_the_session(desk):
    token = desk.token("vision")
    (leaving, page), (staying, _) = sign_in(desk, token["token"]), sign_in(desk, token["token"])
    cookies = dict(leaving.cookies)
    leaving.post("/sign-out", data={"csrf": csrf(page)})
    assert TestClient(desk.app, cookies=cookies).get("/runs").url.path == "/sign-in"
    assert staying.get("/runs").url.path == "/runs"
    desk.api.delete(f"/tokens/{token['id']}")
    assert staying.get("/runs").url.path == "/sign-in"


def test_a_session_has_only_its_tokens_rights(desk):
    theirs = desk.finish(desk.start(name="secret.onnx", project="vision"), report_of(("mask", "Trilu")), engine=b"e")
    own = desk.start(project="speech")
    browser, page = sign_in(desk, desk.token("speech", "read")["token"])
    for path in ("/", "/runs", "/findings"):
        assert not re.search("secret|Trilu|vision", browser.get(path).text)
    for end in ("", "/report.json", "/engine", "/reproducers"):
        assert browser.get(f"/runs/{theirs['id']}{end}").status_code == 404
    assert browser.post(f"/runs/{own['id']}/cancel", data={"csrf": csrf(page)}).status_code == 403


def test_users_text_stays_text_on_every_page(desk):
    markup = "<img src=x onerror=alert(1)>"
    run = desk.finish(desk.start(name=f"{markup}.onnx"), report_of((markup, markup)))
    waiting = desk.start(name=f"{markup}.pt2")
    browser, _ = sign_in(desk)
    for path in ("/", "/runs", f"/findings?op={markup}", f"/runs/{run['id']}?q={markup}", f"/runs/{waiting['id']}"):
        page = browser.get(path)
        assert "&lt;img src=x" in page.text
        assert markup not in page.text
        assert page.headers["content-security-policy"].startswith("default-src 'self'")
