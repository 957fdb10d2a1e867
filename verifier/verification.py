"""Takes one sample after another through every stage and target."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from opblame.converters.process.runtime import Outcome
from opblame.converters.process.tensors import Values
from opblame.verifier.execution.runner import Runner
from opblame.verifier.execution.targets import NETWORK_NOTE, state_of
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Axis, Graph, Node
from opblame.verifier.inputs import Sample
from opblame.verifier.judging.references import Panel
from opblame.verifier.results.report_builder import Ledger
from opblame.verifier.results.target_results import Book, Page
from opblame.verifier.schema.options import PROGRAM_TARGETS, Options, Target, base_of
from opblame.verifier.sources.conversions import Chain
from opblame.verifier.sources.program import Program
from opblame.verifier.stages import screening
from opblame.verifier.stages.aten_stage import AtenStage
from opblame.verifier.stages.graph_stages import GraphStages, Progress
from opblame.verifier.stages.target_stage import TargetStage
from opblame.verifier.stages.torch_stage import check_on_device

Wholes = dict[str, Future[Outcome]]
"""The untouched model's outcome, by target."""

SCREEN_BYTES = 16 * 2**20
"""Of weights and activations. A larger model's probes are judged by their outputs first."""
SERIAL_BYTES = 2**29
"""Likewise. A larger model is in one runtime's memory at a time."""


