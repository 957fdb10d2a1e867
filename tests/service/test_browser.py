"""The dashboard in Chromium, on a real server with a real worker."""

import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from opblame.store.tables import Worker
from opblame.verifier.schema.options import Options
from tests import models
from tests.service.deployment import TOKEN
from tests.service.in_process import report_of
from tests.service.waiting import HUNG_SECONDS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium: apt-get install chromium"),
]

DROP = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.querySelector("h1").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@pytest.fixture
def page():
    expect.set_options(timeout=HUNG_SECONDS * 1000)
    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.set_default_timeout(HUNG_SECONDS * 1000)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", errors.append)
        yield page
    assert errors == []


@pytest.fixture
def offered(deployment, open_service):
    """A form offers a plugin only while a worker announces it. This one leaves before it can take any work."""

    @contextmanager
    def announced():
        with open_service(deployment.backing, deployment.data) as service:
            worker = service.announce("planted")
            yield
            with service.store.database.write() as session:
                session.delete(session.get_one(Worker, worker.id))

    return announced


def sign_in(page, deployment):
    page.goto(deployment.url)
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Failing ops")).to_be_visible()


def test_the_upload_page_sends_every_kind_of_option(page, deployment):
    deployment.serve("--no-worker")
    sign_in(page, deployment)
    page.goto(f"{deployment.url}/upload")
    page.evaluate(DROP, ["net.onnx", [1]])
    page.get_by_label("Precision").select_option("fp16")
    page.get_by_label("Try edge inputs").check()
    page.get_by_text("More options").click()
    page.get_by_label("Shapes, one a line", exact=True).fill("x=2x3\n\nx=4x3\n")
    page.get_by_label("Absolute tolerance").fill("1e-3")
    page.get_by_role("button", name="Verify").click()
    page.wait_for_url("**/runs/*")
    [run] = deployment.api.get("/runs").json()
    wanted = Options(precision="fp16", edges=True, shapes={"x": [[2, 3], [4, 3]]}, atol=0.001)
    assert run["options"] == wanted.model_dump()


def test_from_an_upload_to_the_reproducer(page, deployment, offered, tmp_path):
    deployment.serve("--no-worker")
    sign_in(page, deployment)
    with offered():
        page.get_by_role("link", name="Upload", exact=True).click()
        page.wait_for_load_state()
        page.get_by_label(re.compile(r"^\s*planted")).check()
    page.evaluate(DROP, ["planted.onnx", list(models.planted(tmp_path).read_bytes())])
    page.get_by_role("button", name="Verify").click()

    expect(page.get_by_role("status")).to_contain_text("Waiting for a worker")
    deployment.worker()
    expect(page.get_by_role("heading", name="Softsign at squash")).to_be_visible()
    expect(page.locator(".graph .blamed")).to_contain_text("Softsign")
    expect(page.locator(".plot .guilty circle")).to_have_count(1)
    page.get_by_label("Node or op").fill("softm")
    expect(page.locator("#op-rows tbody tr")).to_have_count(1)
    assert "q=softm" in page.url

    page.get_by_role("link", name="Failing ops").click()
    page.get_by_role("link", name="Softsign").click()
    expect(page.get_by_text("only fails").first).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="Reproducer").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        archive.extractall(tmp_path / "saved")
    [folder] = (tmp_path / "saved").iterdir()
    shown = subprocess.run([sys.executable, "repro.py"], cwd=folder, capture_output=True, text=True, check=False)
    assert (shown.returncode, "squash" in shown.stdout) == (1, True), shown


def test_by_keyboard_and_on_a_phone(page, deployment, tmp_path):
    deployment.serve()
    run = deployment.upload(models.planted(tmp_path), target="planted", branch="a-long-branch-name" * 9)
    deployment.ended(run)
    page.set_viewport_size({"width": 360, "height": 740})
    sign_in(page, deployment)

    stage, blamed = page.get_by_label("Stage"), page.get_by_role("link", name="Softsign")
    expect(blamed).to_be_visible()
    page.wait_for_load_state()
    stage.focus()
    page.keyboard.press("ArrowDown")
    expect(blamed).to_be_hidden()
    expect(stage).to_be_focused()
    page.reload()
    expect(stage).to_have_value("export")

    for path in (
        "",
        "op?op=Softsign",
        "runs",
        "models",
        f"models/{deployment.run(run)['model_id']}",
        "webhooks",
        f"runs/{run}",
        f"runs/{run}/compare?with={run}",
        "workers",
        "tokens",
        "support",
        "support/changes",
        "sweeps",
        "sweeps/new",
        "upload",
    ):
        page.goto(f"{deployment.url}/{path}")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path

    page.get_by_label("Drop files here").set_input_files([models.healthy(tmp_path), models.planted(tmp_path)])
    page.get_by_role("button", name="Verify").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Say what healthy.onnx is")
    page.get_by_label("Role of planted.onnx").select_option("model")
    expect(page.get_by_label("Role of healthy.onnx")).to_have_value("converted")


