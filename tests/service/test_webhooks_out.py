"""Messages to a project's endpoints."""

import json
from datetime import timedelta

import pytest
from sqlalchemy import update
from standardwebhooks.webhooks import Webhook

from opblame.store import upkeep
from opblame.store.tables import now
from opblame.store.webhooks import deliveries, tasks
from opblame.store.webhooks.tables import Delivery
from opblame.workers.webhooks.deliveries import DeliveryLoop
from tests.integrations.loops import Hooks
from tests.integrations.server import Reply, Server
from tests.service.desk import report_of


@pytest.fixture
def listener():
    with Server() as listener:
        yield listener


@pytest.fixture
def hooks(desk, configure, tmp_path):
    configure(private_networks="127.0.0.0/8")
    return Hooks(desk, tmp_path)


@pytest.fixture
def endpoint(desk, listener):
    return desk.api.post("/endpoints", json={"url": f"{listener.url}/hook?key=hidden"}).raise_for_status().json()


def test_a_finished_run_is_announced_with_a_valid_signature(desk, hooks, listener, endpoint, configure):
    configure(public_url="https://opblame.test")
    run = desk.start()
    desk.finish(desk.start(project="other"), report_of())
    hooks.work()
    assert not listener.calls
    desk.finish(run, report_of(("norm", "Gelu")))
    hooks.work()

    [call] = listener.calls
    message = Webhook(endpoint["secret"]).verify(call.body, dict(call.headers))
    assert (call.path, call.query, message["type"]) == ("/hook", {"key": "hidden"}, "run.finished")
    assert (message["data"]["verdict"], message["data"]["findings"][0]["ops"]) == ("fail", ["Gelu"])
    assert message["data"]["url"] == f"https://opblame.test/runs/{run['id']}"
    delivery = hooks.only("/deliveries")
    assert (delivery["id"], delivery["status"]) == (call.headers["webhook-id"], "delivered")
    shown = desk.api.get("/endpoints").text
    assert "hidden" not in shown
    assert endpoint["secret"] not in shown


def test_reused_and_cancelled_runs_are_announced_too(desk, hooks, listener, endpoint):
    desk.announce()
    desk.finish(desk.start(), report_of())
    assert desk.start()["reused_from"]
    desk.api.post(f"/runs/{desk.start(b'other')['id']}/cancel")
    hooks.work()
    assert [json.loads(call.body)["data"]["status"] for call in listener.calls] == ["done", "done", "cancelled"]


def test_failures_are_retried_ever_later_and_can_be_redelivered(desk, hooks, listener, endpoint):
    pauses = deliveries.PAUSES
    listener.mishaps += [("/", Reply(500, b"private"))] * (len(pauses) + 1)
    desk.finish(desk.start(), report_of())
    for pause in pauses:
        hooks.work()
        assert pause - 60 < hooks.skip_pause() <= pause * 1.1
    hooks.work()
    delivery = hooks.only("/deliveries?status=failed")
    assert [attempt["response"] for attempt in delivery["attempts"]] == [500] * 10
    assert "private" not in str(delivery)

    assert desk.api.post(f"/deliveries/{delivery['id']}/redeliver").status_code == 202
    hooks.work()
    assert len(hooks.only("/deliveries?status=delivered")["attempts"]) == 11
    assert len({(call.headers["webhook-id"], call.body) for call in listener.calls}) == 1


def test_a_redirect_is_a_failure_and_retry_after_is_kept_to(desk, hooks, listener, endpoint):
    listener.mishaps.append(("/", Reply(307, headers={"Location": "/elsewhere", "Retry-After": 1000})))
    desk.api.post(f"/endpoints/{endpoint['id']}/ping")
    hooks.work()
    assert [json.loads(call.body)["type"] for call in listener.calls] == ["ping"]
    assert hooks.skip_pause() > 900


def test_410_disables_the_endpoint(desk, hooks, listener, endpoint):
    listener.mishaps.append(("/", Reply(410)))
    for content in (b"a", b"b"):
        desk.finish(desk.start(content), report_of())
    hooks.work()
    desk.finish(desk.start(), report_of())
    assert (len(listener.calls), desk.count(Delivery), hooks.only("/endpoints")["enabled"]) == (1, 2, False)
    redeliver = f"/deliveries/{desk.api.get('/deliveries?status=failed').json()[0]['id']}/redeliver"
    assert desk.api.post(redeliver).status_code == 409
    desk.api.patch(f"/endpoints/{endpoint['id']}", json={"enabled": True})
    desk.api.post(redeliver)
    hooks.work()
    assert hooks.only("/deliveries?status=delivered")


def test_a_private_address_is_refused_by_default(desk, listener, endpoint, tmp_path):
    hooks = Hooks(desk, tmp_path)
    desk.finish(desk.start(), report_of())
    hooks.work()
    assert "private address" in hooks.only("/deliveries?status=failed")["attempts"][0]["error"]
    assert listener.connections == 0


def test_a_dead_workers_delivery_comes_due_again_and_its_late_word_is_dropped(desk, hooks, listener, endpoint):
    desk.finish(desk.start(), report_of())
    taken = tasks.take(desk.store, Delivery, DeliveryLoop.condition)
    hooks.work()
    assert not listener.calls
    hooks.skip_pause()
    hooks.work()
    assert len(listener.calls) == 1
    assert not DeliveryLoop(hooks.context).settle(taken, pytest.fail)


def test_old_deliveries_go_unless_they_are_still_owed(desk, hooks, listener, endpoint):
    listener.mishaps.append(("/", Reply(500)))
    for _ in range(2):
        desk.api.post(f"/endpoints/{endpoint['id']}/ping")
    hooks.work()
    with desk.store.database.write() as session:
        session.execute(update(Delivery).values(created_at=now() - timedelta(days=31)))
    upkeep.tidy(desk.store)
    assert hooks.only("/deliveries")["status"] == "pending"
    assert desk.api.delete(f"/endpoints/{endpoint['id']}").status_code == 204
    assert desk.count(Delivery) == 0
