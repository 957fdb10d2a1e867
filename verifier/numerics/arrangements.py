"""The ways in which two graphs may hold the same values: transposed, reshaped, in blocks, or in another batch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, permutations

import numpy as np

from opblame.converters.backend import Array

Shape = tuple[int, ...]
Batches = tuple[int, int]
"""The batch size of the source, and that of the derived graph."""
BLOCKS = (8, 16, 4)
"""How many channels ONNX Runtime's NCHWc layout keeps together, which depends on the CPU."""
MOST_AXES = 6
MOST_ORDERS = 24


@dataclass(frozen=True)
class Arrangement:
    """Makes a derived graph's tensor of the source's: a reshape to `split`, a transpose, and a reshape to `shape`."""

    split: Shape
    order: Shape
    shape: Shape
    rows: tuple[int, int] | None = None
    """An axis of `split`, which is cut or repeated to this length."""

    @classmethod
    def of_axes(cls, shape: Shape, order: Sequence[int] | None, batch: int | None = None) -> "Arrangement":
        """A transpose, of a tensor whose first axis has been brought to the length `batch`."""
        order = tuple(order or range(len(shape)))
        sizes = shape if batch is None else (batch, *shape[1:])
        return cls(shape, order, tuple(sizes[axis] for axis in order), None if batch is None else (0, batch))

    def apply(self, array: Array) -> Array:
        array = array.reshape(self.split)
        if self.rows:
            axis, length = self.rows
            array = array.take(np.arange(length) % self.split[axis], axis)
        return array.transpose(self.order).reshape(self.shape)

    def positions(self) -> Array:
        """For each element, where the source has it."""
        return self.apply(np.arange(math.prod(self.split)))

    def row_numbers(self) -> Array:
        """For each element, the row of the batch that it belongs to."""
        assert self.rows
        axis, length = self.rows
        sizes = (*self.split[:axis], length, *self.split[axis + 1 :])
        return np.broadcast_to(np.indices(sizes, sparse=True)[axis], sizes).transpose(self.order).reshape(self.shape)

    def undo(self, array: Array, source: Array) -> Array:
        """What `array` does not hold is taken from `source`."""
        flat = source.astype(array.dtype).reshape(-1)
        flat[self.positions()] = array
        return flat.reshape(source.shape)


def arrangements(source: Shape, shape: Shape, batches: Batches | None = None) -> list[Arrangement]:
    """All that make one shape of the other, the likeliest first. To leave a tensor as it is, is none."""
    size = math.prod(source)
    if not size or max(len(source), len(shape)) > MOST_AXES:
        return []
    if size == math.prod(shape):
        found = (Arrangement(source, order, shape) for order in _orders(source, shape))
        return [each for each in found if source != shape or each.order != tuple(range(len(source)))]
    if not batches or size * batches[1] != math.prod(shape) * batches[0]:
        return []
    return [each for _, each in sorted(_rebatched(source, shape, batches), key=lambda pair: pair[0])]


def rebatching(source: Shape, shape: Shape, batches: Batches) -> Arrangement | None:
    """For shapes that differ in one axis, as the batch sizes do."""
    changed = [(old, new) for old, new in zip(source, shape, strict=False) if old != new]
    if len(source) != len(shape) or len(changed) != 1 or changed[0][0] * batches[1] != changed[0][1] * batches[0]:
        return None
    axis = next(at for at, size in enumerate(source) if size != shape[at])
    if source[axis] % batches[0] or not math.prod(source):
        return None
    split = (*source[:axis], batches[0], source[axis] // batches[0], *source[axis + 1 :])
    return Arrangement(split, tuple(range(len(split))), shape, (axis, batches[1]))


def in_blocks(source: Shape, shape: Shape, blocks: Sequence[int]) -> list[Arrangement]:
    """NCHWc, whose tensors claim the shape that they would have in NCHW."""
    if source != shape or len(shape) < 3 or not math.prod(shape):
        return []
    batch, channels, area = shape[0], shape[1], math.prod(shape[2:])
    fitting = (block for block in blocks if channels % block == 0)
    return [Arrangement((batch, channels // block, block, area), (0, 1, 3, 2), shape) for block in fitting]


def channel_moves(rank: int) -> list[Shape]:
    """Channels-last to channels-first, and the reverse."""
    return list(dict.fromkeys([(0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)])) if rank > 2 else []


def _orders(source: Shape, shape: Shape) -> list[Shape]:
    """Axes of length one may be anywhere, or gone. The order that moves nothing fits any shape, as a reshape."""
    moving, wanted = [axis for axis, size in enumerate(source) if size != 1], [size for size in shape if size != 1]
    ones = [axis for axis, size in enumerate(source) if size == 1]
    fitting = (order for order in permutations(moving) if [source[axis] for axis in order] == wanted)
    same = tuple(range(len(source)))
    orders = [same if list(order) == moving else (*ones, *order) for order in islice(fitting, MOST_ORDERS)]
    return list(dict.fromkeys([*orders, same]))


def _rebatched(source: Shape, shape: Shape, batches: Batches) -> Iterator[tuple[bool, Arrangement]]:
    """The batch may be any axis, or have been merged with the one after or before it. True marks the less likely."""
    before, after = batches
    for axis, size in enumerate(source):
        if size % before == 0:
            rest = size // before
            sizes = (*source[:axis], rest * after, *source[axis + 1 :])
            for place in (0, 1) if rest > 1 else (0,):
                split = (*source[:axis], *((rest, before) if place else (before, rest)), *source[axis + 1 :])
                for order in _orders(sizes, shape):
                    spread = [part for each in order for part in _parts(each, axis)]
                    yield sizes != shape, Arrangement(split, tuple(spread), shape, (axis + place, after))


def _parts(axis: int, split_at: int) -> Shape:
    return (axis, axis + 1) if axis == split_at else (axis + (axis > split_at),)
