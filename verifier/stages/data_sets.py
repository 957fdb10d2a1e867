"""Runs every sample of a data set whole, and picks the few on which each op is checked."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice
from typing import NamedTuple

from opblame.converters.process.tensors import Tensor, Values
from opblame.converters.sharing import Shared
from opblame.verifier.execution.runner import outputs_of
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import with_inner
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.given import FEW, Given, stream_inputs
from opblame.verifier.judging.detectors import Pairs
from opblame.verifier.numerics.compare import compare, has_overflowed, largest_error, largest_value, relative_noise
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.reasons import Effect, Gap, Reason
from opblame.verifier.schema.report import ONNX
from opblame.verifier.sources.conversion import has_halves
from opblame.verifier.stages import screening, wholes
from opblame.verifier.stages.first_look import FirstLook
from opblame.verifier.stages.stage import user_tolerance
from opblame.verifier.stages.verification import TF32_NOISE, Verification

Order = tuple[object, str]
"""What is compared, and one of the `ORDERS`."""

ORDERS = ("noise", "labels", "absolute", "large")
"""Outputs near zero lead by their noise, so the largest error counts too. Large values come nearest to overflowing."""
WORST = 2
PROGRESS_EVERY = 10
NOTES_SHOWN = 3
GIVEN_UP_AFTER = 3
AS_WRITTEN, AS_WRITTEN_EVERY = 100, 10
"""A quantised file counts as it is deployed. As it is written, which is slow, it is run on these first, then on few."""


class _Runs(NamedTuple):
    feeds: Values
    source: Values
    """The model's outputs. Empty where it gave none."""
    graphs: dict[str, Values]
    programs: dict[str, Values]


