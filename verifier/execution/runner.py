"""Runs a graph, or pieces of it, on a runtime."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from opblame.converters.process.host import KEPT_WEIGHT_BYTES
from opblame.converters.process.runtime import Failure, Outcome, Run, Runtime
from opblame.converters.process.tensors import WINDOW_BYTES, Tensor, Values
from opblame.converters.sharing import Shared
from opblame.verifier.execution.deployment import BuildSettings
from opblame.verifier.execution.repeats import repeated, with_repeats
from opblame.verifier.execution.widening import widen
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import floats, limits
from opblame.verifier.graph.extraction import PIECE_MARK, Adapter, Extraction, mark
from opblame.verifier.graph.structure import Graph, Node, Piece, weight_size, with_inner

SLICE_BYTES = 128 * 2**20
"""Of inputs, outputs and weights in one build. A larger op gets a slice to itself."""
GPU_SLICE_BYTES = 1024 * 2**20
ALONE_BYTES = 2**31
"""A larger model is in one process's memory at a time."""

FILE_NAME = re.compile(r"\S+\.onnx")

PATIENCE_SECONDS = 20.0
LOOPS = ("Loop", "prim::Loop", "higher_order.while_loop", "pd_op.while")


@dataclass(frozen=True, eq=False)
class Runner(Shared):
    space: Workspace
    runtime: Runtime
    graph: Graph
    wide: bool = False
    """Compute half-precision ops in float32, rounding after each."""
    dynamic: bool = False
    padded: bool = False
    settings: BuildSettings = field(default_factory=BuildSettings)
    limited: bool = False
    """Hold it to the limits on tensors and loops. That is for references, which meet the model before any target."""

    def using(self, **settings: Any) -> "Runner":
        return replace(self, settings=replace(self.settings, **settings))

    @property
    def title(self) -> str:
        return self.runtime.spec.brand or self.runtime.spec.title

    @property
    def kept_settings(self) -> dict[str, Any]:
        """Those that change the runtime's results, which a reproducer must keep."""
        settings = {**self.runtime.settings, **self.settings.message()}
        changed = {
            name: value for name in ("tf32", "plugins", "profile", "weakly_typed") if (value := settings.get(name))
        }
        return changed | ({"strict": False} if self.settings.strict is False else {})

    @cached_property
    def _has_loop(self) -> bool:
        return bool(loops_in(self.graph.nodes))

    @cached_property
    def _adapter(self) -> Adapter | None:
        halves = self.wide and any(map(floats.is_half, self.graph.dtypes))
        return widen if halves else None

    def extract(
        self, pieces: Sequence[Piece], values: Mapping[str, Tensor], adapter: Adapter | None = None
    ) -> Extraction:
        return Extraction(self.graph, values, self.space.folder, self.dynamic, self.padded).add_pieces(
            pieces, adapter or self._adapter
        )

    def run_untouched(self, feeds: Values, keep: bool = False) -> Outcome:
        if self.runtime.spec.reference_only and self.graph.weight_bytes > ALONE_BYTES:
            return self._run_in_stretches(feeds)
        if self._adapter or not self.graph.path:
            return self.run_piece(self.graph.closure(filter(self.graph.producer.get, self.graph.outputs), ()), feeds)
        # A target must be given the very file. A reference only has to compute what it says.
        path = (self.runtime.spec.reference_only and self.graph.mapped) or self.graph.path
        return self._run(path, feeds, len(self.graph.nodes), self.graph.weight_bytes, keep or self.space.reuse_builds)

    def _run_in_stretches(self, feeds: Values) -> Outcome:
        """So that a reference never holds all the weights, beside a target that does."""
        runner, values = replace(self, dynamic=True), dict(feeds)
        for piece in self.graph.stretches(SLICE_BYTES):
            if not has_all(outcome := runner.run_piece(piece, values), piece):
                return replace(outcome, outputs={}) if isinstance(outcome, Run) else outcome
            values |= outcome.outputs
        return Run({name: values[name] for name in self.graph.outputs if name in values})

    def build_untouched(self, feeds: Values) -> Failure | None:
        """Ahead of `run_untouched`, which then finds the build kept."""
        if self._adapter or not (path := self.graph.path):
            return None
        outcome = self._run(path, feeds, len(self.graph.nodes), self.graph.weight_bytes, keep=True, turns=())
        return outcome if isinstance(outcome, Failure) else None

    def refuses_any_file(self, failure: Failure) -> bool:
        """Whether a trivial model of the same IR version and opsets fails with the same words, so no op is to blame."""
        if failure.built or failure.nodes:
            return False
        control = Extraction(self.graph, {}, self.space.folder)
        del control.model.functions[:]
        value = control.feed("control", self.space.store({"": np.ones(2, np.float32)})[""])
        control.model.graph.output.add(name=control.emit("Abs", [value]), type=control.model.graph.input[0].type)
        outcome = self.run_extraction(control)
        return isinstance(outcome, Failure) and FILE_NAME.sub("", outcome.message) == FILE_NAME.sub("", failure.message)

    def run_extraction(
        self,
        extraction: Extraction,
        feeds: Values | None = None,
        keep: bool = False,
        due: Values | None = None,
        turns: Sequence[Values] = ({},),
    ) -> Outcome:
        body = extraction.model.graph
        path = self.space.write_model(extraction.model.SerializeToString())
        runner = self.using(cut=True) if self.runtime.spec.native else self
        weight_bytes = sum(map(weight_size, body.initializer))
        keep = keep or self._may_recur(weight_bytes)
        return runner._run(path, feeds or extraction.feeds, len(body.node), weight_bytes, keep, turns, due)

    def _may_recur(self, weight_bytes: int) -> bool:
        """Whether an extraction is worth keeping. The slices of a huge model would only push each other out."""
        is_passing = self.graph.weight_bytes > max(KEPT_WEIGHT_BYTES, 2 * weight_bytes)
        return self.space.reuse_builds and (self.dynamic or self.space.shapes_recur) and not is_passing

    def run_piece(self, piece: Piece, values: Mapping[str, Tensor]) -> Outcome:
        return self.run_extraction(self.extract([piece], values))

    def run_pieces(self, pieces: Sequence[Piece], values: Mapping[str, Tensor]) -> Iterator[tuple[Piece, Outcome]]:
        """Run each piece on its own inputs, many to a build. A Failure is always that of the piece alone."""
        is_each_its_own = self.dynamic or self.runtime.spec.plugin  # A plugin may treat a node by its name.
        repeats = {piece: [] for piece in pieces} if is_each_its_own else with_repeats(self.graph, pieces, values)
        left = []
        for first, outcome in self._run_each(list(repeats), values):
            yield first, outcome
            for piece in repeats[first]:
                if run := repeated(first, outcome, piece, values):
                    yield piece, run
                else:
                    left.append(piece)
        yield from self._run_each(left, values)

    def _run_each(self, pieces: list[Piece], values: Mapping[str, Tensor]) -> Iterator[tuple[Piece, Outcome]]:
        for batch in self._slices(pieces, values):
            yield from self._run_batch(batch, values)

    def _run_batch(self, pieces: list[Piece], values: Mapping[str, Tensor]) -> Iterator[tuple[Piece, Outcome]]:
        due = {
            mark(name, number, len(pieces)): values[name]
            for number, piece in enumerate(pieces)
            for name in piece.outputs
            if name in values and values[name].nbytes >= WINDOW_BYTES
        }
        outcome = self.run_extraction(self.extract(pieces, values), due=due)
        if len(pieces) == 1:
            yield pieces[0], outcome
        elif isinstance(outcome, Run):
            yield from ((piece, _share(outcome, piece, n, len(pieces))) for n, piece in enumerate(pieces))
        else:
            for part in _split(pieces, outcome):
                yield from self._run_batch(part, values)

    def _slices(self, pieces: Sequence[Piece], values: Mapping[str, Tensor]) -> Iterator[list[Piece]]:
        budget = GPU_SLICE_BYTES if self.runtime.spec.gpu else SLICE_BYTES
        batch: list[Piece] = []
        size = count = 0
        for piece in pieces:
            cost = sum(values[name].nbytes for name in (*piece.inputs, *piece.outputs) if name in values)
            cost += sum(weight_size(self.graph.weights[name]) for name in piece.inputs if name in self.graph.weights)
            if batch and (size + cost > budget or count + len(piece.nodes) > self.runtime.spec.slice_nodes):
                yield batch
                batch, size, count = [], 0, 0
            batch.append(piece)
            size += cost
            count += len(piece.nodes)
        if batch:
            yield batch

    def _run(
        self,
        model: Path,
        feeds: Values,
        nodes: int,
        weight_bytes: int,
        keep: bool,
        turns: Sequence[Values] = ({},),
        due: Values | None = None,
    ) -> Outcome:
        size = weight_bytes + sum(tensor.nbytes for tensor in feeds.values())
        seconds = hang_seconds(nodes, size) + 50 * self.space.reference_seconds
        if self.limited and self._has_loop:
            seconds += limits.loop_seconds()
        else:
            seconds = (seconds + PATIENCE_SECONDS) * self.runtime.spec.patience
        is_the_engine = self.runtime.spec.gpu and self.settings.profile and not self.settings.build_only
        keep = keep or bool(is_the_engine)
        memory = limits.memory_for(size) if self.limited else None
        return self.runtime.run(model, feeds, seconds, weight_bytes, keep, self.settings.message(), memory, turns, due)


