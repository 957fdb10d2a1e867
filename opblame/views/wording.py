"""The words that the terminal, JUnit, Markdown and HTML share. Each of them escapes these in its own way."""

import math
from collections import Counter

from opblame.ci.gate import Outcome
from opblame.verifier.schema.causes import Merged, by_cause, merged
from opblame.verifier.schema.measures import by_output, figure, telling
from opblame.verifier.schema.progress import title
from opblame.verifier.schema.report import Finding, OutputResult, Report, Upgrade

NAMES_SHOWN = 10
ALIKE_SHOWN = 3
NOISY_OPS_SHOWN = 5
OUTPUTS_SHOWN = 3
NO_CHANGE = "no finding differs"
NOISE_HEADING = "Ops that add the most quantisation noise (signal to noise)"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def names(each: list[str], most: int = NAMES_SHOWN) -> str:
    more = f" and {len(each) - most} more" if len(each) > most else ""
    return ", ".join(each[:most]) + more


def tally(outcome: Outcome) -> str:
    """Such as `2 errors (1 new, 1 waived), 0 warnings, 1 fixed`. Holds no untrusted text."""
    if not (report := outcome.report):
        return "not verified"
    parts = []
    for severity in ("error", "warning"):
        found = [finding for finding in report.findings if finding.severity == severity]
        marks = ", ".join(f"{number} {mark}" for mark, number in Counter(filter(None, map(standing, found))).items())
        causes = f" with {count(number, 'cause')}" if (number := len(by_cause(found))) < len(found) else ""
        parts.append(count(len(found), severity) + causes + (f" ({marks})" if marks else ""))
    if report.baseline and report.baseline.fixed:
        parts.append(f"{len(report.baseline.fixed)} fixed")
    return ", ".join(parts)


def shown(outcome: Outcome) -> list[Finding]:
    """The most pressing first, and those with one cause as one."""
    return list(map(merged, by_cause(outcome.findings())))


def headline(finding: Finding) -> str:
    return finding.cause or finding.message


def standing(finding: Finding) -> str:
    return "waived" if finding.waived else finding.change


def ops(finding: Finding) -> str:
    return names(list(dict.fromkeys(finding.ops))) if finding.nodes else "the whole model"


def subject(finding: Finding) -> str:
    if finding.onnx_nodes and not finding.nodes:
        return f"the converted graph at {names(finding.onnx_nodes)}"
    return f"{ops(finding)} at {nodes(finding)}" if finding.nodes else ops(finding)


def nodes(finding: Finding) -> str:
    if not isinstance(finding, Merged):
        return names(finding.paths)
    return f"{len(finding.paths)} nodes: {names(finding.paths, ALIKE_SHOWN)}"


def place(finding: Finding) -> str:
    return f"{finding.target}, {finding.stage} stage"


def details(finding: Finding) -> dict[str, str]:
    labelled = {
        "waived": finding.waived,
        "said": finding.message if finding.cause else "",
        "advice": "" if finding.waived else finding.advice,
        "module": finding.module,
        "source": finding.source,
        "onnx": names(finding.onnx_nodes),
        "layers": names(_telling(finding.layers)),
        "inputs": finding.sample,
        "remedy": finding.remedy,
        "repro": finding.reproducer,
        "fingerprint": names(finding.fingerprints, ALIKE_SHOWN) if isinstance(finding, Merged) else finding.fingerprint,
    }
    return {label: text for label, text in labelled.items() if text}


def waiver(finding: Finding) -> list[str]:
    """The lines to paste."""
    return [] if finding.waived else finding.waiver.splitlines()


def _telling(layers: list[str]) -> list[str]:
    """Without TensorRT's constants and the names that its parser makes up. The JSON report has them all."""
    kept = [layer.partition(" ONNXTRT_")[0] for layer in layers if not layer.startswith("CONSTANT")]
    return list(dict.fromkeys(kept)) or layers


def departed(report: Report) -> list[tuple[str, Finding]]:
    """The baseline's findings that the report lacks, each with what became of it."""
    if not report.baseline:
        return []
    fixed = [("fixed", finding) for finding in report.baseline.fixed]
    return fixed + [("not checked again", finding) for finding in report.baseline.not_checked]


def versioned(report: Report, target: str) -> str:
    version = next((each.version for each in report.targets if each.name == target), "")
    return f"{target} ({version})" if version else target


def upgrade_title(report: Report, upgrade: Upgrade) -> str:
    return f"From {versioned(report, upgrade.before)} to {versioned(report, upgrade.after)}"


def upgrade_changes(report: Report, upgrade: Upgrade) -> list[tuple[str, Finding]]:
    """Each finding that only one of two versions has, after a word for what became of it."""
    fates = {"broke": upgrade.broke, "mended": upgrade.mended, "not compared": upgrade.not_compared}
    return [(fate, each) for fate, prints in fates.items() for each in report.findings if each.fingerprint in prints]


def op_tally(report: Report, target: str) -> str:
    statuses = Counter(op.status.replace("_", " ") for op in report.ops if op.target == target)
    return ", ".join(f"{status} {number}" for status, number in statuses.items())


def wrong_outputs(report: Report, target: str) -> list[str]:
    wrong = [output for output in report.outputs if output.target == target and not output.agrees]
    more = [f"{len(wrong) - NAMES_SHOWN} more outputs differ"] if len(wrong) > NAMES_SHOWN else []
    return [f"output {output.name} differs: {tolerance(output)}" for output in wrong[:NAMES_SHOWN]] + more


def tolerance(output: OutputResult) -> str:
    if output.atol_needed is None or output.rtol_needed is None:
        return "no tolerance applies to a wrong shape, type or integer"
    needed = {"atol": float(output.atol_needed), "rtol": float(output.rtol_needed)}
    if not any(map(math.isfinite, needed.values())):
        return "no tolerance would pass a NaN or an infinity"
    flags = [
        f"--{key} {value:g}" for key, value in needed.items() if math.isfinite(value) and key not in output.zeros_pass
    ]
    return (
        f"it would pass with {' or '.join(flags)}" if flags else "a tolerance that passes it would pass all zeros too"
    )


def metrics(report: Report, target: str) -> list[str]:
    """A line for each of the worst outputs, and one for the worst sample of several."""
    outputs = by_output(report.metrics, target)
    lines = []
    for name, rows in list(outputs.items())[:OUTPUTS_SHOWN]:
        lines.append(f"{name}: mean {', '.join(f'{row.metric} {figure(row.metric, row.mean)}' for row in rows)}")
        if (row := telling(rows)).samples > 1 and row.worst != row.quartiles[-1]:
            worst = f"{row.worst_sample}, with {row.metric} {figure(row.metric, row.worst)}"
            lines[-1] += f" (worst of {row.samples} samples: {worst})"
    more = len(outputs) - OUTPUTS_SHOWN
    return lines + ([f"and {count(more, 'better output')}"] if more > 0 else [])


def noise(report: Report) -> list[str]:
    noisy = sorted((op.noise_db, op.op, op.path) for op in report.ops if op.noise_db is not None)
    return [f"{db:5.1f} dB  {op} at {node}" for db, op, node in noisy[:NOISY_OPS_SHOWN]]


def cautions(report: Report) -> list[str]:
    """What every view shows first."""
    return [text for text in (report.stopped, report.caution) if text]


def timings(report: Report) -> list[tuple[str, float]]:
    """The longest first."""
    rows = sorted(report.timings, key=lambda row: -row.seconds)
    return [(title(row.stage, row.target), row.seconds) for row in rows]
