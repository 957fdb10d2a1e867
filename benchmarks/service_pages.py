"""How fast pages answer over a long history: `python -m benchmarks.service_pages`. Exits 1 on a missed target.

It uses SQLite, or the PostgreSQL database whose URL is given, and needs 3 GB of disk and Chromium.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from playwright.sync_api import Page, sync_playwright
from sqlalchemy import exists, select, text

from benchmarks.service_history import deep_report, fill
from benchmarks.service_load import TOKEN, serving
from opblame.service.dashboard.rendering import COOKIE
from opblame.store.core import Store
from opblame.store.runs import steps as run_steps
from opblame.store.runs.tables import Run, model_id
from opblame.store.settings import read_settings
from opblame.store.tables import Base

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


@dataclass(frozen=True)
class Bench:
    store: Store
    client: httpx.Client
    page: Page

    def loads(self, label: str, path: str) -> bool:
        seconds = []
        for _ in range(9):
            began = time.perf_counter()
            self.page.goto(str(self.client.base_url.join(path)))
            seconds.append(time.perf_counter() - began)
        median = statistics.median(seconds)
        print(f"{label} loads in Chromium in {median:.2f} s (median of 9; at worst {max(seconds):.2f} s)")
        return median <= RUN_SECONDS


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


def deep_run(bench: Bench) -> bool:
    """The second run has the first as its baseline, so its page reads both reports."""
    report, runs = deep_report(NODES), []
    for seed in range(2):
        fields = {"target": "torch-cuda", "seed": seed, "branch": "main", "default_branch": "main"}
        run = bench.client.post("/api/v1/runs", files={"model": ("deep.onnx", b"never opened")}, data=fields).json()
        with bench.store.database.write() as session:
            run_steps.finish(session, session.get_one(Run, run["id"]), report, "")
        runs.append(run["id"])
    is_quick = bench.loads(f"A run of {NODES:,} nodes", f"/runs/{runs[-1]}")
    assert bench.page.locator(".finding").count()
    for run_id in runs:
        bench.client.delete(f"/api/v1/runs/{run_id}").raise_for_status()
    return is_quick


@contextmanager
def filled(description: str | None, table: type[Base], fill: Callable[[Store], None]) -> Iterator[Bench]:
    """A server on the database that the command line names, which is filled unless `table` has rows already."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("database_url", nargs="?", help="of a database that is empty, or that these benchmarks filled")
    parser.add_argument("--data", type=Path, help="a data folder to keep, so that the next run need not fill it")
    parser.add_argument("--fill-only", action="store_true")
    given = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("OPBLAME_")]:
        del os.environ[name]
    os.environ.update(settings := {"OPBLAME_DATABASE_URL": given.database_url} if given.database_url else {})
    with ExitStack() as stack:
        data = given.data or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        store = stack.enter_context(closing(Store(read_settings(data))))
        with store.database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            if not connection.scalar(select(exists().select_from(table))):
                fill(store)
                if not store.database.file:  # What autovacuum would have done over the year.
                    connection.execute(text("VACUUM ANALYZE"))
        if given.fill_only:
            sys.exit()
        _, api = stack.enter_context(serving(data, **settings))
        url = str(api.base_url.copy_with(path=""))
        chromium = stack.enter_context(sync_playwright()).chromium.launch(executable_path=shutil.which("chromium"))
        page = chromium.new_page()
        page.goto(f"{url}/sign-in#{TOKEN}")
        page.wait_for_url(f"{url}/")
        cookies = {COOKIE: page.context.cookies()[0]["value"]}
        client = stack.enter_context(httpx.Client(base_url=url, headers=api.headers, cookies=cookies, timeout=60))
        yield Bench(store, client, page)


def main() -> int:
    with filled(__doc__, Run, lambda store: fill(store, RUNS)) as bench:
        return 0 if all([lists(bench.client, LISTS), deep_run(bench)]) else 1


if __name__ == "__main__":
    sys.exit(main())
