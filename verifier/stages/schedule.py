"""The order of a run's checks, the most telling first, and what becomes of them if it is stopped."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

from opblame.converters.process.stopping import Stopped
from opblame.converters.process.tensors import Values, describe
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.given import Given
from opblame.verifier.inputs.workload import Workload
from opblame.verifier.schema import report
from opblame.verifier.schema.reasons import Gap, Reason
from opblame.verifier.stages.batches import with_remaining_rows
from opblame.verifier.stages.data_sets import DataSet
from opblame.verifier.stages.eager import Module
from opblame.verifier.stages.first_look import FirstLook
from opblame.verifier.stages.free_running import FreeRunning
from opblame.verifier.stages.paces import Paces
from opblame.verifier.stages.ranges import Ranges
from opblame.verifier.stages.sampling import choose_samples
from opblame.verifier.stages.stepping import Stepping
from opblame.verifier.stages.verification import Verification

GRACE_SECONDS = 5
"""For a GPU's self-check and the reproducers, once a run is stopped. `docker stop` waits twice as long."""
PROBES, PROBE_WEIGHT = 8, 0.3
"""For the share done: how many there usually are, and what one costs beside another sample."""


@dataclass
class Schedule:
    verification: Verification
    stepping: Stepping
    ranges: Ranges
    module: Module | None
    keeps_samples: bool
    rows: list[report.Sample] = field(default_factory=list)
    kept: list[Sample] = field(default_factory=list)
    _current: Sample | None = None
    _firsts_left: list[Sample] = field(default_factory=list)

    def __post_init__(self) -> None:
        verification, feedback = self.verification, self.stepping.feedback
        self.notes = list(verification.conversions.notes)
        self.free_running = FreeRunning(verification, feedback) if feedback else None
        self._first_look = FirstLook(verification)

    def run(self, inputs: Given) -> None:
        """Raises InputError and Stopped."""
        verification, stepping, ranges = self.verification, self.stepping, self.ranges
        conversions, options, tracker = verification.conversions, verification.options, verification.tracker
        data_set, unsound = DataSet(verification, self._first_look), list[Sample]()
        paces = Paces(conversions, self.notes)
        tracker.enter("inputs")
        if inputs and stepping.steps == 1:
            ranges.scan(inputs)
            inputs = data_set.sift(inputs, self.notes)
        firsts, probes = choose_samples(
            conversions, inputs, options, stepping, self.notes, self.module, unsound, ranges.inputs(), paces
        )
        ranges.plan(firsts, are_given=bool(inputs) and not options.shapes)
        if options.time_limit and not data_set.size:
            self._first_look.run(firsts)
        tracker.expect(len(firsts) * stepping.steps + (PROBES * PROBE_WEIGHT if options.edges or not inputs else 0))
        self._firsts_left = list(firsts)
        Workload(with_remaining_rows(conversions, chain(firsts, probes)), stepping.following).run(self._check)
        self._check_all(data_set.further_samples())
        self._check_all(paces.bolder(firsts[0], verification.builder) if firsts and not inputs else ())
        self._check_all(verification.sizes.further_samples(bool(inputs), unsound), "sizes")
        self._check_all(ranges.further_samples(), "ranges")
        verification.uncaptured.check_axes()
        self.notes += data_set.conclude()
        verification.spare_the_model()
        verification.measuring.conclude(verification.builder, verification.before_targets.costs)

    def cut_short(self, cause: str) -> None:
        """No target can pass after this. The metrics are not judged, as they are of only some of the samples."""
        verification, checked = self.verification, [row.name for row in self.rows]
        if self._current:
            self._add_row(self._current)
        for stage in verification.builder.stages:
            stage.stop(verification.tracker.sample, Gap(Reason.STOPPED, cause))
        self._first_look.conclude(checked)
        with verification.space.stop.grace(GRACE_SECONDS), suppress(Stopped):  # It did pass before the run.
            verification.spare_the_model()

    def _check_all(self, samples: Iterable[Sample], activity: report.Activity | None = None) -> None:
        with self.verification.tracker.under(activity):
            Workload(samples).run(self._check)

    def _check(self, sample: Sample) -> Values | None:
        tracker, probe, self._current = self.verification.tracker, sample.origin == "probe", sample
        tracker.begin_sample(sample.name, PROBE_WEIGHT if probe else 1)
        is_first = any(each is sample for each in self._firsts_left)
        self._firsts_left = left = [each for each in self._firsts_left if each is not sample]
        space = self.verification.space  # A small model's probes, and the further samples, are checked op by op too.
        space.shapes_recur = not (is_first and self.verification.is_large) or _shapes(sample) in map(_shapes, left)
        with tracker.under("probes" if probe else None):
            is_last = is_first and not left and self.stepping.steps == 1
            outputs = self.verification.check(sample, left[0] if left and not sample.step else None, is_last)
            self.kept += [sample] if self.keeps_samples else []
            self._add_row(sample)
            if self.free_running and outputs:
                self.free_running.step(sample, outputs)
        space.shapes_recur = True
        tracker.announce()
        return outputs

    def _add_row(self, sample: Sample) -> None:
        tensors = {name: describe(array) for name, array in sample.arrays.items()}
        rejected, self._current = self.verification.rejected.pop(sample.name, ""), None
        self.rows.append(report.Sample(name=sample.name, origin=sample.origin, tensors=tensors, rejected=rejected))


def _shapes(sample: Sample) -> list[tuple[int, ...]]:
    return [array.shape for array in sample.arrays.values()]
