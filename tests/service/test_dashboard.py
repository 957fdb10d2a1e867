"""The dashboard's sessions and pages."""

import re
from urllib.parse import urlencode

import pytest
from fastapi.testclient import TestClient

from opblame.verifier.schema.report import Element
from tests.service.deployment import TOKEN
from tests.service.in_process import report_of

PAGES = ["/", "/op?op=Trilu", "/runs", "/models", "/upload", "/workers"]
RUN_PAGES = ["", "/compare", "/report.json", "/engine", "/reproducers"]


def csrf(page):
    return re.search(r'name="csrf" value="(\w+)"', page.text)[1]


def sign_in(service, token=TOKEN, path="/sign-in"):
    browser = TestClient(service.app, headers={"Accept": "text/html"})
    return browser, browser.post(path, data={"token": token, "csrf": csrf(browser.get(path))})


def upload(browser, csrf_value):
    return browser.post("/upload", files={"model": ("model.onnx", bytes(100_000))}, headers={"X-CSRF": csrf_value})


def test_pages_need_a_session(service):
    run = service.finish(service.start(), report_of(), engine=b"plan")
    browser, page = sign_in(service, "wrong")
    assert page.status_code == 401
    for path in (*PAGES, "/tokens", *(f"/runs/{run['id']}{end}" for end in RUN_PAGES)):
        assert browser.get(path).url.path == "/sign-in"


def test_the_cookie_is_hidden_from_scripts_and_is_no_token(service):
    browser, page = sign_in(service)
    cookie = page.history[0].headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert "SameSite=lax" in cookie
    assert TOKEN not in cookie
    assert "opblame submit model.onnx" in page.text
    assert browser.get("/api/v1/runs").status_code == 401


@pytest.mark.parametrize(("asked", "reached"), [("/runs", "/runs"), ("//elsewhere.invalid", "/"), ("/%5Cx", "/")])
def test_signing_in_leads_only_to_this_site(service, asked, reached):
    assert sign_in(service, path=f"/sign-in?next={asked}")[1].history[0].headers["location"] == reached


def test_forms_need_their_own_sessions_csrf_value(service):
    run = service.start()
    (browser, page), (_, other_page) = sign_in(service), sign_in(service)
    for path in (
        f"/runs/{run['id']}/cancel",
        f"/runs/{run['id']}/rerun",
        "/tokens",
        "/tokens/x/revoke",
        "/sign-out",
        "/sign-in",
    ):
        for form in ({}, {"csrf": csrf(other_page)}):
            assert browser.post(path, data=form).status_code == 403
    assert [upload(browser, value).status_code for value in ("", csrf(other_page), csrf(page))] == [403, 403, 202]
    assert service.get(run)["status"] == "queued"
    browser.post(f"/runs/{run['id']}/cancel", data={"csrf": csrf(page)})
    assert service.get(run)["status"] == "cancelled"


def test_signing_out_or_revoking_the_token_ends_the_session(service):
    token = service.token("vision")
    (leaving, page), (staying, _) = sign_in(service, token["token"]), sign_in(service, token["token"])
    cookies = dict(leaving.cookies)
    leaving.post("/sign-out", data={"csrf": csrf(page)})
    assert TestClient(service.app, cookies=cookies).get("/runs").url.path == "/sign-in"
    assert staying.get("/runs").url.path == "/runs"
    service.api.delete(f"/tokens/{token['id']}")
    assert staying.get("/runs").url.path == "/sign-in"


def test_a_session_has_only_its_tokens_rights(service):
    theirs = service.finish(
        service.start(name="secret.onnx", project="vision"), report_of(("mask", "Trilu")), engine=b"e"
    )
    own = service.start(project="speech")
    browser, page = sign_in(service, service.token("speech", "read")["token"])
    service.start(b"waits", name="secret.onnx", project="vision", branch="secret")
    for path in PAGES:
        assert not re.search("secret|mask|op=Trilu&amp;target|>vision<", browser.get(path).raise_for_status().text)
    for path in ("/?project=vision", "/op?op=Trilu&project=vision"):
        assert browser.get(path).status_code == 404
    done = service.finish(service.start(b"own", project="speech"), report_of())
    assert browser.get(f"/runs/{done['id']}/compare?with={theirs['id']}").status_code == 404
    assert browser.get("/tokens").status_code == 403
    assert upload(browser, csrf(page)).status_code == 403
    for end in RUN_PAGES:
        assert browser.get(f"/runs/{theirs['id']}{end}").status_code == 404
    assert browser.post(f"/runs/{own['id']}/cancel", data={"csrf": csrf(page)}).status_code == 403


