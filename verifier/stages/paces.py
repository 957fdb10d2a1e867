"""A pace is a float input of a few numbers that sizes grow with, such as the speed of speech.

An unlucky value makes a large model run for minutes. So the sizes that each would give are computed first,
and those that cost too much are avoided.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from operator import itemgetter

import numpy as np

from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.blame.subject import Reach
from opblame.verifier.execution.runner import Runner, outputs_of
from opblame.verifier.execution.tracing import trace
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Graph, Input, Node, Piece
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.flow import Flow
from opblame.verifier.inputs.generation import CHEAP_WEIGHT_BYTES, Arrays
from opblame.verifier.inputs.sample import fingerprint
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.results.report_builder import ReportBuilder
from opblame.verifier.schema.reasons import Reason
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.stages.branches import is_sound

MOST_NUMBERS = 4
SMALL_SIZE = 128
CHEAP_BYTES = 2**27
"""Of the tensors that grow with the sizes."""
DRAWS = 9
RANDOM_RUNS = 3
BOLD = 8
AVOIDED = (
    "Some values of {names} were not tried, as they make a size of over {size:,.0f}, which would take long. "
    "To check such values, give them as --inputs."
)


@dataclass
class Paces:
    conversions: Conversions
    notes: list[str]
    _cheap_size: float = 0

    def choose(self, draws: Iterator[Arrays]) -> Arrays:
        """The first, unless its sizes cost too much and those of another are far smaller."""
        tried = []
        for arrays in islice(draws, DRAWS):
            tried.append((self._size(arrays), arrays))
            if tried[-1][0] <= max(SMALL_SIZE, self._cheap_size):
                break
        least, mildest = min(tried, key=itemgetter(0))
        most = max(SMALL_SIZE, 2 * least)
        return next(arrays for size, arrays in tried if size <= most or self._is_cheap(size, mildest))

    def tamed(self, probes: Iterator[Sample], base: Sample) -> Iterator[Sample]:
        """A probe whose paces make sizes far larger, and too costly, keeps those of the base."""
        most, seen = max(SMALL_SIZE, 2 * self._size(base.arrays)), {fingerprint(base.arrays)} if self._sizes else set()
        for probe in probes:
            own = {name: base.arrays[name] for name in self._sizes}
            size = 0 if all(np.array_equal(own[name], probe.arrays[name]) for name in own) else self._size(probe.arrays)
            if size <= most or self._is_cheap(size, base.arrays):
                yield probe
            elif (mark := fingerprint(probe.arrays | own)) not in seen:
                seen.add(mark)
                yield replace(probe, arrays=probe.arrays | own)

    def bolder(self, base: Sample, builder: ReportBuilder) -> Iterator[Sample]:
        """For ops that small sizes leave empty, such as those for a distribution's tails.

        One number is large at a time. The others are zero, so that they don't multiply the sizes that it gives.
        """
        for name in self._sizes if self._sizes and self._empty(builder) else ():
            like = base.arrays[name]
            for at, values in enumerate(np.eye(min(like.size, MOST_NUMBERS), like.size)):
                arrays = base.arrays | {name: (BOLD * values).astype(like.dtype).reshape(like.shape)}
                feeds, empty = self.conversions.space.store(arrays), self._empty(builder).items()
                if any(self._reaches(*each, feeds) for each in empty) and is_sound(self.conversions, feeds):
                    yield Sample(f"{base.name}, {name}[{at}] large", "generated", arrays)

    @cached_property
    def _sizes(self) -> dict[str, set[str]]:
        """The operands that each pace sets."""
        graph = self.conversions.model
        if not graph.is_onnx or graph.weight_bytes <= CHEAP_WEIGHT_BYTES or any(one.wrappers for one in graph.inputs):
            return {}
        few = [one.name for one in graph.inputs if floats.is_float(one.dtype) and _is_few(one)]
        flow = Flow(graph, self.conversions.space.folder) if few else None
        return {name: sizes for name in few if flow and (sizes := flow.sizes_set_by(name) & graph.producer.keys())}

    @cached_property
    def _behind_sizes(self) -> set[str]:
        graph, sizes = self.conversions.model, set[str]().union(*self._sizes.values())
        return graph.tainted(node for name in sizes for node in graph.consumers[name] if name in node.shape_operands)

    @cached_property
    def _before_sizes(self) -> Piece:
        """Computes the first of those operands. The others lie behind tensors that may be large already."""
        return self.conversions.model.closure(sorted(set[str]().union(*self._sizes.values()) - self._behind_sizes), ())

    def _size(self, arrays: Arrays) -> float:
        """The largest that is asked for. 0 where the reference refuses the inputs, as it will again."""
        if not self._sizes or not (piece := self._before_sizes).outputs:
            return 0
        feeds, runs = self.conversions.space.store(arrays), RANDOM_RUNS if any(n.may_draw for n in piece.nodes) else 1
        return max(_largest(self._compute(self.conversions.model, piece, feeds).values()) for _ in range(runs))

    def _is_cheap(self, size: float, mild: Arrays) -> bool:
        """Where it is not, the report says what was left out."""
        self._cheap_size = self._cheap_size or max(SMALL_SIZE, self._largest_cheap_size(mild))
        note = AVOIDED.format(names=", ".join(self._sizes), size=self._cheap_size)
        if size > self._cheap_size and note not in self.notes:
            self.notes.append(note)
        return size <= self._cheap_size

    def _largest_cheap_size(self, mild: Arrays) -> float:
        """By the tensors of one run. Those that are square, as attention's scores are, grow with its square."""
        traced = trace([self._runner(self.conversions.model)], self.conversions.space.store(mild), {}, patient=False)
        if traced.refusals:
            return 0
        linear = square = 1
        for tensor in (tensor for name, tensor in traced.values.items() if name in self._behind_sizes):
            size = tensor.dtype.itemsize * math.prod(max(1, axis) for axis in tensor.shape)
            is_square = len(tensor.shape) > 1 and tensor.shape[-1] == tensor.shape[-2]
            linear, square = (linear, square + size) if is_square else (linear + size, square)
        asked = _largest(traced.values[name] for name in self._before_sizes.outputs if name in traced.values)
        return max(1, asked) * min(CHEAP_BYTES / linear, math.sqrt(CHEAP_BYTES / square))

    def _reaches(self, graph: Graph, nodes: list[Node], feeds: Values) -> bool:
        given = self.conversions.feeds(feeds)[graph]
        names = (name for node in nodes for name in (*node.inputs, *node.outputs) if name in graph.producer)
        values = self._compute(graph, graph.closure(dict.fromkeys(names), ()), given)
        return bool(values) and not all(map(Reach(graph, given | values).gap, nodes))

    def _compute(self, graph: Graph, piece: Piece, feeds: Values) -> Values:
        return outputs_of(self._runner(graph).run_piece(piece, feeds))

    def _runner(self, graph: Graph) -> Runner:
        space = self.conversions.space
        return Runner(space, space.runtime(REFERENCES[0]), graph, wide=True, limited=True)

    def _empty(self, builder: ReportBuilder) -> dict[Graph, list[Node]]:
        """The ops that are open for having had only empty tensors."""
        gaps = (pair for stage in builder.stages for pair in stage.obligations.open.items())
        nodes = {about for about, gap in gaps if gap.reason == Reason.EMPTY}
        graphs = [self.conversions.model, *(step.derived for step in self.conversions.steps)]
        return {graph: own for graph in graphs if (own := [node for node in graph.nodes if node in nodes])}


def _largest(sizes: Iterable[Tensor]) -> float:
    return max((float(np.nanmax(each.array().astype(np.float64), initial=0)) for each in sizes), default=0)


def _is_few(declared: Input) -> bool:
    """In each row, if it has a batch."""
    dims = declared.dims
    fixed = [dim for dim in dims or () if isinstance(dim, int)]
    is_sized = dims is not None and all(isinstance(dim, int) for dim in dims[1:])
    return is_sized and math.prod(fixed) <= MOST_NUMBERS
