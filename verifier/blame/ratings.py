"""Rates the tensors of a quantised graph by their noise, since no tolerance tells a good quantisation from a bad."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.blame.culprits import principals
from opblame.verifier.blame.matching import QDQ
from opblame.verifier.blame.regions import Regions
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Node, Piece
from opblame.verifier.inputs.roles import MASK_NAME, infer_roles
from opblame.verifier.numerics import fidelity
from opblame.verifier.numerics.compare import Difference, largest_value, relative_noise
from opblame.verifier.numerics.fidelity import Grade, Rating

KEEPS_ORDER = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
SATURATED = 0.01
UNLIKE_SIZES = 8
KEEPS_RANKING = ("Softmax", "LogSoftmax", "Sigmoid")


def rate(regions: Regions, name: str, actual: Values) -> Rating:
    """What made a tensor in the source tells whether it holds amounts, labels, or choices among scores."""
    want, got = regions.expected[name].array(), actual[name].array()
    if regions.expected[name].layout != actual[name].layout:
        return Rating(Grade.RUINED, fidelity.decibels(math.inf), "its items or keys are not the same")
    if want.shape != got.shape or not want.size:
        return fidelity.rate_labels(want, got)
    origin = _before(regions, regions.anchors[name], KEEPS_ORDER)
    maker, made = regions.conversion.source.producer.get(origin), regions.source[origin].dtype
    is_choice = maker and (maker.op in ("ArgMax", "ArgMin") or (maker.op == "TopK" and origin == maker.proto.output[1]))
    if maker and is_choice and maker.inputs[0] in regions.source and name not in regions.matcher.arrangements:
        return _rate_choices(regions, maker, want, got, actual)
    is_amount = floats.is_float(made) or made.kind == "c" or (maker and maker.op in ops.QUANTISING)
    if want.dtype.kind in "bU" or not is_amount:
        return fidelity.rate_labels(want, got)
    parts = _parts(regions, name, actual[name])
    return fidelity.worst(fidelity.rate_values(a.array(), b.array(), _unpadded(regions, a.shape)) for a, b in parts)


def _rate_choices(regions: Regions, maker: Node, want: Array, got: Array, actual: Values) -> Rating:
    """A few labels tell little. Where one has changed and the scores are ruined, it is no near tie."""
    name = _before(regions, maker.inputs[0], KEEPS_RANKING)
    scores = regions.source[name].array()
    axis = maker.attribute("axis", -1 if maker.op == "TopK" else 0) % scores.ndim
    shape = [-1 if at == axis else size for at, size in enumerate(scores.shape)]
    used = _unpadded(regions, scores.shape) if axis == 2 else None
    rating = fidelity.rate_choices(want.reshape(shape), got.reshape(shape), scores, axis, used)
    twins = [twin for twin, anchor in regions.anchors.items() if anchor == name and twin in actual]
    if rating is not fidelity.PERFECT and any(rate(regions, twin, actual).grade is Grade.RUINED for twin in twins):
        return replace(rating, grade=Grade.RUINED)
    return rating


def _before(regions: Regions, name: str, through: tuple[str, ...]) -> str:
    """The source's tensor that only such ops turn into the one named."""
    maker = regions.conversion.source.producer.get(name)
    if maker and maker.op in through and maker.inputs[0] in regions.source:
        return _before(regions, maker.inputs[0], through)
    return name


def _unpadded(regions: Regions, shape: tuple[int, ...]) -> Array | None:
    """Where a tensor of a batch of sequences has tokens, if the model has one mask that says so."""
    given = [value for value in regions.conversion.source.inputs if value.name in regions.source]
    shapes = {value.name: regions.source[value.name].shape for value in given}
    masks = [
        (regions.source[name].array() != 0) != role.inverted
        for name, role in infer_roles(given, None, shapes).items()
        if role.kind == "mask" and MASK_NAME.search(name) and len(shape) == 3 and shapes[name] == shape[:2]
    ]
    is_padding = len(masks) == 1 and (np.diff(masks[0], axis=1).sum(axis=1) <= 1).all()  # It lies at one end.
    return masks[0] if is_padding else None


def own_db(regions: Regions, name: str, actual: Values) -> float:
    if not floats.is_float(regions.expected[name].dtype):
        return rate(regions, name, actual).db
    return fidelity.decibels(max(relative_noise(*part) for part in _parts(regions, name, actual[name])))


def noisiest(regions: Regions, output: str) -> tuple[Node, ...]:
    """Of the quantised ops that lead to an output, the one whose own result is rated worst."""
    ratings = {}
    ancestors = set(regions.conversion.derived.closure([output], ()).nodes)
    for piece in filter(regions.is_quantised, regions.pieces):
        if piece.nodes[-1] in ancestors and isinstance(run := regions.outcomes[piece], Run):
            rating = fidelity.worst(rate(regions, name, run.outputs) for name in piece.outputs)
            ratings[piece] = fidelity.severity(rating)
    worst = max(ratings, key=ratings.__getitem__, default=None)
    return principals(regions, worst, regions.source_nodes(worst)) if worst else ()


