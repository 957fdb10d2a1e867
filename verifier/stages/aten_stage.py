"""The Torch-TensorRT targets: a program untouched, then op by op, then in groups where that does not explain it."""

from collections import Counter
from dataclasses import replace
from functools import partial

from opblame.converters.backend import UnavailableError
from opblame.converters.process.parent import CrashError
from opblame.converters.process.runtime import Failure
from opblame.converters.process.tensors import Values
from opblame.verifier.blame.aten_check import TITLE, AtenCheck
from opblame.verifier.blame.outputs import record_outputs, sets_tolerance, unexplained
from opblame.verifier.blame.search import OUT_OF_TIME, UNFINISHED, Budget, Search
from opblame.verifier.execution.aten_runner import AtenRun, AtenRunner
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Node, Piece
from opblame.verifier.judging.aten_comparator import AtenScales
from opblame.verifier.numerics.compare import Difference, Tolerance, compare, relative_noise
from opblame.verifier.results.findings import Fault, describe_failure, kind_of
from opblame.verifier.results.target_results import Book, Page
from opblame.verifier.schema.options import Options, base_of
from opblame.verifier.sources.program import Program
from opblame.verifier.stages import screening

NETWORK_NOTE = (
    "This checks Torch-TensorRT's conversion of the program, evaluated on the CPU. It does not check GPU kernels."
)
Symptom = tuple[Failure | Difference, AtenRun | None]


