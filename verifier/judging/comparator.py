"""Compares what a runtime gave for a piece of an ONNX graph with what was expected of it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import DType, Graph, Piece, with_inner
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.judging.noise import Excess, Noise, compare_all
from opblame.verifier.numerics.compare import Difference, Tolerance, compare, largest_error, relative_noise
from opblame.verifier.numerics.tolerance import tolerance_for

HALF_NOISE_LIMIT = 0.2
"""Past this share of the signal, a loss of precision is a fault even though rounding explains it."""
RESIDUAL = 1e-4
"""What a loop that converges leaves over is all rounding, and rightly so."""
TIES = 0.02
"""The share of codes that may be one step off. Another way of rounding moves far more."""


@dataclass(frozen=True)
class Comparator:
    graph: Graph
    feeds: Mapping[str, Tensor]
    noise: Noise
    folder: Path
    probe: bool = False
    gpu: bool = False
    across_graphs: bool = False
    """What is expected comes from another graph or framework."""
    noise_limit: float = HALF_NOISE_LIMIT

    def compare(
        self, piece: Piece, expected: Mapping[str, Tensor], actual: Values, also: tuple[str, ...] = ()
    ) -> Difference:
        return Difference.worst_of(self.differences(piece, expected, actual, also).values())

    def differences(
        self,
        piece: Piece,
        expected: Mapping[str, Tensor],
        actual: Values,
        also: tuple[str, ...] = (),
        patient: bool = True,
    ) -> dict[str, Difference]:
        """`also` are further ops that had a part in the expected values. If `patient`, rounding noise is excused."""
        tolerances = self.tolerances(piece, {name: expected[name].dtype for name in piece.outputs}, also)
        may_round = patient and piece.nodes and not self._is_plain_arithmetic(piece, also)
        return compare_all(expected, actual, tolerances, partial(self._is_rounding, piece) if may_round else None)

    def strict(self) -> "Comparator":
        """One that excuses nothing as measured rounding noise."""
        return replace(self, noise=replace(self.noise, runners=[]))

    def unrounded(self, steps: bool = False) -> "Comparator":
        """One that also accepts results for which a rounding to half precision, or with `steps` any, was left out."""
        return replace(self, noise=replace(self.noise, rounded=True, steps=steps), noise_limit=math.inf)

    def tolerances(self, piece: Piece, dtypes: Mapping[str, DType], also: tuple[str, ...] = ()) -> dict[str, Tolerance]:
        """For some of its outputs. The piece is gone through once, since it may be a whole model with many."""
        nodes = list(with_inner(piece.nodes))
        kinds = [node.op for node in nodes]
        counted = max(kinds, also, key=_inexact) if also else kinds
        # A cast's rounding is prescribed, unless the expected values never went through it.
        rounding = (node for node in nodes if node.op not in ops.EXACT or self.noise.rounded)
        types = {each for node in rounding for each in self.graph.dtypes_at(node)}
        derived: dict[DType, Tolerance] = {}
        tolerances = {}
        for output, dtype in dtypes.items():
            own = self.feeds[output].dtype if output in self.feeds else self.graph.dtype(output) or dtype
            candidates = [t for t in (dtype, own, *types) if t and floats.is_float(t) and t.itemsize > 1]
            coarsest = max(candidates, key=floats.eps, default=dtype) if floats.is_float(dtype) else dtype
            if coarsest not in derived:
                derived[coarsest] = tolerance_for(counted, coarsest, self.noise.tf32, self.gpu)
            tolerances[output] = self._fitted(derived[coarsest], output, dtype, own)
        return tolerances

    def _fitted(self, tolerance: Tolerance, output: str, dtype: DType, own: DType) -> Tolerance:
        if floats.is_float(dtype) and (maker := self.graph.producer.get(output)) and maker.op == "Mod":
            tolerance = replace(
                tolerance, absolute=tolerance.absolute + tolerance.relative * self._largest(maker.operand(0))
            )
        if not (self.across_graphs or self.probe):
            return tolerance
        retyped = self.across_graphs and output not in self.graph.outputs and _interchangeable(dtype, own)
        return replace(
            tolerance,
            masks_equal=self.across_graphs,
            finite_only=self.probe,
            same_dtype=not (retyped or (self.across_graphs and floats.is_float(dtype) and floats.is_half(own))),
        )

    def within_precision(self, piece: Piece, expected: Mapping[str, Tensor], actual: Values, dtype: DType) -> bool:
        """Whether the results would be right if the piece were meant to compute in `dtype`."""
        tolerance = replace(
            tolerance_for([*(node.op for node in piece.nodes), "Cast in", "Cast out"], dtype), same_dtype=False
        )
        return all(compare(name, expected[name], actual[name], tolerance).agrees for name in piece.outputs)

    def _is_rounding(self, piece: Piece, wrong: Mapping[str, Excess]) -> set[str]:
        if self.noise.rounded:
            wrong = {name: excess for name, excess in wrong.items() if not _is_swamped(excess, self.noise_limit)}
        ties = {name for name, excess in wrong.items() if self._only_breaks_ties(name, excess)}
        wrong = {name: excess for name, excess in wrong.items() if name not in ties}
        return ties | (self.noise.explained(piece, self.feeds, wrong) if wrong else set())

    def _only_breaks_ties(self, name: str, excess: Excess) -> bool:
        """Of a requantisation, whose product is all but halfway between two codes now and then."""
        maker, want, got = self.graph.producer.get(name), excess.expected.array(), excess.actual.array()
        if not (maker and maker.op in ops.REQUANTISING and want.dtype.kind in "iu"):
            return False
        steps = np.abs(want.astype(np.int32) - got)
        return bool(steps.max() <= 1 and np.count_nonzero(steps) <= max(1, TIES * steps.size))

    def _read(self, name: str) -> Array:
        if name in self.graph.weights:
            return weight_array(self.graph.weights[name], self.folder)
        return (self.feeds.get(name) or self.noise.shapes[name]).array()

    def _largest(self, name: str) -> float:
        """A remainder is a difference of numbers as large as the dividend."""
        array = self._read(name).astype(np.float64) if self._can_read(name) else np.empty(0)
        return float(np.abs(array[np.isfinite(array)]).max(initial=0))

    def _is_plain_arithmetic(self, piece: Piece, also: tuple[str, ...]) -> bool:
        inexact = [node for node in piece.nodes if node.op not in ops.EXACT]
        if self.noise.rounded or len(inexact) != 1 or inexact[0].op not in ops.ARITHMETIC or _inexact(also) > 1:
            return False
        terms = [self.graph.weights[name] for name in inexact[0].inputs if name in self.graph.weights]
        if self.across_graphs and inexact[0].op in ("Add", "Sub") and any(math.prod(w.dims) > 1 for w in terms):
            return False  # The weight may have been rounded as a factor was folded into it, as aten's `alpha` is.
        return inexact[0] is piece.nodes[-1] and not floats.is_half(self.graph.dtype(inexact[0].outputs[0]))

    def _can_read(self, name: str) -> bool:
        return name in self.graph.weights or name in self.feeds or name in self.noise.shapes


def is_drowned(expected: Tensor, actual: Tensor) -> bool:
    """Whether a difference is so large that to excuse it as rounding proves nothing."""
    return relative_noise(expected, actual) > HALF_NOISE_LIMIT and largest_error(expected, actual) > RESIDUAL


def _inexact(kinds: Collection[str]) -> float:
    return sum(0 if op in ops.EXACT else 1 if op in ops.ROUNDED_ONCE else 1.5 for op in kinds)


def _interchangeable(a: DType, b: DType) -> bool:
    return floats.is_float(a) == floats.is_float(b)


def _is_swamped(excess: Excess, limit: float) -> bool:
    if not floats.is_float(excess.expected.dtype):
        return False
    noise = relative_noise(excess.expected, excess.actual)
    return noise > limit or math.isnan(noise)
