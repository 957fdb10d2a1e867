"""Measures how far rounding alone can move a piece's results.

The piece is run with a few units in the last place of noise wherever a kernel may round. Cancellation, steep
functions and thresholds then show as they would between any two honest runtimes, and are not taken for faults.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx

from opblame.converters.backend import Array
from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.execution.runner import Runner
from opblame.verifier.execution.widening import widen
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.extraction import Extraction
from opblame.verifier.graph.structure import DType, Graph, Node, Piece, with_inner
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.numerics.compare import Difference, Tolerance, chunks, compare, deviations, rms

ULPS = 4.0
SUM_ULPS = 8.0
"""Of the result's rms, for ops that add up many terms."""
HALF_ULPS = 0.5
MARGIN = 3
"""How many times the measured movement is still taken for rounding."""
STEP_MARGIN = 1.01
"""A quantiser's step is exact, and already twice what skipping its rounding moves a value by."""
INT8_STEPS = 127
INT8_ACCURACY = 4
DRAWS = 4
LARGE_PIECE_DRAWS = 2
LARGE_PIECE = 20
DRAW_SPACING = 1009
PHASES = 64
HASH_TURNS = 1e5
KEEP_WHOLE = frozenset({"Add", "Sub", "Mul", "CumSum", "ReduceSum", *ops.CASTS})
MOST_WHOLE = 256
"""Every float type of 16 bits or more holds the whole numbers up to this."""


@dataclass(frozen=True)
class Noise:
    runners: Sequence[Runner]
    """The first that can run the piece is used."""
    shapes: Mapping[str, Tensor]
    """The graph's tensors in some run on inputs of these shapes."""
    rounded: bool = False
    """The expected values come from a finer precision, so casts and inputs have rounded too."""
    tf32: bool = False
    steps: bool = False
    """Each quantiser may also round the other way, or not at all."""

    def explained(self, piece: Piece, feeds: Mapping[str, Tensor], wrong: Mapping[str, "Excess"]) -> set[str]:
        trials = self._trials(replace(piece, outputs=tuple(wrong)), feeds)
        return explained(wrong, trials, STEP_MARGIN if self.steps else MARGIN)

    def _trials(self, piece: Piece, feeds: Mapping[str, Tensor]) -> Iterator[tuple[Values, ...]]:
        """For each draw of noise: the results without it, with it, and with its opposite."""
        for runner in self.runners:
            injector = _Injector(self, runner, piece)
            extraction = runner.extract([piece], feeds, injector)
            if not injector.slots:
                return
            clean = runner.run_extraction(extraction, extraction.feeds | injector.draw(0, 0), keep=True)
            if not isinstance(clean, Run) or len(clean.outputs) < len(piece.outputs):
                continue
            if not _is_repeatable(runner, piece, extraction, extraction.feeds | injector.draw(0, 0), clean):
                return
            for draw in draws(piece):
                runs = [
                    runner.run_extraction(extraction, extraction.feeds | injector.draw(draw, s), keep=True)
                    for s in (1, -1)
                ]
                yield (
                    clean.outputs,
                    *(r.outputs for r in runs if isinstance(r, Run) and len(r.outputs) == len(clean.outputs)),
                )
            return


@dataclass(frozen=True)
class Excess:
    """Two tensors that differ by more than is allowed."""

    expected: Tensor
    actual: Tensor
    tolerance: Tolerance

    def within(self, spread: Array, unstable: int, margin: float = MARGIN) -> bool:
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
                movements.append((margin * moved.astype(np.float64) / scale)[moved > 0])
        if lost > unstable:
            return False
        excess, movement = np.sort(np.concatenate(excesses)), np.sort(np.concatenate(movements))
        return excess.size <= movement.size and bool((excess <= movement[movement.size - excess.size :]).all())


def draws(piece: Piece) -> range:
    return range(DRAWS if len(piece.nodes) < LARGE_PIECE else LARGE_PIECE_DRAWS)


def explained(wrong: Mapping[str, Excess], trials: Iterable[Sequence[Values]], margin: float = MARGIN) -> set[str]:
    """The tensors that noise accounts for. Each trial is the results without it, then some with it.

    No more trials are taken than it needs.
    """
    spreads: dict[str, Array] = {}
    unstable: dict[str, Array] = {}
    found: set[str] = set()
    for clean, *noisy in trials:
        for name in wrong.keys() - found:
            for run in noisy:
                if name in run and run[name].shape == clean[name].shape == wrong[name].expected.shape:
                    moved = _movement(clean[name], run[name])
                    unstable[name] = unstable.get(name, False) | np.isinf(moved)
                    spreads[name] = np.maximum(spreads.get(name, 0), np.nan_to_num(moved, posinf=0))
            if name in spreads and wrong[name].within(spreads[name], int(unstable[name].sum()), margin):
                found.add(name)
        if len(found) == len(wrong):
            break
    return found


