"""Workers that are killed, paused and stopped, and runs that are cancelled or pass a limit."""

import signal
import sqlite3
import sys

import psutil
import pytest

from opblame.store.settings import Settings
from opblame.verifier.schema.errors import InputError
from opblame.workers.machine import why_unusable
from opblame.workers.sandbox.confinement import make_sandbox
from opblame.workers.sandbox.supervise import new_job_folder, supervise
from opblame.workers.slot import take_slot
from tests import models
from tests.service.deployment import OPBLAME, Deployment, freeze_job, is_gone, job_of
from tests.service.waiting import HUNG_SECONDS, wait_for

TIMEOUT = {"OPBLAME_WORKER_TIMEOUT_SECONDS": "5"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory, new_backing):
    with Deployment(tmp_path_factory.mktemp("workers"), new_backing() | TIMEOUT) as deployment:
        deployment.started = []
        deployment.serve("--no-worker")
        yield deployment


@pytest.fixture
def live_workers(shared):
    """Gives the live workers, at least so many. Starting one is slow, so survivors pass from test to test."""

    def at_least(count):
        workers = [worker for worker in shared.started if worker.poll() is None]
        shared.started = [*workers, *(shared.worker() for _ in range(count - len(workers)))]
        wait_for(lambda: len(shared.workers()) == len(shared.started), "the workers")
        return shared.started

    return at_least


@pytest.fixture
def start(shared, tmp_path, request):
    """Starts runs that reuse no other's report."""
    content = models.healthy(tmp_path).read_bytes()

    def started(name=request.node.name):
        (path := tmp_path / f"{name}.onnx").write_bytes(content)
        return shared.upload(path)

    return started


@pytest.mark.slow
def test_cancelling_kills_the_job_and_frees_the_worker(shared, live_workers, start):
    workers, run_id = live_workers(1), start()
    _, job = freeze_job(*workers)
    assert shared.run(run_id)["status"] == "running"
    shared.api.post(f"/runs/{run_id}/cancel").raise_for_status()
    wait_for(lambda: is_gone(job), "the job to be killed")
    again = shared.api.post(f"/runs/{run_id}/rerun").json()["id"]
    assert shared.report(again)["verdict"] == "pass"
    assert shared.run(run_id)["status"] == "cancelled"


@pytest.mark.slow
def test_a_killed_workers_run_is_taken_over(shared, live_workers, start):
    workers, run_id = live_workers(2), start()
    worker, job = freeze_job(*workers)
    worker.kill()
    assert shared.report(run_id)["verdict"] == "pass"
    assert is_gone(job)


@pytest.mark.slow
def test_sigterm_finishes_the_run_in_hand_and_takes_no_other(shared, live_workers, start):
    for spare in live_workers(1)[1:]:
        spare.terminate()
        spare.wait(HUNG_SECONDS)
    [worker], first = live_workers(1), start()
    _, job = freeze_job(worker)
    second = start("second")
    worker.terminate()
    wait_for(lambda: shared.workers()[0]["draining"], "the worker to drain")
    job.resume()
    assert worker.wait(HUNG_SECONDS) == 0
    assert (shared.run(first)["verdict"], shared.run(second)["status"], shared.workers()) == ("pass", "queued", [])
    shared.api.post(f"/runs/{second}/cancel")


@pytest.mark.slow
def test_a_worker_says_when_it_makes_a_database_of_its_own(tmp_path):
    with Deployment(tmp_path, {}) as deployment:
        deployment.worker()
        wait_for(lambda: "Made a new, empty database" in deployment.log.read_text(), "the warning")


@pytest.mark.slow
def test_a_drain_that_takes_too_long_hands_the_run_back(deployment, tmp_path):
    deployment.serve("--no-worker")
    worker, run_id = deployment.worker(drain_seconds=1), deployment.upload(models.healthy(tmp_path))
    freeze_job(worker)
    worker.terminate()
    assert (worker.wait(HUNG_SECONDS), deployment.run(run_id)["status"]) == (0, "queued")
    deployment.worker()
    assert deployment.report(run_id)["verdict"] == "pass"


