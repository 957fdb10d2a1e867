"""Converts a graph to float16 or bfloat16, with the least work in float32 that keeps its metrics and a margin."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from opblame.converters.process.tensors import Tensor
from opblame.verifier.execution.deployment import Deployment
from opblame.verifier.fixing.precision import choosing
from opblame.verifier.fixing.precision.changes import change, kept_in_float32
from opblame.verifier.fixing.precision.scaling import LIMIT, SCALED, scaled
from opblame.verifier.fixing.precision.scoring import Score, Scorer
from opblame.verifier.fixing.precision.sizes import Sizes
from opblame.verifier.fixing.task import Repair, Task
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Graph, Node, in_order, with_inner
from opblame.verifier.rewrites.lowering import Lower
from opblame.verifier.rewrites.whole_models import whole_model
from opblame.verifier.schema.options import Precision
from opblame.verifier.sources.kept import asked_for

Island = tuple[Node, ...]

SOUND_DB = {"fp16": 40, "bf16": 24}
"""With nothing required, a conversion that has this much on each sample is left as it is."""
AMPLE_DB = {"fp16": 60, "bf16": 42}
"""One that needs repair is brought up to this, or to near what its weights' products alone leave."""
NEAR_DB = 3
LEAST_DB = {"fp16": 26, "bf16": 18}
"""Whatever is required. With more noise, a verification calls the loss a fault."""
SMALL_GRAPH = 48
"""Up to this many nodes, each is tried by itself."""
MOST_ISLANDS = 96
THINNING_TRIALS = 10


