"""Compares two tensors: shape and dtype first, integers exactly, then the worst element against what is allowed."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opblame.converters import containers
from opblame.converters.backend import Array
from opblame.converters.process.tensors import MAPPED_BYTES, Tensor, same_bits, type_name
from opblame.verifier.graph import floats
from opblame.verifier.schema.report import Element, Kind, Number

CHUNK = 2**16
"""Elements at a time. The few arrays that are made of each then stay in the cache."""


@dataclass(frozen=True)
class Tolerance:
    """allowed = relative * |expected| + of_rms * rms(expected) + absolute"""

    relative: float = 0
    of_rms: float = 0
    absolute: float = 0
    masks_equal: bool = False
    """Between two graphs or precisions, one very negative mask value is as good as another."""
    finite_only: bool = False
    """On a probe, an overflow in the reference prescribes nothing."""
    same_dtype: bool = True

    def floor(self, expected: Array) -> float:
        return self.absolute + (self.of_rms * rms(expected) if self.of_rms else 0)


@dataclass(frozen=True)
class Difference:
    score: float
    """The worst error over the error allowed there. Above 1 is a mismatch."""
    kind: Kind = "values"
    error: float | None = None
    allowed: float | None = None
    message: str = ""
    worst: Element | None = None

    @staticmethod
    def worst_of(differences: Iterable["Difference"]) -> "Difference":
        """A wrong shape or type comes before any wrong value."""
        return max(differences, key=lambda each: (each.kind in ("shape", "dtype"), each.score), default=Difference(0))

    @property
    def agrees(self) -> bool:
        return self.score <= 1

    def excused(self) -> "Difference":
        """The same error, found to be within what rounding alone causes."""
        return replace(self, score=1, allowed=self.error)


SAME = Difference(0, error=0, allowed=0)


def compare(name: str, expected: Tensor, actual: Tensor, tolerance: Tolerance) -> Difference:
    if expected.layout != actual.layout:
        return Difference(math.inf, "shape", message=containers.mismatch(expected.structure, actual.structure))
    if expected.layout and not any(expected.layout.tensors()):  # With no tensor in it, it has no type to tell.
        return SAME
    if expected.shape != actual.shape:
        return Difference(math.inf, "shape", message=f"expected shape {list(expected.shape)}, got {list(actual.shape)}")
    if tolerance.same_dtype and type_name(expected.dtype) != type_name(actual.dtype):
        return Difference(math.inf, "dtype", message=f"expected {expected.describe()}, got {actual.describe()}")
    is_same = is_identical(expected, actual)
    if is_same and not floats.is_float(expected.dtype):
        return SAME
    want, got = expected.array().reshape(-1), actual.array().reshape(-1)
    if "U" in (want.dtype.kind, got.dtype.kind) or not (
        floats.is_float(want.dtype) or floats.is_float(got.dtype) or want.dtype.kind == "c"
    ):
        tolerance = Tolerance()
    if is_same:
        typical = rms(want[:: max(1, want.size // 256)])
        return replace(SAME, allowed=tolerance.absolute + (tolerance.of_rms + tolerance.relative) * typical)

    floor = tolerance.floor(want)
    score, position, wrong, error, allowed = -1.0, 0, 0, 0.0, 0.0
    for number, (a, b) in enumerate(zip(chunks(want), chunks(got), strict=True)):
        errors, room = deviations(a, b, tolerance, floor)
        with np.errstate(all="ignore"):
            scores = errors / room
            if math.isnan(scores.max()):  # No error where none is allowed.
                scores = np.where(errors > 0, scores, 0)
        at = int(scores.argmax())
        if scores[at] > 1:
            wrong += int(np.count_nonzero(scores > 1))
        if (scores[at], errors[at]) > (score, error):
            ties = np.flatnonzero(scores == scores[at])
            at = int(ties[errors[ties].argmax()]) if ties.size else 0
            score, position, error, allowed = float(scores[at]), number * CHUNK + at, float(errors[at]), float(room[at])
    if score <= 1:
        return Difference(max(score, 0), error=error, allowed=allowed)
    index = [int(i) for i in np.unravel_index(position, expected.shape)]
    a, b = want[position], got[position]
    worst = Element(
        tensor=name,
        index=index,
        expected=number_of(a),
        actual=number_of(b),
        allowed=allowed,
        wrong=wrong,
        size=want.size,
    )
    room_text = f" (allowed error {allowed:.2g})" if allowed > 1e-30 and math.isfinite(error) else ""
    place = expected.layout.place_of(position) if expected.layout else index
    message = f"expected {_show(a)} at {place}, got {_show(b)}{room_text}; {wrong} of {want.size} values are wrong"
    return Difference(score, "values" if math.isfinite(error) else "nan", error, allowed, message, worst)


def is_identical(one: Tensor, other: Tensor) -> bool:
    """Bit for bit."""
    if one is other:
        return True
    if one.shape != other.shape or one.dtype != other.dtype or one.layout != other.layout:
        return False
    if one.nbytes < MAPPED_BYTES:
        return one.bits() == other.bits()
    return same_bits(one.array(), other.array())


def deviations(want: Array, got: Array, tolerance: Tolerance, floor: float) -> tuple[Array, Array]:
    """Each element's error, and the error allowed. NaN equals NaN; against anything else its error is infinite."""
    if "U" in (want.dtype.kind, got.dtype.kind):
        return (want != got).astype(np.float32), np.zeros(want.shape, np.float32)
    wide: type[Any] = (
        np.complex128 if want.dtype.kind == "c" else np.float32 if _fits_float32(want, got) else np.float64
    )
    a, b = want.astype(wide, copy=False), got.astype(wide, copy=False)
    with np.errstate(all="ignore"):
        errors = np.abs(a - b)
        room = tolerance.relative * np.abs(a) + floor
        if want.dtype.kind in "iu" and got.dtype.kind in "iu":
            errors = np.where(want != got, np.maximum(errors, 1), 0)  # Past 2^53, a double can't tell them apart.
        elif not np.isfinite(errors).all():
            settled = (a == b) | (np.isnan(a) & np.isnan(b)) | (tolerance.finite_only & ~np.isfinite(a))
            if floats.is_float(got.dtype):  # The lowest finite number stands for minus infinity in a mask.
                settled |= np.maximum(a, b) <= -floats.largest(got.dtype)
            errors = np.where(settled, 0, np.where(np.isnan(errors), np.inf, errors))
            errors = np.where(np.isfinite(a) & np.isfinite(b), np.nan_to_num(errors), errors)
            room = np.where(np.isfinite(room), room, floor)
        if tolerance.masks_equal and want.dtype.kind != "c":
            errors = np.where((a <= -floats.SURE_MASK) & (b <= floats.MASK_BELOW), 0, errors)
    return errors, room


