"""Adds noise to a piece, wherever a kernel may round."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import onnx

from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.execution.runner import Runner
from opblame.verifier.execution.widening import widen
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.extraction import Extraction
from opblame.verifier.graph.structure import DType, Graph, Node, Piece, with_inner
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.numerics.compare import chunks, rms

ULPS = 4.0
SUM_ULPS = 8.0
"""Of the result's rms, for ops that add up many terms."""
HALF_ULPS = 0.5
INT8_STEPS = 127
INT8_ACCURACY = 4
DRAWS = 4
DRAW_SPACING = 1009
SHARED_POOL = 2**16
PHASES = 64
HASH_TURNS = 1e5
KEEP_WHOLE = frozenset({"Add", "Sub", "Mul", "CumSum", "ReduceSum", *ops.CASTS})
MOST_WHOLE = 256
"""Every float type of 16 bits or more holds the whole numbers up to this."""

_MEASURED: WeakKeyDictionary[Tensor, tuple[float, float]] = WeakKeyDictionary()
_SHARED_POOLS: WeakKeyDictionary[Workspace, Values] = WeakKeyDictionary()


class Injector:
    """An `Adapter` that adds the noise. Its signs are inputs, all read from one file, so that one build serves."""

    def __init__(
        self,
        runner: Runner,
        piece: Piece,
        shapes: Mapping[str, Tensor],
        rounded: bool,
        tf32: bool,
        steps: bool,
        is_traced: bool,
    ) -> None:
        """Four are those of `Noise`. Where the piece `is_traced`, `shapes` has its very values."""
        self.is_traced = is_traced
        self.shapes, self.rounded, self.tf32, self.steps = shapes, rounded, tf32, steps
        self._wholes: dict[str, bool] = {}
        self.graph, self.folder = runner.graph, runner.space.folder
        self.boundary = set(piece.inputs)
        casts = (node for node in with_inner(piece.nodes) if node.op in ops.CASTS)
        self.cast = {node.outputs[0] for node in casts if not _casts_integers(node, self.graph)}
        self.slots: dict[str, Tensor] = {}
        names = {name for node in piece.nodes for name in (*node.inputs, *node.outputs)}
        size = max((shapes[name].size for name in names if name in shapes), default=0)
        self.pools = _pools(runner.space, size)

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
        rounds = node.op not in ops.EXACT or (self.rounded and node.op in ops.CASTS)
        before = partial(self._before, extraction, node) if rounds or self.rounded else None
        widen(extraction, proto, node, originals, before, partial(self._after, extraction, node) if rounds else None)

    def _before(self, extraction: Extraction, node: Node, value: str, name: str) -> str:
        is_exponent = node.op == "Pow" and name == node.operand(1)  # Noise there makes a negative base's power NaN.
        dtype = extraction.dtype(name)
        if (self.steps or _may_round_to_int8(node)) and (step := self._step(extraction, node, name)):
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
        if name not in self._wholes:
            self._wholes[name] = self._holds_whole_numbers(name)
        return self._wholes[name]

    def _holds_whole_numbers(self, name: str) -> bool:
        if name in self.graph.weights:
            array = weight_array(self.graph.weights[name], self.folder)
        elif like := self.shapes.get(name):
            array = like.array()
        else:
            return False
        parts = (part.astype(np.float64) for part in chunks(array.reshape(-1)))
        return array.dtype.kind not in "OUc" and all(
            np.all(p == p.round().clip(-MOST_WHOLE, MOST_WHOLE)) for p in parts
        )

    def _step(self, extraction: Extraction, node: Node, name: str) -> float:
        """Of the quantiser that takes this tensor. A product with quantised weights may be given one by a runtime."""
        graph, like = self.graph, self.shapes.get(name)
        if extraction.graph is not graph or name != node.operand(0) or not like or not floats.is_float(like.dtype):
            return 0
        if node.op == "QuantizeLinear":
            weight, computed = graph.weights.get(node.operand(1)), self.shapes.get(node.operand(1))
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
        dtype, tf32 = extraction.dtype(name), self.tf32 and node.op in ops.MATRIX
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
        like = None if is_inside else self.shapes.get(name)
        is_float = dtype is not None and floats.is_float(dtype) and dtype.itemsize > 1
        if not (dtype and is_float and (is_inside or (like and like.size))) or name in extraction.graph.static:
            return value
        coarse = tf32 or floats.is_half(dtype)
        eps = floats.TF32_EPS if tf32 else floats.eps(dtype)
        wide = floats.FLOAT64 if dtype == floats.FLOAT64 else floats.FLOAT32
        emit = extraction.emit

        def constant(number: float) -> str:
            return extraction.constant(np.array(number, wide))

        # A mask swallows what is added to it in the same way everywhere. Noise on it would excuse any result.
        least_mask = min(1e30, floats.largest(dtype) / 2)
        has_none = self.is_traced and like is not None and _sizes(like)[0] < math.sqrt(least_mask)
        size = "" if has_none else emit("Abs", [value])
        is_mask = size and emit("Greater", [size, constant(least_mask)])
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
        elif added := share * _sizes(like)[1] if added is None and like else added:
            moved = emit("Add", [moved, emit("Mul", [signs, constant(added)])])
        return emit("Where", [is_mask, value, moved]) if is_mask else moved

    def _slot(self, extraction: Extraction, shape: tuple[int, ...]) -> str:
        name = f"opblame:noise{len(self.slots)}"
        self.slots[name] = replace(self.pools["0"], shape=shape)
        return extraction.root.feed(name, self.slots[name])


def _pools(space: Workspace, size: int) -> Values:
    """Signs for tensors of up to that size. A longer pool begins like a shorter one, so small pieces share theirs."""
    if size <= SHARED_POOL and space in _SHARED_POOLS:
        return _SHARED_POOLS[space]
    count = max(size, SHARED_POOL) + DRAW_SPACING * (DRAWS + 1) * 8
    draws = np.random.default_rng(0).integers(0, 2, count, np.int8) * 2 - 1
    pools = space.store({"1": draws, "-1": -draws, "0": np.zeros_like(draws)})
    return _SHARED_POOLS.setdefault(space, pools) if size <= SHARED_POOL else pools


def _sizes(tensor: Tensor) -> tuple[float, float]:
    """Its largest magnitude, or NaN, and its rms. Each stretch of a model asks about the same tensors."""
    if tensor not in _MEASURED:
        array = tensor.array()
        _MEASURED[tensor] = float(np.maximum(array.max(), -array.min())), rms(array)
    return _MEASURED[tensor]


def _may_round_to_int8(node: Node) -> bool:
    """Its input, by the model's own leave."""
    return node.op == "MatMulNBits" and node.attribute("accuracy_level") == INT8_ACCURACY


def _casts_integers(node: Node, graph: Graph) -> bool:
    dtype = (node.body or graph).dtype(node.inputs[0])
    return dtype is not None and not floats.is_float(dtype)
