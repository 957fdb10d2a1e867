"""Takes one sample after another through every stage and target."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from opblame.converters.backend import UnavailableError
from opblame.converters.process.runtime import Outcome
from opblame.converters.process.tensors import Tensor, Values
from opblame.converters.specs import USER_ENGINE, declared
from opblame.converters.tensorrt.gpu import has_gpu
from opblame.verifier.execution.aten_runner import AtenRunner
from opblame.verifier.execution.runner import ALONE_BYTES, Runner, outputs_of
from opblame.verifier.execution.self_check import SelfCheck
from opblame.verifier.execution.targets import state_of, why_only_simulated
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Graph
from opblame.verifier.inputs import Sample
from opblame.verifier.judging.references import REFERENCES, References
from opblame.verifier.numerics.compare import relative_noise
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.obligations import Obligations
from opblame.verifier.results.report_builder import ReportBuilder
from opblame.verifier.results.target_results import TargetResults
from opblame.verifier.schema.options import Options, Target
from opblame.verifier.schema.reasons import Gap, Reason
from opblame.verifier.schema.report import ONNX, Activity
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.sources.program import Program, TorchSource, torch_toolchain
from opblame.verifier.stages import engine_stage, screening
from opblame.verifier.stages.aten_stage import AtenStage
from opblame.verifier.stages.conversions import ConversionStages
from opblame.verifier.stages.eager import DeviceSubject, Module
from opblame.verifier.stages.engine_stage import EngineStage
from opblame.verifier.stages.labels import output_labels, relabel
from opblame.verifier.stages.measuring import Measuring
from opblame.verifier.stages.range_stage import RangeStage
from opblame.verifier.stages.runtime_stage import RuntimeStage
from opblame.verifier.stages.sizes import SizeChecks
from opblame.verifier.stages.stage import Stage
from opblame.verifier.stages.state import frozen_state
from opblame.verifier.stages.target_runs import AHEAD_BYTES, TargetRuns, Wholes
from opblame.verifier.stages.tracker import Tracker
from opblame.verifier.stages.uncaptured import UncapturedSizes

SCREEN_BYTES = 16 * 2**20
"""Of weights and activations. A larger model's probes are judged by their outputs first."""
TF32_NOISE = 4 * floats.TF32_EPS
"""Outputs that are further off than this, from an engine that may use TF32, call for the check of each op."""
REBUILDER = "tensorrt"
"""The target that builds what a user's engine was built of, and whose self-check speaks for that engine."""
NO_GRAPH = Gap(Reason.UNAVAILABLE, "there is no ONNX graph to run")


