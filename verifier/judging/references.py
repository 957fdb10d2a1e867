"""The references. None is trusted alone: each op is put to two, and to a third where they differ."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from opblame.converters.process.tensors import Values
from opblame.converters.specs import SPECS
from opblame.verifier.execution.runner import Runner, has_all
from opblame.verifier.execution.tracing import Trace, trace
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.structure import Graph, Node, Piece
from opblame.verifier.judging.comparator import Scales
from opblame.verifier.judging.noise import Noise

JUDGES = ("onnxruntime-plain", "onnx-reference", "openvino")
"""In the order in which they are asked: the fastest, the most independent, and a tie-break where installed."""


@dataclass(frozen=True)
class Ruling:
    """What the references say of a target's results for one piece."""

    sides_with: list[str]
    differs_from: list[str]
    majority: Values | None
    """The values on which most references agree, if the target's are others."""
    independent: bool
    """A reference that shares no code with the target has answered."""
    backed: bool
    """Such a reference sides with the target. The tie-break does not count, as it can't outweigh both others."""


class Panel:
    """The references' answers for one graph on one sample."""

    def __init__(self, space: Workspace, graph: Graph, feeds: Values, probe: bool, tf32: bool) -> None:
        self.graph = graph
        self.feeds = feeds
        self.probe = probe
        self.tf32 = tf32
        installed = [name for name in JUDGES if SPECS[name].installed]
        self.runners = [Runner(space, space.runtime(name), graph, wide=True) for name in installed]
        self.vouched: set[Node] = set()
        """Nodes whose traced values the source framework has confirmed."""
        self._prefer: dict[Node, str] = {}
        self._trace()

    def _trace(self) -> None:
        self.trace: Trace = trace(self.runners, self.feeds, self._prefer, patient=not self.probe)
        self.values = self.trace.values
        read = {name for name in self.values if name in self.graph.outputs or self.graph.consumers[name]}
        self.units = [unit for unit in self.graph.units(read) if unit.nodes[-1] in self.trace.by]
        self.scales = Scales(
            self.graph, self.values, Noise(self.runners, self.values), self.runners[0].space.folder, self.probe
        )
        self._answers: dict[Piece, dict[str, Values | None]] = {
            unit: {self.trace.by[unit.nodes[-1]]: self.values} for unit in self.units
        }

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

    def consult(self, units: Sequence[Piece]) -> None:
        """Ask every reference that has not yet answered."""
        for runner in self.runners:
            self._ask(runner, units)

    def rule(self, unit: Piece, actual: Values, family: str, agrees_with_trace: bool) -> Ruling:
        answers = {name: values for name, values in self._answers[unit].items() if values is not None}
        sides = [
            name
            for name, values in answers.items()
            if (agrees_with_trace if values is self.values else self._agree(unit, values, actual))
        ]
        bloc = self._largest_bloc(unit)
        against = 2 * len(bloc) > len(answers) and not set(bloc) & set(sides)
        return Ruling(
            sides,
            [name for name in answers if name not in sides],
            answers[bloc[0]] if against else None,
            independent=any(SPECS[name].family != family for name in answers),
            backed=any(SPECS[name].family != family for name in sides if name != JUDGES[-1]),
        )

    def answer(self, unit: Piece, judge: str) -> Values | None:
        return self._answers[unit].get(judge)

    def _ask(self, runner: Runner, units: Sequence[Piece]) -> None:
        judge = runner.runtime.spec.name
        for unit, outcome in runner.run_pieces([u for u in units if judge not in self._answers[u]], self.values):
            answer = None
            if has_all(outcome, unit):
                answer = self.values if self._agree(unit, self.values, outcome.outputs) else outcome.outputs
            self._answers[unit][judge] = answer

    def _agree(self, unit: Piece, expected: Values, actual: Values) -> bool:
        return self.scales.weigh(unit, expected, actual).agrees

    def _backers(self, unit: Piece, values: Values) -> list[str]:
        return [name for name, answer in self._answers[unit].items() if answer is values]

    def _largest_bloc(self, unit: Piece) -> list[str]:
        others = {name: a for name, a in self._answers[unit].items() if a is not None and a is not self.values}
        blocs = [[name for name, b in others.items() if b is a or self._agree(unit, a, b)] for a in others.values()]
        return max([self._backers(unit, self.values), *blocs], key=len)
