import numpy as np
import pytest

from opblame.verifier.graph.structure import Axis, Piece, in_order, with_inner
from opblame.verifier.schema.errors import InputError
from tests.core.arrays import graph_of, names
from tests.models import normal

DIAMOND = graph_of(
    """g (float[n,4] x) => (float[n,4] y, float[n,4] side) {
        top = Tanh(x) left = Mul(top, w) right = Add(top, top) join = Sub(left, right) y = Neg(join)
        side = Cos(right) dead = Sin(left)
    }""",
    w=normal(4),
)
NESTED = graph_of(
    """g (bool c, float[2] x) => (float[2] branch, float[2] call) {
        a = Sin(x) b = Cos(x)
        branch = If(c) <then_branch = yes () => (float[2] p) { inner = Neg(a) p = Abs(inner) },
            else_branch = no () => (float[2] q) { q = Exp(b) }>
        call = local.Outer(x)
    }
    <domain: "local", opset_import: ["": 18, "local": 1]> Outer (p) => (q) { q = local.Inner(p) }
    <domain: "local", opset_import: ["": 18]> Inner (p) => (q) { q = RandomNormalLike(p) }"""
)


def nodes(text, graph=DIAMOND):
    return [graph.producer[name] for name in text.split()]


@pytest.mark.parametrize(("tensor", "readers"), [("x", "top"), ("top", "left right"), ("w", "left"), ("y", "")])
def test_each_reader_is_listed_once(tensor, readers):
    assert names(DIAMOND.consumers[tensor]) == readers


@pytest.mark.parametrize(
    ("outputs", "known", "needed", "inputs"),
    [
        ("y", "", "top left right join y", "x w"),
        ("y", "left", "top right join y", "x left"),
        ("y", "left right", "join y", "left right"),
        ("y", "y join", "y", "join"),
        ("side left", "top", "left right side", "top w"),
        ("x", "", "", ""),
    ],
)
def test_a_closure_stops_at_known_tensors(outputs, known, needed, inputs):
    piece = DIAMOND.closure(outputs.split(), known.split())
    assert (names(piece.nodes), " ".join(piece.inputs), " ".join(piece.outputs)) == (needed, inputs, outputs)


@pytest.mark.parametrize(
    ("known", "units"),
    [
        ("top left right join y side dead", ["top", "left", "right", "join", "y", "side", "dead"]),
        ("top y side", ["top", "left right join y", "right side"]),
        ("x", []),
    ],
)
def test_there_is_a_unit_for_each_known_tensor(known, units):
    assert [names(unit.nodes) for unit in DIAMOND.units(known.split())] == units


def test_a_node_with_several_outputs_is_one_unit():
    graph = graph_of("g (float[6] x) => (float[2] a) { a, b, c = Split<num_outputs = 3>(x) }")
    assert [unit.outputs for unit in graph.units({"a", "c"})] == [("a", "c")]


@pytest.mark.parametrize(
    ("start", "behind"), [("left", "dead join y"), ("right", "join side y"), ("join y", "y"), ("y", ""), ("", "")]
)
def test_what_lies_behind_some_nodes(start, behind):
    assert names(DIAMOND.descendants(nodes(start))) == behind
    assert DIAMOND.tainted(nodes(start)) == {*start.split(), *behind.split()}


def test_a_node_that_no_output_needs_is_not_live():
    assert names(set(DIAMOND.nodes) - DIAMOND.live) == "dead"


def test_nodes_are_put_in_order_once_each():
    assert names(in_order(nodes("y top join top"))) == "top join y"


def test_what_follows_from_weights_and_from_shapes():
    graph = graph_of(
        """g (float[n,4] x) => (float[n,4] y) {
            folded = Neg(w) drawn = RandomNormalLike(w) scaled = Mul(drawn, folded)
            shape = Shape(x) ones = ConstantOfShape(shape) both = Add(ones, folded) y = Add(x, both)
        }""",
        w=normal(4),
    )
    assert graph.constant == {"w", "folded"}
    assert graph.static == {"w", "folded", "shape", "ones", "both"}


