"""Sweeps each CPU target, times it, and runs the reproducer of every error.

    python -m benchmarks.sweep FOLDER [TARGET ...]

prints the totals of docs/benchmarks.md. A report that is already in FOLDER is used again.
"""

import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.processes import ENVIRONMENT, start
from opblame.converters.specs import locate
from opblame.verifier.schema.report import ONNX, Finding
from opblame.verifier.schema.sweep import OUTCOMES, SweepReport

TARGETS = ("onnxruntime", "openvino", "tensorrt-network", "torch-tensorrt-network")
LIMIT_SECONDS = 600
BROKEN_SCRIPT = ("ImportError", "ModuleNotFoundError", "NameError", "KeyError", "FileNotFoundError")


def sweep(folder: Path, target: str) -> SweepReport:
    path = folder / f"{target}.json"
    if not path.exists():
        started = time.monotonic()
        status = start(["opblame", "sweep", "--target", target, "--json", path.name, "--repro", "repro"], folder).wait()
        if not path.exists():
            raise SystemExit(f"The sweep of {target} ended with status {status}.")
        print(f"{target}: {time.monotonic() - started:.0f} s, of {LIMIT_SECONDS} allowed", file=sys.stderr)
    return SweepReport.model_validate_json(path.read_bytes())


def why_not_shown(folder: Path, finding: Finding) -> str:
    """Empty if the reproducer fails in the way that the finding says."""
    if not finding.reproducer:
        return "it has no reproducer"
    toolchain = None if finding.target == ONNX else locate(finding.target)[1]
    done = subprocess.run(
        [toolchain.python if toolchain else sys.executable, "repro.py"],
        cwd=folder / "repro" / finding.reproducer,
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    if not done.returncode:
        return "it passes"
    if finding.kind == "crash":
        return next((f"it raises {error}" for error in BROKEN_SCRIPT if error in done.stderr), "")
    return "" if done.returncode == 1 and done.stdout else f"it ends with {done.returncode}: {done.stderr[-200:]}"


def main() -> int:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    reports = [sweep(folder, target) for target in sys.argv[2:] or TARGETS]
    rows = {}
    for report in reports:
        for target in report.targets:
            counts = Counter(row.outcome for row in report.cases if row.target == target.name)
            seconds = "" if target.name == ONNX else f"{report.seconds:.0f} s"
            rows[target.name] = [f"`{target.name}`", target.version, *(counts[each] for each in OUTCOMES), seconds]
    for row in rows.values():
        print(f"| {' | '.join(map(str, row))} |", flush=True)

    errors = {each.fingerprint: each for report in reports for each in report.findings if each.severity == "error"}
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        reasons = list(threads.map(partial(why_not_shown, folder), errors.values()))
    for finding, reason in zip(errors.values(), reasons, strict=True):
        if reason:
            print(f"Not reproduced: {finding.target}, {finding.nodes[0]}: {reason}")
    print(f"{reasons.count('')} of {len(reasons)} errors were reproduced.")
    return int(any(reasons))


if __name__ == "__main__":
    sys.exit(main())