def before_quantiser(regions: Regions, piece: Piece, run: Run) -> Difference:
    """Where only an op's result is quantised, the op itself can be held to the usual tolerance."""
    *own, quantiser, last = (None, None, *piece.nodes)
    nodes = tuple(node for node in own if node)
    if (
        not (nodes and quantiser and last)
        or (quantiser.op, last.op) != QDQ
        or any(n.op in ops.QUANTISING for n in nodes)
    ):
        return Difference(0)
    name, twins = quantiser.inputs[0], regions.source_nodes(piece)
    is_activation = twins and (twins[-1].op in ("Relu", "Clip") or "relu" in twins[-1].op)
    if name not in run.outputs or not twins or (is_activation and nodes[-1].op != twins[-1].op):
        return Difference(0)  # The quantiser's range may have taken the activation's place.
    expected = {name: regions.expected[piece.outputs[0]]}
    return regions.comparator_for(piece).compare(
        Piece(nodes, (name,)), expected, run.outputs, regions.source_ops(piece)
    )


def wrong_gain(regions: Regions, piece: Piece, run: Run) -> Difference:
    """Rounding adds noise, but makes a result no larger or smaller. A wrong scale does, and so does clipping."""
    for name in piece.outputs if not _saturates(regions, piece) else ():
        want, got = regions.expected[name].array(), run.outputs[name].array()
        if floats.is_float(want.dtype) and want.shape == got.shape and (gain := fidelity.gain(want, got)):
            message = f"Its results are {gain:.3g} times as large as they should be, which rounding can't explain"
            return Difference(math.inf, message=f"{message}. A scale is wrong")
    return Difference(0)


def _saturates(regions: Regions, piece: Piece) -> bool:
    """Whether more of some tensor's codes are the greatest than a range that fits leaves there."""
    static, feeds = regions.conversion.derived.static, regions.feeds
    names = {name for node in piece.nodes for name in (*node.inputs, *node.outputs)} - static
    codes = (feeds[name].array() for name in names if name in feeds and feeds[name].dtype.name in ("int8", "uint8"))
    return any((each == np.iinfo(each.dtype).max).sum() > 2 + SATURATED * each.size for each in codes)


def clipping(regions: Regions, piece: Piece, run: Run) -> str:
    """A sentence, if most of a region's noise is in values beyond the range of its results."""
    for name in piece.outputs:
        want, got = (side[name].array() for side in (regions.expected, run.outputs))
        if floats.is_float(want.dtype) and want.shape == got.shape and fidelity.is_clipped(want, got):
            spans = [f"{side.min():.3g} to {side.max():.3g}" for side in (got, want)]
            advice = "check its calibration, and the bounds of any Clip in it"
            return f". Its range of {spans[0]} clips values of {spans[1]}, so {advice}"
    return ""


def shared_scale(regions: Regions, piece: Piece, run: Run) -> str:
    """A sentence, if a concatenation's noisiest part is far smaller than the one that sets the scale of all."""
    for name in piece.outputs:
        parts = list(_parts(regions, name, run.outputs[name])) if floats.is_float(run.outputs[name].dtype) else []
        if len(parts) > 1:
            operands = regions.conversion.source.producer[regions.anchors[name]].proto.input
            sizes = [largest_value(want) for want, _ in parts]
            noisy, large = np.argmax([relative_noise(*part) for part in parts]), np.argmax(sizes)
            if sizes[noisy] * UNLIKE_SIZES < sizes[large]:
                both = [f"{operands[int(at)]}, which reaches {sizes[at]:.3g}" for at in (large, noisy)]
                return f". One scale serves {both[0]}, and {both[1]}. Leave the Concat in floats, or keep them apart"
    return ""


def _parts(regions: Regions, name: str, actual: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The parts of a concatenation are rated apart: one scale for a detector's boxes and scores ruins the scores."""
    expected, maker = regions.expected[name], regions.conversion.source.producer.get(regions.anchors[name])
    is_joined = maker and maker.op == "Concat" and regions.source.keys() >= set(maker.inputs)
    if not (maker and is_joined) or name in regions.matcher.arrangements:
        yield expected, actual
        return
    axis = maker.attribute("axis")
    ends = np.cumsum([regions.source[operand].shape[axis] for operand in maker.proto.input])[:-1]
    for want, got in zip(np.split(expected.array(), ends, axis), np.split(actual.array(), ends, axis), strict=True):
        stored = regions.space.store({"want": want, "got": got})
        yield stored["want"], stored["got"]
