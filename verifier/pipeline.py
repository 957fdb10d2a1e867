"""One run, from files to a report."""

import os
import platform
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from opblame import __version__
from opblame.converters.process.parent import Confine
from opblame.converters.process.tensors import Values, describe
from opblame.converters.specs import declared
from opblame.verifier.execution import targets
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.structure import with_inner
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.given import Given
from opblame.verifier.inputs.workload import Workload
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.repro.reproducers import write_reproducer
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.reasons import Caveat
from opblame.verifier.schema.report import ONNX, Finding, ModelInfo, Report, TargetResult
from opblame.verifier.schema.report import Sample as SampleRow
from opblame.verifier.schema.upgrades import upgrades
from opblame.verifier.sources.conversions import Conversions, make_conversions
from opblame.verifier.sources.formats import model_format
from opblame.verifier.stages.batches import with_remaining_rows
from opblame.verifier.stages.data_sets import DataSet
from opblame.verifier.stages.eager import Module
from opblame.verifier.stages.engine_stage import check_file
from opblame.verifier.stages.free_running import FreeRunning
from opblame.verifier.stages.ranges import Ranges
from opblame.verifier.stages.sampling import choose_samples
from opblame.verifier.stages.stage import Progress
from opblame.verifier.stages.stepping import Stepping
from opblame.verifier.stages.verification import Verification

PROBE_NOTE = (
    "What only a probe shows is a warning. If your data holds such values, give them as --inputs to fail on it."
)
NOT_SAVED = "No engine was saved: that takes a pass on the target tensorrt, and in every stage before it."
STEPS_NOTE = "This is a decoder. --steps 3 feeds its cache back, and so reaches the ops that a first step does not."


@dataclass(frozen=True)
class Checked:
    report: Report
    verification: Verification
    samples: list[Sample]
    """Those that were checked, in order, where they were to be kept."""


def verify_files(
    model: Path,
    options: Options,
    *,
    inputs: Given = (),
    converted: Path | None = None,
    repro: Path | None = None,
    engine: Path | None = None,
    save_engine: Path | None = None,
    progress: Progress | None = None,
    verbose: bool = False,
    confine: Confine | None = None,
    module: Module | None = None,
) -> Report:
    """Raises InputError. `confine` wraps the command of a child that loads a format able to run code.

    `module` runs the nn.Module that `model` was exported from. `engine` is one that the user has built of the
    model, to be run against it. `save_engine` is where to keep the one that this run builds.
    """
    started = time.monotonic()
    progress = progress or (lambda _: None)
    kind = model_format(model)
    if engine:
        check_file(engine)
    with Workspace(targets.runtime_settings(options), verbose, confine) as space:
        chosen = targets.choose(space, options, is_program=kind == "pt2", has_engine=bool(engine))
        _wake(space, [name for name in chosen if not declared(name).eager])
        to_onnx = bool(engine) or any(declared(name).takes == "onnx" for name in chosen)
        progress(f"{'Loading and exporting' if to_onnx and kind != 'onnx' else 'Loading'} {model.name}")
        conversions = make_conversions(
            space,
            model,
            converted,
            options.precision,
            to_onnx,
            options.source_toolchain,
            inputs,
            options.shapes,
            options.feed.values(),
            options.opset,
            options.keep_fp32,
        )
        report = verify_conversions(
            conversions,
            model,
            chosen,
            options,
            inputs=inputs,
            repro=repro,
            engine=engine,
            save_engine=save_engine,
            progress=progress,
            module=module,
        ).report
        report.seconds = round(time.monotonic() - started, 2)
        return report


