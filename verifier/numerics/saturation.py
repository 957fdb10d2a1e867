"""What a product of uint8 and int8 loses where the sum of each two neighbouring terms is clipped to 16 bits."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opblame.converters.backend import Array
from opblame.verifier.numerics.fidelity import decibels

ROWS, COLUMNS, TERMS = 128, 512, 2**22
"""The most that are looked at."""
SAFE_PAIR = 128
"""255 times this still fits."""


def product_db(codes: Array, zero: int, weights: Array) -> float:
    """Of `(codes - zero) @ weights`, both matrices. The kernel multiplies the codes first, and subtracts later."""
    b = weights[:, _spaced(weights.shape[1], COLUMNS)].astype(np.int32)
    pairs = b[: len(b) // 2 * 2].reshape(-1, 2, b.shape[1])
    at, column = np.nonzero(np.abs(pairs.sum(axis=1)) > SAFE_PAIR)
    a = codes[_spaced(len(codes), min(ROWS, TERMS // max(len(at), 1) + 1))].astype(np.int32)
    sums = a[:, 2 * at] * pairs[at, 0, column] + a[:, 2 * at + 1] * pairs[at, 1, column]
    lost = np.zeros((b.shape[1], len(a)))
    np.add.at(lost, column, (sums - np.clip(sums, -(2**15), 2**15 - 1)).T)
    signal = np.linalg.norm((a - zero).astype(np.float32) @ b.astype(np.float32))
    return decibels(float(np.linalg.norm(lost)) / max(float(signal), 1))


def convolution_db(codes: Array, zero: int, weights: Array) -> float:
    """Of the first group, on windows at even spaces. Neighbouring terms are those of neighbouring channels."""
    kernel = weights.shape[2:]
    edges = [(0, 0), *((0, max(size - own, 0)) for size, own in zip(kernel, codes.shape[2:], strict=True))]
    image = np.pad(codes[0, : weights.shape[1]], edges, constant_values=zero)
    windows = np.moveaxis(sliding_window_view(image, kernel, tuple(range(1, image.ndim))), 0, -1)
    places = windows.shape[: len(kernel)]
    rows = windows[np.unravel_index(_spaced(math.prod(places), ROWS), places)]
    return product_db(rows.reshape(len(rows), -1), zero, np.moveaxis(weights, 1, -1).reshape(len(weights), -1).T)


def _spaced(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).astype(np.intp)
