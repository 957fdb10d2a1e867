"""The references. None is trusted alone: each op is put to two, and to a third where they differ."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, combinations

from opblame.converters.process.runtime import Outcome
from opblame.converters.process.tensors import Values
from opblame.converters.specs import REFERENCES as REFERENCES
from opblame.converters.specs import SPECS
from opblame.verifier.execution.runner import Runner, has_all
from opblame.verifier.execution.tracing import Trace, trace
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.structure import Body, Graph, Node, Piece, with_inner
from opblame.verifier.judging.ambiguity import Ambiguity
from opblame.verifier.judging.comparator import Comparator
from opblame.verifier.judging.noise import Noise
from opblame.verifier.numerics.compare import is_identical

TIE_BREAK = REFERENCES[-1]


class Standing(Enum):
    RIGHT = auto()
    ADMISSIBLE = auto()
    """The references disagree, and the target gives one of their answers."""
    UNDECIDED = auto()
    """They disagree, and what speaks for the target is its own code, or is outvoted."""
    UNJUDGED = auto()
    """Only the target's own code can compute it."""
    WRONG = auto()


@dataclass(frozen=True)
class Ruling:
    """What the references say of a target's results for one piece."""

    standing: Standing
    backers: list[str]
    """Those that share no code with the target and side with it."""
    critics: list[str]


def standing_of(backers: Sequence[str], critics: Sequence[str], own: bool | None, critics_agree: bool) -> Standing:
    """`backers` and `critics` share no code with the target. `own` is the vote of one that does, if it has answered."""
    if not (backers or own):
        return Standing.WRONG
    if not (backers or critics):
        return Standing.UNJUDGED
    if critics_agree:  # The tie-break can't outweigh both others. One of those may be right against two.
        return Standing.UNDECIDED if set(backers) - {TIE_BREAK} else Standing.WRONG
    if not backers:
        return Standing.UNDECIDED
    is_settled = list(critics) == [TIE_BREAK] and (len(backers) > 1 or own)
    return Standing.RIGHT if is_settled or not (critics or own is False) else Standing.ADMISSIBLE


