"""Setting webhooks up, through the API and the dashboard. No worker runs, so nothing is sent."""

import re

import pytest
from fastapi.testclient import TestClient

from opblame.store.webhooks.tables import Integration
from opblame.verifier.schema.errors import InputError
from tests.integrations.stand_ins import API_TOKEN, connect, standing_in
from tests.service.deployment import TOKEN
from tests.service.in_process import report_of

WANTED = {"provider": "github", "repository": "acme/vision", "token": API_TOKEN}
HOOK = {"url": "https://hooks.test/in"}


def signed_in(service, token=TOKEN):
    """A browser, and a function that submits a form from it."""
    browser = TestClient(service.app, headers={"Accept": "text/html"})

    def submit(path, source="/webhooks", **fields):
        csrf = re.search(r'name="csrf" value="(\w+)"', browser.get(source).text)[1]
        return browser.post(path, data={"csrf": csrf} | fields)

    submit("/sign-in?next=/webhooks", "/sign-in", token=token)
    return browser, submit


@pytest.mark.parametrize(
    ("route", "change", "advice"),
    [
        ("integrations", {"repository": "https://github.com/acme/vision"}, "OWNER/NAME"),
        ("integrations", {"repository": "acme/../user"}, "OWNER/NAME"),
        ("integrations", {"token": "two\nlines"}, "ASCII"),
        ("integrations", {"secret": "short"}, "at least 16"),
        ("integrations", {"base_url": "git.acme.test"}, "https://"),
        ("integrations", {"options": {"targets": ["tensorrrt"]}}, "tensorrt"),
        ("integrations", {"allow_fork": True}, "allow_fork"),
        ("endpoints", {"url": "file:///etc/passwd"}, "https://"),
        ("endpoints", {"url": "https://me:hunter2@hooks.test"}, "password"),
        ("endpoints", {"url": "https://hooks.test:99999"}, "https://"),
        ("endpoints", {"url": "https://xn--a/"}, "not a URL"),
    ],
)
def test_a_bad_setting_is_named_and_not_echoed(service, route, change, advice):
    response = service.api.post(f"/{route}", json=(WANTED if route == "integrations" else HOOK) | change)
    assert response.status_code == 422
    assert advice in response.text
    assert not re.search(f"hunter2|lines|{API_TOKEN}", response.text)


def test_a_given_secret_is_not_shown_and_the_server_cannot_be_changed(service, configure):
    configure(public_url="https://opblame.test/")
    made = service.api.post(
        "/integrations", json=WANTED | {"secret": "s" * 20, "repository": " acme/vision.git"}
    ).json()
    assert (made["secret"], made["repository"], made["base_url"]) == (None, "acme/vision", "https://api.github.com")
    assert made["url"] == f"https://opblame.test/api/v1/integrations/{made['id']}/events"
    assert service.api.patch(f"/integrations/{made['id']}", json={"base_url": "https://other.test"}).status_code == 422


def test_a_bad_network_is_named(open_service):
    with pytest.raises(InputError, match="OPBLAME_PRIVATE_NETWORKS"), open_service({"OPBLAME_PRIVATE_NETWORKS": "yes"}):
        pass


def test_another_project_sees_and_changes_nothing(service):
    owner, stranger = service.member("vision"), service.member("speech")
    with standing_in("github") as remote:
        integration, send = connect(owner, remote)
        check = send()["check"]
    endpoint = owner.post("/endpoints", json=HOOK).json()["id"]
    delivery = owner.post(f"/endpoints/{endpoint}/ping").json()["id"]
    for listing in ("integrations", "checks", "endpoints", "deliveries"):
        assert [len(api.get(f"/{listing}?project=vision").json()) for api in (owner, service.api)] == [1, 1]
        assert stranger.get(f"/{listing}").json() == []
        assert stranger.get(f"/{listing}?project=vision").status_code == 404
    for method, path, body in [
        ("PATCH", f"/integrations/{integration['id']}", {}),
        ("GET", f"/checks/{check}", None),
        ("POST", f"/checks/{check}/retry", None),
        ("PATCH", f"/endpoints/{endpoint}", {"enabled": True}),
        ("POST", f"/endpoints/{endpoint}/ping", None),
        ("POST", f"/deliveries/{delivery}/redeliver", None),
        ("DELETE", f"/endpoints/{endpoint}", None),
        ("DELETE", f"/integrations/{integration['id']}", None),
    ]:
        assert stranger.request(method, path, json=body).status_code == 404
        assert owner.request(method, path, json=body).is_success
    assert stranger.post("/endpoints", json=HOOK | {"project": "vision"}).status_code == 403


