"""Tells a wrong quantised op from a coarse one, by what it does when each of its codes is off by one step."""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Tensor
from opblame.verifier.blame.regions import Regions
from opblame.verifier.execution.runner import has_all
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Node, Piece
from opblame.verifier.graph.weights import as_weight, weight_array
from opblame.verifier.numerics.compare import Difference
from opblame.verifier.numerics.fidelity import FEW, decibels, mask_floor

SUSPECT_DB = 24
"""A cleaner op is only worth the runs if it is off by more than the step of its result."""
BEYOND = 4
"""How many times larger than the dither's the error must be. The dither is itself 2.4 times as large as rounding."""
OFFSET_BEYOND = 2
CODES = {
    **dict.fromkeys(ops.REQUANTISING, (0,)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul", "QGemm"), (0, 3)),
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "MatMulIntegerToFloat"), (0, 1)),
    "DequantizeLinear": (0,),
    "MatMulNBits": (1,),
    "GatherBlockQuantized": (0,),
    "QLinearWhere": (1, 4),
}
"""Which operands hold codes."""
MAKES_CODES = ("QuantizeLinear", "DynamicQuantizeLinear")
CLIPPED_STEPS = 1


def beyond_scales(regions: Regions, piece: Piece, run: Run) -> Difference:
    """It differs if neither rounding nor a range that clips can explain the noise in its results."""
    if not all(node.op in (*CODES, *MAKES_CODES) or node.op not in ops.QUANTISING for node in piece.nodes):
        return Difference(0)
    for name in () if any(node.bodies for node in piece.nodes) else piece.outputs:
        want, got = regions.expected[name].array(), run.outputs[name].array()
        if not (floats.is_float(want.dtype) and want.shape == got.shape and want.size >= FEW):
            continue
        if not (np.isfinite(got).all() and np.isfinite(want).all()) or want.min() <= mask_floor(want):
            continue
        errors = np.clip(want, got.min(), got.max()).astype(np.float64) - got
        error, signal = _energy(errors, 0), _energy(want, 0)
        # Rounding leans to no side, so less is allowed of an offset.
        weighted = max(error / BEYOND**2, errors.mean() ** 2 * errors.size / OFFSET_BEYOND**2)
        is_clean = error <= signal * 10 ** (-SUSPECT_DB / 10)
        if not signal or (is_clean and weighted <= got.size * _step(regions, name) ** 2 / 2):
            continue
        if _clips_input(regions, piece, run):
            continue
        explained = 0.0
        for energy in _dithered(regions, piece, name, run):
            if (explained := explained + energy) >= weighted:
                break
        else:
            db, allowed = (decibels(math.sqrt(each / signal)) for each in (error, explained))
            message = f"Its signal to noise ratio is {db} dB, though its scales allow {allowed} dB or more"
            return Difference(math.inf, message=f"{message}. Its weights, bias, scales or zero points are wrong")
    return Difference(0)


def _step(regions: Regions, name: str) -> float:
    """Of a result that is quantised with one scale. Infinite for any other."""
    graph = regions.conversion.derived
    if grid := regions.grids.get(name):
        return grid.scale
    maker = graph.producer.get(name)
    scale = graph.weights.get(maker.operand(1)) if maker and maker.op == "DequantizeLinear" else None
    return float(weight_array(scale, regions.space.folder).max()) if scale else math.inf


