"""What broke and what was mended between two versions of a target in one report. Pure, and cheap to import."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from opblame.verifier.schema.options import base_of
from opblame.verifier.schema.report import Finding, Report, TargetResult, Upgrade

CLEARED = ("agrees", "downstream")


def version_order(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,18}", re.split(r"[^\d.]", version.removeprefix("v"))[0])]


def successive(targets: Sequence[TargetResult]) -> Iterator[tuple[TargetResult, TargetResult]]:
    """Each version of a target beside the next. Equal or unknown versions keep the order in which they were asked."""
    families = defaultdict(list)
    for target in targets:
        families[base_of(target.name)].append(target)
    for family in families.values():
        if all(version_order(target.version) for target in family):
            family.sort(key=lambda target: version_order(target.version))
        yield from pairwise(family)


def upgrades(report: Report) -> list[Upgrade]:
    found = []
    for before, after in successive(report.targets):
        upgrade = Upgrade(before=before.name, after=after.name)
        for here, there, changed in ((after, before, upgrade.broke), (before, after, upgrade.mended)):
            theirs = [finding for finding in report.findings if finding.target == there.name]
            cleared = {op.path for op in report.ops if op.target == there.name and op.status in CLEARED}
            for finding in (finding for finding in report.findings if finding.target == here.name):
                twins = [other for other in theirs if _overlap(finding, other)]
                worsened = here is after and finding.severity == "error" and all(t.severity == "warning" for t in twins)
                if twins and not worsened:
                    continue
                doubted = {node for twin in twins for node in twin.paths}
                is_sure = _is_absent(finding, there, theirs, cleared | doubted)
                (changed if is_sure else upgrade.not_compared).append(finding.fingerprint)
        found.append(upgrade)
    return found


def _overlap(one: Finding, other: Finding) -> bool:
    if one.nodes or other.nodes:
        return not set(one.paths).isdisjoint(other.paths)
    return one.kind == other.kind


def _is_absent(finding: Finding, there: TargetResult, theirs: Sequence[Finding], cleared: set[str]) -> bool:
    """Whether the other version was checked far enough to show this fault, had it had it."""
    if not finding.nodes:
        return there.verdict == "pass"
    if any(other.severity == "error" and not other.nodes for other in theirs):
        return False
    needs_whole = len(finding.nodes) > 1 or finding.stage == "optimize"
    return cleared.issuperset(finding.paths) and not (needs_whole and there.not_checked)
