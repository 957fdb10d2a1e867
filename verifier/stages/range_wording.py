"""What a report says of a range of shapes: its faults, and what was covered."""

from dataclasses import replace
from pathlib import Path

from opblame.verifier.blame.ranges import Fault
from opblame.verifier.execution.deployment import End, Profile
from opblame.verifier.graph.structure import Piece
from opblame.verifier.inputs.ranges import Range, describe
from opblame.verifier.results.findings import Evidence, Finding, Variant
from opblame.verifier.schema import trtexec
from opblame.verifier.schema.reasons import Caveat
from opblame.verifier.schema.report import Build
from opblame.verifier.stages.range_stage import OURS, RangeStage

WORDS: dict[End, str] = {"min": "minimum", "opt": "optimum", "max": "maximum"}
NAMES_SHOWN = 3


def finding_of(stage: RangeStage, fault: Fault, is_declared: bool) -> Finding:
    trouble, inputs, title = fault.trouble, stage.runner.graph.inputs, stage.runner.title
    failure, profile = trouble.failure, trouble.profile
    finding = Finding.of("convert", fault.nodes, failure, title)
    if trouble.end:
        where = describe(inputs, profile.only(profile.ends[trouble.end]))
        reason = finding.message.partition(": ")[2] or finding.message
        reason = reason.removeprefix(f"{fault.nodes[0].name}: ") if fault.nodes else reason
        message = f"{title} builds the range, but can't run its {WORDS[trouble.end]}, {where}: {reason}"
    elif profile.is_single:
        message = f"It builds for one size, but here the data decides the size. {finding.message}"
    else:
        message = f"It builds for one shape, but not for {describe(inputs, profile)}. {finding.message}"
    finding.message, finding.variant = message, Variant(dynamic=True)
    if better := fault.would_build:
        flags = [f"--{end}-shapes {trtexec.write_shapes(better.ends[end])[0]}" for end in ("min", "max")]
        spelled = " ".join(flags) if len(better.opt) <= NAMES_SHOWN else ""
        finding.advice = f"It builds for {describe(inputs, better)}{f' ({spelled})' if spelled else ''}."
    if not is_declared:
        finding.caveat, finding.advice = Caveat.RANGE, f"{finding.advice} {OURS}.".strip()
    if not stage.is_refused and stage.first:
        showing = stage.deployed.using(profile=replace(profile, opt=profile.ends[trouble.end or "opt"]))
        finding.evidence = Evidence(showing, Piece((), ()), stage.first, {}, {}, untouched=True)
    return finding


def report(stage: RangeStage, chosen: Range, file: str) -> None:
    """`file` is the graph's, or empty where the engine is the user's."""
    results, is_built = stage.results, bool(stage.profile) and not stage.is_refused
    profile = (stage.profile if file else None) or chosen.covered
    low, opt, high = ({name: list(shape) for name, shape in end.items()} for end in profile.ends.values())
    build = Build(min_shapes=low, opt_shapes=opt, max_shapes=high, declared=chosen.declared == profile)
    build.run_at = [end for end, sizes in profile.ends.items() if is_built and stage.has_run(sizes, or_probed=True)]
    results.profiles.append(build)
    if covered := describe(stage.runner.graph.inputs, profile):
        note = f"Range ({_origin(chosen, profile)})" if file else f"Profile {stage.preferred}"
        note += f": {covered}."
        if not is_built:
            note += " No engine was built for it."
        elif unrun := [word for end, word in WORDS.items() if end not in build.run_at]:
            note += f" It was not run at its {' or '.join(unrun)}."
        results.notes.append(note)
    if file:
        build.flags = _flags(stage)
        build.command = trtexec.command(file, profile.ends.items(), build.flags)
        results.notes += [] if stage.is_refused else [f"The same build: {build.command}"]
    if outside := list(stage.outside):
        more = f" and {len(outside) - NAMES_SHOWN} more" if len(outside) > NAMES_SHOWN else ""
        results.notes.append(f"Outside the range, and so not run: {', '.join(outside[:NAMES_SHOWN])}{more}.")


def _origin(chosen: Range, profile: Profile) -> str:
    if not chosen.declared:
        return "from the samples"
    return "as declared" if chosen.declared == profile else "in part from the samples"


def _flags(stage: RangeStage) -> list[str]:
    settings, plugins = stage.deployed.settings, stage.runner.space.settings.get("plugins", ())
    flags = [] if settings.weakly_typed else ["--stronglyTyped"]
    flags += [] if settings.tf32 else ["--noTF32"]
    return flags + [f"--staticPlugins={Path(path).name}" for path in plugins]
