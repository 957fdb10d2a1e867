"""`opblame sweep` on ONNX Runtime, and on third-party targets that misbehave on purpose."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from opblame.cli import main
from opblame.converters.specs import SPECS
from opblame.verifier.execution import runner, targets
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.sweep import part_of
from opblame.verifier.sweep import onnx_trial
from tests.service.waiting import wait_for
from tests.sweep.sweeping import arguments, cases, ops, sweep


def test_a_healthy_op_passes(tmp_path, capsys, journals):
    report = sweep(tmp_path, ["onnxruntime"], ["neg"])
    assert (report.verdict, report.findings) == ("pass", [])
    assert len(cases(report, "right")) == len(report.cases) > 5
    out, err = capsys.readouterr()
    assert f"pass ({len(report.cases)} right)" in out
    assert "100%" in err
    assert not list(journals.iterdir())


def test_each_outcome_goes_to_its_own_case_and_two_versions_are_compared(tmp_path, toy, capsys):
    python = toy(
        "new",
        "if x.dtype == 'float16': y = y + y.dtype.type(1)",
        "if x.shape == (): os.abort()",
        "if not x.size: raise ValueError('it is empty')",
        version="2",
    )
    toy("old", "if x.dtype == 'int32': y = -y")
    report = sweep(tmp_path, ["toy@new", "toy@old"], ["Abs"])

    def operands(names):
        return [name.partition(" of ")[2] for name in names]

    assert operands(cases(report, "wrong", "toy@new")) == ["x:f16[3,4]"]
    assert operands(cases(report, "crashed")) == ["x:f32[]"]
    assert operands(cases(report, "refused")) == ["x:f32[0,4]", "x:f32[n=0,4]"]
    assert operands(each.after.case for each in report.changes if each.change == "mended") == ["x:i32[3,4]"]
    assert [each.change for each in report.changes].count("broke") == 4
    assert "broke, right to crashed: Abs 1" in capsys.readouterr().out

    findings = json.loads((tmp_path / "sweep.json").read_text())["findings"]
    kinds = {(each["severity"], each["kind"], len(each["nodes"])) for each in findings if each["target"] == "toy@new"}
    assert kinds == {("error", "values", 1), ("error", "crash", 1), ("warning", "unsupported", 2)}
    [folder] = (
        tmp_path / "repro" / each.reproducer
        for each in report.findings
        if (each.target, each.kind) == ("toy@new", "values")
    )
    done = subprocess.run([python, "repro.py"], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, "12 of 12 values are wrong" in done.stdout) == (1, True)
    readme = (folder / "README.txt").read_text()
    assert "toy@new 2" in readme
    assert "toy@old" not in readme


def test_a_case_that_spoils_the_process_makes_no_other_an_error(tmp_path, toy):
    toy("a", "if spoilt: y = -y", "spoilt |= x.dtype == 'float16'")
    report = sweep(tmp_path, ["toy"], ["Abs"])
    assert {row.outcome for row in report.cases} == {"right", "disputed"}
    [finding] = report.findings
    assert (finding.severity, "not in a new process" in finding.message) == ("warning", True)


def test_a_sweep_with_no_result_to_compare_does_not_pass(tmp_path, toy, capsys):
    toy("a", "raise ValueError('never')")
    assert sweep(tmp_path, ["toy"], ["Abs"]).verdict == "incomplete"
    assert "no case gave a result" in capsys.readouterr().out


def test_without_torch_the_aten_probes_are_not_checked(tmp_path, monkeypatch):
    def lacking(*_):
        raise InputError("they need PyTorch")

    monkeypatch.setattr(targets, "toolchain_with", lacking)
    report = sweep(tmp_path, ["onnxruntime"], ["aten.abs"], "aten")
    assert report.verdict == "incomplete"
    assert {row.outcome for row in report.cases} == {"not_checked"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "onnxruntime", "--op", "Gathr"], "Did you mean Gather?"),
        (["--target", "onnxruntime", "--op", "aten.abs", "--suite", "node"], "No case of these suites"),
        (["--target", "onnxruntim"], "Did you mean onnxruntime?"),
        (["--target", "torch-cuda", "--suite", "onnx"], "takes only the aten probes"),
        (["--target", "onnxruntime", "--json", "."], "is a folder"),
    ],
)
def test_bad_usage(flags, message, capsys):
    assert main(["sweep", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_hang_is_a_crash(tmp_path, toy, monkeypatch):
    monkeypatch.setattr(runner, "PATIENCE_SECONDS", 2)
    monkeypatch.setitem(SPECS, "onnx-reference", replace(SPECS["onnx-reference"], patience=1))  # The toy inherits it.
    monkeypatch.setattr(onnx_trial, "SECOND_THOUGHTS", 0)
    toy("a", "if x.shape == (): time.sleep(1000)")
    report = sweep(tmp_path, ["toy"], ["Abs"])
    assert cases(report, "crashed") == ["opset20.Abs(x) of x:f32[]"]
    assert len(cases(report, "right")) == len(report.cases) - 1


@pytest.mark.slow
@pytest.mark.parametrize(("end", "version"), [(signal.SIGKILL, "1"), (signal.SIGINT, "2")])
def test_an_interrupted_sweep_goes_on_unless_the_target_has_changed(tmp_path, toy, journals, end, version):
    gate, log = tmp_path / "gate", tmp_path / "log"
    lines = [
        f"print(op, file=open({str(log)!r}, 'a'))",
        f"while op == LAST and not os.path.exists({str(gate)!r}): time.sleep(0.1)",
    ]
    first, last = sorted(["Abs", "Neg"], key=lambda op: part_of("onnx", op))
    lines[1] = lines[1].replace("LAST", repr(last))
    toy("a", *lines)
    command = [sys.executable, "-m", "opblame", *arguments(tmp_path, ["toy"], [first, last], "onnx")]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        wait_for(lambda: list(journals.glob("*/*.json")) and last in log.read_text(), "the first part")
        process.send_signal(end)
    assert process.returncode == (130 if end == signal.SIGINT else -end)

    gate.touch()
    log.write_text("")
    toy("a", *lines, version=version)
    report = sweep(tmp_path, ["toy"], [first, last])
    assert ops(report, "right") == {first, last}
    assert len(cases(report, "right")) == len(report.cases)
    assert set(log.read_text().split()) == ({last} if version == "1" else {first, last})
