"""Compares what Torch-TensorRT gave for a piece of a program with what eager PyTorch gave."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.execution.aten_runner import AtenRunner
from opblame.verifier.graph import aten_ops, floats, ops
from opblame.verifier.graph.structure import DType, Node, Piece
from opblame.verifier.judging import noise
from opblame.verifier.judging.injection import HALF_ULPS, SUM_ULPS, ULPS
from opblame.verifier.numerics.compare import Difference, Tolerance
from opblame.verifier.numerics.tolerance import tolerance_for

MOVING_LAYERS = ("SHUFFLE", "SHAPE", "SLICE", "GATHER", "CONCATENATION", "IDENTITY", "UNSQUEEZE", "SQUEEZE", "CAST")
MOST_ROUNDINGS = 8


@dataclass(frozen=True)
class AtenComparator:
    runner: AtenRunner
    values: Values
    probe: bool
    tf32: bool
    whole: bool = False
    """A piece may give float32 for float64, or a shape that broadcasts. The untouched program may not."""

    def compare(self, piece: Piece, run: Run, patient: bool = True) -> Difference:
        return Difference.worst_of(self.differences(piece, run, self.values, patient).values())

    def differences(
        self, piece: Piece, run: Run, expected: Mapping[str, Tensor], patient: bool
    ) -> dict[str, Difference]:
        """If `patient`, what rounding alone could cause is measured, and excused."""
        actual = {name: run.outputs[name] for name in piece.outputs if name in run.outputs}
        if not self.whole:
            actual |= {name: self._broadcast(name, actual[name]) for name in actual if self.is_misshapen(name, run)}
        tolerances = {name: self.tolerance(piece, name, run) for name in actual}
        return noise.compare_all(expected, actual, tolerances, partial(self._is_rounding, piece) if patient else None)

    def is_misshapen(self, name: str, run: Run) -> bool:
        """Whether its shape is wrong in a way that most readers make up for, by broadcasting."""
        want, got = self.values[name].shape, run.outputs[name].shape
        fits = len(got) <= len(want) and all(a in (1, b) for a, b in zip(got[::-1], want[::-1], strict=False))
        return want != got and (fits or (want, got) == ((), (1,)))

    def tolerance(self, piece: Piece, output: str, run: Run) -> Tolerance:
        dtype = self.values[output].dtype
        narrowed = dtype == floats.FLOAT64 and bool(run.layers)
        rounding = [node for node in piece.nodes if self._kind(node) not in ops.EXACT]
        coarsest = max([dtype, *self._floats(rounding)], key=floats.eps) if floats.is_float(dtype) else dtype
        coarsest = floats.FLOAT32 if narrowed and coarsest == dtype else coarsest
        allowed = tolerance_for([*map(self._kind, piece.nodes)], coarsest, self.tf32, self.runner.gpu)
        if floats.is_half(coarsest) and rounding:
            # PyTorch rounds an op's result once. A network rounds at each layer, and has rounded its constants.
            layers = [layer for node in rounding for layer in run.layers.get(node.name, ())]
            times = min(max(1, sum(not layer.startswith(MOVING_LAYERS) for layer in layers)), MOST_ROUNDINGS)
            allowed = Tolerance(times * allowed.relative, times * allowed.of_rms, times * allowed.absolute)
        given_single = output in run.outputs and run.outputs[output].dtype == floats.FLOAT32
        return replace(allowed, finite_only=self.probe, same_dtype=self.whole or not (narrowed and given_single))

    def is_faithful(self, piece: Piece) -> bool:
        """Whether PyTorch itself gives the traced values for the piece, once that is cut out and in the toolchain."""
        results = self.runner.eager(piece, self.values, {})
        return results is not None and self.compare(piece, Run(results)).agrees

    def _broadcast(self, name: str, actual: Tensor) -> Tensor:
        shape = self.values[name].shape
        array = np.broadcast_to(actual.array(), shape or (1,)).reshape(shape)
        return self.runner.space.store({name: array})[name]

    def _kind(self, node: Node) -> str:
        gives_floats = any(floats.is_float(self.values[name].dtype) for name in node.outputs if name in self.values)
        return aten_ops.kind_of(node) if gives_floats else "Identity"

    def _floats(self, nodes: Iterable[Node]) -> set[DType]:
        names = (name for node in nodes for name in (*node.inputs, *node.outputs) if name in self.values)
        return {dtype for name in names if floats.is_float(dtype := self.values[name].dtype) and dtype.itemsize > 1}

    def _shake(self, node: Node) -> tuple[float, float]:
        kind = self._kind(node)
        dtype = max(self._floats([node]), key=floats.eps, default=floats.FLOAT32)
        dtype = floats.FLOAT32 if dtype == floats.FLOAT64 and not self.whole else dtype
        tf32 = self.tf32 and kind in ops.MATRIX and not floats.is_half(dtype)
        eps = floats.TF32_EPS if tf32 else floats.eps(dtype)
        each, summed = (HALF_ULPS,) * 2 if tf32 or floats.is_half(dtype) else (ULPS, SUM_ULPS)
        return each * eps, 0 if kind in ops.ROUNDED_ONCE or kind in ops.SATURATING - ops.MATRIX else summed * eps

    def _is_rounding(self, piece: Piece, wrong: Mapping[str, noise.Excess]) -> set[str]:
        shakes = {node.name: self._shake(node) for node in piece.nodes if self._kind(node) not in ops.EXACT}
        piece = replace(piece, outputs=tuple(wrong))
        clean = self.runner.eager(piece, self.values, {}) if shakes else None
        if not clean or clean.keys() != wrong.keys():
            return set()
        trials = (
            [clean, *(self.runner.eager(piece, self.values, shakes, draw, sign) or {} for sign in (1, -1))]
            for draw in noise.draws(piece)
        )
        return noise.explained(wrong, trials)
