"""Adds reports to the running totals."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import case
from sqlalchemy.orm import Session

from opblame.converters import specs
from opblame.store.runs.tables import Run, model_id
from opblame.store.stats.tables import ANY, CHECKED, DayTally, ModelTally, TraitTally, VersionTally
from opblame.store.tables import Base, insert_into, key_text
from opblame.verifier.schema.fingerprints import OPERAND
from opblame.verifier.schema.options import base_of
from opblame.verifier.schema.report import ONNX, Report

TYPES, SHAPES = "(types)", "(shapes)"
"""The facets that are not attributes."""
ATTRIBUTE = re.compile(r" (\w+)=")
ERROR, WARNING, PASS = range(3)
RESULTS = {"guilty": ERROR, "disputed": WARNING, "agrees": PASS, "downstream": PASS}
"""A node downstream of a fault was checked on right inputs, and agreed."""
EXPORTERS = ("torch", "onnxscript", "paddle")
"""The packages that decide the results of the export to ONNX."""

Key = tuple[Any, ...]
Reports = Iterator[tuple[Run, Report]]


@dataclass(frozen=True)
class Contribution:
    """What a report adds. Each key holds an op and a target."""

    findings: Counter[tuple[str, str, str, str]]
    """By stage and severity."""
    worst: dict[tuple[str, str], int]
    traits: dict[tuple[str, str, str, str], list[int]]
    """By facet and value, the nodes with each result."""
    versions: dict[str, str]
    """By target alone."""


def contribution_of(report: Report) -> Contribution:
    found = Contribution(Counter(), {}, defaultdict(lambda: [0, 0, 0]), {})
    rows = [row for row in report.ops if row.status in RESULTS]
    alike = Counter((row.op, row.target, row.status, f"{row.signature} {row.arguments}".rstrip()) for row in rows)
    for (op, target, status, signature), nodes in alike.items():
        pair = key_text(op), key_text(target)
        found.worst[pair] = min(found.worst.get(pair, PASS), RESULTS[status])
        for facet, value in _traits(signature).items():
            found.traits[*pair, key_text(facet), key_text(value)][RESULTS[status]] += nodes
    for finding in report.findings:
        for pair in {(key_text(op), key_text(finding.target)) for op in finding.ops}:
            found.findings.update((stage, finding.severity, *pair) for stage in (ANY, finding.stage))
            found.worst[pair] = min(found.worst.get(pair, PASS), ERROR if finding.severity == "error" else WARNING)
    for target in {target for _, target in found.worst}:
        found.versions[target] = key_text(_version(report, target))
    return found


def _version(report: Report, target: str) -> str:
    if target != ONNX and (own := next((each.version for each in report.targets if each.name == target), "")):
        return f"{base_of(target)} {own}"
    modules = EXPORTERS if target == ONNX else specs.declared(target).needs or (base_of(target),)
    packages = (*modules, *(module.replace("_", "-") for module in modules))
    # The versions of the targets' toolchains are listed too, as `torch@NAME`.
    theirs = {"@" + each.name.partition("@")[2] for each in report.targets if each.name != target} - {"@"}
    used = {name: text for name, text in report.environment.items() if not name.endswith(tuple(theirs))}
    return ", ".join(f"{base_of(name)} {text}" for name, text in used.items() if name.startswith(packages))


class Tallies:
    """Additions that are yet to be written. Keys and counts are in the order of their table's columns."""

    def __init__(self) -> None:
        self._counts: dict[type[Base], dict[Key, list[int]]] = {
            table: {} for table in (ModelTally, DayTally, TraitTally, VersionTally)
        }
        self._seen: dict[Key, tuple[datetime, datetime]] = {}

    def add(self, run: Run, report: Contribution) -> None:
        model, moment = model_id(run.project, run.repository, run.name), run.created_at
        day, scope = moment.date(), (run.precision, run.project)
        checked = dict.fromkeys(((ANY, CHECKED, *pair) for pair in report.worst), 0)
        for branch in {ANY, run.branch or ANY}:
            for (stage, outcome, op, target), findings in (checked | report.findings).items():
                key = branch, stage, outcome, op, target, *scope, model
                self._count(ModelTally, key, [1, findings])
                first, last = self._seen.get(key, (moment, moment))
                self._seen[key] = min(first, moment), max(last, moment)
                if findings:
                    self._count(DayTally, (branch, stage, outcome, day, op, target, *scope), [1, findings])
        for (op, target, facet, value), nodes in report.traits.items():
            self._count(TraitTally, (op, target, *scope, facet, value), nodes)
        for (op, target), worst in report.worst.items():
            if version := report.versions[target]:
                runs = [int(result == worst) for result in (ERROR, WARNING, PASS)]
                self._count(VersionTally, (op, target, *scope, model, version), runs)

    def rows(self) -> Iterator[tuple[type[Base], list[Key]]]:
        """Sorted, so that transactions lock rows in the same order and can't deadlock."""
        for table, counts in self._counts.items():
            yield table, [(*key, *counts[key], *self._seen.get(key, ())) for key in sorted(counts)]

    def write(self, session: Session) -> None:
        for table, rows in self.rows():
            statement, columns = insert_into(session, table), table.__table__.columns
            merged = {old.name: _merge(old, statement.excluded[old.name]) for old in columns if not old.primary_key}
            upsert = statement.on_conflict_do_update(index_elements=list(table.__table__.primary_key), set_=merged)
            if rows:
                session.connection().execute(upsert, [dict(zip(columns.keys(), row, strict=True)) for row in rows])

    def _count(self, table: type[Base], key: Key, more: list[int]) -> None:
        counts = self._counts[table]
        counts[key] = [a + b for a, b in zip(counts[key], more, strict=True)] if key in counts else more


