"""Compiles a program with Torch-TensorRT and runs it, on engines or on their networks."""

import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from ..backend import RefusedError, UnavailableError
from ..tensorrt.library import ERRORS
from ..tensorrt.messages import is_out_of_memory, join, readable
from . import internals
from .network import Network
from .provenance import Provenance

Phase = Literal["build", "run"]
REASON_CHARACTERS = 400


class FailedError(Exception):
    """Torch-TensorRT would not compile or run a program. `node` is the one whose converter raised, if any."""

    def __init__(self, phase: Phase, message: str, node: str = "") -> None:
        super().__init__(message)
        self.phase, self.node = phase, node


@dataclass(frozen=True)
class Mode:
    gpu: bool = False
    build: bool = True
    """Without a GPU, NVIDIA's builder can be left out."""
    tf32: bool = False
    cut: bool = False
    """Whether the program is one that we have cut from the user's."""
    doubles: bool = False
    """Whether the user's program holds float64. The option that admits it has faults of its own."""

    @property
    def options(self) -> dict[str, Any]:
        return {"min_block_size": 1, "truncate_double": self.doubles, "disable_tf32": not self.tf32}


@dataclass
class Compiled:
    compiler: "Compiler"
    call: Callable[..., Any]
    provenance: Provenance
    fallbacks: dict[str, str]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs, flattened. Raises FailedError, or UnavailableError where the failure is ours."""
        self.provenance.warnings.clear()
        with _explaining("run", self.provenance), torch.no_grad():
            outputs = internals.leaves(self.call(self.compiler.placed(inputs)))
            return [output.cpu() if isinstance(output, torch.Tensor) else output for output in outputs]


@dataclass
class Compiler:
    mode: Mode
    sizes: Mapping[Any, int] = field(default_factory=dict)
    """The value of each of the program's symbols, on the inputs at hand."""
    announce: Callable[[str], None] = lambda _: None
    """Is told the node whose converter is about to be called, and '' once that has returned."""
    builds: int = 0

    def compile(self, program: ExportedProgram, inputs: Sequence[Any]) -> Compiled:
        """The program is spoiled. Raises as a Compiled does."""
        with self._session() as provenance:
            program = self._moved(program)
            module = internals.compile_program(program, self.placed(inputs), self.mode.options)
        module = internals.unguarded(module) if self.mode.cut else module

        def call(values: Sequence[Any]) -> Any:
            args, kwargs = internals.arguments(program, values)
            return module(*args, **kwargs)

        return Compiled(self, call, provenance, provenance.fallbacks())

    def lower(self, program: ExportedProgram, inputs: Sequence[Any]) -> Callable[[Sequence[int]], Compiled]:
        """Lowering takes longest, so it is done once. The result compiles what some of the outputs need."""
        with self._session():
            lowered, settings = internals.lower(self._moved(program), self.placed(inputs), self.mode.options)

        def compile_outputs(positions: Sequence[int]) -> Compiled:
            with self._session() as provenance:
                part, reads = _extract(lowered, positions)
                module = internals.compile_lowered(part, settings)
            return Compiled(
                self, lambda values: module(*(values[at] for at in reads)), provenance, provenance.fallbacks()
            )

        return compile_outputs

    def placed(self, values: Sequence[Any]) -> list[Any]:
        return [value.cuda() if self.mode.gpu and isinstance(value, torch.Tensor) else value for value in values]

    def _moved(self, program: ExportedProgram) -> ExportedProgram:
        return move_to_device_pass(program, "cuda:0") if self.mode.gpu else program

    @contextmanager
    def _session(self) -> Iterator[Provenance]:
        provenance = Provenance(internals.load(), self.announce, self.mode.cut)

        def stand_in(definition: internals.Definition) -> Network:
            maker = partial(provenance.maker, definition.network)
            network = Network(provenance.library, definition, maker, provenance.warn)
            if self.mode.build:
                network.build()
            return network

        def note_lowered(module: fx.GraphModule) -> None:
            self.builds += 1
            provenance.note_lowered(module)

        with ExitStack() as stack:
            stack.enter_context(_explaining("build", provenance))
            stack.enter_context(internals.watching(note_lowered, provenance.convert, self._size_of))
            if not self.mode.gpu:
                stack.enter_context(internals.without_engines(stand_in))
            yield provenance

    def _size_of(self, expression: Any) -> int | None:
        value = expression.xreplace(self.sizes)
        return int(value) if isinstance(value, int) or value.is_Integer else None


def _extract(module: fx.GraphModule, positions: Sequence[int]) -> tuple[fx.GraphModule, list[int]]:
    """The graph of some outputs, and the positions of the inputs that it reads."""
    returned = internals.leaves(module.graph.output_node().args)
    needed = {returned[at] for at in positions}
    for node in reversed(module.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in filter(needed.__contains__, module.graph.nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[returned[at]] for at in positions))
    inputs = module.graph.find_nodes(op="placeholder")
    return fx.GraphModule(module, graph), [at for at, node in enumerate(inputs) if node in needed]


@contextmanager
def _explaining(phase: Phase, provenance: Provenance) -> Iterator[None]:
    """TensorRT gives its reasons only to the log, and what a converter then trips over says little."""
    with provenance.library.recording() as messages:
        try:
            yield
        except (UnavailableError, MemoryError):
            raise
        except Exception as error:
            logged = [message for severity, message in messages if severity in ERRORS]
            if any(map(is_out_of_memory, [*logged, str(error)])):
                raise UnavailableError("Torch-TensorRT ran out of memory on this machine.") from error
            # Once a layer is invalid, so is each that reads it. The first complaints are the cause.
            causes = [text for text in map(readable, logged) if text][:2]
            raise FailedError(
                phase, join([_sentence(error), *causes]), provenance.converting or provenance.passes_through
            ) from error


def _sentence(error: Exception) -> str:
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip().split("\n\n")[0]
    text = text if isinstance(error, RefusedError) else f"{type(error).__name__}: {text}"
    return textwrap.shorten(text, REASON_CHARACTERS).rstrip(".: ") + "."
