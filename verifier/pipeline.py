"""One run, from files to a report."""

import os
import platform
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from opblame import __version__
from opblame.converters.process.launching import Spares
from opblame.converters.process.parent import Child, Confine
from opblame.converters.process.stopping import Stop, Stopped
from opblame.converters.specs import USER_ENGINE, declared
from opblame.verifier.execution import targets
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.structure import with_inner
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.given import Given
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.progress import Watcher
from opblame.verifier.schema.reasons import Caveat, Gap, Reason
from opblame.verifier.schema.report import ONNX, ModelInfo, NotChecked, Report, TargetResult
from opblame.verifier.schema.upgrades import upgrades
from opblame.verifier.sources.conversions import Conversions, make_conversions
from opblame.verifier.sources.formats import model_format
from opblame.verifier.stages.eager import Module
from opblame.verifier.stages.engine_stage import check_file
from opblame.verifier.stages.ranges import Ranges
from opblame.verifier.stages.schedule import GRACE_SECONDS, Schedule
from opblame.verifier.stages.stage import Progress
from opblame.verifier.stages.stepping import Stepping
from opblame.verifier.stages.target_runs import build_early
from opblame.verifier.stages.tracker import Tracker
from opblame.verifier.stages.verification import Verification

STOPPED = "The run was stopped by {}. What it had not checked by then is open."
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
    watcher: Watcher | None = None,
    stop: Stop | None = None,
    spares: Spares | None = None,
    verbose: bool = False,
    confine: Confine | None = None,
    module: Module | None = None,
) -> Report:
    """Raises InputError. `confine` wraps the command of a child that loads a format able to run code.

    `module` runs the nn.Module that `model` was exported from. `engine` is one that the user has built of the
    model, to be run against it. `save_engine` is where to keep the one that this run builds.
    `progress` is told of each stage. At `stop`, as at the time limit, the report holds what was found until then.
    """
    tracker = Tracker(Stop(options.time_limit, stop), progress, watcher)
    kind = model_format(model)
    if engine:
        check_file(engine)
    chosen = [*options.targets, USER_ENGINE] if engine else options.required_targets
    with Workspace(targets.runtime_settings(options), verbose, confine, tracker.stop, spares) as space:
        try:
            chosen = targets.choose(space, options, is_program=kind == "pt2", has_engine=bool(engine))
            to_onnx = bool(engine) or any(declared(name).takes == "onnx" for name in chosen)
            loading = "Loading and exporting" if to_onnx and kind != "onnx" else "Loading"
            tracker.enter("load", text=f"{loading} {model.name}")
            needed = [*(name for name in chosen if not declared(name).eager), *REFERENCES[: 2 if to_onnx else 0]]
            _wake(space, needed, in_turn=kind != "onnx")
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
                partial(build_early, space, chosen),
            )
            return verify_conversions(
                conversions,
                model,
                chosen,
                options,
                inputs=inputs,
                repro=repro,
                engine=engine,
                save_engine=save_engine,
                tracker=tracker,
                module=module,
            ).report
        except Stopped as stopped:
            asked = dict.fromkeys([*chosen, *([USER_ENGINE] if engine else [])])
            return unstarted(model, converted, list(asked), options, tracker, str(stopped))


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
    tracker: Tracker | None = None,
    module: Module | None = None,
    keep_samples: bool = False,
) -> Checked:
    """All that follows loading. It may be called many times in one workspace, and with no target.

    Where the workspace's stop comes, the report says so. Stopped is raised only if no check had begun by then.
    """
    space = conversions.space
    tracker = tracker or Tracker(space.stop, progress)
    _wake(space, REFERENCES[:2] if conversions.deployment else [])
    stepping = Stepping.of(conversions, options, bool(inputs))
    verification = Verification(conversions, chosen, options, tracker, module, engine)
    ranges = Ranges(verification, stepping, model.name, saves=bool(save_engine))
    schedule, cause = Schedule(verification, stepping, ranges, module, keep_samples), ""
    try:
        schedule.run(inputs)
    except Stopped as stopped:
        space.come_to_rest()
        schedule.cut_short(cause := str(stopped))
    with space.stop.grace(GRACE_SECONDS):
        tracker.announce()
        report = _report(schedule, model, cause, save_engine)
        if repro and report.findings:
            _write_reproducers(verification, report, repro)
    report.timings, report.seconds = tracker.timings(), tracker.seconds
    return Checked(report, verification, schedule.kept)


