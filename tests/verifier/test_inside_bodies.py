"""A fault in a body that runs is blamed on the node in it, on targets, between graphs and at each precision."""

from datetime import date

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import pytest

from opblame.ci.waivers import Waiver
from opblame.converters.onnx_nodes import nested
from tests.core.made_up import waiving
from tests.models import normal, parse, save
from tests.verifier.checks import assert_reproduces, verify

INPUTS = {"c": np.array(True), "x": normal(4, 6)}
RIGHT = "[mix] m = MatMul(v, w) [act] t = Tanh(m) [end] b = Add(t, v)"
FUNCTION = '<domain: "local", opset_import: ["": 18]> block (v, w) => (b) { @ }'
CHOICE = """{0} = If(c) <then_branch = yes () => (float[] b) {{ [copy] v = Identity({1}) @ }},
    else_branch = no () => (float[] e) {{ e = Cos({1}) }}>"""
LOOP = """h, all = Loop(four, "", s) <body = trip (int64 i, bool on, float[4,6] {0}) =>
    (bool go, float[4,6] {1}, float[4,6] seen) {{ go = Identity(on) {2} seen = Neg({1}) }}> side = ReduceMax(all)"""
SCAN = """h, all = Scan(s, rows) <num_scan_inputs = 1, scan_output_axes = [1], scan_output_directions = [1],
    body = trip (float[4,6] state, float[6] row) => (float[4,6] b, float[4,6] seen)
    { [join] v = Add(state, row) @ seen = Neg(b) }> side = Flatten(all)"""
# The nodes that make `h` and `side` of `s`, any function, and what the paths inside begin with.
HOLDERS = {
    "If": (CHOICE.format("h", "s") + " side = Abs(s)", "", "h/then_branch/"),
    "Loop": (LOOP.format("v", "b", "@"), "", "h/"),
    "Scan": ("rows = Abs(x) " + SCAN, "", "h/"),
    "function": ("h = local.block(s, w) side = Abs(s)", FUNCTION, "h/"),
    "If in a Loop": (LOOP.format("u", "z", "[pick] " + CHOICE.format("z", "u")), "", "h/pick/then_branch/"),
}
each_holder = pytest.mark.parametrize("holder", HOLDERS)


def model(holder, body=RIGHT):
    nodes, function, _ = HOLDERS[holder]
    text = f"g (bool c, float[4,6] x) => (float[] y, float[] side) {{ s = Sin(x) {nodes} y = Neg(h) }} {function}"
    return parse(text.replace("@", body), w=normal(6, 6) / 3, four=np.array(4))


def rename(scope):
    """The nodes of RIGHT, and the tensors between them."""
    for node in (inner for outer in scope.node for inner in nested(outer)):
        node.name = node.name[::-1]
        for names in (node.input, node.output):
            names[:] = [f"{name}_new" if name in ("m", "t") else name for name in names]


def errors(report):
    return [finding.paths for finding in report.findings if finding.severity == "error"]


@each_holder
def test_a_target_is_blamed_for_the_node_inside(holder, tmp_path):
    report = verify(model(holder, RIGHT.replace("[act]", "[wrong]")), INPUTS, "planted", repro=tmp_path)
    place = HOLDERS[holder][2]
    assert errors(report) == [[f"{place}wrong"]]
    rows = {row.path: row for row in report.ops}
    statuses = [rows[path].status for path in ("s", "h", f"{place}mix", f"{place}wrong", f"{place}end", "y")]
    assert statuses == ["agrees", "downstream", "agrees", "guilty", "downstream", "downstream"]
    assert rows[f"{place}end"].inputs[0] == f"{place}wrong"
    assert_reproduces(tmp_path, report.findings[0])
    assert waiving(report, report.findings) == "accepted"


@each_holder
@pytest.mark.parametrize("renamed", [False, True])
def test_a_conversion_is_blamed_for_each_node_inside(holder, renamed, tmp_path):
    wrong = model(holder, RIGHT.replace("MatMul", "Gemm<alpha = 1.01>").replace("Add", "Sub"))
    for scope in (wrong.graph, *wrong.functions) if renamed else ():
        rename(scope)
    report = verify(model(holder), INPUTS, converted=save(tmp_path, "wrong.onnx", wrong))
    place = HOLDERS[holder][2]
    assert [path for paths in errors(report) for path in paths] == [f"{place}mix", f"{place}end"]
    assert waiving(report, report.findings) == "accepted"


