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
NODES_SHOWN = 3
OPS_SHOWN = 6
WARNINGS_SHOWN = 5


def line(change: Change) -> str:
    ops, nodes = list(dict.fromkeys(change.ops)), change.nodes
    if len(nodes) > NODES_SHOWN:
        kinds = ", ".join([*ops[:OPS_SHOWN], *["..."] * (len(ops) > OPS_SHOWN)])
        subject = f"{len(nodes)} nodes ({kinds}), such as {', '.join(nodes[:NODES_SHOWN])}: "
    else:
        subject = f"{', '.join(ops)} at {', '.join(nodes)}: " if nodes else ""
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
    checks = [report, *([fix.unseen] if fix.unseen else [])]
    warnings = list({each.fingerprint: each for check in checks for each in check.findings}.values())
    lines = [f"Warning: {wording.subject(each)} [{each.target}]: {each.message}" for each in warnings[:WARNINGS_SHOWN]]
    lines += [f"{len(warnings) - WARNINGS_SHOWN} more warnings are in --json FILE."] * (len(warnings) > WARNINGS_SHOWN)
    if not all(change.exact for change in fix.changes):
        lines += [f"{each.name}: {row}" for each in report.targets for row in wording.metrics(report, each.name)]
    return [*lines, f"Wrote {written}. It passes on {targets}, also on inputs that the search did not see."]
