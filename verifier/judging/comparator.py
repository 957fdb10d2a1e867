"""Weighs what a runtime gave for a piece against what was expected of it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import DType, Graph, Node, Piece
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.judging.noise import Mismatch, Noise
from opblame.verifier.numerics import ambiguity
from opblame.verifier.numerics.compare import Difference, Tolerance, chunks, compare, relative_noise
from opblame.verifier.numerics.tolerance import tolerance_for

HALF_NOISE_LIMIT = 0.2
"""Past this share of the signal, a loss of precision is a fault even though rounding explains it."""


@dataclass(frozen=True)
class Scales:
    graph: Graph
    feeds: Mapping[str, Tensor]
    noise: Noise
    folder: Path
    probe: bool = False
    gpu: bool = False
    across_graphs: bool = False
    """What is expected comes from another graph or framework."""
    noise_limit: float = HALF_NOISE_LIMIT
    latitude: bool = True
    """Random and undefined results are accepted. Not so where the source had one right answer."""

    def weigh(
        self, piece: Piece, expected: Mapping[str, Tensor], actual: Values, also: tuple[str, ...] = ()
    ) -> Difference:
        """The worst of the piece's outputs. `also` are further ops that had a part in the expected values."""
        differences, wrong = [], {}
        for name in piece.outputs:
            tolerance = self.tolerance(piece, name, expected[name].dtype, also)
            differences.append(compare(name, expected[name], actual[name], tolerance))
            if not differences[-1].agrees:
                wrong[name] = Mismatch(expected[name], actual[name], tolerance)
        worst = max(differences, key=lambda difference: (difference.kind in ("shape", "dtype"), difference.score))
        if not wrong or not piece.nodes or worst.kind in ("shape", "dtype"):
            return worst
        if self.why_open(piece) or self._is_tie(piece, expected, actual):
            return Difference(0, permitted=True)
        if self.noise.rounded and any(_is_swamped(mismatch, self.noise_limit) for mismatch in wrong.values()):
            return worst
        if self._is_plain_arithmetic(piece, also):
            return worst
        return worst.excused() if self.noise.explains(piece, self.feeds, wrong) else worst

    def tolerance(self, piece: Piece, output: str, dtype: DType, also: tuple[str, ...] = ()) -> Tolerance:
        kinds = [proto.op_type for node in piece.nodes for proto in self.graph.inner_protos(node)]
        own = self.feeds[output].dtype if output in self.feeds else self.graph.dtype(output) or dtype
        coarsest = dtype
        if floats.is_float(dtype):
            # A cast's rounding is prescribed, unless the expected values never went through it.
            rounding = [n for n in piece.nodes if n.op not in ops.EXACT or self.noise.rounded]
            types = {self.graph.dtype(name) for node in rounding for name in (*node.inputs, *node.outputs)}
            candidates = [t for t in (dtype, own, *types) if t and floats.is_float(t) and t.itemsize > 1]
            coarsest = max(candidates, key=floats.eps, default=dtype)
        tolerance = tolerance_for(max(kinds, also, key=_inexact), coarsest, self.noise.tf32, self.gpu)
        if floats.is_float(dtype) and (maker := self.graph.producer.get(output)) and maker.op == "Mod":
            tolerance = replace(
                tolerance, absolute=tolerance.absolute + tolerance.relative * self._largest(maker.operand(0))
            )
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

    def why_open(self, piece: Piece) -> str:
        for node in piece.nodes if self.latitude else ():
            readable = all(map(self._can_read, node.inputs))
            if reason := (readable or self.graph.may_be_random(node)) and ambiguity.why_open(
                self.graph, node, self.read
            ):
                return reason
        return ""

    def draws(self, node: Node) -> bool:
        return all(map(self._can_read, filter(None, node.proto.input[1:]))) and ambiguity.draws(node, self.read)

    def read(self, name: str) -> Array:
        if name in self.graph.weights:
            return weight_array(self.graph.weights[name], self.folder)
        return (self.feeds.get(name) or self.noise.shapes[name]).array()

    def _largest(self, name: str) -> float:
        """A remainder is a difference of numbers as large as the dividend."""
        array = self.read(name).astype(np.float64) if self._can_read(name) else np.empty(0)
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

    def _is_tie(self, piece: Piece, expected: Mapping[str, Tensor], actual: Values) -> bool:
        node = piece.nodes[-1]
        if (
            node.op not in ("TopK", "MaxPool")
            or not self._can_read(node.operand(0))
            or not set(piece.outputs) <= set(node.outputs)
        ):
            return False
        want, got = ({name: side[name].array() for name in piece.outputs} for side in (expected, actual))
        return ambiguity.is_another_tie_break(node, self.read, want, got, free=self.across_graphs)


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


def _inexact(kinds: Collection[str]) -> float:
    return sum(0 if op in ops.EXACT else 1 if op in ops.ROUNDED_ONCE else 1.5 for op in kinds)


def _interchangeable(a: DType, b: DType) -> bool:
    return floats.is_float(a) == floats.is_float(b)


def _is_swamped(mismatch: Mismatch, limit: float) -> bool:
    if not floats.is_float(mismatch.expected.dtype):
        return False
    noise = relative_noise(mismatch.expected, mismatch.actual)
    return noise > limit or math.isnan(noise)
