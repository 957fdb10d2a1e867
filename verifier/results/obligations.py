"""What a run has to compare before it may pass, and how far it has got."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from opblame.verifier.graph.structure import Graph, Node
from opblame.verifier.numerics.compare import Difference
from opblame.verifier.schema.reasons import Effect, Gap, Reason


@dataclass(frozen=True)
class Output:
    name: str


@dataclass(frozen=True)
class Branch:
    """One of a node's bodies. A framework's own have no nodes that we could list."""

    node: Node
    name: str


About = Node | Branch | Output


@dataclass(frozen=True)
class Proof:
    """What one sample showed. Only a difference that agrees, with no gap beside it, is a comparison of values."""

    difference: Difference | None = None
    gap: Gap | None = None

    @property
    def compares(self) -> bool:
        return not self.gap and self.difference is not None and self.difference.agrees


@dataclass
class Obligation:
    compared: bool = False
    gap: Gap = field(default_factory=lambda: Gap(Reason.NOT_COMPARED))
    worst: Difference | None = None
    """Of all that was measured, whether it agreed or not."""

    @property
    def is_open(self) -> bool:
        return self.gap.effect == Effect.BLOCKED or (self.gap.effect == Effect.OPEN and not self.compared)

    def enter(self, proof: Proof) -> None:
        gap, difference = proof.gap, proof.difference
        self.compared |= proof.compares
        if difference and (not self.worst or difference.score > self.worst.score):
            self.worst = difference
        if not (gap or proof.compares):
            gap = Gap(Reason.NOT_EVALUATED, "nothing accounts for what was measured of it")
        if gap and (gap.effect > self.gap.effect or self.gap.reason == Reason.NOT_COMPARED):
            self.gap = gap


@dataclass
class Obligations:
    """Of one stage. Each starts open, so one that is forgotten rules out a pass."""

    each: dict[About, Obligation] = field(default_factory=dict)
    obstacles: list[Gap] = field(default_factory=list)
    """What was asked of the stage as a whole and could not be done, such as a precision."""

    @classmethod
    def of(cls, nodes: Iterable[Node], outputs: Iterable[str]) -> "Obligations":
        abouts = [*(about for node in nodes for about in (node, *within(node))), *map(Output, outputs)]
        return cls({about: Obligation() for about in abouts})

    @classmethod
    def of_graph(cls, graph: Graph) -> "Obligations":
        return cls.of(filter(graph.live.__contains__, graph.nodes), graph.outputs)

    def enter(self, about: About, proof: Proof) -> None:
        self.each.setdefault(about, Obligation()).enter(proof)

    @property
    def compared(self) -> set[About]:
        return {about for about, obligation in self.each.items() if obligation.compared}

    @property
    def open(self) -> dict[About, Gap]:
        return {about: obligation.gap for about, obligation in self.each.items() if obligation.is_open}


def within(node: Node) -> Iterator[About]:
    """Its bodies, and their live nodes at any depth."""
    for body in node.bodies:
        yield Branch(node, body.name)
        yield from inside(body)


def inside(graph: Graph) -> Iterator[About]:
    for node in filter(graph.live.__contains__, graph.nodes):
        yield node
        yield from within(node)
