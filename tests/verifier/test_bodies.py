"""Branches, loops and functions: every node in one is an obligation, whether or not an input takes it."""

import numpy as np
import pytest

import opblame
from benchmarks.planting import scramble_names
from tests.models import normal, parse, save
from tests.verifier.checks import assert_reproduces, blamed, statuses, verify

X = {"x": normal(2, 3)}
YES, NO = {"c": np.array(True), **X}, {"c": np.array(False), **X}


def choice(otherwise, name="y"):
    return f"""{name} = If(c) <
        then_branch = yes () => (float[] {name}_a) {{ {name}_a = Sin(x) }},
        else_branch = no () => (float[] b) {{ {otherwise} }}>"""


def loop(step, trips="n"):
    return f"""y = Loop({trips}, "", x) <body = body (int64 i, bool on, float[] v) => (bool still, float[] b) {{
        still = Identity(on) {step} }}>"""


def model(nodes, inputs="bool c, float[2,3] x", constants="", functions=""):
    return parse(f"g ({inputs}) => (float[] y) {constants} {{ {nodes} }} {functions}")


FUNCTION = '<domain: "local", opset_import: ["": 18]> pick (c, x) => (y) {{ {} }}'
TRIPS = "int64 n, bool c, float[2,3] x"
# Each makes a model in which the given node, which writes `b`, is not run on the inputs.
UNTAKEN = {
    "a branch": (lambda node: model(choice(node)), YES),
    "a loop of no trips": (lambda node: model(loop(node), TRIPS), {"n": np.array(0), **YES}),
    "a branch in a loop": (
        lambda node: model(
            loop(choice(node, "z") + " w = Add(v, z)").replace("float[] b) {\n", "float[] w) {\n"), TRIPS
        ),
        {"n": np.array(2), **YES},
    ),
    "a branch in a function": (
        lambda node: model("y = local.pick(c, x)", functions=FUNCTION.format(choice(node))),
        YES,
    ),
}


@pytest.mark.parametrize(("make", "inputs"), UNTAKEN.values(), ids=UNTAKEN)
def test_what_no_input_takes_is_checked_on_what_it_captures(make, inputs, tmp_path):
    right = make("[act] b = Sigmoid(x)")
    report = verify(right, inputs, converted=save(tmp_path, "same.onnx", right))
    assert (report.verdict, report.findings) == ("pass", [])

    converted = save(tmp_path, "wrong.onnx", make("[act] b = Relu(x)"))
    (finding,) = verify(right, inputs, converted=converted, repro=tmp_path).findings
    assert (finding.severity, finding.nodes, finding.holders[0][0].path) == ("error", ["act"], "y")
    assert "which these inputs do not take" in finding.message
    assert_reproduces(tmp_path, finding)

    assert blamed(verify(make("[wrong] b = Sigmoid(x)"), inputs, "planted")) == [["wrong"]]


def test_a_constant_in_an_untaken_branch_is_compared_in_a_renamed_file(tmp_path):
    right, wrong = (model(choice(f"b = Constant<value = float[1] {{{value}}}>()")) for value in (1, 2))
    scramble_names(wrong)
    (finding,) = verify(right, YES, converted=save(tmp_path, "wrong.onnx", wrong)).findings
    assert finding.paths == ["y/else_branch/b"]


def test_a_branch_that_cannot_run_on_what_it_captures_is_open_until_an_input_takes_it():
    guarded = model(choice("b = Gather(x, at)"), "bool c, float[2,3] x, int64 at")
    report = verify(guarded, {**YES, "at": np.array(9)})
    (gap,) = report.targets[0].gaps
    assert (report.verdict, gap.reason, gap.nodes) == ("incomplete", "untaken", ["y"])
    assert gap.message.startswith("the else_branch of y: no input takes it")
    assert statuses(report, "onnxruntime") == {"y": "not_checked", "Sin#0": "agrees", "Gather#0": "not_checked"}
    assert verify(guarded, [{**YES, "at": np.array(9)}, {**NO, "at": np.array(1)}]).verdict == "pass"


@pytest.mark.parametrize(("dims", "verdict"), [("2,3", "pass"), ("n,3", "pass"), ("2,m", "incomplete")])
def test_a_branch_that_the_declared_shapes_rule_out_is_no_obligation(dims, verdict):
    nodes = f"shape = Shape(x) size = Gather(shape, one) c = Greater(size, one) {choice('b = Gather(x, nine)')}"
    guarded = model(nodes, f"float[{dims}] x", "<int64 one = {1}, int64 nine = {9}>")
    assert verify(guarded, X).verdict == verdict


