"""Sizes that a file holds though it declares their axes dynamic."""

import numpy as np
import onnx
import pytest

from opblame.converters.onnx_nodes import nested, subgraphs
from tests.models import normal, parse
from tests.verifier.checks import blamed, reproduce, verify


def model(body, takes="float[batch, seq, 4] x", **weights):
    arrays = {name: np.array(value) if isinstance(value, list | int) else value for name, value in weights.items()}
    return parse(f"g ({takes}) => (float[?, ?, ?] y) {{ {body} }}", **arrays)


POSITIONS = "shape = Shape(x) n = Gather(shape, one) at = Range(zero, n, one) "
COUNTING = {"one": 1, "zero": 0}

BAKED = {
    "a batch": (model("a = Sin(x) held = Reshape(a, s) y = Cos(held)", s=[1, 7, 4], takes="float[batch, 7, 4] x"), 1),
    "a batch that only a later node fails on": (
        model("held = Reshape(x, s) a = Sin(held) y = MatMul(a, w)", "float[n, 3, 4] x", s=[1, 1, -1], w=normal(12, 2)),
        1,
    ),
    "a length that no sample has": (model("held = Reshape(x, s) y = Sin(held)", s=[0, 20, 4]), 20),
    "a batch times heads": (model("held = Reshape(x, s) y = Sin(held)", "float[batch, 3, 4] x", s=[10, 3, 2]), 5),
    "an expanded token": (
        model("held = Expand(t, s) y = Concat<axis = 1>(held, x)", t=normal(1, 1, 4), s=[1, 1, 4]),
        1,
    ),
    "a folded state": (model("held = Concat<axis = 1>(h, x) y = Sin(held)", h=np.zeros((1, 1, 4), "f")), 1),
    "a folded mask": (
        model("held = Add(x, m) y = Sin(held)", "float[2, n, n] x", m=np.triu(np.full((10, 10), -9, "f"), 1)),
        10,
    ),
    "a squeezed batch": (model("held = Squeeze(x, a) y = Unsqueeze(held, a)", a=[0]), 1),
}


@pytest.mark.parametrize(("baked", "size"), BAKED.values(), ids=BAKED)
def test_the_node_that_holds_a_size_is_named(baked, size):
    report = verify(baked)
    assert blamed(report) == [["held"]], str(report)
    assert f"runs only at {size}:" in report.findings[0].message
    assert not [sample for sample in report.samples if sample.rejected and sample.origin != "probe"]
    assert not [line for target in report.targets for line in target.not_checked]


def test_every_holder_of_both_axes_is_named():
    body = "first = Reshape(x, s) a = Sin(first) fine = Reshape(a, free) second = Reshape(fine, t) y = Cos(second)"
    report = verify(model(body, s=[1, 12, 2, 2], free=[0, 0, -1], t=[1, 12, 4]), normal(3, 5, 4))
    assert blamed(report) == [["first", "second"]]


def test_a_given_sample_that_it_rejects_is_a_finding_with_a_reproducer(tmp_path):
    report = verify(BAKED["a batch"][0], [normal(3, 7, 4), normal(4, 7, 4)], repro=tmp_path)
    assert (blamed(report), report.findings[0].sample) == ([["held"]], report.samples[0].name)
    assert [(sample.origin, sample.rejected) for sample in report.samples] == [("given", "")] * 2 + [("generated", "")]
    done = reproduce(tmp_path, report.findings[0])
    assert done.returncode
    assert "cannot be reshaped" in done.stdout + done.stderr


def test_with_given_inputs_that_work_it_is_a_warning():
    report = verify(BAKED["a batch"][0], normal(1, 7, 4))
    assert (report.verdict, blamed(report, "warning")) == ("pass", [["held"]])


@pytest.mark.parametrize("lengths", [[5], [14], [7, 5], [5, 7]], ids=str)
def test_a_given_sample_on_a_baked_product_of_sizes_is_an_error(lengths):
    flattening = parse("g (float[b, t, 4] x) => (float[b, n] y) { a = Relu(x) y = Reshape(a, s) }", s=np.array([0, 28]))
    report = verify(flattening, [normal(2, length, 4) for length in lengths])
    assert (blamed(report), blamed(report, "warning"), report.notes) == ([["y"]], [], []), str(report)
    assert "runs only at 7:" in report.findings[0].message


def test_the_sides_of_a_flattened_image_are_found():
    flattening = parse("g (float[b, 3, h, w] x) => (float[b, n] y) { y = Reshape(x, s) }", s=np.array([0, 363]))
    assert blamed(verify(flattening, normal(2, 3, 8, 6))) == [["y"]]


