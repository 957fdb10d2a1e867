"""Verifies, rewrites what is wrong, verifies the result against the model, and repeats until that passes."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx

from opblame.converters.process.parent import Confine
from opblame.converters.specs import declared
from opblame.verifier.execution import targets
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.fixing import files
from opblame.verifier.fixing.candidates import Candidate, Candidates, Trial
from opblame.verifier.fixing.declaring import redeclare
from opblame.verifier.fixing.reexporting import Reexporting
from opblame.verifier.fixing.restoring import WIDEST, Restoring, rewire
from opblame.verifier.fixing.rewriting import History, Rewriting
from opblame.verifier.fixing.rounds import Round
from opblame.verifier.fixing.tuning import Tuning
from opblame.verifier.fixing.unbaking import Unbaking, is_baked
from opblame.verifier.fixing.unseen import is_only_unreached, varied, verdict_of, were_unfit
from opblame.verifier.graph import floats
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.given import Given
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.fix import Attempt, Change, Fix
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.report import Report, Verdict
from opblame.verifier.sources.conversion import Conversion, pair_converted
from opblame.verifier.sources.conversions import Conversions, check_calibration, export, make_conversions
from opblame.verifier.sources.formats import model_format
from opblame.verifier.stages.eager import Module
from opblame.verifier.stages.stage import Progress

MOST_ROUNDS = 16
MOST_PROBINGS = 3
MOST_REACHING = 24
"""Samples. With more they are a data set, whose metrics generated ones would spoil."""
FULL_PRECISIONS = ("fp32", "tf32")


@dataclass(frozen=True)
class Ending:
    verdict: Verdict
    round: Round
    """The one that shows it."""
    unseen: Round | None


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
    check_calibration(options.precision, inputs)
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
    graphs = [given.deployment.graph] if given.deployment else []
    has_bf16 = options.precision == "bf16" or any(floats.HALVES["bf16"] in graph.dtypes for graph in graphs)
    if has_bf16 and (name := next((name for name in chosen if declared(name).lacks_bf16), "")):
        raise InputError(f"{name} lacks bfloat16 kernels, so the result would not load there. Give another --target.")
    file = converted or (model if given.model.is_onnx else None)
    candidates = Candidates(given, model, output, chosen, progress, module, Candidate(given, file))
    fix = Fixer(candidates, options, inputs).run()
    fix.seconds = round(time.monotonic() - started, 2)
    return fix


class Fixer:
    def __init__(self, candidates: Candidates, options: Options, inputs: Given) -> None:
        self.candidates, self.given, self.space = candidates, candidates.given, candidates.space
        self.progress, self.lowers = candidates.progress, options.precision not in FULL_PRECISIONS
        self.options = options.model_copy(update={"precision": "fp32", "keep_fp32": []} if self.lowers else {})
        self.tuning = Tuning(candidates, options, inputs, lambda: self._sound_export)
        self.trials = [Trial(self.options, inputs)]
        self.notes: list[str] = []
        self._hopeless: dict[tuple[str, ...], list[Attempt]] = {}
        self._restored = Counter[str]()
        self._harmful: History = {}
        self._before: Report | None = None

    def run(self) -> Fix:
        self._before = self._lower() if self.lowers else None
        ending = self._repair()
        for _ in range(MOST_PROBINGS):
            if ending.verdict != "pass" or not (better := self._heed_probes(ending)):
                break
            ending = better
        verdict, after, unseen = ending.verdict, ending.round.report, ending.unseen
        attempts = [*self._hopeless.values(), *(self._reexporting.attempts.values() if self.given.program else ())]
        blamed = {path for finding in after.findings for path in (*finding.paths, *finding.onnx_nodes)}
        if verdict != "pass" and (output := self.candidates.output).exists():
            self.notes.append(f"{output} is from an earlier run, and was left as it is.")
        return Fix(
            verdict=verdict,
            files=list(map(str, self.candidates.write(verdict == "pass"))),
            changes=_net(self.candidates.current.changes),
            attempts=[each for tried in attempts for each in tried if verdict != "pass" and blamed & set(each.nodes)],
            before=self._before,
            after=after,
            unseen=unseen.report if unseen else None,
            notes=self.notes,
        )

    def _repair(self) -> Ending:
        for number in range(MOST_ROUNDS + 1):
            rounds = self._check_all()
            self._before = self._before or (None if self.lowers else rounds[0].report)
            last, unseen = rounds[-1], None
            if not last.errors and is_only_unreached(rounds[0].report):
                last = rounds[0] = self._reach_further(rounds[0])
            if not last.errors and rounds[0].report.verdict == "pass":
                last = unseen = self._check_unseen(rounds[0])
            if not last.errors or number == MOST_ROUNDS or not self._mend(last):
                break
        verdict = verdict_of(unseen) if unseen else "fail" if last.errors else rounds[0].report.verdict
        return Ending(verdict, last if last.errors or verdict != rounds[0].report.verdict else rounds[0], unseen)

    def _reach_further(self, seen: Round) -> Round:
        """Adds generated inputs to given ones that leave a branch or an output untried. Only where that settles it."""
        first = self.trials[0]
        if not first.inputs or first.options.require or self.candidates.current.is_lossy:
            return seen
        self.progress("Generating inputs for what the given ones do not reach")
        conversions = self.candidates.current.conversions
        generated = self.candidates.check(conversions, Trial(first.options, on_targets=False))
        usable = [each for each in (*seen.usable, *generated.usable) if each.step <= 1]
        wider = replace(first, inputs=usable)
        if (
            len(usable) > MOST_REACHING
            or (round := self.candidates.check(conversions, wider)).report.verdict == "incomplete"
        ):
            return seen
        self.trials[0] = wider
        self.notes.append("The given inputs leave a part of the model untried, so generated ones were added to them.")
        return round

    def _heed_probes(self, ending: Ending) -> Ending | None:
        """Takes the probes that gave a warning as inputs. None where it stays a warning, with nothing changed."""
        everywhere, rounds = self.options.edges, [ending.round, *([ending.unseen] if ending.unseen else [])]
        probes = {each.name: each for round in rounds for each in round.telling_probes(everywhere)}
        if not (probes and (everywhere or self.given.converted)):
            return None
        candidate, trials = self.candidates.current, self.trials
        options = self.options.model_copy(update={"require": [], "shapes": {}, "edges": False, "steps": 1})
        self.trials = [*trials, trial := Trial(options, list(probes.values()), everywhere)]
        with suppress(InputError):  # A probe may lie outside the declared sizes.
            round = self.candidates.check(candidate.conversions, trial)
            if round.errors and self._mend(round) and (better := self._repair()).verdict == "pass":
                return better
        self.candidates.current, self.trials = candidate, trials
        return None

    def _check_unseen(self, seen: Round) -> Round:
        """A bound on a metric is about the user's data as a whole, and has been checked on that."""
        candidates, seed = self.candidates, self.options.seed + len(self.trials)
        candidates.save_export()
        self.progress("Checking inputs that the search has not seen")

        def check(inputs: Sequence[Sample]) -> tuple[Trial, Round]:
            update = {"seed": seed, "require": [], "shapes": {} if inputs else self.options.shapes}
            trial = Trial(self.options.model_copy(update=update), inputs)
            return trial, candidates.check(candidates.current.conversions, trial)

        held, self.tuning.held_back = self.tuning.held_back, []
        if any(step.quantised for step in seen.conversions.steps):  # It is only meant for the range of its data.
            held = held or varied(seen.checked.samples, seed)
        trial, round = check(held or (self.tuning.generated(seed) if candidates.current.is_lossy else []))
        if not held and were_unfit(round) and (others := varied(seen.checked.samples, seed)):
            trial, round = check(others)
        self.trials.append(trial)
        return round

    def _lower(self) -> Report | None:
        """Mends the model in full precision, as far as no target is concerned, and then lowers it."""
        before = None
        for _ in range(MOST_ROUNDS if self.given.steps or self.given.program else 0):
            trial = replace(self.trials[0], options=self.options.model_copy(update={"require": []}), on_targets=False)
            round = self.candidates.check(self.candidates.current.conversions, trial)
            before = before or round.report
            if not ((round.conversion_errors or self._is_own_export) and self._mend_conversion(round)):
                break
        conversions = self.candidates.current.conversions
        if conversions.deployment and not conversions.has_holes and not self.tuning.start:
            self.tuning.search()
            self.notes += (
                [] if self.candidates.current.is_lossy else [f"No op was converted to {self.tuning.options.precision}."]
            )
        return before

    def _check_all(self) -> list[Round]:
        """Up to the first that has an error."""
        rounds = []
        for trial in self.trials:
            rounds.append(self.candidates.check(self.candidates.current.conversions, trial))
            if rounds[-1].errors:
                break
        return rounds

    def _mend(self, round: Round) -> bool:
        """False where nothing is left to try."""
        errors = round.conversion_errors
        if (errors or self._is_own_export) and (self._take_back(round) or self._mend_conversion(round)):
            return True
        if not round.conversions.deployment or round.conversions.has_holes:
            return False
        if self.candidates.current.is_lossy and self.tuning.search_again(round):
            return True
        draft, history = self.candidates.draft(), self.candidates.current.history | self._harmful
        changes = Rewriting(round, draft, history, self._hopeless, self.progress).run() or redeclare(round, draft)
        if any(change.kind == "file" for change in changes):
            self._hopeless.clear()
        return self.candidates.adopt(draft, changes, history)

    def _take_back(self, round: Round) -> bool:
        """Undoes the last rewrites if one of them turns out to change the whole model's results."""
        parent = self.candidates.current.parent
        last = self.candidates.current.changes[len(parent.changes) :] if parent else ()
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
            self.candidates.current = parent
        return bool(guilty)

    def _mend_conversion(self, round: Round) -> bool:
        conversions, errors = round.conversions, [each for each in round.conversion_errors if not each.requirement]
        if any(map(is_baked, errors)) and not conversions.has_holes and self._unbake(round):
            return True
        if self._is_own_export:
            if repair := self._reexporting.run(round) if errors or round.invalid else None:
                self.candidates.current = Candidate(self.given, None)
                self._hopeless.clear()
            return bool(repair and self.candidates.adopt(repair.model, repair.changes))
        if not conversions.converted:
            return False
        if (changes := rewire(conversions.steps[0], draft := self.candidates.draft())) and self.candidates.adopt(
            draft, changes
        ):
            return True
        if self.candidates.current.is_lossy and not self.tuning.start and self.tuning.search():
            return True
        return self._restore(round)

    @property
    def _is_own_export(self) -> bool:
        return bool(self.given.program) and not self.given.converted and not self.tuning.start

    def _unbake(self, round: Round) -> bool:
        """A model that runs at one size says nothing of others. The result, which equals it there, takes its place."""
        changes = Unbaking(round, draft := self.candidates.draft()).run()
        is_in_model = any(
            each.evidence and each.evidence.runner.graph is self.candidates.reference
            for each in round.conversion_errors
        )
        if changes and is_in_model:
            if self.given.converted:
                return False
            self.candidates.reference = self.candidates.load(self.candidates.save(draft))
            note = (
                f"{self.candidates.model.name} runs at one size only, so the result was compared with it at that size."
            )
            self.notes += [] if note in self.notes else [note]
        return self.candidates.adopt(draft, changes)

    def _restore(self, round: Round) -> bool:
        errors = [each for each in round.conversion_errors if not each.requirement]
        if (
            self.candidates.current.is_lossy
        ):  # To put back all that an output depends on would undo what the file is for.
            errors = [each for each in errors if each.nodes]
        keys = {path for each in errors for path in [node.path for node in each.nodes] or [""]}
        width = max((self._restored[key] for key in keys), default=0)
        self._restored.update(keys)
        if (
            not errors
            or width > (1 if self.candidates.current.is_lossy else WIDEST)
            or not round.samples_for(errors[0])
        ):
            return False
        conversion, own = (
            round.conversions.steps[0],
            {value.name: value.name for value in self.candidates.reference.inputs},
        )
        if not self.candidates.reference.is_onnx:
            if not self._sound_export:
                return False
            own, conversion = self._sound_export.inputs, pair_converted(self._sound_export.derived, round.graph, "", {})
        try:
            changes = Restoring(round, conversion, draft := self.candidates.draft()).run(errors, own, width)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            self.notes.append(f"The model's nodes could not be brought to the opset of the converted file: {error}")
            return False
        return self.candidates.adopt(draft, changes)

    @cached_property
    def _sound_export(self) -> Conversion | None:
        """Our own export of the program, mended if need be, from which to take nodes."""
        assert self.given.program
        conversions = Conversions(self.space, self.candidates.reference, self.given.program)
        conversions.add_export()
        round = self.candidates.check(conversions, replace(self.trials[0], on_targets=False))
        if (round.conversion_errors or round.invalid) and (repair := self._reexporting.run(round)):
            return self.candidates.conversions(self.candidates.save(repair.model)).steps[0]
        return None if conversions.has_holes else export(self.space, self.given.program)[0]

    @cached_property
    def _reexporting(self) -> Reexporting:
        assert self.given.program

        def check(model: onnx.ModelProto) -> Round:
            trial = self.trials[-1]
            probing = replace(trial, options=trial.options.model_copy(update={"edges": True}), on_targets=False)
            return self.candidates.check(self.candidates.conversions(self.candidates.save(model)), probing)

        return Reexporting(self.given.program, self.space.folder, check, self.progress)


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
