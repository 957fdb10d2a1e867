"""Rates a quantised graph by its noise, since no tolerance tells a good quantisation from a bad one."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.blame.culprits import principals
from opblame.verifier.blame.matching import QDQ
from opblame.verifier.blame.outputs import record_outputs
from opblame.verifier.blame.region_check import RegionCheck
from opblame.verifier.blame.regions import Regions
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Node, Piece
from opblame.verifier.inputs.roles import MASK_NAME, infer_roles
from opblame.verifier.numerics import fidelity
from opblame.verifier.numerics.compare import Difference, relative_noise
from opblame.verifier.numerics.fidelity import NOISY_DB, RUINED_DB, Grade, Rating

KEEPS_ORDER = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
KEEPS_RANKING = ("Softmax", "LogSoftmax", "Sigmoid")


def judge_quantised(check: RegionCheck, whole: Piece, judge_outputs: bool) -> None:
    """An op's noise is an error only if the outputs suffer too."""
    regions, page = check.regions, check.page
    if page.probe:  # A quantiser is only meant for the range that it was calibrated on.
        return
    expected, actual = regions.expected, regions.panel.values
    ratings = {name: _rate(regions, name, actual) for name in whole.outputs}
    overall = fidelity.worst(ratings.values())
    suffer = overall.grade > Grade.SOUND

    def report(piece: Piece, nodes: tuple[Node, ...], message: str, error: bool) -> None:
        fault = check.fault(piece, nodes, Difference(math.inf, message=message))
        fault.stage, fault.derived = "precision", () if piece is whole else fault.derived
        page.faults.append(fault if error else replace(fault, severity="warning", topic="noisy"))

    for piece in filter(regions.is_quantised, check.settled):
        outcome = regions.outcomes[piece]
        assert isinstance(outcome, Run)
        if not (difference := _before_quantiser(regions, piece, outcome)).agrees:
            page.faults.append(check.fault(piece, principals(regions, piece, regions.source_nodes(piece)), difference))
        db = min(_own_db(regions, name, outcome.outputs) for name in piece.outputs)
        nodes = principals(regions, piece, regions.source_nodes(piece))
        page.book.noise_db |= {node: min(db, page.book.noise_db.get(node, db)) for node in nodes}
        if db < NOISY_DB:
            report(
                piece, nodes, f"Quantising it leaves a signal to noise ratio of only {db} dB", db < RUINED_DB and suffer
            )
    if not ratings:
        return
    name = max(ratings, key=lambda name: fidelity.severity(ratings[name]))
    summary = f"output {regions.link.outputs[name]} is {overall.grade.name.lower()}: {overall.loss}"
    page.book.notes.append(f"On {page.sample}, the worst {summary}.")
    if judge_outputs:
        verdicts = {name: rating.grade < Grade.RUINED for name, rating in ratings.items()}
        record_outputs(page, verdicts, expected, actual, regions.link.outputs)
        if suffer and not page.has_error:
            nodes = _noisiest(check, name)
            message = f"The {summary}. This op loses the most" if nodes else f"The {summary}"
            report(whole, nodes, message, overall.grade is Grade.RUINED)


def _rate(regions: Regions, name: str, actual: Values) -> Rating:
    """What made a tensor in the source tells whether it holds amounts, labels, or choices among scores."""
    want, got = regions.expected[name].array(), actual[name].array()
    if want.shape != got.shape or not want.size:
        return fidelity.rate_labels(want, got)
    origin = _before(regions, regions.anchors[name], KEEPS_ORDER)
    maker, made = regions.link.source.producer.get(origin), regions.source[origin].dtype
    is_choice = maker and (maker.op in ("ArgMax", "ArgMin") or (maker.op == "TopK" and origin == maker.proto.output[1]))
    if maker and is_choice and maker.inputs[0] in regions.source:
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
    if rating is not fidelity.PERFECT and any(_rate(regions, twin, actual).grade is Grade.RUINED for twin in twins):
        return replace(rating, grade=Grade.RUINED)
    return rating


def _before(regions: Regions, name: str, through: tuple[str, ...]) -> str:
    """The source's tensor that only such ops turn into the one named."""
    maker = regions.link.source.producer.get(name)
    if maker and maker.op in through and maker.inputs[0] in regions.source:
        return _before(regions, maker.inputs[0], through)
    return name


def _unpadded(regions: Regions, shape: tuple[int, ...]) -> Array | None:
    """Where a tensor of a batch of sequences has tokens, if the model has one mask that says so."""
    given = [value for value in regions.link.source.inputs if value.name in regions.source]
    shapes = {value.name: regions.source[value.name].shape for value in given}
    masks = [
        (regions.source[name].array() != 0) != role.inverted
        for name, role in infer_roles(given, None, shapes).items()
        if role.kind == "mask" and MASK_NAME.search(name) and len(shape) == 3 and shapes[name] == shape[:2]
    ]
    is_padding = len(masks) == 1 and (np.diff(masks[0], axis=1).sum(axis=1) <= 1).all()  # It lies at one end.
    return masks[0] if is_padding else None


def _own_db(regions: Regions, name: str, actual: Values) -> float:
    if not floats.is_float(regions.expected[name].dtype):
        return _rate(regions, name, actual).db
    return fidelity.decibels(max(relative_noise(*part) for part in _parts(regions, name, actual[name])))


def _noisiest(check: RegionCheck, output: str) -> tuple[Node, ...]:
    """Of the quantised ops that lead to an output, the one whose own result is rated worst."""
    regions, ratings = check.regions, {}
    ancestors = set(regions.link.derived.closure([output], ()).nodes)
    for piece in filter(regions.is_quantised, check.settled):
        if piece.nodes[-1] in ancestors and isinstance(run := regions.outcomes[piece], Run):
            rating = fidelity.worst(_rate(regions, name, run.outputs) for name in piece.outputs)
            ratings[piece] = fidelity.severity(rating)
    worst = max(ratings, key=ratings.__getitem__, default=None)
    return principals(regions, worst, regions.source_nodes(worst)) if worst else ()


def _before_quantiser(regions: Regions, piece: Piece, run: Run) -> Difference:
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
    if name not in run.outputs or not twins or twins[-1].op in ("Relu", "Clip") or "relu" in twins[-1].op:
        return Difference(0)  # The quantiser's range may have taken the activation's place.
    expected = {name: regions.expected[piece.outputs[0]]}
    return regions.scales_for(piece).weigh(Piece(nodes, (name,)), expected, run.outputs, regions.source_ops(piece))


def _parts(regions: Regions, name: str, actual: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The parts of a concatenation are rated apart: one scale for a detector's boxes and scores ruins the scores."""
    expected, maker = regions.expected[name], regions.link.source.producer.get(regions.anchors[name])
    if not maker or maker.op != "Concat" or not regions.source.keys() >= set(maker.inputs):
        yield expected, actual
        return
    axis = maker.attribute("axis")
    ends = np.cumsum([regions.source[operand].shape[axis] for operand in maker.proto.input])[:-1]
    for want, got in zip(np.split(expected.array(), ends, axis), np.split(actual.array(), ends, axis), strict=True):
        stored = regions.space.store({"want": want, "got": got})
        yield stored["want"], stored["got"]
