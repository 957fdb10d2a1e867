"""JUnit XML: a suite for each model. It holds a failure or an error exactly when the exit status is not 0."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from opblame.ci.gate import Outcome, Summary
from opblame.verifier.schema.escaping import plain
from opblame.verifier.schema.report import Report
from opblame.views import wording

COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(summary: Summary) -> str:
    root = Element("testsuites", name="opblame")
    for outcome in summary.models:
        suite = SubElement(root, "testsuite", name=plain(outcome.name))
        if outcome.report:
            _add_report(suite, outcome, outcome.report)
        else:
            _add_case(suite, outcome.name, "is verified", "error", [outcome.error])
    if summary.notices:
        suite = SubElement(root, "testsuite", name="waivers")
        for notice in summary.notices:
            _add_case(suite, "waivers", notice, "skipped", [notice])
    for element in (root, *root):
        element.attrib |= {key: str(len(list(element.iter(tag)))) for key, tag in COUNTED.items()}
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_report(suite: Element, outcome: Outcome, report: Report) -> None:
    suite.set("time", f"{report.seconds:.2f}")
    properties = SubElement(suite, "properties")
    for name, value in {"precision": report.precision, "url": outcome.url, **report.environment}.items():
        if value:
            SubElement(properties, "property", name=plain(name), value=plain(value))

    for finding in outcome.findings():
        mark = f" ({standing})" if (standing := wording.standing(finding)) else ""
        lines = [
            f"{finding.severity}{mark}: {wording.subject(finding)}: {wording.headline(finding)}",
            *(f"{label}: {text}" for label, text in wording.details(finding).items()),
            *wording.waiver(finding),
            *wording.wrong_outputs(report, finding.target),
        ]
        # CI servers follow a test by its name, so it holds no node's name, which an exporter may renumber.
        name = f"{wording.ops(finding)}, {finding.stage} stage ({finding.fingerprint})"
        tag = "failure" if outcome.is_blocking(finding) else "skipped"
        _add_case(suite, f"{outcome.name}.{finding.target}", name, tag, lines)

    for target in report.targets:
        gaps = [f"not checked: {gap}" for gap in target.not_checked]
        tag = "error" if gaps else "system-out"
        lines = [*gaps, f"ops: {wording.op_tally(report, target.name) or 'none'}", *target.notes]
        _add_case(suite, f"{outcome.name}.{target.name}", "everything is checked", tag, lines)


def _add_case(suite: Element, group: str, name: str, tag: str, lines: list[str]) -> None:
    case = SubElement(suite, "testcase", classname=plain(group), name=plain(name))
    result = SubElement(case, tag, {} if tag == "system-out" else {"message": plain(lines[0])})
    result.text = "\n".join(map(plain, lines))
