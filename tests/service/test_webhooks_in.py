"""From a provider's event to its commit status. The test plays the verifier, except in the last two."""

import json
import logging
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from threading import Event

import pytest

from opblame.integrations.providers import PROVIDERS
from opblame.store import upkeep
from opblame.store.runs import steps as run_steps
from opblame.store.runs import tables as run_tables
from opblame.store.runs.tables import Run
from opblame.store.tables import now
from opblame.store.webhooks import checks
from opblame.store.webhooks.tables import Check, Integration
from opblame.workers.sandboxed import inventory
from opblame.workers.webhooks import artifacts
from tests import models
from tests.integrations.loops import WebhookLoops
from tests.integrations.server import Reply, Server
from tests.integrations.stand_ins import API_TOKEN, COMMIT, connect, standing_in, zipped
from tests.service.in_process import report_of
from tests.service.test_models import waive
from tests.service.waiting import HUNG_SECONDS, wait_for

only_github = pytest.mark.parametrize("remote", ["github"], indirect=True)
only_gitlab = pytest.mark.parametrize("remote", ["gitlab"], indirect=True)
BLAME = report_of(("norm", "LayerNormalization"))


@pytest.fixture(params=["github", "gitlab"])
def remote(request):
    with standing_in(request.param) as remote:
        yield remote


@pytest.fixture
def loops(service, configure, tmp_path, monkeypatch):
    """Artifacts are opened in this process, which spares a Python's start for each."""
    configure(private_networks="127.0.0.1")
    monkeypatch.setattr(
        artifacts, "supervise", lambda words, job_folder, *_: inventory.main(job_folder, words[-2], int(words[-1]))
    )
    return WebhookLoops(service, tmp_path)


def verify(loops, *reports):
    loops.work()
    for run, report in zip(loops.service.api.get("/checks").json()[0]["runs"], reports, strict=True):
        loops.service.finish(run, report)
    loops.work()


def test_a_fault_is_named_in_the_status(service, loops, remote, caplog):
    caplog.set_level(logging.DEBUG, "opblame")
    integration, send = connect(service.api, remote)
    remote.add("coverage", {"index.html": b""})
    remote.add("models", {"a.onnx": b"a", "b.pt2": b"b", "b.inputs.npz": b"i"})
    send(branch="faster")
    assert not remote.calls
    verify(loops, report_of(), BLAME)

    run = service.row(loops.only("/checks")["runs"][1])
    assert remote.states == ["pending", remote.failure]
    assert remote.statuses[1]["description"] == "LayerNormalization at norm fails in b.pt2 (onnxruntime execute)."
    assert remote.statuses[1]["target_url"] == f"http://testserver/runs/{run.id}"
    assert (run.commit, run.branch, run.pull_request, run.needs) == (COMMIT, "faster", 12, ["onnxruntime", "pt2"])
    shown = repr([vars(record) for record in caplog.records]) + service.api.get("/integrations").text
    assert API_TOKEN not in shown
    assert integration["secret"] not in shown


def test_two_integrations_of_a_repository_post_under_two_names(service, loops, remote):
    remote.add("models", {"a.onnx": b"a"})
    for _ in range(2):
        connect(service.api, remote)[1]()
    loops.work()
    first, second = sorted(status.get("context") or status["name"] for status in remote.statuses)
    assert second == f"{first} [default]"


def test_an_unsigned_event_changes_nothing(service, loops, remote):
    integration, _ = connect(service.api, remote)
    body = json.dumps(remote.event()).encode()
    for headers in ({}, remote.headers(body, "whsec_b3RoZXI="), remote.headers(body + b" ", integration["secret"])):
        assert service.api.post(integration["url"], content=body, headers=headers).status_code == 401
    assert service.api.post(integration["url"], content=bytes(26 * 2**20)).status_code == 413
    signed_junk = service.api.post(
        integration["url"], content=b"[", headers=remote.headers(b"[", integration["secret"])
    )
    assert signed_junk.status_code == 422
    assert service.count(Check) == 0