@dataclass
class DataSet(Shared):
    verification: Verification
    first_look: FirstLook
    size: int = 0
    _first: list[Sample] = field(default_factory=list)
    _worst: dict[Order, list[tuple[float, int, Sample]]] = field(default_factory=dict)
    _suspects: list[Sample] = field(default_factory=list)
    """Those whose outputs are further off than the user allows, or else than a conversion that keeps the precision."""
    _suspects_left_out: int = 0
    _silent: Counter[str] = field(default_factory=Counter)
    """On how many of the first samples each target gave no outputs."""
    _not_run: Counter[str] = field(default_factory=Counter)
    _checked: set[str] = field(default_factory=set)

    def sift(self, inputs: Given, notes: list[str]) -> Given:
        """The inputs on which each op is to be checked: all of a few, or the worst of many. Raises InputError."""
        conversions, said = self.verification.conversions, list[str]()
        samples = stream_inputs(inputs, conversions.inputs, said)
        try:
            first = list(islice(samples, FEW + 1))
        except InputError:
            return inputs  # They may be a decoder's first steps. Otherwise, reading them again says what is wrong.
        is_few = len(first) <= FEW or any(step.batches for step in conversions.steps)
        chosen = [*first, *samples] if is_few else self._run(chain(first, samples))
        notes += said if is_few else list(dict.fromkeys(said))[:NOTES_SHOWN]
        return chosen

    def _run(self, samples: Iterable[Sample]) -> list[Sample]:
        """Returns those to check, the worst first."""
        verification = self.verification
        verification.space.reuse_builds, verification.measures = True, False
        for sample, runs in self._one_ahead(samples):
            if self.size % PROGRESS_EVERY == 0:
                verification.tracker.enter("data_set", text=f"Running the data set whole, from sample {self.size + 1}")
            self._first += [sample] if self.size < FEW else []
            self.size += 1
            if not self._measure(sample, runs):
                self._suspects_left_out += len(self._suspects) == FEW
                self._suspects += [sample] if len(self._suspects) < FEW else []
        for step in verification.conversions.steps:
            step.typical = {
                name: quality.typical() for name, quality in verification.measuring.qualities.of[ONNX].items()
            }
        if self._is_lossy:
            verification.measuring.require_most_labels()
        ranked = (
            sample
            for order in sorted(self._worst, key=lambda each: ORDERS.index(each[1]))
            for _, _, sample in self._worst[order]
        )
        return list(self._new([*ranked, *self._suspects, self._first[0]]))

    def further_samples(self) -> Iterator[Sample]:
        """While an op is left that no sample has reached."""
        for sample in self._new(self._first):
            stages = self.verification.builder.stages
            if not any(gap.effect == Effect.OPEN for stage in stages for gap in stage.obligations.open.values()):
                self._checked.remove(sample.name)
                return
            yield sample

    def conclude(self) -> list[str]:
        """Returns notes."""
        builder = self.verification.builder
        if self._suspects_left_out:
            why = f"the outputs differ on {self._suspects_left_out} more samples, which were only run whole"
            for stage in builder.stages:
                stage.obligations.obstacles.append(Gap(Reason.NOT_EVALUATED, why))
        for target, count in self._not_run.items():
            why = f"it gave no outputs on the first {GIVEN_UP_AFTER} samples, so the other {count} were not run whole"
            why += f". Of {FEW} samples or fewer, the parts around a refused op are compared on each"
            builder.add_stage(target).obligations.obstacles.append(Gap(Reason.NOT_EVALUATED, why))
        checked = f"Each op was checked on {len(self._checked)} of them, the worst first."
        return [f"All {self.size} samples were run whole. {checked}"] if self.size else []

    def _new(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            if sample.name not in self._checked:
                self._checked.add(sample.name)
                yield sample

    def _one_ahead(self, samples: Iterable[Sample]) -> Iterator[tuple[Sample, _Runs]]:
        """The children run the next sample while this one is measured."""
        running: list[tuple[Sample, Future[_Runs]]] = []
        for number, sample in enumerate(samples):
            done = [(each, future.result()) for each, future in running]
            running = [(sample, self.verification.space.start(partial(self._run_whole, sample, number)))]
            yield from done
        yield from ((each, future.result()) for each, future in running)

    def _run_whole(self, sample: Sample, number: int) -> _Runs:
        verification = self.verification
        feeds, graphs = verification.space.store(sample.arrays), dict(wholes.of_graphs(verification))
        given_up = {target for target in graphs if self._silent[target] == GIVEN_UP_AFTER <= number}
        graphs = {target: whole for target, whole in graphs.items() if target not in given_up}
        self._not_run.update(given_up)
        is_quantised = any(step.quantised for step in verification.conversions.steps)
        is_spared = is_quantised and number >= AS_WRITTEN and number % AS_WRITTEN_EVERY
        spared = graphs.pop(ONNX, None) if is_spared else None
        started = {target: verification.space.start(partial(whole, feeds)) for target, whole in graphs.items()}
        source = screening.reference_outputs(verification.conversions, feeds)
        outputs = {target: outputs_of(future.result()) for target, future in started.items()}
        self._silent.update(target for target in outputs if source and not outputs[target] and number < GIVEN_UP_AFTER)
        if spared and not any(outputs.values()):
            outputs[ONNX] = outputs_of(spared(feeds))
        if not isinstance(source, str) and source:
            programs = {target: outputs_of(whole(feeds)) for target, whole in wholes.of_programs(verification, source)}
            return _Runs(feeds, source, outputs, programs)
        return _Runs(feeds, {}, {}, {})

    def _measure(self, sample: Sample, runs: _Runs) -> bool:
        """Returns whether nothing about it calls for the check of each op."""
        verification, measuring = self.verification, self.verification.measuring
        feeds, source, graphs, programs = runs
        if not source:
            for target in verification.builder.targets:
                measuring.add(target, sample.name, {})
            return False
        measured = {target: measuring.across(source, outputs) for target, outputs in graphs.items()}
        measured |= {target: measuring.direct(source, outputs) for target, outputs in programs.items()}
        for name, tensor in (source | feeds).items() if self._is_lossy else ():
            if floats.is_float(tensor.dtype) and (name in feeds or name in measuring.labels):
                self._keep((name in feeds, "large"), sample, largest_value(tensor), 1)
        is_plain, with_tf32 = True, {stage.results.name for stage in verification.runtimes if stage.has_tf32}
        for target, pairs in measured.items():
            measuring.add(target, sample.name, pairs)
            is_plain &= pairs.keys() >= measuring.labels.keys()
            noise = self._rank(target, sample, pairs)
            if tolerance := user_tolerance(verification.options):
                is_plain &= all(compare(name, *pair, tolerance).agrees for name, pair in self._fixed(pairs).items())
            else:
                is_plain &= noise <= (TF32_NOISE if target in with_tf32 else screening.NOISE) or self._is_lossy
            if target in graphs and target != ONNX and ONNX in measured:
                own = {
                    name: (measured[ONNX][name][1], got) for name, (_, got) in pairs.items() if name in measured[ONNX]
                }
                self._rank((target, ONNX), sample, own)
        if not is_plain:
            self.first_look.note(sample, measured)
        return is_plain

    @cached_property
    def _is_lossy(self) -> bool:
        """Whether some graph computes in so few bits that every sample differs visibly."""
        conversions = self.verification.conversions
        graphs = [conversions.model, *(step.derived for step in conversions.steps)]
        quantises = any(node.op in ops.QUANTISING for graph in graphs for node in with_inner(graph.nodes))
        return quantises or any(map(has_halves, graphs)) or self.verification.options.precision == "tf32"

    def _rank(self, side: object, sample: Sample, pairs: Pairs) -> float:
        """Keeps the sample if it is among the worst. Returns the noise of its worst output."""
        noises: dict[bool, float] = {}
        furthest = 0.0
        for want, got in self._fixed(pairs).values():
            is_amount, noise = floats.is_float(want.dtype), _noise(want, got)
            noises[is_amount] = max(noises.get(is_amount, 0), noise)
            furthest = max(furthest, largest_error(want, got) if is_amount and 0 < noise < math.inf else 0)
        for is_amount, noise in noises.items():
            self._keep((side, "noise" if is_amount else "labels"), sample, noise, WORST)
        self._keep((side, "absolute"), sample, furthest, 1)
        return max(noises.values(), default=0)

    def _fixed(self, pairs: Pairs) -> Pairs:
        return {name: pair for name, pair in pairs.items() if name not in self.verification.measuring.random}

    def _keep(self, order: Order, sample: Sample, score: float, count: int) -> None:
        if score:
            kept = [*self._worst.get(order, []), (score, self.size, sample)]
            self._worst[order] = sorted(kept, key=lambda each: (-each[0], each[1]))[:count]


def _noise(want: Tensor, got: Tensor) -> float:
    if want.structure != got.structure:
        return math.inf
    noise = relative_noise(want, got)
    is_spoilt = floats.is_float(got.dtype) and has_overflowed(got) != has_overflowed(want)
    return math.inf if is_spoilt or math.isnan(noise) else noise