def rms(array: Array) -> float:
    """Of the finite values that are not masks, which would hide every fault."""
    total, count = 0.0, 0
    for chunk in chunks(array.reshape(-1)):
        values = (
            np.abs(chunk)
            if chunk.dtype.kind == "c"
            else chunk.astype(np.result_type(np.float32, _native(chunk)), copy=False)
        )
        if not (values.min() > floats.MASK_BELOW and values.max() < 1e15):
            values = values[(values > floats.MASK_BELOW) & (values < 1e30)].astype(np.float64)
        total += float(np.einsum("i,i->", values, values))
        count += values.size
    return math.sqrt(total / count) if count else 0.0


def relative_noise(expected: Tensor, actual: Tensor) -> float:
    """The error's energy over the signal's, as a ratio of amplitudes."""
    if is_identical(expected, actual):
        return 0.0
    if "U" in (expected.dtype.kind, actual.dtype.kind):
        return 0.0 if np.array_equal(expected.array(), actual.array()) else 1.0
    want, got = expected.array().reshape(-1), actual.array().reshape(-1)
    total = 0.0
    for a, b in zip(chunks(want), chunks(got), strict=True):
        errors = deviations(a, b, Tolerance(masks_equal=True, finite_only=True), 0)[0].astype(np.float64)
        with np.errstate(over="ignore"):
            total += float(np.square(errors).sum())
    signal = rms(want) or float(np.abs(want[: 4 * CHUNK].astype(np.float64)).max(initial=0))
    return math.sqrt(total / want.size) / (signal or math.ulp(0)) if total else 0.0


def largest_error(expected: Tensor, actual: Tensor) -> float:
    if is_identical(expected, actual):
        return 0.0
    pairs = zip(chunks(expected.array().reshape(-1)), chunks(actual.array().reshape(-1)), strict=True)
    return max((float(deviations(a, b, Tolerance(masks_equal=True), 0)[0].max()) for a, b in pairs), default=0)


def largest_value(tensor: Tensor) -> float:
    """Masks aside."""
    sizes = (np.abs(chunk.astype(np.float64)) for chunk in chunks(tensor.array().reshape(-1)))
    return max((float(each[each < floats.SURE_MASK].max(initial=0)) for each in sizes), default=0)


def has_overflowed(tensor: Tensor) -> bool:
    """NaN or +inf. Minus infinity is how masks are written."""
    with np.errstate(invalid="ignore"):
        return floats.is_float(tensor.dtype) and any(
            not (chunk < np.inf).all() for chunk in chunks(tensor.array().reshape(-1))
        )


def is_all_nan(tensor: Tensor) -> bool:
    if not floats.is_float(tensor.dtype) or not tensor.size or not np.isnan(replace(tensor, shape=()).array()):
        return False
    return all(np.isnan(chunk).all() for chunk in chunks(tensor.array().reshape(-1)))


def needed_tolerance(expected: Tensor, actual: Tensor) -> tuple[Number, Number]:
    """The least absolute tolerance that would pass, and the least relative one."""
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


def chunks(flat: Array) -> Iterator[Array]:
    return (flat[start : start + CHUNK] for start in range(0, flat.size, CHUNK))


def number_of(value: object) -> Number:
    array = np.asarray(value)
    if array.dtype.kind in "iub":
        return int(array)
    number = math.nan if array.dtype.kind == "U" else float(array.real)
    return number if math.isfinite(number) else "nan" if math.isnan(number) else "inf" if number > 0 else "-inf"


def _native(array: Array) -> "np.dtype[np.generic]":
    return array.dtype if array.dtype.kind in "fiub" and array.dtype.itemsize > 2 else floats.FLOAT32


def _fits_float32(*arrays: Array) -> bool:
    return all(floats.is_float(array.dtype) and array.dtype.itemsize <= 4 for array in arrays)


def _show(value: object) -> str:
    array = np.asarray(value)
    if floats.is_float(array.dtype):
        return f"{float(array):.{15 if array.dtype.itemsize > 4 else 7}g}"
    return repr(array.item())
