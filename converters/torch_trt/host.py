"""Inside a child: the commands that `verifier/aten_runner.py` sends.

Each names its program, so that a child that was started again after a crash loads it again.
"""

# ruff: noqa: E402
import gc

# PyTorch makes millions of lasting objects as it imports and traces, and Python's default would scan them many times.
gc.set_threshold(200_000, 20, 100)

import json
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import fx

from opblame.converters import tensors
from opblame.converters.backend import Settings, UnavailableError
from opblame.converters.pytorch import internals as torch_internals
from opblame.converters.pytorch.arrays import from_array, to_array
from opblame.converters.pytorch.dataflow import Dataflow
from opblame.converters.pytorch.isolating import is_usable
from opblame.converters.pytorch.reasons import reason
from opblame.converters.tensors import Values, Writer
from opblame.converters.torch_trt import extensions, internals, latitude, provenance, reproducing
from opblame.converters.torch_trt.compiling import Compiled, Compiler, FailedError, Mode
from opblame.converters.torch_trt.cutting import Cut, Piece, Source
from opblame.converters.torch_trt.rounding import Disturbed, Shake

T = TypeVar("T")
Reply = dict[str, Any]

AT_WORK = "at-work"
"""A file that tells the parent, after a crash, which pieces were being compiled or run, and which node converted."""
KEPT_BYTES = 2**30
OVERHEAD_BYTES = 2**24


@dataclass(frozen=True)
class _Kept:
    made: Any
    size: int
    built: dict[Any, int] | None
    """The sizes that the builder was run for."""