def test_from_a_sweeps_form_to_a_reproducer(page, deployment, offered):
    deployment.serve("--no-worker")
    sign_in(page, deployment)
    page.get_by_role("link", name="Op support").click()
    with offered():
        page.get_by_role("link", name="Start a sweep").click()
        page.get_by_label(re.compile(r"^\s*planted")).check()
    page.get_by_label("Probes of ONNX ops").check()
    page.get_by_label("Only these ops").fill("softsign, Relu")
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_role("status")).to_contain_text("0 of 2 parts done")

    page.get_by_role("link", name="Op support").click()
    deployment.worker()
    expect(page.locator(".matrix tbody th")).to_have_text(["All", "Softsign", "Relu"])
    page.get_by_label("Outcome").select_option("failing")
    expect(page.locator(".matrix tbody th")).to_have_text(["All", "Softsign"])
    page.get_by_role("link", name=re.compile(r"\d+ wrong")).click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Reproducer").first.click()
    assert any(name.endswith("/repro.py") for name in zipfile.ZipFile(download.value.path()).namelist())


def test_the_upload_page_guesses_roles_and_asks_when_in_doubt(page, deployment, tmp_path):
    deployment.serve("--no-worker")
    sign_in(page, deployment)
    for roles in (
        {"converted.onnx": "converted", "inputs.npz": "inputs", "model.onnx": "model"},
        {
            "a.onnx": "model",
            "a.onnx.data": "model_data",
            "a_int8.onnx": "converted",
            "a_int8.onnx_data": "converted_data",
        },
        {"net.pt2": "model", "net.onnx": "converted", "net.onnx.data": "converted_data", "net.plan": "engine"},
        {"one.onnx": "", "two.onnx": "", "notes.txt": ""},
        {"export.zip": "model", "inputs.tar.gz": "inputs"},
        {"net.json": "model", "net.pdiparams": "model_data", "net.onnx": "converted", "batch.json": "inputs"},
        {"inputs.pt": "inputs", "traced.pt": "model"},
        {"net.onnx": "model", "batch.pt": "inputs", "config.json": "", "expected.npz": ""},
    ):
        page.goto(f"{deployment.url}/upload")
        for_picker = [{"name": name, "mimeType": "text/plain", "buffer": b"x"} for name in roles]
        page.get_by_label("Drop files here").set_input_files(for_picker)
        assert {name: page.get_by_label(f"Role of {name}", exact=True).input_value() for name in roles} == roles

    page.goto(f"{deployment.url}/upload")
    for name in ("cats/0.npz", "dogs/0.npz", ".DS_Store"):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_text(name)
    page.evaluate(DROP, ["net.onnx", [1]])
    page.get_by_label("Or add a folder").set_input_files(tmp_path / "set")
    expect(page.get_by_label("Role of set/cats/0.npz and 1 more")).to_have_value("inputs")
    page.get_by_role("button", name="Verify").dblclick()
    page.wait_for_url("**/runs/*")
    [run] = deployment.api.get("/runs").json()
    assert [file["name"] for file in run["files"]] == ["net.onnx", "set/cats/0.npz", "set/dogs/0.npz"]


def test_from_a_failing_model_through_waiving_mending_and_deleting(page, deployment, open_service):
    """The test plays the worker."""

    def counts():
        page.get_by_role("link", name="Failing ops").click()
        expect(page.get_by_role("heading", name="Failing ops")).to_be_visible()
        shown = [int(page.locator(f"#{name}").inner_text()) for name in ("ops-now", "models-now", "models-accepted")]
        [row] = deployment.api.get("/ops").json()
        assert page.locator("#now .op").count() == shown[0] == 1 - page.locator("#history .op").count()
        assert (row["failing_now"], row["waived_now"]) == tuple(shown[1:])
        return [*shown[1:], row["models"]]

    deployment.serve("--no-worker")
    sign_in(page, deployment)
    page.on("dialog", lambda dialog: dialog.accept())
    with open_service(deployment.backing, deployment.data) as service:
        runs = {name: service.finish(service.start(name=name), report_of(("mask", "Trilu"))) for name in "abc"}
        assert counts() == [3, 0, 3]

        page.goto(f"{deployment.url}/runs/{runs['a']['id']}")
        page.get_by_text("Waive", exact=True).click()
        page.get_by_label("Reason").fill("Reported upstream")
        page.get_by_label("Author").fill("Kim")
        page.get_by_role("button", name="Waive it").click()
        expect(page.locator("h1")).to_contain_text("accepted")
        expect(page.locator(".excuse")).to_contain_text("Reported upstream (Kim) (until")
        assert counts() == [2, 1, 3]

        mended = service.finish(service.start(b"mended", name="b"), report_of())
        assert counts() == [1, 1, 3]

    for run, expected in [(mended, [2, 1, 3]), (runs["b"], [1, 1, 2])]:
        page.goto(f"{deployment.url}/runs/{run['id']}")
        page.get_by_role("button", name="Delete").click()
        page.wait_for_url("**/runs")
        assert counts() == expected

    for name, button, after, expected in [("c", "Retire", "retired", [0, 1, 2]), ("a", "Withdraw", "fail", [1, 0, 2])]:
        page.get_by_role("link", name="Models", exact=True).click()
        page.get_by_role("link", name=name, exact=True).click()
        page.get_by_role("button", name=button).click()
        expect(page.locator("h1")).to_contain_text(after)
        assert counts() == expected


def test_a_live_page_says_when_contact_is_lost(page, deployment):
    deployment.serve("--no-worker")
    sign_in(page, deployment)
    page.goto(f"{deployment.url}/workers")
    page.evaluate("() => { window.own = fetch; window.fetch = () => Promise.reject(new TypeError()); }")
    expect(page.get_by_text("Contact with the server is lost")).to_be_visible()
    page.evaluate("() => { window.fetch = own; }")
    expect(page.get_by_text("Contact with the server is lost")).to_be_hidden()
