"""Checks the zoo for false alarms on ONNX Runtime: `python -m benchmarks.zoo.healthy FOLDER [NAME...]`."""

import sys
import tempfile
from pathlib import Path

import opblame
from benchmarks.planted_faults import is_proven_upstream
from benchmarks.zoo.build import build, parser
from benchmarks.zoo.catalogue import ZOO, Entry

LINES_SHOWN = 8


def check(folder: Path, entry: Entry) -> bool:
    """A copy is checked as a conversion of its original."""
    model, converted = ZOO[entry.original or entry.name].file(folder), entry.file(folder) if entry.original else None
    with tempfile.TemporaryDirectory() as scratch:
        report = opblame.verify(model, entry.inputs(folder), ["onnxruntime"], converted=converted, repro=scratch)
        errors = [finding for finding in report.findings if finding.severity == "error"]
        false = [finding for finding in errors if not is_proven_upstream(finding, Path(scratch))]
    gaps = [f"{target.name}: {gap}" for target in report.targets for gap in target.not_checked]
    print(
        f"{entry.name}: {report.verdict} in {report.seconds:.0f} s, with {len(false)} false errors,",
        f"{len(errors) - len(false)} proven, and {len(report.findings) - len(errors)} warnings",
    )
    lines = [f"{each.severity} on {each.target} at {each.paths}: {each.message}" for each in report.findings]
    for line in [*lines[:LINES_SHOWN], *gaps[:LINES_SHOWN]]:
        print(f"    {line}")
    sys.stdout.flush()
    return not false and report.verdict != "incomplete"


def main() -> int:
    args = parser(__doc__).parse_args()
    right = 0
    for entry in args.entries:
        build(args.folder, entry)
        right += check(args.folder, entry)
    print(f"{right} of {len(args.entries)} got no false error and were not incomplete.")
    return 0 if right == len(args.entries) else 1


if __name__ == "__main__":
    sys.exit(main())
