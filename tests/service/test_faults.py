"""Nothing is lost, doubled or half stored, whatever breaks."""

import os
import random
import shutil
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psycopg
import pytest

from tests import models
from tests.service.backing import Postgres
from tests.service.deployment import Deployment, freeze_job, job_of
from tests.service.waiting import wait_for

pytestmark = pytest.mark.slow

RUNS = 200
RUNS_PER_FAULT = 10
FAULTS = ["worker", "api", "worker", "database"]


def test_every_accepted_run_gets_exactly_one_report(tmp_path, s3):
    chance, model = random.Random(5), models.healthy(tmp_path).read_bytes()
    with Postgres() as postgres:
        backing = postgres.new_database() | s3.new_prefix() | {"OPBLAME_WORKER_TIMEOUT_SECONDS": "10"}

        def rows(query):
            with psycopg.connect(backing["OPBLAME_DATABASE_URL"]) as connection:
                return connection.execute(query).fetchall()

        def wait_until_ended(count):
            query = "SELECT count(finished_at) FROM runs"
            wait_for(lambda: rows(query)[0][0] >= count, f"{count} runs to end", seconds=600, pause=0.5)

        with Deployment(tmp_path, backing) as service, ThreadPoolExecutor(4) as clients:

            def send(seed):
                def accepted():
                    form = {"files": {"model": ("m.onnx", model)}, "data": {"target": "onnxruntime", "seed": seed}}
                    with suppress(httpx.TransportError):
                        response = service.api.post("/runs", **form, headers={"Idempotency-Key": str(seed)})
                        assert response.status_code in (202, 503), response.text
                        return response.json().get("id")

                return wait_for(accepted, "the run to be accepted", pause=0.2)

            def start_worker(number):  # With a data folder of its own, as on another machine.
                return service.worker(data=tmp_path / f"worker-{number}")

            server, workers = service.serve("--no-worker"), [start_worker(number) for number in range(3)]
            sent = []
            for batch in range(RUNS // RUNS_PER_FAULT):
                wait_until_ended(len(sent) - RUNS_PER_FAULT)
                sent += [clients.submit(send, len(sent) + number) for number in range(RUNS_PER_FAULT)]
                time.sleep(chance.uniform(0, 0.3))  # So that the fault meets uploads and jobs at any stage.
                fault = FAULTS[batch % len(FAULTS)]
                if fault == "api":
                    server.kill()
                    server.wait()
                    server = service.serve("--no-worker")
                elif fault == "database":
                    postgres.crash()
                    time.sleep(chance.uniform(0, 12))
                    postgres.start()
                else:
                    victim = wait_for(lambda: next(filter(job_of, chance.sample(workers, 3)), None), "a busy worker")
                    # A third loss would rightly end a run as an error.
                    if rows("SELECT id FROM runs WHERE finished_at IS NULL AND failed_attempts > 1"):
                        continue
                    victim.kill()
                    workers[workers.index(victim)] = start_worker(3 + batch)

            accepted = [run.result() for run in sent]
            wait_until_ended(RUNS)
            assert Counter(rows("SELECT status, verdict, error, reused_from FROM runs")) == {
                ("done", "pass", None, None): RUNS
            }
            assert sorted(rows("SELECT run_id FROM reports")) == sorted((run_id,) for run_id in set(accepted))
            assert [service.report(run_id)["seed"] for run_id in accepted] == list(range(RUNS))
            op_rows = len(service.report(accepted[0])["ops"])
            assert rows("SELECT DISTINCT count(*) FROM op_results GROUP BY run_id") == [(op_rows,)]
            [(taken_over,)] = rows("SELECT count(*) FROM runs WHERE failed_attempts > 0")
            assert taken_over > 0
            assert [worker.poll() for worker in workers] == [None] * 3


def test_a_full_disk_gives_a_clear_error_and_no_half_stored_run(tmp_path):
    private_mounts = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private_mounts, "true"], check=False).returncode:
        pytest.skip("needs unshare and user namespaces, to mount a small disk")
    model = models.healthy(tmp_path)
    with Deployment(tmp_path, {}) as service:
        service.data.mkdir()
        mount = ["sh", "-c", 'mount -t tmpfs -o size=64m tmpfs "$OPBLAME_DATA" && exec "$@"', "sh"]
        server = service.serve(through=[*private_mounts, *mount])
        wait_for(service.workers, "the worker")
        disk = Path(f"/proc/{server.pid}/root{service.data}")

        def fill():
            with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
                while True:
                    filler.write(bytes(2**20))

        def assert_refused(content):
            response = service.api.post("/runs", files={"model": ("model.onnx", content)})
            assert (response.status_code, "disk is full" in response.text) == (507, True)

        assert_refused(os.urandom(80 * 2**20))
        assert service.api.get("/runs").json() == []
        assert [path for path in (disk / "files").rglob("*") if path.is_file()] == []

        run_id = service.upload(model)
        _, job = freeze_job(server)
        fill()
        assert_refused(model.read_bytes())
        wait_for(lambda: not job.is_running(), "the worker to stop the job")
        (disk / "filler").unlink()
        assert "disk is full" in service.ended(run_id)["error"]
        assert [run["id"] for run in service.api.get("/runs").json()] == [run_id]
        assert service.report(service.upload(model))["verdict"] == "pass"