def test_repeats_are_dropped(service, loops, remote):
    _, send = connect(service.api, remote)
    remote.add("models", {"a.onnx": b"a"})
    with ThreadPoolExecutor(4) as pool:
        receipts = list(pool.map(lambda _: send(), range(4)))
    assert sorted(receipt["detail"] for receipt in receipts) == ["Accepted."] + ["Already received."] * 3
    verify(loops, BLAME)
    assert send()["detail"] == "Already received."  # As GitLab sends when our status ends its pipeline again.
    loops.work()
    assert (remote.states, service.count(Run)) == (["pending", remote.failure], 1)


def test_a_pipeline_that_is_run_again_is_checked_again(service, loops, remote):
    _, send = connect(service.api, remote)
    remote.add("models", {"a.onnx": b"a"})
    send()
    verify(loops, BLAME)
    remote.add("models", {"a.onnx": b"mended"})
    send(attempt=2)
    verify(loops, report_of())
    assert remote.states == ["pending", remote.failure, "pending", "success"]


def test_an_earlier_attempt_cannot_write_over_a_later(service, loops, remote):
    _, send = connect(service.api, remote)
    remote.add("models", {"a.onnx": b"a"})
    first = send()["check"]
    loops.work()
    [slow] = loops.only("/checks")["runs"]
    remote.add("models", {"a.onnx": b"broken"})
    send(attempt=2)
    verify(loops, BLAME)
    assert service.get(slow)["status"] == "cancelled"
    assert service.api.post(f"/checks/{first}/retry").status_code == 409
    loops.work()
    assert remote.states[-1] == remote.failure


@pytest.mark.parametrize(
    ("settings", "event", "reason"),
    [
        ({}, {"fork": True}, "fork"),
        ({}, {"succeeded": False}, "did not succeed"),
        ({}, {"finished": False}, "not the end"),
        ({}, {"repository": "acme/secret"}, "is for acme/vision"),
        ({"workflows": "Release, Nightly*"}, {}, "does not match"),
    ],
)
def test_what_is_ignored_says_why(service, loops, remote, settings, event, reason):
    _, send = connect(service.api, remote, **settings)
    assert reason in send(**event)["detail"]
    loops.work()
    assert not remote.calls


def test_a_fork_is_checked_once_allowed_and_is_no_baseline(service, loops, remote):
    integration, send = connect(service.api, remote, workflows="release, export")
    remote.add("models", {"a.onnx": b"a"})
    send(fork=True)
    service.api.patch(f"/integrations/{integration['id']}", json={"allow_forks": True}).raise_for_status()
    send(fork=True)
    verify(loops, report_of())
    assert remote.states == ["pending", "success"]
    assert not service.row(loops.only("/checks")["runs"][0]).on_default_branch


@only_github
def test_a_success_owns_up_to_inputs_that_it_did_not_use(service, loops, remote):
    remote.add("models", {"a.onnx": b"a", "b.onnx": b"b", "inputs.npz": b"i"})
    check = connect(service.api, remote)[1]()["check"]
    verify(loops, report_of(), report_of())
    assert remote.statuses[1]["description"] == "All 2 models pass. Some files were not used."
    assert remote.statuses[1]["target_url"] == f"http://testserver/webhooks/checks/{check}"


@only_github
def test_no_model_is_an_error(service, loops, remote):
    _, send = connect(service.api, remote, artifacts="cov*")
    remote.add("coverage", {"index.html": b""})
    remote.add("models", {"a.onnx": b"a"})
    send()
    verify(loops)
    assert (loops.only("/checks")["posted"], remote.statuses[1]["description"][:8]) == ("error", "No model")