def test_a_converted_file_that_has_lost_a_branch_does_not_pass(tmp_path):
    traced = save(tmp_path, "traced.onnx", model("y = Sin(x)"))
    assert verify(model(choice("b = Cos(x)")), YES, converted=traced).verdict == "incomplete"
    assert verify(model(choice("b = Cos(x)")), [YES, NO], converted=traced).verdict == "fail"


def test_a_converted_file_that_has_gained_a_branch_does_not_pass(tmp_path):
    branching = save(tmp_path, "branching.onnx", model(choice("b = Cos(x)")))
    assert verify(model("y = Sin(x)"), YES, converted=branching).verdict == "incomplete"


@pytest.mark.parametrize("inputs", [YES, NO], ids=["beside it", "in it"])
def test_a_random_op_in_a_branch_excuses_no_other(inputs, tmp_path):
    text = """y = If(c) <then_branch = yes () => (float[] a) {{ a = Softmax<axis = {0}>(x) }},
        else_branch = no () => (float[] b) {{ r = RandomNormalLike(x) s = Softmax<axis = {1}>(x) b = Add(r, s) }}>"""
    right = model(text.format(1, 1))
    assert verify(right, inputs, converted=save(tmp_path, "same.onnx", right)).verdict == "pass"
    wrong = model(text.format(*((0, 1) if inputs is YES else (1, 0))))
    (finding,) = verify(right, inputs, converted=save(tmp_path, "wrong.onnx", wrong)).findings
    assert finding.ops == ["Softmax"]


def test_an_op_that_nothing_reaches_inside_a_branch_is_open():
    found = "big = Greater(x, ten) at = NonZero(big) f = Cast<to = 1>(at) b = ReduceSum(f)"
    report = verify(model(choice(found), constants="<float ten = {10}>"), NO)
    assert (report.verdict, [gap.reason for gap in report.targets[0].gaps]) == ("incomplete", ["empty"])


def test_a_loop_that_gathers_into_an_empty_tensor_passes():
    text = """y = Loop(three, "", none) <body = body (int64 i, bool on, float[n,3] v) => (bool still, float[m,3] b) {
        still = Identity(on) t = Tanh(v) b = Concat<axis = 0>(t, x) }>"""
    gathering = model(text, "float[2,3] x", "<int64 three = {3}, float[0,3] none = {}>")
    assert verify(gathering, X).verdict == "pass"


def test_functions_that_expand_past_the_limit_are_refused():
    head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    levels = [f"{head} f{n} (p) => (r) {{ q = local.f{n + 1}(p) r = local.f{n + 1}(q) }}" for n in range(40)]
    functions = " ".join([*levels, f"{head} f40 (p) => (r) {{ r = Sin(p) }}"])
    with pytest.raises(opblame.InputError, match="OPBLAME_MAX_NODES"):
        verify(model("y = local.f0(x)", "float[2,3] x", functions=functions), X)


def test_a_loop_of_no_trips_is_followed_past_a_first_state_of_zeros(tmp_path):
    text = loop("t = {}(x, v) b = Tanh(t)").replace('"", x)', '"", zeros)')
    right, wrong = (
        model(text.replace("{}", op), TRIPS, "<float[2,3] zeros = {0, 0, 0, 0, 0, 0}>") for op in ("Add", "Sub")
    )
    inputs = {"n": np.array(0), **YES}
    assert verify(right, inputs, converted=save(tmp_path, "same.onnx", right)).verdict == "pass"
    assert verify(right, inputs, converted=save(tmp_path, "wrong.onnx", wrong)).verdict == "fail"


def test_a_sample_that_takes_a_branch_has_the_last_word(tmp_path):
    right = model(choice("[act] b = Relu(x)"))
    positive = {**NO, "x": np.abs(X["x"])}
    same_there = save(tmp_path, "abs.onnx", model(choice("[act] b = Abs(x)")))
    assert verify(right, [YES, positive], converted=same_there).findings == []
    (finding,) = verify(right, [YES, NO], converted=same_there).findings
    assert (finding.nodes, "do not take" in finding.message) == (["act"], False)