@pytest.mark.slow
def test_a_paused_worker_that_wakes_adds_no_second_report(shared, live_workers, start):
    workers, run_id = live_workers(2), start()
    worker, job = freeze_job(*workers)
    pause_outside_a_transaction(worker, shared)
    run = shared.ended(run_id)
    job.resume()
    wait_for(lambda: is_gone(job), "the first job to finish")
    worker.resume()
    wait_for(lambda: len(shared.workers()) == len(workers) and not list(shared.data.glob("work/*/*")), "it to wake")
    assert run["verdict"] == "pass"
    assert shared.run(run_id) == run


def pause_outside_a_transaction(worker, deployment):
    """On SQLite, a process that is paused in mid-write stops all other writers."""
    with sqlite3.connect(deployment.data / "opblame.db", timeout=60) as connection:
        connection.execute("BEGIN IMMEDIATE")
        worker.suspend()
        wait_for(lambda: worker.status() == psutil.STATUS_STOPPED, "the worker to stop")


@pytest.mark.slow
def test_a_run_that_keeps_killing_its_worker_ends_as_an_error(shared, live_workers, start):
    workers, run_id = list(live_workers(4)), start()
    for _ in range(3):
        worker, _ = freeze_job(*workers)
        worker.kill()
        workers.remove(worker)
    run = shared.ended(run_id)
    assert (run["status"], run["error"][:25]) == ("error", "Gave up after 3 attempts.")
    assert not any(map(job_of, workers))


@pytest.mark.slow
def test_with_the_default_settings_a_run_is_taken_over_within_a_minute(deployment, tmp_path):
    deployment.serve("--no-worker")
    workers = [deployment.worker(), deployment.worker()]
    wait_for(lambda: len(deployment.workers()) == 2, "the workers")
    run_id = deployment.upload(models.healthy(tmp_path))
    worker, _ = freeze_job(*workers)
    started = deployment.run(run_id)["started_at"]
    worker.kill()
    wait_for(lambda: deployment.run(run_id)["started_at"] != started, "the take-over", seconds=60, pause=0.5)
    assert deployment.report(run_id)["verdict"] == "pass"


@pytest.mark.slow
def test_submit_rides_out_a_restart_and_cancels_on_ctrl_c(deployment, tmp_path):
    def submit(*flags):
        known = len(deployment.api.get("/runs").json())
        process = deployment.start([*OPBLAME, "submit", str(model), f"--server={deployment.url}", *flags])
        wait_for(lambda: len(deployment.api.get("/runs").json()) > known, "the run")
        return process

    model, server = models.healthy(tmp_path), deployment.serve("--no-worker")
    patient, interrupted = submit("--target=onnxruntime"), submit("--target=tensorrt")
    wait_for(lambda: "Waiting for a GPU worker" in deployment.log.read_text(), "submit to say what it waits for")
    interrupted.send_signal(signal.SIGINT)
    assert (interrupted.wait(HUNG_SECONDS), deployment.api.get("/runs").json()[0]["status"]) == (130, "cancelled")
    server.kill()
    server.wait(HUNG_SECONDS)
    deployment.serve()
    assert patient.wait(HUNG_SECONDS) == 0


@pytest.mark.parametrize(
    ("setting", "limit", "code"),
    [
        ("run_seconds", 0.3, ""),
        ("run_memory_bytes", "50MB", "hoard = b'x' * 10**8"),
        ("run_disk_bytes", "1MB", "open('hoard', 'wb').write(bytes(10**7))"),
    ],
)
def test_a_job_is_stopped_at_its_limit(tmp_path, setting, limit, code):
    usable = (kind for kind in ("bubblewrap", "landlock") if not why_unusable(make_sandbox(kind), Settings(), tmp_path))
    sandbox = make_sandbox(next(usable, "none"))
    command = [sys.executable, "-c", f"{code}\nimport time; time.sleep(120)", str(tmp_path)]
    with new_job_folder(tmp_path) as job_folder, pytest.raises(InputError, match=f"OPBLAME_{setting.upper()}"):
        supervise(command, job_folder, sandbox, Settings(**{setting: limit}))
    assert not [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == command]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_no_two_workers_hold_one_gpu(tmp_path, monkeypatch):
    gpus = [f"GPU-{psutil.Process().pid}-{number}" for number in range(2)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(gpus))
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with take_slot(tmp_path, "a") as first:
        with take_slot(elsewhere, "b") as second, take_slot(tmp_path, "c") as third:
            assert [first.gpu, second.gpu, third.gpu] == [*gpus, None]
        with take_slot(tmp_path, "d") as successor:
            assert successor.gpu == gpus[1]
