"""Finds which tensors of a derived graph stand for which of its source.

Such a pair is an anchor. One that is only guessed, from a name or from structure, is later put to the test.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.process.tensors import Tensor
from opblame.verifier.blame.lookalikes import Candidate, Lookalikes, glimpse, is_plain, tame
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.grids import Grid, grids_of
from opblame.verifier.graph.structure import Graph, Node
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.numerics.arrangements import Arrangement
from opblame.verifier.numerics.compare import relative_noise

MOST_MISSES = 12
"""After so many unmatched tensors in a row, it is a fault that changed their values and not their layout."""
LANDMARK_SIZE = 16
UNQUANTISED_RESULTS = 1 / 5
FOLDED = ("Relu", "Clip")
"""A quantiser's range can do their work."""
QDQ = ("QuantizeLinear", "DequantizeLinear")


class Skeleton:
    """A graph without its constants, shape arithmetic, float casts and quantisers, which converters add and remove."""

    def __init__(self, graph: Graph, folder: Path) -> None:
        self.graph = graph
        self.folder = folder
        self.nodes = [
            n for n in graph.nodes if n.outputs and n.outputs[0] not in graph.static and not self._is_clear(n)
        ]
        self.readers = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(self.operands(node)):
                self.readers[name].append(node)

    def _is_clear(self, node: Node) -> bool:
        types = (self.graph.dtype(name) for name in (*node.inputs[:1], *node.outputs))
        return node.op in (*QDQ, "Identity") or (node.op == "Cast" and all(t and floats.is_float(t) for t in types))

    def chain(self, name: str) -> list[str]:
        """The tensor, and those before it that hold the same values."""
        names = [name]
        while (node := self.graph.producer.get(names[-1])) and self._is_clear(node):
            names.append(node.inputs[0])
        return names

    def operands(self, node: Node) -> list[str]:
        return [self.chain(name)[-1] for name in node.proto.input if name and name not in self.graph.static]

    @cached_property
    def grids(self) -> dict[str, Grid]:
        return grids_of(self.graph, self.folder)

    @cached_property
    def quantises_operands(self) -> bool:
        """Whether quantisers stand before its products, as TensorRT wants them, and not behind each op."""
        graph = self.graph
        makers = {
            node: {getattr(graph.producer.get(name), "op", "") for name in node.inputs[:2]} for node in self.nodes
        }
        products = [node for node in self.nodes if node.op in ops.MATRIX and makers[node] == {QDQ[1]}]
        readers = [graph.consumers[node.outputs[0]] for node in products]
        readers = [graph.consumers[r[0].outputs[0]] if len(r) == 1 and r[0].op in FOLDED else r for r in readers]
        return sum(any(node.op != QDQ[0] for node in each) for each in readers) > len(products) * UNQUANTISED_RESULTS

    @cached_property
    def landmarks(self) -> dict[tuple[object, ...], list[Node]]:
        """Nodes by their op and the look of a weight, which survives renaming and rounding to half precision."""
        found = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                weight = self.graph.weights.get(self.chain(name)[-1])
                if weight and np.prod(weight.dims) >= LANDMARK_SIZE and floats.is_float(self.graph.dtype(weight.name)):
                    values = glimpse(weight_array(weight, self.folder))
                    for half, dtype in floats.HALVES.items():
                        found[node.op, half, *weight.dims, floats.narrow(values, dtype).tobytes()].append(node)
        return found


