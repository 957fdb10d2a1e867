"""A sweep as text for a terminal or a CI log."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from textwrap import fill, shorten
from typing import TypeVar

from opblame.verifier.schema.escaping import for_terminal
from opblame.verifier.schema.report import ONNX
from opblame.verifier.schema.sweep import OUTCOMES, CaseResult, SweepReport, SweptTarget

T = TypeVar("T")

WIDTH = 120
REASONS_SHOWN = 5


def show(report: SweepReport) -> None:
    print("\n".join(map(for_terminal, render(report))), flush=True)


def render(report: SweepReport) -> list[str]:
    lines = []
    for target in report.targets:
        rows = [row for row in report.cases if (row.target, row.version) == (target.name, target.version)]
        lines += [*_target(target, rows), ""]
    lines += _changes(report)
    counts = Counter(finding.severity for finding in report.findings)
    totals = f"{_count(counts['error'], 'error')}, {_count(counts['warning'], 'warning')}"
    return [*lines, f"{report.verdict.upper()}  {totals} ({report.seconds:.0f} s)"]


def _target(target: SweptTarget, rows: Sequence[CaseResult]) -> list[str]:
    name = "onnx, PyTorch's exporter" if target.name == ONNX else target.name
    lines = [f"{name} {target.version}".strip() + f": {target.verdict} ({_tally(rows) or 'no case was run'})"]
    by_op = _grouped(rows, lambda row: row.op)
    for op, own in by_op.items():
        if faulty := [row for row in own if row.outcome in ("wrong", "crashed")]:
            lines += [f"  {op}: {_tally(own)}", f"    {faulty[0].case}", f"    {_short(faulty[0].detail)}"]
    for outcome in ("disputed", "refused"):
        counts = {op: sum(row.outcome == outcome for row in own) for op, own in by_op.items()}
        lines += _listed(outcome, [f"{op} {count}/{len(by_op[op])}" for op, count in counts.items() if count])
    reasons = target.not_checked
    if target.verdict == "incomplete" and not reasons:
        reasons = ["no case gave a result to compare", *dict.fromkeys(row.detail for row in rows)]
    lines += [f"  not checked: {_short(reason)}" for reason in reasons[:REASONS_SHOWN]]
    if (more := len(reasons) - REASONS_SHOWN) > 0:
        lines.append(f"  not checked: {more} more, which --json FILE lists")
    return lines + [f"  {note}" for note in target.notes]


def _changes(report: SweepReport) -> list[str]:
    lines = []
    pairs = _grouped(
        report.changes, lambda c: f"From {c.before.target} {c.before.version} to {c.after.target} {c.after.version}"
    )
    for heading, changes in pairs.items():
        lines.append(heading)
        ordered = sorted(changes, key=lambda each: each.change)
        for label, own in _grouped(ordered, lambda c: f"{c.change}, {c.before.outcome} to {c.after.outcome}").items():
            lines += _listed(label, [f"{op} {count}" for op, count in Counter(c.after.op for c in own).items()])
        lines.append("")
    return lines


def _grouped(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _listed(label: str, entries: Sequence[str]) -> list[str]:
    text = ", ".join(entry.replace(" ", "\0") for entry in entries)
    wrapped = fill(text, WIDTH, initial_indent=f"  {label}: ", subsequent_indent="    ", break_long_words=False)
    return wrapped.replace("\0", " ").splitlines()


def _tally(rows: Sequence[CaseResult]) -> str:
    counts = Counter(row.outcome for row in rows)
    return ", ".join(f"{counts[outcome]} {outcome.replace('_', ' ')}" for outcome in OUTCOMES if counts[outcome])


def _short(text: str) -> str:
    return shorten(text, 2 * WIDTH, placeholder=" ...")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
