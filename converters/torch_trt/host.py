"""Inside a child: the host of Torch-TensorRT."""

# ruff: noqa: E402
import gc

# PyTorch makes millions of lasting objects as it imports and traces, and Python's default would scan them many times.
gc.set_threshold(200_000, 20, 100)

import shutil
import tempfile
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx

from opblame.converters.backend import Settings, UnavailableError
from opblame.converters.process import tensors
from opblame.converters.process.messages import Stored
from opblame.converters.process.tensors import Writer
from opblame.converters.pytorch import internals as torch_internals
from opblame.converters.pytorch.arrays import from_array, to_array
from opblame.converters.pytorch.dataflow import Dataflow
from opblame.converters.pytorch.reasons import reason
from opblame.converters.torch_trt import ambiguity, extensions, internals, reproducing
from opblame.converters.torch_trt.compiling import Compiler, Mode
from opblame.converters.torch_trt.cutting import Cut, Piece, Source
from opblame.converters.torch_trt.keeping import Shelf
from opblame.converters.torch_trt.messages import (
    AT_WORK,
    CompilerCommands,
    ModeEntry,
    Outcomes,
    PieceEntry,
    PieceOutcome,
    Reproducer,
)
from opblame.converters.torch_trt.rounding import Disturbed, Shake
from opblame.converters.torch_trt.running import Marker, Running


class Host(CompilerCommands):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._source: Source | None = None
        self._model = ""
        self._marker = Marker(folder / AT_WORK)
        self._shelf = Shelf()

    def describe(self) -> dict[str, str]:
        library = internals.load()
        return dict([internals.release()]) | library.versions() | {"torch": str(torch.__version__)}

    def open_device(self, device: str, tf32: bool) -> dict[str, str]:
        if not torch.cuda.is_available():
            raise UnavailableError(
                "PyTorch finds no CUDA GPU, so no engine can run here. "
                "The target torch-tensorrt-network checks the conversion without one."
            )
        # What falls back to PyTorch is held to the same precision as the engines.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
        return {"gpu": torch.cuda.get_device_name(), "cuda": str(torch.version.cuda)}

    def load(self, model: str, settings: Settings) -> None:
        internals.load().load_plugins(settings.get("plugins", ()))
        extensions.load(settings.get("converters", ()))
        self._loaded(model)
        self._marker.begin([], "build")

    def whole(self, model: str, feeds: Stored, mode: ModeEntry) -> Outcomes:
        """Compile and run the program, untouched."""
        source = self._loaded(model)
        inputs, size = source.inputs(tensors.from_json(feeds)), Path(model).stat().st_size
        return self._run(
            source, inputs, Mode(**mode), lambda on: [on.whole(source.flow, inputs, partial(_read, model), size)]
        )

    def pieces(self, model: str, pieces: list[PieceEntry], traced: Stored, mode: ModeEntry, apart: bool) -> Outcomes:
        """Compile and run pieces of the program."""
        source, values = self._loaded(model), tensors.from_json(traced)
        assumptions = internals.size_assumptions(source.flow.program)
        before = assumptions()
        cut = Cut(source, [Piece(*piece) for piece in pieces], values)
        reply = self._run(source, source.inputs(values), Mode(**mode, cut=True), lambda on: on.pieces(cut, apart))
        if assumptions() != before:  # What one op's lowering has assumed must not be held against the others.
            self._source = None
        return reply

    def eager(
        self, model: str, piece: PieceEntry, traced: Stored, shakes: dict[str, Shake], seed: int, sign: int
    ) -> Stored | None:
        """What this PyTorch makes of a piece, with noise unless `sign` is 0. None if it fails."""
        cut = Cut(self._loaded(model), [Piece(*piece)], tensors.from_json(traced))
        try:
            results = Disturbed(cut, shakes, seed, sign).results()
        except Exception:
            traceback.print_exc()
            return None
        arrays = {name: to_array(results[at]) for name, at in cut.pieces[0].outputs.items()}
        return tensors.to_json(tensors.store(self.folder, arrays))

    def ambiguity(self, model: str, node: str, traced: Stored, actual: Stored) -> Stored | None:
        """The elements of a node's results that are undefined. Empty if `actual` breaks ties otherwise; else None."""
        source, values, got = self._loaded(model), tensors.from_json(traced), tensors.from_json(actual)
        step = source.steps[node]

        def read(operand: fx.Node) -> Any:
            name = step.reads[operand]
            return (
                from_array(values[name].array(), operand.meta["val"]) if name in values else source.flow.fixed[operand]
            )

        results = {
            position or 0: from_array(got[result.name].array(), result.meta["val"])
            for result, position in step.results.items()
            if result.name in got
        }
        with torch.no_grad():
            if ambiguity.is_another_tie_break(step.node, read, results):
                return {}
            mask = ambiguity.contested(step.node, read)
        if mask is None or not mask.any():
            return None
        return tensors.to_json(tensors.store(self.folder, dict.fromkeys(got, mask.numpy())))

    def reproducer(self, model: str, piece: PieceEntry | None, traced: Stored) -> Reproducer:
        """A folder with the program, or a piece of it, its inputs and what is expected of it."""
        source, values = self._loaded(model), tensors.from_json(traced)
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        if piece:
            reproducing.write_cut(Cut(source, [Piece(*piece)], values), folder)
        else:
            shutil.copyfile(model, folder / "model.pt2")
            reproducing.write_whole(source.flow, values, folder)
        return {"folder": str(folder), "doubles": source.has_doubles}

    def _run(
        self, source: Source, inputs: Sequence[Any], mode: Mode, work: Callable[[Running], list[PieceOutcome]]
    ) -> Outcomes:
        mode = replace(mode, doubles=source.has_doubles)
        compiler = Compiler(mode, internals.sizes_of(source.flow.program, inputs), self._marker.convert)
        with Writer(self.folder) as writer:
            running = Running(compiler, self._shelf, self._marker, writer)
            outcomes = work(running)
        gc.collect(1)
        return {"outcomes": outcomes, "builds": compiler.builds, "usable": running.can_go_on}

    def _loaded(self, model: str) -> Source:
        if not self._source or model != self._model:
            self._source, self._shelf = None, Shelf()
            self._source, self._model = Source(_read(model)), model
        return self._source


def _read(model: str) -> Dataflow:
    try:
        return Dataflow(torch_internals.load(Path(model)))
    except Exception as error:
        raise UnavailableError(f"its PyTorch, {torch.__version__}, can't load the program: {reason(error)}") from error
