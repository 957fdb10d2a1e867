"""Tokens and secrets are stored encrypted, travel encrypted, and stay out of logs."""

import asyncio
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from ipaddress import ip_address, ip_network

import httpx
import psutil
import pytest
from sqlalchemy import text

from opblame import client
from opblame.integrations import http
from opblame.integrations.addresses import may_go_plain
from opblame.integrations.errors import RemoteError
from opblame.store import forms
from opblame.store.core import Store
from opblame.store.errors import WrongKeyError
from opblame.store.secrets import Secrets
from opblame.store.settings import Settings
from opblame.verifier.schema.errors import InputError
from tests.integrations.server import LOOPBACK, Server
from tests.service.deployment import OPBLAME, kill_tree

REPOSITORY = {"provider": "github", "repository": "acme/vision", "token": "github_pat_private"}


def test_the_database_holds_no_token_or_secret(service):
    made = [
        service.api.post("/integrations", json=REPOSITORY).json(),
        service.api.post("/endpoints", json={"url": "https://example.com/hook"}).json(),
    ]
    service.api.patch(f"/integrations/{made[0]['id']}", json={"token": "github_pat_second"}).raise_for_status()
    with service.store.database.read() as session:
        stored = [*session.execute(text("SELECT token, secret FROM integrations")).one()]
        stored += session.scalars(text("SELECT secret FROM endpoints"))
    assert list(map(service.store.secrets.decrypt, stored)) == ["github_pat_second", *(it["secret"] for it in made)]
    assert not [each for each in stored if "github_pat" in each or "whsec" in each]
    with service.store.database.read() as session:
        row = session.execute(text("SELECT * FROM endpoints")).one()
    assert ("/hook" in repr(row), service.store.secrets.decrypt(row.address)) == (False, "https://example.com/hook")
    assert service.store.secrets.file.stat().st_mode & 0o777 == 0o600


def test_another_machine_needs_the_key(tmp_path):
    first = Secrets(Settings(data=tmp_path))
    stored = first.encrypt("private")
    with pytest.raises(WrongKeyError, match="OPBLAME_SECRET_KEY"):
        Secrets(Settings(data=tmp_path / "other")).decrypt(stored)
    assert Secrets(Settings(data=tmp_path / "other", secret_key=first.file.read_text())).decrypt(stored) == "private"


def test_only_loopback_and_listed_networks_may_go_without_tls():
    texts = ["127.0.0.1", "::1", "::ffff:127.0.0.1", "10.1.0.5", "10.2.0.5", "203.0.113.9"]
    assert [may_go_plain(ip_address(each), [ip_network("10.1.0.0/16")]) for each in texts] == [True] * 4 + [False] * 2


def test_no_token_is_sent_where_that_does_not_hold(monkeypatch):
    async def get(url):
        async with http.exchange("GET", httpx.URL(url), {"Authorization": "Bearer x"}, None, LOOPBACK, 5):
            pass

    for module in (http, client):
        monkeypatch.setattr(module, "may_go_plain", lambda *_: False)
    with Server() as server, closing(client.Client(server.url, "token", None, print)) as submitting:
        with pytest.raises(RemoteError, match="unencrypted"):
            asyncio.run(get(server.url))
        with pytest.raises(InputError, match="unencrypted"):
            submitting.report("id")
        assert server.connections == 0


def test_an_integration_over_plain_http_is_refused_at_once(service):
    response = service.api.post("/integrations", json=REPOSITORY | {"base_url": "http://git.example.com"})
    assert (response.status_code, "unencrypted" in response.json()["detail"]) == (422, True)


def test_each_integration_of_a_repository_has_its_own_status_name(service):
    projects = ["vision", "vision", "vision", "speech"]
    for name in projects:
        service.make_project(name)
    made = [service.api.post("/integrations", json=REPOSITORY | {"project": each}).json() for each in projects]
    assert [each["label"] for each in made] == ["", "vision", "vision 2", "speech"]


def test_a_log_gets_the_admin_token_only_when_it_is_made(tmp_path):
    def sign_in_line():
        command = [*OPBLAME, "serve", "--no-worker", "--port=0", f"--data={tmp_path}"]
        server = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
        try:
            return next(line for line in server.stdout if line.startswith("Sign in"))
        finally:
            kill_tree(server)

    first, second = sign_in_line(), sign_in_line()
    token = (tmp_path / "token").read_text().strip()
    assert (token in first, token in second) == (True, False)


def test_a_form_acts_once_among_processes_and_leaves_no_secret(service):
    """The second store shares only the database, as another API process does."""
    acted = []

    def act():
        acted.append(time.sleep(0.2))
        return "opb_private"

    settings = service.store.settings.model_copy(update={"files_url": None})
    with closing(Store(settings)) as other, ThreadPoolExecutor() as pool:
        with pytest.raises(ZeroDivisionError):
            forms.once(other, "key", lambda: 1 / 0)
        answers = list(pool.map(lambda store: forms.once(store, "key", act), [service.store, other]))
    assert (answers, len(acted)) == (["opb_private"] * 2, 1)
    with service.store.database.read() as session:
        assert "opb_private" not in repr(session.execute(text("SELECT * FROM sent_forms")).one())
