"""Verifies, rewrites what is wrong, verifies the result against the model, and repeats until that passes."""

import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import onnx

from opblame.converters.process.parent import Confine
from opblame.converters.specs import declared
from opblame.verifier.execution import targets
from opblame.verifier.execution.deployment import Deployment
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.fixing import files, precision
from opblame.verifier.fixing.declaring import redeclare
from opblame.verifier.fixing.reexporting import Reexporting
from opblame.verifier.fixing.restoring import WIDEST, Restoring, rewire
from opblame.verifier.fixing.rewriting import History, Rewriting
from opblame.verifier.fixing.rounds import Round
from opblame.verifier.fixing.task import Task
from opblame.verifier.fixing.unbaking import Unbaking, is_baked
from opblame.verifier.graph.onnx_files import external_paths
from opblame.verifier.graph.onnx_graph import load_graph
from opblame.verifier.graph.structure import Graph
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.given import Given, stream_inputs
from opblame.verifier.pipeline import verify_conversions
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.fix import Attempt, Change, Fix
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.reasons import Effect, Gap
from opblame.verifier.schema.report import Report, Verdict
from opblame.verifier.sources.conversion import Conversion, pair_converted
from opblame.verifier.sources.conversions import Conversions, add_converted, export, make_conversions
from opblame.verifier.sources.formats import model_format
from opblame.verifier.stages.eager import Module
from opblame.verifier.stages.sampling import choose_samples
from opblame.verifier.stages.stage import Progress
from opblame.verifier.stages.stepping import Stepping

MOST_ROUNDS = 16
FULL_PRECISIONS = ("fp32", "tf32")
MOST_TUNING = 342
"""Samples, of which the search for a precision gets 256."""
HELD_BACK = 4
"""Of a lossy model's samples, one in so many is kept from the search."""


def fix_files(
    model: Path,
    options: Options,
    output: Path,
    *,
    inputs: Given = (),
    converted: Path | None = None,
    progress: Progress | None = None,
    verbose: bool = False,
    confine: Confine | None = None,
    module: Module | None = None,
) -> Fix:
    """Writes `output` only if it passes, and otherwise any changes to a partial file. Raises InputError."""
    with Workspace(targets.runtime_settings(options), verbose, confine) as space:
        return fix_in(space, model, options, output, inputs, converted, progress, module)


def fix_in(
    space: Workspace,
    model: Path,
    options: Options,
    output: Path,
    inputs: Given = (),
    converted: Path | None = None,
    progress: Progress | None = None,
    module: Module | None = None,
) -> Fix:
    """As `fix_files`. Many ONNX models may share a workspace."""
    started, progress = time.monotonic(), progress or (lambda _: None)
    paths = [each for each in inputs if isinstance(each, Path)] if isinstance(inputs, list | tuple) else []
    files.check_destinations(files.destinations(output), [model, converted], paths)
    if options.keep_fp32 and options.precision in FULL_PRECISIONS:
        raise InputError("--keep-fp32 is for a lower --precision.")
    if options.precision == "int8" and not inputs:
        raise InputError("--precision int8 calibrates on your data. Give real samples as --inputs.")
    chosen = targets.choose(space, options, is_program=model_format(model) == "pt2")
    if name := next((name for name in chosen if declared(name).takes != "onnx"), ""):
        raise InputError(f"fix writes an ONNX file, which the target {name} does not take. Choose one that does.")
    progress(f"Loading {model.name}")
    given = make_conversions(
        space,
        model,
        converted,
        "fp32",
        toolchain=options.source_toolchain,
        inputs=inputs,
        shapes=options.shapes,
        fed=options.feed.values(),
        opset=options.opset,
    )
    file = converted or (model if given.model.is_onnx else None)
    fix = Fixer(given, model, file, output, chosen, options, inputs, progress, module).run()
    fix.seconds = round(time.monotonic() - started, 2)
    return fix


@dataclass(frozen=True)
class Trial:
    """Inputs on which the result must pass."""

    options: Options
    inputs: Given = ()


@dataclass(frozen=True)
class Candidate:
    conversions: Conversions
    file: Path | None
    """None for an export that has not been saved."""
    changes: tuple[Change, ...] = ()
    history: History = field(default_factory=dict)
    parent: "Candidate | None" = None