def _dithered(regions: Regions, piece: Piece, output: str, run: Run) -> Iterator[float]:
    """The energy of the change in a result, for each tensor of codes. Infinite where that can't be found."""
    graph, runner, got = regions.conversion.derived, regions.references.runners[0], run.outputs[output].array()
    if grid := regions.grids.get(output):
        yield got.size * grid.scale**2 / 2
    values: Mapping[str, Tensor] = ChainMap(run.outputs, regions.fed, regions.references.values, dict(regions.feeds))
    readers = {node.operand(at): node for node in piece.nodes for at in _coded(node)}
    inner = {name for node in piece.nodes for name in node.outputs}
    if not readers:
        yield 0 if grid else math.inf
    for name, reader in reversed(readers.items()):
        if name in graph.weights:
            codes = weight_array(graph.weights[name], regions.space.folder)
            if not _has_values(regions, run, reader, name, codes):
                continue
        elif name in values:
            codes = values[name].array()
        else:
            yield math.inf
            return
        if name in inner and name in regions.grids:  # It is at hand as the numbers that it stands for.
            codes = regions.grids[name].quantise(codes)
        changed = regions.space.store({name: _dither(codes, reader)})
        rest = graph.closure([output], {*piece.inputs, name})
        own = replace(graph, weights=graph.weights | {name: as_weight(name, changed[name], regions.space.folder)})
        again = replace(runner, graph=own).run_piece(rest, ChainMap(changed, dict(regions.feeds)))
        yield _energy(regions.as_numbers(again.outputs)[output].array(), got) if has_all(again, rest) else math.inf


def _has_values(regions: Regions, run: Run, reader: Node, name: str, codes: Array) -> bool:
    """A constant that is all zeros has been given an arbitrary scale, which says nothing of how coarse it is."""
    if reader.op != "DequantizeLinear" and reader.op not in ops.REQUANTISING:
        return True
    zero = _array(regions, run, reader.operand(list(reader.proto.input).index(name) + 2))
    return bool((codes != (0 if zero is None else zero.flat[0])).any())


def _coded(node: Node) -> range | tuple[int, ...]:
    return range(2, len(node.proto.input), 3) if node.op == "QLinearConcat" else CODES.get(node.op, ())


def _dither(codes: Array, reader: Node) -> Array:
    """Flips the lowest bit of every other code, by chance. In float8 that is one step too."""
    is_packed = reader.op in ("MatMulNBits", "GatherBlockQuantized") and codes.dtype == np.uint8
    lowest = 255 // (2 ** reader.attribute("bits", 4) - 1) if is_packed else 1
    bits = np.ascontiguousarray(codes).view(f"u{codes.dtype.itemsize}")
    flips = np.asarray(np.random.default_rng(0).integers(0, 256, bits.shape, np.uint8) & lowest)
    flips.flat[0] = lowest
    dithered = (bits ^ flips).view(codes.dtype).reshape(codes.shape)
    return np.where(dithered == dithered, dithered, codes)


def _clips_input(regions: Regions, piece: Piece, run: Run) -> bool:
    """Whether a quantiser before its op, or a weight's, is given values that it has no codes for."""
    for name in filter(regions.grids.__contains__, piece.inputs):
        grid, values = regions.grids[name], regions.expected.get(name)
        if values and np.abs(grid.dequantise(regions.fed[name].array()) - values.array()).max(initial=0) > grid.scale:
            return True
    graph = regions.conversion.derived
    quantisers = [node for node in piece.nodes if node.op == "QuantizeLinear"]
    last = piece.nodes[-2:] if piece.nodes[-1].op == "DequantizeLinear" else piece.nodes[-1:]
    for node in (each for each in quantisers if each not in last):
        given, scale = (_array(regions, run, node.operand(position)) for position in (0, 1))
        codes = _array(regions, run, node.outputs[0])
        if given is None or scale is None or codes is None:
            return True
        span = (float(codes.max()) - float(codes.min()) + 2 * CLIPPED_STEPS) * float(scale.max())
        if node.operand(0) not in graph.constant and float(given.max()) - float(given.min()) > span:
            return True
    return False


def _array(regions: Regions, run: Run, name: str) -> Array | None:
    if weight := regions.conversion.derived.weights.get(name):
        return weight_array(weight, regions.space.folder)
    tensor = run.outputs.get(name) or regions.feeds.get(name)
    return tensor.array() if tensor and tensor.size else None


def _energy(values: Array, other: Array | float) -> float:
    return float(np.square(values.astype(np.float32) - other, dtype=np.float64).sum())
