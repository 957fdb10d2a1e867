"""Judges the outputs of a whole model, and works out what tolerance would have passed."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Piece
from opblame.verifier.judging.comparator import Scales
from opblame.verifier.numerics.compare import Difference, Tolerance, chunks, compare, deviations, number_of
from opblame.verifier.results.target_results import Page
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.report import Number, OutputResult


def judge_outputs(
    page: Page,
    options: Options,
    scales: Scales,
    whole: Piece,
    expected: Mapping[str, Tensor],
    actual: Values,
    also: tuple[str, ...] = (),
    labels: Mapping[str, str] | None = None,
) -> Difference:
    """The worst output. With a fault already known, no time is spent on measuring the model's rounding noise."""
    tolerances = {name: scales.tolerance(whole, name, expected[name].dtype, also) for name in whole.outputs}
    if sets_tolerance(options):
        own = {"relative": options.rtol or 0, "absolute": options.atol or 0, "of_rms": 0}
        tolerances = {name: replace(tolerance, **own) for name, tolerance in tolerances.items()}  # type: ignore[arg-type]
    differences = {name: compare(name, expected[name], actual[name], tolerances[name]) for name in whole.outputs}
    worst = max(differences.values(), key=lambda difference: difference.score, default=Difference(0))
    if not (worst.agrees or sets_tolerance(options) or page.has_error):
        worst = scales.weigh(whole, expected, actual, also)
    record_outputs(
        page, {name: worst.agrees or each.agrees for name, each in differences.items()}, expected, actual, labels
    )
    return worst


def sets_tolerance(options: Options) -> bool:
    return options.atol is not None or options.rtol is not None


def unexplained(difference: Difference, options: Options) -> str:
    why = (
        "beyond the tolerance that you set"
        if sets_tolerance(options)
        else "wrong, though no part of the model is when cut out"
    )
    return f"An output is {why}: {difference.message}"


def record_outputs(
    page: Page,
    verdicts: Mapping[str, bool],
    expected: Mapping[str, Tensor],
    actual: Values,
    labels: Mapping[str, str] | None,
) -> None:
    for name, agrees in () if page.probe else verdicts.items():
        want, got, label = expected[name], actual[name], (labels or {}).get(name, name)
        may_differ = labels is not None and floats.is_float(got.dtype)  # A conversion may change the precision.
        is_close_in_type = floats.is_float(want.dtype) and (want.dtype == got.dtype or may_differ)
        comparable = want.shape == got.shape and (agrees or is_close_in_type)
        atol, rtol = _needed(want, got) if comparable else (None, None)
        if known := page.book.outputs.get(label):
            agrees, atol, rtol = (
                agrees and known.agrees,
                _larger(atol, known.atol_needed),
                _larger(rtol, known.rtol_needed),
            )
        page.book.outputs[label] = OutputResult(
            target=page.book.name, name=label, agrees=agrees, atol_needed=atol, rtol_needed=rtol
        )


def _needed(expected: Tensor, actual: Tensor) -> tuple[Number, Number]:
    atol = rtol = 0.0
    for want, got in zip(chunks(expected.array().reshape(-1)), chunks(actual.array().reshape(-1)), strict=True):
        errors, magnitudes = deviations(want, got, Tolerance(relative=1), 0)
        with np.errstate(all="ignore"):
            atol = max(atol, float(errors.max()))
            rtol = max(rtol, float(np.where(errors > 0, errors / magnitudes, 0).max()))
    return _round_up(atol), _round_up(rtol)


def _round_up(value: float) -> Number:
    """To two digits, so that the figure shown does pass."""
    if not value or not math.isfinite(value):
        return number_of(value)
    digits, exponent = f"{value:e}".split("e")
    return float(f"{math.floor(float(digits) * 10 + 1.001) / 10}e{exponent}")


def _larger(a: Number | None, b: Number | None) -> Number | None:
    return None if a is None or b is None else max(a, b, key=float)
