"""Finds the nodes that hold a size, in a graph that runs at one size of an axis and not at another.

The node that fails is often not the one. So each suspect's constant is set to the new size on trial, and a holder is a
node whose cure lets the graph get further.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import numpy as np
import onnx

from opblame.converters.backend import Array
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.blame.reshaping import Shape, followed, resolved
from opblame.verifier.blame.unfolding import Unfolding
from opblame.verifier.execution.runner import Runner, has_all
from opblame.verifier.execution.tracing import Trace, trace
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Graph, Node, in_order
from opblame.verifier.graph.weights import as_weight, weight_array
from opblame.verifier.inputs.resizing import stretched

SIZES_AT = {"Reshape": 1, "Expand": 1, "Tile": 1, "Split": 1, "ConstantOfShape": 0, "Range": 1, "Slice": 2, "Resize": 3}
"""The operand of each op that holds sizes."""
WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
MOST_SUSPECTS = 8
MOST_TRIALS = 24
"""For one failure."""
MOST_CURES = 200

Changes = set[tuple[int, int]]
"""Sizes where the graph runs, each with what it has become."""


@dataclass(frozen=True)
class Cure:
    node: Node
    position: int
    operand: Array
    is_guess: bool = False
    """It lets the graph run, but so might the new size in another place, with other results."""


@dataclass
class Diagnosis:
    holders: list[Node] = field(default_factory=list)
    stuck: Node | None = None
    """What still fails once they are cured."""
    limit: Node | None = None
    """The node whose constant that failure is about, if it is about one."""
    cures: list[Cure] = field(default_factory=list)


def suspects(graph: Graph, stuck: Node) -> list[Node]:
    """Nearest first."""
    return [node for node in graph.closure(stuck.outputs, ()).nodes[::-1] if node.operand(SIZES_AT.get(node.op, 99))]


def array_of(runner: Runner, values: Values, name: str) -> Array:
    graph = runner.graph
    return weight_array(graph.weights[name], runner.space.folder) if name in graph.weights else values[name].array()


def shape_of(graph: Graph, values: Values, name: str) -> tuple[int, ...]:
    return tuple(graph.weights[name].dims) if name in graph.weights else values[name].shape if name in values else ()


def diagnose(runner: Runner, working: Values, failing: Values, change: tuple[int, int], is_batch: bool) -> Diagnosis:
    """`working` and `failing` are feeds, which differ by `change` in one axis. No weight is as long as a batch."""
    good = trace([runner], working, {}, patient=False)
    if good.refusals:
        return Diagnosis()
    unfolding = Unfolding(runner.graph, runner.space.folder)
    if any(node.bodies for node in runner.graph.nodes):
        inner = _Search(runner, good.values, failing, change, is_batch, unfolding)
        inner.take(unfolding.functions(runner.graph))
        # A loop may fail only on a later trip than the one that was unfolded.
        if (diagnosis := _diagnosis(inner, unfolding)) != Diagnosis():
            return diagnosis
    return _diagnosis(_Search(runner, good.values, failing, change, is_batch), unfolding)


def computed(runner: Runner, values: Values) -> Trace:
    """Go on from these tensors, up to the next node that fails."""
    graph = runner.graph
    nodes = [node for node in graph.nodes if node in graph.live and values.keys().isdisjoint(node.outputs)]
    rest = replace(graph, nodes=nodes, outputs=[name for node in nodes for name in node.outputs])
    return trace([replace(runner, graph=rest)], values, {}, patient=False)


def _diagnosis(search: "_Search", unfolding: Unfolding) -> Diagnosis:
    own, diagnosis = unfolding.own, Diagnosis()
    while stuck := search.advance():
        cures = islice(search.cures(stuck), MOST_TRIALS if len(diagnosis.holders) < MOST_CURES else 0)
        if not (cure := next((cure for cure in cures if search.adopts(cure, stuck)), None)):
            limit = search.limit(stuck)
            diagnosis.stuck, diagnosis.limit = own(stuck), limit and own(limit)
            break
        diagnosis.holders.append(own(cure.node))
        diagnosis.cures.append(replace(cure, node=own(cure.node)))
    diagnosis.holders = list(in_order(diagnosis.holders))
    return diagnosis


@dataclass
class _Search:
    runner: Runner
    """Of the graph as it has been cured so far."""
    good: Values
    bad: Values
    change: tuple[int, int]
    is_batch: bool
    unfolding: Unfolding | None = None
    _operands: list[Tensor] = field(default_factory=list)
    """Their files last as long as they do."""

    def advance(self) -> Node | None:
        """Compute up to the next node that fails, with the bodies on the way to it unfolded."""
        while True:
            traced = computed(self.runner, self.bad)
            self.bad, stuck = traced.values, next(iter(traced.refusals), None)
            flatter = stuck and self.unfolding and self.unfolding.up_to(self.runner.graph, stuck, (self.good, self.bad))
            if not (flatter and self.take(flatter)):
                return stuck

    def take(self, unfolded: Graph) -> bool:
        """Go on with this graph, if its new nodes run where the model does."""
        runner = replace(self.runner, graph=unfolded)
        traced = computed(runner, self.good)
        if not traced.refusals:
            self.runner, self.good = runner, traced.values
        return not traced.refusals

    def adopts(self, cure: Cure, stuck: Node) -> bool:
        """Take the cure on if `stuck` then runs."""
        operand = self.runner.space.store({"": cure.operand})[""]
        runner = replace(self.runner, graph=_cured(self.runner, cure, operand))
        stale = self.runner.graph.tainted([cure.node])
        known = {name: tensor for name, tensor in self.bad.items() if name not in stale}
        piece = runner.graph.closure(stuck.outputs, known)
        if works := has_all(runner.run_piece(piece, known), piece):
            self.runner, self.bad = runner, known
            self._operands.append(operand)
        return works

    def cures(self, stuck: Node) -> Iterator[Cure]:
        """The likeliest first."""
        frozen = [node for node in suspects(self.runner.graph, stuck) if self._may_hold(node, stuck)][:MOST_SUSPECTS]
        changes = {node: {self.change} | self._changes(stuck) | self._changes(node) for node in frozen}
        return chain(
            (cure for node in frozen for cure in self._resizing(node, changes[node])),
            self._stretching(stuck),
            (cure for node in frozen if node.op == "Reshape" for cure in self._freeing(node)),
        )

    def limit(self, stuck: Node) -> Node | None:
        """The node that reads a table or a size which has not grown with the axis."""
        graph, sizes = self.runner.graph, {old for old, _ in self._changes(stuck)}
        if stuck.op == "Squeeze" or (stuck.op in ("Reshape", "Split") and self._may_hold(stuck, stuck)):
            return stuck
        if stuck.op == "Gather" and stuck.operand(0) in graph.constant and self._changes(stuck):
            return stuck
        for name in self._tables(stuck):
            if not sizes.isdisjoint(set(self._shapes(name)[0]) - {1}):
                return stuck
        # A slice past the end of a table is silently cut short, and fails where it is used.
        for node in graph.closure(graph.static.intersection(stuck.inputs), ()).nodes[::-1]:
            if node.op == "Slice" and node.operand(0) in graph.constant and self._changes(stuck):
                table, part = self._shapes(node.operand(0))[1], self._shapes(node.outputs[0])
                if any(a != b == size for a, b, size in zip(*part, table, strict=True)):
                    return node
        return None

    def _shapes(self, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return shape_of(self.runner.graph, self.good, name), shape_of(self.runner.graph, self.bad, name)

    def _changes(self, node: Node) -> Changes:
        pairs = (zip(*self._shapes(name), strict=False) for name in node.inputs)
        return {(old, new) for sizes in pairs for old, new in sizes if old != new}

    def _sizes(self, node: Node) -> Array:
        return array_of(self.runner, self.bad, node.operand(SIZES_AT[node.op]))

    def _may_hold(self, node: Node, stuck: Node) -> bool:
        """Whether its sizes are as they were, though they may have had to change."""
        name = node.operand(SIZES_AT[node.op])
        if not name or name not in self.runner.graph.static:
            return False
        if not np.array_equal(self._sizes(node), array_of(self.runner, self.good, name)):
            return False
        if node is stuck or node.op == "Reshape":
            return bool(self._changes(node))
        before, after = self._shapes(node.outputs[0])
        return before == after

    def _resizing(self, node: Node, changes: Changes) -> Iterator[Cure]:
        """Any place in a Reshape's sizes can make the count of elements fit. The order of its axes tells which."""
        cures = list(self._replacing(node, changes))
        if node.op != "Reshape":
            return iter(cures)
        (before, after), result = self._shapes(node.inputs[0]), self._shapes(node.outputs[0])[0]
        sizes, sure = self._sizes(node), []
        wanted = followed(before, after, result, self.change[0]) or self._restored(node, result)
        if wanted and wanted != resolved(sizes.tolist(), after):
            whole = Cure(node, 1, np.where(np.equal(wanted, result), sizes, wanted).astype(sizes.dtype))
            sure = [c for c in (*cures, *self._freeing(node), whole) if resolved(c.operand.tolist(), after) == wanted]
        return chain((replace(cure, is_guess=False) for cure in sure[:1]), cures)

    def _restored(self, node: Node, result: Shape) -> Shape | None:
        """A Reshape that undoes a flattening gives the shape from before that, if there is only one such."""
        earlier = {name for each in self.runner.graph.closure(node.inputs[:1], ()).nodes for name in each.inputs}
        shapes = {after for before, after in map(self._shapes, earlier) if before == result != after}
        return shapes.pop() if len(shapes) == 1 else None

    def _replacing(self, node: Node, changes: Changes) -> Iterator[Cure]:
        """The new size in each place that has the old one, and then in all of them."""
        sizes, position = self._sizes(node), SIZES_AT[node.op]
        flat = sizes.reshape(-1)
        for old, new in sorted(changes, key=lambda change: change != self.change):
            places = np.flatnonzero(flat == old).tolist()
            for chosen in [*([place] for place in places), *([places] if len(places) > 1 else [])]:
                cured = flat.copy()
                cured[chosen] = new
                is_guess = node.op == "Reshape" or (node.op == "Split" and len(chosen) < len(places))
                yield Cure(node, position, cured.reshape(sizes.shape), is_guess)

    def _freeing(self, node: Node) -> Iterator[Cure]:
        """A size such as batch times heads is left for the Reshape to work out."""
        result, sizes = self._shapes(node.outputs[0])[0], self._sizes(node)
        factors = {self.change[0], *(old for old, _ in self._changes(node) if old > 1)}
        for place, size in enumerate(sizes.tolist()):
            if size > 0 and any(not size % factor for factor in factors):
                yield Cure(node, 1, np.array([*result[:place], -1, *result[place + 1 :]], sizes.dtype), is_guess=True)

    def _tables(self, node: Node) -> list[str]:
        """Its operands that no input's values have a part in, and that have kept their shapes."""
        names = self.runner.graph.static.intersection(node.proto.input) - node.shape_operands
        return [name for name in node.inputs if name in names and len(set(self._shapes(name))) == 1]

    def _stretching(self, stuck: Node) -> Iterator[Cure]:
        """A constant that was folded at the traced size, such as a mask or a first state. Not one that was learned."""
        for name in () if stuck.op in WEIGHTED else self._tables(stuck):
            shape, position = self._shapes(name)[0], list(stuck.proto.input).index(name)
            for old, new in self._changes(stuck):
                places = [axis for axis, size in enumerate(shape) if size == old]
                for axes in [*([place] for place in places), *([places] if len(places) > 1 else [])]:
                    table = array_of(self.runner, self.bad, name)
                    if self.is_batch or _is_made(table, axes[0]):
                        yield Cure(
                            stuck, position, stretched(table, [new if a in axes else s for a, s in enumerate(shape)])
                        )


def _is_made(table: Array, axis: int) -> bool:
    """Whether it counts, masks or repeats itself along the axis, as nothing learned does."""
    if not floats.is_float(table.dtype):
        return table.itemsize > 1 or table.dtype.kind == "b"  # Not a quantised weight.
    return bool((table == table.take([0], axis)).all() or ((table == table.min()) | (table == table.max())).all())


def _cured(runner: Runner, cure: Cure, operand: Tensor) -> Graph:
    graph = runner.graph
    name = f"opblame:cure{len(graph.weights)}"
    proto = onnx.NodeProto()
    proto.CopyFrom(cure.node.proto)
    proto.input[cure.position] = name
    node = replace(cure.node, proto=proto, inputs=(*cure.node.inputs, name))
    weight = as_weight(name, operand, runner.space.folder)
    nodes = [node if each is cure.node else each for each in graph.nodes]
    return replace(graph, nodes=nodes, weights=graph.weights | {name: weight}, path=None)
