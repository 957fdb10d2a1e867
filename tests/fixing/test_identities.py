"""Each identity must pass the proof that a fix asks of it: on samples, probes and other shapes."""

import onnx
import pytest

from opblame.verifier.execution.targets import runtime_settings
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.fixing.editing import Names
from opblame.verifier.fixing.excerpt import Excerpt
from opblame.verifier.fixing.identities import CATALOGUE
from opblame.verifier.fixing.identities.catalogue import Cost, Identity
from opblame.verifier.fixing.proof import Proof
from opblame.verifier.inputs import generate
from opblame.verifier.schema.options import Options
from tests.fixing.identities import ROWS, unary
from tests.models import parse


@pytest.fixture(scope="module")
def space():
    with Workspace(runtime_settings(Options())) as space:
        yield space


def objection(space, identity, text, opset, weights):
    """To the rewrite of the node that gives `y`."""
    model = parse(text, opset, **weights)
    if "ai.onnx.ml" in text:
        model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    graph = Excerpt(space, model, [], {}).graph
    samples = generate(graph.inputs, graph, space.folder, Options(), lambda _: "")
    original = Excerpt(space, model, [space.store(each.arrays) for each in samples], {})
    node = original.graph.producer["y"]
    assert identity.is_for(node)
    patch = identity.apply(original.traced, node, Names(model))
    assert patch
    rewritten, proof = original.patched(patch), Proof(original, [], Options())
    assert rewritten.model != model
    return proof.at_first_sight(rewritten) or proof.on_references(rewritten)


def test_every_identity_has_a_row():
    assert ROWS.keys() == CATALOGUE.keys()


@pytest.mark.parametrize(
    ("name", "row"), [pytest.param(name, row, id=f"{name}-{at}") for name in ROWS for at, row in enumerate(ROWS[name])]
)
def test_it_equals_the_op(space, name, row):
    assert objection(space, CATALOGUE[name], *row) is None


@pytest.mark.parametrize(
    ("op", "false", "where"),
    [
        ("Relu", lambda b, x: b.Abs(x), ""),
        ("Round", lambda b, x: b.Floor(x + 0.5), "ties"),
        ("Softplus", lambda b, x: b.Log(b.Exp(x) + 1), "probe"),
        ("Neg", lambda b, x: -x.cut(0, 0, 8), "other shapes"),
    ],
)
def test_a_false_identity_is_caught(space, op, false, where):
    found = objection(space, Identity("false", "", (op,), Cost.ADAPTS, false), *unary(op))
    assert found.setback == "differs"
    assert where in found.detail
