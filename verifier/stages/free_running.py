"""Lets each target generate on its own cache and tokens, beside the reference, until it gives another token."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from opblame.converters.backend import Array, UnavailableError
from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Values
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.decoders import Arrays, by_position
from opblame.verifier.inputs.feedback import Feedback, MisfitError
from opblame.verifier.numerics.compare import number_of
from opblame.verifier.schema.report import Divergence, Generation
from opblame.verifier.stages import wholes
from opblame.verifier.stages.verification import Verification
from opblame.verifier.stages.wholes import Whole


@dataclass
class _Follower:
    result: Generation
    whole: Whole
    arrays: Arrays
    outputs: Values = field(default_factory=dict)


@dataclass
class FreeRunning:
    """It keeps in step with the check of each op, whose builds for the same shapes it can then use."""

    verification: Verification
    feedback: Feedback
    results: list[Generation] = field(default_factory=list)
    _followers: list[_Follower] = field(default_factory=list)

    def step(self, sample: Sample, reference: Values) -> None:
        try:
            logits = self.feedback.scores(reference) if sample.step else None
        except MisfitError:
            return
        if logits is None:
            return
        if sample.step == 1:
            self._followers = [
                _Follower(Generation(target=target, sample=sample.name), whole, sample.arrays)
                for target, whole in self._wholes(reference)
            ]
            self.results += [follower.result for follower in self._followers]
        expected = by_position(logits)[:, -1]
        for follower in self._followers:
            if not (follower.result.divergence or follower.result.stopped):
                self.verification.tracker.enter("generation", follower.result.target)
                try:
                    self._advance(follower, expected)
                except (MisfitError, UnavailableError) as error:
                    follower.result.stopped = str(error)[:300]

    def notes(self, target: str) -> list[str]:
        results = [result for result in self.results if result.target == target and result.steps]
        if notes := [_note(result) for result in results if result.divergence or result.stopped]:
            return notes
        steps = min((result.steps for result in results), default=0)
        return [f"Generating freely, it gives the reference's tokens in all {steps} steps."] if steps > 1 else []

    def _advance(self, follower: _Follower, expected: Array) -> None:
        result = follower.result
        if result.steps:
            follower.arrays = self.feedback.following(follower.arrays, follower.outputs)
        outcome = follower.whole(self.verification.space.store(follower.arrays))
        if isinstance(outcome, Failure) or outcome.unavailable:
            raise UnavailableError(outcome.message if isinstance(outcome, Failure) else outcome.unavailable)
        logits = self.feedback.scores(outcome.outputs)
        if logits is None or (actual := by_position(logits)[:, -1]).shape != expected.shape:
            raise MisfitError("its logits have another shape")
        follower.outputs, result.steps = outcome.outputs, result.steps + 1
        want, got = expected.argmax(axis=-1), actual.argmax(axis=-1)
        if rows := np.flatnonzero(want != got).tolist():
            row = rows[0]
            best = np.sort(expected[row])[-2:].tolist()
            result.divergence = Divergence(
                step=result.steps,
                row=row,
                expected=int(want[row]),
                actual=int(got[row]),
                margin=number_of(best[1] - best[0]),
            )

    def _wholes(self, reference: Values) -> Iterator[tuple[str, Whole]]:
        """Their outputs have their names in the user's model."""
        for target, whole in wholes.of_graphs(self.verification):
            yield target, partial(self._across, whole)
        yield from wholes.of_programs(self.verification, reference)

    def _across(self, run: Whole, feeds: Values) -> Outcome:
        if not isinstance(outcome := run(feeds), Run):
            return outcome
        outputs = outcome.outputs
        for step in reversed(self.verification.conversions.steps):
            pairs = step.named_outputs or step.outputs  # A caller does not know of a swap.
            outputs = {old: outputs[new] for new, old in pairs.items() if new in outputs}
        return Run(outputs, unavailable=outcome.unavailable)


def _note(result: Generation) -> str:
    lead = f"Generating freely from {result.sample}, it"
    if not (found := result.divergence):
        return f"{lead} stops at step {result.steps + 1}: {result.stopped}"
    return (
        f"{lead} first gives another token at step {found.step}: {found.actual} for {found.expected} in row "
        f"{found.row}. The reference's two best logits are {float(found.margin):.3g} apart there."
    )
