"""The service as an operator runs it: real processes, set up by their environment."""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import psutil

from tests.service.backing import free_ports
from tests.service.waiting import wait_for

TOKEN = "admin-token-of-the-tests"
OPBLAME = [sys.executable, "-m", "opblame"]


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


class Deployment(ExitStack):
    def __init__(self, folder, backing):
        super().__init__()
        self.folder, self.data, self.log = folder, folder / "data", folder / "log"
        self.backing = backing
        [self.port] = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("OPBLAME_", "AWS_"))},
            "OPBLAME_DATA": str(self.data),
            "OPBLAME_TOKEN": TOKEN,
            "OPBLAME_LOG_FORMAT": "json",
            "CUDA_VISIBLE_DEVICES": "",
            **backing,
        }
        self.api = self.enter_context(httpx.Client(base_url=f"{self.url}/api/v1", headers=bearer(TOKEN), timeout=60))
        self.callback(lambda: self.log.exists() and print(self.log.read_text()[-10_000:]))

    def start(self, command, **settings):
        environment = self.environment | {f"OPBLAME_{name.upper()}": str(value) for name, value in settings.items()}
        with self.log.open("a") as log:
            process = psutil.Popen(command, env=environment, cwd=self.folder, stdout=subprocess.DEVNULL, stderr=log)
        self.callback(kill_tree, process)
        return process

    def serve(self, *flags, through=(), **settings):
        process = self.start([*through, *OPBLAME, "serve", f"--port={self.port}", *flags], **settings)

        def answers():
            assert process.poll() is None, "the server ended"
            with suppress(httpx.TransportError):
                return self.api.get(f"{self.url}/readyz").is_success

        wait_for(answers, "the server")
        return process

    def worker(self, **settings):
        return self.start([*OPBLAME, "worker"], **settings)

    def command(self, *arguments, **environment):
        return subprocess.run(
            [*OPBLAME, *map(str, arguments)],
            env=self.environment | {"OPBLAME_SERVER": self.url} | environment,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )

    def upload(self, model, **fields):
        """Start a run, on ONNX Runtime unless told otherwise, and return its id."""
        files = {"model": (model.name, model.read_bytes())}
        response = self.api.post("/runs", files=files, data={"target": "onnxruntime"} | fields)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def run(self, run_id):
        return self.api.get(f"/runs/{run_id}").raise_for_status().json()

    def ended(self, run_id):
        return wait_for(lambda: (run := self.run(run_id))["finished_at"] and run, "the run to end", pause=0.1)

    def report(self, run_id):
        run = self.ended(run_id)
        assert run["status"] == "done", run["error"]
        return self.api.get(f"/runs/{run_id}/report").raise_for_status().json()

    def workers(self):
        return self.api.get("/workers").raise_for_status().json()


def job_of(worker):
    """The process that carries out the worker's run or part, if it has one."""
    for process in worker.children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[3:4] in (["opblame.workers.sandboxed.run"], ["opblame.workers.sandboxed.sweep_part"]):
                return process
    return None


def freeze_job(*workers):
    """Wait for one of the workers to start a job, and pause it. So a run lasts as long as a test needs, at no cost."""
    worker, job = wait_for(lambda: next(((w, job) for w in workers if (job := job_of(w))), None), "a job", pause=0.02)
    job.suspend()
    return worker, job


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def kill_tree(process):
    if process.poll() is None:
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