def test_a_node_reads_what_its_branches_capture():
    branch = NESTED.producer["branch"]
    assert (set(branch.inputs), branch.condition) == ({"c", "a", "b"}, "c")
    assert names(NESTED.closure(["branch"], ()).nodes) == "a b branch"


@pytest.mark.parametrize(
    ("name", "ops", "random"),
    [("a", "Sin", False), ("branch", "Abs Exp If Neg", False), ("call", "Inner Outer RandomNormalLike", True)],
)
def test_bodies_and_functions_are_looked_into(name, ops, random):
    node = NESTED.producer[name]
    assert sorted(inner.op for inner in with_inner([node])) == ops.split()
    assert node.may_draw == random


@pytest.mark.parametrize(
    ("name", "dtype", "is_tensor"),
    [("x", "float32", True), ("at", "int64", True), ("parts", None, False), ("unknown", None, True)],
)
def test_types_are_inferred_where_they_can_be(name, dtype, is_tensor):
    graph = graph_of(
        "g (float[4] x) => (int64[1] at) { at = ArgMax(x) parts = SplitToSequence(x) unknown = local.F(x) }"
    )
    assert (graph.dtype(name) and graph.dtype(name).name, graph.is_tensor(name)) == (dtype, is_tensor)


def test_operands_go_by_position():
    graph = graph_of(
        'g (float[1,1,2,2] x, int64[4] sizes) => (float[] y) { y = Resize<antialias = 1>(x, "", "", sizes) }'
    )
    (node,) = graph.nodes
    assert [node.operand(position) for position in range(5)] == ["x", "", "", "sizes", ""]
    assert (node.shape_operands, Piece((node,), ("y",)).inputs) == ({"sizes"}, ("x", "sizes"))
    assert (node.attribute("antialias"), node.attribute("axes", "all")) == (1, "all")


def test_a_file_out_of_order_is_sorted_and_shared_names_are_told_apart():
    graph = graph_of("g (float x) => (float y) { [twin] y = Neg(b) [twin] b = Cos(a) a = Sin(x) }")
    assert [(node.index, node.name) for node in graph.nodes] == [(0, "a"), (1, "twin#1"), (2, "twin#0")]


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("y = Sin(x) y = Cos(x)", "y is defined twice"),
        ("x = Sin(y) y = Cos(x)", "x is defined twice"),
        ("y = Sin(q)", "nothing makes the tensor q"),
        ("a = Sin(x)", "nothing makes the tensor y"),
        ("a = Sin(y) y = Add(a, x)", "cycle"),
    ],
)
def test_an_invalid_graph_is_refused(body, problem):
    with pytest.raises(InputError, match=problem):
        graph_of(f"g (float x) => (float y) {{ {body} }}")


def test_inputs_are_described_and_a_weight_is_none_of_them():
    text = "g (float[n,?,3] x, string[2] s, int8[] any, float one, float[3] w) => (float[] y) { y = Add(x, w) }"
    described = [value.describe() for value in graph_of(text, w=np.zeros(3, "f")).inputs]
    assert described == ["x: float32[n,?1,3]", "s: string[2]", "any: int8[...]", "one: float32[]"]


def test_an_axis_is_a_bounded_function_of_its_symbol():
    axis = Axis("n", scale=2, shift=1, low=3, high=5)
    assert [axis.size(value) for value in range(9) if axis.allows(value)] == [7, 9, 11]
    assert Axis("n").allows(10**9)


def test_a_function_that_is_called_twice_has_a_body_for_each_call():
    graph = graph_of(
        """g (float x) => (float y) { y = local.Twice(x) }
        <domain: "local", opset_import: ["": 18, "local": 1]> Twice (p) => (r) { q = local.Once(p) r = local.Once(q) }
        <domain: "local", opset_import: ["": 18]> Once (p) => (q) { q = Sin(p) }"""
    )
    assert sorted(node.op for node in with_inner(graph.nodes)) == ["Once", "Once", "Sin", "Sin", "Twice"]
