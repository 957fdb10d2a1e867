"""Random values in the place of a user's, for reproducers that can be shared."""

import math

import ml_dtypes
import numpy as np

from opblame.converters.backend import Array

MARGIN = 8
"""How far beyond its tolerance a fault must show on random values, since that was derived for the user's."""
MOST_SIZES = 16
"""A list of int64 that is no longer than this is taken for sizes, axes or pads."""


def is_structure(array: Array) -> bool:
    """Whether a constant is part of what an op means, and not something learnt."""
    return array.size <= 1 or (array.dtype == np.int64 and array.ndim == 1 and array.size <= MOST_SIZES)


def random_like(array: Array, generator: np.random.Generator) -> Array:
    """Of the same shape and type. Integers keep their range. Floats keep their magnitude to a power of two, their
    sign if all have one, and their NaNs and infinities.
    """
    if not array.size:
        return array
    if array.dtype == bool:
        return np.asarray(generator.random(array.shape) < 0.5)
    if "int" in array.dtype.name:
        drawn = generator.integers(int(array.min()), int(array.max()), array.shape, _wide(array), endpoint=True)
        return np.asarray(drawn).astype(array.dtype)
    if array.dtype.kind == "c":
        return np.asarray(random_like(array.real, generator) + 1j * random_like(array.imag, generator), array.dtype)
    values = array.astype(np.float64)
    finite = values[np.isfinite(values)]
    if not (largest := float(np.abs(finite).max(initial=0))):
        return array
    typical = largest * math.sqrt(np.square(finite / largest).mean())
    most = float(ml_dtypes.finfo(array.dtype).max)  # type: ignore[no-untyped-call]
    limit = min(2 * 2.0 ** math.floor(math.log2(largest)), most)
    noise = np.clip(generator.standard_normal(array.shape) * 2.0 ** math.floor(math.log2(typical)), -limit, limit)
    noise = np.abs(noise) if finite.min() >= 0 else -np.abs(noise) if finite.max() <= 0 else noise
    return np.where(np.isfinite(values), noise, values).astype(array.dtype)


def _wide(array: Array) -> type[np.uint64 | np.int64]:
    return np.uint64 if array.dtype == np.uint64 else np.int64
