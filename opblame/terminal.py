"""The report and progress as text for a terminal."""

import sys
from collections import Counter
from typing import TextIO

from opblame.verifier.report import Finding, Report

FINDINGS_SHOWN = 25
NAMES_SHOWN = 10
NOISY_OPS_SHOWN = 5
COLOURS = {"pass": "32", "fail": "31", "error": "31", "incomplete": "33", "warning": "33"}


def plain(text: str) -> str:
    """Spell out control characters, since node names and runtimes' messages are untrusted."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class Progress:
    """Shows steps on stderr: on one line that is rewritten on a terminal, and a line each in a log."""

    def __init__(self) -> None:
        self.live = sys.stderr.isatty()
        self.last = ""

    def __call__(self, step: str) -> None:
        if step != self.last:
            self.last = step
            text = plain(step)
            print(f"\r\x1b[K{text[:78]}" if self.live else f"{text}\n", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self.live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def render(report: Report, colour: bool = False) -> str:
    def badge(word: str) -> str:
        return f"\x1b[1;{COLOURS[word]}m{word.upper()}\x1b[0m" if colour else word.upper()

    counts = Counter(finding.severity for finding in report.findings)
    summary = ", ".join(_count(counts[severity], severity) for severity in ("error", "warning"))
    lines = [f"{badge(report.verdict)}  {plain(report.model.name)}: {summary} ({report.seconds:.1f} s)"]
    for finding in report.findings[:FINDINGS_SHOWN]:
        title, *details = map(plain, _finding(finding))
        lines += ["", f"{badge(finding.severity)}  {title}", *(f"  {line}" for line in details)]
    if len(report.findings) > FINDINGS_SHOWN:
        lines += ["", f"{len(report.findings) - FINDINGS_SHOWN} more findings are in the JSON report (--json FILE)."]
    return "\n".join([*lines, "", *map(plain, [*_targets(report), *_noise(report), *report.notes])])


def show(report: Report, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    print(render(report, colour=stream.isatty()), file=stream)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _names(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def _finding(finding: Finding) -> list[str]:
    ops = _names(list(dict.fromkeys(finding.ops)))
    what = f"{ops} at {_names(finding.nodes)}" if finding.nodes else "the whole model"
    details = {
        "module": finding.module,
        "source": finding.source,
        "onnx": _names(finding.onnx_nodes),
        "layers": _names(finding.layers),
        "inputs": finding.sample,
        "remedy": finding.remedy,
        "repro": finding.reproducer,
    }
    return [
        f"{what}  [{finding.target}, {finding.stage} stage]",
        finding.message,
        *(f"{label}: {text}" for label, text in details.items() if text),
    ]


def _targets(report: Report) -> list[str]:
    lines = []
    for target in report.targets:
        statuses = Counter(op.status.replace("_", " ") for op in report.ops if op.target == target.name)
        tally = ", ".join(f"{status} {number}" for status, number in statuses.items())
        lines.append(f"{target.name}: {target.verdict}" + (f" (ops: {tally})" if tally else ""))
        lines += [f"  not checked: {reason}" for reason in target.not_checked]
        lines += [f"  {note}" for note in target.notes]
    return lines


def _noise(report: Report) -> list[str]:
    noisy = sorted((op.noise_db, op.op, op.node) for op in report.ops if op.noise_db is not None)
    rows = [f"  {db:5.1f} dB  {op} at {node}" for db, op, node in noisy[:NOISY_OPS_SHOWN]]
    return ["Ops that add the most quantisation noise (signal to noise):", *rows] if rows else []
