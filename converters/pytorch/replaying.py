"""Tells whether a model's result depends on the calls that came before. An export has no memory of them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

import numpy as np

from opblame.converters.backend import Array

Call = Callable[[Sequence[Array]], Sequence[Array]]
Start = Callable[[], AbstractContextManager[Call]]
"""Gives the model as it was before any call."""

ORDER = (0, 0, 1, 2, 0)
"""Of the variations. A cache is only read back by a call at a later position, whichever the sample's own is."""
NOISE = 1e-5


def remembers(start: Start, arrays: Sequence[Array]) -> bool:
    """Whether some call in a row gives another result than it does as the first."""
    variations = [arrays, [_further(array) for array in arrays], [_at_start(array) for array in arrays]]
    first = {}
    for number, variation in enumerate(variations):
        with suppress(Exception), start() as call:  # A variation may be no valid input.
            first[number] = call(variation)
    with start() as call:
        return any(gives_other(call, variations[number], first[number]) for number in ORDER if number in first)


def gives_other(call: Call, arrays: Sequence[Array], expected: Sequence[Array]) -> bool:
    try:
        actual = call(arrays)
    except MemoryError:
        raise
    except Exception:
        return True
    return len(actual) != len(expected) or any(map(_differs, expected, actual))


def _differs(expected: Array, actual: Array) -> bool:
    if expected.shape != actual.shape or expected.dtype.kind in "biu":
        return not np.array_equal(expected, actual)
    want, got = expected.astype(np.float64), actual.astype(np.float64)
    return not np.allclose(got, want, 0, NOISE * np.abs(want[np.isfinite(want)]).max(initial=0), equal_nan=True)


def _further(array: Array) -> Array:
    """The next positions, and other values. Tokens and masks stay in the range that they have."""
    if array.dtype.kind in "iu":
        counts = array.size == 1 or (array.ndim > 0 and bool((np.diff(array) == 1).all()))
        return np.asarray(array + 1 if counts else np.roll(array, 1), array.dtype)
    return array if array.dtype.kind == "b" else np.asarray(array / 2 + 0.25, array.dtype)


def _at_start(array: Array) -> Array:
    if array.dtype.kind in "iu":
        return np.asarray(array - array.min(), array.dtype) if array.size else array
    return array if array.dtype.kind == "b" else np.asarray(array / 4 + 0.5, array.dtype)
