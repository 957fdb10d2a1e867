"""Looks among the source's tensors for one that holds a derived tensor's values in another arrangement."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.process import tensors
from opblame.converters.process.tensors import Tensor
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Graph
from opblame.verifier.numerics.arrangements import BLOCKS, Arrangement, Batches, Shape, arrangements, in_blocks
from opblame.verifier.numerics.compare import relative_noise

GLIMPSE = 64
NCHWC = "com.microsoft.nchwc"


class Candidate(NamedTuple):
    distance: float
    """Between a few of their elements, as a share of the derived tensor's size."""
    twin: str
    arrangement: Arrangement | None


@dataclass
class Lookalikes:
    derived: Graph
    expected: Mapping[str, Tensor]
    """The source's tensors."""
    closeness: float
    folder: Path
    batches: Batches | None = None
    blocks: tuple[int, ...] = BLOCKS
    _positions: dict[tuple[Shape, Arrangement | None], Array] = field(default_factory=dict)
    _glimpses: dict[tuple[str, Arrangement | None], Array] = field(default_factory=dict)

    @cached_property
    def blocked(self) -> set[str]:
        """The tensors in NCHWc. Element-wise ops pass that on."""
        names: set[str] = set()
        for node in self.derived.nodes:
            is_blocked = node.op != "ReorderOutput" if node.proto.domain == NCHWC else not names.isdisjoint(node.inputs)
            names.update(node.outputs if is_blocked and not self.derived.static.issuperset(node.outputs) else ())
        return names

    def of_size(self, value: Tensor) -> list[str]:
        """The source's tensors that have as many elements, for each row of the batch."""
        before, after = self.batches or (1, 1)
        sizes = dict.fromkeys([value.size, value.size * before // after])
        return [name for size in sizes for name in self._by_size.get(size, ())]

    def ranked(self, name: str, value: Tensor, twins: Iterable[str]) -> list[Candidate]:
        """Each way in which one of `twins` could be this tensor, the nearest first."""
        if not _is_numeric(value):
            return []
        own, ways, found = tame(glimpse(value.array())), {}, []
        scale = float(np.linalg.norm(own)) or 1.0
        for twin in twins:
            tensor = self.expected[twin]
            if _is_numeric(tensor) and floats.is_float(tensor.dtype) == floats.is_float(value.dtype):
                if tensor.shape not in ways:
                    ways[tensor.shape] = self._ways(name, tensor.shape, value.shape)
                for way in ways[tensor.shape]:
                    found.append(Candidate(float(np.linalg.norm(self._glimpse(twin, way) - own)) / scale, twin, way))
        return sorted(found, key=lambda each: each.distance)

    def find(self, name: str, value: Tensor, twins: Iterable[str]) -> Candidate | None:
        """One that has the same values throughout."""
        limit = self.closeness if floats.is_float(value.dtype) else 0
        for each in self.ranked(name, value, twins)[:3]:
            if each.distance <= 3 * self.closeness and relative_noise(self.arranged(each), value) <= limit:
                if each.arrangement and name in self.blocked and not is_plain(value) and each.arrangement.split[3] > 1:
                    self.blocks = (each.arrangement.split[2],)
                return each
        return None

    def arranged(self, candidate: Candidate) -> Tensor:
        return arrange(self.expected[candidate.twin], candidate.arrangement, self.folder)

    def _ways(self, name: str, source: Shape, shape: Shape) -> list[Arrangement | None]:
        if name in self.blocked:
            return [*in_blocks(source, shape, self.blocks)]
        return [*([None] if source == shape else []), *arrangements(source, shape, self.batches)]

    def _glimpse(self, twin: str, way: Arrangement | None) -> Array:
        if (twin, way) not in self._glimpses:
            tensor = self.expected[twin]
            if (key := (tensor.shape, way)) not in self._positions:
                self._positions[key] = glimpse(way.positions() if way else np.arange(tensor.size))
            self._glimpses[twin, way] = tame(tensor.array().reshape(-1)[self._positions[key]])
        return self._glimpses[twin, way]

    @cached_property
    def _by_size(self) -> dict[int, list[str]]:
        by_size = defaultdict(list)
        for name, tensor in self.expected.items():
            by_size[tensor.size].append(name)
        return by_size


def arrange(tensor: Tensor, arrangement: Arrangement | None, folder: Path) -> Tensor:
    return tensors.store(folder, {"": arrangement.apply(tensor.array())}, owned=True)[""] if arrangement else tensor


def is_plain(value: Tensor) -> bool:
    """Whether its values are so few that another tensor could have them by chance."""
    return value.dtype.kind in "Ubc" or value.size < 3 or len(np.unique(tame(glimpse(value.array())))) < 3


def glimpse(array: Array) -> Array:
    """The same few elements of every tensor of one size."""
    flat = array.reshape(-1)
    return flat if flat.size <= GLIMPSE else flat[_places(flat.size)]


@lru_cache(256)
def _places(size: int) -> Array:
    return np.arange(GLIMPSE, dtype=np.int64) * 2654435761 % size


def tame(values: Array) -> Array:
    values = values.astype(np.float64)
    return np.where((values > floats.MASK_BELOW) & (values < 1e30), values, 0)


def _is_numeric(tensor: Tensor) -> bool:
    return bool(tensor.size) and tensor.dtype.kind not in "Uc" and not tensor.layout