def take_back(session: Session, run: Run, report: Report, oldest_first: Reports, newest_first: Reports) -> None:
    """Undo what a run added. Where it was the first or last to be seen, the model's other runs say which now is."""
    tallies = Tallies()
    tallies.add(run, contribution_of(report))
    stale: dict[str, dict[Key, Base]] = {"first_seen": {}, "last_seen": {}}
    for table, counts in tallies._counts.items():
        names = [column.name for column in table.__table__.columns if not column.primary_key]
        for key in sorted(counts):
            if not (row := session.get(table, key, with_for_update=True, populate_existing=True)):
                continue
            left = {name: max(0, getattr(row, name) - count) for name, count in zip(names, counts[key], strict=False)}
            for name, count in left.items():
                setattr(row, name, count)
            if not any(left.values()):
                session.delete(row)
                continue
            for end, rows in stale.items():
                rows.update({key: row} if getattr(row, end, None) == run.created_at else {})
    for (end, rows), others in zip(stale.items(), (oldest_first, newest_first), strict=True):
        while rows and (other := next(others, None)):
            theirs = Tallies()
            theirs.add(other[0], contribution_of(other[1]))
            for key in rows.keys() & theirs._seen.keys():
                setattr(rows.pop(key), end, other[0].created_at)
    session.flush()


def _merge(old: Any, new: Any) -> Any:
    if old.name == "first_seen":
        return case((new < old, new), else_=old)
    return case((new > old, new), else_=old) if old.name == "last_seen" else old + new


def _traits(signature: str) -> dict[str, str]:
    """Takes apart the likes of `(float32[1,3], const int64[2]) axis=1 pads=[0, 1]`."""
    if not signature:
        return {}
    inputs, _, attributes = signature.partition(")")
    operands, (_, *pieces) = OPERAND.findall(inputs), ATTRIBUTE.split(attributes)
    return dict(zip(pieces[::2], pieces[1::2], strict=True)) | {
        TYPES: ", ".join(dtype for dtype, _ in operands),
        SHAPES: " ".join(f"[{dims}]" for _, dims in operands),
    }