@each_holder
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
def test_a_healthy_body_is_checked_at_each_precision(holder, precision):
    report = verify(model(holder), INPUTS, precision=precision)
    assert (report.verdict, report.findings) == ("pass", [])
    rows = [row for row in report.ops if row.node == "mix"]
    assert {row.status for row in rows} == {"agrees"}
    assert precision == "fp32" or next(row.error for row in rows if row.target == "onnx") > 1e-5


@each_holder
def test_an_overflow_inside_is_named_and_cured(holder):
    steps = """big = Constant<value = float {400}>() m = Mul(v, big)
        [square] q = Mul(m, m) [root] r = Sqrt(q) b = Div(r, big)"""
    report = verify(model(holder, steps), INPUTS, precision="fp16")
    place = HOLDERS[holder][2]
    assert errors(report) == [[f"{place}square"]]
    assert report.findings[0].rewrite.values == (f"{place}square", f"{place}root")


def test_an_overflow_inside_a_model_given_in_halves_is_named():
    steps = "n = Cast<to = 10>(v) big = Constant<value = float16 {24000}>() m = Mul(n, big) [square] q = Mul(m, m)"
    assert errors(verify(model("If", f"{steps} b = Cast<to = 1>(q)"), INPUTS)) == [["h/then_branch/square"]]


@pytest.mark.parametrize("holder", ["If", "function"])
@pytest.mark.parametrize("taken", [True, False])
def test_a_refusal_names_the_node_inside(holder, taken):
    report = verify(model(holder, RIGHT.replace("[act]", "[refused]")), INPUTS | {"c": np.array(taken)}, "planted")
    assert [(finding.kind, finding.nodes) for finding in report.findings] == [("unsupported", ["refused"])]


def test_a_group_inside_is_found():
    report = verify(model("If", RIGHT.replace("[mix]", "[fused]").replace("[act]", "[wrong_fused]")), INPUTS, "planted")
    assert [finding.nodes for finding in report.findings] == [["fused", "wrong_fused"]]


@pytest.mark.parametrize("holder", ["If", "Loop"])
def test_a_fault_of_the_holder_is_not_hidden_by_one_inside(holder):
    both = model(holder, RIGHT.replace("[act]", "[wrong]"))
    next(node for node in both.graph.node if node.name == "h").name = "wrong_holder"
    assert [finding.nodes for finding in verify(both, INPUTS, "planted").findings] == [["wrong_holder"], ["wrong"]]


def test_a_changed_trip_count_is_not_hidden_by_a_fault_inside(tmp_path):
    wrong = model("Loop", RIGHT.replace("Tanh", "Sigmoid"))
    wrong.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(np.array(3), "four"))
    assert errors(verify(model("Loop"), INPUTS, converted=save(tmp_path, "wrong.onnx", wrong))) == [["h"], ["h/act"]]


def test_swapped_branches_are_the_fault_of_the_if(tmp_path):
    wrong = model("If")
    yes, no = wrong.graph.node[1].attribute
    yes.name, no.name = no.name, yes.name
    assert errors(verify(model("If"), INPUTS, converted=save(tmp_path, "wrong.onnx", wrong))) == [["h"]]


def test_a_fault_in_a_late_trip_is_found(tmp_path):
    text = """g (float[3] x) => (float[] y) {{ y = Loop(ten, "", x) <body = trip (int64 i, bool on, float[3] v) =>
        (bool go, float[3] b) {{ go = Identity(on) s = Add(v, one) [limit] b = Min(s, {}) }}> }}"""
    weights = {"ten": np.array(10), "one": np.float32(1), "low": np.float32(7), "high": np.float32(99)}
    right, wrong = (parse(text.format(limit), **weights) for limit in ("high", "low"))
    report = verify(right, {"x": np.float32([0, 0.1, 0.2])}, converted=save(tmp_path, "wrong.onnx", wrong))
    assert errors(report) == [["y/limit"]]


