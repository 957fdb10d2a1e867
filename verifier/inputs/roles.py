"""What each input is for, and so which values are valid, judged by the ops that read it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from onnx import TensorProto

from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Input
from opblame.verifier.inputs import settings
from opblame.verifier.inputs.declared import Shapes
from opblame.verifier.inputs.flow import COMPARISONS, KEEPS_VALUES, Dims, Flow, Use, sets_size

Kind = Literal["value", "index", "length", "setting", "mask", "bias"]
"""A `setting` is a shape, an axis, a count or a scale. A `bias` is added to scores, and masks with minus infinity."""

MASK_NAME = re.compile(r"mask", re.IGNORECASE)
LENGTH_NAME = re.compile(r"(^|[_\W])(seq)?(len|lens|length|lengths)($|[_\W])", re.IGNORECASE)
INDEX_NAME = re.compile(r"(^|[_\W])(ids?|idx|index|indices|tokens?|labels?|positions?)($|[_\W])", re.IGNORECASE)
DOMAINS = {
    "Log": (0, math.inf),
    "Sqrt": (0, math.inf),
    "ReduceLogSum": (0, math.inf),
    "Acosh": (1, math.inf),
    "Acos": (-1, 1),
    "Asin": (-1, 1),
    "Atanh": (-1, 1),
    "Bernoulli": (0, 1),
}
POSITIVE_OPERANDS = {
    "BatchNormalization": (4,),
    "NonMaxSuppression": (3,),
    "QuantizeLinear": (1,),
    "DequantizeLinear": (1,),
    "QLinearMatMul": (1, 4, 6),
    "QLinearConv": (1, 4, 6),
}
JUMPS = {
    "Round": (0.5, 2.5, -0.5, 1.5, -1.5, -2.5),
    **dict.fromkeys(("Floor", "Ceil"), (1.0, -1.0, 0.0)),
    **dict.fromkeys(("Sign", "Log", "Sqrt", "Reciprocal"), (0.0,)),
    **dict.fromkeys(("Acos", "Asin", "Atanh"), (1.0, -1.0)),
}


@dataclass
class Role:
    kind: Kind = "value"
    low: float = -math.inf
    high: float = math.inf
    """Both ends are valid for integers; floats keep clear of them."""
    exactly: Sequence[float] | None = None
    """The elements, where they must agree with each other."""
    columns: tuple[int, ...] = ()
    """For rows that are coordinates, the extent of each."""
    distinct_along: int | None = None
    """The axis along which indices must differ, since the winner of two writes to one place is undefined."""
    may_wrap: bool = False
    """Whether negative indices, which count from the end, are worth trying."""
    inverted: bool = False
    """A mask in which true means "leave out"."""
    added_to_scores: bool = False
    """An ordinary value that could also serve as a bias."""
    divides: bool = False
    avoid: set[float] = field(default_factory=set)
    """Values that make a divisor zero."""
    likely_positive: bool = False
    """It may reach a logarithm or a root, mixed with other values."""
    centre: float = 0
    """The value that the first constant added to it turns into zero."""
    thresholds: list[float] = field(default_factory=list)
    """Values at which some op jumps."""
    grids: list[tuple[float, float]] = field(default_factory=list)
    """Starts and steps of the values that a constant divides exactly."""

    def limit(self, low: float, high: float) -> None:
        """A range that contradicts those found nearer the input is of a branch that such values don't take."""
        if max(low, self.low) <= min(high, self.high):
            self.low, self.high = max(low, self.low), min(high, self.high)


def infer_roles(inputs: Sequence[Input], flow: Flow | None, shapes: Shapes) -> dict[str, Role]:
    return {declared.name: _role(declared, flow, shapes) for declared in inputs}


