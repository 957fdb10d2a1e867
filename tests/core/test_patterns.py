"""A fused fault that was found once is tried first wherever the same ops are wired alike."""

import pytest

from opblame.verifier.blame.joining import Joiner
from opblame.verifier.blame.search import Budget, Search
from opblame.verifier.graph.structure import Graph, Node


def search(layers, wrong):
    """Each layer is Tanh, Sin, Abs. `wrong` says which sets of names fail together. Returns groups and trials."""
    kinds = ["Tanh", "Sin", "Abs"] * layers
    nodes = [Node(f"{op}{at // 3}", op, (f"t{at}",), (f"t{at + 1}",), at) for at, op in enumerate(kinds)]
    graph, sizes = Graph(nodes, [], [f"t{len(nodes)}"]), []
    units = graph.units(graph.producer)

    def test(piece):
        sizes.append(len(names := {node.name for node in piece.nodes}))
        return any(each <= names for each in wrong) or None

    groups = Search(Joiner(graph, units), test, Budget(600)).groups(units)
    return [{node.name for node in group.piece.nodes} for group in groups], sizes


@pytest.mark.parametrize("layers", [4, 40, 400])
def test_the_work_grows_only_as_the_copies_do(layers):
    wrong = [{f"Tanh{at}", f"Sin{at}"} for at in range(layers)]
    found, sizes = search(layers, wrong)
    assert found == wrong
    assert sum(sizes) < 15 * layers


def test_a_copy_that_is_right_is_not_blamed_and_one_that_needs_fewer_ops_is_thinned():
    wrong = [{"Tanh0", "Sin0", "Abs0"}, {"Sin2", "Abs2"}, {"Abs3", "Tanh4"}]
    assert search(5, wrong)[0] == wrong
