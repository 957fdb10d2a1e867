"""Finds which of several ops that became one is wrong, by changing one op of the source until it errs alike."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
import onnx

from opblame.converters.backend import Array
from opblame.verifier.blame.lookalikes import NCHWC, arrange, glimpse, tame
from opblame.verifier.blame.regions import Regions
from opblame.verifier.execution.runner import has_all
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Graph, Node, Piece, in_order
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.numerics.arrangements import BLOCKS
from opblame.verifier.numerics.compare import relative_noise

TRIALS = 32
MOST_NODES = 200
MOST_PARTS = 4
"""Of a weight that holds several of the source's side by side, as Attention's does for query, key and value."""
LEFT_OVER = 0.1
"""The share of the error past which a change is not worth a closer look."""


@dataclass(frozen=True)
class Change:
    node: Node
    proto: onnx.NodeProto
    constant: Array | None = None
    """What `proto` reads in the place of one of the node's constants."""

    @property
    def is_weight(self) -> bool:
        return self.constant is not None and self.constant.size > 1


def wrong_ops(regions: Regions, piece: Piece, nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The nodes which, given a constant or an attribute of the fused op or left out, account for all of its error.

    Where each of several would, as with two factors that became one, all are named.
    """
    acting = _acting(regions, nodes)
    if not 1 < len(acting) <= MOST_NODES or regions.difference(piece).kind not in ("values", "nan"):
        return ()
    constants = list(_with_their_constants(regions, piece, acting))
    together = list({change.node: change for change in reversed(constants) if change.is_weight}.values())
    # What the fused op itself holds is better evidence than a change that merely has the same effect.
    for trials in (
        ([change] for change in chain(constants, _with_their_attributes(piece, acting))),
        [together] if len(together) > 1 else [],
        ([change] for change in chain(_rescaled(regions, piece, acting), _mistakes(regions, acting))),
    ):
        if wrong := _accounting(regions, piece, nodes, trials):
            return wrong
    return ()


def wrong_fold(regions: Regions, piece: Piece, nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The nodes that were folded into a wrong constant. That several ops read it shows that none of those is wrong."""
    source = regions.conversion.source
    shared = {
        name
        for node in _acting(regions, nodes)
        for name in node.inputs
        if name in source.static and name in source.producer and len(_acting(regions, source.consumers[name])) > 1
    }
    if not shared or len(nodes) > MOST_NODES or regions.difference(piece).kind not in ("values", "nan"):
        return ()
    for change in _with_their_constants(regions, piece, _acting(regions, nodes)):
        replaced = shared.intersection(change.node.inputs).difference(change.proto.input)
        if replaced and change.is_weight and _errs_alike(regions, piece, nodes, [change]):
            folded = source.closure(replaced, set(regions.anchors.values())).nodes
            sums = [node for node in folded if node.op not in ops.EXACT and _gives_floats(regions, node)]
            return _accounting(regions, piece, nodes, ([each] for each in _mistakes(regions, sums))) or tuple(sums)
    return ()


def _acting(regions: Regions, nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if not regions.conversion.source.static.issuperset(node.outputs)]


def _gives_floats(regions: Regions, node: Node) -> bool:
    return any(floats.is_float(regions.source[name].dtype) for name in node.outputs if name in regions.source)


def _accounting(
    regions: Regions, piece: Piece, nodes: Sequence[Node], trials: Iterable[Sequence[Change]]
) -> tuple[Node, ...]:
    alike = (trial for trial in islice(trials, TRIALS) if _errs_alike(regions, piece, nodes, trial))
    return in_order(change.node for trial in alike for change in trial)


def _errs_alike(regions: Regions, piece: Piece, nodes: Sequence[Node], changes: Sequence[Change]) -> bool:
    space, actual = regions.space, regions.outcomes[piece]
    changed = {
        c.node: replace(c.node, op=c.proto.op_type, proto=c.proto, inputs=tuple(filter(None, c.proto.input)))
        for c in changes
    }
    trial = Piece(tuple(changed.get(n, n) for n in nodes), tuple({regions.anchors[name] for name in piece.outputs}))
    constants = space.store({_constant_name(c.node): c.constant for c in changes if c.constant is not None})
    runner = replace(regions.references.runners[0], graph=regions.conversion.source)
    outcome = runner.run_piece(trial, ChainMap(constants, regions.source))
    if not (has_all(outcome, trial) and has_all(actual, piece)):
        return False
    if any(outcome.outputs[twin].structure != regions.source[twin].structure for twin in trial.outputs):
        return False
    ways = regions.matcher.arrangements
    got = {n: arrange(outcome.outputs[regions.anchors[n]], ways.get(n), space.folder) for n in piece.outputs}
    left, before = (
        max(relative_noise(side[name], actual.outputs[name]) for name in got) for side in (got, regions.expected)
    )
    if left > LEFT_OVER * before:
        return False
    return regions.comparator.compare(piece, got, actual.outputs, regions.source_ops(piece)).agrees


def _constant_name(node: Node) -> str:
    return f"{node.outputs[0]}@changed"


def _constants(regions: Regions, graph: Graph, node: Node) -> Iterator[tuple[int, Array]]:
    """Its constant operands that hold floats, by their positions."""
    values = regions.source if graph is regions.conversion.source else regions.references.values
    for position, name in enumerate(node.proto.input):
        if name in graph.weights or (name in graph.static and name in values):
            array = weight_array(graph.weights[name], regions.space.folder) if name in graph.weights else None
            array = values[name].array() if array is None else array
            if array.size and floats.is_float(array.dtype):
                yield position, array


def _with_their_constants(regions: Regions, piece: Piece, nodes: Sequence[Node]) -> Iterator[Change]:
    source, derived = regions.conversion.source, regions.conversion.derived
    ours = [(node, *each) for node in nodes for each in _constants(regions, source, node)]
    theirs = [(node, array) for node in piece.nodes for _, array in _constants(regions, derived, node)]
    numbers = [float(array.item()) for _, array in theirs if array.size == 1]
    numbers += [a.f for node in piece.nodes for a in node.proto.attribute if a.type == onnx.AttributeProto.FLOAT]
    known = [array for _, _, array in ours]
    numbers = [n for n in numbers if not any(a.size == 1 and np.isclose(a.item(), n, 1e-6, 0) for a in known)]
    for node, position, own in sorted(ours, key=lambda each: each[2].size == 1):
        if own.size == 1:
            others = [np.full(own.shape, 1 / n if node.op == "Div" and n else n) for n in numbers]
            others += [np.full(own.shape, n) for n in numbers if node.op == "Div"]
        else:
            views = [view for maker, array in theirs for view in _views(array, own.shape, maker.proto.domain == NCHWC)]
            unknown = [view for view in views if not any(np.array_equal(view, array) for array in known)]
            is_kept = any(np.array_equal(view, own) for view in views)
            others = sorted(unknown, key=lambda view: float(np.abs(view - own).mean()))[:2]
            others = [view for view in others if not is_kept or np.array_equal(view.T, own)]
        for other in others:
            yield _with_constant(node, position, other.astype(own.dtype))


def _with_constant(node: Node, position: int, constant: Array) -> Change:
    proto = _copy(node)
    proto.input[position] = _constant_name(node)
    return Change(node, proto, constant)


def _rescaled(regions: Regions, piece: Piece, nodes: Sequence[Node]) -> Iterator[Change]:
    """Each factor, changed by as much as the result has grown."""
    name, outcome = piece.outputs[0], regions.outcomes[piece]
    if not (has_all(outcome, piece) and floats.is_float(regions.expected[name].dtype)):
        return
    want, got = (tame(glimpse(side[name].array())) for side in (regions.expected, outcome.outputs))
    growth = float(want @ got / (want @ want)) if want.any() else 0
    for node in nodes if growth else ():
        for position, own in _constants(regions, regions.conversion.source, node) if node.op in ("Mul", "Div") else ():
            factor = 1 / growth if node.op == "Div" and position else growth
            yield _with_constant(node, position, np.asarray(own * factor, own.dtype))


def _views(array: Array, shape: tuple[int, ...], blocked: bool) -> Iterator[Array]:
    """What a weight of this shape may be, if `array` was made of it."""
    parts, rest = divmod(array.size, int(np.prod(shape)))
    if rest or not 0 < parts <= MOST_PARTS:
        return
    for axis in dict.fromkeys([0, array.ndim - 1] if parts > 1 else [0]):
        for part in np.split(array, parts, axis) if array.shape[axis] % parts == 0 else ():
            if part.squeeze().shape == tuple(size for size in shape if size != 1):
                yield part.reshape(shape)
            if part.ndim == 2 and part.T.shape == shape:
                yield part.T
    for block in BLOCKS if blocked and array.shape == shape and len(shape) == 4 else ():
        for inner in (block, 1):  # NCHWc's filters have their outputs in blocks, and most also their inputs.
            if shape[0] % block == 0 and shape[1] % inner == 0:
                blocks = array.reshape(shape[0] // block, shape[1] // inner, *shape[2:], inner, block)
                yield blocks.transpose(0, 5, 1, 4, 2, 3).reshape(shape)


def _with_their_attributes(piece: Piece, nodes: Sequence[Node]) -> Iterator[Change]:
    for node in nodes:
        takes = onnx.defs.get_schema(node.op).attributes if onnx.defs.has(node.op) and not node.bodies else {}
        theirs = [each for other in piece.nodes for each in other.proto.attribute]
        numbers = [number for each in theirs for number in each.floats]  # As an activation's parameters are kept.
        real = [name for name, each in takes.items() if each.type == onnx.defs.OpSchema.AttrType.FLOAT]
        for attribute in [*theirs, *(onnx.helper.make_attribute(name, n) for name in real for n in numbers)]:
            if attribute.name in takes and attribute not in node.proto.attribute:
                proto = _copy(node)
                del proto.attribute[:]
                proto.attribute.extend([*(a for a in node.proto.attribute if a.name != attribute.name), attribute])
                yield Change(node, proto)
        for op in _activations(piece) if node.op in ops.ELEMENTWISE and len(node.inputs) == 1 else ():
            if op != node.op:
                yield Change(node, onnx.helper.make_node(op, node.inputs, node.outputs))


def _activations(piece: Piece) -> list[str]:
    """The ops that ONNX Runtime's fused nodes say they end with."""
    return [name.decode(errors="replace") for node in piece.nodes if (name := node.attribute("activation"))]


def _mistakes(regions: Regions, nodes: Sequence[Node]) -> Iterator[Change]:
    """Each op with its operands the other way round, left out, or without its bias."""
    source = regions.source
    for node in nodes:
        if node.op in ("Sub", "Div"):
            yield Change(node, onnx.helper.make_node(node.op, node.proto.input[::-1], node.outputs))
        made = source.get(node.outputs[0]) if len(node.outputs) == 1 else None
        for name in node.inputs:
            if made and name in source and (source[name].shape, source[name].dtype) == (made.shape, made.dtype):
                yield Change(node, onnx.helper.make_node("Identity", [name], node.outputs))
        if node.op in ("Conv", "ConvTranspose", "Gemm", "LayerNormalization") and node.operand(2):
            proto = _copy(node)
            del proto.input[2:]  # Its bias.
            yield Change(node, proto)


def _copy(node: Node) -> onnx.NodeProto:
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    return proto