def _role(declared: Input, flow: Flow | None, shapes: Shapes) -> Role:
    name, is_float = declared.name, floats.is_float(declared.dtype)
    uses = flow.uses(name) if flow else []
    if declared.dtype.kind == "b":
        return Role("mask", inverted="pad" in name.lower())
    if declared.dtype.kind in "OUc":
        return Role()
    is_bias = is_float and flow is not None and any(_adds_to_scores(use, flow) for use in uses)
    if is_bias and MASK_NAME.search(name):
        return Role("bias")
    role = Role(added_to_scores=is_bias)
    if flow:
        for use in uses:
            # A float that was mixed with others before it became an index is an ordinary value.
            if not (is_float and (use.trail.mixed or use.trail.bounded)):
                _structure(role, use, flow, shapes, name)
        for use in uses:
            _arithmetic(role, use, flow, is_float)
    direct = any(use.trail.untouched and _is_index(use) for use in uses)
    only_tested = not is_float and all(
        _tests_truth(use) or use.op in KEEPS_VALUES | ops.READS_SHAPE_ONLY for use in uses
    )
    if (only_tested and any(map(_tests_truth, uses))) or (any(map(_acts_as_mask, uses)) and not direct):
        return Role("mask")
    if MASK_NAME.search(name) and not (INDEX_NAME.search(name) or "masked" in name.lower() or direct):
        return Role("mask", inverted="pad" in name.lower())
    if role.kind == "value" and not is_float:
        if LENGTH_NAME.search(name) and len(shapes[name]) <= 1:
            return Role("length", 1, _shortest_sequence(shapes))
        if INDEX_NAME.search(name) and not flow:
            return Role("index", 0)
    return role


def _shortest_sequence(shapes: Shapes) -> int:
    return max(min((shape[1] for shape in shapes.values() if len(shape) > 1), default=4), 1)


def _tests_truth(use: Use) -> bool:
    return use.op == "Cast" and use.attribute("to") == TensorProto.BOOL


def _acts_as_mask(use: Use) -> bool:
    """Such as `(1 - x) * -10000`."""
    trail = use.trail
    if use.op == "EmbedLayerNormalization":
        return use.position == 7
    return not trail.mixed and trail.shift <= floats.MASK_BELOW and trail.scale == -trail.shift


def _adds_to_scores(use: Use, flow: Flow) -> bool:
    if use.trail.mixed or (use.trail.scale, use.trail.shift) != (1, 0):
        return False
    if use.op == "Attention" and not use.node.domain:
        return use.position == 3
    if use.op != "Add" or flow.is_constant(use.other):
        return False
    return any(after.op == "Softmax" and not after.trail.mixed for after in flow.uses(use.node.output[0]))


def _is_index(use: Use) -> bool:
    if use.op == "EmbedLayerNormalization":
        return use.position in (0, 1, 8)
    if use.op in ("OneHot", "RotaryEmbedding", "RoiAlign"):
        return use.position == {"OneHot": 0, "RotaryEmbedding": 1 if use.node.domain else 3, "RoiAlign": 2}[use.op]
    return use.position == 1 and use.op.startswith(("Gather", "Scatter", "NegativeLogLike", "SoftmaxCrossEntropy"))


def _structure(role: Role, use: Use, flow: Flow, shapes: Shapes, name: str) -> None:
    if _is_index(use):
        _index(role, use, flow, shapes, name)
    elif (longest := _longest(use, flow, shapes)) is not None:
        if role.kind == "value":
            role.kind = "length"
        _limit_back(role, use, 1, max(longest, 1))
    elif use.position in POSITIVE_OPERANDS.get(use.op, ()) and use.trail.untouched:
        role.kind = "setting"
        role.limit(0.01, 0.2)
    elif role.kind == "value" and sets_size(use.op, use.position):
        role.kind = "setting"
        data = flow.dims(use.operand(0), shapes)
        _limit_back(role, use, *settings.valid_range(use, data))
        if use.trail.untouched:
            role.exactly = settings.valid_elements(use, data, math.prod(shapes[name]))


def _limit_back(role: Role, use: Use, low: float, high: float) -> None:
    role.limit(*sorted((use.trail.back(low), use.trail.back(high))))


