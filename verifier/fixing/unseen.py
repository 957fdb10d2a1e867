"""Inputs that a search has not seen, and what a verification on them shows."""

from collections.abc import Sequence

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.containers import layout_of
from opblame.verifier.fixing.rounds import Round
from opblame.verifier.graph import floats
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.sample import fingerprint
from opblame.verifier.results.obligations import Output
from opblame.verifier.schema.reasons import Effect, Gap, Reason
from opblame.verifier.schema.report import Report, Verdict

MOST_VARIED = 3
LEAST_SHARE = 0.75


def is_only_unreached(report: Report) -> bool:
    """Whether it is incomplete for nothing but what other inputs could settle."""
    gaps = [Gap(gap.reason) for target in report.targets for gap in target.gaps]
    return report.verdict == "incomplete" and all(gap.effect == Effect.OPEN for gap in gaps)


def verdict_of(round: Round) -> Verdict:
    """What they do not reach has been settled by the inputs before them. But they must give outputs to compare."""
    compared = {
        stage.name
        for stage in round.checked.verification.builder.stages
        if any(isinstance(about, Output) for about in stage.obligations.compared)
    }
    is_settled = is_only_unreached(round.report) and compared >= {target.name for target in round.report.targets}
    return "pass" if is_settled else round.report.verdict


def were_unfit(round: Round) -> bool:
    """Whether the generated inputs show nothing, or the model itself can't be run on them."""
    reasons = {gap.reason for target in round.report.targets for gap in target.gaps}
    return verdict_of(round) == "incomplete" or not reasons.isdisjoint((Reason.REJECTED, Reason.NO_REFERENCE))


def varied(samples: Sequence[Sample], seed: int) -> list[Sample]:
    """For a model that takes no generated inputs. Floats shrink at random, which keeps signs, bounds and masks."""
    random = np.random.default_rng(seed)

    def vary(array: Array) -> Array:
        if layout_of(array) or not floats.is_float(array.dtype) or (array == np.round(array)).all():
            return array
        return np.asarray(array * random.uniform(LEAST_SHARE, 1, array.shape)).astype(array.dtype)

    given = [sample for sample in samples if sample.origin == "given" and sample.step <= 1][:MOST_VARIED]
    made = [Sample(f"{each.name}, varied", "given", {k: vary(v) for k, v in each.arrays.items()}) for each in given]
    return [new for new, old in zip(made, given, strict=True) if fingerprint(new.arrays) != fingerprint(old.arrays)]
