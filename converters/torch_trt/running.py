"""Compiles and runs the untouched program, or the pieces of a cut, and words each outcome for the parent."""

import json
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import OutputKind

from opblame.converters.backend import UnavailableError
from opblame.converters.process import tensors
from opblame.converters.process.messages import Unavailable
from opblame.converters.process.tensors import Values, Writer
from opblame.converters.pytorch.arrays import to_array
from opblame.converters.pytorch.dataflow import Dataflow
from opblame.converters.pytorch.isolating import is_usable
from opblame.converters.torch_trt import internals, provenance
from opblame.converters.torch_trt.compiling import Compiled, Compiler, FailedError, Phase
from opblame.converters.torch_trt.cutting import Cut
from opblame.converters.torch_trt.keeping import Shelf
from opblame.converters.torch_trt.messages import Again, PieceFailed, PieceOutcome, PieceRan, Work

AGAIN = Again(again=True)


class Marker:
    """A file that tells the parent, after a crash, which pieces were at work and which converter."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)
        self.begin([], "build")

    def begin(self, pieces: Sequence[int], phase: Phase) -> None:
        self._work = list(pieces), phase
        self.convert("")

    def convert(self, node: str) -> None:
        work: Work = (*self._work, node)
        self._file.seek(0)
        self._file.write(json.dumps(work).encode())
        self._file.truncate()


@dataclass
class Running:
    compiler: Compiler
    shelf: Shelf
    marker: Marker
    writer: Writer

    @property
    def can_go_on(self) -> bool:
        return not self.compiler.mode.gpu or is_usable(torch.device("cuda"))

    def whole(
        self, flow: Dataflow, inputs: Sequence[Any], reread: Callable[[], Dataflow], weight_bytes: int
    ) -> PieceOutcome:
        """Compiling spoils a program, so `reread` gives another."""

        def compile_afresh() -> Compiled:
            own = reread()
            for step in own.steps:
                for node in step.results:
                    provenance.mark(node, step.node.name)
            return self.compiler.compile(own.program, inputs)

        specs = flow.program.graph_signature.output_specs
        returned = zip(internals.leaves(flow.program.graph.output_node().args), specs, strict=True)
        nodes = [node for node, spec in returned if spec.kind == OutputKind.USER_OUTPUT]
        has_state = not flow.written.isdisjoint(flow.fixed)
        make = partial(self.shelf.get, "whole", self.compiler, weight_bytes, compile_afresh)
        try:
            compiled, results = self._run([0], compile_afresh if has_state else make, inputs, len(nodes))
        except (FailedError, UnavailableError) as error:
            return _failure(error)
        made = [(value, node) for node, value in zip(nodes, results, strict=True) if isinstance(node, fx.Node)]
        return self._success(compiled, dict(zip(flow.outputs, made, strict=True)), flow.nodes)

    def pieces(self, cut: Cut, apart: bool) -> list[PieceOutcome]:
        """With `apart`, no two share an engine, so that a crash names one."""
        inputs, count = cut.inputs(), len(cut.pieces)
        key = json.dumps([[(piece.nodes, piece.wanted) for piece in cut.pieces], cut.frozen])
        kept = partial(self.shelf.get, key, self.compiler, sum(weight.nbytes for weight in cut.weights.values()))
        replies: dict[int, PieceOutcome] = {
            number: PieceRan(values={}, layers={}, fallbacks={}, warnings=[])
            for number, piece in enumerate(cut.pieces)
            if not piece.outputs
        }
        todo = [number for number in range(count) if number not in replies]

        def compile_alone(_: Sequence[int]) -> Any:
            return kept(lambda: self.compiler.compile(cut.program(), inputs))

        self.marker.begin(range(count), "build")
        try:
            shared = count > 1 and todo
            compile_outputs: Any = kept(lambda: self.compiler.lower(cut.program(), inputs)) if shared else compile_alone
        except (FailedError, UnavailableError):
            traceback.print_exc()
            return [AGAIN] * count
        groups = [[number] for number in todo] if apart else [todo] if todo else []
        while groups and self.can_go_on:
            group = groups.pop()
            try:
                replies |= self._run_group(cut, group, compile_outputs, inputs)
            except (FailedError, UnavailableError) as error:
                failure = _failure(error)
                if len(group) == 1:
                    replies[group[0]] = failure
                    continue
                named = [
                    number for number in group if "node" in failure and failure["node"] in cut.pieces[number].nodes
                ]
                half = named[:1] or group[: len(group) // 2]
                groups += [[number for number in group if number not in half], half]
        return [replies.get(number, AGAIN) for number in range(count)]

    def _run_group(
        self, cut: Cut, group: Sequence[int], compile_outputs: Callable[[list[int]], Compiled], inputs: Sequence[Any]
    ) -> dict[int, PieceOutcome]:
        positions = sorted({at for number in group for at in cut.pieces[number].outputs.values()})
        compiled, results = self._run(group, partial(compile_outputs, positions), inputs, len(positions))
        given = dict(zip(positions, results, strict=True))
        replies: dict[int, PieceOutcome] = {}
        for number in group:
            piece = cut.pieces[number]
            outputs = {name: (given[at], cut.results[at]) for name, at in piece.outputs.items()}
            replies[number] = ran = self._success(compiled, outputs, set(piece.nodes))
            ran["helpers"] = piece.helpers
        return replies

    def _run(
        self, group: Sequence[int], make: Callable[[], Compiled], inputs: Sequence[Any], expected: int
    ) -> tuple[Compiled, list[Any]]:
        self.marker.begin(group, "build")
        compiled = make()
        self.marker.begin(group, "run")
        results = compiled(inputs)
        if len(results) != expected:
            raise FailedError("run", f"it gives {len(results)} outputs, where the program has {expected}.")
        return compiled, results

    def _success(
        self, compiled: Compiled, outputs: Mapping[str, tuple[Any, fx.Node]], own: Collection[str]
    ) -> PieceRan:
        values: Values = {}
        for name, (value, node) in outputs.items():
            is_size = isinstance(value, torch.Tensor) and not isinstance(node.meta["val"], torch.Tensor)
            values[name] = self.writer.add(to_array(value.item() if is_size and value.numel() == 1 else value))
        made = compiled.provenance
        return {
            "values": tensors.to_json(values),
            "layers": {node: layers for node, layers in made.layers.items() if node in own},
            "fallbacks": {node: why for node, why in compiled.fallbacks.items() if node in own},
            "warnings": [(node, text) for node, text in made.warnings if node in own],
        }


def _failure(error: FailedError | UnavailableError) -> PieceFailed | Unavailable:
    traceback.print_exception(error)
    if isinstance(error, UnavailableError):
        return {"unavailable": str(error)}
    return {"failed": error.phase, "message": str(error), "node": error.node}