class Verification:
    def __init__(self, chain: Chain, targets: Sequence[Target], options: Options, progress: Progress) -> None:
        self.chain, self.space, self.options, self.progress = chain, chain.space, options, progress
        self.ledger = Ledger(chain.model)
        self.graphs = GraphStages(chain, self.ledger, options, progress)
        self.on_cuda = "torch-cuda" in targets
        self.targets: list[TargetStage] = []
        self.compilers: list[AtenStage] = []
        for name in targets:
            book = self.ledger.book(name)
            if base_of(name) not in PROGRAM_TARGETS:
                self._add_target(name, book)
            elif name != "torch-cuda":
                assert isinstance(chain.program, Program)
                self.compilers.append(AtenStage(self.space, chain.program, book, options))
        self.engine: Path | None = None
        """Where the next engine for the untouched model is to be saved."""
        self._size = 0
        self._saw_values = False
        self._branches: defaultdict[Node, set[bool]] = defaultdict(set)

    def _add_target(self, name: Target, book: Book) -> None:
        if not (graph := self.chain.deployed):
            book.not_checked.append("there is no ONNX graph to run")
            return
        runtime = self.space.runtime(name)
        if base_of(name) == "tensorrt" and (problem := state_of(self.space, name).problem):
            book.not_checked.append(f"the engine: {problem}")
            runtime = self.space.runtime(runtime.sibling("tensorrt-network"))
        # Nothing is known of a third party's kernels, so it gets the graph as it is.
        is_cpu = not (runtime.spec.gpu or runtime.spec.plugin) and runtime.spec.family != "tensorrt"
        wide = is_cpu and any(graph.dtype(tensor) == floats.HALVES["bf16"] for tensor in graph.types)
        if runtime.spec.name == "tensorrt-network":
            book.notes.append(NETWORK_NOTE)
        if wide:
            book.notes.append("It lacks bfloat16 kernels on the CPU, so it computed each op in float32 and rounded.")
        if self.options.precision == "tf32" and not runtime.spec.gpu:
            book.notes.append("TF32 exists only on GPUs. Its rounding was simulated in the onnx stage.")
        self.targets.append(
            TargetStage(
                Runner(self.space, runtime, graph, wide).using(float64=_may_hold_doubles(graph)), book, self.options
            )
        )

    def check(self, draw: Sample) -> str:
        """Returns why the reference rejected the sample, if it did."""
        chain, probe = self.chain, draw.origin == "probe"
        if probe and _is_out_of_range(chain, draw):
            return "its values do not fit in float16"
        values = self.space.store(draw.arrays)
        wholes: Wholes = {}
        if probe and self._size > SCREEN_BYTES and not chain.has_holes and not self.on_cuda:
            self.progress(f"Running {draw.name}")
            if isinstance(reference := screening.reference_outputs(chain, values), str):
                return reference
            feeds = chain.feeds(values)
            self._start_targets(feeds, probe, wholes)
            witness = bool(chain.program) or any(t.runner.runtime.spec.family != "ort" for t in self.targets)
            outcomes = [whole.result() for whole in wholes.values()]
            if screening.all_agree(chain, feeds, reference, outcomes, witness) and all(
                compiler.comes_close(values, reference) for compiler in self.compilers
            ):
                return ""

        self.progress(f"Running the reference on {draw.name}")
        if chain.program:
            if isinstance(traced := chain.program.trace(values), str):
                for book in () if probe else self.ledger.books.values():
                    book.not_checked.append(f"{draw.name}: {chain.program.framework} rejects these inputs: {traced}")
                return traced
            values = traced
        feeds = chain.feeds(values)
        if not probe:  # A build takes longest. The others wait until the activations are known to leave them room.
            self._start_targets(feeds, probe, wholes, family="tensorrt")
        panels: dict[Graph, Panel] = {}
        rejected = ""
        if not chain.program:
            panels[chain.model] = self.graphs.panel(chain.model, feeds[chain.model], probe)
            trace, values = panels[chain.model].trace, panels[chain.model].values
            rejected = next(
                (trace.why_stuck(node) for node in trace.refusals if probe or trace.rejects_inputs(node)), ""
            )
            if rejected and probe:
                return rejected
        self.ledger.sign(values)
        self._saw_values |= not probe and any(array.size for array in draw.arrays.values())
        for node in () if probe else chain.model.nodes:
            if node.condition in values and node.condition not in chain.model.static:
                self._branches[node].add(bool(values[node.condition].array().all()))
        weights = max(graph.weight_bytes for graph in feeds)
        if self.compilers and chain.model.path:
            weights = max(weights, chain.model.path.stat().st_size)
        self._size = max(self._size, weights + sum(tensor.nbytes for tensor in values.values()))

        self._start_targets(feeds, probe, wholes)
        after_fault = self.graphs.check(draw, values, feeds, panels)
        if self.targets and chain.deployed:
            self._check_targets(draw, panels[chain.deployed], wholes, after_fault)
        for compiler in self.compilers:
            self.progress(f"Checking each op on {compiler.book.name}, on {draw.name}")
            page = Page(compiler.book, draw.name, probe)
            compiler.check(values, page)
            page.close()
        if self.on_cuda and isinstance(chain.program, Program):
            self.progress(f"Checking each op on torch-cuda, on {draw.name}")
            page = Page(self.ledger.book("torch-cuda"), draw.name, probe)
            check_on_device(chain.program, values, page, self.options)
            page.close()
        return rejected

    def finish(self) -> None:
        """Where the model could take values but got only empty tensors, nothing but shapes was compared."""
        is_dynamic = any(
            value.dims is None or any(isinstance(d, Axis) for d in value.dims) for value in self.chain.inputs
        )
        if is_dynamic and self.ledger.signatures and not self._saw_values:
            for book in self.ledger.books.values():
                book.not_checked.append("values: every input is empty, so only shapes and types were compared")
        for target in self.targets:
            target.book.builds = target.runner.runtime.builds
        for compiler in self.compilers:
            compiler.finish()

    def untaken_branches(self) -> list[str]:
        return [
            f"Not checked: the {'else' if True in taken else 'then'} branch of {node.name}. Give inputs that take it."
            for node, taken in self._branches.items()
            if len(taken) == 1
        ]

    def _check_targets(self, draw: Sample, panel: Panel, wholes: Wholes, after_fault: bool) -> None:
        ahead = {
            target.book.name: self.space.start(
                partial(target.run_ahead, wholes[target.book.name], panel.units, panel.values)
            )
            for target in self.targets
            if self._size < SERIAL_BYTES and not target.runner.runtime.spec.gpu
        }
        self.progress(f"Asking a second reference about each op, on {draw.name}")
        if panel.audit():  # The reference was outvoted somewhere, so the units behind that have new inputs.
            ahead = {}
        for target in self.targets:
            name = target.book.name
            self.progress(f"Checking each op on {name}, on {draw.name}")
            page = Page(target.book, draw.name, draw.origin == "probe")
            target.check(
                panel, page, wholes[name].result(), ahead.pop(name).result() if name in ahead else {}, after_fault
            )
            page.close()

    def _start_targets(self, feeds: dict[Graph, Values], probe: bool, wholes: Wholes, family: str = "") -> None:
        """Start the untouched model on each target that has not got it yet, or on those of one family."""
        for target in self.targets:
            name, runner = target.book.name, target.runner
            if name not in wholes and family in ("", runner.runtime.spec.family):
                if self.engine and runner.runtime.spec.name == "tensorrt":
                    target, self.engine = replace(target, runner=runner.using(save_engine=str(self.engine))), None
                wholes[name] = self.space.start(partial(target.run_untouched, feeds[runner.graph], probe))
                if max(self._size, runner.graph.weight_bytes) > SERIAL_BYTES:
                    wholes[name].result()


def _may_hold_doubles(graph: Graph) -> bool:
    nested = any(len(list(graph.inner_protos(node))) > 1 for node in graph.nodes)
    return nested or any(graph.dtype(name) == floats.FLOAT64 for name in graph.types)


def _is_out_of_range(chain: Chain, draw: Sample) -> bool:
    """Whether an input is itself too large for the float16 that the model computes in. Masks are meant to be."""
    half = floats.HALVES["fp16"]
    graph = chain.deployed
    if not graph or all(graph.dtype(name) != half for name in graph.types):
        return False
    arrays = [array for array in draw.arrays.values() if floats.is_float(array.dtype)]
    return any(((array > floats.largest(half)) & np.isfinite(array)).any() for array in arrays)
