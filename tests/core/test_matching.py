"""Which tensors of a derived graph stand for which of its source. Their values are computed here, in numpy."""

import numpy as np
import pytest

from opblame.verifier.blame.lookalikes import glimpse
from opblame.verifier.blame.matching import Matcher, Skeleton
from tests.core.arrays import FOLDER, graph_of, names, tensors
from tests.models import normal

X = normal(4, 4)
WEIGHTS = {
    "w1": normal(4, 4, seed=1),
    "w2": normal(4, 4, seed=2),
    "near_one": np.float32(1.0005),
    "zero": np.float32(0),
    "step": np.float32(2**-14),
    "origin": np.int8(0),
    "lowest": np.int8(-128),
}
NUMPY = {
    **{"Sin": np.sin, "Cos": np.cos, "Tanh": np.tanh, "Exp": np.exp, "Neg": np.negative, "Sign": np.sign},
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "MatMul": np.matmul, "Greater": np.greater},
    **{"Identity": np.copy, "Dropout": np.copy, "ReduceSum": lambda x: x.sum(keepdims=True)},
    "Relu": lambda x: np.maximum(x, 0),
    # Fine steps and a wide integer, so that a quantised tensor stays close to its source.
    "QuantizeLinear": lambda x, step, _: np.rint(x / step).astype(np.int32),
    "DequantizeLinear": lambda q, step, _: np.float32(q) * step,
}


def model(body, **weights):
    return graph_of(f"g (float[4,4] x) => (float[] y) {{ {body} }}", **WEIGHTS | weights)


def quantised(given, made, zero="origin"):
    return f"q_{made} = QuantizeLinear({given}, step, {zero}) {made} = DequantizeLinear(q_{made}, step, {zero})"


def values_of(graph):
    values = {"x": X, **WEIGHTS}
    for node in graph.nodes:
        values[node.outputs[0]] = NUMPY[node.op](*(values[name] for name in node.proto.input))
    return tensors(**{name: values[name] for name in ["x", *graph.producer]})


def matcher_for(source, derived, closeness=1e-4, **fields):
    graphs = model(source), model(derived)
    skeletons = (Skeleton(graph, FOLDER) for graph in graphs)
    return Matcher(*skeletons, values_of(graphs[0]), closeness, {"x": "x", "y": "y"}, **fields)


def match(matcher, values=None, **hints):
    graph = matcher.derived.graph
    return matcher.match(values_of(graph) if values is None else values, hints, list(graph.producer))


def anchors(matcher):
    """`p=a` is proven by values, and `p~a` only guessed."""
    inner = sorted(matcher.anchors.keys() - {"x", "y"})
    return " ".join(f"{name}{'=' if name in matcher.proven else '~'}{matcher.anchors[name]}" for name in inner)


