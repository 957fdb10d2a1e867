"""What the service costs, on SQLite and a folder: `python -m benchmarks.service_load`. Exits 1 on a missed target."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from examples.models import classifier

OPBLAME = [sys.executable, "-m", "opblame"]
TOKEN = "benchmark"
UPLOAD_BYTES = 2 * 1024**3
ROUNDS = 9
CLIENTS, RUNS_PER_CLIENT = 50, 10


@contextmanager
def serving(data: Path, **settings: str) -> Iterator[tuple[psutil.Process, httpx.Client]]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPBLAME_")}
    with subprocess.Popen(
        [*OPBLAME, "serve", "--port=0", f"--data={data}"],
        env=environment | settings | {"OPBLAME_TOKEN": TOKEN},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as server:
        assert server.stdout
        try:
            url, headers = server.stdout.readline().split()[-1], {"Authorization": f"Bearer {TOKEN}"}
            with httpx.Client(base_url=f"{url}/api/v1", headers=headers, timeout=600) as api:
                while not api.get("/workers").json():
                    time.sleep(0.2)
                yield psutil.Process(server.pid), api
        finally:
            server.terminate()


def start(api: httpx.Client, model: Path, target: str = "onnxruntime", seed: int = 0) -> httpx.Response:
    with model.open("rb") as file:
        return api.post("/runs", files={"model": file}, data={"target": target, "seed": seed})


def latency(api: httpx.Client, model: Path) -> bool:
    """In turns, so that both meet the same load. Each round has its own seed, so no report is reused."""
    local, served = [], []
    for seed in range(ROUNDS):
        began = time.perf_counter()
        command = [*OPBLAME, "verify", str(model), "--target=onnxruntime", f"--seed={seed}"]
        subprocess.run(command, capture_output=True, check=True)
        local.append(time.perf_counter() - began)

        began = time.perf_counter()
        run = start(api, model, seed=seed).json()
        while not run["finished_at"]:
            time.sleep(0.1)
            run = api.get(f"/runs/{run['id']}").json()
        served.append(time.perf_counter() - began)
        assert (run["verdict"], run["reused_from"]) == ("pass", None), run
    here, there = statistics.median(local), statistics.median(served)
    print(f"Upload to verdict: {there:.2f} s, {there / here:.2f} times the {here:.2f} s of `opblame verify`")
    return there - here <= 1


def upload_memory(server: psutil.Process, api: httpx.Client, folder: Path) -> bool:
    with (large := folder / "large.onnx").open("wb") as file:
        file.truncate(UPLOAD_BYTES)
    before = server.memory_info().rss
    start(api, large, target="torch-cuda").raise_for_status()
    status = Path(f"/proc/{server.pid}/status").read_text(encoding="ascii")
    added = int(status.partition("VmHWM:")[2].split()[0]) * 1024 - before
    print(f"A 2 GiB upload: {added / 1e6:.0f} MB more at the API's peak, {added / UPLOAD_BYTES:.3f} times its size")
    return added < 100e6


def crowd(api: httpx.Client, model: Path) -> bool:
    def client(number: int) -> list[int]:
        statuses = []
        for turn in range(RUNS_PER_CLIENT):
            started = start(api, model, seed=ROUNDS + number * RUNS_PER_CLIENT + turn)
            run = f"/runs/{started.json().get('id')}"
            answers = [started, api.get(run), api.get("/runs"), api.get("/ops"), api.post(f"{run}/cancel")]
            statuses += [answer.status_code for answer in answers]
        return statuses

    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as threads:
        counts = Counter(status for statuses in threads.map(client, range(CLIENTS)) for status in statuses)
    print(f"{CLIENTS} clients at once: statuses {dict(counts)} in {time.perf_counter() - began:.0f} s")
    return max(counts) < 500


def main() -> int:
    with tempfile.TemporaryDirectory() as name, serving(Path(name) / "data") as (server, api):
        model = classifier(Path(name))
        met = [latency(api, model), upload_memory(server, api, Path(name)), crowd(api, model)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
