"""Takes one sample after another through every stage and target."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from opblame.converters.runtimes import Outcome
from opblame.converters.tensors import Values
from opblame.verifier import floats, remedies, screening
from opblame.verifier.book import Book, Page
from opblame.verifier.chain import Chain, feeds_across, link_export
from opblame.verifier.graph import Graph
from opblame.verifier.inputs import Draw
from opblame.verifier.ledger import Ledger
from opblame.verifier.link import Link, has_halves, name_hints
from opblame.verifier.matching import Matcher, Skeleton
from opblame.verifier.options import Options, Target
from opblame.verifier.overflow import check_overflows
from opblame.verifier.pair_stage import PairStage
from opblame.verifier.panel import Panel
from opblame.verifier.regions import CLOSENESS, HALF_CLOSENESS
from opblame.verifier.report import ONNX
from opblame.verifier.runner import Runner
from opblame.verifier.target_stage import TargetStage
from opblame.verifier.targets import NETWORK_NOTE, state_of
from opblame.verifier.torch_stage import check_on_device

Progress = Callable[[str], None]

SCREEN_BYTES = 16 * 2**20
"""Of weights and activations. A larger model's probes are judged by their outputs first."""
SERIAL_BYTES = 2**29
"""Of weights. A larger model is in one runtime's memory at a time."""