CHAIN = "a = Sin(x) b = Exp(a) c = Tanh(b) y = Neg(c)"
PAIRS = {
    "renamed": (CHAIN, "p = Sin(x) q = Exp(p) r = Tanh(q) y = Neg(r)", "p=a q=b r=c"),
    "reordered": ("a = Sin(x) b = Cos(x) y = Add(a, b)", "p = Cos(x) q = Sin(x) y = Add(q, p)", "p=b q=a"),
    "decomposed": ("a = Sin(x) b = Sub(x, a) y = Exp(b)", "p = Sin(x) n = Neg(p) q = Add(x, n) y = Exp(q)", "p=a q=b"),
    "fused": ("a = Neg(x) b = Neg(a) c = Sin(b) y = Exp(c)", "p = Sin(x) y = Exp(p)", "p=c"),
    "behind a fault, back from the output": (CHAIN, "p = Sin(x) q = Cos(p) r = Tanh(q) y = Neg(r)", "p=a q~b r~c"),
    "between two faults, forward from the input": (
        "a = Mul(x, w1) b = Sin(a) c = Exp(b) y = Neg(c)",
        "p = Mul(x, near_one) q = Sin(p) r = Cos(q) y = Tanh(r)",
        "p~a q~b",
    ),
    "between two faults, from a weight": (
        "a = Sin(x) b = MatMul(a, w1) c = Tanh(b) y = Neg(c)",
        "p = Cos(x) q = MatMul(p, w1) r = Tanh(q) y = Exp(r)",
        "p~a q~b r~c",
    ),
    "between two faults, with nothing to go by": (CHAIN, "p = Cos(x) q = Exp(p) r = Tanh(q) y = Sin(r)", ""),
    "a weight used twice is no landmark": (
        "a = Sin(x) b = MatMul(a, w1) c = MatMul(b, w1) y = Neg(c)",
        "p = Cos(x) q = MatMul(p, w1) r = MatMul(q, w1) y = Exp(r)",
        "",
    ),
    "two like readers are not guessed between": (
        "a = Mul(x, w1) b = Mul(x, w2) y = Add(a, b)",
        "p = Mul(x, near_one) y = Exp(p)",
        "",
    ),
    "an op with one unknown operand is not guessed": (
        "a = Sin(x) b = Add(x, a) y = Neg(b)",
        "p = Cos(x) q = Add(x, p) y = Exp(q)",
        "",
    ),
    "like ops are told apart by their other operand": (
        "a = Sin(x) b = Cos(x) c = Mul(x, a) d = Mul(x, b) y = Add(c, d)",
        "p = Sin(x) m = Mul(x, p) y = Neg(m)",
        "m=c p=a",
    ),
    "structure gives no source tensor a second twin": (
        "a = Sin(x) y = Neg(a)",
        "p = Sin(x) q = Exp(p) y = Neg(q)",
        "p=a",
    ),
    "structure pairs no float with a boolean": (
        "a = Sin(x) y = Mul(a, a)",
        "p = Greater(x, zero) y = Mul(p, p)",
        "",
    ),
    "what is folded from weights is not matched by value": (
        "a = Neg(w1) y = Mul(x, a)",
        "p = Neg(w1) y = Mul(x, p)",
        "",
    ),
    "a source tensor is taken once": ("a = Sin(x) y = Add(a, a)", "p = Sin(x) q = Sin(x) y = Sub(p, q)", "p=a"),
    "of equal tensors, that of the same op": (
        "a = Exp(x) b = Relu(a) y = Neg(b)",
        "n = Sin(x) m = Cos(n) p = Exp(x) y = Add(p, m)",
        "p=a",
    ),
    "plain values prove nothing": ("a = Sign(x) y = Neg(a)", "p = Sign(x) y = Neg(p)", "p~a"),
    "nor do booleans": ("a = Greater(x, zero) y = Identity(a)", "p = Greater(x, zero) y = Identity(p)", ""),
    "nor does one number": ("a = ReduceSum(x) y = Neg(a)", "p = ReduceSum(x) y = Neg(p)", "p~a"),
    "what nothing reads is left": (CHAIN, "unread = Sin(x) y = Cos(x)", ""),
    "a new quantiser belongs to the op before it": (
        "a = Sin(x) y = Neg(a)",
        f"p = Sin(x) {quantised('p', 'd')} y = Neg(d)",
        "d=a",
    ),
    "a quantiser stands for a folded Relu": (
        "a = Sin(x) b = Relu(a) y = Neg(b)",
        f"p = Sin(x) {quantised('p', 'd', 'lowest')} y = Neg(d)",
        "d=b",
    ),
    "unless it has codes for negative numbers": (
        "a = Sin(x) b = Relu(a) y = Neg(b)",
        f"p = Sin(x) {quantised('p', 'd')} y = Neg(d)",
        "d=a",
    ),
    "but not for one that is still there": (
        "a = Sin(x) b = Relu(a) y = Neg(b)",
        f"p = Sin(x) {quantised('p', 'd')} r = Relu(d) y = Neg(r)",
        "d=a r=b",
    ),
    "nor for one beside another reader": (
        "a = Sin(x) b = Relu(a) y = Add(a, b)",
        f"p = Sin(x) {quantised('p', 'd')} y = Neg(d)",
        "d=a",
    ),
    "a quantised copy for one reader is no anchor": (
        "a = Sin(x) y = Add(a, a)",
        f"p = Sin(x) {quantised('p', 'd')} y = Sub(p, d)",
        "p=a",
    ),
    "a quantiser that both have is cut at": (
        f"a = Sin(x) {quantised('a', 'b')} y = Neg(b)",
        f"p = Sin(x) {quantised('p', 'd')} y = Neg(d)",
        "d=b p=a q_d=q_b",
    ),
}


