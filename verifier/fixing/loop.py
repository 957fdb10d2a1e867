"""Verifies, rewrites what is wrong, verifies the result against the model, and repeats until that passes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from opblame.converters.process.parent import Confine
from opblame.converters.process.stopping import Stop, Stopped
from opblame.converters.specs import declared
from opblame.verifier.execution import targets
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.fixing import files
from opblame.verifier.fixing.candidates import Candidate, Candidates, Trial
from opblame.verifier.fixing.mending import Mender
from opblame.verifier.fixing.rounds import Round
from opblame.verifier.fixing.unseen import is_only_unreached, varied, verdict_of, were_unfit
from opblame.verifier.graph import floats
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.given import Given
from opblame.verifier.pipeline import unstarted
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.fix import Change, Fix
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.report import Report, Verdict
from opblame.verifier.sources.conversions import check_calibration, make_conversions
from opblame.verifier.sources.formats import model_format
from opblame.verifier.stages.eager import Module
from opblame.verifier.stages.stage import Progress
from opblame.verifier.stages.tracker import Tracker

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
    stop: Stop | None = None,
) -> Fix:
    """Writes `output` only if it passes, and otherwise any changes to a partial file. Raises InputError."""
    with Workspace(targets.runtime_settings(options), verbose, confine, Stop(options.time_limit, stop)) as space:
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
    progress = progress or (lambda _: None)
    paths = [each for each in inputs if isinstance(each, Path)] if isinstance(inputs, list | tuple) else []
    files.check_destinations(files.destinations(output), [model, converted], paths)
    if options.keep_fp32 and options.precision in FULL_PRECISIONS:
        raise InputError("--keep-fp32 is for a lower --precision.")
    check_calibration(options.precision, inputs)
    chosen = targets.choose(space, options, is_program=model_format(model) == "pt2")
    if name := next((name for name in chosen if declared(name).takes != "onnx"), ""):
        raise InputError(f"fix writes an ONNX file, which the target {name} does not take. Choose one that does.")
    progress(f"Loading {model.name}")
    tracker = Tracker(space.stop)
    unchecked = partial(unstarted, model, converted, chosen, options, tracker)
    try:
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
    except Stopped as stopped:
        report = unchecked(str(stopped))
        return Fix(verdict=report.verdict, after=report, seconds=report.seconds)
    graphs = [given.deployment.graph] if given.deployment else []
    has_bf16 = options.precision == "bf16" or any(floats.HALVES["bf16"] in graph.dtypes for graph in graphs)
    if has_bf16 and (name := next((name for name in chosen if declared(name).lacks_bf16), "")):
        raise InputError(f"{name} lacks bfloat16 kernels, so the result would not load there. Give another --target.")
    file = converted or (model if given.model.is_onnx else None)
    candidates = Candidates(given, model, output, chosen, progress, module, Candidate(given, file))
    fix = Fixer(candidates, options.model_copy(update={"time_limit": None}), inputs).run(unchecked)
    fix.seconds = tracker.seconds
    return fix


class Fixer:
    def __init__(self, candidates: Candidates, options: Options, inputs: Given) -> None:
        self.candidates, self.given = candidates, candidates.given
        self.progress, self.lowers = candidates.progress, options.precision not in FULL_PRECISIONS
        self.options = options.model_copy(update={"precision": "fp32", "keep_fp32": []} if self.lowers else {})
        self.trials = [Trial(self.options, inputs)]
        self.mender = Mender(candidates, options, inputs, self.trials)
        self.tuning, self.notes = self.mender.tuning, self.mender.notes
        self._before: Report | None = None

    def run(self, unchecked: Callable[[str], Report]) -> Fix:
        """`unchecked` makes the report of a file whose verification was stopped, for that cause, before it began."""
        verdict: Verdict
        try:
            ending = self._conclude()
            verdict, after = ending.verdict, ending.round.report
            unseen = ending.unseen.report if ending.unseen else None
        except Stopped as stopped:
            self.candidates.space.come_to_rest()
            after = self.candidates.failing_report() or unchecked(str(stopped)).model_copy(update={"timings": []})
            unseen = None
            verdict = after.verdict
            self.notes.append(f"The repair was stopped by {stopped}.")
        if verdict != "pass" and (output := self.candidates.output).exists():
            self.notes.append(f"{output} is from an earlier run, and was left as it is.")
        return Fix(
            verdict=verdict,
            files=list(map(str, self.candidates.write(verdict == "pass"))),
            changes=_net(self.candidates.current.changes),
            attempts=[] if verdict == "pass" else self.mender.attempts(after),
            before=self._before,
            after=after,
            unseen=unseen,
            notes=self.notes,
        )

    def _conclude(self) -> Ending:
        self._before = self._lower() if self.lowers else None
        ending = self._repair()
        for _ in range(MOST_PROBINGS):
            if ending.verdict != "pass" or not (better := self._heed_probes(ending)):
                break
            ending = better
        return ending

    def _repair(self) -> Ending:
        for number in range(MOST_ROUNDS + 1):
            rounds = self._check_all()
            self._before = self._before or (None if self.lowers else rounds[0].report)
            last, unseen = rounds[-1], None
            if not last.errors and is_only_unreached(rounds[0].report):
                last = rounds[0] = self._reach_further(rounds[0])
            if not last.errors and rounds[0].report.verdict == "pass":
                last = unseen = self._check_unseen(rounds[0])
            if not last.errors or number == MOST_ROUNDS or not self.mender.mend(last):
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
        candidate, count = self.candidates.current, len(self.trials)
        options = self.options.model_copy(update={"require": [], "shapes": {}, "edges": False, "steps": 1})
        self.trials.append(trial := Trial(options, list(probes.values()), everywhere))
        with suppress(InputError):  # A probe may lie outside the declared sizes.
            round = self.candidates.check(candidate.conversions, trial)
            if round.errors and self.mender.mend(round) and (better := self._repair()).verdict == "pass":
                return better
        self.candidates.current = candidate
        del self.trials[count:]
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
            if not ((round.conversion_errors or self.mender.is_own_export) and self.mender.mend_conversion(round)):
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
