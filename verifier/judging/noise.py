"""Measures how far rounding alone can move a piece's results.

The piece is run with a few units in the last place of noise wherever a kernel may round. Cancellation, steep
functions and thresholds then show as they would between any two honest runtimes, and are not taken for faults.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx
from onnx import numpy_helper

from opblame.converters.backend import Array
from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.execution.runner import Runner
from opblame.verifier.execution.widening import widen
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.extraction import Carving
from opblame.verifier.graph.structure import DType, Node, Piece
from opblame.verifier.numerics.compare import Tolerance, chunks, compare, deviations, rms

ULPS = 4.0
SUM_ULPS = 8.0
"""Of the result's rms, for ops that add up many terms."""
HALF_ULPS = 0.5
MARGIN = 3
"""How many times the measured movement is still taken for rounding."""
DRAWS = 4
LARGE_PIECE_DRAWS = 2
LARGE_PIECE = 20
DRAW_SPACING = 1009


@dataclass(frozen=True)
class Noise:
    runners: Sequence[Runner]
    """The first that can run the piece is used."""
    shapes: Mapping[str, Tensor]
    """The graph's tensors in some run on inputs of these shapes."""
    rounded: bool = False
    """The expected values come from a finer precision, so casts and inputs have rounded too."""
    tf32: bool = False

    def explains(self, piece: Piece, feeds: Mapping[str, Tensor], wrong: Mapping[str, "Mismatch"]) -> bool:
        return is_explained(wrong, self._trials(replace(piece, outputs=tuple(wrong)), feeds))

    def _trials(self, piece: Piece, feeds: Mapping[str, Tensor]) -> Iterator[tuple[Values, ...]]:
        """For each draw of noise: the results without it, with it, and with its opposite."""
        for runner in self.runners:
            injector = _Injector(self, runner, piece)
            carving = runner.carve([piece], feeds, injector)
            if not injector.slots:
                return
            clean = runner.run_carving(carving, carving.feeds | injector.draw(0, 0), keep=True)
            if not isinstance(clean, Run) or len(clean.outputs) < len(piece.outputs):
                continue
            if not _is_repeatable(runner, piece, carving, carving.feeds | injector.draw(0, 0), clean):
                return
            for draw in draws(piece):
                runs = [runner.run_carving(carving, carving.feeds | injector.draw(draw, s), keep=True) for s in (1, -1)]
                yield (
                    clean.outputs,
                    *(r.outputs for r in runs if isinstance(r, Run) and len(r.outputs) == len(clean.outputs)),
                )
            return


@dataclass(frozen=True)
class Mismatch:
    expected: Tensor
    actual: Tensor
    tolerance: Tolerance

    def within(self, spread: Array, unstable: int) -> bool:
        """Whether the n-th largest excess error is within the n-th largest movement, for every n.

        Noise tips other elements over a threshold than the target's rounding did, so elements can't be paired.
        Ranked, one unstable element excuses one wrong element and no more. The `unstable` ones, which noise turns
        into or out of NaN or infinity, excuse only that.
        """
        want, got = self.expected.array().reshape(-1), self.actual.array().reshape(-1)
        floor, typical = self.tolerance.floor(want), rms(want) if floats.is_float(want.dtype) else 0
        excesses, movements = [], []
        lost = 0
        for a, b, moved in zip(chunks(want), chunks(got), chunks(spread), strict=True):
            errors, room = deviations(a, b, self.tolerance, floor)
            with np.errstate(all="ignore"):
                scale = room + self.tolerance.relative * typical if self.tolerance.relative else np.ones_like(room)
                lost += int(np.isinf(errors).sum())
                excesses.append(((errors - room).astype(np.float64) / scale)[(errors > room) & np.isfinite(errors)])
                movements.append((MARGIN * moved.astype(np.float64) / scale)[moved > 0])
        if lost > unstable:
            return False
        excess, movement = np.sort(np.concatenate(excesses)), np.sort(np.concatenate(movements))
        return excess.size <= movement.size and bool((excess <= movement[movement.size - excess.size :]).all())


def draws(piece: Piece) -> range:
    return range(DRAWS if len(piece.nodes) < LARGE_PIECE else LARGE_PIECE_DRAWS)


def is_explained(wrong: Mapping[str, Mismatch], trials: Iterable[Sequence[Values]]) -> bool:
    """Each trial is the results without noise, then some with it. No more are taken than it needs."""
    spreads: dict[str, Array] = {}
    unstable: dict[str, Array] = {}
    for clean, *noisy in trials:
        for name, mismatch in wrong.items():
            for run in noisy:
                if name in run and run[name].shape == clean[name].shape == mismatch.expected.shape:
                    moved = _movement(clean[name], run[name])
                    unstable[name] = unstable.get(name, False) | np.isinf(moved)
                    spreads[name] = np.maximum(spreads.get(name, 0), np.nan_to_num(moved, posinf=0))
        if all(
            name in spreads and mismatch.within(spreads[name], int(unstable[name].sum()))
            for name, mismatch in wrong.items()
        ):
            return True
    return False