def test_the_page_shows_a_secret_once(service):
    browser, submit = signed_in(service)
    pages = [
        submit("/webhooks/integrations", **WANTED, targets="onnxruntime, openvino", allow_forks="true", base_url=""),
        submit("/webhooks/endpoints", **HOOK),
    ]
    assert all("whsec_" in page.text and page.headers["cache-control"] == "no-store" for page in pages)
    assert all(page.request.method == "GET" and "whsec_" not in browser.get(str(page.url)).text for page in pages)
    [integration], [endpoint] = (service.api.get(path).json() for path in ("/integrations", "/endpoints"))
    assert (integration["options"]["targets"], integration["allow_forks"]) == (["onnxruntime", "openvino"], True)
    assert "Redeliver" in submit(f"/webhooks/endpoints/{endpoint['id']}/ping").text
    assert not re.search(f"whsec_|{API_TOKEN}", browser.get("/webhooks").text)


def test_a_refused_form_keeps_what_was_typed_but_the_token(service):
    page = signed_in(service)[1]("/webhooks/integrations", **WANTED, targets="<trt>")
    assert page.status_code == 422
    assert all(text in page.text for text in ('value="acme/vision"', "&lt;trt&gt;", "targets: Write NAME or"))
    assert API_TOKEN not in page.text


def test_forms_need_a_writer_and_pages_escape(service):
    with standing_in("gitlab") as remote:
        check = connect(service.api, remote)[1](branch="<b>x", repository="<i>/y")["check"]
    reader, submit = signed_in(service, service.token("default", "read")["token"])
    for path in ("/webhooks", f"/webhooks/checks/{check}"):
        assert "&lt;b&gt;x" in (text := reader.get(path).text)
        assert "<i>/y" not in text
    assert submit("/webhooks/endpoints", **HOOK).status_code == 403
    assert signed_in(service)[0].post("/webhooks/endpoints", data=HOOK).status_code == 403
    assert service.api.get("/endpoints").json() == []


def test_endpoints_on_one_host_can_be_told_apart(service):
    browser, submit = signed_in(service)
    submit("/webhooks/endpoints", url="https://example.com/first-secret", name="Team chat")
    unnamed = service.api.post("/endpoints", json={"url": "https://example.com/second-secret"}).json()
    page = browser.get("/webhooks").text
    assert all(text in page for text in ("<b>Team chat</b>", f">{unnamed['id'][:6]}<"))
    assert "-secret" not in page


def test_an_integration_is_edited_on_its_page(service):
    made = service.api.post("/integrations", json=WANTED | {"options": {"seed": 7}, "workflows": "Export"}).json()
    (browser, submit), path = signed_in(service), f"/webhooks/integrations/{made['id']}/edit"
    assert 'value="Export"' in browser.get(path).text
    assert submit(path, targets="<trt>").status_code == 422
    submit(path, token="renewed", secret="", targets="openvino", workflows="Release", allow_forks="true")
    [now] = service.api.get("/integrations").json()
    assert (now["workflows"], now["options"]["targets"], now["options"]["seed"]) == ("Release", ["openvino"], 7)
    with service.store.database.read() as session:
        row = session.get_one(Integration, made["id"])
    assert list(map(service.store.secrets.decrypt, (row.token, row.secret))) == ["renewed", made["secret"]]


def test_revoking_a_token_lists_what_it_set_up_and_can_disable_that(service):
    token = service.token("vision")
    for api in (service.client(token["token"]), service.member("vision")):
        api.post("/integrations", json=WANTED).raise_for_status()
        api.post("/endpoints", json=HOOK).raise_for_status()
    (browser, submit), path = signed_in(service), f"/tokens/{token['id']}/revoke"
    assert re.findall("<dt>(\\w+)</dt>", browser.get(path).text) == ["Integration", "Endpoint"]
    submit(path, disable="true")
    assert [[it["enabled"] for it in service.api.get(each).json()] for each in ("/integrations", "/endpoints")] == [
        [True, False]
    ] * 2


def test_a_form_that_is_sent_twice_starts_one_thing(service):
    run, (_, submit) = service.finish(service.start(), report_of(("mask", "Trilu"))), signed_in(service)
    forms = {
        "/webhooks/endpoints": HOOK,
        "/webhooks/integrations": WANTED,
        "/tokens": {"project": "vision", "name": "ci", "scope": "read"},
        "/sweeps/new": {"target": "onnxruntime"},
        f"/runs/{run['id']}/rerun": {},
        f"/runs/{run['id']}/fix": {},
    }
    for path, fields in forms.items():
        first, second = (submit(path, once="first", **fields).raise_for_status() for _ in range(2))
        assert (first.url, re.findall("whsec_.{9}", first.text)) == (second.url, re.findall("whsec_.{9}", second.text))
    listings = ("endpoints", "integrations", "tokens", "sweeps", "runs")
    assert [len(service.api.get(f"/{each}").json()) for each in listings] == [1, 1, 1, 1, 3]
