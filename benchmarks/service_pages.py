"""How fast pages answer over a long history: `python -m benchmarks.service_pages`. Exits 1 on a missed target.

It uses SQLite, or the empty PostgreSQL database whose URL is given, and needs 3 GB of disk and Chromium.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx
from playwright.sync_api import Page, sync_playwright
from sqlalchemy import text

from benchmarks.service_history import deep_report, fill
from benchmarks.service_load import TOKEN, serving
from opblame.service.dashboard.rendering import COOKIE
from opblame.store.core import Store
from opblame.store.runs import steps as run_steps
from opblame.store.runs.tables import Run, model_id
from opblame.store.settings import read_settings

RUNS, NODES = 100_000, 10_000
ROUNDS = 40
LIST_SECONDS, RUN_SECONDS = 0.2, 1
PEER = "/api/v1/workers"
"""A request that checks the token and reads next to nothing."""
LISTS = [
    "/",
    "/?days=0",
    "/?days=90&branch=main",
    "/?project=project-3&stage=execute",
    "/?branch=change-7-9",
    "/op?op=Op0",
    "/op?op=Op0&days=0&project=project-3&stage=convert&page=5",
    "/op?op=Op0&days=0&branch=none-such",
    "/runs",
    "/runs?page=200",
    "/runs?project=project-3&status=done&branch=main",
    "/runs?verdict=pass",
    "/runs?name=model-7.onnx",
    "/runs?name=model",
    "/runs?name=del-12",
    "/runs?name=abcdef1",
    "/models",
    "/models?project=project-3&result=fail&name=3",
    f"/models/{model_id('project-7', None, 'model-7.onnx')}",
    "/workers",
    "/api/v1/models",
    "/api/v1/waivers",
    "/api/v1/ops",
    "/api/v1/ops?days=90&branch=main",
    "/api/v1/ops?project=project-3&stage=execute&days=7",
    "/api/v1/runs",
    "/api/v1/findings",
    "/api/v1/findings?op=Op0&target=tensorrt",
]


def lists(client: httpx.Client, paths: list[str]) -> bool:
    """In turns, so that all meet the same load."""
    seconds: dict[str, list[float]] = {path: [] for path in [PEER, *paths]}
    for _ in range(ROUNDS):
        for path, taken in seconds.items():
            taken.append(client.get(path).raise_for_status().elapsed.total_seconds())
    p95 = {path: statistics.quantiles(taken, n=20)[-1] for path, taken in seconds.items()}
    for path, slow in p95.items():
        median = statistics.median(seconds[path])
        print(f"p95 {slow * 1000:4.0f} ms, median {median * 1000:4.0f} ms, {slow / p95[PEER]:4.1f} x the peer  {path}")
    return max(p95.values()) <= LIST_SECONDS


def deep_run(store: Store, api: httpx.Client, page: Page, url: str) -> bool:
    """The second run has the first as its baseline, so its page reads both reports."""
    report = deep_report(NODES)
    for seed in range(2):
        fields = {"target": "torch-cuda", "seed": seed, "branch": "main", "default_branch": "main"}
        run_id = api.post("/runs", files={"model": ("deep.onnx", b"never opened")}, data=fields).json()["id"]
        with store.database.write() as session:
            run_steps.finish(session, session.get_one(Run, run_id), report, "")
    seconds = []
    for _ in range(9):
        began = time.perf_counter()
        page.goto(f"{url}/runs/{run_id}")
        seconds.append(time.perf_counter() - began)
    assert page.locator(".finding").count()
    median = statistics.median(seconds)
    print(f"A run of {NODES:,} nodes loads in Chromium in {median:.2f} s (median of 9; at worst {max(seconds):.2f} s)")
    return median <= RUN_SECONDS


def measure(data: Path, settings: dict[str, str]) -> bool:
    with (
        closing(Store(read_settings(data))) as store,
        serving(data, **settings) as (_, api),
        sync_playwright() as playwright,
    ):
        url = str(api.base_url.copy_with(path=""))
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"{url}/sign-in#{TOKEN}")
        page.wait_for_url(f"{url}/")
        cookies = {COOKIE: page.context.cookies()[0]["value"]}
        with httpx.Client(base_url=url, headers=api.headers, cookies=cookies, timeout=60) as client:
            return all([lists(client, LISTS), deep_run(store, api, page, url)])


def prepare(data: Path) -> None:
    with closing(Store(read_settings(data))) as store:
        fill(store, RUNS)
        if not store.database.file:  # What autovacuum would have done over the year.
            with store.database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
                connection.execute(text("VACUUM ANALYZE"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database_url", nargs="?")
    url = parser.parse_args().database_url
    for name in [name for name in os.environ if name.startswith("OPBLAME_")]:
        del os.environ[name]
    os.environ.update(settings := {"OPBLAME_DATABASE_URL": url} if url else {})
    with tempfile.TemporaryDirectory() as name:
        prepare(Path(name))
        return 0 if measure(Path(name), settings) else 1


if __name__ == "__main__":
    sys.exit(main())