def test_no_model_may_go_unremarked_unless_a_status_is_waiting(service, loops, remote):
    _, send = connect(service.api, remote, require_model=False)
    send()
    loops.work()
    assert (remote.states, loops.only("/checks")["status"]) == ([], "done")
    remote.add("models", {"a.onnx": b"a"})
    send(attempt=2)
    loops.work()
    assert remote.states == ["pending"]
    remote.add("models", {"nothing.txt": b""})
    send(attempt=3)
    loops.work()
    assert remote.states[-1] in ("error", "failed")


@pytest.mark.parametrize(
    ("remote", "content", "expired", "cause"),
    [
        ("github", b"", True, "expired"),
        ("gitlab", b"", True, "expired"),
        ("github", {"../b.onnx": b"b"}, False, "leads out"),
        ("gitlab", bytes(2000), False, "limit"),
    ],
    ids=["expired-github", "expired-gitlab", "hostile", "large"],
    indirect=["remote"],
)
def test_an_artifact_that_was_left_out_rules_out_success(service, loops, remote, configure, content, expired, cause):
    configure(max_upload_bytes=2000)
    _, send = connect(service.api, remote)
    remote.add("good", {"a.onnx": b"a"})
    remote.add("bad", content, expired)
    send()
    verify(loops, report_of())
    assert loops.only("/checks")["posted"] == "error"
    assert "Artifact bad: " in remote.statuses[1]["description"]
    assert cause in remote.statuses[1]["description"]


@only_github
@pytest.mark.parametrize("end", ["incomplete", "error", "cancelled"])
def test_a_run_with_no_pass_rules_out_success(service, loops, remote, end):
    _, send = connect(service.api, remote)
    remote.add("one", {"model.onnx": b"a"})
    remote.add("two", {"model.onnx": b"b"})
    send()
    loops.work()
    good, other = loops.only("/checks")["runs"]
    service.finish(good, report_of())
    loops.work()
    assert remote.states == ["pending"]
    if end == "incomplete":
        service.finish(other, report_of(verdict="incomplete"))
    elif end == "cancelled":
        service.api.post(f"/runs/{other['id']}/cancel")
    else:
        with service.store.database.write() as session:
            run_steps.fail(session.get_one(Run, other["id"]), "It is damaged.")
    loops.work()
    assert remote.states == ["pending", "error"]
    assert remote.statuses[1]["description"].startswith("two/model.onnx was not verified.")


@only_github
@pytest.mark.parametrize("forged", ["link", "name", "role"])
def test_what_the_sandbox_leaves_is_not_trusted(service, loops, remote, monkeypatch, tmp_path, forged):
    def taken_over(command, job_folder, *_):
        (tmp_path / "private").write_text("the worker's own")
        (job_folder.results / "0").symlink_to(tmp_path / "private")
        (job_folder.results / "1").write_text("model")
        part = {"role": "model", "name": "a.onnx", "number": 1}
        part |= {"link": {"number": 0}, "name": {"name": "../a.onnx"}, "role": {"role": "inputs"}}[forged]
        job_folder.report.write_text(json.dumps({"models": [{"path": "a.onnx", "parts": [part]}]}))

    monkeypatch.setattr(artifacts, "supervise", taken_over)
    _, send = connect(service.api, remote)
    remote.add("models", b"")
    send()
    verify(loops)
    assert (remote.states, service.objects()) == (["pending", "error"], [])


@only_github
def test_a_rate_limit_is_waited_out_at_each_step(service, loops, remote):
    _, send = connect(service.api, remote)
    remote.add("models", {"a.onnx": b"a"})
    limit = Reply(429, headers={"Retry-After": 1000})
    remote.mishaps += [("/statuses/", limit), ("/1/", limit)]
    send()
    for _ in range(2):
        loops.work()
        assert "rate limit" in loops.only("/checks")["message"]
        assert loops.skip_pause() > 900
    remote.mishaps.append(("/statuses/", limit))
    verify(loops, report_of())
    assert loops.skip_pause() > 900
    loops.work()
    assert remote.states == ["pending", "success"]


