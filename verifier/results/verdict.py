"""The one place where a verdict is reached."""

from collections.abc import Iterable, Sequence

from opblame.verifier.results.findings import Finding
from opblame.verifier.results.obligations import Obligations
from opblame.verifier.schema.report import Verdict


def verdict(stages: Sequence[Obligations], findings: Iterable[Finding]) -> Verdict:
    """A pass needs no error, nothing open, and at least one comparison of values."""
    if any(finding.severity == "error" for finding in findings):
        return "fail"
    if any(stage.obstacles or stage.open for stage in stages):
        return "incomplete"
    measured = any(obligation.worst for stage in stages for obligation in stage.each.values())
    return "pass" if measured else "incomplete"
