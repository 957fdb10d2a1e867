"""Starts the targets' work on one sample before it is asked for, as far as memory allows."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from opblame.converters.process.runtime import Failure, Outcome
from opblame.converters.process.tensors import Values
from opblame.converters.specs import declared
from opblame.verifier.execution.runner import ALONE_BYTES, hang_seconds
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import limits
from opblame.verifier.graph.structure import Graph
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
EARLY_BYTES = 2**24
"""A smaller model is read in no time."""


def build_early(space: Workspace, targets: Sequence[str], file: Path, nodes: int, size: int) -> None:
    """While the file is still being read. The child keeps the build. If it fails, the run meets that again."""
    if EARLY_BYTES < size <= (ALONE_BYTES if len(targets) == 1 else SERIAL_BYTES):
        seconds, memory = hang_seconds(nodes, size), limits.memory_for(size)
        for runtime in (space.runtime(name) for name in targets if declared(name).builds_unfed):
            space.start(partial(runtime.run, file, {}, seconds, size, True, {}, memory, turns=()))


@dataclass
class TargetRuns:
    stages: Sequence[RuntimeStage]
    sample: Sample
    size: int
    """Of the weights and the activations. 0 until a sample has been traced."""
    wholes: Wholes = field(default_factory=dict)
    _builds: dict[str, Future[Failure | None]] = field(default_factory=dict)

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
        """They may be of the next sample."""
        for stage in self.started if self.size < AHEAD_BYTES else ():
            stage.start_units(references, self.wholes[stage.results.name])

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