@only_github
def test_a_long_outage_of_the_artifacts_ends_the_status(service, loops, remote):
    _, send = connect(service.api, remote)
    remote.mishaps += [("/artifacts", Reply(503))] * 100
    send()
    for _ in range(len(checks.PAUSES) + 1):
        loops.skip_pause()
        loops.work()
    assert remote.states == ["pending", "error"]
    assert "503" in remote.statuses[1]["description"]


@only_github
def test_a_full_queue_delays_all_of_a_checks_runs(service, loops, remote, configure):
    configure(max_queued_runs=1)
    _, send = connect(service.api, remote)
    remote.add("models", {"a.onnx": b"a", "b.onnx": b"b"})
    send()
    loops.work()
    assert "queue is full" in loops.only("/checks")["message"]
    assert service.count(Run) == 0


@only_github
def test_a_bad_token_is_named_and_can_be_replaced(service, loops, remote):
    integration, send = connect(service.api, remote, token="revoked")
    remote.add("models", {"a.onnx": b"a"})
    check = send()["check"]
    loops.work()
    assert "401" in loops.only("/checks?status=failed")["message"]
    service.api.patch(f"/integrations/{integration['id']}", json={"token": f" {API_TOKEN}\r\n"}).raise_for_status()
    assert service.api.post(f"/checks/{check}/retry").status_code == 202
    verify(loops, report_of())
    assert remote.states == ["pending", "success"]


@only_github
def test_a_private_provider_is_refused_unless_allowed(service, loops, remote, configure):
    configure(private_networks="")
    connect(service.api, remote)[1]()
    loops.work()
    assert "OPBLAME_PRIVATE_NETWORKS" in loops.only("/checks")["message"]
    assert remote.connections == 0


WAIVER = (
    '[[models]]\npath = "build/a.onnx"\nname = "net"\n[[waivers]]\nmodel = "net"\nnodes = "norm"\nreason = "Reported"'
)


@only_github
@pytest.mark.parametrize(("fork", "state"), [(False, "success"), (True, "failure")])
def test_an_artifacts_waivers_count_unless_it_is_a_forks(service, loops, remote, fork, state):
    remote.add("models", {"a.onnx": b"a", "opblame.toml": WAIVER})
    connect(service.api, remote, allow_forks=True)[1](fork=fork)
    verify(loops, BLAME)
    assert remote.states == ["pending", state]
    assert fork or remote.statuses[1]["description"] == "a.onnx passes, with 1 waived error."


def test_a_waiver_that_is_made_or_withdrawn_changes_the_status(service, loops, remote):
    remote.add("models", {"a.onnx": b"a"})
    connect(service.api, remote)[1]()
    verify(loops, BLAME)
    waiver = waive(service, loops.only("/runs")).json()
    loops.work()
    service.api.delete(f"/waivers/{waiver['id']}")
    loops.work()
    assert remote.states == ["pending", remote.failure, "success", remote.failure]


@pytest.mark.parametrize("place", ["artifact", "server", "beyond the latest"])
def test_a_success_ends_with_its_waiver(service, loops, remote, monkeypatch, place):
    last_day = now().date() + timedelta(days=60)
    files = {"opblame.toml": WAIVER + f"\nexpires = {last_day}\n"} if place == "artifact" else {}
    remote.add("models", {"a.onnx": b"a", **files})
    connect(service.api, remote)[1]()
    verify(loops, BLAME)
    if place != "artifact":
        waive(service, loops.only("/runs"), expires=str(last_day if place == "server" else date.max))
        loops.work()
    if place == "beyond the latest":
        monkeypatch.setattr(checks, "MOST_REPORTED_AGAIN", 0)
        waive(service, loops.only("/runs"), expires=str(last_day))
    posted = remote.states
    for days, more in [(60, []), (61, [remote.failure]), (61, [remote.failure])]:
        for module in (checks, upkeep, run_tables):
            monkeypatch.setattr(module, "now", lambda days=days: now() + timedelta(days=days))
        upkeep.tidy(service.store)
        loops.work()
        assert (posted[-1], remote.states) == ("success", posted + more)