class Fixer:
    def __init__(
        self,
        given: Conversions,
        model: Path,
        file: Path | None,
        output: Path,
        chosen: list[str],
        options: Options,
        inputs: Given,
        progress: Progress,
        module: Module | None,
    ) -> None:
        self.given, self.space, self.model, self.output, self.chosen = given, given.space, model, output, chosen
        self.asked, self.inputs, self.progress, self.module = options, inputs, progress, module
        self.lowers = options.precision not in FULL_PRECISIONS
        self.options = options.model_copy(update={"precision": "fp32", "keep_fp32": []} if self.lowers else {})
        self.reference = given.model
        self.candidate = Candidate(given, file)
        self.trials = [Trial(self.options, inputs)]
        self.held_back: list[Sample] = []
        self.notes: list[str] = []
        self._hopeless: dict[tuple[str, ...], list[Attempt]] = {}
        self._restored = Counter[str]()
        self._harmful: History = {}
        self._lossy: Candidate | None = None
        """What the search for a precision began with."""

    def run(self) -> Fix:
        before = self._lower() if self.lowers else None
        unseen: Round | None = None
        for number in range(MOST_ROUNDS + 1):
            rounds = self._check_all()
            before = before or (None if self.lowers else rounds[0].report)
            last, unseen = rounds[-1], None
            if not last.errors and rounds[0].report.verdict == "pass":
                self._save_export()
                self.trials.append(self._unseen())
                self.progress("Checking inputs that the search has not seen")
                last = unseen = self._check(self.candidate.conversions, self.trials[-1])
            if not last.errors or number == MOST_ROUNDS or not self._mend(last):
                break
        verdict = _verdict_of_unseen(unseen.report) if unseen else last.report.verdict
        if verdict == "pass" and not unseen:
            verdict, last = rounds[0].report.verdict, rounds[0]
        after = rounds[0].report if verdict == "pass" else last.report
        attempts = [*self._hopeless.values(), *(self._reexporting.attempts.values() if self.given.program else ())]
        blamed = {path for finding in after.findings for path in (*finding.paths, *finding.onnx_nodes)}
        return Fix(
            verdict=verdict,
            files=list(map(str, self._write(verdict == "pass"))),
            changes=_net(self.candidate.changes),
            attempts=[each for tried in attempts for each in tried if verdict != "pass" and blamed & set(each.nodes)],
            before=before,
            after=after,
            unseen=unseen.report if unseen else None,
            notes=self.notes,
        )

    def _check_all(self) -> list[Round]:
        """Up to the first that has an error."""
        rounds = []
        for trial in self.trials:
            rounds.append(self._check(self.candidate.conversions, trial))
            if rounds[-1].errors:
                break
        return rounds

    def _check(self, conversions: Conversions, trial: Trial, chosen: list[str] | None = None) -> Round:
        return Round(
            verify_conversions(
                conversions,
                self.model,
                self.chosen if chosen is None else chosen,
                trial.options,
                inputs=trial.inputs,
                progress=self.progress,
                module=self.module,
                keep_samples=True,
            )
        )

    def _unseen(self) -> Trial:
        """A bound on a metric is about the user's data as a whole, and has been checked on that."""
        held, self.held_back = self.held_back, []
        shapes = {} if held else self.options.shapes
        update = {"seed": self.options.seed + len(self.trials), "require": [], "shapes": shapes}
        return Trial(self.options.model_copy(update=update), held)

    def _mend(self, round: Round) -> bool:
        """False where nothing is left to try."""
        errors = round.conversion_errors
        if (errors or self._is_own_export) and (self._take_back(round) or self._mend_conversion(round)):
            return True
        if not round.conversions.deployment or round.conversions.has_holes:
            return False
        if self._is_lossy(round) and self._search_again(round):
            return True
        draft, history = self._draft(), self.candidate.history | self._harmful
        changes = Rewriting(round, draft, history, self._hopeless, self.progress).run() or redeclare(round, draft)
        if any(change.kind == "file" for change in changes):
            self._hopeless.clear()
        return self._adopt(draft, changes, history)

    def _take_back(self, round: Round) -> bool:
        """Undoes the last rewrites if one of them turns out to change the whole model's results."""
        parent = self.candidate.parent
        last = self.candidate.changes[len(parent.changes) :] if parent else ()
        blamed = {node.name for finding in round.conversion_errors for node in finding.derived}
        guilty = [
            change
            for change in last
            if change.kind in ("op", "fusion") and blamed & {node.name for node in change.after}
        ]
        for change in guilty:
            for node in change.before:
                self._harmful[node.name] = (*self._harmful.get(node.name, ()), change.rewrites[0])
        if parent and guilty:
            self.candidate = parent
        return bool(guilty)

    def _mend_conversion(self, round: Round) -> bool:
        conversions, errors = round.conversions, [each for each in round.conversion_errors if not each.requirement]
        if any(map(is_baked, errors)) and not conversions.has_holes and self._unbake(round):
            return True
        if self._is_own_export:
            if repair := self._reexporting.run(round) if errors or round.invalid else None:
                self.candidate = Candidate(self.given, None)
                self._hopeless.clear()
            return bool(repair and self._adopt(repair.model, repair.changes))
        if not conversions.converted:
            return False
        if (changes := rewire(conversions.steps[0], draft := self._draft())) and self._adopt(draft, changes):
            return True
        if self._is_lossy(round) and not self._lossy and self._search_precision(round.graph):
            return True
        return self._restore(round)

    @property
    def _is_own_export(self) -> bool:
        return bool(self.given.program) and not self.given.converted and not self._lossy

    def _unbake(self, round: Round) -> bool:
        """A model that runs at one size says nothing of others. The result, which equals it there, takes its place."""
        changes = Unbaking(round, draft := self._draft()).run()
        is_in_model = any(
            each.evidence and each.evidence.runner.graph is self.reference for each in round.conversion_errors
        )
        if changes and is_in_model:
            if self.given.converted:
                return False
            self.reference = self._load(self._save(draft))
            self.notes.append(
                f"{self.model.name} runs at one size only, so the result was compared with it at that size."
            )
        return self._adopt(draft, changes)

    def _restore(self, round: Round) -> bool:
        errors = [each for each in round.conversion_errors if not each.requirement]
        if self._is_lossy(round):  # To put back all that an output depends on would undo what the file is for.
            errors = [each for each in errors if each.nodes]
        keys = {path for each in errors for path in [node.path for node in each.nodes] or [""]}
        width = max((self._restored[key] for key in keys), default=0)
        self._restored.update(keys)
        if not errors or width > (1 if self._is_lossy(round) else WIDEST) or not round.samples_for(errors[0]):
            return False
        conversion, own = round.conversions.steps[0], {value.name: value.name for value in self.reference.inputs}
        if not self.reference.is_onnx:
            if not self._sound_export:
                return False
            own, conversion = self._sound_export.inputs, pair_converted(self._sound_export.derived, round.graph, "", {})
        try:
            changes = Restoring(round, conversion, draft := self._draft()).run(errors, own, width)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            self.notes.append(f"The model's nodes could not be brought to the opset of the converted file: {error}")
            return False
        return self._adopt(draft, changes)

    @cached_property
    def _sound_export(self) -> Conversion | None:
        """Our own export of the program, mended if need be, from which to take nodes."""
        assert self.given.program
        conversions = Conversions(self.space, self.reference, self.given.program)
        conversions.add_export()
        round = self._check(conversions, self.trials[0], chosen=[])
        if (round.conversion_errors or round.invalid) and (repair := self._reexporting.run(round)):
            return self._conversions(self._save(repair.model)).steps[0]
        return None if conversions.has_holes else export(self.space, self.given.program)[0]

    @cached_property
    def _reexporting(self) -> Reexporting:
        assert self.given.program

        def check(model: onnx.ModelProto) -> Round:
            trial = self.trials[-1]
            probing = replace(trial, options=trial.options.model_copy(update={"edges": True}))
            return self._check(self._conversions(self._save(model)), probing, chosen=[])

        return Reexporting(self.given.program, self.space.folder, check, self.progress)

    def _is_lossy(self, round: Round) -> bool:
        return any(step.rounded or step.quantised for step in round.conversions.steps)

    def _lower(self) -> Report | None:
        """Mends the model in full precision, as far as no target is concerned, and then lowers it."""
        before = None
        for _ in range(MOST_ROUNDS if self.given.steps or self.given.program else 0):
            trial = replace(self.trials[0], options=self.options.model_copy(update={"require": []}))
            round = self._check(self.candidate.conversions, trial, chosen=[])
            before = before or round.report
            if not (round.conversion_errors and self._mend_conversion(round)):
                break
        conversions = self.candidate.conversions
        if conversions.deployment and not conversions.has_holes and not self._lossy:
            is_lossy = any(step.rounded or step.quantised for step in conversions.steps)
            if not self._search_precision(conversions.deployment.graph if is_lossy else None):
                self.notes.append(f"No op was converted to {self.asked.precision}.")
        return before

    def _search_again(self, round: Round) -> bool:
        """Once for a user's lossy file, and once more if with the samples that were held back it misses a bound."""
        if not self._lossy:
            return self._search_precision(round.graph)
        if not (self.held_back and any(finding.requirement for _, finding in round.errors)):
            return False
        self.candidate, self.held_back = self._lossy, []
        conversions = self.candidate.conversions
        is_lossy = any(step.rounded or step.quantised for step in conversions.steps)
        return self._search_precision(conversions.steps[-1].derived if is_lossy else None, holds_back=False)

    def _search_precision(self, lossy: Graph | None, holds_back: bool = True) -> bool:
        """`lossy` is the user's own quantised or half-precision graph."""
        conversions, self._lossy = self.candidate.conversions, self.candidate
        assert conversions.deployment
        stepping = Stepping.of(conversions, self.options, bool(self.inputs))
        given = (
            list(islice(stream_inputs(self.inputs, conversions.inputs, []), MOST_TUNING))
            if stepping.steps == 1 and not stepping.decoder and self.inputs
            else self.inputs
        )
        samples = choose_samples(conversions, given, self.options, stepping, [], self.module, [], conversions.inputs)[0]
        del samples[MOST_TUNING:]
        if self.inputs and holds_back and len(samples) >= HELD_BACK:
            self.held_back = samples[HELD_BACK - 1 :: HELD_BACK]
            del samples[HELD_BACK - 1 :: HELD_BACK]
        feeds = [conversions.feeds(self.space.store(sample.arrays)) for sample in samples]
        source = self.reference if lossy else conversions.deployment.graph
        own = [each[source] for each in feeds]
        if not source.is_onnx:
            if not (made := self._sound_export):
                return False
            source, own = made.derived, [{name: each[twin] for name, twin in made.inputs.items()} for each in own]
        theirs = [each[lossy] for each in feeds] if lossy else []
        repair = precision.search(
            Task(self.space, self.asked, self.chosen, source, lossy, own, theirs, self.progress, not self.inputs)
        )
        if repair:
            files.keep_metadata(repair.model, self._draft())
        return bool(repair and self._adopt(repair.model, repair.changes))

    def _draft(self) -> onnx.ModelProto:
        deployment = self.candidate.conversions.deployment
        assert deployment
        assert deployment.graph.path
        return files.open_draft(deployment.graph.path, self.space.folder)

    def _save(self, draft: onnx.ModelProto, name: str = "") -> Path:
        path = Path(tempfile.mkdtemp(dir=self.space.folder)) / (name or self.output.name)
        return files.save(draft, self.space.folder, path)[0]

    def _load(self, file: Path) -> Graph:
        return load_graph(file, self.space.folder, lambda _: [value.name for value in self.reference.inputs])

    def _conversions(self, file: Path) -> Conversions:
        program = self.given.program
        conversions = Conversions(self.space, self.reference, program, notes=list(program.notes if program else ()))
        conversions.deployment = None if program else Deployment(self.reference)
        add_converted(conversions, self._load(file), file.name)
        return conversions

    def _adopt(self, draft: onnx.ModelProto, changes: list[Change], history: History | None = None) -> bool:
        if changes:
            parent, file = self.candidate, self._save(draft)
            self.candidate = Candidate(
                self._conversions(file), file, (*parent.changes, *changes), history or parent.history, parent
            )
        return bool(changes)

    def _save_export(self) -> None:
        """So that the last check is of the very file that is written."""
        file = self.candidate.file
        if not file or (not self.candidate.changes and external_paths(file)):
            file = self._save(self._draft())
            self.candidate = replace(self.candidate, conversions=self._conversions(file), file=file)

    def _write(self, passed: bool) -> list[Path]:
        if not passed and self.output.exists():
            self.notes.append(f"{self.output} is from an earlier run, and was left as it is.")
        if not (passed or self.candidate.changes):
            return []
        file = self.candidate.file if passed else self._save(self._draft(), files.partial_file(self.output).name)
        assert file
        if not file.is_relative_to(self.space.folder):  # The user's own, which is healthy.
            file = Path(shutil.copyfile(file, Path(tempfile.mkdtemp(dir=self.space.folder)) / self.output.name))
        return files.publish([each for each in (file, files.data_file(file)) if each.exists()], self.output.parent)


def _verdict_of_unseen(report: Report) -> Verdict:
    """What they do not reach has been settled by the inputs before them. But they must give outputs to compare."""
    gaps = [Gap(gap.reason) for target in report.targets for gap in target.gaps]
    compared = {row.target for row in report.outputs} >= {target.name for target in report.targets}
    is_settled = report.verdict == "incomplete" and compared and all(gap.effect == Effect.OPEN for gap in gaps)
    return "pass" if is_settled else report.verdict


def _net(changes: Sequence[Change]) -> list[Change]:
    """Without a region that was put back again as part of a wider one."""
    return [
        change
        for at, change in enumerate(changes, 1)
        if not any(
            later.rewrites == change.rewrites == ["restore"] and set(later.nodes) >= set(change.nodes)
            for later in changes[at:]
        )
    ]