class Verification:
    def __init__(self, chain: Chain, targets: Sequence[Target], options: Options, progress: Progress) -> None:
        self.chain, self.space, self.options, self.progress = chain, chain.space, options, progress
        self.ledger = Ledger(chain.model)
        self.stages = [PairStage(self.space, link, options, self.ledger.origins) for link in chain.links]
        if chain.links or chain.program or chain.notes or has_halves(chain.model):
            page = Page(self.ledger.book(ONNX), "", probe=False)
            chain.open(page)
            page.close()
        self.on_cuda = "torch-cuda" in targets
        self.targets: list[TargetStage] = []
        for name in targets:
            book = self.ledger.book(name)
            if name != "torch-cuda":
                self._add_target(name, book)
        self.engine: Path | None = None
        """Where the next engine for the untouched model is to be saved."""
        self._size = 0
        self._unoptimised: PairStage | None = None

    def _add_target(self, name: Target, book: Book) -> None:
        if not (graph := self.chain.deployed):
            book.not_checked.append("there is no ONNX graph to run")
            return
        if name == "tensorrt" and (problem := state_of(self.space, name).problem):
            book.not_checked.append(f"the engine: {problem}")
            name = "tensorrt-network"
        runtime = self.space.runtime(name)
        is_cpu = not runtime.spec.gpu and runtime.spec.family != "tensorrt"
        wide = is_cpu and any(graph.dtype(tensor) == floats.HALVES["bf16"] for tensor in graph.types)
        if name == "tensorrt-network":
            book.notes.append(NETWORK_NOTE)
        if wide:
            book.notes.append("It lacks bfloat16 kernels on the CPU, so it computed each op in float32 and rounded.")
        if self.options.precision == "tf32" and not runtime.spec.gpu:
            book.notes.append("TF32 exists only on GPUs. Its rounding was simulated in the onnx stage.")
        self.targets.append(TargetStage(Runner(self.space, runtime, graph, wide), book, self.options))

    def check(self, draw: Draw) -> str:
        """Returns why the reference rejected the sample, if it did."""
        chain, probe = self.chain, draw.origin == "probe"
        if probe and _is_out_of_range(chain, draw):
            return "its values do not fit in float16"
        values = self.space.store(draw.arrays)
        wholes = None
        if probe and self._size > SCREEN_BYTES and not chain.has_holes and not self.on_cuda:
            self.progress(f"Running {draw.name}")
            if isinstance(reference := screening.reference_outputs(chain, values), str):
                return reference
            feeds = chain.feeds(values)
            wholes = self._start_targets(feeds, probe)
            witness = bool(chain.program) or any(t.runner.runtime.spec.family != "ort" for t in self.targets)
            if screening.all_agree(chain, feeds, reference, [whole.result() for whole in wholes], witness):
                return ""

        self.progress(f"Running the reference on {draw.name}")
        if chain.program:
            if isinstance(traced := chain.program.trace(values), str):
                for book in () if probe else self.ledger.books.values():
                    book.not_checked.append(f"{draw.name}: PyTorch rejects these inputs: {traced}")
                return traced
            values = traced
            for fault in self.ledger.book(ONNX).faults:
                fault.eager = fault.eager or (traced if fault.stage == "export" else None)
        feeds = chain.feeds(values)
        wholes = wholes or self._start_targets(feeds, probe)
        panels: dict[Graph, Panel] = {}
        rejected = ""
        if not chain.program:
            panels[chain.model] = self._panel(chain.model, feeds, probe)
            trace, values = panels[chain.model].trace, panels[chain.model].values
            rejected = next(
                (trace.why_stuck(node) for node in trace.refusals if probe or trace.rejects_inputs(node)), ""
            )
            if rejected and probe:
                return rejected
        self.ledger.sign(values)
        weights = max(graph.weight_bytes for graph in feeds)
        self._size = max(self._size, weights + sum(tensor.nbytes for tensor in values.values()))

        after_fault = ONNX in self.ledger.books and self._check_graphs(draw, values, feeds, panels)
        if self.targets and chain.deployed:
            panel = panels[chain.deployed]
            self.progress(f"Asking a second reference about each op, on {draw.name}")
            panel.audit()
            for target, whole in zip(self.targets, wholes, strict=True):
                self.progress(f"Checking each op on {target.book.name}, on {draw.name}")
                page = Page(target.book, draw.name, probe)
                target.check(panel, page, whole.result(), after_fault)
                page.close()
        if self.on_cuda and chain.program:
            self.progress(f"Checking each op on torch-cuda, on {draw.name}")
            page = Page(self.ledger.book("torch-cuda"), draw.name, probe)
            check_on_device(chain.program, values, page, self.options)
            page.close()
        return rejected

    def _panel(self, graph: Graph, feeds: dict[Graph, Values], probe: bool) -> Panel:
        return Panel(self.space, graph, feeds[graph], probe, not probe, self.options.precision == "tf32")

    def _start_targets(self, feeds: dict[Graph, Values], probe: bool) -> list[Future[Outcome]]:
        wholes = []
        for target in self.targets:
            graph = target.runner.graph
            if self.engine and target.runner.runtime.spec.name == "tensorrt":
                target, self.engine = replace(target, runner=target.runner.using(save_engine=str(self.engine))), None
            wholes.append(self.space.start(partial(target.run_untouched, feeds[graph], probe)))
            if graph.weight_bytes > SERIAL_BYTES:
                wholes[-1].result()
        return wholes

    def _check_graphs(self, draw: Draw, values: Values, feeds: dict[Graph, Values], panels: dict[Graph, Panel]) -> bool:
        """The stages before any target. True if they have found a fault."""
        chain, book, probe = self.chain, self.ledger.book(ONNX), draw.origin == "probe"
        found = False
        if not chain.program and has_halves(chain.model):
            page = Page(book, draw.name, probe)
            check_overflows(panels[chain.model], page)
            found = page.has_error
            page.close()
        for stage in self.stages:
            link, page = stage.link, Page(book, draw.name, probe)
            self.progress(f"Checking the {link.stage} stage on {draw.name}")
            panel = panels[link.derived] = self._panel(link.derived, feeds, probe)
            source = panels.get(link.source)
            if chain.bridge and not source:
                link.hints |= self._hints_across(chain.bridge, link, values, panel)
                chain.bridge = None
            stage.check(source.values if source else values, source, panel, page)
            if link.stage == "export":
                self._try_unoptimised(page, values)
            elif link.stage == "precision" and source and not link.tf32 and not probe:
                self._try_keeping(page, link, source.values)
            found |= page.has_error
            page.close()
        return found

    def _hints_across(self, bridge: Link, link: Link, values: Values, panel: Panel) -> dict[str, str]:
        """A program has no structure in common with an ONNX graph, but its export does."""
        if not set(bridge.inputs.values()) <= {value.name for value in bridge.source.inputs}:
            return {}
        ours = Panel(self.space, bridge.derived, feeds_across(self.space, bridge, values), False, True, False)
        to_ours = {tensor: name for name, tensor in (bridge.inputs | bridge.outputs).items()}
        fixed = {
            name: to_ours[tensor]
            for name, tensor in (link.inputs | link.outputs).items()
            if to_ours.get(tensor) in ours.values
        }
        skeletons = (Skeleton(graph, self.space.folder) for graph in (bridge.derived, link.derived))
        matcher = Matcher(
            *skeletons, ours.values, HALF_CLOSENESS if link.rounded or link.quantised else CLOSENESS, fixed
        )  # type: ignore[call-arg]
        matcher.match(panel.values, name_hints(bridge.derived, link.derived), list(link.derived.producer))
        return {name: bridge.hints[twin] for name, twin in matcher.anchors.items() if twin in bridge.hints}

    def _try_unoptimised(self, page: Page, values: Values) -> None:
        """The exporter's optimiser has faults of its own, and it blurs which node another fault comes from."""
        known = page.book.blamed(errors_only=not page.probe)
        faults = [fault for fault in page.faults if fault.nodes and not known.issuperset(fault.nodes)]
        assert self.chain.program
        if (
            faults
            and not self._unoptimised
            and (link := link_export(self.space, self.chain.program, optimize=False)[0])
        ):
            self._unoptimised = PairStage(self.space, link, self.options)
        if faults and (stage := self._unoptimised) and values.keys() >= set(stage.link.inputs.values()):
            graph, trial = stage.link.derived, Page(Book(ONNX), page.sample, page.probe)
            stage.check(
                values,
                None,
                self._panel(graph, {graph: feeds_across(self.space, stage.link, values)}, page.probe),
                trial,
            )
            for fault in faults:
                again = [other for other in trial.faults if not other.nodes or set(other.nodes) & set(fault.among)]
                if not again:
                    fault.remedy = "torch.onnx.export(..., optimize=False)"
                elif len(again) == 1 and again[0].nodes and set(again[0].nodes) < set(fault.among):
                    fault.nodes = min(again[0].nodes, fault.nodes, key=len)

    def _try_keeping(self, page: Page, link: Link, values: Values) -> None:
        known = page.book.blamed(errors_only=True)
        faults = [fault for fault in page.faults if fault.severity == "error"]
        if any(not known.issuperset(fault.nodes) for fault in faults):
            blamed = [node for fault in faults for node in fault.nodes]
            kept = remedies.nodes_to_keep(self.space, link.source, self.options.precision, values, blamed)
            for fault in faults if kept else ():
                fault.remedy = f"keep these ONNX nodes in float32: {', '.join(node.name for node in kept)}"


def _is_out_of_range(chain: Chain, draw: Draw) -> bool:
    """Whether an input is itself too large for the float16 that the model computes in. Masks are meant to be."""
    half = floats.HALVES["fp16"]
    graph = chain.deployed
    if not graph or all(graph.dtype(name) != half for name in graph.types):
        return False
    arrays = [array for array in draw.arrays.values() if floats.is_float(array.dtype)]
    return any(((array > floats.largest(half)) & np.isfinite(array)).any() for array in arrays)
