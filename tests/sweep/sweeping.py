"""Runs a sweep through the command line, and reads its report."""

from opblame.cli import main
from opblame.verifier.schema.sweep import SweepReport


def arguments(folder, targets, ops, suite):
    flags = [*(f"--target={name}" for name in targets), *(f"--op={op}" for op in ops), f"--suite={suite}"]
    return ["sweep", *flags, "--json", str(folder / "sweep.json"), "--repro", str(folder / "repro")]


def sweep(folder, targets, ops, suite="onnx"):
    status = main(arguments(folder, targets, ops, suite))
    report = SweepReport.model_validate_json((folder / "sweep.json").read_text())
    assert status == {"pass": 0, "fail": 1, "incomplete": 3}[report.verdict]
    return report


def cases(report, outcome, target=None):
    return [row.case for row in report.cases if row.outcome == outcome and target in (None, row.target)]


def ops(report, outcome, target=None):
    return {row.op for row in report.cases if row.outcome == outcome and target in (None, row.target)}