def test_a_function_is_searched_where_it_was_inlined(tmp_path):
    right, wrong = (
        onnx.inliner.inline_local_functions(model("function", b)) for b in (RIGHT, RIGHT.replace("Add", "Sub"))
    )
    assert verify(model("function"), INPUTS, converted=save(tmp_path, "right.onnx", right)).verdict == "pass"
    assert errors(verify(model("function"), INPUTS, converted=save(tmp_path, "wrong.onnx", wrong))) == [["h/end"]]


def test_a_waiver_covers_what_is_inside_a_node_but_no_namesake():
    (finding,) = verify(model("If in a Loop", RIGHT.replace("[act]", "[wrong]")), INPUTS, "planted").findings

    def covers(**keys):
        return Waiver(reason="Reported", expires=date(2030, 1, 1), **keys).matches("model.onnx", finding)

    assert all(covers(nodes=[path]) for path in ("h", "h/pick", "h/pick/then_branch/wrong"))
    assert all(covers(ops=[op]) for op in ("Loop", "If", "Tanh"))
    assert not any(covers(nodes=[path]) for path in ("wrong", "h/pick/then_branch/mix", "s"))


def test_a_fingerprint_inside_does_not_depend_on_the_inputs_and_tells_branches_apart():
    text = """g (bool c, float[4,6] x) => (float[] y) {{
        y = If(c) <then_branch = yes () => (float[] a) {{ [{}] a = Sin(x) }},
        else_branch = no () => (float[] b) {{ [{}] b = Sin(x) }}> }}"""
    prints = [
        verify(parse(text.format(*names)), INPUTS | {"c": np.array(taken)}, "planted").findings[0].fingerprint
        for names, taken in ((("wrong", "right"), True), (("wrong", "right"), False), (("right", "wrong"), False))
    ]
    assert prints[0] == prints[1] != prints[2]


@pytest.mark.parametrize("target", ["openvino", "tensorrt-network"])
@pytest.mark.parametrize("holder", ["If", "function"])
def test_other_targets_are_checked_inside(holder, target):
    report = verify(model(holder), INPUTS, target)
    assert [row.status for row in report.ops if row.node in ("mix", "act", "end")] == ["agrees"] * 3


def test_tensorrt_gets_each_lowered_function_under_its_own_name():
    pytest.importorskip("tensorrt_rtx")
    assert verify(model("function"), INPUTS, "tensorrt-network", precision="fp16").verdict == "pass"


@each_holder
def test_half_precision_only_inside_a_body_is_checked(holder):
    body = "half = Cast <to = 10> (v) t = Tanh(half) b = Cast <to = 1> (t)"
    assert verify(model(holder, body), INPUTS).verdict != "incomplete"


def test_a_branch_that_a_fixed_axis_rules_out_may_be_folded_away():
    source = """g (float[n,6] x) => (float[n,6] y) { width = Shape <start = 1> (x) c = Equal(width, six)
        y = If(c) <then_branch = yes () => (float[n,6] a) { a = Sin(x) },
                   else_branch = no () => (float[n,6] b) { b = Cos(x) }> }"""
    folded = parse("g (float[n,6] x) => (float[n,6] y) { y = Sin(x) }")
    assert verify(parse(source, six=np.array([6])), converted=folded).verdict == "pass"


def test_an_optimisers_own_op_inside_a_branch_is_checked_by_its_source(tmp_path):
    source = """g (bool c, float[1,8,5,5] x) => (float[1,16,5,5] y) {
        y = If(c) <then_branch = yes () => (float[1,16,5,5] a) { m = Conv(x, w) a = Relu(m) },
                   else_branch = no () => (float[1,16,5,5] b) { n = Conv(x, w) b = Tanh(n) }> }"""
    file, options = save(tmp_path, "model.onnx", parse(source, w=normal(16, 8, 1, 1))), onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(file, options)
    assert verify(file, converted=tmp_path / "optimised.onnx").verdict == "pass"
