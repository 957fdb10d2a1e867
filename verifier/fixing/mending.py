"""Chooses how to mend what a verification has found, and makes the next candidate."""

from collections import Counter
from dataclasses import replace
from functools import cached_property

import onnx

from opblame.verifier.fixing.candidates import Candidate, Candidates, Trial
from opblame.verifier.fixing.declaring import redeclare
from opblame.verifier.fixing.reexporting import Reexporting
from opblame.verifier.fixing.restoring import WIDEST, Restoring, rewire
from opblame.verifier.fixing.rewriting import History, Rewriting
from opblame.verifier.fixing.rounds import Round
from opblame.verifier.fixing.tuning import Tuning
from opblame.verifier.fixing.unbaking import Unbaking, is_baked
from opblame.verifier.inputs.given import Given
from opblame.verifier.schema.fix import Attempt
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.report import Report
from opblame.verifier.sources.conversion import Conversion, pair_converted
from opblame.verifier.sources.conversions import Conversions, export


class Mender:
    def __init__(self, candidates: Candidates, options: Options, inputs: Given, trials: list[Trial]) -> None:
        """`trials` are the inputs so far, to which the caller adds."""
        self.candidates, self.given, self.space = candidates, candidates.given, candidates.space
        self.progress, self.trials = candidates.progress, trials
        self.tuning = Tuning(candidates, options, inputs, lambda: self._sound_export)
        self.notes: list[str] = []
        self._hopeless: dict[tuple[str, ...], list[Attempt]] = {}
        self._restored = Counter[str]()
        self._harmful: History = {}

    def attempts(self, report: Report) -> list[Attempt]:
        """What was tried in vain on the nodes that it blames."""
        attempts = [*self._hopeless.values(), *(self._reexporting.attempts.values() if self.given.program else ())]
        blamed = {path for finding in report.findings for path in (*finding.paths, *finding.onnx_nodes)}
        return [each for tried in attempts for each in tried if blamed.intersection(each.nodes)]

    def mend(self, round: Round) -> bool:
        """False where nothing is left to try."""
        errors = round.conversion_errors
        if (errors or self.is_own_export) and (self._take_back(round) or self.mend_conversion(round)):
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

    def mend_conversion(self, round: Round) -> bool:
        conversions, errors = round.conversions, [each for each in round.conversion_errors if not each.requirement]
        if any(map(is_baked, errors)) and not conversions.has_holes and self._unbake(round):
            return True
        if self.is_own_export:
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
    def is_own_export(self) -> bool:
        return bool(self.given.program) and not self.given.converted and not self.tuning.start

    def _unbake(self, round: Round) -> bool:
        """A model that runs at one size says nothing of others. The result, which equals it there, takes its place."""
        changes = Unbaking(round, draft := self.candidates.draft(), self.notes).run()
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