def test_a_refused_sample_is_held_against_one_that_works():
    body = "a = Slice(x, one, end, one) y = Reshape(a, s)"
    shortened = model(body, one=[1], end=[2**30], s=[0, 1, 28])
    report = verify(shortened, [normal(2, 4, 4), normal(2, 8, 4)])
    assert (blamed(report), blamed(report, "warning"), report.notes) == ([["y"]], [], []), str(report)


HELD = "u = Sin(x) held = Reshape(u, s)"
FUNCTIONS = """
    <domain: "l", opset_import: ["": 20]> Fixed (x, s) => (held) { u = Sin(x) held = Reshape(u, s) }
    <domain: "l", opset_import: ["": 20]> Dense (x, w) => (product) { product = MatMul(x, w) }
    <domain: "l", opset_import: ["": 20, "l": 1]> Outer (x, s) => (inner) { inner = l.Fixed(x, s) }
"""


def branching(result, then, other):
    sides = (
        f"{side} = g () => (float {text.rpartition(' = ')[0].split()[-1]}) {{ {text} }}"
        for side, text in (("then_branch", then), ("else_branch", other))
    )
    return f"{result} = If(c) <{', '.join(sides)}>"


def looping(step, results="y", rows=""):
    takes = "int64 i, bool on, float h"
    return f"{results} = Loop(n, , x) <body = b ({takes}) => (bool go, float o{rows}) {{ go = Identity(on) {step} }}>"


def holding(body, s=(1, 4)):
    head = '<ir_version: 10, opset_import: ["": 20, "l": 1]> g (float[batch, 4] x, bool c) => (float[?, ?] y)'
    made = onnx.parser.parse_model(f"{head} {{ {body} }} {FUNCTIONS}")
    weights = {"s": np.array(s), "n": np.array(3), "w": normal(4, 2)}
    made.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    for node in [*made.graph.node, *(node for function in made.functions for node in function.node)]:
        for inner in nested(node):
            inner.name = inner.output[0]
            for graph in subgraphs(inner):
                for value in [*graph.input, *graph.output]:
                    if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
                        value.type.tensor_type.ClearField("shape")
    return made


INSIDE = {
    "a function": (holding("y = l.Fixed(x, s)"), ["y/held"]),
    "each call": (holding("a = l.Outer(x, s) b = l.Fixed(x, s) y = Add(a, b)"), ["a/inner/held", "b/held"]),
    "failing outside": (holding("a = l.Fixed(x, s) y = MatMul(a, w)", s=(1, -1)), ["a/held"]),
    "failing inside": (holding("held = Reshape(x, s) y = l.Dense(held, w)", s=(1, -1)), ["held"]),
    "one branch": (holding(branching("y", HELD, "e = Cos(x)")), ["y/then_branch/held"]),
    "the other branch": (holding(branching("y", "t = Cos(x)", HELD)), ["y/else_branch/held"]),
    "both branches": (holding(branching("y", HELD, "e = Reshape(x, s)")), ["y/else_branch/e", "y/then_branch/held"]),
    "a loop": (holding(looping("u = Sin(h) o = Reshape(u, s)")), ["y/o"]),
    "a loop that grows": (holding(looping("held = Reshape(x, s) o = Concat<axis = 0>(h, held)")), ["y/held"]),
    "a loop's rows, and behind them": (
        holding(
            looping("o = Sin(h) row = Reshape(h, s)", "last, rows", ", float row")
            + " top = ReduceMax<keepdims = 0>(rows) all = Add(last, top) y = Reshape(all, s)"
        ),
        ["last/row", "y"],
    ),
    "a scan": (
        holding(
            "y, rows = Scan(x, w) <num_scan_inputs = 1, body = b (float h, float r) => (float o, float q) "
            "{ o = Reshape(h, s) q = Sin(r) }>"
        ),
        ["y/o"],
    ),
    "a function in a branch in a loop": (
        holding(looping(branching("o", "t = l.Fixed(h, s)", "e = Cos(h)"))),
        ["y/o/then_branch/t/held"],
    ),
}


@pytest.mark.parametrize(("baked", "paths"), INSIDE.values(), ids=INSIDE)
def test_a_size_is_found_at_any_depth(baked, paths):
    report = verify(baked)
    errors = [finding for finding in report.findings if finding.severity == "error"]
    assert sorted(path for finding in errors for path in finding.paths) == paths, str(report)
    assert all("runs only at 1: that size is baked in here" in each.message for each in errors)
    assert not any("would still fail" in each.message for each in errors)


