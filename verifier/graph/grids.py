"""Which integer tensors of a QOperator file stand for real numbers, and at what scale."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opblame.converters.backend import Array
from opblame.verifier.graph import ops
from opblame.verifier.graph.structure import Graph, Node
from opblame.verifier.graph.weights import weight_array

KEEP_CODES = frozenset(
    {*ops.RESHAPING, "Transpose", "MaxPool", "Gather", "Slice", "Split", "Pad", "Resize", "Relu", "Clip"}
)
"""A quantiser lets these work on the codes themselves."""


@dataclass(frozen=True)
class Grid:
    scale: float
    zero: int
    dtype: np.dtype[np.integer]

    def quantise(self, values: Array) -> Array:
        limits = np.iinfo(self.dtype)
        with np.errstate(all="ignore"):
            steps = np.nan_to_num(np.rint(values.astype(np.float32) / np.float32(self.scale))) + self.zero
        return np.asarray(np.clip(steps, limits.min, limits.max), self.dtype)

    def dequantise(self, codes: Array) -> Array:
        return np.asarray((codes.astype(np.float32) - self.zero) * np.float32(self.scale))

    @property
    def clips_at_zero(self) -> bool:
        return bool(self.zero == np.iinfo(self.dtype).min)


def grids_of(graph: Graph, folder: Path) -> dict[str, Grid]:
    """For what ops compute as codes. A quantiser's own result is only a copy of a float tensor, and is left out."""
    grids: dict[str, Grid] = {}
    if not any(node.op in ops.REQUANTISING for node in graph.nodes):
        return grids
    for node in graph.nodes:
        grid = grids.get(node.operand(0)) if node.op in KEEP_CODES else _stated(graph, node, folder)
        names = node.outputs if node.op == "Split" else node.outputs[:1]
        grids |= dict.fromkeys(names, grid) if grid and graph.static.isdisjoint(names) else {}
    return {name: grid for name, grid in grids.items() if graph.producer[name].op != "QuantizeLinear"}


def _stated(graph: Graph, node: Node, folder: Path) -> Grid | None:
    at = 1 if node.op == "QuantizeLinear" else ops.REQUANTISING.get(node.op)
    weights = [graph.weights.get(node.operand(position)) for position in (at, at + 1)] if at is not None else []
    arrays = [weight_array(weight, folder) for weight in weights if weight]
    if len(arrays) < 2 or any(array.size != 1 for array in arrays) or arrays[1].dtype.kind not in "iu":
        return None
    return Grid(float(arrays[0].item()), int(arrays[1].item()), arrays[1].dtype)
