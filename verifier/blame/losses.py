"""Tells where a lower precision lost information, and how near it comes to losing more."""

import math
from collections import ChainMap
from dataclasses import replace

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.blame.regions import Regions
from opblame.verifier.execution.runner import has_all
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Node, Piece, in_order
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.judging.detectors import Detector
from opblame.verifier.numerics.compare import chunks
from opblame.verifier.numerics.detections import are_ties
from opblame.verifier.numerics.fidelity import mask_floor

LEAST_HEADROOM = 2
TIE_ULPS = 8
"""Of the best score: how near two may be for a lower precision to rank them either way."""


def lost_before(regions: Regions, piece: Piece, run: Run) -> tuple[Node, ...]:
    """The nodes that made a region's inputs, if the source's own ops err alike once those are rounded."""
    source, nodes = regions.conversion.source, regions.source_nodes(piece)
    rounded = {
        twin: regions.space.retype(regions.fed[name], regions.source[twin].dtype)
        for name in piece.inputs
        if name in regions.fed and floats.is_half(regions.fed[name].dtype) and name not in regions.matcher.arrangements
        if (twin := regions.anchors[name]) in source.producer
    }
    changed = [
        name for name in rounded if not np.array_equal(rounded[name].array(), regions.source[name].array(), True)
    ]
    if not (changed and source.is_onnx and has_all(run, piece)):
        return ()
    twins = Piece(nodes, tuple(regions.anchors[name] for name in piece.outputs))
    runner = replace(regions.references.runners[0], graph=source)
    if not has_all(alike := runner.run_piece(twins, ChainMap(rounded, regions.source)), twins):
        return ()
    expected = {name: alike.outputs[regions.anchors[name]] for name in piece.outputs}
    strict = regions.comparator.strict()
    if not strict.compare(piece, expected, run.outputs, regions.source_ops(piece)).agrees:
        return ()
    return in_order(_computing(regions, source.producer[name]) for name in changed)


def _computing(regions: Regions, node: Node) -> Node:
    """The nearest node, this one or one before it, that does more than move values."""
    maker = regions.conversion.source.producer.get(node.operand(0))
    return _computing(regions, maker) if maker and node.op in ops.COPYING and node.op != "Concat" else node


def in_source_order(regions: Regions, actual: Values) -> Values:
    """Outputs behind a TopK, with the rows that near ties have moved put back, or replaced at the list's end."""
    derived, traced, actual = regions.conversion.derived, regions.references.values, dict(actual)
    source, eps = regions.conversion.source, _half_eps(regions)
    for node in (each for each in derived.nodes if each.op == "TopK" and each.proto.output[1] in regions.expected):
        indices = node.proto.output[1]
        twin, want = source.producer.get(regions.anchors[indices]), regions.expected[indices].array()
        chosen, scores = traced.get(indices), regions.source.get(twin.inputs[0]) if twin and twin.inputs else None
        is_last = node.attribute("axis", -1) in (-1, want.ndim - 1)
        if not (chosen and scores and is_last and chosen.shape == want.shape and scores.shape[:-1] == want.shape[:-1]):
            continue
        got, values = chosen.array(), scores.array().astype(np.float64)
        if max(want.max(initial=0), got.max(initial=0)) >= values.shape[-1]:
            continue
        if not want.size or np.array_equal(want, got) or (np.diff(np.sort(got)) == 0).any():
            continue
        lead, taken = (np.take_along_axis(values, each, -1) for each in (want, got))
        if not (np.abs(lead - taken) <= TIE_ULPS * eps * np.abs(lead).max()).all():
            continue
        matches = want[..., :, None] == got[..., None, :]
        for name in derived.tainted([node]).intersection(regions.conversion.outputs, actual, regions.expected):
            rows, due = actual[name].array(), regions.expected[name].array()
            if rows.shape == due.shape and rows.shape[: want.ndim] == want.shape:
                spare = (..., *[None] * (rows.ndim - want.ndim))
                moved = np.take_along_axis(rows, matches.argmax(-1)[spare], want.ndim - 1)
                actual |= regions.space.store({name: np.where(matches.any(-1)[spare], moved, due.astype(rows.dtype))})
    return actual


def as_source_lists(regions: Regions, actual: Values) -> Values:
    """Detections in the source's order and number, if only near ties have changed those."""
    source, names = regions.conversion.source, {old: new for new, old in regions.conversion.outputs.items()}
    pairs = {
        old: (regions.expected[new], actual[new])
        for old, new in names.items()
        if new in actual and new in regions.expected
    }
    if not (listing := Detector(source).listing(pairs)):
        return actual
    ious, scores = (
        [float(each) for n in source.nodes if n.op == "NonMaxSuppression" for each in _constant(regions, n.operand(at))]
        for at in (3, 4)
    )
    bounds = (node.operand(1) for node in source.nodes if node.op in ("Greater", "GreaterOrEqual"))
    scores += [float(each) for name in bounds for each in _constant(regions, name)]
    (want, got), matching = listing.sides, listing.matching
    if not are_ties(want, got, matching, scores, ious, TIE_ULPS * _half_eps(regions)):
        return actual
    for old, (due, given) in listing.rows.items():
        rows = due.astype(given.dtype)
        rows[matching.ours] = given[matching.theirs]
        actual = actual | regions.space.store({names[old]: rows.reshape(pairs[old][0].shape)})
    return actual


def _constant(regions: Regions, name: str) -> Array:
    """Empty unless it is one number."""
    weight = regions.conversion.source.weights.get(name)
    is_one = weight and math.prod(weight.dims) == 1
    return weight_array(weight, regions.space.folder).reshape(-1) if weight and is_one else np.empty(0)


def _half_eps(regions: Regions) -> float:
    return max(map(floats.eps, filter(floats.is_half, regions.conversion.derived.dtypes)), default=0)


def headroom(regions: Regions, piece: Piece) -> float | None:
    """How many times larger the region's results could be before they overflow float16."""
    half = floats.HALVES["fp16"]
    sizes = [_largest(regions.expected[name]) for name in piece.outputs if regions.fed[name].dtype == half]
    return floats.largest(half) / max(sizes) if any(sizes) else None


def _largest(tensor: Tensor) -> float:
    """A mask may become minus infinity, which means the same."""
    values = tensor.array()
    floor = mask_floor(values)
    parts = (chunk.astype(np.float64) for chunk in chunks(values.reshape(-1)))
    return max((float(np.abs(part[np.isfinite(part) & (part > floor)]).max(initial=0)) for part in parts), default=0)
