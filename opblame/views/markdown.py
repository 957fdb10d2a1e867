"""Markdown for a step summary or a pull request's comment.

All untrusted text stands in code spans. Escapes would not do: forges also act on @names, #numbers and bare URLs.
"""

import re
from collections.abc import Iterator

from opblame.ci.gate import Outcome, Summary
from opblame.verifier.schema.escaping import plain
from opblame.verifier.schema.measures import by_output, figure, telling
from opblame.verifier.schema.metrics import METRICS
from opblame.verifier.schema.report import Finding, Report
from opblame.views import wording

MAX_CHARACTERS = 60_000
"""A comment on GitHub holds 65,536."""
TEXT_CHARACTERS = 800
REMEDY_CHARACTERS = 20_000
FINDINGS_SHOWN = 25
SHAPES_SHOWN = 6
CUT_SHORT = "*The rest is in the full report (`--html` or `--json`).*"
ICONS = {"pass": "✅", "accepted": "☑️", "fail": "❌", "error": "❌", "incomplete": "⚠️", "warning": "⚠️"}


def render_markdown(summary: Summary) -> str:
    text = ""
    for block in filter(None, _blocks(summary)):
        if len(text) + len(block) > MAX_CHARACTERS:
            return f"{text}{CUT_SHORT}\n"
        text += f"{block}\n\n"
    return text.removesuffix("\n")


def _blocks(summary: Summary) -> Iterator[str]:
    yield f"## {ICONS[summary.result]} opblame: {summary.result}"
    rows = [[_code(each.name), f"{ICONS[each.result]} {each.result}", wording.tally(each)] for each in summary.models]
    yield _table(["Model", "Result", "Findings"], rows)
    yield "\n".join(f"- {ICONS['warning']} {_code(notice)}" for notice in summary.notices)
    for outcome in summary.worst_first():
        if len(summary.models) > 1:
            yield f"### {_code(outcome.name)}"
        yield from _report(outcome, outcome.report) if outcome.report else [_code(outcome.error)]


def _report(outcome: Outcome, report: Report) -> Iterator[str]:
    yield from (f"{ICONS['warning']} {_code(text)}" for text in wording.cautions(report))
    findings = wording.shown(outcome)
    remedies = [finding.remedy for finding in findings[:FINDINGS_SHOWN]]
    for at, finding in enumerate(findings[:FINDINGS_SHOWN]):
        yield _finding(finding, outcome.is_blocking(finding), repeats_remedy=finding.remedy in remedies[:at])
    if len(findings) > FINDINGS_SHOWN:
        yield f"*{len(findings) - FINDINGS_SHOWN} more findings are in the full report (`--html` or `--json`).*"
    rows = [
        [_code(wording.versioned(report, each.name)), outcome.result_on(each), wording.op_tally(report, each.name)]
        for each in report.targets
    ]
    yield _table(["Target", "Result", "Ops"], rows)
    if report.metrics:
        yield _table(["Target", "Output", *METRICS, "Worst sample"], list(_metrics(report)))

    items = list(_covered(report))
    for target in report.targets:
        items += [f"**Not checked** on {_code(target.name)}: {_code(gap)}" for gap in target.not_checked]
        notes = [*wording.wrong_outputs(report, target.name), *target.notes]
        items += [f"On {_code(target.name)}: {_code(note)}" for note in notes]
    for upgrade in report.upgrades:
        title, changes = _code(wording.upgrade_title(report, upgrade)), wording.upgrade_changes(report, upgrade)
        fates = [f"**{fate}** {_code(wording.subject(finding))}" for fate, finding in changes]
        items += [f"{title}: {fate}" for fate in fates or [wording.NO_CHANGE]]
    items += [f"Quantisation noise: {_code(row.strip())}" for row in wording.noise(report)]
    items += [_code(note) for note in report.notes]
    if report.baseline:
        items.append(f"Compared with {_code(report.baseline.name)}")
    for fate, finding in wording.departed(report):
        items.append(f"**{fate.capitalize()}:** {_code(wording.subject(finding))} on {_code(finding.target)}")
    yield "\n".join(f"- {item}" for item in items)
    if re.fullmatch(r"https?://[\w.:/~%\[\]-]+", outcome.url):
        yield f"[The run on the server](<{outcome.url}>)"


def _covered(report: Report) -> Iterator[str]:
    samples = [sample for sample in report.samples if not sample.rejected]
    shapes: dict[str, dict[str, None]] = {}
    for sample in samples:
        for name, tensor in sample.tensors.items():
            shapes.setdefault(name, {})[tensor] = None
    inputs = [_code(f"{name}: {wording.names(list(each), SHAPES_SHOWN)}") for name, each in shapes.items()]
    given = sum(sample.origin == "given" for sample in samples)
    lead = f"**Checked** in {_code(report.precision)} on {wording.count(len(samples), 'sample')} ({given} given)"
    yield f"{lead}: {wording.names(inputs)}" if inputs else lead
    if report.environment:
        yield f"**Versions:** {_code(', '.join(f'{name} {text}' for name, text in report.environment.items()))}"


def _metrics(report: Report) -> Iterator[list[str]]:
    for target in report.targets:
        for name, rows in list(by_output(report.metrics, target.name).items())[: wording.OUTPUTS_SHOWN]:
            means, row = {each.metric: figure(each.metric, each.mean) for each in rows}, telling(rows)
            worst = f"{_code(row.worst_sample)}: {row.metric} {figure(row.metric, row.worst)}"
            yield [_code(target.name), _code(name), *(means.get(metric, "") for metric in METRICS), worst]


def _finding(finding: Finding, is_blocking: bool, repeats_remedy: bool) -> str:
    icon = ICONS["accepted" if finding.severity == "error" and not is_blocking else finding.severity]
    mark = f" ({standing})" if (standing := wording.standing(finding)) else ""
    where = f"on {_code(finding.target)}, {finding.stage} stage"
    title = f"{icon} **{finding.severity.capitalize()}{mark}:** {_code(wording.subject(finding))} {where}"
    texts = {label: _code(text) for label, text in wording.details(finding).items()}
    if finding.remedy:
        texts["remedy"] = "the same as above" if repeats_remedy else _code(finding.remedy, REMEDY_CHARACTERS)
    details = [f"- {label}: {text}" for label, text in texts.items()]
    waiver = [f"  {_code(line)}  " for line in wording.waiver(finding)]
    waiver = ["- waiver:  ", *waiver] if waiver else []
    return "\n".join([title, "", f"- {_code(wording.headline(finding))}", *details, *waiver])


def _table(headings: list[str], rows: list[list[str]]) -> str:
    """A bar ends a cell even inside a code span."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _code(text: str, most: int = TEXT_CHARACTERS) -> str:
    text = plain(text[:most]) + ("..." if len(text) > most else "")
    # cmark-gfm pairs no run of more than 80 backticks, so a longer fence would leave the text live.
    text = re.sub(r"`{9,}", lambda run: "\\x60" * len(run[0]), text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text or ' '}`"
