"""How fast the support matrix answers: `python -m benchmarks.service_support`. Exits 1 on a missed target.

It uses SQLite, or the PostgreSQL database whose URL is given, and needs Chromium.
"""

import sys
from random import Random

from sqlalchemy import select

from benchmarks.service_pages import filled, lists
from opblame.store.core import Store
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


def main() -> int:
    with filled(__doc__, SweepPart, fill) as bench:
        met = [lists(bench.client, PAGES), bench.loads("The matrix", "/support")]
        assert bench.page.locator(".totals td").count() == sum(map(len, VERSIONS.values()))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