def _report(schedule: Schedule, model: Path, cause: str, save_engine: Path | None) -> Report:
    verification, stepping, free_running = schedule.verification, schedule.stepping, schedule.free_running
    conversions, builder, options = verification.conversions, verification.builder, verification.options
    with suppress(Stopped):
        verification.tracker.enter("report")
    verification.finish()
    for stage in builder.stages:
        stage.obligations.obstacles += stepping.obstacles
    results = [builder.result(name) for name in builder.targets]
    verdict = builder.verdict()
    for result in results:
        result.version = conversions.space.version_of(result.name)
        result.notes += free_running.notes(result.name) if free_running else []
    notes = [*schedule.notes, *stepping.notes, *schedule.ranges.notes]
    if stepping.decoder and stepping.decoder.caches and stepping.steps == 1 and verdict == "incomplete" and not cause:
        notes.append(STEPS_NOTE)
    if save_engine:
        notes.append((_may_keep_engine(results) and schedule.ranges.keep_engine(save_engine)) or NOT_SAVED)
    report = Report(
        verdict=verdict,
        findings=[builder.finding(target, found) for target, found in builder.findings()],
        model=ModelInfo(
            name=model.name,
            format=model_format(model),
            nodes=sum(1 for _ in with_inner(conversions.model.nodes)),
            converted=conversions.converted,
        ),
        precision=options.precision,
        caution=conversions.caution,
        stopped=cause and STOPPED.format(cause),
        targets=results,
        ops=[row for name in builder.targets for row in builder.rows(name)],
        outputs=[output for name in builder.targets for output in builder.outputs(name)],
        metrics=verification.measuring.rows(),
        samples=schedule.rows,
        generations=free_running.results if free_running else [],
        seed=options.seed,
        notes=notes,
        environment=_environment(conversions),
    )
    report.notes += [PROBE_NOTE] if any(finding.caveat == Caveat.PROBE for finding in report.findings) else []
    report.upgrades = upgrades(report)
    return report


def unstarted(
    model: Path, converted: Path | None, chosen: Sequence[str], options: Options, tracker: Tracker, cause: str
) -> Report:
    """Of a run that was stopped while the model was loaded."""
    gap = NotChecked(reason=Reason.STOPPED, message=str(Gap(Reason.STOPPED, cause)))
    return Report(
        verdict="incomplete",
        findings=[],
        model=ModelInfo(
            name=model.name, format=model_format(model), nodes=0, converted=converted.name if converted else ""
        ),
        precision=options.precision,
        stopped=STOPPED.format(cause),
        targets=[
            TargetResult(name=name, verdict="incomplete", not_checked=[gap.message], gaps=[gap]) for name in chosen
        ],
        seed=options.seed,
        environment={"opblame": __version__},
        timings=tracker.timings(),
        seconds=tracker.seconds,
    )


def _may_keep_engine(results: Sequence[TargetResult]) -> bool:
    """An engine that is right for a wrong export is no engine of the user's model."""
    builders = [result for result in results if declared(result.name).builds_engine]
    stages = [*builders[:1], *(result for result in results if result.name == ONNX)]
    return all(result.verdict == "pass" for result in stages)


def _wake(space: Workspace, names: Sequence[str], in_turn: bool = False) -> None:
    """`in_turn` leaves the other cores to a framework, which takes longer to start than all of these."""

    def wake(children: Sequence[Child]) -> None:
        for child in children:
            child.describe()

    children = list(map(space.child_of, names))
    for some in [children] if in_turn else [[child] for child in children]:
        space.start(partial(wake, some))


def _write_reproducers(verification: Verification, report: Report, repro: Path) -> None:
    from opblame.verifier.repro.reproducers import write_reproducer  # Few runs need it, and its templates.

    pairs = zip(verification.builder.findings(), report.findings, strict=True)
    for number, ((_, found), finding) in enumerate(pairs, 1):
        try:
            verification.tracker.enter("reproducers")
            finding.reproducer = write_reproducer(verification.conversions, found, finding, repro, number)
        except Stopped as stopped:
            for folder in repro.glob(f"{number}-{finding.target}-*"):  # It may hold weights, and not say so yet.
                shutil.rmtree(folder, ignore_errors=True)
            left = len(report.findings) - number + 1
            report.notes.append(f"For {left} of the findings, {stopped} left no time to write a reproducer.")
            return


def _environment(conversions: Conversions) -> dict[str, str]:
    versions = {"opblame": __version__, "python": platform.python_version()}
    versions |= conversions.space.versions()
    machine = {"machine": f"{platform.system()} {platform.machine()}", "cpus": str(os.cpu_count())}
    return versions | (conversions.program.versions if conversions.program else {}) | machine
