"""The error function for arrays, which numpy lacks.

erf(x) = tanh(x * p(x^2)) for a smooth p, fitted here to the standard library's erfc. The form keeps the relative
accuracy near zero and saturates by itself. In float32 the result is within one unit in the last place.
"""

import math
from functools import cache

import numpy as np

from ..backend import Array

_LIMIT = 4.0  # Past this, erf rounds to 1 in float32.
_DEGREE = 9
_CHUNK = 1 << 14  # Keeps the temporaries of Horner's rule in the CPU's cache.


@cache
def _coefficients() -> list[float]:
    """Those of p, highest power first. The weights turn an error in p into the relative error of erf."""
    x = np.linspace(1e-3, _LIMIT, 800)
    tail = np.array([math.erfc(point) for point in x])
    p = 0.5 * np.log((2 - tail) / tail) / x
    weights = x * tail * (2 - tail) / (1 - tail)
    fit = np.polynomial.Polynomial.fit(x * x, p, _DEGREE, w=weights)
    return [float(coefficient) for coefficient in fit.convert().coef[::-1]]


def erf(value: Array) -> Array:
    highest, *others = _coefficients()
    flat = value.reshape(-1)
    result = np.empty_like(flat)
    for start in range(0, flat.size, _CHUNK):
        x = flat[start : start + _CHUNK].astype(np.float64).clip(-_LIMIT, _LIMIT)
        square = x * x
        p = np.full_like(x, highest)
        for coefficient in others:
            p *= square
            p += coefficient
        p *= x
        result[start : start + _CHUNK] = np.tanh(p, out=p)
    return result.reshape(value.shape)