def test_users_text_stays_text_on_every_page(service):
    markup = "\"'></title><img src=x onerror=alert(1)>"
    report = report_of((markup, markup))
    report.environment = {"onnxruntime": markup}
    report.findings[0] = report.findings[0].model_copy(update=dict.fromkeys(["source", "remedy", "reproducer"], markup))
    for row in report.ops:
        row.error, row.signature = 1.0, f"(float32[2]) mode={markup}"
    origin = dict.fromkeys(["repository", "commit", "branch", "default_branch"], markup)
    run = service.finish(service.start(name="<img src=x>.onnx", **origin), report, reproducers=b"zip")
    mended = service.finish(service.start(b"mended", name="<img src=x>.onnx", **origin), report_of())
    waiting = service.start(name="<img src=x>.pt2")
    service.api.post("/tokens", json={"project": "vision", "name": markup, "scope": "read"})
    browser, _ = sign_in(service)
    of_runs = [f"/runs/{each['id']}" for each in (run, mended, waiting)]
    asked = urlencode({"op": markup, "q": markup, "branch": markup})
    for path in (
        "/",
        "/op",
        "/runs",
        "/models",
        f"/models/{run['model_id']}",
        "/workers",
        "/tokens",
        *of_runs,
        f"{of_runs[1]}/compare",
    ):
        page = browser.get(f"{path}?{asked}").raise_for_status()
        assert "&lt;img src=x" in page.text
        assert "<img src=x" not in page.text
        assert page.headers["content-security-policy"].startswith("default-src 'self'")


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ("/", "opblame submit"),
        ("/runs", "opblame submit"),
        ("/workers", "opblame worker"),
        ("/tokens", "OPBLAME_TOKEN="),
    ],
)
def test_an_empty_page_shows_the_next_command(service, path, command):
    assert re.search(f"<pre>[^<]*{command}", sign_in(service)[0].get(path).text)


def test_the_admin_makes_a_token_that_is_shown_once_and_revokes_it(service):
    browser, page = sign_in(service)
    made = browser.post("/tokens", data={"csrf": csrf(page), "project": "vision", "name": "ci", "scope": "read"})
    secret = re.search(r"OPBLAME_TOKEN=(opb_[\w-]+)", made.text)[1]
    assert made.request.method == "GET"  # So a reload makes no second token.
    assert secret not in browser.get(str(made.url)).text
    assert service.client(secret).get("/runs").status_code == 200
    browser.post(re.search(r"/tokens/\w+/revoke", made.text)[0], data={"csrf": csrf(page)})
    assert service.client(secret).get("/runs").status_code == 401


def test_a_runs_page_tells_new_from_known_and_fixed(service):
    main = {"branch": "main", "default_branch": "main"}
    before = service.finish(service.start(b"old", **main), report_of(("mask", "Trilu"), ("pool", "MaxPool")))
    run = service.finish(service.start(b"new"), report_of(("mask", "Trilu"), ("zoom", "Resize")))
    browser, _ = sign_in(service)
    for end in ("", "/compare", f"/compare?with=http://testserver/runs/{before['id']}?page=2"):
        words = " ".join(re.sub("<[^>]*>", " ", browser.get(f"/runs/{run['id']}{end}").text).split())
        marks = re.findall(r"(new|known|fixed) (?:error )?(\w+) at", words)
        assert sorted(marks) == [("fixed", "MaxPool"), ("known", "Trilu"), ("new", "Resize")]


def test_every_finding_of_a_run_can_be_reached(service):
    run = service.finish(service.start(), report_of(*((f"node{number}", "Trilu") for number in range(25))))
    browser, _ = sign_in(service)
    first, second = (browser.get(f"/runs/{run['id']}?findings={page}").text for page in (1, 2))
    assert "?findings=2#findings" in first
    assert [page.count("<article") for page in (first, second)] == [20, 5]


def test_a_mistyped_project_is_not_a_clean_one(service):
    service.finish(service.start(project="vision"), report_of(("mask", "Trilu")))
    browser, _ = sign_in(service)
    for client, path in [(browser, "/"), (browser, "/runs"), (service.api, "/runs"), (service.api, "/ops")]:
        assert "Trilu" in client.get(path, params={"project": "vision"}).text or client is service.api
        answer = client.get(path, params={"project": "visoin"})
        assert (answer.status_code, "There is no project" in answer.text) == (404, True)