def _is_repeatable(runner: Runner, piece: Piece, carving: Carving, feeds: Values, first: Run) -> bool:
    """What moves by chance must not be taken for moved by the noise."""
    kinds = {proto.op_type for node in piece.nodes for proto in runner.graph.inner_protos(node)}
    if kinds.isdisjoint({"Dropout", *ops.RANDOM}):
        return True
    again = runner.run_carving(carving, feeds, keep=True)
    return isinstance(again, Run) and all(
        name in again.outputs and compare(name, tensor, again.outputs[name], Tolerance()).agrees
        for name, tensor in first.outputs.items()
    )


def _movement(clean: Tensor, noisy: Tensor) -> Array:
    pairs = zip(chunks(clean.array().reshape(-1)), chunks(noisy.array().reshape(-1)), strict=True)
    return np.concatenate([deviations(a, b, Tolerance(), 0)[0] for a, b in pairs])


class _Injector:
    """A `Rewrite` that adds the noise. Its signs are inputs, all read from one file, so that one build serves."""

    def __init__(self, noise: Noise, runner: Runner, piece: Piece) -> None:
        self.noise = noise
        self.graph = runner.graph
        self.boundary = set(piece.inputs)
        self.cast = {name for node in piece.nodes if node.op in ops.CASTS for name in node.outputs}
        self.slots: dict[str, Tensor] = {}
        names = {name for node in piece.nodes for name in (*node.inputs, *node.outputs)}
        size = max((noise.shapes[name].size for name in names if name in noise.shapes), default=0)
        draws = np.random.default_rng(0).integers(0, 2, size + DRAW_SPACING * (DRAWS + 1) * 8, np.int8) * 2 - 1
        self.pools = runner.space.store({"1": draws, "-1": -draws, "0": np.zeros_like(draws)})

    def draw(self, number: int, sign: int) -> Values:
        pool = self.pools[str(sign)]
        return {
            name: replace(
                slot,
                offset=pool.offset
                + (position * 131 + number * position) % (DRAW_SPACING * 8)
                + number * DRAW_SPACING * 8,
            )
            for position, (name, slot) in enumerate(self.slots.items())
        }

    def __call__(self, carving: Carving, proto: onnx.NodeProto, node: Node, originals: Mapping[str, str]) -> None:
        rounds = node.op not in ops.EXACT or (self.noise.rounded and node.op in ops.CASTS)
        before = partial(self._before, carving, node) if rounds or self.noise.rounded else None
        widen(carving, proto, node, originals, before, partial(self._after, carving, node) if rounds else None)

    def _before(self, carving: Carving, node: Node, value: str, name: str) -> str:
        is_exponent = node.op == "Pow" and name == node.operand(1)  # Noise there makes a negative base's power NaN.
        dtype = carving.dtype(name)
        # The other term of a sum may be a weight that was rounded as it was folded, and cancellation shows that.
        is_operand = name in self.boundary or (name in self.cast and node.op in ("Add", "Sub"))
        if not is_operand or is_exponent or (node.op in ops.EXACT and not floats.is_half(dtype)):
            return value
        return self._disturb(carving, value, name, dtype, of_rms=False)

    def _after(self, carving: Carving, node: Node, value: str, name: str) -> str:
        sums = node.op not in ops.ROUNDED_ONCE | ops.SATURATING | ops.CASTS and node.op != "Exp"
        return self._disturb(carving, value, name, carving.dtype(name), sums, self.noise.tf32 and node.op in ops.MATRIX)

    def _disturb(
        self, carving: Carving, value: str, name: str, dtype: DType | None, of_rms: bool, tf32: bool = False
    ) -> str:
        like = self.noise.shapes.get(name)
        if (
            dtype is None
            or not floats.is_float(dtype)
            or dtype.itemsize < 2
            or like is None
            or not like.size
            or name in self.graph.static
        ):
            return value
        coarse = tf32 or floats.is_half(dtype)
        eps = floats.TF32_EPS if tf32 else floats.eps(dtype)
        wide = floats.FLOAT64 if dtype == floats.FLOAT64 else floats.FLOAT32
        slot = f"opblame:noise{len(self.slots)}"
        self.slots[slot] = replace(self.pools["0"], shape=like.shape)
        to = onnx.helper.np_dtype_to_tensor_dtype(wide)
        # Reading the value's shape keeps the runtime from casting all the noise, at once, before it starts.
        shaped = carving.emit("Reshape", [carving.feed(slot, self.slots[slot]), carving.emit("Shape", [value])])
        signs = carving.emit("Cast", [shaped], to=to)

        def constant(label: str, number: float) -> str:
            carving.model.graph.initializer.append(numpy_helper.from_array(np.array(number, wide), f"{slot}:{label}"))
            return f"{slot}:{label}"

        step = carving.emit("Mul", [signs, constant("step", (HALF_ULPS if coarse else ULPS) * eps)])
        moved = carving.emit("Mul", [value, carving.emit("Add", [step, constant("one", 1)])])
        if of_rms:
            size = (HALF_ULPS if coarse else SUM_ULPS) * eps * rms(like.array())
            moved = carving.emit("Add", [moved, carving.emit("Mul", [signs, constant("sum", size)])])
        # A mask swallows what is added to it in the same way everywhere. Noise on it would excuse any result.
        least_mask = constant("mask", min(1e30, floats.largest(dtype) / 2))
        is_mask = carving.emit("Greater", [carving.emit("Abs", [value]), least_mask])
        return carving.emit("Where", [is_mask, value, moved])