class Host:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._source: Source | None = None
        self._marker = (folder / AT_WORK).open("wb", buffering=0)
        self._at_work: tuple[list[int], str] = [], "build"
        self._kept: dict[str, _Kept] = {}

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
        self._note([], "build")

    def whole(self, model: str, feeds: Any, mode: dict[str, bool]) -> Reply:
        """Compile and run the program, untouched."""
        source = self._loaded(model)
        flow, inputs = source.flow, source.inputs(tensors.from_json(feeds))
        compiler = Compiler(Mode(**mode), internals.sizes_of(flow.program, inputs), self._note_node)

        def compile_afresh() -> Compiled:
            own = _read(model)
            for step in own.steps:
                for node in step.results:
                    provenance.mark(node, step.node.name)
            return compiler.compile(own.program, inputs)

        def run() -> Reply:
            has_state = not flow.written.isdisjoint(flow.fixed)
            size = Path(model).stat().st_size
            compiled = compile_afresh() if has_state else self._keep("whole", compiler, size, compile_afresh)
            self._note([0], "run")
            specs = flow.program.graph_signature.output_specs
            returned = zip(internals.leaves(flow.program.graph.output_node().args), specs, strict=True)
            nodes = [node for node, spec in returned if spec.kind.name == "USER_OUTPUT"]
            results = compiled(inputs)
            if len(results) != len(nodes):
                raise FailedError("run", f"it gives {len(results)} outputs, and the program has {len(nodes)}.")
            made = [(node, value) for node, value in zip(nodes, results, strict=True) if isinstance(node, fx.Node)]
            outputs = {name: (value, node) for name, (node, value) in zip(flow.outputs, made, strict=True)}
            return _ran(compiled, outputs, writer, list(source.steps))

        self._note([0], "build")
        with self._writing() as writer:
            return self._replies([_attempt(run)], compiler)

    def pieces(self, model: str, pieces: list[Any], traced: Any, mode: dict[str, bool], apart: bool) -> Reply:
        """Compile and run pieces of the program. With `apart`, no two share an engine, so that a crash names one."""
        source, values = self._loaded(model), tensors.from_json(traced)
        compiler = Compiler(
            Mode(**mode), internals.sizes_of(source.flow.program, source.inputs(values)), self._note_node, cut=True
        )
        assumptions = internals.size_assumptions(source.flow.program)
        before = assumptions()
        self._note(range(len(pieces)), "build")
        cut = Cut(source, [Piece(*piece) for piece in pieces], values)
        with self._writing() as writer:
            replies = self._run_cut(cut, compiler, apart, writer)
        if assumptions() != before:  # What one op's lowering has assumed must not be held against the others.
            self._source = None
            self._kept.clear()
        return self._replies(replies, compiler)

    def eager(self, model: str, piece: Any, traced: Any, shakes: dict[str, Shake], seed: int, sign: int) -> Any:
        """What this PyTorch makes of a piece, with noise unless `sign` is 0. None if it fails."""
        cut = Cut(self._loaded(model), [Piece(*piece)], tensors.from_json(traced))
        try:
            results = Disturbed(cut, shakes, seed, sign).results()
        except Exception:
            traceback.print_exc()
            return None
        arrays = {name: to_array(results[at]) for name, at in cut.pieces[0].outputs.items()}
        return tensors.to_json(tensors.store(self.folder, arrays))

    def latitude(self, model: str, node: str, traced: Any, actual: Any) -> str | None:
        """Why any values will do for a node, '' if `actual` is another of its right answers, and else None."""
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
            tie = latitude.is_another_tie_break(step.node, read, results)
            return "" if tie else latitude.why_open(step.node, read) or None

    def reproducer(self, model: str, piece: Any, traced: Any) -> str:
        """A folder with the program, or a piece of it, its inputs and what is expected of it."""
        source, values = self._loaded(model), tensors.from_json(traced)
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        if piece:
            reproducing.write_cut(Cut(source, [Piece(*piece)], values), folder)
        else:
            shutil.copyfile(model, folder / "model.pt2")
            reproducing.write_whole(source.flow, values, folder)
        return str(folder)

    def _run_cut(self, cut: Cut, compiler: Compiler, apart: bool, writer: Writer) -> list[Reply]:
        inputs, flow = cut.inputs(), cut.source.flow
        key = json.dumps([[(piece.nodes, piece.wanted) for piece in cut.pieces], cut.frozen])
        size = sum(weight.nbytes for weight in cut.weights.values())
        replies: dict[int, Reply] = {
            number: {"values": {}, "layers": {}, "fallbacks": {}, "warnings": [], "helpers": []}
            for number, piece in enumerate(cut.pieces)
            if not piece.outputs
        }

        def run(numbers: Sequence[int], compile_outputs: Callable[[list[int]], Compiled]) -> Reply:
            positions = sorted({at for number in numbers for at in cut.pieces[number].outputs.values()})
            self._note(numbers, "build")
            compiled = compile_outputs(positions)
            self._note(numbers, "run")
            results = compiled(inputs)
            if len(results) != len(positions):
                raise FailedError("run", f"it gives {len(results)} outputs, and {len(positions)} are expected.")
            given = dict(zip(positions, results, strict=True))
            for number in numbers:
                piece = cut.pieces[number]
                outputs = {name: (given[at], flow.nodes[name.partition("@")[0]]) for name, at in piece.outputs.items()}
                replies[number] = _ran(compiled, outputs, writer, piece.nodes) | {"helpers": piece.helpers}
            return {}

        todo = [number for number in range(len(cut.pieces)) if number not in replies]
        if len(cut.pieces) == 1:
            alone = lambda: compiler.compile(cut.program(), inputs)  # noqa: E731
            failure = todo and _attempt(lambda: run(todo, lambda _: self._keep(key, compiler, size, alone)))
            return [failure or replies[0]]
        lowered: list[Callable[[Sequence[int]], Compiled]] = []
        lower = lambda: compiler.lower(cut.program(), inputs)  # noqa: E731
        if todo and (failure := _attempt(lambda: lowered.append(self._keep(key, compiler, size, lower)) or {})):
            return [failure | {"again": True}] * len(cut.pieces)
        groups = [[number] for number in todo] if apart else [todo] if todo else []
        while groups and (not compiler.mode.gpu or is_usable(torch.device("cuda"))):
            group = groups.pop()
            if not (failure := _attempt(lambda: run(group, lowered[0]))):  # noqa: B023
                continue
            if len(group) == 1:
                replies[group[0]] = failure
                continue
            named = [number for number in group if failure.get("node") in cut.pieces[number].nodes]
            half = named[:1] or group[: len(group) // 2]
            groups += [[number for number in group if number not in half], half]
        return [replies.get(number, {"again": True}) for number in range(len(cut.pieces))]

    def _keep(self, key: str, compiler: Compiler, size: int, make: Callable[[], T]) -> T:
        """The same pieces come again with each sample. Only the builder's work depends on the sample's sizes."""
        key, built = f"{key} {compiler.mode.gpu}", dict(compiler.sizes) if compiler.mode.build else None
        kept = self._kept.pop(key, None)
        if not kept or (built is not None and kept.built != built):
            kept = _Kept(make(), size + OVERHEAD_BYTES, built)
        while self._kept and kept.size + sum(other.size for other in self._kept.values()) > KEPT_BYTES:
            del self._kept[next(iter(self._kept))]
        self._kept[key] = kept
        return kept.made  # type: ignore[no-any-return]

    def _loaded(self, model: str) -> Source:
        self._source = self._source or Source(_read(model))
        return self._source

    def _note(self, pieces: Sequence[int], phase: str) -> None:
        self._at_work = list(pieces), phase
        self._note_node("")

    def _note_node(self, node: str) -> None:
        self._marker.seek(0)
        self._marker.write(json.dumps([*self._at_work, node]).encode())
        self._marker.truncate()

    @contextmanager
    def _writing(self) -> Iterator[Writer]:
        with Writer(self.folder) as writer:
            yield writer
        gc.collect(1)

    def _replies(self, replies: list[Reply], compiler: Compiler) -> Reply:
        usable = not compiler.mode.gpu or is_usable(torch.device("cuda"))
        return {"outcomes": replies, "builds": compiler.builds, "usable": usable}


def _read(model: str) -> Dataflow:
    try:
        return Dataflow(torch_internals.load(Path(model)))
    except Exception as error:
        raise UnavailableError(f"its PyTorch, {torch.__version__}, can't load the program: {reason(error)}") from error


def _attempt(work: Callable[[], Reply]) -> Reply:
    try:
        return work()
    except FailedError as error:
        traceback.print_exc()
        return {"failed": error.phase, "message": str(error), "node": error.node}
    except UnavailableError as error:
        return {"unavailable": str(error)}


def _ran(compiled: Compiled, outputs: Mapping[str, tuple[Any, fx.Node]], writer: Writer, nodes: list[str]) -> Reply:
    values: Values = {}
    for name, (value, node) in outputs.items():
        if isinstance(value, torch.Tensor) and not isinstance(node.meta["val"], torch.Tensor) and value.numel() == 1:
            value = value.item()  # An engine gives a size as a tensor.
        values[name] = writer.add(to_array(value))
    made, own = compiled.provenance, set(nodes)
    return {
        "values": tensors.to_json(values),
        "layers": {node: layers for node, layers in made.layers.items() if node in own},
        "fallbacks": {node: why for node, why in compiled.fallbacks.items() if node in own},
        "warnings": [(node, text) for node, text in made.warnings if node in own],
        "helpers": [],
    }