def test_a_given_sample_finds_a_size_in_a_body(tmp_path):
    report = verify(holding(looping("o = l.Fixed(h, s)"), s=(13, 4)), (normal(3, 4), np.array(True)), repro=tmp_path)
    assert [(finding.severity, finding.paths) for finding in report.findings] == [("error", ["y/o/held"])], str(report)
    assert reproduce(tmp_path, report.findings[0]).returncode


def test_bodies_that_hold_no_size_pass():
    report = verify(holding(looping(branching("o", "t = l.Fixed(h, s)", "e = Cos(h)")), s=(-1, 4)))
    assert (report.verdict, report.findings) == ("pass", []), str(report)


LIMITED = {
    "added": model("limit = Add(x, table) y = Sin(limit)", table=normal(32, 4)),
    "looked up": model(POSITIONS + "limit = Gather(table, at) y = Add(x, limit)", table=normal(64, 4), **COUNTING),
    "sliced": model(
        "n = Shape<start = 1, end = 2>(x) limit = Slice(table, zero, n) y = Add(x, limit)",
        table=normal(64, 4),
        zero=[0],
    ),
    "behind a Reshape": model("a = Reshape(x, s) limit = MatMul(a, w) y = Sin(limit)", s=[0, 1, 128], w=normal(128, 2)),
}


@pytest.mark.parametrize("limited", LIMITED.values(), ids=LIMITED)
def test_a_learned_table_is_a_limit(limited):
    report = verify(limited)
    assert report.verdict == "pass", str(report)
    assert [(finding.caveat, finding.nodes) for finding in report.findings] == [("size_limit", ["limit"])]


HEALTHY = {
    "multiples of 8": (model("y = Reshape(x, s)", s=[0, -1, 32]), normal(1, 8, 4)),
    "channels": (model("y = MatMul(x, w)", "float[batch, seq, c] x", w=normal(4, 4)), normal(1, 3, 4)),
    "a mask over cache and tokens": (
        model(
            "all = Concat<axis = 1>(past, x) y = Mul(all, m)", "float[b, p, 4] past, float[b, n, 4] x, float[b, t, 1] m"
        ),
        (normal(1, 7, 4), normal(1, 1, 4), normal(1, 8, 1)),
    ),
}


@pytest.mark.parametrize(("healthy", "inputs"), HEALTHY.values(), ids=HEALTHY)
def test_sizes_that_only_have_to_fit_each_other_are_no_finding(healthy, inputs):
    report = verify(healthy, inputs)
    assert (report.verdict, report.findings, len(report.samples)) == ("pass", [], 1)


def test_a_sample_that_is_no_multiple_stays_rejected():
    report = verify(HEALTHY["multiples of 8"][0], normal(1, 7, 4))
    assert (report.verdict, report.findings) == ("incomplete", []), str(report)


COMPUTED = model(
    POSITIONS + "f = Cast<to = 1>(at) column = Unsqueeze(f, axes) wave = Sin(column) y = Mul(x, wave)",
    axes=[1],
    **COUNTING,
)
TABLE = np.sin(np.arange(200, dtype="f"))[:, None]


@pytest.mark.parametrize(("inputs", "severity"), [(None, "error"), (normal(1, 5, 4), "warning")])
def test_a_conversion_whose_table_ends(inputs, severity):
    converted = model(POSITIONS + "wave = Gather(table, at) y = Mul(x, wave)", table=TABLE, **COUNTING)
    (finding,) = verify(COMPUTED, inputs, converted=converted).findings
    assert (finding.severity, finding.stage, finding.onnx_nodes) == (severity, "convert", ["wave"])
    assert "wave" in finding.nodes
    assert "a size is baked in" in finding.message


def test_a_conversion_that_is_silently_wrong_past_its_table():
    body = POSITIONS + "low = Min(at, last) wave = Gather(table, low) y = Mul(x, wave)"
    report = verify(COMPUTED, converted=model(body, table=TABLE, last=199, **COUNTING))
    (finding,) = report.findings
    assert (finding.severity, finding.kind) == ("error", "values")
    assert "wave" in finding.nodes
    assert finding.sample == report.samples[-1].name == "generated seq=2051"


@pytest.mark.parametrize("inputs", [None, normal(3, 7, 4)], ids=["generated", "given"])
def test_a_conversion_that_has_baked_the_batch(inputs):
    body, takes = "a = Sin(x) held = Reshape(a, s) y = Cos(held)", "float[batch, 7, 4] x"
    report = verify(model(body, takes, s=[-1, 14, 2]), inputs, converted=model(body, takes, s=[1, 14, 2]))
    assert blamed(report) == [["held"]], str(report)