def compare_all(
    expected: Mapping[str, Tensor],
    actual: Mapping[str, Tensor],
    tolerances: Mapping[str, Tolerance],
    is_rounding: Callable[[Mapping[str, Excess]], Collection[str]] | None,
) -> dict[str, Difference]:
    """Those beyond their tolerance in values are put to `is_rounding`, which names the ones to excuse."""
    differences = {name: compare(name, expected[name], actual[name], each) for name, each in tolerances.items()}
    wrong = {
        name: Excess(expected[name], actual[name], tolerances[name])
        for name, difference in differences.items()
        if not difference.agrees and difference.kind not in ("shape", "dtype")
    }
    excused = is_rounding(wrong) if wrong and is_rounding else ()
    return {name: difference.excused() if name in excused else difference for name, difference in differences.items()}


def _is_repeatable(runner: Runner, piece: Piece, extraction: Extraction, feeds: Values, first: Run) -> bool:
    """What moves by chance must not be taken for moved by the noise."""
    if not any(node.may_draw for node in piece.nodes):
        return True
    again = runner.run_extraction(extraction, feeds, keep=True)
    return isinstance(again, Run) and all(
        name in again.outputs and compare(name, tensor, again.outputs[name], Tolerance()).agrees
        for name, tensor in first.outputs.items()
    )


def _may_round_to_int8(node: Node) -> bool:
    """Its input, by the model's own leave."""
    return node.op == "MatMulNBits" and node.attribute("accuracy_level") == INT8_ACCURACY


def _casts_integers(node: Node, graph: Graph) -> bool:
    dtype = (node.body or graph).dtype(node.inputs[0])
    return dtype is not None and not floats.is_float(dtype)


def _movement(clean: Tensor, noisy: Tensor) -> Array:
    pairs = zip(chunks(clean.array().reshape(-1)), chunks(noisy.array().reshape(-1)), strict=True)
    return np.concatenate([deviations(a, b, Tolerance(), 0)[0] for a, b in pairs])