class References:
    """The references' answers for one graph on one sample."""

    def __init__(self, space: Workspace, graph: Graph, feeds: Values, probe: bool, tf32: bool) -> None:
        self.space = space
        self.graph = graph
        self.feeds = feeds
        self.probe = probe
        self.tf32 = tf32
        self.runners = [Runner(space, space.runtime(name), graph, wide=True) for name in space.references]
        self.vouched: set[Node] = set()
        """Nodes whose traced values the source framework has confirmed."""
        self._prefer: dict[Node, str] = {}
        self._trace()

    def of(self, graph: Graph, feeds: Values) -> "References":
        """The same references, on another graph."""
        other = References(self.space, graph, feeds, self.probe, self.tf32)
        other.vouched |= self.vouched.intersection(with_inner(graph.nodes)) if isinstance(graph, Body) else set()
        return other

    def _trace(self) -> None:
        self.trace: Trace = trace(self.runners, self.feeds, self._prefer, patient=not self.probe)
        self.values = self.trace.values
        self._early: dict[Runner, Future[dict[Piece, Outcome]]] = {}
        read = {name for name in self.values if name in self.graph.outputs or self.graph.consumers[name]}
        self.units = [unit for unit in self.graph.units(read) if unit.nodes[-1] in self.trace.by]
        ends = {*self.graph.outputs, *self.feeds}
        tensors = {
            name for name in read if name in ends or (self.graph.is_tensor(name) and not self.values[name].layout)
        }
        self.tensor_units = self.units
        """For a runtime that holds sequences and optionals only inside a graph."""
        if tensors != read:
            self.tensor_units = [unit for unit in self.graph.units(tensors) if unit.nodes[-1] in self.trace.by]
        first = self.runners[0].runtime.spec.name
        noise = Noise(self.runners, self.values, traced={node for node, by in self.trace.by.items() if by == first})
        self.comparator = Comparator(self.graph, self.values, noise, self.space.folder, self.probe)
        self.ambiguity = Ambiguity(self.graph, self.values, self.space.folder, self.runners[0])
        self._answers: dict[Piece, dict[str, Values | None]] = {
            unit: {self.trace.by[unit.nodes[-1]]: self.values} for unit in (*self.units, *self.tensor_units)
        }

    def units_for(self, runner: Runner) -> list[Piece]:
        return self.units if runner.runtime.spec.containers else self.tensor_units

    def overrule(self, prefer: Mapping[Node, str]) -> bool:
        """Trace again, with other runtimes for some nodes. False where that changes nothing."""
        if self.probe or prefer.items() <= self._prefer.items():
            return False
        self._prefer |= prefer
        self._trace()
        return True

    def audit(self, nodes: Iterable[Node] | None = None) -> bool:
        """Get further opinions on the trace, and mend it where it is outvoted. True if it changed."""
        chosen = set(self.graph.nodes if nodes is None else nodes) - self.vouched
        changed = False
        while True:
            units = [unit for unit in self.units if unit.nodes[-1] in chosen]
            for runner in self.runners:
                self._ask(runner, [unit for unit in units if len(self._backers(unit, self.values)) < 2])
            outvoted = {}
            for unit in units:
                if len(self._backers(unit, self.values)) < 2 and len(bloc := self._largest_bloc(unit)) > 1:
                    outvoted[unit.nodes[-1]] = bloc[0]
            if not self.overrule({node: name for node, name in outvoted.items() if node not in self._prefer}):
                return changed
            changed = True

    def audit_ahead(self) -> None:
        """Have the second reference work on what `audit` will ask of it."""
        runner, units, values = self.runners[1], self.units, self.values
        self._early[runner] = self.space.start(lambda: dict(runner.run_pieces(units, values)))

    def consult(self, units: Sequence[Piece]) -> None:
        """Ask every reference that has not yet answered."""
        for runner in self.runners:
            self._ask(runner, units)

    def rule(self, unit: Piece, actual: Values, family: str, agrees_with_trace: bool) -> Ruling:
        answers = {name: values for name, values in self._answers[unit].items() if values is not None}
        votes = {
            name: agrees_with_trace if values is self.values else self._agree(unit, values, actual)
            for name, values in answers.items()
        }
        own = next((votes.pop(name) for name in answers if SPECS[name].family == family), None)
        backers, critics = ([name for name in votes if votes[name] is side] for side in (True, False))
        critics_agree = any(
            answers[a] is answers[b] or self._agree(unit, answers[a], answers[b]) for a, b in combinations(critics, 2)
        )
        standing = standing_of(backers, critics, own, critics_agree)
        if unit.nodes[-1] in self.vouched:
            standing = Standing.RIGHT if agrees_with_trace else Standing.WRONG
        elif standing == Standing.WRONG and (agrees_with_trace or (self.probe and not self._has_majority(unit))):
            standing = Standing.UNDECIDED
        elif standing == Standing.RIGHT and not agrees_with_trace:
            standing = Standing.ADMISSIBLE
        return Ruling(standing, backers, critics + [name for name in answers if name not in votes and not own])

    def answer(self, unit: Piece, reference: str) -> Values | None:
        return self._answers[unit].get(reference)

    def _ask(self, runner: Runner, units: Sequence[Piece]) -> None:
        asked = runner.runtime.spec.name
        units = [unit for unit in units if asked not in self._answers[unit]]
        early = self._early[runner].result() if units and runner in self._early else {}
        fresh = runner.run_pieces([unit for unit in units if unit not in early], self.values)
        for unit, outcome in chain([(unit, early.pop(unit)) for unit in units if unit in early], fresh):
            answer = None
            if has_all(outcome, unit):
                answer = self.values if self._agree(unit, self.values, outcome.outputs) else outcome.outputs
            self._answers[unit][asked] = answer

    def _agree(self, unit: Piece, expected: Values, actual: Values) -> bool:
        if all(is_identical(expected[name], actual[name]) for name in unit.outputs):
            return True
        return self.comparator.compare(unit, expected, self.ambiguity.align(unit, expected, actual)[0]).agrees

    def _has_majority(self, unit: Piece) -> bool:
        return 2 * len(self._largest_bloc(unit)) > sum(answer is not None for answer in self._answers[unit].values())

    def _backers(self, unit: Piece, values: Values) -> list[str]:
        return [name for name, answer in self._answers[unit].items() if answer is values]

    def _largest_bloc(self, unit: Piece) -> list[str]:
        others = {name: a for name, a in self._answers[unit].items() if a is not None and a is not self.values}
        blocs = [[name for name, b in others.items() if b is a or self._agree(unit, a, b)] for a in others.values()]
        return max([self._backers(unit, self.values), *blocs], key=len)