@only_github
@pytest.mark.parametrize(("report", "last"), [(BLAME, "error"), (report_of(), "success")])
def test_deleting_a_run_takes_back_a_success_only_if_it_rests_on_waivers(service, loops, remote, report, last):
    remote.add("models", {"a.onnx": b"a", "opblame.toml": WAIVER})
    connect(service.api, remote)[1]()
    verify(loops, report)
    service.api.delete(f"/runs/{loops.only('/runs')['id']}").raise_for_status()
    loops.work()
    assert (remote.states[1], remote.states[-1]) == ("success", last)


@only_github
@pytest.mark.parametrize("cause", ["deleted.", "disabled.", "did not succeed.", "a.onnx was deleted."])
def test_a_check_that_is_cut_short_ends_its_status_and_its_runs(service, loops, remote, cause):
    integration, send = connect(service.api, remote)
    remote.add("models", {"a.onnx": b"a"})
    send()
    loops.work()
    assert "a.onnx: Waiting for a worker" in loops.only("/checks")["progress"]
    run, path = loops.only("/runs"), f"/integrations/{integration['id']}"
    {
        "deleted.": lambda: service.api.delete(path),
        "disabled.": lambda: service.api.patch(path, json={"enabled": False}),
        "did not succeed.": lambda: send(attempt=2, succeeded=False),
        "a.onnx was deleted.": lambda: service.api.delete(f"/runs/{run['id']}"),
    }[cause]()
    loops.work()
    assert (remote.states, remote.statuses[1]["description"].endswith(cause)) == (["pending", "error"], True)
    assert {each["status"] for each in service.api.get("/runs").json()} <= {"cancelled"}
    assert service.count(Integration) == (cause != "deleted.")


@only_github
def test_checking_again_keeps_the_earlier_result_until_there_is_a_new_one(service, loops, remote):
    stored = remote.add("models", {"a.onnx": b"a"})
    path = f"/checks/{connect(service.api, remote)[1]()['check']}"
    verify(loops, BLAME)
    earlier, stored.expired = loops.only("/checks"), True
    assert service.api.post(f"{path}/retry").json()["message"] == earlier["message"]
    loops.work()
    check, stored.expired = loops.only("/checks"), False
    assert (check["runs"], "earlier result stands" in check["notes"][0]) == (earlier["runs"], True)
    service.api.post(f"{path}/retry")
    verify(loops, report_of())
    assert remote.states == ["pending", "failure", "success"]


@only_gitlab
def test_a_pipeline_that_rests_at_a_manual_job_is_checked(service, loops, remote):
    _, send = connect(service.api, remote)
    assert "not the end" in send(status="manual")["detail"]
    remote.add("models", {"a.onnx": b"a"})
    send(status="manual")
    verify(loops, report_of())
    assert (remote.states, send()["detail"]) == (["pending", "success"], "Already received.")


@only_gitlab
def test_pipelines_that_stay_out_of_a_branchs_status_get_none(service, loops, remote):
    _, send = connect(service.api, remote)
    sources = """webide parent_pipeline ondemand_dast_scan ondemand_dast_validation security_orchestration_policy
        container_registry_push duo_workflow pipeline_execution_policy_schedule dependency_management_security_update"""
    assert [send(source=source)["check"] for source in sources.split()] == [None] * 9


@only_gitlab
def test_neither_a_failed_trigger_job_nor_a_yaml_error_is_a_success(service, loops, remote):
    remote.add("models", {"a.onnx": b"a"})
    remote.bridges = [{"id": 50, "name": "downstream", "status": "failed"}]
    connect(service.api, remote)[1](status="failed")
    loops.work()
    assert (remote.states, loops.only("/checks")["message"]) == ([], "The pipeline did not succeed.")
    body = json.dumps(remote.event(status="failed") | {"builds": []}).encode()
    assert PROVIDERS["gitlab"].read_event({"x-gitlab-event": "Pipeline Hook"}, body).succeeded is False


