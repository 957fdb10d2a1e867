"""How fast the support matrix answers: `python -m benchmarks.service_support`. Exits 1 on a missed target.

It uses SQLite, or the empty PostgreSQL database whose URL is given, and needs Chromium.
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
from random import Random

import httpx
from playwright.sync_api import sync_playwright
from sqlalchemy import select, text

from benchmarks.service_load import TOKEN, serving
from benchmarks.service_pages import RUN_SECONDS, lists
from opblame.service.dashboard.rendering import COOKIE
from opblame.store.core import Store
from opblame.store.settings import read_settings
from opblame.store.sweeps import steps as sweep_steps
from opblame.store.sweeps.tables import SweepPart
from opblame.verifier.schema.sweep import CaseResult, Outcome, SweepOptions, SweepReport, SweptTarget, part_of

OPS, CASES_PER_OP, SWEEPS_PER_COLUMN = 250, 20, 2
VERSIONS = {
    "onnxruntime": ["1.20.1", "1.27.0", "1.32.0"],
    "openvino": ["2025.4.0", "2026.1.0", "2026.5.1"],
    "tensorrt": ["10.9.0", "10.16.0"],
    "tensorrt-network": ["1.5.0", "1.7.1"],
}
FAULTS: dict[Outcome, int] = {"refused": 10, "wrong": 4, "crashed": 1, "disputed": 1, "not_checked": 1}
PAGES = [
    "/support",
    "/support?outcome=changed",
    "/support?q=op1&suite=onnx",
    "/support/cases?op=Op7&column=2",
    "/support/changes",
    "/sweeps",
]


def cases(target: str, version: str, op: str) -> list[CaseResult]:
    """A third of the ops have faults, a few of which come and go with the version."""
    lasting, passing = Random(f"{target} {op}"), Random(f"{target} {op} {version}")
    rate, rows = lasting.choice([0, 0, 0.3]), []
    for number in range(CASES_PER_OP):
        [fault] = lasting.choices(list(FAULTS), list(FAULTS.values()))
        outcome = fault if (lasting.random() < rate) != (passing.random() < 0.003) else "right"
        detail = "" if outcome == "right" else f"{op} differs from the reference in 3 of 24 elements of y. " * 3
        place = {"target": target, "version": version, "op": op, "case": f"onnx/{op}/float32-variable-{number}"}
        rows.append(CaseResult(**place, suite="onnx", outcome=outcome, detail=detail))
    return rows


def fill(store: Store) -> None:
    for target, version in [(name, each) for name, all_ in VERSIONS.items() for each in all_] * SWEEPS_PER_COLUMN:
        with store.database.write() as session:
            sweep = sweep_steps.start(store, session, "default", SweepOptions(targets=[target], suites=["onnx"]))
            for part in session.scalars(select(SweepPart).filter_by(sweep_id=sweep.id)).all():
                ops = [op for number in range(OPS) if part_of("onnx", op := f"Op{number}") == part.number]
                rows = [row for op in ops for row in cases(target, version, op)]
                entry = SweptTarget(name=target, version=version)
                sweep_steps.finish(session, part, SweepReport(parts=[part.number], targets=[entry], cases=rows))
    if not store.database.file:  # What autovacuum would have done.
        with store.database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.execute(text("VACUUM ANALYZE"))


def measure(data: Path, settings: dict[str, str]) -> bool:
    with serving(data, **settings) as (_, api), sync_playwright() as playwright:
        url = str(api.base_url.copy_with(path=""))
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"{url}/sign-in#{TOKEN}")
        page.wait_for_url(f"{url}/")
        cookies = {COOKIE: page.context.cookies()[0]["value"]}
        with httpx.Client(base_url=url, headers=api.headers, cookies=cookies, timeout=60) as client:
            is_quick = lists(client, PAGES)
        seconds = []
        for _round in range(9):
            began = time.perf_counter()
            page.goto(f"{url}/support")
            seconds.append(time.perf_counter() - began)
        assert page.locator(".totals td").count() == sum(map(len, VERSIONS.values()))
        print(f"The matrix loads in Chromium in {statistics.median(seconds):.2f} s (median of 9)")
        return is_quick and statistics.median(seconds) <= RUN_SECONDS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database_url", nargs="?")
    url = parser.parse_args().database_url
    for name in [name for name in os.environ if name.startswith("OPBLAME_")]:
        del os.environ[name]
    os.environ.update(settings := {"OPBLAME_DATABASE_URL": url} if url else {})
    with tempfile.TemporaryDirectory() as name:
        with closing(Store(read_settings(Path(name)))) as store:
            fill(store)
        return 0 if measure(Path(name), settings) else 1


if __name__ == "__main__":
    sys.exit(main())
