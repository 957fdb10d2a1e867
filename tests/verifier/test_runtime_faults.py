"""Faults that are live in the runtimes. When a release mends one, its row has to go."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from opblame.verifier.execution.workspace import Workspace
from tests.models import normal, parse, save
from tests.verifier.checks import assert_reproduces, blamed, statuses, verify


@dataclass
class Case:
    target: str
    graph: str
    inputs: dict
    nodes: list
    stage: str
    kind: str = "values"
    remedy: str = ""
    severity: str = "error"
    weights: dict = field(default_factory=dict)


CASES = {
    "a fusion that changes the result": Case(
        "onnxruntime",
        """g (int32[3] a, int32[3] b) => (int32[3] y) <int32 one = {1}> {
            n = Neg(a) d = Div(one, n) m = Mul(d, b) y = Neg(m)
        }""",
        {"a": np.int32([2, 3, 1]), "b": np.int32([8, 9, 5])},
        ["d", "m"],
        "optimize",
        remedy="DivMulFusion",
    ),
    "a fusion that throws": Case(
        "onnxruntime",
        """g (int32[3] x) => (int32[3] y) <int32 lo = {-1}, int32 hi = {5}> {
            n = Neg(x) r = Relu(n) c = Clip(r, lo, hi) y = Neg(c)
        }""",
        {"x": np.int32([-9, 3, -1])},
        ["r", "c"],
        "optimize",
        "crash",
        "FuseReluClip",
    ),
    "a node dropped only between others": Case(
        "onnxruntime",
        "g (double[2] x) => (double[2] y) <double tiny = {1e-100}> { r = Relu(x) a = Add(r, tiny) y = Log(a) }",
        {"x": np.float64([-1, 2])},
        ["a"],
        "optimize",
        remedy="NoopElimination",
    ),
    "a rounding skipped on purpose": Case(
        "onnxruntime",
        "g (float[8] x) => (float[8] y) { h = Cast<to = 10>(x) a = Abs(h) f = Cast<to = 1>(a) y = Sin(f) }",
        {"x": 2048 * normal(8)},
        ["h", "a", "f"],
        "optimize",
        severity="warning",
    ),
    "an op refused at run time": Case(
        "onnxruntime",
        """g (float[1,1,7] x) => (float[1,1,7] y) {
            c = Conv<auto_pad = "SAME_UPPER", dilations = [2]>(x, w) y = Neg(c)
        }""",
        {"x": normal(1, 1, 7)},
        ["c"],
        "execute",
        "unsupported",
        weights={"w": normal(1, 1, 3)},
    ),
    "an op with no translation": Case(
        "openvino",
        "g (float[2,2] x) => (float y) { t = Tanh(x) d = Det(t) y = Neg(d) }",
        {"x": normal(2, 2)},
        ["d"],
        "convert",
        "unsupported",
    ),
    "a crash": Case(
        "openvino",
        "g (float[0,2,3] x) => (float[0,3] y) <int64 at = {0}> { t = Tanh(x) s = Gather<axis = 1>(t, at) y = Neg(s) }",
        {"x": normal(0, 2, 3)},
        ["s"],
        "convert",
        "crash",
    ),
    "integers computed in 32 bits": Case(
        "openvino",
        "g (int64[3] x) => (int64[3] y) <int64 axis = {0}> { s = CumSum(x, axis) y = Neg(s) }",
        {"x": np.int64([2**30] * 3)},
        ["s"],
        "execute",
    ),
    "a softmax that is none": Case(
        "openvino",
        """g (float[3,3] x) => (float[3,3] y) <int64[1] last = {1}> {
            e = Exp(x) s = ReduceSum<keepdims = 0>(e, last) d = Div(e, s) y = Neg(d)
        }""",
        {"x": normal(3, 3)},
        ["e", "s", "d"],
        "optimize",
    ),
    "a wrong default in the parser": Case(
        "tensorrt-network",
        "g (float[3,3] x) => (float[3,3] y) { t = Trilu(x) y = Sin(t) }",
        {"x": normal(3, 3)},
        ["t"],
        "convert",
    ),
    "a wrong shape from the parser": Case(
        "tensorrt-network",
        """g (float[1,1,2,2] x) => (float[1,1,1,1] y) {
            p = MaxPool<kernel_shape = [1, 1], strides = [2, 2], ceil_mode = 1>(x) y = Sin(p)
        }""",
        {"x": normal(1, 1, 2, 2)},
        ["p"],
        "convert",
        "shape",
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_fault_is_named_and_reproduced(case, tmp_path):
    model = parse(case.graph, 22, **case.weights)
    report = verify(model, case.inputs, case.target, repro=tmp_path)
    (finding,) = report.findings
    assert (finding.severity, finding.nodes, finding.stage, finding.kind) == (
        case.severity,
        case.nodes,
        case.stage,
        case.kind,
    )
    assert case.remedy in finding.remedy
    assert report.verdict == ("fail" if case.severity == "error" else "pass")
    assert_reproduces(tmp_path, finding)


TWO_FUSIONS = """g (int32[3] a, int32[3] b) => (int32[3] y) <int32 one = {1}, int32 lo = {-1}, int32 hi = {5}> {
    n = Neg(a) d = Div(one, n) m = Mul(d, b) s = Sub(m, a) r = Relu(s) c = Clip(r, lo, hi) y = Neg(c)
}"""
INTEGERS = {"a": np.int32([-2, -3, 1]), "b": np.int32([8, 9, 5])}


def test_several_fused_faults_are_all_found():
    report = verify(parse(TWO_FUSIONS), INTEGERS)
    assert sorted(blamed(report)) == [["d", "m"], ["r", "c"]]
    assert statuses(report, "onnxruntime") | {"d": "", "m": "", "r": "", "c": ""} == {
        **dict.fromkeys("dmrc", ""),
        "n": "agrees",
        "s": "downstream",
        "y": "downstream",
    }


def test_search_out_of_time_gives_the_group_so_far():
    (finding,) = verify(parse(TWO_FUSIONS), INTEGERS, search_seconds=0).findings
    assert {"r", "c"} <= set(finding.nodes)
    assert "time for searching ran out" in finding.message


def test_fault_inside_a_branch_names_the_enclosing_node():
    graph = """g (bool c, float[3,3] x) => (float[3,3] y) {
        t = Tanh(x)
        choice = If(c) <
            then_branch = yes () => (float[3,3] a) { a = Trilu(t) },
            else_branch = no () => (float[3,3] b) { b = Neg(t) }
        >
        y = Sin(choice)
    }"""
    assert blamed(verify(parse(graph), {"c": np.array(True), "x": normal(3, 3)}, "tensorrt-network")) == [["choice"]]


def test_fused_fault_inside_a_loop_names_the_enclosing_node():
    graph = """g (int32[3] a, int32[3] b) => (int32[3] y) <int64 turns = {1}, bool go = {1}> {
        loop = Loop(turns, go, b) <body = body (int64 i, bool on, int32[3] v) => (bool still, int32[3] w)
            <int32 one = {1}> {
            still = Identity(on) n = Neg(a) d = Div(one, n) m = Mul(d, v) w = Neg(m)
        }>
        y = Neg(loop)
    }"""
    assert blamed(verify(parse(graph), INTEGERS)) == [["loop"]]


def test_fused_fault_inside_a_function_names_the_call():
    graph = """g (int32[3] a, int32[3] b) => (int32[3] y) { call = local.ratio(a, b) y = Neg(call) }
    <domain: "local", opset_import: ["": 18]>
    ratio (p, q) => (r) { one = Constant<value = int32 {1}>() n = Neg(p) d = Div(one, n) m = Mul(d, q) r = Neg(m) }"""
    assert blamed(verify(parse(graph), INTEGERS)) == [["call"]]


def test_one_run_lists_every_op_that_tensorrt_refuses():
    graph = """g (float[1,1,4,4] x) => (float[1,1] d, int64[4,n] z, float[1,1,4,4] m) {
        p = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x) t = Tanh(p) d = Det(t) z = NonZero(t) m = Trilu(x)
    }"""
    report = verify(parse(graph), {"x": normal(1, 1, 4, 4)}, "tensorrt-network")
    assert sorted(blamed(report)) == [["d"], ["m"], ["p"], ["z"]]
    assert next(finding.layers for finding in report.findings if finding.nodes == ["m"])


def test_tensorrt_computing_doubles_as_floats_is_one_finding():
    report = verify(
        parse("g (double[4] x) => (double[4] y) { s = Sin(x) y = Exp(s) }"), {"x": np.arange(4.0)}, "tensorrt-network"
    )
    assert [(finding.kind, finding.nodes) for finding in report.findings] == [("dtype", ["s", "y"])]


def test_only_a_probe_shows_it_so_it_is_a_warning():
    report = verify(parse("g (float[6] x) => (float[6] y) { s = Softplus(x) y = Log(s) }"), target="openvino")
    assert report.verdict == "pass"
    (finding,) = [finding for finding in report.findings if "s" in finding.nodes]
    assert finding.sample.startswith("probe")


def test_a_hang_ends_the_child_and_the_next_run_gets_a_new_one(tmp_path):
    graph = """g (int64 turns, float v) => (float y) <bool go = {1}> {
        y = Loop(turns, go, v) <body = body (int64 i, bool on, float a) => (bool still, float b) {
            still = Identity(on) b = Sin(a)
        }>
    }"""
    model = save(tmp_path, "loop.onnx", parse(graph))
    with Workspace({}) as space:
        endless, short = (space.store({"turns": np.array(n), "v": np.array(1, np.float32)}) for n in (2**60, 1))
        runtime = space.runtime("onnxruntime")
        assert runtime.run(model, endless, 1, 0, False, {}).phase == "hang"
        assert runtime.run(model, short, 60, 0, False, {}).outputs["y"].array() == pytest.approx(np.sin(1))
