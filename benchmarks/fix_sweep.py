"""Runs `opblame fix` on the cases that a sweep found wrong, refused or crashing, and counts the repairs.

    python -m benchmarks.fix_sweep SWEEP.json [--every N] [--op OP ...]

prints a row of docs/reference/fix.md for each target. It takes the suites `node` and `onnx`, whose cases are models.
"""

import argparse
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from opblame.verifier.execution.targets import runtime_settings
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.fixing.loop import fix_in
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.sweep import CaseResult, SweepReport
from opblame.verifier.sweep.cases import OnnxCase
from opblame.verifier.sweep.node_suite import node_cases
from opblame.verifier.sweep.onnx_probes import onnx_case
from opblame.verifier.sweep.probes import probes

FAULTY = ("wrong", "refused", "crashed")
CASES_PER_WORKSPACE = 50


def outcome(space: Workspace, case: OnnxCase, target: str, folder: Path) -> tuple[str, str]:
    """`repaired`, `healthy` where the whole verification passes as it is, or `remains`; and a line about it."""
    (model := folder / "model.onnx").write_bytes(case.model.SerializeToString())
    space.reference_seconds = space.endless_samples = 0
    try:
        fix = fix_in(space, model, Options(targets=[target]), folder / "fixed.onnx", [case.feeds] if case.feeds else [])
    except InputError as error:
        return "remains", str(error)
    except Exception:
        return "remains", traceback.format_exc()
    done = f"{fix.seconds:.0f} s {[change.rewrites for change in fix.changes]}"
    if fix.verdict == "pass":
        return "repaired" if fix.changes else "healthy", done
    left = [f"{each.target} {each.sample} {each.ops}: {each.message}" for each in fix.after.findings if not each.caveat]
    left += [f"{each.name}: {gap}" for each in fix.after.targets for gap in each.not_checked]
    tried = "".join(f"\n    {each.rewrite}: {each.detail}" for each in fix.attempts)
    return "remains", f"{done} {left[0]}{tried}"


def outcomes(rows: list[CaseResult], cases: dict[str, OnnxCase]) -> Iterator[str]:
    for start in range(0, len(rows), CASES_PER_WORKSPACE):
        with Workspace(runtime_settings(Options())) as space, tempfile.TemporaryDirectory() as folder:
            for row in rows[start : start + CASES_PER_WORKSPACE]:
                word, detail = outcome(space, cases[row.case], row.target, Path(folder))
                print(f"{word} {row.target} {row.case}: {detail}", file=sys.stderr, flush=True)
                yield word


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take every N-th case")
    parser.add_argument("--first", type=int, default=0, help="the position of the first")
    parser.add_argument("--op", action="append", default=[])
    parser.add_argument("--target", action="append", default=[])
    args = parser.parse_args()
    report = SweepReport.model_validate_json(args.sweep.read_bytes())
    cases = {case.label.name: case for case in (*node_cases(), *map(onnx_case, probes("onnx"))) if case}
    faulty = [row for row in report.cases if row.outcome in FAULTY and row.case in cases]
    faulty = sorted((row for row in faulty if not args.op or row.op in args.op), key=lambda row: (row.op, row.case))
    for target in args.target or sorted({row.target for row in faulty}):
        rows = [row for row in faulty if row.target == target]
        counts = Counter(outcomes(rows[args.first :: args.every], cases))
        share = counts["repaired"] / max(counts.total(), 1)
        print(f"| `{target}` | {len(rows)} | {counts.total()} | {counts['repaired']} | {share:.0%} |", flush=True)


if __name__ == "__main__":
    main()
