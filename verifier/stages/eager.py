"""PyTorch against itself: a program on the GPU against the CPU, and a program against the module that it came from."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from opblame.converters.backend import Array, UnavailableError
from opblame.converters.process.parent import CrashError
from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Tensor, Values
from opblame.converters.pytorch.messages import State
from opblame.verifier.blame.subject import Comparison, Subject, Symptom, after_overflow
from opblame.verifier.graph.structure import Graph, Node, Piece
from opblame.verifier.judging.ambiguity import overlay
from opblame.verifier.numerics.compare import Difference, Tolerance, compare
from opblame.verifier.numerics.tolerance import tolerance_for
from opblame.verifier.results.findings import Finding, Variant
from opblame.verifier.schema.reasons import Gap, Reason
from opblame.verifier.sources.program import CudaRun, Program
from opblame.verifier.stages.aten_subject import program_units


class Module(Protocol):
    """The user's nn.Module, on a program's inputs."""

    asked_bounds: frozenset[int] | None
    """The ends of the ranges in the user's `dynamic_shapes`. None without those."""

    def is_captured(self, arrays: Sequence[Array]) -> bool:
        """Whether the program takes their sizes."""

    def export(self, arrays: Sequence[Array], path: Path) -> bool:
        """Save a program for their sizes alone. False if that fails."""

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array] | str:
        """The outputs in the program's order, or why it fails."""

    def kept_state(self, arrays: Sequence[Array]) -> list[State]:
        """The plain attributes that its last call changed, which was on these arrays."""


class _EagerSubject(Subject):
    tf32 = False

    def compare_outputs(
        self, piece: Piece, run: Run, expected: Mapping[str, Tensor], patient: bool
    ) -> dict[str, Difference]:
        """What an aten op computes is not known here, so each gets the room of a matrix product."""
        scale, differences = (len(piece.nodes) or 1) ** 0.5, {}
        for name in piece.outputs:
            one = tolerance_for(["MatMul"], expected[name].dtype, self.tf32, gpu=True)
            tolerance = Tolerance(
                scale * one.relative, scale * one.of_rms, scale * one.absolute, finite_only=self.probe
            )
            differences[name] = compare(name, expected[name], run.outputs[name], tolerance)
        return differences


@dataclass(eq=False)
class DeviceSubject(_EagerSubject):
    program: Program
    values: Values
    folder: Path
    probe: bool = False
    tolerance: Tolerance | None = None
    tf32: bool = False
    device: str = "cuda"
    title: str = "PyTorch on CUDA"

    def __post_init__(self) -> None:
        self.graph = self.program.graph

    @cached_property
    def _run(self) -> CudaRun | Outcome:
        feeds = {value.name: self.values[value.name] for value in self.graph.inputs}
        try:
            return self.program.on_cuda(feeds, self.values, self.device)
        except UnavailableError as error:
            return Run({}, unavailable=str(error))
        except CrashError as error:
            return Failure("crash", str(error), built=True)

    def obstacle(self) -> Gap | None:
        return Gap(Reason.UNAVAILABLE, self._run.unavailable) if isinstance(self._run, Run) else None

    def whole(self) -> Outcome:
        if not isinstance(self._run, CudaRun):
            return self._run
        whole = self._run.whole
        return Failure("crash", f"fails on the program: {whole}", built=True) if isinstance(whole, str) else Run(whole)

    def units(self) -> Sequence[Piece]:
        return program_units(self.graph, self.values) if isinstance(self._run, CudaRun) else ()

    def unchecked(self) -> Mapping[Piece, Gap]:
        return after_overflow(self.units(), self.values) if self.probe else {}

    def alone(self, pieces: Sequence[Piece]) -> Iterable[tuple[Piece, Outcome]]:
        run = self._run
        for piece in pieces:
            assert isinstance(run, CudaRun)
            name = piece.nodes[0].name
            outputs = (
                {} if name in run.on_cpu else {each: run.alone[each] for each in piece.outputs if each in run.alone}
            )
            yield piece, Failure("run", run.failed[name], built=True) if name in run.failed else Run(outputs)

    def compare(self, piece: Piece, run: Run) -> Comparison:
        masks = self.ambiguity.seeds(piece.nodes)
        aligned = Run(overlay(self.folder, self.values, run.outputs, masks))
        return replace(super().compare(piece, aligned), masks=masks)

    def excuse(self, unit: Piece, outcome: Outcome, guilty: Collection[Node]) -> Gap | None:
        is_size = all(self.values[name].shape == () for name in unit.outputs)
        gap = Gap(Reason.LEFT_TO_OUTPUTS if is_size else Reason.FELL_BACK, "it ran on the CPU, not on CUDA")
        return gap if isinstance(outcome, Run) else None

    def accuse(self, piece: Piece | None, symptom: Symptom, variant: Variant | None = None) -> Finding:
        about = symptom if isinstance(symptom, Failure) else symptom.difference
        return Finding.of("execute", piece.nodes if piece else (), about, self.title)


@dataclass(eq=False)
class CaptureSubject(_EagerSubject):
    """A module can't be cut apart, so only its outputs are compared."""

    graph: Graph
    traced: Values
    """Of the program."""
    values: Values
    """The same, with the module's outputs."""
    folder: Path
    probe: bool = False
    tolerance: Tolerance | None = None
    title: str = "torch.export"

    def whole(self) -> Outcome:
        return Run(self.traced)

    def branching(self) -> Iterable[tuple[Node, bool]]:
        return ()

    def accuse(self, piece: Piece | None, symptom: Symptom, variant: Variant | None = None) -> Finding:
        assert not isinstance(symptom, Failure)
        finding = Finding.of("export", (), symptom.difference)
        return replace(finding, message=f"torch.export made a program that differs from the module. {finding.message}")
