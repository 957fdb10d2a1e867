"""Checks a converted file whose fixed batch size is not the model's."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.process.runtime import Run
from opblame.verifier.blame.regions import Regions
from opblame.verifier.graph import floats
from opblame.verifier.inputs import Sample
from opblame.verifier.numerics.compare import relative_noise
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema.reasons import Gap, Reason
from opblame.verifier.sources.conversions import Conversions

ROW_NOISE = 10
"""Times the closeness. A kernel may round a row otherwise beside other rows, and a dynamic quantiser does."""


def check_rows(regions: Regions, found: SampleResults) -> None:
    """A larger batch is filled with copies of the model's rows, on which it does not show if the file mixes rows up."""
    batches = regions.conversion.batches
    if not batches or batches[1] < batches[0] or regions.references.probe or found.errors:
        return
    mixed = _mixed_outputs(regions, batches[1])
    if mixed is None:
        why = "the converted file's larger batch could only be tried with copies of the same rows"
        found.obstacles.append(Gap(Reason.NOT_EVALUATED, why))
    elif mixed:
        message = f"The rows of the batch are not kept apart: a row of {mixed[0]} changes with other rows of the inputs"
        found.findings.append(Finding("convert", "values", (), message))


def _mixed_outputs(regions: Regions, size: int) -> list[str] | None:
    """Rows of two kinds must give in any mixture what they give among their own. None if that can't be tried."""
    conversion, references, space = regions.conversion, regions.references, regions.space
    first = {name: tensor.array() for name, tensor in references.feeds.items() if conversion.batch_of(name)}
    second = {name: _other_rows(array) for name, array in first.items()}
    is_random = any(map(references.ambiguity.draws, conversion.derived.nodes))
    if is_random or all(np.array_equal(first[name], second[name]) for name in first):
        return None
    # Any two rows differ in some bit of their numbers.
    choices = [np.arange(size) >> bit & 1 == 1 for bit in range(math.ceil(math.log2(size)))]
    runs = []
    for chosen in (np.ones(size, bool), *choices):
        rows = {name: np.where(chosen, second[name].T, array.T).T for name, array in first.items()}
        if not isinstance(run := references.runners[0].run_untouched(references.feeds | space.store(rows)), Run):
            return None
        runs.append(run.outputs)
    mixed = []
    for name, twin in conversion.outputs.items():
        way, sides = regions.matcher.arrangements.get(name), [each.get(name) for each in (references.values, *runs)]
        if not (way and way.rows):
            continue
        if not all(side and side.shape == way.shape for side in sides):
            return None
        for chosen, run_outputs in zip(choices, runs[1:], strict=True):
            due = np.where(chosen[way.row_numbers()], runs[0][name].array(), references.values[name].array())
            if relative_noise(space.store({"": due})[""], run_outputs[name]) > ROW_NOISE * conversion.closeness:
                mixed.append(twin)
    return mixed


def _other_rows(array: Array) -> Array:
    """Valid wherever `array` is. A mere permutation would have the same mean and maximum, as a mask of ones would."""
    rolled = np.roll(array, 1, -1)
    if floats.is_float(array.dtype):
        finite = array[np.isfinite(array)].astype(np.float64)
        return np.asarray(rolled / 2 + finite.max(initial=0) / 4, array.dtype)
    if array.dtype.kind not in "iub" or not np.array_equal(rolled, array):
        return rolled
    if array.ndim > 1 and array.shape[-1] > 1 and (array == 1).all():
        return np.asarray(array * (np.arange(array.shape[-1]) < array.shape[-1] / 2), array.dtype)
    return np.asarray(array - array // 2, array.dtype)


def with_remaining_rows(conversions: Conversions, samples: Iterable[Sample]) -> Iterator[Sample]:
    """A file with a smaller batch gets a sample's first rows, so each further share is moved to the front in turn."""
    conversion = conversions.steps[0] if conversions.converted else None
    for sample in samples:
        yield sample
        if conversion and conversion.batches and sample.origin == "given":
            (before, after), arrays = conversion.batches, sample.arrays
            batched = [twin for name, twin in conversion.inputs.items() if conversion.batch_of(name)]
            for first in range(after, before, after):
                rolled = {name: np.roll(arrays[name], -first, 0) for name in batched}
                yield replace(sample, name=f"{sample.name}, from row {first}", arrays=arrays | rolled)
