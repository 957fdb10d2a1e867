"""Reports and progress as text for a terminal or a CI log."""

import errno
import os
import sys
from threading import RLock
from typing import TextIO

from opblame.ci.gate import Outcome, Summary
from opblame.verifier.schema.escaping import for_terminal
from opblame.verifier.schema.report import Finding, Report
from opblame.views import wording

FINDINGS_SHOWN = 25
TIMINGS_SHOWN = 3
SLOW_SECONDS = 30
COLOURS = {"pass": "32", "accepted": "32", "fail": "31", "error": "31", "incomplete": "33", "warning": "33"}


WRITING = RLock()


def write(stream: TextIO, text: str) -> None:
    """In the place of the progress bar. A reader that has gone must not cost the files that are still to be written."""
    with WRITING:
        for each, part in ((sys.stderr, "\r\x1b[K" if sys.stderr.isatty() else ""), (stream, text)):
            try:
                print(part, end="", file=each, flush=True)
            except OSError as error:
                if error.errno not in (errno.EIO, errno.EPIPE):
                    raise
                os.dup2(os.open(os.devnull, os.O_WRONLY), each.fileno())


def complain(message: str) -> None:
    write(sys.stderr, f"{for_terminal(f'opblame: {message}')}\n")


class Progress:
    """Shows steps on stderr: on one line that is rewritten on a terminal, and a line each in a log."""

    def __init__(self) -> None:
        self.live = sys.stderr.isatty()
        self.last = ""

    def __call__(self, step: str) -> None:
        if step != self.last:
            self.last = step
            text = for_terminal(step)
            write(sys.stderr, text[:78] if self.live else f"{text}\n")

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        write(sys.stderr, "")


def render(outcome: Outcome, colour: bool = False) -> str:
    lines = [_headline(outcome, colour)]
    lines += map(for_terminal, wording.cautions(outcome.report)) if outcome.report else []
    findings = wording.shown(outcome)
    for finding in findings[:FINDINGS_SHOWN]:
        mark = f" ({standing})" if (standing := wording.standing(finding)) else ""
        title = for_terminal(f"{wording.subject(finding)}  [{wording.place(finding)}]")
        details = [wording.headline(finding), *(f"{label}: {text}" for label, text in wording.details(finding).items())]
        details += [f"  {line}" for line in wording.waiver(finding)]
        lines += [
            "",
            f"{_badge(finding.severity, colour)}{mark}  {title}",
            *(for_terminal(f"  {line}") for line in details),
        ]
    if len(findings) > FINDINGS_SHOWN:
        lines += ["", f"{len(findings) - FINDINGS_SHOWN} more findings are in the full report (--html or --json FILE)."]
    if report := outcome.report:
        rest = [
            *_targets(report),
            *_upgrades(report),
            *_noise(report),
            *_baseline(report),
            *report.notes,
            *_time(report),
        ]
        lines += ["", *map(for_terminal, rest)]
    return "\n".join(lines)


def show(outcome: Outcome, spaced: bool = False) -> None:
    write(sys.stdout, render(outcome, _has_colour()) + ("\n\n" if spaced else "\n"))


def show_summary(summary: Summary) -> None:
    for outcome in summary.models if len(summary.models) > 1 else []:
        write(sys.stdout, _headline(outcome, _has_colour(), width=len("incomplete")) + "\n")
    for notice in summary.notices:
        write(sys.stdout, f"{_badge('warning', _has_colour())}  {for_terminal(notice)}\n")


def _has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def _badge(word: str, colour: bool) -> str:
    return f"\x1b[1;{COLOURS[word]}m{word.upper()}\x1b[0m" if colour else word.upper()


def _headline(outcome: Outcome, colour: bool, width: int = 0) -> str:
    badge = _badge(outcome.result, colour) + " " * (width - len(outcome.result))
    seconds = f" ({outcome.report.seconds:.1f} s)" if outcome.report else ""
    return f"{badge}  {for_terminal(outcome.name)}: {wording.tally(outcome)}{seconds}"


def _targets(report: Report) -> list[str]:
    lines = []
    for target in report.targets:
        tally = wording.op_tally(report, target.name)
        lines.append(f"{target.name}: {target.verdict}" + (f" (ops: {tally})" if tally else ""))
        lines += [f"  not checked: {reason}" for reason in target.not_checked]
        lines += [f"  {note}" for note in [*wording.wrong_outputs(report, target.name), *target.notes]]
        lines += [f"  {line}" for line in wording.metrics(report, target.name)]
    return lines


def _time(report: Report) -> list[str]:
    rows = wording.timings(report)[:TIMINGS_SHOWN] if report.stopped or report.seconds >= SLOW_SECONDS else []
    parts = [f"{label[0].lower()}{label[1:]} {seconds:.1f} s" for label, seconds in rows]
    return [f"Most of the time went to: {'; '.join(parts)}."] if parts else []


def _noise(report: Report) -> list[str]:
    rows = [f"  {row}" for row in wording.noise(report)]
    return [f"{wording.NOISE_HEADING}:", *rows] if rows else []


def _upgrades(report: Report) -> list[str]:
    lines = []
    for upgrade in report.upgrades:
        rows = _fates(wording.upgrade_changes(report, upgrade)) or [f"  {wording.NO_CHANGE}"]
        lines += [f"{wording.upgrade_title(report, upgrade)}:", *rows]
    return lines


def _baseline(report: Report) -> list[str]:
    return [f"Compared with {report.baseline.name}", *_fates(wording.departed(report))] if report.baseline else []


def _fates(findings: list[tuple[str, Finding]]) -> list[str]:
    rows = [f"  {fate}: {wording.subject(each)}  [{wording.place(each)}]" for fate, each in findings]
    more = [f"  and {len(rows) - FINDINGS_SHOWN} more"] if len(rows) > FINDINGS_SHOWN else []
    return [*rows[:FINDINGS_SHOWN], *more]
