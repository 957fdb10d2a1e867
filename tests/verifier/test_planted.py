"""Every kind of fault that a runtime can have, planted by `tests/plugin`, is blamed on the nodes that have it."""

import numpy as np
import pytest

from tests.models import normal, parse
from tests.verifier.checks import assert_reproduces, blamed, statuses, verify

INPUTS = {"x": normal(3, 4)}


def between_two_ops(nodes, name="g", rows="3"):
    """`nodes` lead from `a` to `b`."""
    return parse(f"{name} (float[{rows},4] x) => (float[{rows},4] y) {{ a = Tanh(x) {nodes} y = Cos(b) }}")


FAULTS = {
    "a value": (between_two_ops("[wrong] b = Sin(a)"), ["wrong"], "values"),
    "NaN": (between_two_ops("[nan] b = Sin(a)"), ["nan"], "nan"),
    "a shape": (between_two_ops("[misshapen] b = Sin(a)"), ["misshapen"], "shape"),
    "a refusal": (between_two_ops("[refused] b = Sin(a)"), ["refused"], "unsupported"),
    "a refusal at run time": (between_two_ops("[raises] b = Sin(a)"), ["raises"], "unsupported"),
    "a crash": (between_two_ops("[crashes] b = Sin(a)"), ["crashes"], "crash"),
    "a fusion": (between_two_ops("fused = Exp(a) [wrong_fused] b = Sin(fused)"), ["fused", "wrong_fused"], "values"),
    "a fusion that throws": (
        between_two_ops("fused = Exp(a) [refused_fused] b = Sin(fused)"),
        ["fused", "refused_fused"],
        "crash",
    ),
    "with dynamic shapes": (between_two_ops("[wrong_dynamic] b = Sin(a)", rows="n"), ["wrong_dynamic"], "values"),
    "only untouched": (between_two_ops("[wrong_untouched] b = Sin(a)", name="untouched"), [], "values"),
}


@pytest.mark.parametrize(("model", "nodes", "kind"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named_and_reproduced(model, nodes, kind, tmp_path):
    report = verify(model, INPUTS, "planted", repro=tmp_path)
    (finding,) = report.findings
    assert (report.verdict, finding.severity, finding.nodes, finding.kind) == ("fail", "error", nodes, kind)
    assert_reproduces(tmp_path, finding)


def test_a_fault_whose_condition_does_not_hold_is_no_finding():
    graph = """g (float[3,4] x) => (float[3,4] fused, float[3,4] y) {
        fused = Exp(x) wrong_fused = Sin(fused) wrong_dynamic = Cos(wrong_fused)
        [wrong_untouched] y = Neg(wrong_dynamic)
    }"""
    report = verify(parse(graph), INPUTS, "planted")
    assert (report.verdict, report.findings, set(statuses(report, "planted").values())) == ("pass", [], {"agrees"})


TWO_FUSIONS = between_two_ops(
    """fused_1 = Exp(a) wrong_fused = Sin(fused_1) s = Sub(wrong_fused, x)
    fused_2 = Abs(s) [refused_fused] b = Neg(fused_2)"""
)


def test_several_fused_faults_are_all_found():
    report = verify(TWO_FUSIONS, INPUTS, "planted")
    assert sorted(blamed(report)) == [["fused_1", "wrong_fused"], ["fused_2", "refused_fused"]]
    assert [statuses(report, "planted")[node] for node in "asy"] == ["agrees", "downstream", "downstream"]


def test_search_out_of_time_gives_the_group_so_far():
    (finding,) = verify(TWO_FUSIONS, INPUTS, "planted", search_seconds=0).findings
    assert {"fused_2", "refused_fused"} <= set(finding.nodes)
    assert "time for searching ran out" in finding.message


def test_fault_inside_a_branch_is_named():
    graph = """g (bool c, float[3,4] x) => (float[3,4] y) {
        t = Tanh(x)
        choice = If(c) <
            then_branch = yes () => (float[3,4] a) { [wrong] a = Exp(t) },
            else_branch = no () => (float[3,4] b) { b = Neg(t) }
        >
        y = Sin(choice)
    }"""
    assert blamed(verify(parse(graph), INPUTS | {"c": np.array(True)}, "planted")) == [["wrong"]]


def test_fused_fault_inside_a_loop_is_named():
    graph = """g (float[3,4] x) => (float[3,4] y) <int64 turns = {1}, bool go = {1}> {
        loop = Loop(turns, go, x) <body = body (int64 i, bool on, float[3,4] v) => (bool still, float[3,4] w) {
            still = Identity(on) [fused] e = Exp(x) [wrong_fused] w = Mul(e, v)
        }>
        y = Neg(loop)
    }"""
    assert blamed(verify(parse(graph), INPUTS, "planted")) == [["fused", "wrong_fused"]]


def test_fused_fault_inside_a_function_is_named():
    graph = """g (float[3,4] x) => (float[3,4] y) { call = local.wave(x) y = Neg(call) }
    <domain: "local", opset_import: ["": 18]>
    wave (p) => (r) { [fused] e = Exp(p) [wrong_fused] r = Sin(e) }"""
    assert blamed(verify(parse(graph), INPUTS, "planted")) == [["fused", "wrong_fused"]]
