"""Turns reports into an exit status, in the light of waivers and a baseline. A report's verdict is never changed."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import date
from typing import Literal

from pydantic import BaseModel

from opblame.ci.waivers import Waiver
from opblame.verifier.schema.fingerprints import compare
from opblame.verifier.schema.report import Baseline, Finding, Report, TargetResult

FailOn = Literal["error", "new"]
Result = Literal["error", "fail", "incomplete", "accepted", "pass"]
"""`error`: there is no report. `accepted`: there are errors, but each is waived or known."""
STATUS: dict[Result, int] = {"error": 2, "fail": 1, "incomplete": 3, "accepted": 0, "pass": 0}
"""From the worst to the best."""


class Outcome(BaseModel):
    """One model's part in a command."""

    name: str
    result: Result
    fail_on: FailOn = "error"
    error: str = ""
    url: str = ""
    report: Report | None = None

    def is_blocking(self, finding: Finding) -> bool:
        is_excused = finding.waived or (self.fail_on == "new" and finding.change == "known")
        return finding.severity == "error" and not is_excused

    def result_on(self, target: TargetResult) -> Result:
        """Its verdict, with waivers and the baseline taken into account."""
        own = [finding for finding in self.findings() if finding.target == target.name and finding.severity == "error"]
        if not own or any(map(self.is_blocking, own)):
            return target.verdict
        return "incomplete" if target.not_checked else "accepted"

    def findings(self) -> list[Finding]:
        """The most pressing first, since a view may have to cut the list short."""
        return sorted(
            self.report.findings if self.report else [],
            key=lambda each: (not self.is_blocking(each), each.severity != "error", each.change == "known"),
        )


class Summary(BaseModel):
    """A whole command. It is what `--json` holds when there is an `opblame.toml`."""

    format: Literal[1] = 1
    result: Result
    models: list[Outcome]
    notices: list[str] = []
    """Expired and unused waivers."""

    def worst_first(self) -> list[Outcome]:
        return sorted(self.models, key=lambda outcome: list(STATUS).index(outcome.result))


@dataclass(frozen=True)
class Verified:
    """A report, and the earlier one to compare it with."""

    report: Report
    url: str = ""
    baseline: Report | None = None
    baseline_name: str = ""
    waivers: list[Waiver] | None = None
    """Those that a server holds the run to, in place of the command's own."""


def judge(name: str, verified: Verified, waivers: list[Waiver], fail_on: FailOn, today: date) -> Outcome:
    """Marks the report's findings as waived, new or known."""
    report = verified.report
    if verified.baseline and not is_same_model(report, verified.baseline):
        report.notes.append(f"The baseline {verified.baseline_name} is of another model, so it was not used.")
        verified = replace(verified, baseline=None)
    waivers = waivers if verified.waivers is None else verified.waivers
    valid = [waiver for waiver in waivers if not waiver.has_expired(today)]
    for finding in report.findings:
        finding.waived = next((waiver.excuse for waiver in valid if waiver.matches(name, finding)), "")
        finding.change = "new" if verified.baseline else ""
    report.baseline = None
    if verified.baseline:
        changes = compare(report, verified.baseline)
        for finding in changes.known:
            finding.change = "known"
        report.baseline = Baseline(name=verified.baseline_name, fixed=changes.fixed, not_checked=changes.not_checked)
    elif fail_on == "new":
        report.notes.append("This model has no baseline yet, so every error counts as new.")
    return outcome_of(name, report, fail_on, verified.url)


def is_same_model(report: Report, other: Report) -> bool:
    """Many files are called model.onnx. Versions of one model share some input or output, and most of their ops."""
    ends, ops = zip(
        *((_interface(each), Counter({row.path: row.op for row in each.ops}.values())) for each in (report, other)),
        strict=True,
    )
    if all(ends) and ends[0].isdisjoint(ends[1]):
        return False
    return bool(2 * (ops[0] & ops[1]).total() >= min(ops[0].total(), ops[1].total()))


def _interface(report: Report) -> set[str]:
    return {name for sample in report.samples for name in sample.tensors} | {each.name for each in report.outputs}


def outcome_of(name: str, report: Report, fail_on: FailOn = "error", url: str = "") -> Outcome:
    """As its findings are marked."""
    outcome = Outcome(name=name, result=report.verdict, fail_on=fail_on, url=url, report=report)
    errors = [finding for finding in report.findings if finding.severity == "error"]
    if errors and not any(map(outcome.is_blocking, errors)):
        outcome.result = "incomplete" if any(target.not_checked for target in report.targets) else "accepted"
    return outcome


def summarise(outcomes: list[Outcome], waivers: list[Waiver], is_whole: bool, today: date) -> Summary:
    reports = {outcome.name: outcome.report for outcome in outcomes if outcome.report}
    notices = []
    for waiver in waivers:
        could_match = waiver.model in reports if waiver.model else is_whole and len(reports) == len(outcomes)
        is_used = any(waiver.matches(name, finding) for name, report in reports.items() for finding in report.findings)
        if waiver.has_expired(today):
            notices.append(f"The waiver for {waiver.subject} expired on {waiver.expires}: {waiver.reason}")
        elif could_match and not is_used:
            notices.append(f"The waiver for {waiver.subject} matched no finding: {waiver.reason}")
    worst = min((outcome.result for outcome in outcomes), key=list(STATUS).index)
    return Summary(result=worst, models=outcomes, notices=notices)
