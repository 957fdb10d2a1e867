"""What a fix did, as text."""

from opblame.ci.gate import outcome_of
from opblame.verifier.schema.escaping import for_terminal
from opblame.verifier.schema.fix import Attempt, Change, Fix
from opblame.views import terminal, wording

HEADLINES = {"pass": "FIXED", "fail": "NOT FIXED", "incomplete": "NOT PROVED"}
SETBACKS = {
    "differs": "it differs from the original",
    "refused": "it is refused too",
    "wrong": "it is wrong too",
    "not_checked": "it could not be checked",
}
ATTEMPTS_SHOWN = 12


def line(change: Change) -> str:
    ops = ", ".join(list(dict.fromkeys(change.ops))[:4])
    subject = f"{ops} at {wording.names(change.nodes)}: " if change.nodes else ""
    targets = f"  [{', '.join(change.targets)}]" if change.targets else ""
    return f"{subject}{change.summary}{targets}"


def render(fix: Fix) -> str:
    count, name = len(fix.changes), fix.after.model.name
    headline = "PASS" if fix.verdict == "pass" and not count else HEADLINES[fix.verdict]
    lines = [f"{headline}  {name}: {count or 'no'} change{'s' * (count != 1)} ({fix.seconds:.1f} s)"]
    lines += [f"  {line(change)}" for change in fix.changes]
    for script in (change.script for change in fix.changes if change.script):
        lines += [
            "",
            "The same in your own export script:",
            "",
            *(f"    {each}".rstrip() for each in script.splitlines()),
        ]
    lines = [*map(for_terminal, lines), ""]
    if fix.verdict != "pass":
        lines += ["What remains:", terminal.render(outcome_of(name, fix.after)), ""]
    return "\n".join([*lines, *map(for_terminal, [*_tried(fix.attempts), *fix.notes, *_ending(fix)])])


def _tried(attempts: list[Attempt]) -> list[str]:
    rows = [f"  {wording.names(each.nodes)}: {each.rewrite}, but {SETBACKS[each.setback]}" for each in attempts]
    more = [f"  and {len(rows) - ATTEMPTS_SHOWN} more (--json FILE)"] if len(rows) > ATTEMPTS_SHOWN else []
    return ["What was tried:", *rows[:ATTEMPTS_SHOWN], *more, ""] if rows else []


def _ending(fix: Fix) -> list[str]:
    written = " and ".join(fix.files)
    if fix.verdict != "pass":
        return [f"Wrote {written}, which is only partly repaired." if written else "No file was written."]
    report = fix.after
    targets = ", ".join(target.name for target in report.targets if target.name != "onnx")
    warnings = sum(finding.severity == "warning" for finding in report.findings)
    return [
        *(
            [f"It still has {warnings} warning{'s' * (warnings > 1)}, which `opblame verify` shows."]
            if warnings
            else []
        ),
        *(
            f"{each.name}: {row}"
            for each in report.targets
            if report.metrics and not all(change.exact for change in fix.changes)
            for row in wording.metrics(report, each.name)
        ),
        f"Wrote {written}. It passes on {targets}, also on inputs that the search did not see.",
    ]
