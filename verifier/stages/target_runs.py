"""Starts the targets' work on one sample before it is asked for, as far as memory allows."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial

from opblame.converters.process.runtime import Failure, Outcome
from opblame.converters.process.tensors import Values
from opblame.verifier.execution.runner import ALONE_BYTES
from opblame.verifier.execution.tracing import Trace
from opblame.verifier.graph.structure import Graph, Piece
from opblame.verifier.inputs import Sample
from opblame.verifier.judging.references import References
from opblame.verifier.stages.runtime_stage import RuntimeStage

Wholes = dict[str, Future[Outcome]]
"""The untouched model's outcome, by target."""
Feeds = Mapping[Graph, Values]

SERIAL_BYTES = 2**29
"""A larger model runs on one target at a time."""
AHEAD_BYTES = 2**32
"""Up to this, a target runs its slices while a reference does. Their results wait on the disk."""


@dataclass
class TargetRuns:
    stages: Sequence[RuntimeStage]
    sample: Sample
    size: int
    """Of the weights and the activations. 0 until a sample has been traced."""
    wholes: Wholes = field(default_factory=dict)
    _builds: dict[str, Future[Failure | None]] = field(default_factory=dict)
    _units: dict[tuple[str, Trace], Future[dict[Piece, Outcome]]] = field(default_factory=dict)
    """By target and by what they were fed. Where a reference is outvoted, the trace is a new one."""

    def start_builds(self, feeds: Feeds) -> None:
        """A build takes longest. Most runs wait until the activations are known to leave them room."""
        specs = ((stage, stage.runner.runtime.spec) for stage in self.stages)
        self._start([stage for stage, spec in specs if spec.builds_engine or spec.simulated], feeds)
        weights = max(graph.weight_bytes for graph in feeds)
        for stage in () if self.size or weights > ALONE_BYTES else self.stages:
            has_room = weights <= SERIAL_BYTES or not (self.wholes or self._builds)
            if has_room and not stage.runner.runtime.spec.gpu and self._is_due(stage, feeds):
                self._builds[stage.results.name] = stage.build_ahead(feeds[stage.runner.graph])

    def start_wholes(self, feeds: Feeds) -> None:
        self._start(self.stages, feeds)

    def start_units(self, references: References) -> None:
        for stage in self.started if self.size < AHEAD_BYTES else ():
            name = stage.results.name
            if not (stage.runner.runtime.spec.gpu or (name, references.trace) in self._units):
                work = partial(
                    stage.run_ahead, self.wholes[name], references.units_for(stage.runner), references.values
                )
                self._units[name, references.trace] = references.space.start(work)

    def units(self, stage: RuntimeStage, references: References) -> dict[Piece, Outcome]:
        """The outcomes of those that were started."""
        started = self._units.pop((stage.results.name, references.trace), None)
        return started.result() if started else {}

    @property
    def started(self) -> list[RuntimeStage]:
        return [stage for stage in self.stages if stage.results.name in self.wholes]

    def _is_due(self, stage: RuntimeStage, feeds: Feeds) -> bool:
        return stage.results.name not in self.wholes and stage.takes(self.sample, feeds[stage.runner.graph])

    def _start(self, stages: Sequence[RuntimeStage], feeds: Feeds) -> None:
        for stage in (stage for stage in stages if self._is_due(stage, feeds)):
            name, runner = stage.results.name, stage.runner
            size = max(self.size, runner.graph.weight_bytes)
            wait(self.wholes.values() if size > SERIAL_BYTES else ())
            run = partial(stage.run_built, self._builds.get(name), feeds[runner.graph], self.sample.origin == "probe")
            self.wholes[name] = runner.space.start(run)
            wait([self.wholes[name]] if size > ALONE_BYTES else ())