@dataclass
class Halving:
    task: Task
    precision: Precision
    _narrowed: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        task = self.task
        self.scorer, self.sizes = Scorer(task), Sizes.of(task.space, task.source, task.feeds)
        asked = asked_for(task.source, {}, task.options.keep_fp32)
        overflows = self.precision == "fp16"
        self.base = scaled(
            task.space, task.source, self.sizes.peaks if overflows else {}, task.source.live - set(asked)
        )
        self.graph = graph = self.base.graph
        large = {name for name, peak in self.base.peaks.items() if peak > LIMIT}
        self.hot = {
            n
            for n in graph.nodes
            if n.op not in ops.READS_SHAPE_ONLY and not n.bodies and large & {*n.inputs, *n.outputs}
        }
        paths = {node.path for node in asked}
        self.fixed = (
            self.hot | _index_arithmetic(graph) | {node for node in with_inner(graph.nodes) if node.path in paths}
        )
        self.nodes = [n for n in with_inner(graph.nodes) if not n.bodies and floats.FLOAT32 in graph.dtypes_at(n)]
        self.least_db: float = LEAST_DB[self.precision]

    def is_sound(self) -> bool:
        """Whether a plain conversion does, with the margin."""
        score = self._score(())
        is_enough = bool(self.scorer.required) or score.worst_db >= SOUND_DB[self.precision]
        return (
            not (self.hot or self.base.factors or _index_arithmetic(self.graph)) and is_enough and self._is_good(score)
        )

    def repair(self) -> Repair:
        kept = self._tidied(() if self.is_sound() else self._search())
        self.task.progress(f"Converting to {self.precision}")
        lowered, names = self._lowered(kept), {node.path: node for node in with_inner(self.task.source.nodes)}
        own = [names[path] for node in in_order(kept) if (path := node.path.removesuffix(SCALED)) in names]
        share = f"{self.sizes.share_outside(own):.1%} of the multiply-adds are in {self.precision}"
        changes = [
            change(
                "scale_by_power_of_two",
                f"divided by {factor} to fit in float16, and multiplied back",
                [names[name]],
                exact=True,
            )
            for name, factor in self.base.factors.items()
        ]
        changes += kept_in_float32(self.task.source, own, lowered)
        return Repair(whole_model(lowered), [*changes, change("lower", f"converted to {self.precision}: {share}", [])])

    def _search(self) -> Collection[Node]:
        """First among the cheap nodes. Only if all of those are not enough, among the products with weights."""
        heavy = [n for n in self.nodes if n.op in ops.MATRIX and (n.body or self.graph).constant & set(n.inputs[:2])]
        light = [node for node in self.nodes if node not in set(heavy)]
        floor = self._score(light)
        if not self.scorer.required:
            self.least_db = max(SOUND_DB[self.precision], min(AMPLE_DB[self.precision], floor.worst_db - NEAR_DB))
        if self._is_good(self._score(())):
            return ()
        if self._is_good(floor):
            return self._thinned(self._cheapest(self._islands(light), light, ()))
        kept = self._cheapest([(node,) for node in heavy if node not in self.fixed], self.nodes, light)
        return self._thinned(kept)

    def _cheapest(self, islands: Sequence[Island], quiet: Collection[Node], also: Collection[Node]) -> set[Node]:
        """Each island's noise is measured with the rest of `quiet` kept. `also` stay in any case."""
        base, noise = self._score(quiet, few=True).noise, {}
        for number, island in enumerate(islands, 1):
            self.task.progress(f"Trying part {number} of {len(islands)} in {self.precision}")
            noise[island] = max(self._score(set(quiet) - set(island), few=True).noise - base, base / 1000)
        cost = {island: sum(map(self.sizes.work, island)) for island in islands}
        chosen = choosing.cheapest(noise, cost, lambda some: self._is_good(self._score({*also, *_flat(some)})))
        return set(quiet) if chosen is None else {*also, *_flat(chosen)}

    def _thinned(self, kept: set[Node]) -> set[Node]:
        """An island seldom needs all of its kinds of op."""
        kept, work = self._tidied(kept), Counter[str]()
        for node in in_order(kept - self.fixed):
            work[node.op] += 0 if node.op in ops.EXACT | ops.MATRIX else self.sizes.work(node)
        for op, _ in (+work).most_common(THINNING_TRIALS):
            fewer = {node for node in kept if node.op != op}
            if self._tidied(fewer) != self._tidied(kept) and self._is_good(self._score(fewer)):
                kept = fewer
        return kept

    def _islands(self, light: Sequence[Node]) -> list[Island]:
        """The nodes between two products, which gain little from float32 unless their neighbours have it too."""
        free = [node for node in light if node not in self.fixed]
        if len(self.nodes) <= SMALL_GRAPH:
            return [(node,) for node in free if node.op not in ops.MOVING]
        islands: list[Island] = [(node,) for node in free if node.op in ops.MATRIX]
        joined = _connected(self.graph, [node for node in free if node.op not in ops.MATRIX])
        islands += [each for each in joined if not all(node.op in ops.EXACT for node in each)]
        islands.sort(key=lambda each: (each[0].op in ops.MATRIX, each[0].position))
        size = -(-len(islands) // MOST_ISLANDS)
        return [tuple(_flat(islands[at : at + size])) for at in range(0, len(islands), size or 1)]

    def _tidied(self, chosen: Iterable[Node]) -> set[Node]:
        """With no cast to a type in which nothing is computed, or only one cheap op before a cast back."""
        graph, kept = self.graph, {*chosen, *self.fixed}
        if not kept:
            return kept
        nodes = [node for node in self.nodes if node.op not in ops.READS_SHAPE_ONLY]
        for island in _connected(graph, [node for node in nodes if node in kept]):
            if self.fixed.isdisjoint(island) and all(node.op in ops.MOVING for node in island):
                kept -= set(island)
        for island in _connected(graph, [node for node in nodes if node not in kept]):
            computing = [node for node in island if node.op not in ops.EXACT]
            if (
                len(computing) <= 1
                and all(node.op not in ops.MATRIX for node in computing)
                and _touches(graph, island, kept)
            ):
                kept |= set(island)
        for node in (each for each in self.nodes if each.op in ops.READS_SHAPE_ONLY):
            maker = (node.body or graph).producer.get(node.inputs[0])
            kept = kept | {node} if maker is None or maker in kept else kept - {node}
        return kept

    def _is_good(self, score: Score) -> bool:
        return score.worst_db >= self.least_db and score.meets(self.scorer.required or score.shares(0.99))

    def _score(self, chosen: Iterable[Node], few: bool = False) -> Score:
        """With `few`, as it is chosen and on a few samples, for ranking."""
        return self.scorer.score(self._lowered({*chosen, *self.fixed} if few else self._tidied(chosen)), few=few)

    def _lowered(self, kept: Collection[Node]) -> Graph:
        rewrite = Lower(self.precision, tuple(node.path for node in in_order(kept)), self._narrowed)
        return rewrite.apply(self.task.space, Deployment(self.graph)).graph


def _index_arithmetic(graph: Graph) -> set[Node]:
    """What makes integers of integers by way of floats. Half precision holds too few of them, whatever the samples."""
    found = set[Node]()
    known = {name for name in graph.types if graph.dtype(name) != floats.FLOAT32}
    for node in graph.nodes:
        if node.op in ops.CASTS and getattr(graph.dtype(node.outputs[0]), "kind", "") in ("i", "u"):
            piece = graph.closure(node.outputs, known)
            if all(name in known or name in graph.constant for name in piece.inputs) and len(piece.nodes) > 1:
                found.update(() if any(each.op in ops.MATRIX for each in piece.nodes) else piece.nodes)
    return found


def _neighbours(graph: Graph, node: Node) -> Iterable[Node]:
    """Across float32 tensors."""
    own = node.body or graph
    makers = (own.producer[name] for name in node.inputs if name in own.producer and own.dtype(name) == floats.FLOAT32)
    readers = (each for name in node.outputs if own.dtype(name) == floats.FLOAT32 for each in own.consumers[name])
    return (*makers, *readers)


def _touches(graph: Graph, island: Island, others: set[Node]) -> bool:
    return any(not others.isdisjoint(_neighbours(graph, node)) for node in island)


def _connected(graph: Graph, nodes: Sequence[Node]) -> list[Island]:
    left, islands = set(nodes), []
    for first in filter(left.__contains__, nodes):
        island = [first]
        left.remove(first)
        for node in island:
            near = left.intersection(_neighbours(graph, node))
            left -= near
            island += near
        islands.append(in_order(island))
    return islands


def _flat(islands: Iterable[Island]) -> list[Node]:
    return [node for island in islands for node in island]