class AtenStage:
    def __init__(self, space: Workspace, program: Program, book: Book, options: Options) -> None:
        self.program, self.book, self.options = program, book, options
        self.runner = AtenRunner(space, book.name, program.graph)
        self.budget = Budget(options.search_seconds)
        self._converted: set[Node] = set()
        self._fallbacks: set[Node] = set()
        self._problem = ""
        self._checked = False
        try:
            self.runner.child.describe()
            if base_of(book.name) == "torch-tensorrt":
                self._open_gpu()
        except UnavailableError as error:
            self._give_up(error)
            return
        if not self.runner.gpu:
            book.notes.append(NETWORK_NOTE)
        if options.precision in floats.HALVES:
            book.not_checked.append(
                f"{options.precision}: {TITLE} compiles the program in its own types. Export it in that precision"
            )
        elif options.precision == "tf32" and not self.runner.gpu:
            book.not_checked.append("tf32: it exists only on GPUs")

    def comes_close(self, feeds: Values, reference: Values) -> bool:
        """Whether a probe's outputs alone show that it needs no full check."""
        try:
            whole = None if self._problem else self.runner.whole(feeds, build=False)
        except UnavailableError:
            return False
        if not isinstance(whole, AtenRun):
            return whole is None
        pairs = [(reference[name], whole.outputs.get(name)) for name in self.program.graph.outputs]
        return all(
            got
            and (want.shape, want.dtype) == (got.shape, got.dtype)
            and relative_noise(want, got)
            <= (screening.HALF_NOISE_ULPS * floats.eps(want.dtype) if floats.is_half(want.dtype) else screening.NOISE)
            for want, got in pairs
        )

    def check(self, values: Values, page: Page) -> None:
        if self._problem:
            return
        scales = AtenScales(self.runner, values, page.probe, self.runner.gpu and self.options.precision == "tf32")
        try:
            check = AtenCheck(self.program, scales, page, self.runner.whole(values, build=not page.probe))
            check.run()
            if isinstance(check.whole, Failure):
                self._explain_failure(check, check.whole)
            else:
                self._explain_outputs(check, check.whole)
        except UnavailableError as error:
            if not page.probe:
                self._give_up(error)
            return
        if not page.probe:
            self._checked = True
            self._converted |= check.converted
            self._fallbacks |= check.fallbacks.keys()

    def finish(self) -> None:
        self.book.builds = self.runner.builds
        if self._fallbacks:
            counts = sorted(Counter(node.op for node in self._fallbacks).items())
            listed = ", ".join(f"{op} ({count} nodes)" if count > 1 else op for op, count in counts)
            self.book.notes.append(f"These ops fall back to PyTorch, and were not checked on TensorRT: {listed}.")
        if self._checked and not (self._converted or self.book.blamed(errors_only=True)):
            self.book.not_checked.append("TensorRT: no op of the program ran on it")

    def _open_gpu(self) -> None:
        try:
            self.runner.open_gpu()
        except (UnavailableError, CrashError) as error:
            self.book.not_checked.append(f"the engine: {error}")

    def _give_up(self, error: UnavailableError) -> None:
        self._problem = f"{TITLE} could not be run: {error}"
        self.book.not_checked.append(self._problem)

    def _explain_outputs(self, check: AtenCheck, whole: AtenRun) -> None:
        graph, page, values = self.program.graph, check.page, check.scales.values
        if whole.unavailable:
            page.not_checked(f"the outputs: {whole.unavailable}")
            self._search(check)
            return
        made_up = graph.tainted(check.open)
        piece = graph.closure([name for name in graph.outputs if name not in made_up], ())
        scales = replace(check.scales, whole=True)
        own = Tolerance(self.options.rtol or 0, 0, self.options.atol or 0) if sets_tolerance(self.options) else None
        differences = {
            name: compare(name, values[name], whole.outputs[name], own or scales.tolerance(piece, name, whole))
            for name in piece.outputs
        }
        worst = max(differences.values(), key=lambda each: each.score, default=Difference(0))
        if not (worst.agrees or own or page.has_error):
            worst = scales.weigh(piece, whole)
        verdicts = {name: worst.agrees or each.agrees for name, each in differences.items()}
        record_outputs(page, verdicts, values, whole.outputs, None)
        if worst.agrees and len(piece.outputs) == len(graph.outputs):
            page.tolerated = bool(own)
            return
        found = self._search(check)
        explained = graph.tainted(check.blamed)
        rest = graph.closure([name for name, agrees in verdicts.items() if not (agrees or name in explained)], ())
        if not rest.outputs or (found and self.budget.spent):
            return
        worst = max((differences[name] for name in rest.outputs), key=lambda each: each.score)
        if not own and scales.weigh(rest, whole).agrees:
            return
        if check.escalate("shape" if worst.kind == "shape" else "dtype", rest.nodes, f"At an output: {worst.message}"):
            return
        fault = Fault("error", "convert", worst.kind, (), unexplained(worst, self.options), worst.worst)
        self._blame_program(check, replace(fault, stage="execute") if self.runner.gpu else fault)

    def _explain_failure(self, check: AtenCheck, failure: Failure) -> None:
        if self._search(check):
            return
        page, graph = check.page, self.program.graph
        faults = [fault for fault in (*page.faults, *self.book.faults) if page.probe or fault.severity == "error"]
        if any(fault.kind in ("unsupported", "crash") for fault in faults):
            return
        # A wrong shape or type makes a later op fail, which is then a victim.
        victims = graph.descendants(
            node for fault in faults if fault.kind in ("shape", "dtype") for node in fault.nodes
        )
        named = tuple(node for node in graph.nodes if node.name in failure.nodes)
        if not (victims and victims.issuperset(named)):
            fault = Fault("error", "convert", kind_of(failure), named, describe_failure(TITLE, failure))
            self._blame_program(check, replace(fault, stage="execute") if failure.built and self.runner.gpu else fault)

    def _blame_program(self, check: AtenCheck, fault: Fault) -> None:
        allowed = fault.worst.allowed if fault.worst else None
        fault.write = partial(self.runner.write_reproducer, None, check.scales.values, allowed)
        check.page.faults.append(fault)

    def _search(self, check: AtenCheck) -> bool:
        """Look for faults that need several nodes. True if one was found."""
        search = Search(check.joiner, partial(_symptom, check), self.budget)
        found = False
        for group in search.groups(check.settled):
            symptom, run = group.symptom
            if isinstance(symptom, Difference) and not check.scales.is_faithful(group.piece):
                continue
            found = True
            fault = check.fault(group.piece, symptom, run)
            then = f"With {', '.join(node.name for node in fault.nodes)} together: {fault.message}"
            if fault.kind in ("shape", "unsupported") and check.escalate("shape", fault.nodes, then):
                continue
            lead = "Each is right alone, but together" if len(fault.nodes) > 1 else "In a program of its own"
            fault.message = (
                f"{lead}{',' if run is None else ':'} {fault.message}{'' if group.smallest else OUT_OF_TIME}"
            )
            fault.stage = "optimize" if fault.stage == "execute" else fault.stage
            check.page.faults.append(fault)
        if search.unfinished:
            check.page.not_checked(UNFINISHED)
        return found


def _symptom(check: AtenCheck, piece: Piece) -> Symptom | None:
    outcome = check.alone(piece)
    if isinstance(outcome, Failure):
        return None if check.whole_builds else (outcome, None)
    difference = check.scales.weigh(piece, outcome)
    return None if difference.agrees else (difference, outcome)
