"""Holds the codes of a product's weights against the source's floats, where the quantiser has plainly rounded those."""

import math
from collections.abc import Iterator

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.integer_products import WEIGHT_OPERANDS
from opblame.converters.process.runtime import Run
from opblame.verifier.blame.regions import Regions
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Piece
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.numerics.compare import Difference
from opblame.verifier.numerics.fidelity import FEW, LEAST_GAIN

OPERANDS = WEIGHT_OPERANDS | {"ConvInteger": (1, 3)}
SCALED = ("DequantizeLinear", "QLinearMatMul", "QLinearConv", "QGemm")
"""The operand before the zero point is the scale. An op that gives plain sums leaves that to another."""
KEEP_WEIGHTS = ops.RESHAPING | ops.READS_SHAPE_ONLY | {"Add", "Relu", "Clip"}
"""Any other op beside the product may have been folded into its weights."""
LOOKED_AT = 2**14
HALF_STEP = 0.501
PLAINLY_ROUNDED, ALL_ROUNDED = 0.6, 0.9
FAR_STEPS = 4


def wrong_codes(regions: Regions, piece: Piece, run: Run) -> Difference:
    """A quantiser that trains or rescales weights leaves few of them plainly rounded, and is not judged here."""
    source = regions.conversion.source
    nodes = [node for node in regions.source_nodes(piece) if node.op not in KEEP_WEIGHTS]
    if len(nodes) != 1 or nodes[0].op not in ops.MATRIX or not (weight := source.weights.get(nodes[0].operand(1))):
        return Difference(0)
    fits = []
    for exact, codes, is_stated in _sides(regions, piece, weight_array(weight, regions.space.folder)):
        offset, gain = np.rint(np.median(exact - codes)), float(exact @ codes / (exact @ exact))
        steps = np.abs(exact - codes - offset)
        fits.append((np.mean(steps <= HALF_STEP), -offset, np.mean(steps > FAR_STEPS)))
        is_scaled = np.mean(np.abs(exact * gain - codes) <= HALF_STEP) > ALL_ROUNDED > fits[-1][0] + 1 - ALL_ROUNDED
        if is_stated and is_scaled and abs(gain - 1) > LEAST_GAIN:
            message = f"Its weights are {gain:.3g} times as large as the source's. A scale is wrong"
            return Difference(math.inf, message=message)
    plain, offset, far = max(fits, default=(0, 0, 0))
    if plain < PLAINLY_ROUNDED or not (offset or far):
        return Difference(0)
    if offset:
        return Difference(math.inf, message=f"Its weights are all off by {offset:g} steps. A zero point is wrong")
    message = f"Most of its weights are the source's, rounded, but {far:.2%} are over {FAR_STEPS} steps off"
    return Difference(math.inf, message=message)


def _sides(regions: Regions, piece: Piece, weights: Array) -> Iterator[tuple[Array, Array, bool]]:
    """For each constant that could be the scale: weights and codes in its steps, and whether the op says that it is."""
    graph, folder = regions.conversion.derived, regions.space.folder
    constants = {name: weight_array(graph.weights[name], folder) for name in piece.inputs if name in graph.weights}
    scales = [array for array in constants.values() if floats.is_float(array.dtype) and array.ndim < 2]
    chosen = (
        np.random.default_rng(0).integers(weights.size, size=LOOKED_AT)
        if weights.size > LOOKED_AT
        else np.arange(weights.size)
    )
    at = np.unravel_index(chosen, weights.shape)
    for node in (each for each in piece.nodes if each.op in OPERANDS):
        codes, zero = (constants.get(node.operand(position)) for position in OPERANDS[node.op])
        is_known = zero is not None or not node.operand(OPERANDS[node.op][1])
        if codes is None or codes.shape != weights.shape or floats.is_float(codes.dtype) or not is_known:
            continue
        own, zero = codes[at].astype(np.float64), np.zeros(1) if zero is None else zero
        stated = constants.get(node.operand(OPERANDS[node.op][1] - 1)) if node.op in SCALED else None
        for scale in scales if stated is None else [stated] * (stated.ndim < 2):
            for axis in (each for each in range(weights.ndim) if {scale.size, zero.size} <= {1, weights.shape[each]}):
                step, base = (each.reshape(-1)[at[axis] % each.size].astype(np.float64) for each in (scale, zero))
                with np.errstate(all="ignore"):
                    exact = weights[at] / step
                steps = exact + base - own
                is_clipped = ((own == own.max()) & (steps > 0)) | ((own == own.min()) & (steps < 0))
                if (telling := np.isfinite(steps) & (np.abs(exact) >= 1) & ~is_clipped).sum() >= FEW**2:
                    yield exact[telling], (own - base)[telling], stated is not None