@pytest.mark.parametrize(("source", "derived", "expected"), PAIRS.values(), ids=PAIRS)
def test_anchors_come_from_values_and_from_structure(source, derived, expected):
    matcher = matcher_for(source, derived)
    assert (match(matcher), anchors(matcher)) == (bool(expected), expected)
    assert not match(matcher)


@pytest.mark.parametrize(("closeness", "expected"), [(6e-4, "q=a"), (4e-4, "")])
def test_how_close_is_the_same(closeness, expected):
    matcher = matcher_for("a = Sin(x) y = Neg(a)", "q = Mul(p, near_one) p = Sin(x) y = Exp(q)", closeness)
    matcher.dropped.add("p")
    match(matcher)
    assert anchors(matcher) == expected


HINTED = {
    "a name proves what plain values can't": ("a = Sign(x) y = Neg(a)", "p = Sign(x) y = Exp(p)", "a", "p=a"),
    "values outrank a name": ("a = Sin(x) b = Cos(x) y = Add(a, b)", "p = Cos(x) y = Exp(p)", "a", "p=b"),
    "a name on other values is a guess": ("a = Sin(x) y = Neg(a)", "p = Cos(x) y = Exp(p)", "a", "p~a"),
    "not on another op and shape": ("a = Sin(x) y = Neg(a)", "p = ReduceSum(x) y = Exp(p)", "a", ""),
    "nor on another kind of type": ("a = Sin(x) y = Neg(a)", "p = Greater(x, zero) y = Identity(p)", "a", ""),
    "the same op with another shape is a guess": (
        "a = Neg(x) y = Sin(a)",
        "s = ReduceSum(x) p = Neg(s) y = Exp(p)",
        "a",
        "p~a",
    ),
    "a name that the source lacks": ("a = Sin(x) y = Neg(a)", "p = Cos(x) y = Exp(p)", "gone", ""),
}


@pytest.mark.parametrize(("source", "derived", "hint", "expected"), HINTED.values(), ids=HINTED)
def test_a_name_is_only_a_hint(source, derived, hint, expected):
    matcher = matcher_for(source, derived)
    match(matcher, p=hint)
    assert anchors(matcher) == expected


def test_a_name_on_a_quantised_copy_of_an_input_is_no_anchor():
    matcher = matcher_for("y = Neg(x)", f"{quantised('x', 'd')} y = Neg(d)")
    assert (match(matcher, d="x"), anchors(matcher)) == (False, "")


def test_a_graph_that_does_not_run_is_matched_by_structure():
    matcher = matcher_for(*PAIRS["renamed"][:2])
    match(matcher, values={}, q="b")
    assert anchors(matcher) == "p~a q~b r~c"


def test_a_later_sample_does_not_move_an_anchor():
    matcher = matcher_for("a = Sin(x) b = Cos(x) y = Add(a, b)", "p = Exp(x) y = Neg(p)")
    match(matcher, p="a")
    match(matcher, tensors(p=np.cos(X)))
    assert anchors(matcher) == "p~a"


def test_a_known_origin_outranks_a_lookalike():
    matcher = matcher_for("a = Exp(x) b = Relu(a) y = Neg(b)", "p = Exp(x) y = Sin(p)")
    matcher.origins = {matcher.derived.graph.producer["p"]: (matcher.source.graph.producer["b"],)}
    match(matcher)
    assert anchors(matcher) == "p=b"


