"""A server and a worker take over a data folder with finished runs, a queued one, a sweep and webhooks."""

import base64
import io
import json
import sqlite3
import zipfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from dbos import DBOS
from standardwebhooks.webhooks import Webhook

from opblame.store.core import Store, alembic_config
from opblame.store.settings import Settings
from tests.integrations.server import Server
from tests.service.backing import Postgres
from tests.service.deployment import Deployment, bearer
from tests.service.in_process import InProcessService
from tests.service.test_dashboard import sign_in
from tests.service.waiting import wait_for

WRITTEN = Path(__file__).with_name("written")
THEN = json.loads((WRITTEN / "answers.json").read_text())
PRIVATE_PATH = "/services/T0/private"
SETTINGS = {"OPBLAME_PRIVATE_NETWORKS": "127.0.0.1", "OPBLAME_KEEP_FILES_DAYS": "36500"}


def restore(data, listener):
    for name, content in json.loads((WRITTEN / "files.json").read_text()).items():
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).write_bytes(base64.b64decode(content))
    with closing(sqlite3.connect(data / "opblame.db")) as database, database:
        database.executescript((WRITTEN / "data.sql").read_text())
        database.execute("UPDATE endpoints SET url = ?", [listener.url + PRIVATE_PATH])
        database.execute("UPDATE workers SET alive_until = '2000-01-01 00:00:00.000000'")  # Whatever the clock says.


def move_to_postgres(data, url):
    """The same rows, in the tables that the same migrations make there."""
    source = sa.create_engine(f"sqlite:///{data / 'opblame.db'}", poolclass=sa.NullPool)
    target = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    DBOS.migrate(url)
    with source.connect() as old, target.begin() as new:
        command.upgrade(alembic_config(new), old.scalar(sa.text("SELECT version_num FROM alembic_version")))
        theirs, ours = sa.MetaData(), sa.MetaData()
        theirs.reflect(old)
        ours.reflect(new)
        ours.reflect(new, schema="dbos", only=["workflow_status", "workflow_input"])
        for table in (table for table in ours.sorted_tables if table.name != "alembic_version"):
            new.execute(table.delete())
            for row in old.execute(theirs.tables[table.name].select()).mappings():
                new.execute(table.insert().values({k: v for k, v in row.items() if v is not None and k in table.c}))
    (data / "opblame.db").unlink()


@pytest.fixture
def listener():
    with Server() as listener:
        yield listener


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def upgraded(request, tmp_path, listener):
    with ExitStack() as held:
        backing = held.enter_context(Postgres()).new_database() if request.param == "postgres" else {}
        deployment = held.enter_context(Deployment(tmp_path, SETTINGS | backing))
        restore(deployment.data, listener)
        if backing:
            move_to_postgres(deployment.data, *backing.values())
        deployment.serve("--no-worker")
        deployment.api.headers.update(bearer(THEN["token"]))
        yield deployment


def as_far_as(then, now):
    """`now` without the keys that have been added since, and with the addresses of servers as they were."""
    if isinstance(then, dict):
        return {key: value if key == "url" else as_far_as(value, now[key]) for key, value in then.items()}
    if isinstance(then, list):
        return [as_far_as(*pair) for pair in zip(then, now, strict=True)]
    return now


def test_what_was_stored_is_served_as_it_was(upgraded):
    def get(path):
        return upgraded.api.get(path).raise_for_status()

    for path, then in THEN["answers"].items():
        assert as_far_as(then, get(path).json()) == then, path
    assert [(it["op"], it["findings"], it["failing_now"]) for it in get("/ops").json()] == [("Sin", 2, 1)]
    [failing] = get("/models?result=fail").json()
    assert {state["latest"]["run"] for state in failing["states"]} == {THEN["failed"]}
    sweep = f"/sweeps/{THEN['sweep']}"
    reproducer = THEN["answers"][f"{sweep}/report"]["findings"][0]["reproducer"]
    for path in (f"/runs/{THEN['failed']}/reproducers", f"{sweep}/reproducers/{reproducer}"):
        assert any(name.endswith("/repro.py") for name in zipfile.ZipFile(io.BytesIO(get(path).content)).namelist())


def test_the_dashboard_shows_it(tmp_path, listener):
    restore(tmp_path, listener)
    with closing(Store(Settings(data=tmp_path))) as store:
        stored = b"".join(path.read_bytes() for path in tmp_path.glob("opblame.db*"))
        assert [text for text in (THEN["secret"], PRIVATE_PATH) if text.encode() in stored] == []
        browser, _ = sign_in(InProcessService(store), THEN["token"])
        run = f"/runs/{THEN['failed']}"
        shown = {
            "/runs": "values.onnx",
            run: "wrong_2",
            f"/sweeps/{THEN['sweep']}": "Softsign",
            "/support": "Softsign",
            "/webhooks": "acme/vision",
        }
        for path, words in shown.items():
            assert words in browser.get(path).raise_for_status().text, path


def test_a_stored_run_with_no_report_leaves_its_model_unverified(tmp_path, listener):
    restore(tmp_path, listener)
    with closing(sqlite3.connect(tmp_path / "opblame.db")) as database, database:
        database.execute(
            "UPDATE runs SET status = 'error', request_digest = 'other', (branch, pull_request, on_default_branch) = "
            "(SELECT branch, pull_request, on_default_branch FROM runs WHERE id = ?) WHERE id = ?",
            [THEN["failed"], THEN["queued"]],
        )
    with closing(Store(Settings(data=tmp_path))) as store:
        [model] = InProcessService(store).api.get("/models?result=fail").json()
    assert {state["unverified"]["run"] for state in model["states"]} == {THEN["queued"]}


def test_the_queued_run_ends_and_is_compared_and_announced(upgraded, listener):
    assert upgraded.run(THEN["queued"])["status"] == "queued"
    upgraded.worker()
    assert upgraded.report(THEN["queued"])["verdict"] == "fail"

    comparison = upgraded.api.get(f"/runs/{THEN['queued']}/comparison").raise_for_status().json()
    assert (comparison["baseline"], len(comparison["known"]), comparison["new"]) == (THEN["failed"], 2, [])
    [call] = wait_for(lambda: listener.calls, "the webhook")
    assert Webhook(THEN["secret"]).verify(call.body, dict(call.headers))["data"]["id"] == THEN["queued"]
    assert call.path == PRIVATE_PATH
