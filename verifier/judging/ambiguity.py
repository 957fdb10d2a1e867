"""Which elements of a graph's tensors have more than one right answer, and what depends on them."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.containers import with_layout
from opblame.converters.process import tensors
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.execution.runner import Runner, has_all
from opblame.verifier.graph import ops
from opblame.verifier.graph.structure import Graph, Node, Piece
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.numerics import ambiguity

Masks = Mapping[str, Array | None]
"""For each tensor that has any, the elements that are left open. None where even its shape is."""


@dataclass(frozen=True)
class Ambiguity:
    """Of one graph on one sample. It is always the graph that sets the expectation, never the one on trial."""

    graph: Graph
    values: Mapping[str, Tensor]
    folder: Path
    runner: Runner | None = None
    """With one, open elements are followed through the ops that move them."""
    free_ties: bool = False
    """ONNX prescribes how a sorted TopK breaks ties. PyTorch does not, so a conversion need not keep to it."""

    def align(self, piece: Piece, expected: Mapping[str, Tensor], actual: Values) -> tuple[Values, Masks]:
        """`actual`, with the expected value wherever its own is as right; and where such a choice was open."""
        seeds = self.seeds(piece.nodes)
        masks = {name: mask for name, mask in self.spread(piece.nodes, seeds).items() if name in piece.outputs}
        last, excused = piece.nodes[-1] if piece.nodes else None, dict(masks)
        if (
            last
            and last.outputs
            and seeds.keys().isdisjoint(name for node in piece.nodes[:-1] for name in node.outputs)
        ):
            name = last.outputs[0]
            if last.op in ambiguity.RANKING and self.can_read(last.operand(0)):
                ordered = bool(last.attribute("sorted", 1))
                if self.free_ties or not ordered or last.op == "MaxPool":
                    return self.break_ties(last, self.read(last.operand(0)), piece, expected, actual, ordered)
            elif last.op in ambiguity.CLASSIFYING and name in piece.outputs and self.can_read(last.outputs[-1]):
                ties = ambiguity.tied_labels(
                    last, self.read(last.outputs[-1]), expected[name].array(), actual[name].array()
                )
                if ties.any():
                    masks[name] = excused[name] = ties
            elif (
                ambiguity.overwrites(last)
                and (mask := masks.get(name)) is not None
                and actual[name].shape == mask.shape
            ):
                excused[name] = mask & ambiguity.is_an_update(last, self.read, actual[name].array())
        return overlay(self.folder, expected, actual, excused), masks

    def break_ties(
        self, node: Node, data: Array, piece: Piece, expected: Mapping[str, Tensor], actual: Values, ordered: bool
    ) -> tuple[Values, Masks]:
        if any(name not in node.outputs or expected[name].shape != actual[name].shape for name in piece.outputs):
            return actual, {}
        want, got = ({name: side[name].array() for name in piece.outputs} for side in (expected, actual))
        aligned = ambiguity.break_ties_alike(node, data, want, got, ordered)
        masks = {name: mask for name in got if (mask := ~ambiguity.same(aligned[name], got[name])).any()}
        return (actual | tensors.store(self.folder, aligned, owned=True), masks) if masks else (actual, {})

    def seeds(self, nodes: Iterable[Node]) -> Masks:
        """The elements that these nodes themselves leave open, whatever they are compared with."""
        return {name: mask for node in nodes for name, mask in self._left_open(node).items()}

    def spread(self, nodes: Iterable[Node], seeds: Masks) -> Masks:
        """The open elements of all that these nodes make of the `seeds`. In doubt, an element is open."""
        masks = dict(seeds)
        for node in nodes if seeds else ():
            given = {name: masks[name] for name in node.inputs if name in masks}
            if given and (node.op not in ops.READS_SHAPE_ONLY or any(mask is None for mask in given.values())):
                for name, mask in self._through(node, given).items():
                    own = masks.get(name, np.False_)
                    if mask is None or own is None:
                        masks[name] = None
                    elif (mask := mask | own).any():
                        masks[name] = mask
        return masks

    def draws(self, node: Node) -> bool:
        """Whether the node draws random numbers on this sample."""
        if node.op == "Dropout" and node.may_draw and all(map(self.can_read, node.inputs[1:])):
            return all(self.read(name).any() for name in node.proto.input[1:] if name)
        if node.condition and node.bodies and self.can_read(node.condition):
            return any(inner.may_draw for inner in node.branch(bool(self.read(node.condition).all())).nodes)
        return node.may_draw

    def can_read(self, name: str) -> bool:
        return name in self.graph.weights or name in self.values

    def read(self, name: str) -> Array:
        weight = self.graph.weights.get(name)
        return weight_array(weight, self.folder) if weight else self.values[name].array()

    def _left_open(self, node: Node) -> dict[str, Array | None]:
        if self.draws(node):
            return {name: None if node.bodies else self._all_of(name) for name in node.outputs}
        if ambiguity.overwrites(node) and all(map(self.can_read, node.inputs)):
            mask = ambiguity.contested(node, self.read)
            return {node.outputs[0]: mask} if mask.any() else {}
        return {}

    def _all_of(self, name: str) -> Array | None:
        return np.broadcast_to(True, self.values[name].shape) if name in self.values else None

    def _through(self, node: Node, given: Masks) -> Masks:
        masks = {name: mask for name, mask in given.items() if mask is not None}
        keeps_shapes = node.op not in ops.DATA_SIZED and not node.bodies and node.shape_operands.isdisjoint(given)
        if not (self.graph.is_onnx and keeps_shapes and len(masks) == len(given)):
            return dict.fromkeys(node.outputs)
        whole = {name: self._all_of(name) for name in node.outputs}
        if any(name not in self.values or mask.shape != self.values[name].shape for name, mask in masks.items()):
            return whole
        if node.op in ops.ELEMENTWISE and (result := whole[node.outputs[0]]) is not None:
            with suppress(ValueError):  # The op may be one that is known to give a wrong shape.
                return {node.outputs[0]: np.any([np.broadcast_to(m, result.shape) for m in masks.values()], axis=0)}
        copied = node.inputs if node.op == "Concat" else node.inputs[:1]
        if node.op in ops.RESHAPING and all(name in masks and masks[name].all() for name in copied):
            return whole
        is_data = node.op == "Concat" or masks.keys().isdisjoint(node.proto.input[1:])
        return (self._moved(node, masks) if node.op in ops.COPYING and is_data else None) or whole

    def _moved(self, node: Node, masks: Mapping[str, Array]) -> Masks | None:
        """Run the op with zeros in the open elements and with ones, and see where they land."""
        if not (self.runner and all(self.can_read(name) and self.graph.is_tensor(name) for name in node.inputs)):
            return None
        piece, runs = Piece((node,), node.outputs), []
        for fill in (0, 1):
            filled = {
                name: np.where(mask, fill, self.read(name)).astype(self.values[name].dtype)
                for name, mask in masks.items()
            }
            feeds = ChainMap(tensors.store(self.folder, filled, owned=True), dict(self.values))
            if not has_all(outcome := self.runner.run_piece(piece, feeds), piece):
                return None
            runs.append(outcome.outputs)
        return {name: ~ambiguity.same(runs[0][name].array(), runs[1][name].array()) for name in node.outputs}


def overlay(folder: Path, expected: Mapping[str, Tensor], actual: Values, masks: Masks) -> Values:
    """`actual`, with the expected values in its open elements. Its shape and type stay, to be compared."""
    result = dict(actual)
    for name in masks.keys() & actual.keys() & expected.keys():
        mask, want, got = masks[name], expected[name], actual[name]
        if mask is None:
            result[name] = want
        elif mask.shape == want.shape == got.shape:
            with np.errstate(all="ignore"):
                filled = np.where(mask, want.array().astype(got.dtype), got.array())
            result |= tensors.store(folder, {name: with_layout(filled, got.layout)}, owned=True)
    return result


def is_all_open(name: str, masks: Masks) -> bool:
    return name in masks and ((mask := masks[name]) is None or bool(mask.all()))
