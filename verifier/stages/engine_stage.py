"""Runs an engine that the user has built. It can't be cut, so where it is wrong another is built to find the op."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from opblame.converters.backend import UnavailableError
from opblame.converters.process.messages import EngineCommands, EngineInterface
from opblame.converters.process.parent import START_SECONDS, CrashError
from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Values
from opblame.converters.tensorrt.plans import Header, read_header
from opblame.verifier.blame.subject import Symptom
from opblame.verifier.execution.deployment import Profile
from opblame.verifier.execution.runner import Runner, outputs_of
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Graph, Node, Piece
from opblame.verifier.inputs.declared import mismatch, shape_problem, show
from opblame.verifier.inputs.ranges import Range
from opblame.verifier.judging.references import References
from opblame.verifier.numerics.compare import relative_noise
from opblame.verifier.results.findings import Finding, Variant
from opblame.verifier.results.obligations import Obligations, Proof
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.reasons import Gap, Reason
from opblame.verifier.stages import screening
from opblame.verifier.stages.range_stage import RangeStage
from opblame.verifier.stages.runtime_stage import RuntimeStage
from opblame.verifier.stages.runtime_subject import RuntimeSubject

SAME_SHARE = 0.1
"""Two engines have the same fault if they are this much nearer to each other than to the reference."""
HALF_HINT = "The error is of the size of half precision. If you built it with --fp16 or --bf16, give --precision too"


def check_file(path: Path) -> Header:
    """Raises InputError."""
    try:
        header = read_header(path)
    except OSError as error:
        raise InputError(f"Can't read the engine {path}: {error.strerror}.") from None
    if not header:
        raise InputError(f"{path.name} is no TensorRT engine. Give the file that trtexec's --saveEngine wrote.")
    return header


def obligations_of(graph: Graph) -> Obligations:
    obligations = Obligations.of((), graph.outputs)
    for node in filter(graph.live.__contains__, graph.nodes):
        obligations.enter(node, Proof(gap=Gap(Reason.LEFT_TO_OUTPUTS, "an engine can't be cut")))
    return obligations


class EngineSubject(RuntimeSubject):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.variants = ()

    def units(self) -> Sequence[Piece]:
        return ()

    def unchecked(self) -> Mapping[Piece, Gap]:
        return {}

    def enclosing(self) -> Iterable[tuple[Node, References]]:
        return ()

    def accuse(self, piece: Piece | None, symptom: Symptom, variant: Variant | None = None) -> Finding:
        return self._finding("execute", (), symptom)


@dataclass
class EngineStage(RangeStage):
    def open(self, path: Path) -> None:
        """Learns its profiles. Raises InputError if it is not of this model, and UnavailableError."""
        runtime, graph = self.runner.runtime, self.runner.graph
        self.deployed = self.deployed.using(engine=str(path.absolute()), host_code=bool(self.runner.space.confine))
        try:
            own = runtime.child.ask(EngineCommands, START_SECONDS).interface(
                {**runtime.settings, **self.deployed.settings.message()}
            )
        except CrashError as error:
            raise UnavailableError(f"TensorRT {error} while loading {path.name}. The file may be damaged.") from None
        _check_interface(path.name, own, graph)
        for ends in own["profiles"]:
            low, opt, high = ({name: tuple(sizes[at]) for name, sizes in ends.items()} for at in range(3))
            profile = Profile(low, opt, high, tuple(own["by_value"]))
            self.ranges.append(Range(profile, profile, profile, is_asked=True))

    def run_untouched(self, feeds: Values, probe: bool) -> Outcome:
        if not self._allows(feeds):
            return Run({}, unavailable="no profile of the engine holds these shapes")
        self._note(self._index_for(feeds), feeds, probe)
        outcome, graph = self._runner_for(feeds, probe).run_untouched(feeds), self.runner.graph
        if isinstance(outcome, Run):  # Its builder may have been told to give float16 or int32.
            for name, tensor in outcome.outputs.items():
                if (wanted := graph.dtype(name)) and floats.is_float(wanted) == floats.is_float(tensor.dtype):
                    outcome.outputs[name] = self.runner.space.retype(tensor, wanted)
            outcome.skipped |= dict.fromkeys(graph.outputs, "the engine has no such output")
        return outcome

    def on(self, references: References, whole: Outcome) -> RuntimeSubject:
        subject = super().on(references, whole)
        return EngineSubject(**{each.name: getattr(subject, each.name) for each in fields(subject)})

    def check(self, subject: RuntimeSubject) -> SampleResults:
        return self.localise(subject)

    def range_for(self, feeds: Values) -> Range:
        return self.ranges[self._index_for(feeds)]

    def _index_for(self, feeds: Values) -> int:
        holding = [at for at, each in enumerate(self.ranges) if each.covered.holds(each.covered.sizes_of(feeds))]
        return self.preferred if self.preferred in holding else holding[0]

    def _runner_for(self, feeds: Values, probe: bool) -> Runner:
        index = self._index_for(feeds)
        return self.deployed.using(profile=self.ranges[index].covered, engine_profile=index)


def compare_with_rebuilt(own: Outcome, rebuilt: RuntimeStage, outcome: Outcome, expected: Values) -> str:
    """Sentences for a finding on the user's engine. `rebuilt` has been checked on the same sample."""
    errors, graph = rebuilt.results.known(probe=False), rebuilt.runner.graph
    names = ", ".join(dict.fromkeys(node.path for finding in errors for node in finding.nodes))
    see = f"see {names} on {rebuilt.results.name}" if names else f"see the findings on {rebuilt.results.name}"
    lead = "An engine that opblame built of the model for the same range"
    if isinstance(outcome, Run) and outcome.unavailable:
        return f"No engine could be built here to find the op: {outcome.unavailable}"
    if isinstance(outcome, Failure):
        return f"{lead} fails too: {see}" if outcome.built else f"The model does not build here to find the op: {see}"
    ours, theirs = outcome.outputs, outputs_of(own)
    shared = [name for name in graph.outputs if name in ours and name in theirs and name in expected]
    if not errors:
        is_rounding = shared and all(screening.is_close(expected[n], theirs[n], floats.HALVES.values()) for n in shared)
        is_rounding = is_rounding and not any(map(floats.is_half, graph.dtypes))
        cause = (
            HALF_HINT if is_rounding else "So yours was built with other flags, by another version, or of another file"
        )
        return f"{lead} is right. {cause}"

    def is_same(name: str) -> bool:
        if not ours[name].structure == theirs[name].structure == expected[name].structure:
            return ours[name].structure == theirs[name].structure
        apart, off = relative_noise(ours[name], theirs[name]), relative_noise(expected[name], theirs[name])
        return math.isfinite(apart) and apart <= max(SAME_SHARE * off, screening.NOISE * 100)

    how = "in the same way" if shared and all(map(is_same, shared)) else "too, but in another way"
    return f"{lead} is wrong {how}: {see}"


def _check_interface(file: str, own: EngineInterface, graph: Graph) -> None:
    inputs = {value.name: value for value in graph.inputs}
    for name, ends in (each for profile in own["profiles"] for each in profile.items()):
        if name not in inputs:
            raise mismatch(f"{file} is no engine of this model: it takes an input named {name}", graph.inputs)
        for shape in () if name in own["by_value"] else ends:
            if problem := shape_problem(inputs[name], shape):
                raise mismatch(f"{file} takes {name} with the shape {show(shape)}, but {problem}", graph.inputs)
    if set(graph.outputs).isdisjoint(own["outputs"]):
        gives = [", ".join(names) for names in (own["outputs"], graph.outputs)]
        raise InputError(f"{file} is no engine of this model: it gives {gives[0]}, and the model {gives[1]}.")
