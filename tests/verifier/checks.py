"""Runs a verification, and reads what it blames."""

import subprocess
import sys

import opblame


def verify(model, inputs=None, target="onnxruntime", **options):
    return opblame.verify(model, inputs, [target], **options)


def blamed(report, severity="error"):
    return [finding.nodes for finding in report.findings if finding.severity == severity]


def statuses(report, target):
    return {row.node: row.status for row in report.ops if row.target == target}


def reproduce(folder, finding):
    """Run a reproducer where opblame can't be imported."""
    code = "import runpy, sys; sys.modules['opblame'] = None; sys.path.insert(0, '.'); "
    command = [sys.executable, "-c", code + "runpy.run_path('repro.py', run_name='__main__')"]
    assert finding.reproducer
    return subprocess.run(command, cwd=folder / finding.reproducer, capture_output=True, text=True)


def assert_reproduces(folder, finding):
    done = reproduce(folder, finding)
    assert done.returncode != 0
    if finding.kind in ("values", "nan", "shape", "dtype"):
        assert "expected" in done.stdout, done.stderr
    else:
        assert "ImportError" not in done.stderr
        assert "ModuleNotFoundError" not in done.stderr