class _Injector:
    """An `Adapter` that adds the noise. Its signs are inputs, all read from one file, so that one build serves."""

    def __init__(self, noise: Noise, runner: Runner, piece: Piece) -> None:
        self.noise = noise
        self.graph, self.folder = runner.graph, runner.space.folder
        self.boundary = set(piece.inputs)
        casts = (node for node in with_inner(piece.nodes) if node.op in ops.CASTS)
        self.cast = {node.outputs[0] for node in casts if not _casts_integers(node, self.graph)}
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

    def __call__(self, extraction: Extraction, proto: onnx.NodeProto, node: Node, originals: Mapping[str, str]) -> None:
        rounds = node.op not in ops.EXACT or (self.noise.rounded and node.op in ops.CASTS)
        before = partial(self._before, extraction, node) if rounds or self.noise.rounded else None
        widen(extraction, proto, node, originals, before, partial(self._after, extraction, node) if rounds else None)

    def _before(self, extraction: Extraction, node: Node, value: str, name: str) -> str:
        is_exponent = node.op == "Pow" and name == node.operand(1)  # Noise there makes a negative base's power NaN.
        dtype = extraction.dtype(name)
        if (self.noise.steps or _may_round_to_int8(node)) and (step := self._step(extraction, node, name)):
            return self._disturb(extraction, value, name, dtype, step / 2)
        # The other term of a sum may be a weight that was rounded as it was folded, and cancellation shows that.
        is_given = name not in node.body.producer if node.body and not node.body.formals else name in self.boundary
        is_operand = is_given or (name in self.cast and node.op in ("Add", "Sub"))
        if (
            not is_operand
            or is_exponent
            or (node.op in ops.EXACT and not floats.is_half(dtype))
            or self._is_whole(name)
        ):
            return value
        return self._disturb(extraction, value, name, dtype)

    def _is_whole(self, name: str) -> bool:
        """No kernel rounds a mask or a count. Noise on one, as in (1 - mask) * -3e38, would excuse any result."""
        if name in self.graph.weights:
            array = weight_array(self.graph.weights[name], self.folder)
        elif like := self.noise.shapes.get(name):
            array = like.array()
        else:
            return False
        parts = (part.astype(np.float64) for part in chunks(array.reshape(-1)))
        return array.dtype.kind not in "OUc" and all(
            np.all(p == p.round().clip(-MOST_WHOLE, MOST_WHOLE)) for p in parts
        )

    def _step(self, extraction: Extraction, node: Node, name: str) -> float:
        """Of the quantiser that takes this tensor. A product with quantised weights may be given one by a runtime."""
        graph, like = self.graph, self.noise.shapes.get(name)
        if extraction.graph is not graph or name != node.operand(0) or not like or not floats.is_float(like.dtype):
            return 0
        if node.op == "QuantizeLinear":
            weight, computed = graph.weights.get(node.operand(1)), self.noise.shapes.get(node.operand(1))
            scale = weight_array(weight, extraction.folder) if weight else computed.array() if computed else np.zeros(1)
            return float(np.abs(scale).min())
        makers = [getattr(graph.producer.get(operand), "op", "") for operand in node.inputs[:2]]
        takes_floats = makers[:1] != ["DequantizeLinear"] or name in self.boundary
        if node.op in ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulNBits") or (
            node.op in ("MatMul", "Gemm") and makers[1:] == ["DequantizeLinear"] and takes_floats
        ):
            return float(np.abs(like.array()).max(initial=0)) / INT8_STEPS
        return 0

    def _after(self, extraction: Extraction, node: Node, value: str, name: str) -> str:
        if node.op in KEEP_WHOLE and all(map(self._is_whole, (name, *node.inputs))):
            return value
        sums = node.op not in ops.ROUNDED_ONCE | ops.SATURATING | ops.CASTS and node.op != "Exp"
        dtype, tf32 = extraction.dtype(name), self.noise.tf32 and node.op in ops.MATRIX
        return self._disturb(extraction, value, name, dtype, None if sums else 0, tf32)

    def _disturb(
        self,
        extraction: Extraction,
        value: str,
        name: str,
        dtype: DType | None,
        added: float | None = 0,
        tf32: bool = False,
    ) -> str:
        """`added` is the size of the noise that does not go with each element. None takes that of a long sum."""
        is_inside = extraction.root is not extraction
        like = None if is_inside else self.noise.shapes.get(name)
        is_float = dtype is not None and floats.is_float(dtype) and dtype.itemsize > 1
        if not (dtype and is_float and (is_inside or (like and like.size))) or name in extraction.graph.static:
            return value
        coarse = tf32 or floats.is_half(dtype)
        eps = floats.TF32_EPS if tf32 else floats.eps(dtype)
        wide = floats.FLOAT64 if dtype == floats.FLOAT64 else floats.FLOAT32
        emit = extraction.emit

        def constant(number: float) -> str:
            return extraction.constant(np.array(number, wide))

        size = emit("Abs", [value])
        # A mask swallows what is added to it in the same way everywhere. Noise on it would excuse any result.
        is_mask = emit("Greater", [size, constant(min(1e30, floats.largest(dtype) / 2))])
        to = onnx.helper.np_dtype_to_tensor_dtype(wide)
        if like:
            # Reading the value's shape keeps the runtime from casting all the noise, at once, before it starts.
            signs = emit("Cast", [emit("Reshape", [self._slot(extraction, like.shape), emit("Shape", [value])])], to=to)
        else:
            # Sizes in a body may change from trip to trip, so there each sign is a hash of its value's low bits.
            swing, phase = (emit("Cast", [self._slot(extraction, shape)], to=to) for shape in ((), (PHASES,)))
            phase = emit("Mul", [emit("ReduceMean", [phase], keepdims=0), constant(len(self.slots))])
            angle = emit("Mul", [emit("Log", [emit("Add", [size, constant(1e-30)])]), constant(HASH_TURNS)])
            signs = emit("Mul", [emit("Sign", [emit("Sin", [emit("Add", [angle, phase])])]), swing])
        step = emit("Mul", [signs, constant((HALF_ULPS if coarse else ULPS) * eps)])
        moved = emit("Mul", [value, emit("Add", [step, constant(1)])])
        share = (HALF_ULPS if coarse else SUM_ULPS) * eps
        if added is None and not like:
            tame = emit("Where", [is_mask, constant(0), value])
            typical = emit("Sqrt", [emit("ReduceMean", [emit("Mul", [tame, tame])], keepdims=0)])
            moved = emit("Add", [moved, emit("Mul", [signs, emit("Mul", [typical, constant(share)])])])
        elif added := share * rms(like.array()) if added is None and like else added:
            moved = emit("Add", [moved, emit("Mul", [signs, constant(added)])])
        return emit("Where", [is_mask, value, moved])

    def _slot(self, extraction: Extraction, shape: tuple[int, ...]) -> str:
        name = f"opblame:noise{len(self.slots)}"
        self.slots[name] = replace(self.pools["0"], shape=shape)
        return extraction.root.feed(name, self.slots[name])