def hang_seconds(nodes: int, size: int) -> float:
    """Far longer than any healthy model of so many nodes and bytes could take."""
    return 0.2 * nodes + 3 * size / 2**20


def loops_in(nodes: Iterable[Node]) -> list[Node]:
    """Those at any depth that may never end."""
    return [node for node in with_inner(nodes) if node.op in LOOPS]


def has_all(outcome: Outcome, piece: Piece) -> TypeGuard[Run]:
    return isinstance(outcome, Run) and outcome.outputs.keys() >= set(piece.outputs)


def has_run(outcome: Outcome) -> TypeGuard[Run]:
    return isinstance(outcome, Run) and not outcome.unavailable


def outputs_of(outcome: Outcome) -> Values:
    return outcome.outputs if isinstance(outcome, Run) else {}


def _share(run: Run, piece: Piece, number: int, of: int) -> Run:
    """One piece's part of a batch's result, under the graph's own names."""
    outputs = {mark(name, number, of): name for name in piece.outputs}
    nodes = {mark(node.name, number, of): node.name for node in piece.nodes}
    return Run(
        {name: run.outputs[marked] for marked, name in outputs.items() if marked in run.outputs},
        {name: _unmark(run.skipped[marked]) for marked, name in outputs.items() if marked in run.skipped},
        [(nodes[marked], _unmark(text)) for marked, text in run.warnings if marked in nodes],
        {name: list(map(_unmark, run.layers[marked])) for marked, name in nodes.items() if marked in run.layers},
        run.unavailable,
        fallbacks={name: run.fallbacks[marked] for marked, name in nodes.items() if marked in run.fallbacks},
        narrowed={name: run.narrowed[marked] for marked, name in nodes.items() if marked in run.narrowed},
    )


def _unmark(text: str) -> str:
    return PIECE_MARK.sub("", text)


def _split(pieces: list[Piece], failure: Failure) -> list[list[Piece]]:
    """Set apart the ops that the message names, with all others of their type; failing that, halve."""
    named = {int(number) for number in PIECE_MARK.findall(" ".join([failure.message, *failure.nodes]))}
    suspects = {piece.nodes[-1].op for number, piece in enumerate(pieces) if number in named}
    suspects = suspects or {piece.nodes[-1].op for piece in pieces} & set(failure.message.replace("-", " ").split())
    apart = [piece for piece in pieces if piece.nodes[-1].op in suspects]
    if 0 < len(apart) < len(pieces):
        return [apart, [piece for piece in pieces if piece.nodes[-1].op not in suspects]]
    return [pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]]