@dataclass
class Matcher:
    source: Skeleton
    derived: Skeleton
    expected: Mapping[str, Tensor]
    """The source's tensors."""
    closeness: float
    """The relative noise up to which two tensors are taken for the same."""
    anchors: dict[str, str]
    """Derived tensor to source tensor."""
    origins: Mapping[Node, tuple[Node, ...]] = field(default_factory=dict)
    """Where a node is known to come from. Its tensors are not looked for elsewhere."""
    proven: set[str] = field(default_factory=set)
    dropped: set[str] = field(default_factory=set)
    lookalikes: Lookalikes | None = None
    """None where the converter keeps each tensor's layout."""
    arrangements: dict[str, Arrangement] = field(default_factory=dict)
    """Of the anchors that hold their twins' values in other places."""
    tried: set[str] = field(default_factory=set)
    """The tensors whose twin and arrangement have been judged by what their readers make of them."""
    quantisers_lead: bool = False
    """A quantiser counts as part of the op that reads it, and not of the one before it."""

    def __post_init__(self) -> None:
        self.proven |= self.anchors.keys()
        self._taken = set(self.anchors.values())
        self._indexes: dict[tuple[int, ...], tuple[list[str], Array]] = {}

    def match(self, values: Mapping[str, Tensor], hints: Mapping[str, str], names: Iterable[str]) -> bool:
        """Anchor what can be of `names`, given the derived graph's `values`. True if anything was added."""
        before, names = len(self.anchors), list(names)
        for name in filter(self._is_free, names):
            value, hint = values.get(name), hints.get(name, "")
            if value and hint in self.expected and self._is_close(hint, value):
                self._prove(name, hint)
            elif value and (twin := self._lookalike(name, value)):
                self._prove(name, twin)
            elif value and (found := self.rearranged(name, value, hint, anywhere=False)):
                self.move(name, found.twin, found.arrangement, proven=not is_plain(value))
            elif hint in self.expected and self._is_plausible(name, hint, value):
                self._guess(name, hint)
        self._match_rearranged(values, names)
        if self.source.graph.is_onnx:
            self._follow_structure(values)
        return len(self.anchors) > before

    def drop(self, name: str) -> None:
        self._taken.discard(self.anchors.pop(name))
        self.arrangements.pop(name, None)
        self.dropped.add(name)

    def move(self, name: str, twin: str, arrangement: Arrangement | None, proven: bool = True) -> None:
        """Anchor a tensor, whatever it was taken for so far."""
        self._taken.discard(self.anchors.get(name, ""))
        self._taken.add(twin)
        self.anchors[name] = twin
        (self.proven.add if proven else self.proven.discard)(name)
        self.arrangements.pop(name, None)
        if arrangement:
            self.arrangements[name] = arrangement

    def rearranged(self, name: str, value: Tensor, hint: str, anywhere: bool) -> Candidate | None:
        """A source tensor with these values in any arrangement: `hint`, or if `anywhere` one that is not taken."""
        graph = self.derived.graph
        if not self.lookalikes or name in graph.static or self._is_quantised(name):
            return None
        if is_plain(value):  # It fits many tensors and arrangements. A guess is only better than a wrong shape.
            is_misfit = hint in self.expected and self.expected[hint].shape != value.shape
            return self.lookalikes.find(name, value, [hint]) if is_misfit else None
        found = self.lookalikes.find(name, value, [hint]) if hint in self.expected else None
        if found or not anywhere:
            return found
        return self.lookalikes.find(name, value, [n for n in self.lookalikes.of_size(value) if n not in self._taken])

    def _is_quantised(self, name: str) -> bool:
        graph = self.derived.graph
        return any(node.op in QDQ for node in (graph.producer[name], *graph.consumers[name]))

    def _match_rearranged(self, values: Mapping[str, Tensor], names: Iterable[str]) -> None:
        graph, misses = self.derived.graph, dict[str, int]()
        for name in names if self.lookalikes else ():
            if name not in self.proven and name not in graph.static and name in values:
                misses[name] = 1 + max((misses.get(each, 0) for each in graph.producer[name].inputs), default=0)
                is_near = self._is_free(name) and misses[name] <= MOST_MISSES
                if is_near and (found := self.rearranged(name, values[name], "", anywhere=True)):
                    self.move(name, found.twin, found.arrangement)
                    del misses[name]

    def cut_out_dropout(self, node: Node, among: Sequence[Node], may_be_added: bool) -> bool:
        """Anchor both sides of a Dropout that was left on, where no values can match. True if anything changed.

        `among` are the source's nodes in its region. If it stands for none, both sides get the same twin.
        """
        source, graph, before = self.source.graph, self.derived.graph, dict(self.anchors)
        given, made = node.inputs[0], node.outputs[0]
        ends = {self.anchors[name] for name in (given, made) if name in self.anchors}
        near = [*among, *(source.producer[name] for name in ends if name in source.producer)]
        near += source.consumers[self.anchors[made]] if made in self.anchors else []
        sides = {n: (n.inputs[0], n.outputs[0]) for n in near if is_dropout(n) and n.inputs}
        twins = [n for n in sides if ends.intersection(sides[n])]
        twins = [n for n in twins if n in among] or [n for n in twins if (self._taken - ends).isdisjoint(sides[n])]
        if len(twins) == 1:
            pair = sides[twins[0]]
        elif may_be_added and len(ends) == 1 and not twins and not any(map(is_dropout, among)):
            pair = (min(ends), min(ends))
        else:
            return False
        for name, twin in zip((given, made), pair, strict=True):
            # Both sides of an idle dropout hold the same values, so either may have been taken for the other.
            confused = self.anchors.get(name) in pair and name in graph.producer and name not in graph.outputs
            if twin in self.expected and (confused or self._is_free(name)):
                self.anchors[name] = twin
                self._taken.add(twin)
                self.proven.add(name)
        return self.anchors != before

    def _is_free(self, name: str) -> bool:
        graph = self.derived.graph
        return (
            name not in self.anchors
            and name not in self.dropped
            and (graph.can_cut(name) if self.source.graph.is_onnx else graph.is_tensor(name))
            and bool(graph.consumers[name])
        )

    def _prove(self, name: str, twin: str) -> None:
        self.proven.update(self._guess(name, twin))

    def _guess(self, name: str, twin: str) -> list[str]:
        """The quantiser behind an op counts as part of it, so the anchor moves behind that."""
        graph, source = self.derived.graph, self.source.graph
        names, twin = [name], self._past_folded_activation(name, twin)
        readers = graph.consumers[name]
        is_new = not self.quantisers_lead and all(node.op != QDQ[0] for node in source.consumers[twin])
        if is_new and name not in graph.outputs and readers and all(node.op == QDQ[0] for node in readers):
            behind = [dq for q in readers for dq in graph.consumers[q.outputs[0]]]
            if behind and all(node.op == QDQ[1] for node in behind):
                self.dropped.add(name)
                names = [node.outputs[0] for node in behind]
        elif (
            (maker := graph.producer.get(name))
            and maker.op in QDQ
            and getattr(source.producer.get(twin), "op", "") not in QDQ
        ):
            names = []  # Only a quantised copy of a tensor that is anchored where it is made.
        for each in names:
            self.anchors.setdefault(each, twin)
            self._taken.add(twin)
        return names

    def _is_close(self, twin: str, value: Tensor) -> bool:
        expected = self.expected[twin]
        if expected.structure != value.structure or floats.is_float(expected.dtype) != floats.is_float(value.dtype):
            return False
        return relative_noise(expected, value) <= (self.closeness if floats.is_float(value.dtype) else 0)

    def _is_plausible(self, name: str, twin: str, value: Tensor | None) -> bool:
        expected, dtype = self.expected[twin], value.dtype if value else self.derived.graph.dtype(name)
        if dtype is None or floats.is_float(dtype) != floats.is_float(expected.dtype):
            return False
        if self.derived.graph.is_tensor(name) != self.source.graph.is_tensor(twin):
            return False
        if self.lookalikes and self.lookalikes.batches and name in self.derived.graph.static:
            return False  # It may hold the batch size.
        makers = self.derived.graph.producer.get(name), self.source.graph.producer.get(twin)
        same_op = makers[0] and makers[1] and _are_alike(makers[0], makers[1])
        return bool(same_op or not self.source.graph.is_onnx or (value and value.structure == expected.structure))

    def _lookalike(self, name: str, value: Tensor) -> str:
        """A source tensor with the same values, unless they are so plain that it could be chance."""
        if name in self.derived.graph.static or value.dtype.kind in "Ubc" or value.size < 3:
            return ""
        names, glimpses = self._index(value.shape)
        if not names or len(np.unique(own := tame(glimpse(value.array())))) < 3:
            return ""
        # One element that is too far off rules a tensor out, which spares comparing each with all the others.
        size, probe, distances = np.linalg.norm(own), np.abs(own).argmax(), np.full(len(names), np.inf)
        possible = np.abs(glimpses[:, probe] - own[probe]) <= 3 * self.closeness * size
        distances[possible] = np.linalg.norm(glimpses[possible] - own, axis=1) / size
        maker, makers = self.derived.graph.producer[name], self.source.graph.producer
        place = maker.index / len(self.derived.graph.nodes) * len(self.source.graph.nodes)

        def rank(at: int) -> tuple[bool, float, float]:
            other = makers.get(names[at])
            return not other or other.op != maker.op, distances[at], abs((other.index if other else -1) - place)

        # A mere copy stands for no other tensor than its original does, unless it is nearer to that.
        originals = (self.anchors.get(each) for each in self.derived.chain(name)[1:])
        limit = min([3 * self.closeness, *(distances[names.index(twin)] for twin in originals if twin in names)])
        near = sorted(
            (at for at in np.flatnonzero(distances <= limit).tolist() if names[at] not in self._taken), key=rank
        )
        near = [at for at in near if maker not in self.origins or makers.get(names[at]) in self.origins[maker]]
        return next((names[at] for at in near[:3] if self._is_close(names[at], value)), "")

    def _index(self, shape: tuple[int, ...]) -> tuple[list[str], Array]:
        if shape not in self._indexes:
            names = self._by_shape.get(shape, [])
            self._indexes[shape] = names, np.array([tame(glimpse(self.expected[name].array())) for name in names])
        return self._indexes[shape]

    @cached_property
    def _by_shape(self) -> dict[tuple[int, ...], list[str]]:
        by_shape = defaultdict(list)
        for name, tensor in self.expected.items():
            if tensor.dtype.kind not in "Ubc":
                by_shape[tensor.shape].append(name)
        return by_shape

    def _follow_structure(self, values: Mapping[str, Tensor]) -> None:
        """Behind a fault no values match, so go from node to like node, outward from the anchors and the weights."""
        if all(self._twin(node.outputs[0]) for node in self.derived.nodes):
            return
        for key, nodes in self.derived.landmarks.items():
            if len(nodes) == len(twins := self.source.landmarks.get(key, [])) == 1:
                self._pair(nodes[0].outputs, twins[0].outputs, values)
        while True:
            before = len(self.anchors) + len(self.dropped)
            self._go_forward(values)
            for node in reversed(self.derived.nodes):
                twin = self.source.graph.producer.get(self._twin(node.outputs[0]))
                if twin and _are_alike(node, twin):
                    self._pair(self.derived.operands(node), self.source.operands(twin), values)
            if len(self.anchors) + len(self.dropped) == before:
                return

    def _go_forward(self, values: Mapping[str, Tensor]) -> None:
        taken = {self._twin(name) for name in self.anchors}
        for node in self.derived.nodes:
            operands = sorted(map(self._twin, self.derived.operands(node)))
            if operands and all(operands) and not self._twin(node.outputs[0]):
                twins = [
                    twin
                    for twin in self.source.readers[operands[0]]
                    if _are_alike(node, twin)
                    and twin.outputs[0] not in taken
                    and sorted(self.source.operands(twin)) == operands
                ]
                if len(twins) == 1:
                    self._pair(node.outputs, twins[0].outputs, values)
                    taken.add(twins[0].outputs[0])

    def _twin(self, name: str) -> str:
        """The root of the source tensor to which this one, or a copy of it, is anchored."""
        pending = [name]
        for each in pending:
            if each in self.anchors:
                return self.source.chain(self.anchors[each])[-1]
            pending += [
                n.outputs[0]
                for n in self.derived.graph.consumers[each]
                if n.op in (*QDQ, *ops.CASTS) and self.derived.chain(n.outputs[0])[1:]
            ]
        return ""

    def _pair(self, names: Iterable[str], twins: Iterable[str], values: Mapping[str, Tensor]) -> None:
        names, twins = list(names), list(twins)
        for name, twin in zip(names, twins, strict=True) if len(names) == len(twins) else ():
            known = twin in self.expected and twin not in self._taken and name in self.derived.graph.producer
            if (
                known
                and self._is_free(name)
                and not self._twin(name)
                and self._is_plausible(name, twin, values.get(name))
            ):
                self._guess(name, twin)

    def _past_folded_activation(self, name: str, twin: str) -> str:
        """A quantiser that clips at zero takes the place of a Relu."""
        readers, own = self.source.graph.consumers[twin], self.derived.graph.consumers[name]
        activation = readers[0].op if len(readers) == 1 and readers[0].op in FOLDED else ""
        if (grid := self.derived.grids.get(name)) and activation and all(node.op != activation for node in own):
            return readers[0].outputs[0] if activation == "Clip" or grid.clips_at_zero else twin
        quantised = own and all(node.op == QDQ[0] for node in own)
        folded = activation and quantised and all(node.op != activation for node in self.derived.readers[name])
        return readers[0].outputs[0] if folded and (activation == "Clip" or all(map(self._clips, own))) else twin

    def _clips(self, quantiser: Node) -> bool:
        """Whether it has no code for a negative number."""
        if not (weight := self.derived.graph.weights.get(quantiser.operand(2))):
            return True
        zero = weight_array(weight, self.derived.folder)
        return zero.dtype.kind not in "iu" or bool((zero == np.iinfo(zero.dtype).min).all())


def _are_alike(derived: Node, source: Node) -> bool:
    return source.op in (derived.op, ops.in_floats(derived.op))


def is_dropout(node: Node) -> bool:
    """In any framework."""
    return "dropout" in node.op.lower()
