"""Every kind of fault that a runtime can have, planted by `tests/plugin`, is blamed on the nodes that have it."""

import pytest

from tests.models import normal, parse
from tests.verifier.checks import assert_reproduces, statuses, verify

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
