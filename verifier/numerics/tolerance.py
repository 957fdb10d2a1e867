"""The error allowed of a piece whose inputs are the reference's own. docs/reference/method.md gives the reasons."""

import math
from collections.abc import Collection

from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import DType
from opblame.verifier.numerics.compare import Tolerance

ROUNDED_ONCE_ULPS = 4
NORMALISING_ULPS = 32
OTHER_ULPS = 300
HALF_ULPS = 1
GPU_HALF_SUM_ULPS = 16
"""GPU kernels may also accumulate in half precision."""
TF32_ULPS = 2
SHALLOW_OPS = 16
"""Past this many rounding ops, the allowance grows as independent errors do."""
SATURATION_FLOOR = 1 / 64
"""The magnitude below which a saturating op's error is taken to be absolute."""


def tolerance_for(kinds: Collection[str], dtype: DType, tf32: bool = False, gpu: bool = False) -> Tolerance:
    """`kinds` are the piece's ops, one for each node, and `dtype` is the coarsest float type that it passes through."""
    if dtype.kind == "c":
        dtype = floats.FLOAT32 if dtype.itemsize == 8 else floats.FLOAT64
    if not floats.is_float(dtype) or dtype.itemsize == 1:
        return Tolerance()
    inexact = [op for op in kinds if op not in ops.EXACT]
    eps, tiny = floats.eps(dtype), floats.smallest_normal(dtype)
    half = floats.is_half(dtype)
    matrix = not ops.MATRIX.isdisjoint(inexact)
    ulps: float
    if len(inexact) <= 1 and ops.ROUNDED_ONCE.issuperset(inexact):
        ulps = HALF_ULPS if half else ROUNDED_ONCE_ULPS
        return Tolerance(relative=ulps * eps, absolute=ulps * tiny)
    if half:
        ulps = GPU_HALF_SUM_ULPS if gpu and matrix else HALF_ULPS
    elif tf32 and matrix:
        ulps, eps = TF32_ULPS, floats.TF32_EPS
    else:
        ulps = NORMALISING_ULPS if len(inexact) == 1 and inexact[0] in ops.NORMALISING else OTHER_ULPS
    ulps *= max(1, math.sqrt(len(inexact) / SHALLOW_OPS))
    floor = 0 if ops.SATURATING.isdisjoint(inexact) else eps * SATURATION_FLOOR
    return Tolerance(relative=ulps * eps, of_rms=ulps * eps, absolute=ulps * (tiny + floor))
