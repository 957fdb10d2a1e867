"""Narrows the blame for a region that fails to the fewest of the source's nodes."""

import re
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from opblame.verifier.blame.fusions import wrong_fold, wrong_ops
from opblame.verifier.blame.matching import is_dropout
from opblame.verifier.blame.regions import Regions
from opblame.verifier.execution.runner import has_all
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Graph, Node, Piece
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.numerics.compare import Tolerance, compare

TRIALS = 8
TRANSPOSES = ("aten::t", "aten::transpose", "aten::permute")
"""The TorchScript exporter merges one of these with a Transpose that it makes of the next op."""
LAYOUT_OPS = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
ARITHMETIC = re.compile(r"(aten\.|aten::|pd_op\.)(add|sub|mul|div|clamp|clip|scale(?!d))")


def culprits(regions: Regions, piece: Piece) -> tuple[Node, ...]:
    nodes = regions.source_nodes(piece)
    if regions.is_added(piece):
        return ()
    if regions.made_random(piece) and (dropouts := tuple(filter(is_dropout, nodes))):
        return dropouts
    is_rebuilt = regions.conversion.stage == "convert" and regions.conversion.source.is_onnx
    if is_rebuilt and (folded := wrong_fold(regions, piece, nodes)):
        return folded
    if len(nodes) > 1:
        nodes = _left_out(regions, piece, nodes) or nodes
    chief = principals(regions, piece, nodes)
    if len(chief) > 1 and is_rebuilt:
        return wrong_ops(regions, piece, regions.source_nodes(piece)) or chief
    return chief


def principals(regions: Regions, piece: Piece, nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Leave out the nodes that prepare constants and shapes, that were converted as they are, or that do nothing."""
    source = regions.conversion.source
    nodes = [
        node for node in nodes if not source.static.issuperset(node.outputs) and not _is_size(regions, node)
    ] or nodes
    if len(nodes) > 1 and source.is_onnx:
        nodes = [node for node in nodes if not any(is_twin(regions, node, other) for other in piece.nodes)] or nodes
    if len(nodes) > 1:
        nodes = [node for node in nodes if not _does_nothing(regions, node)] or nodes
    if len(nodes) > 1 and _has_moved_layouts(regions, piece):
        nodes = [node for node in nodes if node.op not in LAYOUT_OPS] or nodes
    if len(nodes) > 1:
        nodes = [node for node in nodes if not (node.op in TRANSPOSES and node in regions.conversion.merged)] or nodes
    return tuple(nodes)


def origins_of(regions: Regions, piece: Piece) -> dict[Node, tuple[Node, ...]]:
    """For each node of a region, the source's nodes that it most likely stands for."""
    nodes = regions.source_nodes(piece)
    by_name = {node.name: (node,) for node in nodes}
    others = principals(regions, piece, nodes) if len(nodes) > 1 else nodes
    origins = {}
    for node in piece.nodes:
        same_op = tuple(other for other in nodes if other.op == node.op)
        origins[node] = by_name.get(node.name) or (same_op if len(same_op) == 1 else others)
    return origins | {node: culprits(regions, piece) for node in regions.made_random(piece)}


def is_twin(regions: Regions, node: Node, other: Node) -> bool:
    """The same op with the same attributes and constants."""
    if node.op != other.op or len(node.proto.input) != len(other.proto.input):
        return False
    if {a.name: a for a in node.proto.attribute} != {a.name: a for a in other.proto.attribute}:
        return False
    source, derived = regions.conversion.source, regions.conversion.derived
    for name, theirs in zip(node.proto.input, other.proto.input, strict=True):
        if (name in source.weights) != (theirs in derived.weights) and name not in source.static:
            return False
        if name in source.weights and not _same_weight(regions, source, name, derived, theirs):
            return False
        if name in regions.source and theirs in regions.expected and regions.anchors[theirs] != name:
            before, after = regions.source[name], regions.expected[theirs]
            if not compare(name, before, after, Tolerance(same_dtype=False)).agrees:
                return False
    return True


def _has_moved_layouts(regions: Regions, piece: Piece) -> bool:
    """Whether the source's changes of layout were done away with, and not turned into nodes of this region."""
    is_rearranged = not regions.matcher.arrangements.keys().isdisjoint((*piece.inputs, *piece.outputs))
    return is_rearranged and not any(node.op in LAYOUT_OPS for node in piece.nodes)


def _same_weight(regions: Regions, source: Graph, name: str, derived: Graph, theirs: str) -> bool:
    if theirs not in derived.weights:
        return False
    a, b = (weight_array(graph.weights[n], regions.space.folder) for graph, n in ((source, name), (derived, theirs)))
    return bool(np.array_equal(floats.narrow(a, b.dtype), b))


def _is_size(regions: Regions, node: Node) -> bool:
    return not regions.conversion.source.is_onnx and all(
        name in regions.source and regions.source[name].shape == () and regions.source[name].dtype.kind == "i"
        for name in node.outputs
    )


def _does_nothing(regions: Regions, node: Node) -> bool:
    """Adding a tiny epsilon may change no bit, and still be what the conversion gets wrong."""
    if node.op in ops.ARITHMETIC or ARITHMETIC.match(node.op):
        return False
    if len(node.outputs) != 1 or not (result := regions.source.get(node.outputs[0])):
        return False
    given = [regions.source[name] for name in node.inputs if name in regions.source]
    return any(compare("", tensor, result, Tolerance()).score == 0 for tensor in given)


def _left_out(regions: Regions, piece: Piece, nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Feed the piece a later tensor of the source. If that cures it, the ops before that tensor were dropped."""
    source = regions.conversion.source
    trials = (
        (name, later)
        for node in nodes[:-1]
        for later in node.outputs
        for name in piece.inputs
        if name in regions.fed and later in regions.source and regions.source[later].shape == regions.fed[name].shape
    )
    for name, later in islice(trials, TRIALS):
        feeds = ChainMap(
            {name: regions.space.retype(regions.source[later], regions.fed[name].dtype)}, dict(regions.feeds)
        )
        outcome = regions.references.runners[0].run_piece(piece, feeds)
        comparator = replace(regions.comparator, feeds=feeds)
        if (
            has_all(outcome, piece)
            and comparator.compare(piece, regions.expected, outcome.outputs, regions.source_ops(piece)).agrees
        ):
            before = set(source.closure([later], set(regions.anchors.values())).nodes)
            return tuple(node for node in nodes if node in before)
    return ()