class Verification:
    def __init__(
        self,
        conversions: Conversions,
        targets: Sequence[Target],
        options: Options,
        tracker: Tracker,
        module: Module | None = None,
        engine: Path | None = None,
    ) -> None:
        self.conversions, self.space, self.options, self.tracker = conversions, conversions.space, options, tracker
        self.builder = tracker.builder = ReportBuilder(conversions.model, on_step=self._on_step)
        self.before_targets = ConversionStages(conversions, self.builder, options, module, tracker)
        self.runtimes: list[RuntimeStage] = []
        self.compilers: list[AtenStage] = []
        self.devices: list[Stage] = []
        self._self_checks: list[SelfCheck] = []
        for name in targets:
            if declared(name).takes != "onnx":
                self._add_program_target(name)
            elif stage := self._runtime_stage(name):
                self.runtimes.append(stage)
        if engine:
            self._add_engine(engine)
        self.rejected: dict[str, str] = {}
        """Why the reference would not take a sample, by its name."""
        self.measuring = Measuring(conversions, options)
        self.measures = True
        """Whether a sample that is checked also counts in the metrics. A data set's have been counted."""
        self._origin = ""
        self._size = 0
        self._next: tuple[Sample, Future[References]] | None = None
        self.sizes = SizeChecks(conversions, self.builder, lambda text: tracker.enter("sizes", text=text))
        self.uncaptured = UncapturedSizes(self.sizes, module, options)
        self._module = module
        self._state: TargetResults | None = None
        if opset := conversions.missed_opset:
            message = f"The exporter could not reach opset {options.opset}, and left the model at opset {opset}"
            self.builder.add_stage(ONNX).findings.append(Finding("export", "unsupported", (), message))

    @property
    def is_large(self) -> bool:
        deployment = self.conversions.deployment
        return max(self._size, deployment.graph.weight_bytes if deployment else 0) > SCREEN_BYTES

    def _on_step(self, activity: Activity, target: str) -> None:
        self.tracker.enter(*(("conversion", "") if target == ONNX else (activity, target)))

    def _runtime_stage(self, name: Target) -> RuntimeStage | None:
        if not (deployment := self.conversions.deployment):
            self.builder.add_stage(name, Obligations(obstacles=[NO_GRAPH]))
            return None
        graph, runtime = deployment.graph, self.space.runtime(name)
        results = self.builder.add_stage(name, Obligations.of_graph(graph))
        obstacles = results.obligations.obstacles
        if declared(name).gpu and (problem := self._problem_of(name)):
            if not runtime.spec.twin:
                obstacles.append(Gap(Reason.UNAVAILABLE, f"{runtime.spec.title} could not be run: {problem}"))
                return None
            obstacles.append(Gap(Reason.UNAVAILABLE, f"the engine: {problem}"))
            runtime = self.space.runtime(runtime.sibling(runtime.spec.twin))
        elif problem := why_only_simulated(self.space, self.options, name):
            obstacles.append(Gap(Reason.UNAVAILABLE, f"the engine, though this machine has a GPU: {problem}"))
        types = set(graph.dtypes)
        wide = runtime.spec.lacks_bf16 and floats.HALVES["bf16"] in types
        results.notes += [runtime.spec.note] if runtime.spec.note else []
        if wide:
            results.notes.append("It lacks bfloat16 kernels on the CPU, so it computed each op in float32 and rounded.")
        if self.options.precision == "tf32" and not runtime.spec.gpu:
            results.notes.append("TF32 exists only on GPUs. Its rounding was simulated in the onnx stage.")
        may_hold_doubles = floats.FLOAT64 in types or any(node.bodies for node in graph.nodes)
        settings = replace(deployment.settings, float64=None if runtime.spec.keeps_float64 else may_hold_doubles)
        runner = Runner(self.space, runtime, graph, wide, settings=settings)
        return (RangeStage if runtime.spec.ranges else RuntimeStage)(results, self.options, runner)

    def _problem_of(self, name: Target) -> str:
        state = state_of(self.space, name)
        self._self_checks += [SelfCheck(self.space, name, state.versions)] if state.self_check else []
        return state.problem

    def _add_engine(self, path: Path) -> None:
        """Raises InputError."""
        header = engine_stage.check_file(path)
        if not (deployment := self.conversions.deployment) or self.conversions.has_holes:
            self.builder.add_stage(USER_ENGINE, Obligations(obstacles=[NO_GRAPH]))
            return
        results = self.builder.add_stage(USER_ENGINE, engine_stage.obligations_of(deployment.graph))
        results.notes.append(f"{path.name} was built by {header.builder}.")
        self.tracker.enter("load", USER_ENGINE, f"Loading {path.name}")
        try:
            if problem := self._problem_of(REBUILDER):
                raise UnavailableError(problem)
            stage = EngineStage(
                results, self.options, Runner(self.space, self.space.runtime(USER_ENGINE), deployment.graph)
            )
            stage.open(path)
            self.runtimes.append(stage)
        except UnavailableError as error:
            results.obligations.obstacles.append(Gap(Reason.UNAVAILABLE, f"{path.name} was not run: {error}"))

    def _add_program_target(self, name: Target) -> None:
        graph, precision = self.conversions.model, self.options.precision
        results = self.builder.add_stage(name, Obligations.of_graph(graph))
        if not declared(name).eager:
            self.compilers.append(AtenStage(results, self.options, AtenRunner(self.space, name, graph)))
            if self.compilers[-1].runner.gpu:
                self._problem_of(name)
            return
        if has_gpu() and isinstance(program := self.conversions.program, Program):
            assert graph.path
            toolchain = torch_toolchain(graph.path, self.options.source_toolchain, "onnxscript")
            self._self_checks.append(SelfCheck(self.space, name, program.versions, toolchain))
            if problem := self._self_checks[-1].problem():
                results.obligations.obstacles.append(Gap(Reason.UNAVAILABLE, f"{declared(name).title}: {problem}"))
                return
        self.devices.append(Stage(results, self.options))
        if precision in floats.HALVES:
            results.obligations.obstacles.append(
                Gap(Reason.PRECISION, f"{precision}: {name} runs the program in its own types")
            )

    def check(self, sample: Sample, following: Sample | None = None, is_last: bool = False) -> Values | None:
        """Returns the reference's tensors, where it made any.

        The references go on early to the `following` sample or, if this one `is_last` but for probes, to other sizes.
        """
        conversions, program, probe = self.conversions, self.conversions.program, sample.origin == "probe"
        if probe and _is_out_of_range(conversions, sample):
            return self._reject(sample, "its values do not fit in float16")
        values = self.space.store(sample.arrays)
        runs = TargetRuns(self.runtimes, sample, self._size)
        is_screened = sample.screened or (probe and self.is_large and not self.devices)
        if is_screened and not conversions.has_holes:
            self.tracker.enter("outputs")
            if not isinstance(reference := screening.reference_outputs(conversions, values), str):
                if self._passes_screening(runs, values, reference):
                    return reference
            elif probe:
                return self._reject(sample, reference)

        self.tracker.enter("reference")
        if program:
            if isinstance(traced := program.trace(values), str):
                gap = Gap(Reason.REJECTED, f"{sample.name}: {program.framework} rejects these inputs: {traced}")
                for stage in () if probe else self.builder.stages:
                    stage.obligations.obstacles.append(gap)
                if not probe:
                    self.uncaptured.check_sample(sample)
                return self._reject(sample, traced)
            values = traced
        feeds = conversions.feeds(values)
        if not probe:
            runs.start_builds(feeds)
        references: dict[Graph, References] = {}
        if not program:
            own = references[conversions.model] = self._traced(sample, feeds[conversions.model])
            trace, values = own.trace, own.values
            if trace.refusals and not probe and self.sizes.explains(sample):
                return None
            if stuck := [node for node in trace.refusals if probe or trace.rejects_inputs(node)]:
                self._reject(sample, trace.why_stuck(stuck[0]))
                if probe:
                    return None
        self.builder.sign(values)
        weights = max(graph.weight_bytes for graph in feeds)
        if self.compilers and conversions.model.path:
            weights = max(weights, conversions.model.path.stat().st_size)
        self._size = runs.size = max(self._size, weights + sum(tensor.nbytes for tensor in values.values()))

        runs.start_wholes(feeds)
        after_fault = self.before_targets.check(sample, values, feeds, references, partial(self._meanwhile, runs))
        is_ordinary = not (probe or sample.is_end)
        if is_ordinary and (program or not references[conversions.model].trace.refusals):
            self.sizes.note(sample, [(conversions.model, values), *((g, r.values) for g, r in references.items())])
            if is_last and self._size < ALONE_BYTES:
                self.sizes.start_ahead()
        if is_ordinary:
            self._check_state(sample, feeds[conversions.model])
        if runs.wholes:
            self._check_runtimes(runs, references[self.runtimes[0].runner.graph], after_fault, following)
        program_outputs = {} if sample.is_end else self._check_program_targets(sample, values)
        self._origin = self._origin or sample.origin
        if self.measures and is_ordinary and sample.origin == self._origin:
            self._measure(sample, values, references, runs.wholes, program_outputs)
        return values

    def _traced(self, sample: Sample, feeds: Values) -> References:
        if self._next and self._next[0] is sample:
            (_, traced), self._next = self._next, None
            return traced.result()
        return self.before_targets.references(self.conversions.model, feeds, sample.origin == "probe")

    def _trace_next(self, sample: Sample, runs: TargetRuns) -> None:
        """Where the model itself is what the targets get, and there is room for two traces."""

        def work() -> References:
            references = self.before_targets.references(self.conversions.model, self.space.store(sample.arrays), False)
            references.audit_ahead()
            if not references.trace.refusals:
                runs.start_units(references)
            return references

        if not (self._next or self.conversions.program or self.conversions.steps) and self._size < ALONE_BYTES:
            self._next = sample, self.space.start(work)

    def _measure(
        self,
        sample: Sample,
        values: Values,
        references: dict[Graph, References],
        wholes: Wholes,
        programs: dict[str, Outcome],
    ) -> None:
        measuring = self.measuring
        outputs = {name: outputs_of(whole.result()) for name, whole in wholes.items()}
        for step in self.conversions.steps[-1:]:
            outputs = {ONNX: references[step.derived].values} | outputs
        for target, got in outputs.items():
            measuring.add(target, sample.name, {} if self.conversions.has_holes else measuring.across(values, got))
        for target, outcome in programs.items():
            measuring.add(target, sample.name, measuring.direct(values, outputs_of(outcome)))

    def finish(self) -> None:
        for stage in self.runtimes:
            stage.results.builds = stage.builds
        for compiler in self.compilers:
            compiler.finish()
        labels = output_labels(self.conversions)
        theirs = [stage.results for stage in self.runtimes] if self.conversions.converted else []
        for results in self.builder.stages:
            relabel(results, {} if any(results is each for each in theirs) else labels)

    def spare_the_model(self) -> None:
        """A GPU can fail in the middle of a run. What it showed counts only if it still passes its self-check."""
        for check in {each.target: each for each in self._self_checks}.values():
            names = (check.target, USER_ENGINE if check.target == REBUILDER else "")
            accusing = [stage for stage in self.builder.stages if stage.name in names and stage.known(probe=False)]
            for results in accusing if accusing and (problem := check.problem(fresh=True)) else ():
                results.findings.clear()
                results.obligations.obstacles.append(Gap(Reason.UNAVAILABLE, f"after the run, {problem}"))

    def _check_state(self, sample: Sample, feeds: Values) -> None:
        """A program keeps its buffers, but an ONNX graph does not. Neither keeps a module's other attributes."""
        conversions, program = self.conversions, self.conversions.program
        if not isinstance(program, TorchSource) or not (self._module or conversions.steps):
            return
        self._state = results = self._state or self.builder.add_stage(ONNX)
        if results.known(probe=False):
            return
        states = program.kept_state(feeds) if conversions.steps else []
        if isinstance(states, str):
            results.obligations.obstacles.append(Gap(Reason.NOT_EVALUATED, f"a second call of the model: {states}"))
            return
        if self._module:
            states += self._module.kept_state([sample.arrays[value.name] for value in conversions.model.inputs])
        results.enter(frozen_state(conversions.model, states), sample.name, probe=False)

    def _reject(self, sample: Sample, why: str) -> Values | None:
        self.rejected[sample.name] = why
        return None

    def _passes_screening(self, runs: TargetRuns, values: Values, reference: Values) -> bool:
        feeds, family = self.conversions.feeds(values), declared(REFERENCES[0]).family
        runs.start_wholes(feeds)
        sample, wholes, stages = runs.sample, runs.wholes, {stage.results.name: stage for stage in runs.started}
        witness = bool(self.conversions.program) or any(s.runner.runtime.spec.family != family for s in stages.values())
        outcomes = [wholes[name].result() for name, stage in stages.items() if not stage.has_tf32]
        rounded = [
            self.measuring.across(reference, outputs_of(wholes[n].result())) for n, s in stages.items() if s.has_tf32
        ]
        return (
            all(
                pairs.keys() >= self.measuring.labels.keys() and all(map(_is_near, pairs.values())) for pairs in rounded
            )
            and screening.all_agree(
                self.conversions, feeds, reference, outcomes, witness, partial(self._unsteady, sample)
            )
            and (sample.is_end or all(compiler.comes_close(values, reference) for compiler in self.compilers))
        )

    def _unsteady(self, sample: Sample, graph: Graph) -> set[str]:
        """The outputs that differ from run to run or by rounding alone. The end of a range must prove them too."""
        random = graph.tainted(node for node in graph.nodes if node.op in ops.RANDOM)
        targets = [stage.results for stage in self.runtimes if stage.runner.graph is graph]
        stages = targets or self.builder.stages_of(ONNX)
        return set() if sample.is_end else random.union(*(stage.chaotic for stage in stages))

    def _meanwhile(self, runs: TargetRuns, references: References) -> None:
        """While this process compares a converted graph with its source, the children can check its ops."""
        if runs.wholes and references.graph is self.runtimes[0].runner.graph and self._size < AHEAD_BYTES:
            runs.start_units(references)
            if not self.conversions.program:  # A framework vouches for most ops, and then none is put to the audit.
                references.audit_ahead()

    def _check_runtimes(
        self, runs: TargetRuns, references: References, after_fault: bool, following: Sample | None
    ) -> None:
        sample, wholes, stages = runs.sample, runs.wholes, runs.started
        runs.start_units(references)
        self.tracker.enter("reference", text=f"Asking a second reference about each op, with {sample.name}")
        references.audit()
        if following:
            self._trace_next(following, runs)
        subjects = []
        for stage in stages:  # A search for groups may take long, so each op comes first, on every target.
            name = stage.results.name
            self.tracker.enter("outputs", name)
            subjects.append(subject := stage.on(references, wholes[name].result()))
            self.tracker.enter("ops", name)
            subject.ready, subject.after_fault = stage.units_run(references, subject.untouched), after_fault
            stage.begin(subject)
        for stage, subject in zip(stages, subjects, strict=True):
            found = stage.check(subject)
            if isinstance(stage, EngineStage) and found.errors and not (references.probe or stage.results.known(False)):
                found.errors[0].message += f". {self._rebuild(stage, sample, references, wholes)}"
            stage.results.enter(found, sample.name, references.probe)

    def _rebuild(self, own: EngineStage, sample: Sample, references: References, wholes: Wholes) -> str:
        """Builds the model for the range of the user's engine, to find the op. Returns what that showed."""
        stage = next((each for each in self.runtimes if each.results.name == REBUILDER), None)
        if stage and REBUILDER in wholes:
            whole = wholes[REBUILDER].result()
        else:
            self.tracker.enter("outputs", REBUILDER, f"Building the model again, to find the op, with {sample.name}")
            stage = self._runtime_stage(REBUILDER)
            assert isinstance(stage, RangeStage)
            stage.ranges = [own.range_for(references.feeds)]
            whole = stage.run_untouched(references.feeds, probe=False)
            stage.results.enter(stage.check(stage.on(references, whole)), sample.name, probe=False)
        return engine_stage.compare_with_rebuilt(wholes[USER_ENGINE].result(), stage, whole, references.values)

    def _check_program_targets(self, sample: Sample, values: Values) -> dict[str, Outcome]:
        """Returns what each gave untouched."""
        wholes: dict[str, Outcome] = {}
        program, probe, tf32 = self.conversions.program, sample.origin == "probe", self.options.precision == "tf32"
        for stage in (*self.compilers, *self.devices):
            assert isinstance(program, Program)
            self.tracker.enter("ops", stage.results.name)
            if isinstance(stage, AtenStage):
                found = stage.check(values, probe)
            else:
                found = stage.localise(DeviceSubject(program, values, self.space.folder, probe, stage.tolerance, tf32))
            stage.results.enter(found, sample.name, probe)
            wholes |= {stage.results.name: found.whole} if found.whole else {}
        return wholes


def _is_near(pair: tuple[Tensor, Tensor]) -> bool:
    expected, actual = pair
    return expected.structure == actual.structure and relative_noise(expected, actual) <= TF32_NOISE


def _is_out_of_range(conversions: Conversions, sample: Sample) -> bool:
    """Whether an input is itself too large for the float16 that the model computes in. Masks are meant to be."""
    half, deployment = floats.HALVES["fp16"], conversions.deployment
    if not deployment or half not in deployment.graph.dtypes:
        return False
    arrays = [array for array in sample.arrays.values() if floats.is_float(array.dtype)]
    return any(((array > floats.largest(half)) & np.isfinite(array)).any() for array in arrays)