def test_the_list_of_runs_names_the_guilty_ops(service):
    service.finish(service.start(), report_of(("mask", "Trilu"), ("pool", "MaxPool"), ("other", "Trilu")))
    assert "<b>Trilu, MaxPool</b>" in sign_in(service)[0].get("/runs").text


def test_a_fault_of_a_group_is_plotted_as_one(service):
    report = report_of(("conv", "Conv"), ("clip", "Clip"))
    worst = Element(tensor="y", index=[0], expected=1.0, actual=3.0, allowed=1e-5, wrong=1, size=4)
    group = {"nodes": ["conv", "clip"], "ops": ["Conv", "Clip"], "stage": "optimize", "worst": worst}
    report.findings = [report.findings[0].model_copy(update=group | {"paths": group["nodes"], "holders": [[], []]})]
    for row in report.ops:
        row.error, row.allowed = 0.0, 1e-5
    page = sign_in(service)[0].get(f"/runs/{service.finish(service.start(), report)['id']}").text
    assert page.count('<circle class="joint"') == 2
    assert "Right on its own; wrong together with clip" in page


def words_of(page):
    return " ".join(re.sub("<[^>]*>", " ", page.raise_for_status().text).split())


def test_a_mistyped_branch_is_not_a_healthy_one(service):
    service.finish(service.start(branch="release"), report_of(("mask", "Trilu")))
    browser, _ = sign_in(service)
    for path in ("/?", "/runs?", "/op?op=Trilu&"):
        assert "No run is on the branch relaese Did you mean release" in words_of(browser.get(f"{path}branch=relaese"))


def test_runs_are_found_by_a_part_of_their_name_their_commit_or_their_id(service):
    wanted, other = service.start(name="Encoder_v2.onnx", commit="c0ffee1234"), service.start(name="decoder.onnx")
    browser, _ = sign_in(service)
    for text in ("encoder_", "C0FFEE1", wanted["id"][:6]):
        page = browser.get("/runs", params={"name": text}).text
        assert (wanted["id"] in page, other["id"] in page) == (True, False), text


def test_a_run_says_in_words_what_is_wrong_and_which_layers_matter(service):
    report = report_of(("mask", "Trilu"))
    report.findings[0].layers = ["CONSTANT weights", "SELECT mask ONNXTRT_Broadcast_7"]
    words = words_of(sign_in(service)[0].get(f"/runs/{service.finish(service.start(), report)['id']}"))
    assert "Trilu gives wrong values on onnxruntime." in words
    assert "Layers SELECT mask Fingerprint" in words


@pytest.mark.parametrize(
    ("model", "inputs", "name", "said"),
    [
        (b"mended", b"first", "net", "1 fixed"),
        (b"same", b"second", "net", "1 not checked again Only the inputs changed"),
        (b"other", b"first", "other", "1 not checked again These runs are of different models"),
    ],
)
def test_a_comparison_calls_fixed_only_what_could_have_been(service, model, inputs, name, said):
    def run(report, model, inputs, name):
        files = {"model": ("m.onnx", model), "inputs": ("x.npz", inputs)}
        return service.finish(service.api.post("/runs", files=files, data={"name": name}).json(), report)["id"]

    old, new = run(report_of(("mask", "Trilu")), b"same", b"first", "net"), run(report_of(), model, inputs, name)
    browser, _ = sign_in(service)
    for here, there in [(old, new), (new, old)]:
        words = words_of(browser.get(f"/runs/{here}/compare?with={there}"))
        assert said in words
        assert re.findall("(fail|pass) (Before|After) ·", words) == [("fail", "Before"), ("pass", "After")]
        assert ("inputs x.npz (" in words) == (inputs == b"second")


def test_an_error_has_words_and_a_way_back(service):
    browser, page = sign_in(service)
    assert all(text in browser.get("/nowhere").text for text in ("No page has this address", "Sign out"))
    form = {"csrf": csrf(page), "project": "my project", "name": "ci", "scope": "read"}
    refused = browser.post("/tokens", data=form, headers={"Referer": "http://testserver/tokens"})
    assert ("letters, digits" in refused.text, "A-Za-z" in refused.text) == (True, False)
    assert re.search(r'href="/tokens"[^>]*>Go back', refused.text)


def test_only_the_admin_gets_the_whole_command_for_a_worker(service):
    assert f"opblame worker --data {service.store.settings.data}" in sign_in(service)[0].get("/workers").text
    assert "--data" not in sign_in(service, service.token("vision")["token"])[0].get("/workers").text
