"""One run, from files to a report."""

import os
import platform
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from opblame import __version__
from opblame.converters.process.parent import Confine
from opblame.converters.process.tensors import type_name
from opblame.verifier.execution import targets
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.inputs import Sample, generate, probes, read_inputs
from opblame.verifier.judging.references import JUDGES
from opblame.verifier.repro.reproducers import write_reproducer
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import PROGRAM_TARGETS, Options, base_of
from opblame.verifier.schema.report import ONNX, Finding, ModelInfo, Report, TargetResult, Verdict
from opblame.verifier.schema.report import Sample as SampleRow
from opblame.verifier.schema.upgrades import upgrades
from opblame.verifier.sources.conversions import Chain, build_chain
from opblame.verifier.sources.formats import model_format
from opblame.verifier.stages import screening
from opblame.verifier.stages.graph_stages import Progress
from opblame.verifier.verification import Verification

Inputs = Sequence[Path | Mapping[str, Any] | Sequence[Any]]

PROBE_NOTE = (
    "What only a probe shows is a warning. If your data holds such values, give them as --inputs to fail on it."
)


def verify_files(
    model: Path,
    options: Options,
    *,
    inputs: Inputs = (),
    converted: Path | None = None,
    repro: Path | None = None,
    engine: Path | None = None,
    progress: Progress | None = None,
    verbose: bool = False,
    confine: Confine | None = None,
) -> Report:
    """Raises InputError. `confine` wraps the command of a child that loads a format able to run code."""
    started = time.monotonic()
    progress = progress or (lambda _: None)
    kind = model_format(model)
    with Workspace(targets.runtime_settings(options), verbose, confine) as space:
        chosen = targets.choose(space, options, is_program=kind == "pt2")
        _wake(space, [name for name in chosen if name != "torch-cuda"])
        export = any(base_of(name) not in PROGRAM_TARGETS for name in chosen)
        progress(f"{'Loading and exporting' if export and kind != 'onnx' else 'Loading'} {model.name}")
        chain = build_chain(
            space, model, converted, options.precision, export, options.source_toolchain, inputs, options.shapes
        )
        _wake(space, JUDGES[:2] if chain.deployed else [])
        notes = list(chain.notes)
        draws = _draws(chain, inputs, options, notes)
        verification = Verification(chain, chosen, options, progress)
        verification.engine = saved = engine and space.folder / "model.engine"
        samples = []
        for draw in draws:
            tensors = {name: f"{type_name(a.dtype)}[{','.join(map(str, a.shape))}]" for name, a in draw.arrays.items()}
            samples.append(
                SampleRow(name=draw.name, origin=draw.origin, tensors=tensors, rejected=verification.check(draw))
            )

        ledger = verification.ledger
        verification.finish()
        results = [ledger.result(book) for book in ledger.books.values()]
        for result in results:
            result.version = space.version_of(result.name)
        if engine and saved:
            if saved.exists() and _first_engine_passed(results):
                engine.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(saved, engine)
                notes.append(f"The saved engine was built for the shapes of {samples[0].name}.")
            else:
                notes.append("No engine was saved: that takes a pass on the target tensorrt.")
        verdicts: list[Verdict] = ["fail", "incomplete", "pass"]
        report = Report(
            verdict=min((result.verdict for result in results), key=verdicts.index),
            findings=_findings(verification, repro, progress),
            model=ModelInfo(
                name=model.name,
                format=kind,
                nodes=len(chain.model.nodes),
                converted=converted.name if converted else "",
            ),
            precision=options.precision,
            targets=results,
            ops=[row for book in ledger.books.values() for row in ledger.rows(book)],
            outputs=[output for book in ledger.books.values() for output in book.outputs.values()],
            samples=samples,
            seed=options.seed,
            notes=[*notes, *verification.untaken_branches()],
            environment=_environment(chain),
            seconds=round(time.monotonic() - started, 2),
        )
        probed = {sample.name for sample in samples if sample.origin == "probe"}
        report.notes += [PROBE_NOTE] if any(finding.sample in probed for finding in report.findings) else []
        report.upgrades = upgrades(report)
        return report


def _first_engine_passed(results: Sequence[TargetResult]) -> bool:
    return [result.verdict for result in results if base_of(result.name) == "tensorrt"][:1] == ["pass"]


def _wake(space: Workspace, runtimes: Sequence[str]) -> None:
    for name in runtimes:
        child = space.program_child(name) if base_of(name) in PROGRAM_TARGETS else space.runtime(name).child
        space.start(child.describe)


def _draws(chain: Chain, inputs: Inputs, options: Options, notes: list[str]) -> Iterator[Sample]:
    """The user's files are read at once, so that a bad one is refused before any work. Probes are made as needed."""
    space, takes = chain.space, chain.inputs
    hints = chain.as_onnx
    try:
        draws = read_inputs(inputs, takes, notes) if inputs else []
    except InputError:
        read_inputs(inputs, chain.model.inputs, notes)
        fixed = "; ".join(value.describe() for value in takes)
        raise InputError(
            f"The inputs fit the model, but the converted file has fixed its sizes: it takes {fixed}."
        ) from None
    probing = not draws or options.edges
    space.reuse_builds = probing or len(draws) > 1
    if not draws or options.shapes:
        example = chain.program.example if chain.program else None
        draws += generate(
            takes, hints, space.folder, options, lambda arrays: screening.rejection(chain, space.store(arrays)), example
        )

    def with_probes() -> Iterator[Sample]:
        yield from draws
        if probing:
            yield from probes(draws[0], takes, hints, space.folder, options)

    return with_probes()


def _findings(verification: Verification, repro: Path | None, progress: Progress) -> list[Finding]:
    ledger = verification.ledger
    faults = [(book, fault) for book in ledger.books.values() for fault in book.faults]
    # That references dispute what a node became is beside the point once that is known to be wrong.
    wrong = set(ledger.own(ledger.books[ONNX].blamed(errors_only=True) if ONNX in ledger.books else ()))
    faults = [
        (book, f)
        for book, f in faults
        if not (f.topic.startswith("disputed") and wrong.issuperset(ledger.own(f.nodes)))
    ]
    faults.sort(key=lambda each: each[1].severity != "error")
    # Several nodes of a derived graph may stand for one of the user's.
    first = {(book.name, f.kind, ledger.own(f.nodes) or f.message): (book, f) for book, f in reversed(faults)}
    faults = [each for each in faults if any(each[1] is kept[1] for kept in first.values())]
    findings = [ledger.finding(book, fault) for book, fault in faults]
    for number, (finding, (_, fault)) in enumerate(zip(findings, faults, strict=True), 1):
        if repro:
            progress("Writing the reproducers")
            finding.reproducer = write_reproducer(verification.chain, fault, finding, repro, number)
    return findings


def _environment(chain: Chain) -> dict[str, str]:
    versions = {"opblame": __version__, "python": platform.python_version()}
    versions |= chain.space.versions()
    machine = {"machine": f"{platform.system()} {platform.machine()}", "cpus": str(os.cpu_count())}
    return versions | (chain.program.versions if chain.program else {}) | machine
