"""Holds a converted file's lookup tables against the source's, since samples read only a few of their rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.blame.regions import Regions
from opblame.verifier.blame.weight_codes import FAR_STEPS, HALF_STEP, LOOKED_AT, PLAINLY_ROUNDED
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Graph, Node
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.inputs.values import is_integer

LOOKUPS = ("Gather", "GatherElements", "GatherND", "Slice")
KEEP_TABLE = ("Identity", "Cast", "DequantizeLinear")
LEAST_SHARE = 0.01
"""Of the table's typical value. Converters flush and clip what is smaller."""
CHUNK = 2**20
ROWS_SHOWN = 5


@dataclass(frozen=True)
class WrongTable:
    source: Node
    derived: Node
    message: str


def wrong_tables(regions: Regions) -> Iterator[WrongTable]:
    """Of the lookups that are right on this sample."""
    source, derived = regions.conversion.source, regions.conversion.derived
    for piece in regions.pieces:
        lookups = [n for n in piece.nodes if n.op in LOOKUPS and _may_read_more(derived, n)]
        twins = regions.source_nodes(piece) if lookups else ()
        acting = [node for node in twins if node.op not in KEEP_TABLE and not source.constant.issuperset(node.outputs)]
        if len(lookups) != 1 or not regions.difference(piece).agrees:
            continue
        (lookup,), is_quantised = lookups, regions.is_quantised(piece)
        # An op behind the lookup may have been folded into a table of floats. Only noise joins it to one of codes.
        if (theirs := _table(derived, lookup, regions.space.folder)) is None:
            continue
        pairs = [(n, _source_table(regions, n)) for n in acting[0 if is_quantised else -1 :]]
        twin, ours = next(((n, t) for n, t in pairs if t is not None and t.shape == theirs.shape), (None, None))
        if not twin or ours is None or not ours.size or ours.dtype.kind in "OU":
            continue
        axis = _axis(lookup, ours.shape)
        wrong = _wrong_rows(np.moveaxis(ours, axis, 0), np.moveaxis(theirs, axis, 0))
        # With other indices, a table that is mostly unlike the source's may hold its rows in another order.
        is_in_order = lookup.op == "Slice" or regions.anchors.get(lookup.operand(1)) in twin.inputs
        if wrong.any() and (wrong.mean() <= 0.5 or (is_in_order and not wrong.all())):
            rows = np.flatnonzero(wrong)
            shown = ", ".join([*map(str, rows[:ROWS_SHOWN]), *["..."] * (len(rows) > ROWS_SHOWN)])
            count = f"{len(rows)} of its {len(wrong)} entries along axis {axis}"
            yield WrongTable(
                twin, lookup, f"Its table differs from the model's in {count}, which other inputs read: {shown}"
            )


def _may_read_more(graph: Graph, node: Node) -> bool:
    fixed = graph.constant if graph.is_dynamic else graph.static
    return node.operand(0) in graph.constant and node.outputs[0] not in fixed


def _table(graph: Graph, lookup: Node, folder: Path) -> Array | None:
    name = lookup.operand(0)
    while (maker := graph.producer.get(name)) and maker.op in KEEP_TABLE:
        name = maker.operand(0)
    return weight_array(graph.weights[name], folder) if name in graph.weights else None


def _source_table(regions: Regions, node: Node) -> Array | None:
    """A program's is taken from our own export of it."""
    graph, lookups = regions.conversion.source, [node]
    if export := regions.conversion.own_export:
        graph, lookups = export.derived, [each for each, origins in export.origins.items() if node in origins]
    tables = (_table(graph, each, regions.space.folder) for each in lookups if each.op in LOOKUPS and not each.body)
    return next((table for table in tables if table is not None), None)


def _axis(lookup: Node, shape: tuple[int, ...]) -> int:
    return int(np.argmax(shape)) if lookup.op == "Slice" else int(lookup.attribute("axis", 0)) % len(shape)


def _wrong_rows(ours: Array, theirs: Array) -> Array:
    alike, step = _likeness(ours, theirs), max(CHUNK * len(ours) // ours.size, 1)
    wrong = np.zeros(len(ours), bool)
    for start in range(0, len(ours), step) if alike else ():
        want, got = ours[start : start + step], theirs[start : start + step]
        if alike and not (want.dtype == got.dtype and np.array_equal(want, got)):
            same = alike(want.astype(np.float64), got.astype(np.float64))
            wrong[start : start + step] = ~same.reshape(len(want), -1).all(axis=1)
    return wrong


def _likeness(ours: Array, theirs: Array) -> Callable[[Array, Array], Array] | None:
    """Says which elements agree. None for codes that can't be told from their scales."""
    if not floats.is_float(ours.dtype):
        return None if floats.is_float(theirs.dtype) else np.equal
    at = np.unravel_index(np.random.default_rng(0).integers(ours.size, size=LOOKED_AT), ours.shape)
    numbers, codes = ours[at].astype(np.float64), theirs[at].astype(np.float64)
    plain = np.abs(numbers) < -floats.MASK_BELOW
    if floats.is_float(theirs.dtype) and theirs.dtype.itemsize > 1:
        least = LEAST_SHARE * np.abs(numbers[plain]).sum() / max(plain.sum(), 1)
        rounding = 2 * max(floats.eps(theirs.dtype), floats.eps(ours.dtype))
        return lambda want, got: (
            np.isclose(got, want, rounding, least, equal_nan=True) | (np.maximum(want, got) < floats.MASK_BELOW)
        )
    if not is_integer(theirs.dtype) or not (line := _rounding(numbers[plain], codes[plain])):
        return None
    # A quantiser may have clipped the largest.
    low, high = np.quantile(codes, [0, 1])
    return lambda want, got: np.abs(np.clip(np.polyval(line, want), low, high) - np.clip(got, low, high)) <= FAR_STEPS


def _rounding(numbers: Array, codes: Array) -> tuple[float, float] | None:
    """The gain and offset from numbers to codes, where most are plainly rounded with one scale."""
    if len(np.unique(codes)) < 3 * FAR_STEPS:
        return None
    kept = np.ones(len(codes), bool)
    for _ in range(3):  # Each fit leaves out what the last one missed most.
        gain, offset = np.polyfit(numbers[kept], codes[kept], 1)
        steps = np.abs(numbers * gain + offset - codes)
        kept = steps <= max(np.quantile(steps, PLAINLY_ROUNDED), 1)
    return (float(gain), float(offset)) if np.mean(steps <= HALF_STEP) >= PLAINLY_ROUNDED else None
