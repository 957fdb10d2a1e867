"""Messages to a project's endpoints."""

import json
from datetime import timedelta
from threading import Event

import pytest
from sqlalchemy import update
from standardwebhooks.webhooks import Webhook

from opblame.store import upkeep
from opblame.store.tables import now
from opblame.store.webhooks import deliveries
from opblame.store.webhooks.tables import Delivery
from opblame.workers.webhooks.deliveries import DeliveryJob
from tests.integrations.loops import WebhookLoops
from tests.integrations.server import Reply, Server
from tests.service.in_process import report_of
from tests.service.waiting import HUNG_SECONDS, wait_for


@pytest.fixture
def listener():
    with Server() as listener:
        yield listener


@pytest.fixture
def loops(service, configure, tmp_path):
    configure(private_networks="127.0.0.0/8")
    return WebhookLoops(service, tmp_path)


@pytest.fixture
def endpoint(service, listener):
    return service.api.post("/endpoints", json={"url": f"{listener.url}/hook?key=hidden"}).raise_for_status().json()


def test_a_finished_run_is_announced_with_a_valid_signature(service, loops, listener, endpoint, configure):
    configure(public_url="https://opblame.test")
    run = service.start()
    service.finish(service.start(project="other"), report_of())
    loops.work()
    assert not listener.calls
    service.finish(run, report_of(("norm", "Gelu")))
    loops.work()

    [call] = listener.calls
    message = Webhook(endpoint["secret"]).verify(call.body, dict(call.headers))
    assert (call.path, call.query, message["type"]) == ("/hook", {"key": "hidden"}, "run.finished")
    assert (message["data"]["verdict"], message["data"]["findings"][0]["ops"]) == ("fail", ["Gelu"])
    assert message["data"]["url"] == f"https://opblame.test/runs/{run['id']}"
    delivery = loops.only("/deliveries")
    assert (delivery["id"], delivery["status"]) == (call.headers["webhook-id"], "delivered")
    shown = service.api.get("/endpoints").text
    assert "hidden" not in shown
    assert endpoint["secret"] not in shown


def test_reused_and_cancelled_runs_are_announced_too(service, loops, listener, endpoint):
    service.announce()
    service.finish(service.start(), report_of())
    assert service.start()["reused_from"]
    service.api.post(f"/runs/{service.start(b'other')['id']}/cancel")
    loops.work()
    assert [json.loads(call.body)["data"]["status"] for call in listener.calls] == ["done", "done", "cancelled"]


def test_failures_are_retried_ever_later_and_can_be_redelivered(service, loops, listener, endpoint):
    pauses = deliveries.PAUSES
    listener.mishaps += [("/", Reply(500, b"private"))] * (len(pauses) + 1)
    service.finish(service.start(), report_of())
    for pause in pauses:
        loops.work()
        assert pause - 60 < loops.skip_pause() <= pause * 1.1
    loops.work()
    delivery = loops.only("/deliveries?status=failed")
    assert [attempt["response"] for attempt in delivery["attempts"]] == [500] * 10
    assert "private" not in str(delivery)

    assert service.api.post(f"/deliveries/{delivery['id']}/redeliver").status_code == 202
    loops.work()
    assert len(loops.only("/deliveries?status=delivered")["attempts"]) == 11
    assert len({(call.headers["webhook-id"], call.body) for call in listener.calls}) == 1


def test_a_redirect_is_a_failure_and_retry_after_is_kept_to(service, loops, listener, endpoint):
    listener.mishaps.append(("/", Reply(307, headers={"Location": "/elsewhere", "Retry-After": 1000})))
    service.api.post(f"/endpoints/{endpoint['id']}/ping")
    loops.work()
    assert [json.loads(call.body)["type"] for call in listener.calls] == ["ping"]
    assert loops.skip_pause() > 900


def test_410_disables_the_endpoint(service, loops, listener, endpoint):
    listener.mishaps.append(("/", Reply(410)))
    for content in (b"a", b"b"):
        service.finish(service.start(content), report_of())
    loops.work()
    service.finish(service.start(), report_of())
    assert (len(listener.calls), service.count(Delivery), loops.only("/endpoints")["enabled"]) == (1, 2, False)
    redeliver = f"/deliveries/{service.api.get('/deliveries?status=failed').json()[0]['id']}/redeliver"
    assert service.api.post(redeliver).status_code == 409
    service.api.patch(f"/endpoints/{endpoint['id']}", json={"enabled": True})
    service.api.post(redeliver)
    loops.work()
    assert loops.only("/deliveries?status=delivered")


def test_a_private_address_is_refused_by_default(service, listener, endpoint, tmp_path):
    loops = WebhookLoops(service, tmp_path)
    service.finish(service.start(), report_of())
    loops.work()
    assert "private address" in loops.only("/deliveries?status=failed")["attempts"][0]["error"]
    assert listener.connections == 0


def test_a_task_with_no_job_gets_one_and_the_old_jobs_word_is_dropped(service, loops, listener, endpoint):
    service.finish(service.start(), report_of())
    lost = loops.next_due(Delivery)
    with service.store.database.write() as session:
        session.execute(update(Delivery).values(lease=None))
    upkeep.queue_lost_tasks(service.store)
    assert not DeliveryJob(loops.context, lost.id, lost.lease).settle(pytest.fail)
    loops.work()
    assert len(listener.calls) == 1


@pytest.mark.slow
def test_a_receiver_that_hangs_holds_up_no_other_project(deployment, listener):
    deployment.serve(private_networks="127.0.0.1")
    released = Event()
    with Server() as hanging:
        hanging.answer = lambda _: released.wait(HUNG_SECONDS) and Reply(200)
        listener.mishaps.append(("/", Reply(500)))
        for project, server, pings in [("slow", hanging, 20), ("quick", listener, 1)]:
            deployment.api.post("/tokens", json={"project": project, "name": "ci", "scope": "read"}).raise_for_status()
            endpoint = deployment.api.post("/endpoints", json={"url": server.url, "project": project}).json()
            for _ in range(pings):
                deployment.api.post(f"/endpoints/{endpoint['id']}/ping")
        wait_for(lambda: len(listener.calls) == 2, "the other project's message, and its delayed second try")
        assert len(hanging.calls) < 20
        released.set()


def test_old_deliveries_go_unless_they_are_still_owed(service, loops, listener, endpoint):
    listener.mishaps.append(("/", Reply(500)))
    for _ in range(2):
        service.api.post(f"/endpoints/{endpoint['id']}/ping")
    loops.work()
    with service.store.database.write() as session:
        session.execute(update(Delivery).values(created_at=now() - timedelta(days=31)))
    upkeep.tidy(service.store)
    assert loops.only("/deliveries")["status"] == "pending"
    assert service.api.delete(f"/endpoints/{endpoint['id']}").status_code == 204
    assert service.count(Delivery) == 0
