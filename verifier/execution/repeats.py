"""Finds the pieces that repeat another: the same op on the same values, as the arithmetic on shapes in every layer."""

from collections.abc import Hashable, Iterable, Mapping

from opblame.converters.process.runtime import Outcome, Run
from opblame.converters.process.tensors import Tensor
from opblame.verifier.graph.structure import Graph, Piece
from opblame.verifier.numerics.compare import is_identical


def with_repeats(graph: Graph, pieces: Iterable[Piece], values: Mapping[str, Tensor]) -> dict[Piece, list[Piece]]:
    """The first of each kind, with the others. Cut out, those are the same model on the same feeds, but for names."""
    firsts: dict[Hashable, Piece] = {}
    repeats: dict[Piece, list[Piece]] = {}
    for piece in pieces:
        first = firsts.setdefault(_kind(graph, piece, values), piece)
        repeats.setdefault(first, []).extend([] if first is piece else [piece])
    return repeats


def repeated(first: Piece, outcome: Outcome, piece: Piece, values: Mapping[str, Tensor]) -> Run | None:
    """What `piece` gives, if `first` gave the very bits that are due of it, and without a remark.

    So whatever may become a finding comes from a run of its own.
    """
    if not isinstance(outcome, Run) or outcome.warnings or outcome.fallbacks or outcome.narrowed:
        return None
    for name, twin in zip(piece.outputs, first.outputs, strict=True):
        if twin not in outcome.outputs or not is_identical(values[name], outcome.outputs[twin]):
            return None
    return Run({name: values[name] for name in piece.outputs})


def _kind(graph: Graph, piece: Piece, values: Mapping[str, Tensor]) -> Hashable:
    if len(piece.nodes) != 1 or (node := piece.nodes[0]).bodies or node.may_draw:
        return piece
    if not all(name in values and graph.is_tensor(name) for name in piece.outputs):
        return piece
    if not all(map(graph.is_tensor, node.inputs)):
        return piece
    operands = tuple(
        (name in graph.constant, graph.weight_content(name) if name in graph.weights else values[name].content)
        for name in node.inputs
    )
    reads, gives = node.slots
    wiring = tuple(name and reads.index(name) for name in reads), tuple(map(bool, gives))
    return node.nameless, operands, wiring, tuple(map(gives.index, piece.outputs))
