"""Finds what the body of a source's node has become: the body of a like node, or nodes of the graph itself."""

from dataclasses import dataclass, replace

import onnx

from opblame.converters.process.tensors import Values
from opblame.verifier.blame.culprits import is_twin
from opblame.verifier.blame.regions import Regions
from opblame.verifier.graph import ops
from opblame.verifier.graph.bodies import FUNCTION
from opblame.verifier.graph.structure import Body, Graph, Input, Node, Piece
from opblame.verifier.judging.visits import LOOPS, Visit, Visits
from opblame.verifier.sources.conversion import Conversion, name_hints


@dataclass(frozen=True)
class Counterpart:
    """A source node with bodies, and the region that stands for it."""

    regions: Regions
    holder: Node
    piece: Piece

    @property
    def twin(self) -> Node | None:
        """The derived node whose bodies take and give the same, place by place."""
        sides = self.regions.source_nodes(self.piece), self.piece.nodes
        ours, theirs = ([node for node in side if node.bodies and _form(node) == _form(self.holder)] for side in sides)
        return theirs[0] if len(ours) == len(theirs) == 1 else None

    @property
    def is_inlined(self) -> bool:
        """Whether the region stands for this node alone, and has none like it."""
        source, nodes = self.regions.conversion.source, self.regions.source_nodes(self.piece)
        alone = all(node is self.holder or source.static.issuperset(node.outputs) for node in nodes)
        is_function = not self.holder.condition and self.holder.op not in LOOPS
        is_folded = self.holder.condition and not any(node.condition for node in self.piece.nodes)
        return bool(alone and self.piece.nodes and not self.twin and (is_function or is_folded))

    def conversion_of(self, visit: Visit, given: Values) -> tuple[Conversion, Values] | None:
        """With the derived side's inputs. `given` are those of the source's body."""
        twin = self.twin
        sides = self._in_twin(twin, visit, given) if twin else self._inlined(visit)
        if not sides:
            return None
        derived, feeds, captured, outputs = sides
        body, outer = visit.body, self.regions.conversion
        inner = {name: own for own, name in body.passed.items() if own in given}
        inputs = {new: inner[old] for new, name in captured.items() if (old := self._original(name)) in inner}
        # A tensor that the two sides compute apart may be the faulty one, and would get its reader blamed.
        unknown = {captured[name] for name in captured.keys() - inputs.keys()} - outer.derived.static
        if unknown and not self.regions.difference(self.piece).agrees:
            return None
        inputs |= dict(zip(derived.formals, body.formals, strict=True)) if isinstance(derived, Body) else {}
        hints = name_hints(body, derived)
        conversion = Conversion(outer.stage, body, derived, inputs, outputs, hints, outer.origins, outer.tf32)
        conversion.rounded = outer.rounded
        return conversion, feeds

    def differs_only_inside(self) -> bool:
        """Whether the region has nothing else that could be wrong."""
        regions, twin = self.regions, self.twin
        if not twin:
            return True  # All its nodes were searched as the body.
        source, derived = regions.conversion.source, regions.conversion.derived
        ours = [node for node in _acting(source, regions.source_nodes(self.piece)) if node is not self.holder]
        theirs = [node for node in _acting(derived, self.piece.nodes) if node is not twin]
        if len(ours) != len(theirs) or not all(any(is_twin(regions, a, b) for a in ours) for b in theirs):
            return False
        pairs = zip(twin.outputs, self.holder.outputs, strict=True)
        if any(regions.anchors.get(new, old) != old for new, old in pairs):
            return False
        return self.holder.op not in LOOPS or is_twin(regions, _bare(self.holder), _bare(twin))

    def _in_twin(
        self, twin: Node, visit: Visit, given: Values
    ) -> tuple[Graph, Values, dict[str, str], dict[str, str]] | None:
        regions, body = self.regions, visit.body
        others = Visits(regions.space, twin, regions.feeds).first()
        other = next((each for each in others if each.taken == visit.taken or twin.op in LOOPS), None)
        if not other or other.feeds is None or (len(others) > 1 and _are_swapped(body, other.body)):
            return None
        formals = zip(other.body.formals, body.formals, strict=True)
        carried = {new: regions.space.retype(given[old], other.feeds[new].dtype) for new, old in formals}
        captured = {name: outer for name, outer in other.body.passed.items() if name in other.feeds}
        return other.body, other.feeds | carried, captured, dict(zip(other.body.outputs, body.outputs, strict=True))

    def _inlined(self, visit: Visit) -> tuple[Graph, Values, dict[str, str], dict[str, str]] | None:
        regions, piece, holder = self.regions, self.piece, self.holder
        graph, results = regions.conversion.derived, dict(zip(holder.outputs, visit.body.outputs, strict=False))
        if not (visit.taken and self.is_inlined):
            return None
        fed = [name for name in piece.inputs if name not in graph.weights]
        if not all(name in regions.feeds for name in fed) or any(
            regions.anchors[n] not in results for n in piece.outputs
        ):
            return None
        feeds = {name: regions.feeds[name] for name in fed}
        inputs = [Input(name, tensor.dtype, tensor.shape) for name, tensor in feeds.items()]
        part = Graph(list(piece.nodes), inputs, list(piece.outputs), graph.weights, graph.shell, graph.types)
        return part, feeds, {name: name for name in fed}, {n: results[regions.anchors[n]] for n in piece.outputs}

    def _original(self, name: str) -> str:
        """The source's tensor that a derived one stands for, or is a cast of."""
        anchors = self.regions.anchors
        matcher = self.regions.matcher
        same = (each for each in matcher.derived.chain(name) if each in anchors and each not in matcher.arrangements)
        return next((anchors[each] for each in same), "")


def _form(node: Node) -> object:
    """A function may have been renamed."""
    kind = node.op if node.condition or node.op in LOOPS else FUNCTION
    return kind, len(node.outputs), sorted((len(body.formals), len(body.outputs)) for body in node.bodies)


def _acting(graph: Graph, nodes: tuple[Node, ...]) -> list[Node]:
    return [
        node for node in nodes if node.op not in (*ops.CASTS, "Identity") and not graph.static.issuperset(node.outputs)
    ]


def _bare(node: Node) -> Node:
    proto = onnx.NodeProto(op_type=node.op, input=node.proto.input)
    proto.attribute.extend(each for each in node.proto.attribute if each.type != onnx.AttributeProto.GRAPH)
    return replace(node, proto=proto)


def _are_swapped(ours: Body, theirs: Body) -> bool:
    """Whether each branch has the ops of the source's other one. Then the If is wrong, and no op in it."""

    def kinds(body: Body, same: bool) -> list[str]:
        (chosen,) = (each for each in body.holder.bodies if (each is body) == same)
        return sorted(node.op for node in _acting(chosen, tuple(chosen.nodes)))

    return kinds(ours, True) == kinds(theirs, False) != kinds(ours, False) == kinds(theirs, True)