def test_a_dropped_anchor_stays_dropped_and_frees_its_twin():
    matcher = matcher_for(*PAIRS["a source tensor is taken once"][:2])
    match(matcher)
    matcher.drop("p")
    match(matcher, p="a")
    assert anchors(matcher) == "q=a"


@pytest.mark.parametrize(
    ("source", "among", "may_be_added", "expected"),
    [
        ("a = Sin(x) b = Dropout(a) y = Exp(b)", "b y", False, "d=b p=a"),
        ("a = Sin(x) y = Exp(a)", "y", True, "d=a p=a"),
        ("a = Sin(x) y = Exp(a)", "y", False, "p=a"),
        ("a = Sin(x) b = Neg(a) c = Dropout(b) y = Exp(c)", "b c y", True, "p=a"),
        ("a = Sin(x) b = Dropout(a) c = Dropout(a) y = Add(b, c)", "b c y", True, "p=a"),
    ],
    ids=["the source's own", "an added one", "one that may not be added", "another in the region", "either of two"],
)
def test_a_dropout_left_on_is_cut_out(source, among, may_be_added, expected):
    matcher = matcher_for(source, "p = Sin(x) d = Dropout(p) y = Exp(d)")
    matcher.match(tensors(p=np.sin(X)), {}, ["p"])
    matcher.anchors.pop("d", None)
    region = [matcher.source.graph.producer[name] for name in among.split()]
    changed = matcher.cut_out_dropout(matcher.derived.graph.producer["d"], region, may_be_added)
    assert (changed, anchors(matcher)) == ("d=" in expected, expected)


def test_the_two_sides_of_a_dropout_are_put_right_where_they_were_confused():
    matcher = matcher_for("a = Sin(x) b = Dropout(a) y = Exp(b)", "p = Sin(x) d = Dropout(p) y = Exp(d)")
    matcher.match(tensors(p=np.sin(X)), {"p": "b"}, ["p"])
    assert matcher.anchors["p"] == "b"
    assert matcher.cut_out_dropout(matcher.derived.graph.producer["d"], [], may_be_added=False)
    assert anchors(matcher) == "d=b p=a"


def test_a_skeleton_sees_through_what_converters_add():
    skeleton = Skeleton(
        model(
            f"""half = Cast<to = 10>(x) full = Cast<to = 1>(half) same = Identity(full) {quantised("same", "d")}
            folded = Neg(w1) product = Mul(d, folded) whole = Cast<to = 6>(product) size = Shape(x)
            back = Cast<to = 1>(whole) y = Reshape(back, size)"""
        ),
        FOLDER,
    )
    assert names(skeleton.nodes) == "product whole back y"
    assert skeleton.chain("d") == ["d", "q_d", "same", "full", "half", "x"]
    assert [skeleton.operands(node) for node in skeleton.nodes] == [["x"], ["product"], ["whole"], ["back"]]
    assert names(skeleton.readers["x"]) == "product"


@pytest.mark.parametrize(
    ("weight", "shared"),
    [(WEIGHTS["w1"], True), (np.float16(WEIGHTS["w1"]), True), (WEIGHTS["w1"] * np.float32(1.1), False)],
    ids=["the same", "in half precision", "another"],
)
def test_a_landmark_survives_renaming_and_rounding(weight, shared):
    ours = Skeleton(model("y = MatMul(x, w1)"), FOLDER)
    theirs = Skeleton(model("full = Cast<to = 1>(other) y = MatMul(x, full)", other=weight), FOLDER)
    assert bool(ours.landmarks.keys() & theirs.landmarks.keys()) == shared


@pytest.mark.parametrize("size", [0, 64, 65, 4096, 10**5])
def test_a_glimpse_takes_distinct_elements_whatever_the_shape(size):
    seen = glimpse(np.arange(size))
    assert len(set(seen)) == min(size, 64)
    np.testing.assert_array_equal(glimpse(np.arange(size).reshape(size, 1)), seen)
