"""Which findings fail the command, given waivers and a baseline."""

from datetime import timedelta

import pytest

from opblame.ci.gate import STATUS, Outcome, summarise
from opblame.ci.waivers import Waiver
from tests.ci.reports import TODAY, finding, report, summary

PRINT = report(finding("Softmax_2")).findings[0].fingerprint


@pytest.mark.parametrize(
    ("waiver", "result"),
    [
        ({"fingerprint": PRINT}, "accepted"),
        ({"fingerprint": PRINT.upper(), "model": "net.onnx"}, "accepted"),
        ({"ops": "Softmax", "target": "onnxruntime", "stage": "execute", "kind": "values"}, "accepted"),
        ({"nodes": ["Softmax_1", "Softmax_2"]}, "accepted"),
        ({"fingerprint": "0" * 12}, "fail"),
        ({"nodes": "Softmax_1"}, "fail"),
        ({"ops": "Softmax", "target": "openvino"}, "fail"),
        ({"ops": "Softmax", "stage": "export"}, "fail"),
        ({"ops": "Softmax", "kind": "crash"}, "fail"),
    ],
)
def test_a_waiver_must_match_in_every_key(waiver, result):
    done = summary(report(finding("Softmax_2")), waivers=[waiver])
    assert done.result == result
    assert done.models[0].report.verdict == "fail"
    assert ["matched no finding" in notice for notice in done.notices] == ([True] if result == "fail" else [])


def test_a_waiver_for_an_op_hides_no_group_no_other_model_and_no_whole_model():
    reports = [
        report(finding("Softmax_1"), name="a"),
        report(finding("Softmax_1"), name="b"),
        report(finding("MatMul_1", "Softmax_1"), name="a"),
        report(finding(), name="a"),
    ]
    done = summary(*reports, waivers=[{"ops": "Softmax", "model": "a"}])
    assert [outcome.result for outcome in done.models] == ["accepted", "fail", "fail", "fail"]


def test_a_waiver_holds_through_its_last_day():
    last, late = (
        summary(report(finding("Softmax_2")), waivers=[{"ops": "Softmax", "expires": TODAY - timedelta(days)}])
        for days in (0, 1)
    )
    assert (last.result, last.notices) == ("accepted", [])
    assert last.models[0].report.findings[0].waived == "Reported (until 2030-06-15)"
    assert (late.result, late.notices) == ("fail", ["The waiver for Softmax expired on 2030-06-14: Reported"])


def test_a_waiver_is_not_called_unused_when_its_model_may_have_gone_unchecked():
    waivers = [Waiver(reason="Reported", ops=["Det"]), Waiver(reason="Reported", ops=["Det"], model="other")]
    passed = summary(report()).models
    assert summarise(passed, waivers, False, TODAY).notices == []
    assert summarise([*passed, Outcome(name="other", result="error")], waivers, True, TODAY).notices == []


def test_a_report_cannot_excuse_itself():
    assert summary(report(finding("Softmax_2", waived="Trust me", change="known")), fail_on="new").result == "fail"


@pytest.mark.parametrize(
    ("nodes", "fail_on", "result"),
    [(["Softmax_1"], "new", "accepted"), (["Softmax_1"], "error", "fail"), (["Softmax_1", "Softmax_2"], "new", "fail")],
)
def test_fail_on_new(nodes, fail_on, result):
    done = summary(report(*map(finding, nodes)), baseline=report(finding("Softmax_1")), fail_on=fail_on)
    assert done.result == result


def test_neither_a_waiver_nor_a_baseline_excuses_what_was_not_checked():
    def gappy(*findings):
        return report(*findings, not_checked=["no GPU"])

    assert summary(gappy(finding("Softmax_1")), waivers=[{"ops": "Softmax"}]).result == "incomplete"
    known = summary(gappy(finding("Softmax_1")), baseline=gappy(finding("Softmax_1")), fail_on="new")
    assert known.result == "incomplete"
    assert summary(gappy(), baseline=gappy(), fail_on="new").result == "incomplete"


def test_the_worst_status_wins():
    reports = [report(), report(not_checked=["no GPU"]), report(finding())]
    assert [STATUS[summary(*reports[:end]).result] for end in (1, 2, 3)] == [0, 3, 1]