def _index(role: Role, use: Use, flow: Flow, shapes: Shapes, name: str) -> None:
    extents = _extents(use, flow, shapes)
    known = [extent for extent in extents if extent is not None]
    # An extent that shape inference can't follow is most often that of some input's axis.
    guess = min((size for shape in shapes.values() for size in shape if size > 1), default=2)
    extent = max(min(known) if known and len(known) == len(extents) else min([guess, *known]), 1)
    first = role.kind != "index"
    if role.kind == "setting":
        role.low, role.high, role.exactly = -math.inf, math.inf, None
    role.kind = "index"
    ends = sorted((use.trail.back(0), use.trail.back((extent - 1) // (2 if use.trail.mixed else 1))))
    role.limit(max(ends[0], 0) if ends[1] >= 0 else ends[0], ends[1])
    coordinates = use.trail.untouched and len(known) == len(extents) > 1 and min(known) > 0
    role.columns = tuple(known) if first and coordinates else ()
    wraps = use.op.startswith(("Gather", "Scatter")) and not flow.is_constant(use.operand(0))
    role.may_wrap = (first or role.may_wrap) and wraps and (use.trail.scale, use.trail.shift) == (1, 0)
    if use.op.startswith("Scatter") and use.attribute("reduction", b"none") == b"none":
        rank = max(len(shapes[name]), 1)
        role.distinct_along = (0 if use.trail.moved or use.op == "ScatterND" else use.attribute("axis", 0)) % rank


def _extents(use: Use, flow: Flow, shapes: Shapes) -> Dims:
    """The sizes of the axes that the index selects along."""
    if use.op == "OneHot":
        depth = flow.number(use.operand(1))
        return (int(depth) if depth else None,)
    table, axis = 0, use.attribute("axis", use.attribute("gather_axis", 0))
    if use.op == "EmbedLayerNormalization":
        table = {0: 2, 1: 4, 8: 3}[use.position]
    elif use.op == "RotaryEmbedding":
        table = 2 if use.node.domain else 1
    elif use.op.endswith("Loss"):
        axis = 1
    dims = flow.dims(use.operand(table), shapes)
    if use.op.endswith("ND"):
        depth = (flow.dims(use.operand(1), shapes) or (None,))[-1]
        return (dims or ())[use.attribute("batch_dims", 0) :][: depth or None] or (None,)
    return (settings.dim_at(dims, axis),)


def _longest(use: Use, flow: Flow, shapes: Shapes) -> int | None:
    """If the input is used as the lengths of sequences, the most that they can be."""
    if use.op in ("LSTM", "GRU", "RNN") and use.position == 4:
        axis = use.attribute("layout", 0)
    elif use.op == "ReverseSequence" and use.position == 1:
        axis = use.attribute("time_axis", 0)
    elif use.op in COMPARISONS and (maker := flow.producer.get(flow.origin(use.other))) and maker.op_type == "Range":
        return settings.dim_at(flow.dims(maker.output[0], shapes), 0) or _shortest_sequence(shapes)
    else:
        return None
    return settings.dim_at(flow.dims(use.operand(0), shapes), axis) or 2


def _arithmetic(role: Role, use: Use, flow: Flow, is_float: bool) -> None:
    op, trail = use.op, use.trail
    if (op in ("Div", "Mod") and use.position == 1) or op == "Reciprocal":
        role.divides |= not (is_float and trail.mixed)
        role.avoid.add(trail.back(0))
        if trail.mixed and not is_float and role.kind == "value":
            role.limit(1, math.inf)
    elif op in ("Pow", "BitShift") and use.position == 1 and not is_float and role.kind == "value":
        role.kind = "setting"
        _limit_back(role, use, 0, 3)
    elif (domain := _domain(use, flow)) and not trail.bounded and role.kind == "value":
        if trail.mixed:
            role.likely_positive |= trail.scale > 0
        else:
            _limit_back(role, use, *domain)
            role.avoid.update(trail.back(end) for end in domain if not is_float and math.isfinite(end))
    if trail.mixed:
        return
    if not role.centre and abs(trail.back(0)) < floats.SURE_MASK:
        role.centre = trail.back(0)
    jumps = list(JUMPS.get(op, ()))
    if op in COMPARISONS and (values := flow.constant(use.other)) is not None:
        jumps += values[:4].tolist()
    elif op in ("ThresholdedRelu", "Shrink"):
        edge = use.attribute("alpha", use.attribute("lambd", 0.5 if op == "Shrink" else 1.0))
        jumps += [edge, -edge]
    elif use.position == 0 and (step := flow.number(use.other)) and math.isfinite(step):
        if op in ("Div", "Mod"):
            role.grids.append((trail.back(0), step / trail.scale))
        elif op == "QuantizeLinear":
            jumps += [step * half for half in JUMPS["Round"]]
    role.thresholds += [trail.back(jump) for jump in jumps if abs(jump) < floats.SURE_MASK]


def _domain(use: Use, flow: Flow) -> tuple[float, float] | None:
    if use.position == 0 and use.op == "Pow":
        exponents = flow.constant(use.operand(1))
        return None if exponents is not None and (exponents == np.round(exponents)).all() else DOMAINS["Sqrt"]
    return DOMAINS.get(use.op) if use.position == 0 else None
