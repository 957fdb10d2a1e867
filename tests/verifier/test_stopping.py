"""A run that is stopped keeps what it has found, and never passes."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import psutil
import pytest

import opblame
from opblame.cli import main
from opblame.converters.process.stopping import Stop, Stopped
from opblame.verifier.pipeline import verify_files
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.progress import Watcher
from opblame.verifier.schema.report import Report
from tests.models import normal, parse, save

HEALTHY = "g (float[n,4] x) => (float[n,4] y) { a = Tanh(x) b = Sin(a) y = Abs(b) }"
TWO_FAULTS = """g (float[2,4] x) => (float[2,4] y, float[2,4] z) {
    wrong = Tanh(x) y = Sin(wrong) fused = Cos(x) wrong_fused = Exp(fused) z = Abs(wrong_fused) }"""
STALLING = "g (float[2,4] x) => (float[2,4] y) { wrong = Tanh(x) fused = Cos(wrong) y = Sin(fused) }"
HUNG_SECONDS = 120


class After(Stop):
    """Comes at the given check, wherever the run is then."""

    def __init__(self, checks):
        super().__init__()
        self.checks, self.counter = checks, count()

    def _first(self):
        if next(self.counter) == self.checks:
            self.request("the test")
        return super()._first()


class Recorder(Watcher):
    def __init__(self):
        self.events = []

    def step(self, text, share):
        self.events.append((text, share))

    def finding(self, finding):
        self.events.append((finding.nodes, finding.target))


def stopped_everywhere(path, step=2, **options):
    """The reports of runs that are stopped later and later, and last that of one which is not."""
    for checks in count(0, step):
        yield (report := verify_files(path, Options(**options), inputs=[{"x": normal(2, 4)}], stop=After(checks)))
        if not report.stopped:
            return


def test_a_healthy_model_never_passes_wherever_it_is_stopped(tmp_path):
    *stopped, whole = stopped_everywhere(save(tmp_path, "m.onnx", parse(HEALTHY)), targets=["onnxruntime"])
    assert (whole.verdict, len(stopped) > 5) == ("pass", True)
    for report in stopped:
        assert (report.verdict, report.findings) == ("incomplete", [])
        assert [target.gaps[0].reason for target in report.targets] == ["stopped"]
        assert "stopped by the test" in report.stopped


def test_what_was_found_is_kept_and_no_other_op_is_blamed(tmp_path):
    path = save(tmp_path, "m.onnx", parse(TWO_FAULTS))
    *stopped, whole = stopped_everywhere(path, 3, targets=["planted"], time_limit=600)
    known = {finding.fingerprint: finding.nodes for finding in whole.findings}
    assert sorted(known.values()) == [["fused", "wrong_fused"], ["wrong"]]
    stages = []
    for report in stopped:
        errors = {each.fingerprint: each.nodes for each in report.findings if each.severity == "error"}
        assert errors.items() <= known.items()
        assert report.verdict == ("fail" if errors else "incomplete")
        stages.append(len(errors) or ("outputs" if report.findings else "nothing"))
        assert all(each.caveat == "unconfirmed" and not each.nodes for each in report.findings if not errors)
    assert list(dict.fromkeys(stages))[:3] == ["nothing", "outputs", 1]


def test_an_error_that_the_tolerance_may_cover_is_no_failure_yet(tmp_path):
    path = save(tmp_path, "m.onnx", parse(STALLING))
    *stopped, whole = stopped_everywhere(path, targets=["planted"], atol=10)
    assert whole.verdict == "pass"
    assert {report.verdict for report in stopped} == {"incomplete"}


def test_a_waiver_does_not_make_a_stopped_run_pass(tmp_path):
    reports = stopped_everywhere(save(tmp_path, "m.onnx", parse(TWO_FAULTS)), 3, targets=["planted"])
    report = opblame.Report(**dict(next(each for each in reports if each.verdict == "fail")))
    with pytest.raises(AssertionError, match="INCOMPLETE"):
        report.assert_passed([{"fingerprint": each.fingerprint, "reason": "known"} for each in report.findings])


def test_each_op_is_checked_on_every_target_before_any_group_and_told_at_once(tmp_path):
    watcher, stages = Recorder(), []
    options = Options(targets=["planted", "onnxruntime"], time_limit=600)
    report = verify_files(save(tmp_path, "m.onnx", parse(TWO_FAULTS)), options, watcher=watcher, progress=stages.append)
    assert stages[:8] == [
        "Loading m.onnx",
        "Choosing the inputs",
        "Running the references",
        "Running the whole model on planted",
        "Running the whole model on onnxruntime",
        "Checking each op on planted",
        "Checking each op on onnxruntime",
        "Searching for groups of ops on planted",
    ]
    assert len(stages) == len(set(stages)) < 13
    told = [what for what, _ in watcher.events]
    searching = next(at for at, what in enumerate(told) if "groups" in what)
    assert told.index(["wrong"]) < searching < told.index(["fused", "wrong_fused"])
    assert [what for what in told if isinstance(what, list)] == [each.nodes for each in report.findings]
    shares = [share for what, share in watcher.events if isinstance(what, str)]
    assert shares == sorted(shares)
    assert shares[0] < 0.1 < 0.9 < shares[-1] < 1
    assert sum(row.seconds for row in report.timings) == pytest.approx(report.seconds, abs=0.15)
    assert ("groups", "planted") in {(row.stage, row.target) for row in report.timings}


def test_grace_puts_off_a_stop_and_the_first_cause_counts():
    outer = Stop()
    stop = Stop(600, outer)
    stop.check()
    outer.request("SIGTERM")
    stop.request("something later")
    with stop.grace(600):
        stop.check()
    with pytest.raises(Stopped, match="SIGTERM"):
        stop.check()


def stalling_command(tmp_path, *flags, **streams):
    """Finds one fault, and then waits for ever in the search for groups."""
    model = save(
        tmp_path, "m.onnx", parse(STALLING.replace("y = Sin(fused)", "stalls_fused = Sin(fused) y = Abs(stalls_fused)"))
    )
    (scratch := tmp_path / "scratch").mkdir()
    files = [f"--{kind}={tmp_path / f'out.{kind}'}" for kind in ("json", "junit", "markdown", "html", "repro")]
    command = [sys.executable, "-m", "opblame", "verify", model, "--target=planted", *files, *flags]
    return psutil.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}, **streams)


def written(tmp_path):
    assert not list((tmp_path / "scratch").iterdir())
    assert not [
        each for each in psutil.process_iter(["cmdline"]) if str(tmp_path) in " ".join(each.info["cmdline"] or [])
    ]
    for kind in ("junit", "markdown", "html"):
        assert "was stopped by" in (tmp_path / f"out.{kind}").read_text()
    report = Report.model_validate_json((tmp_path / "out.json").read_text())
    assert (report.verdict, [each.nodes for each in report.findings]) == ("fail", [["wrong"]])
    assert (tmp_path / "out.repro" / report.findings[0].reproducer / "repro.py").exists()
    return report


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_writes_every_file_and_leaves_nothing(tmp_path, number):
    restore = lambda: signal.signal(number, signal.SIG_DFL)  # noqa: E731  A shell's background job ignores SIGINT.
    with stalling_command(
        tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=restore
    ) as run:
        assert "Tanh at wrong" in next(line for line in run.stderr if line.startswith("Found an error"))
        for process in [run, *run.children()] if number == signal.SIGTERM else [run]:  # As a service manager does.
            process.send_signal(number)
        assert "Tanh at wrong" in run.communicate(timeout=HUNG_SECONDS)[0]
        assert run.returncode == 128 + number
    assert ("SIGTERM" if number == signal.SIGTERM else "Ctrl-C") in written(tmp_path).stopped


def test_a_terminal_gets_a_bar_and_closing_it_loses_nothing(tmp_path):
    ours, theirs = pty.openpty()
    restore = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731
    run, shown = stalling_command(tmp_path, stdout=theirs, stderr=theirs, preexec_fn=restore), ""
    os.close(theirs)
    while "Searching for groups" not in shown:
        shown += os.read(ours, 4096).decode()
    os.close(ours)
    run.send_signal(signal.SIGHUP)
    assert run.wait(HUNG_SECONDS) == 129
    assert "\r\x1b[K[##..................]  10%  Choosing the inputs\r" in shown
    assert "\r\x1b[KFound an error: Tanh at wrong  [planted, execute stage]\r\n" in shown
    assert "SIGHUP" in written(tmp_path).stopped


def test_the_time_limit_ends_a_call_that_hangs(tmp_path):
    model, started = parse("g (float[4] x) => (float[4] y) { stalls = Tanh(x) y = Sin(stalls) }"), time.monotonic()
    report = opblame.verify(model, targets=["planted"], time_limit=2)
    assert (report.verdict, report.findings) == ("incomplete", [])
    assert "its time limit of 2 s" in str(report)
    assert time.monotonic() - started < 20  # Where it would be taken for a hang.


def test_a_stopped_run_does_not_replace_its_baseline(tmp_path, capsys):
    model, baseline = save(tmp_path, "m.onnx", parse(TWO_FAULTS)), tmp_path / "baseline.json"
    command = ["verify", str(model), "--target=planted", f"--json={baseline}", f"--baseline={baseline}"]
    assert main(command[:-1]) == 1
    before = baseline.read_text()
    assert main([*command, "--time-limit=0.0001", "--fail-on=new"]) == 3
    assert baseline.read_text() == before
    assert "  not checked again: Tanh at wrong" in capsys.readouterr().out


def test_models_run_side_by_side_and_are_shown_in_order(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a": TWO_FAULTS, "b": HEALTHY, "c": STALLING, "d": HEALTHY}.items():
        save(tmp_path, f"{name}.onnx", parse(text))
    Path("opblame.toml").write_text(
        'targets = ["planted"]\n' + "".join(f'[[models]]\npath = "{n}.onnx"\n' for n in "abcd")
    )
    assert main(["verify", "--json=out.json"]) == 1
    models = json.loads(Path("out.json").read_text())["models"]
    found = [(each["name"], [finding["nodes"] for finding in each["report"]["findings"]]) for each in models]
    assert found == [
        ("a.onnx", [["wrong"], ["fused", "wrong_fused"]]),
        ("b.onnx", []),
        ("c.onnx", [["wrong"]]),
        ("d.onnx", []),
    ]
    assert "c.onnx: Found an error: Tanh at wrong" in capsys.readouterr().err