def verify_conversions(
    conversions: Conversions,
    model: Path,
    chosen: Sequence[str],
    options: Options,
    *,
    inputs: Given = (),
    repro: Path | None = None,
    engine: Path | None = None,
    save_engine: Path | None = None,
    progress: Progress | None = None,
    module: Module | None = None,
    keep_samples: bool = False,
) -> Checked:
    """All that follows loading. It may be called many times in one workspace, and with no target."""
    started, space = time.monotonic(), conversions.space
    progress = progress or (lambda _: None)
    _wake(space, REFERENCES[:2] if conversions.deployment else [])
    notes = list(conversions.notes)
    stepping = Stepping.of(conversions, options, bool(inputs))
    verification = Verification(conversions, chosen, options, progress, module, engine)
    ranges = Ranges(verification, stepping, model.name, saves=bool(save_engine))
    data_set = DataSet(verification)
    if inputs and stepping.steps == 1:
        ranges.scan(inputs)
        inputs = data_set.sift(inputs, notes)
    unsound: list[Sample] = []
    firsts, probes = choose_samples(conversions, inputs, options, stepping, notes, module, unsound, ranges.inputs())
    ranges.plan(firsts, are_given=bool(inputs) and not options.shapes)
    workload = Workload(with_remaining_rows(conversions, chain(firsts, probes)), stepping.following)
    free_running = stepping.feedback and FreeRunning(verification, stepping.feedback)
    samples: list[SampleRow] = []
    kept: list[Sample] = []

    def check(sample: Sample) -> Values | None:
        outputs = verification.check(sample)
        kept.extend([sample] if keep_samples else [])
        tensors = {name: describe(array) for name, array in sample.arrays.items()}
        rejected = verification.rejected.pop(sample.name, "")
        samples.append(SampleRow(name=sample.name, origin=sample.origin, tensors=tensors, rejected=rejected))
        if free_running and outputs:
            free_running.step(sample, outputs)
        return outputs

    workload.run(check)
    Workload(data_set.further_samples()).run(check)
    Workload(verification.sizes.further_samples(bool(inputs), unsound)).run(check)
    Workload(ranges.further_samples()).run(check)
    verification.finish()
    builder = verification.builder
    notes += data_set.conclude()
    verification.measuring.conclude(builder, verification.before_targets.costs)
    for stage in builder.stages:
        stage.obligations.obstacles += stepping.obstacles
    results = [builder.result(name) for name in builder.targets]
    for result in results:
        result.version = space.version_of(result.name)
        result.notes += free_running.notes(result.name) if free_running else []
    notes += [*stepping.notes, *ranges.notes]
    if stepping.decoder and stepping.decoder.caches and stepping.steps == 1 and builder.verdict() == "incomplete":
        notes.append(STEPS_NOTE)
    if save_engine:
        notes.append((_may_keep_engine(results) and ranges.keep_engine(save_engine)) or NOT_SAVED)
    report = Report(
        verdict=builder.verdict(),
        findings=_findings(verification, repro, progress),
        model=ModelInfo(
            name=model.name,
            format=model_format(model),
            nodes=sum(1 for _ in with_inner(conversions.model.nodes)),
            converted=conversions.converted,
        ),
        precision=options.precision,
        caution=conversions.caution,
        targets=results,
        ops=[row for name in builder.targets for row in builder.rows(name)],
        outputs=[output for name in builder.targets for output in builder.outputs(name)],
        metrics=verification.measuring.rows(),
        samples=samples,
        generations=free_running.results if free_running else [],
        seed=options.seed,
        notes=notes,
        environment=_environment(conversions),
        seconds=round(time.monotonic() - started, 2),
    )
    report.notes += [PROBE_NOTE] if any(finding.caveat == Caveat.PROBE for finding in report.findings) else []
    report.upgrades = upgrades(report)
    return Checked(report, verification, kept)


def _may_keep_engine(results: Sequence[TargetResult]) -> bool:
    """An engine that is right for a wrong export is no engine of the user's model."""
    builders = [result for result in results if declared(result.name).builds_engine]
    stages = [*builders[:1], *(result for result in results if result.name == ONNX)]
    return all(result.verdict == "pass" for result in stages)


def _wake(space: Workspace, names: Sequence[str]) -> None:
    for name in names:
        space.start(space.child_of(name).describe)


def _findings(verification: Verification, repro: Path | None, progress: Progress) -> list[Finding]:
    findings = []
    for number, (target, found) in enumerate(verification.builder.findings(), 1):
        findings.append(finding := verification.builder.finding(target, found))
        if repro:
            progress("Writing the reproducers")
            finding.reproducer = write_reproducer(verification.conversions, found, finding, repro, number)
    return findings


def _environment(conversions: Conversions) -> dict[str, str]:
    versions = {"opblame": __version__, "python": platform.python_version()}
    versions |= conversions.space.versions()
    machine = {"machine": f"{platform.system()} {platform.machine()}", "cpus": str(os.cpu_count())}
    return versions | (conversions.program.versions if conversions.program else {}) | machine
