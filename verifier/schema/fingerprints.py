"""Recognises a finding in a later run, though the model was retrained and exported again. Pure, and cheap to import.

A fingerprint holds the target, precision, stage and kind, and where each guilty node stands: its op, the types and
ranks of its operands, its modes, the ops that feed it, and which it is among the nodes that share all that. It holds
no name, size, weight or message. In doubt it changes, since a false "known" would let a new fault through a gate.

Fingerprints are stored in databases and in users' waivers, so a change to the recipe breaks both.
"""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opblame.verifier.schema.report import Finding, OpResult, Report

DIGITS = 12
OPERAND = re.compile(r"\b(\w+)\[([^][]*)]")
MODE = re.compile(r"(?<= )\w+=(?:-?\d+|[A-Za-z_]\w*)(?= |$)")
"""An attribute that is one integer or word. Fractions and lists may be learnt, or follow a size."""
PLUMBING = ("Constant", "Identity")
"""An exporter adds or drops these as the weights' values change."""


@dataclass(frozen=True)
class Comparison:
    new: "list[Finding]"
    """Of the report. An error that was only a warning in the baseline is new."""
    known: "list[Finding]"
    """Of the report."""
    fixed: "list[Finding]"
    """Of the baseline: gone, from a target that was fully checked at the same precision."""
    not_checked: "list[Finding]"
    """Of the baseline: absent, but the report can't show that they are gone."""


def compare(report: "Report", baseline: "Report") -> Comparison:
    before = {finding.fingerprint: finding.severity for finding in baseline.findings}
    now = {finding.fingerprint for finding in report.findings}
    same_precision = report.precision == baseline.precision
    checked = {target.name for target in report.targets if same_precision and not target.not_checked}
    probes = _probes(baseline) - _probes(report)
    comparison = Comparison([], [], [], [])
    for finding in report.findings:
        is_known = before.get(finding.fingerprint) in ("error", finding.severity)
        (comparison.known if is_known else comparison.new).append(finding)
    for finding in baseline.findings:
        if finding.fingerprint not in now:
            is_fixed = finding.target in checked and finding.sample not in probes
            (comparison.fixed if is_fixed else comparison.not_checked).append(finding)
    return comparison


def fingerprints(report: "Report") -> list[str]:
    """One for each finding, and no two alike."""
    places = _places(report.ops) if report.findings else {}
    probes = _probes(report)
    seen: Counter[str] = Counter()
    prints = []
    for finding in report.findings:
        if finding.sample in probes:
            # One finding gathers all nodes of an op that a probe upsets, and the weights decide which those are.
            where = ["probe", *sorted(set(finding.ops))]
        else:
            where = sorted(places.get(node, op) for node, op in zip(finding.paths, finding.ops, strict=False))
        where += [finding.requirement] if finding.requirement else []
        kind = "values" if finding.kind == "nan" else finding.kind  # The inputs decide between these two.
        key = json.dumps([finding.target, report.precision, finding.stage, kind, where])
        seen[key] += 1
        prints.append(hashlib.sha256(f"{key}{seen[key]}".encode()).hexdigest()[:DIGITS])
    return prints


def _probes(report: "Report") -> set[str]:
    return {sample.name for sample in report.samples if sample.origin == "probe"}


def _places(rows: "Iterable[OpResult]") -> dict[str, str]:
    """Describe each node without its name. One in a body stands where its holder does, and then where it does there."""
    bodies: defaultdict[tuple[str, str], dict[str, OpResult]] = defaultdict(dict)
    for row in rows:
        bodies[row.holder, row.path.removesuffix(row.node).removeprefix(row.holder)][row.path] = row
    places: dict[str, str] = {}
    for (holder, branch), nodes in bodies.items():
        places |= {path: places.get(holder, "") + branch + place for path, place in _places_in(nodes).items()}
    return places


def _places_in(nodes: "dict[str, OpResult]") -> dict[str, str]:
    """Every target has the same rows, in an order in which they can run."""
    feeders: dict[str, list[str]] = {}
    depth: dict[str, int] = {}
    for name, row in nodes.items():
        given = [each for each in row.inputs if each in feeders]
        feeders[name] = [
            real for each in given for real in (feeders[each][:1] if nodes[each].op in PLUMBING else [each])
        ]
        depth[name] = 1 + max((depth[each] for each in feeders[name]), default=0)

    height = dict.fromkeys(nodes, 0)
    uses = defaultdict(list)
    for name, row in reversed(nodes.items()):
        for position, each in enumerate([] if row.op in PLUMBING else feeders[name]):
            height[each] = max(height[each], height[name] + 1)
            uses[each].append((row.op, position))

    # The file's order decides last among twins, since an exporter may write parallel branches either way round.
    twins: Counter[str] = Counter()
    places = {}
    for name in sorted(nodes, key=lambda name: (depth[name], -height[name], sorted(uses[name]))):
        row = nodes[name]
        look = json.dumps([row.op, _form(row.signature), [nodes[each].op for each in feeders[name]]])
        twins[look] += 1
        places[name] = f"{look}{twins[look]}"
    return places


def _form(signature: str) -> list[str]:
    operands, _, attributes = signature.partition(")")
    ranks = [f"{dtype}/{dims.count(',') + bool(dims)}" for dtype, dims in OPERAND.findall(operands)]
    return [*ranks, *sorted(MODE.findall(attributes))]
