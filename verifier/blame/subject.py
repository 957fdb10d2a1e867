"""What `localise` needs of a stage: one sample of it, which can be run in pieces on right inputs."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Tensor
from opblame.verifier.graph.declared import Declared
from opblame.verifier.graph.structure import Graph, Node, Piece
from opblame.verifier.judging.ambiguity import Ambiguity, Masks
from opblame.verifier.judging.references import References
from opblame.verifier.judging.visits import Visit
from opblame.verifier.numerics.compare import Difference, Tolerance, has_overflowed, is_all_nan
from opblame.verifier.results.findings import Finding, Variant
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema.reasons import Gap, Reason

STATIC = Variant()
DYNAMIC = Variant(dynamic=True)


def variants_of(graph: Graph) -> tuple[Variant, ...]:
    return (STATIC, DYNAMIC) if graph.is_dynamic else (STATIC,)


def after_overflow(units: Iterable[Piece], values: Mapping[str, Tensor]) -> dict[Piece, Gap]:
    """The units that read NaN or infinity, of which no particular result can be expected."""
    spoilt = (unit for unit in units if any(has_overflowed(values[name]) for name in unit.inputs if name in values))
    return dict.fromkeys(spoilt, Gap(Reason.AFTER_FAULT))


@dataclass(frozen=True)
class Comparison:
    difference: Difference
    """Over the elements that have one right answer."""
    masks: Masks = field(default_factory=dict)
    """The other elements."""
    gap: Gap | None = None
    """Why the difference neither clears the piece nor is held against it."""
    warnings: Sequence[Finding] = ()


@dataclass(frozen=True)
class Mismatch:
    run: Run
    difference: Difference


Symptom = Failure | Mismatch


class Subject(ABC):
    """Only `whole`, `compare_outputs` and `accuse` are needed. With no units, the outputs are all that is checked."""

    graph: Graph
    """What the pieces are cut from."""
    values: Mapping[str, Tensor]
    """Its tensors as they should be."""
    folder: Path
    title: str
    probe: bool = False
    tolerance: Tolerance | None = None
    """The user's own, for the outputs."""
    variants: Sequence[Variant] = ()
    """The ways in which `together` can join units."""
    narrows: bool = True
    """False where error adds up from unit to unit by design, so that no small group is to blame for it."""
    spares_edges: bool = False
    """Whether the variant `padded` can show a fault with fewer nodes."""
    rounds_elsewhere: bool = False
    """Whether a healthy group of its quantised ops may differ by a step."""
    composed: bool = False
    """The whole is computed from these very units, so nothing can be wrong with it that no group of them shows."""

    @abstractmethod
    def whole(self) -> Outcome:
        """The untouched artifact."""

    @abstractmethod
    def compare_outputs(
        self, piece: Piece, run: Run, expected: Mapping[str, Tensor], patient: bool
    ) -> dict[str, Difference]:
        """Outputs of the untouched artifact. Unless `patient`, no time is spent on measuring rounding noise."""

    @abstractmethod
    def accuse(self, piece: Piece | None, symptom: Symptom, variant: Variant | None = None) -> Finding:
        """The finding on a unit, on a group that was joined in a `variant`, or with no piece, on the whole."""

    def units(self) -> Sequence[Piece]:
        """The smallest pieces that can be run on right inputs, in order."""
        return ()

    def alone(self, pieces: Sequence[Piece]) -> Iterable[tuple[Piece, Outcome]]:
        """Cut apart, in few builds. A Failure is always that of the piece itself."""
        return ((piece, self.together(piece, STATIC, self.values)) for piece in pieces)

    def together(self, piece: Piece, variant: Variant, values: Mapping[str, Tensor]) -> Outcome:
        """With only its boundary exposed, so that the target may fuse inside it."""
        return Run({}, unavailable=f"{self.title} can't run a part of the model")

    def compare(self, piece: Piece, run: Run) -> Comparison:
        """A unit or a group, whose outputs are all in `run`."""
        return Comparison(Difference.worst_of(self.compare_outputs(piece, run, self.values, patient=True).values()))

    # What follows lets a stage add what only it knows.

    @property
    def outputs(self) -> Mapping[str, str]:
        """Each output of `graph`, to its name in the obligations."""
        return {name: name for name in self.graph.outputs}

    def nodes(self, piece: Piece) -> Sequence[Node]:
        """The nodes whose obligations a piece answers for."""
        return piece.nodes

    def obstacle(self) -> Gap | None:
        """Why nothing at all can be checked on this sample."""
        return None

    def unchecked(self) -> Mapping[Piece, Gap]:
        """The pieces that can't be judged on this sample. They may be among the units."""
        return {}

    def consult(self, suspects: Sequence[Piece]) -> None:
        """Called with all units that differ, before any is reviewed."""
        return

    def review(self, unit: Piece, run: Run, comparison: Comparison, guilty: Collection[Node]) -> Comparison:
        """Second thoughts on a unit, such as other references' votes. `guilty` are the nodes at fault so far."""
        return comparison

    def excuse(self, unit: Piece, outcome: Outcome, guilty: Collection[Node]) -> Gap | None:
        """Why it is not held against a unit that it gave no result."""
        return None

    def warnings(self, results: SampleResults) -> Iterable[Finding]:
        """The target's own. What concerns no node may be added to the notes of the `results`."""
        return ()

    def conclude(self, results: SampleResults) -> None:
        """Called last, with all that was found."""
        return

    def concedes(self, piece: Piece, run: Run, warnings: Sequence[Finding]) -> bool:
        """Whether these outputs are off by no more than the warnings on their ancestors allow."""
        return False

    def only_skips_rounding(self, piece: Piece, run: Run) -> bool:
        """Whether the piece casts to half precision or quantises, and is off by no more than that does."""
        return False

    def named_in(self, failure: Failure) -> list[Node]:
        return [node for node in self.graph.nodes if (node.key or node.name) in failure.nodes]

    def enclosing(self) -> Iterable[tuple[Node, References]]:
        """The nodes whose bodies must be reached, each with the references of its graph."""
        return ()

    def inside(self, visit: Visit, references: References, refused: bool) -> "Subject | None":
        """The same stage on a body, which has these references. `refused` is said of the node that holds it."""
        return None

    def lies_inside(self, holder: Node, charge: Finding) -> bool:
        """Whether the node gives the wrong values that its bodies do, so that nothing else is wrong with it."""
        return False

    def branching(self) -> Iterable[tuple[Node, bool]]:
        """A framework's nodes with two branches that we can't look into, and which one this sample takes."""
        nodes = (node for node in self.graph.live if node.condition in self.values and not node.bodies)
        return ((node, bool(self.values[node.condition].array().all())) for node in nodes)

    @cached_property
    def ambiguity(self) -> Ambiguity:
        return Ambiguity(self.graph, self.values, self.folder)

    @cached_property
    def reach(self) -> "Reach":
        """Of the graph that has the obligations."""
        return Reach(self.graph, self.values)


