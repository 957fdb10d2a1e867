"""Where the windows of a convolution or a pool lie."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from ..backend import Array
from .corrections import choose


@dataclass(frozen=True)
class Axis:
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int
    """Of windows."""

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input, which with `ceil_mode` may be more than `after`."""
        return max(0, (self.count - 1) * self.stride + span(self.kernel, self.dilation) - self.before - self.size)

    def positions(self) -> Array:
        """In the input, by window and tap."""
        return np.arange(self.count)[:, None] * self.stride + np.arange(self.kernel) * self.dilation - self.before

    def tap(self, at: int) -> slice:
        """What one tap sees of the padded input, in all windows."""
        return slice(at * self.dilation, at * self.dilation + self.count * self.stride, self.stride)


def span(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return choose({"SAME_UPPER": (less, more), "SAME_LOWER": (more, less)}, auto_pad)


def lay_out(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    ceil_mode: int = 0,
) -> list[Axis]:
    rank, axes = len(sizes), []
    ones = [1] * rank
    for at, (size, taps, stride, dilation) in enumerate(
        zip(sizes, kernel, strides or ones, dilations or ones, strict=True)
    ):
        reach = span(taps, dilation)
        if auto_pad in ("NOTSET", ""):
            before, after = (pads[at], pads[rank + at]) if pads else (0, 0)
        elif auto_pad == "VALID":
            before = after = 0
        else:
            before, after = split_padding(max(0, (size - 1) // stride * stride + reach - size), auto_pad)
        room = size + before + after - reach
        count = room // stride + 1
        if ceil_mode and auto_pad in ("NOTSET", ""):
            count = -(-room // stride) + 1
            if (count - 1) * stride >= before + size:  # That window would start past the input.
                count -= 1
        if count < 0:
            raise ValueError("the kernel is larger than the padded input")
        axes.append(Axis(size, taps, stride, dilation, before, after, count))
    return axes


def padded(x: Array, axes: Sequence[Axis], value: float = 0) -> Array:
    widths = [(0, 0), (0, 0), *((axis.before, axis.overhang) for axis in axes)]
    return np.pad(x, widths, constant_values=value) if np.any(widths) else x


def taps(axes: Sequence[Axis]) -> Iterator[tuple[slice, ...]]:
    """For each place in the kernel, in row-major order, the index of what it sees of the padded input."""
    for place in product(*(map(axis.tap, range(axis.kernel)) for axis in axes)):
        yield (slice(None), slice(None), *place)
