"""Checks a PyTorch program on Torch-TensorRT, sample after sample."""

from collections import Counter
from dataclasses import dataclass, field

from opblame.converters.backend import UnavailableError
from opblame.converters.process.parent import CrashError
from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Values
from opblame.converters.specs import declared
from opblame.verifier.execution.aten_runner import AtenRunner
from opblame.verifier.execution.targets import state_of
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Node
from opblame.verifier.judging.aten_comparator import AtenComparator
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema.reasons import Gap, Reason
from opblame.verifier.stages import screening
from opblame.verifier.stages.aten_subject import TITLE, AtenSubject
from opblame.verifier.stages.stage import Stage


@dataclass
class AtenStage(Stage):
    runner: AtenRunner
    _converted: set[Node] = field(default_factory=set)
    _fallbacks: set[Node] = field(default_factory=set)
    _checked: bool = False
    _available: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        spec, precision, obstacles = (
            declared(self.results.name),
            self.options.precision,
            self.results.obligations.obstacles,
        )
        try:
            self.runner.child.describe()
        except UnavailableError as error:
            self._give_up(error)
            return
        try:
            if spec.gpu:
                if problem := state_of(self.runner.space, self.results.name).problem:
                    raise UnavailableError(problem)
                self.runner.open_gpu()
        except (UnavailableError, CrashError) as error:
            obstacles.append(Gap(Reason.UNAVAILABLE, f"the engine: {error}"))
        if not self.runner.gpu:
            self.results.notes.append(declared(spec.twin or spec.name).note)
        if precision in floats.HALVES:
            why = f"{precision}: {TITLE} compiles the program in its own types. Export it in that precision"
            obstacles.append(Gap(Reason.PRECISION, why))
        elif precision == "tf32" and not self.runner.gpu:
            obstacles.append(Gap(Reason.PRECISION, "tf32: it exists only on GPUs"))

    def comes_close(self, feeds: Values, reference: Values) -> bool:
        """Whether a probe's outputs alone show that it needs no full check."""
        try:
            whole = self.runner.whole(feeds, build=False) if self._available else None
        except UnavailableError:
            return False
        if not isinstance(whole, Run):
            return whole is None
        pairs = [(reference[name], whole.outputs.get(name)) for name in self.runner.graph.outputs]
        return all(
            got and want.dtype == got.dtype and screening.is_close(want, got, [want.dtype]) for want, got in pairs
        )

    def check(self, values: Values, probe: bool) -> SampleResults:
        if not self._available:
            return SampleResults()
        comparator = AtenComparator(self.runner, values, probe, self.runner.gpu and self.options.precision == "tf32")
        subject = AtenSubject(comparator, self.tolerance)
        try:
            found = self.localise(subject)
        except UnavailableError as error:
            if not probe:
                self._give_up(error)
            return SampleResults()
        if not probe:
            self._checked = True
            self._converted |= subject.converted
            self._fallbacks |= subject.fallbacks
        return found

    def finish(self) -> None:
        results = self.results
        results.builds = self.runner.builds
        if self._fallbacks:
            counts = sorted(Counter(node.op for node in self._fallbacks).items())
            listed = ", ".join(f"{op} ({count} nodes)" if count > 1 else op for op, count in counts)
            results.notes.append(f"These ops fall back to PyTorch, and were not checked on TensorRT: {listed}.")
        if self._checked and not (self._converted or results.known(probe=False)):
            results.obligations.obstacles.append(Gap(Reason.FELL_BACK, "TensorRT: no op of the program ran on it"))

    def _give_up(self, error: UnavailableError) -> None:
        self._available = False
        self.results.obligations.obstacles.append(Gap(Reason.UNAVAILABLE, f"{TITLE} could not be run: {error}"))