def _holds_nothing(value: Tensor) -> bool:
    return value.layout is not None and not value.layout.items


@dataclass
class Reach:
    """Tells whether a sample gave a node any values to get wrong."""

    graph: Graph
    values: Mapping[str, Tensor]
    declared_empty: Collection[str] = ()
    """Besides those that the graph itself declares so."""

    def gap(self, node: Node) -> Gap | None:
        reads = () if node.bodies or self.graph.static.issuperset(node.outputs) else node.inputs
        return self.gap_in(node.outputs, reads)

    def gap_in(self, results: Iterable[str], reads: Iterable[str] = ()) -> Gap | None:
        made = {name: self.values[name] for name in results if name in self.values}
        # That an optional has no value, or a sequence no item yet, is itself something to get wrong.
        reads = [name for name in reads if not (name in self.values and _holds_nothing(self.values[name]))]
        empty = {name for name in (*made, *reads) if name in self.values and not self.values[name].size}
        if empty and not empty <= self._always_empty:
            return Gap(Reason.EMPTY)
        if made and made.keys() <= empty:
            return Gap(Reason.DECLARED_EMPTY)
        return Gap(Reason.ONLY_NAN) if made and all(map(is_all_nan, made.values())) else None

    @cached_property
    def _always_empty(self) -> set[str]:
        return Declared(self.graph).always_empty(self.values).union(self.declared_empty)