@only_gitlab
@pytest.mark.parametrize("lint", ["success", "failed"])
def test_a_merge_requests_status_is_pending_before_its_pipeline_ends(service, loops, remote, lint):
    _, send = connect(service.api, remote)

    def run_jobs(outcome):
        remote.lint = "running"
        assert send(finished=False)["check"] is None  # Nothing merges the default branch.
        assert [send(finished=False, branch="side")["detail"] for _ in range(2)] == ["Accepted.", "Already received."]
        loops.work()
        assert remote.states[-1] == "pending"
        remote.lint = outcome
        loops.skip_pause()
        loops.work()

    remote.add("models", {"a.onnx": b"a"})
    run_jobs(lint)
    if lint == "failed":
        assert remote.states == ["pending", "failed"]
        run_jobs("success")
    service.finish(loops.only("/runs"), report_of())
    loops.work()
    assert (remote.states[-1], send(branch="side")["detail"]) == ("success", "Already received.")
    run_jobs("success")  # A job with no artifacts is run again.
    assert (remote.states[-2:], service.count(Run)) == (["pending", "success"], 1)


@pytest.mark.slow
def test_a_signed_webhook_ends_in_a_failing_status_that_names_the_op(deployment, tmp_path):
    """With real processes, the real sandbox and ONNX Runtime, for both providers."""
    deployment.serve(private_networks="127.0.0.1")
    files = {path.name: path.read_bytes() for path in models.faulty_pair(tmp_path)}
    with standing_in("github") as github, standing_in("gitlab") as gitlab, Server() as listener:
        secrets = [deployment.api.post("/endpoints", json={"url": listener.url}).json()["secret"], API_TOKEN]
        for remote in (github, gitlab):
            remote.add("export", files)
            integration, send = connect(deployment.api, remote)
            secrets.append(integration["secret"])
            send()
        wait_for(lambda: len(github.statuses) == len(gitlab.statuses) == len(listener.calls) == 2, "the statuses")
    for remote in (github, gitlab):
        assert remote.states == ["pending", remote.failure]
        assert remote.statuses[1]["description"].startswith("Softmax at softmax fails in healthy.onnx")
        run_id = remote.statuses[1]["target_url"].removeprefix(f"{deployment.url}/runs/")
        assert deployment.report(run_id)["verdict"] == "fail"
    assert (github.statuses[1]["context"], gitlab.statuses[1]["name"]) == ("opblame / export.yml (push)", "opblame")
    assert json.loads(listener.calls[0].body)["data"]["findings"][0]["ops"] == ["Softmax"]
    assert not [secret for secret in secrets if secret in deployment.log.read_text()]


@pytest.mark.slow
@only_github
def test_a_download_outlasts_a_killed_and_a_stopped_worker(deployment, remote, tmp_path):
    settings = {"private_networks": "127.0.0.1", "worker_timeout_seconds": 4}
    deployment.serve("--no-worker")
    remote.add("export", zipped({"model.onnx": models.healthy(tmp_path).read_bytes()}))
    released = Event()
    remote.storage.mishaps += [("/", Reply(200, lambda _: released.wait(HUNG_SECONDS)))] * 2
    connect(deployment.api, remote)[1]()
    for count, number in enumerate([signal.SIGKILL, signal.SIGINT], 1):
        worker = deployment.worker(**settings)
        wait_for(lambda count=count: len(remote.storage.calls) == count, "the download to start")
        worker.send_signal(number)
        assert worker.wait(HUNG_SECONDS) == (-signal.SIGKILL if number == signal.SIGKILL else 0)
    released.set()
    deployment.worker(**settings)
    wait_for(lambda: len(remote.statuses) == 2, "the final status")
    assert remote.states == ["pending", "success"]
    assert len(deployment.api.get("/runs").json()) == 1
