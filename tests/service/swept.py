"""Plays the workers of a sweep on a service, with results that a test dictates."""

import asyncio
import io
import zipfile

from sqlalchemy import select

from opblame.store.sweeps import steps as sweep_steps
from opblame.store.sweeps.tables import SweepPart
from opblame.verifier.schema.sweep import CaseResult, SweepReport, SweptTarget
from tests.service.in_process import once


def start(service, *targets, client=None, **fields):
    body = {"targets": list(targets or ["onnxruntime"]), "suites": ["onnx"]} | fields
    if "project" in fields and not client:
        service.make_project(fields["project"])
    response = (client or service.api).post("/sweeps", json=body)
    assert response.status_code == 202, response.text
    return response.json()


def get(service, sweep, path=""):
    return service.api.get(f"/sweeps/{sweep['id']}{path}").raise_for_status().json()


def parts(service, sweep, **wanted):
    with service.store.database.read() as session:
        query = select(SweepPart).filter_by(sweep_id=sweep["id"], **wanted)
        return session.scalars(query.order_by(SweepPart.turn)).all()


def part_report(part, version, cases):
    """`cases` maps names such as `Gather/empty` to outcomes."""
    rows = [
        CaseResult(
            **{"case": name, "suite": "onnx", "op": name.rpartition("/")[0], "outcome": outcome},
            **{"target": part.target, "version": version, "detail": f"{name} is {outcome}"},
            reproducer=f"{part.target}-{name}".replace("/", "-") if outcome == "wrong" else "",
        )
        for name, outcome in cases.items()
    ]
    return SweepReport(parts=[part.number], targets=[SweptTarget(name=part.target, version=version)], cases=rows)


def finish(service, part, version="1.0", cases=None):
    report, content, byte_ranges = part_report(part, version, cases or {}), b"", {}
    for name in {case.reproducer for case in report.cases} - {""}:
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr(f"{name}/repro.py", part.id)
        byte_ranges[name] = range(len(content), len(content := content + packed.getvalue()))
    stored = (
        sweep_steps.Reproducers(asyncio.run(service.store.files.put(once(content))), byte_ranges) if content else None
    )
    with service.store.database.write() as session:
        sweep_steps.finish(session, session.get_one(SweepPart, part.id), report, stored)


def swept(service, target, version, cases, **fields):
    """A whole sweep, whose first part has all the cases."""
    sweep = start(service, target, ops=["Gather"], **fields)
    for part in parts(service, sweep):
        finish(service, part, version, cases if part.turn == 0 else {})
    return get(service, sweep)
