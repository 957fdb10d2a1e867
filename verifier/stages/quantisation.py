"""Rates a quantised graph by its noise, since no tolerance tells a good quantisation from a bad one."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Tensor
from opblame.verifier.blame.culprits import principals
from opblame.verifier.blame.matching import QDQ
from opblame.verifier.blame.outputs import record_outputs
from opblame.verifier.blame.region_check import RegionCheck
from opblame.verifier.blame.regions import Regions
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Node, Piece
from opblame.verifier.numerics.compare import Difference, relative_noise

ERROR_DB = 6
"""At this ratio of signal to noise, the noise is half as large as the signal."""
WARNING_DB = 14
BEST_DB = 150.0
ROWS = 256


def judge_quantised(check: RegionCheck, whole: Piece, judge_outputs: bool) -> None:
    """An op's noise is an error only if the outputs suffer too."""
    regions, page = check.regions, check.page
    if page.probe:  # A quantiser is only meant for the range that it was calibrated on.
        return
    expected, actual = regions.expected, regions.panel.values
    comparable = [name for name in whole.outputs if actual[name].shape == expected[name].shape]
    measurable = [name for name in comparable if floats.is_float(expected[name].dtype)]
    overall = _decibels(_typical_noise(*part) for name in measurable for part in _parts(regions, name, actual[name]))
    suffer = overall < WARNING_DB or len(measurable) < len(whole.outputs)

    def report(piece: Piece, nodes: tuple[Node, ...], message: str, error: bool) -> None:
        fault = check.fault(piece, nodes, Difference(math.inf, message=message))
        fault.stage, fault.derived = "precision", () if piece is whole else fault.derived
        page.faults.append(fault if error else replace(fault, severity="warning", topic="noisy"))

    for piece in filter(regions.is_quantised, check.settled):
        outcome = regions.outcomes[piece]
        assert isinstance(outcome, Run)
        if not (difference := _before_quantiser(regions, piece, outcome)).agrees:
            page.faults.append(check.fault(piece, principals(regions, piece, regions.source_nodes(piece)), difference))
        db = _decibels(
            relative_noise(*part) for name in piece.outputs for part in _parts(regions, name, outcome.outputs[name])
        )
        nodes = principals(regions, piece, regions.source_nodes(piece))
        page.book.noise_db |= {node: min(db, page.book.noise_db.get(node, db)) for node in nodes}
        if db < WARNING_DB:
            report(
                piece, nodes, f"Quantising it leaves a signal to noise ratio of only {db} dB", db < ERROR_DB and suffer
            )
    if measurable:
        page.book.notes.append(
            f"On {page.sample}, a typical row of the outputs has a signal to noise ratio of {overall} dB."
        )
    if judge_outputs:
        verdicts = {name: overall >= ERROR_DB and name in comparable for name in whole.outputs}
        record_outputs(page, verdicts, expected, actual, regions.link.outputs)
        if overall < WARNING_DB and not page.has_error:
            noisiest = tuple(sorted(page.book.noise_db, key=page.book.noise_db.__getitem__)[:1])
            message = f"The outputs' signal to noise ratio is only {overall} dB, and this op adds the most noise"
            report(whole, noisiest, message, overall < ERROR_DB)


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


def _typical_noise(expected: Tensor, actual: Tensor) -> float:
    """The median over rows. Those at padded positions are often ruined, and nobody reads them."""
    width = expected.shape[-1] if expected.shape else 1
    if len(expected.shape) < 3 or width < 8 or not expected.size:
        return relative_noise(expected, actual)

    def row(tensor: Tensor, at: int) -> Tensor:
        return replace(tensor, offset=tensor.offset + at * width * tensor.dtype.itemsize, shape=(width,))

    rows = np.unique(np.linspace(0, expected.size // width - 1, ROWS).astype(int)).tolist()
    return float(np.median([relative_noise(row(expected, at), row(actual, at)) for at in rows]))


def _decibels(noises: Iterable[float]) -> float:
    noise = max(noises, default=0)
    return round(max(-BEST_DB, min(BEST_DB, -20 * math.log10(noise))), 1) if noise else BEST_DB
