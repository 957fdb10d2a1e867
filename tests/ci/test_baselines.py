"""Neither a stale result nor another model's lets an error through."""

from pathlib import Path

import pytest

from opblame.cli import main
from tests.ci.reports import finding, report, row, summary


@pytest.fixture
def verify(monkeypatch):
    def run(*flags, findings=(), model="net.onnx"):
        monkeypatch.setattr("opblame.verifier.pipeline.verify_files", lambda *_, **__: report(*findings, name=model))
        return main(["verify", model, *flags])

    return run


def test_a_baseline_that_each_run_rewrites_learns_no_new_error(verify):
    flags = "--baseline=main.json", "--json=main.json", "--fail-on=new"
    assert verify("--json=main.json", findings=[finding("Softmax_1")]) == 1
    assert [verify(*flags, findings=[finding("Softmax_1"), finding("MatMul_2")]) for _ in range(3)] == [1, 1, 1]
    assert verify(*flags, findings=[finding("Softmax_1")]) == 0


def test_the_baseline_of_another_name_excuses_nothing(verify, capsys):
    faults, flags = [finding("Softmax_1")], ["--baseline=main.json", "--fail-on=new"]
    verify("--json=main.json", findings=faults, model="v1.onnx")
    assert verify(*flags, findings=faults, model="v2.onnx") == 1
    assert "give --name v1.onnx" in capsys.readouterr().err
    assert verify(*flags, "--name=v1.onnx", "--json=next.json", findings=faults, model="v2.onnx") == 0
    assert verify("--baseline=next.json", "--fail-on=new", "--name=v1.onnx", findings=faults, model="v3.onnx") == 0


def test_the_baseline_of_another_graph_under_the_same_name_excuses_nothing():
    def chain(op):
        return report(finding("Softmax_1"), ops=[row("Softmax_1"), *(row(f"{op}_{n}") for n in range(4))])

    assert summary(chain("Conv"), baseline=chain("Conv"), fail_on="new").result == "accepted"
    [outcome] = summary(chain("Conv"), baseline=chain("MatMul"), fail_on="new").models
    assert (outcome.result, "another model" in outcome.report.notes[0]) == ("fail", True)


def test_a_command_line_that_is_refused_leaves_no_earlier_pass(verify):
    flags = ["--json=out.json", "--junit", "out.xml", "--markdown=out.md", "--html=out.html"]
    assert verify(*flags) == 0
    Path("data.json").write_text('{"x": [1]}')
    for more in (flags, ["--json=data.json"]):
        with pytest.raises(SystemExit):
            verify(*more, "--precision=fp17")
    assert [path.name for path in Path().iterdir()] == ["data.json"]
