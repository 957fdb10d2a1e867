"""Convolutions and pools."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product as combinations
from typing import Any

import numpy as np

from opblame.verifier.fixing.builder import Builder, Size, Value, require
from opblame.verifier.fixing.identities.catalogue import Cost, identity
from opblame.verifier.fixing.identities.common import along, chain, ints, lowest, padded, product, wide

POOLS = "MaxPool AveragePool LpPool"
MOST_TAPS = 256


@dataclass(frozen=True)
class Windows:
    """Where they lie along each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[Size]
    after: list[Size]
    beyond: list[Size]
    """`after`, and what `ceil_mode` adds: with this, rounding down gives the same windows."""

    @property
    def spans(self) -> list[int]:
        return [(taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilations, strict=True)]

    @classmethod
    def of(cls, b: Builder, x: Value, kernel: Sequence[int], attributes: dict[str, Any]) -> "Windows":
        count, mode = len(kernel), attributes.get("auto_pad", "NOTSET")
        strides, dilations = (list(attributes.get(key) or [1] * count) for key in ("strides", "dilations"))
        pads = list(attributes.get("pads") or [0] * 2 * count) if mode == "NOTSET" else [0] * 2 * count
        own = cls(list(kernel), strides, dilations, [*pads[:count]], [*pads[count:]], [*pads[count:]])
        for at, (span, stride) in enumerate(zip(own.spans, strides, strict=True)):
            size = x.size(at + 2) if stride > 1 else 1
            if mode.startswith("SAME"):
                total = (size - 1) // stride * stride + span - size
                total = max(total, 0) if isinstance(total, int) else b.Where(total < 0, 0, total)
                less, more = total // 2, total - total // 2
                own.before[at], own.after[at] = (less, more) if mode == "SAME_UPPER" else (more, less)
                own.beyond[at] = own.after[at]
            elif attributes.get("ceil_mode") and mode == "NOTSET":
                # A window may not start in the padding behind the input.
                most = max(min(pads[count + at] + stride - 1, span - 1), pads[count + at])
                if isinstance(size, int) and stride > 1:
                    most -= min((size + pads[at] + most - span) % stride, most - pads[count + at])
                own.beyond[at] = most
        return own

    def taps(self, x: Value) -> Iterator[Value]:
        """What each place of the kernel sees of the padded input, in all windows."""
        require(math.prod(self.kernel) <= MOST_TAPS)
        axes = list(range(x.rank - len(self.kernel), x.rank))
        for place in combinations(*map(range, self.kernel)):
            starts = [tap * gap for tap, gap in zip(place, self.dilations, strict=True)]
            ends = [start + 1 - span or 2**31 - 1 for start, span in zip(starts, self.spans, strict=True)]
            yield x.b.Slice(x, starts=starts, ends=ends, axes=axes, steps=self.strides)


def _windows(b: Builder, x: Value, operands: Sequence[Value | None], attributes: dict[str, Any]) -> Windows:
    weights = operands[0] if operands else None
    return Windows.of(b, x, attributes.get("kernel_shape") or (weights.shape[2:] if weights else []), attributes)


def _plain(b: Builder, **changes: Any) -> dict[str, Any]:
    return {"auto_pad": None, **({} if "Conv" in b.node.op else {"ceil_mode": None}), **changes}


@identity(f"Conv ConvInteger {POOLS}", "its padding is made explicit", Cost.RESTATES)
def explicit_padding(b: Builder, x: Value, *operands: Value | None, **attributes: Any) -> list[Value]:
    require(attributes.get("auto_pad", "NOTSET") != "NOTSET" or attributes.get("ceil_mode"))
    windows = _windows(b, x, operands, attributes)
    require(not attributes.get("count_include_pad") or windows.beyond == windows.after)
    return b.again(x, *operands, **_plain(b, pads=ints(b.vector([*windows.before, *windows.beyond]))))


@identity("Conv MaxPool LpPool", "its input is padded by a Pad", Cost.ADAPTS)
def pad_first(b: Builder, x: Value, *operands: Value | None, **attributes: Any) -> Value:
    windows = _windows(b, x, operands, attributes)
    z = padded(b, x, windows.before, windows.beyond, lowest(x.dtype) if b.node.op == "MaxPool" else 0)
    require(z is not x)
    return b.again(z, *operands, **_plain(b, pads=None))[0]


@identity("Conv", "its dilation is written into its weights", Cost.ADAPTS)
def dilate_weights(b: Builder, x: Value, weights: Value, bias: Value | None = None, **attributes: Any) -> Value:
    windows = _windows(b, x, [weights], attributes)
    require(windows.spans != windows.kernel)
    return b.again(x, _spaced(b, weights, windows.dilations), bias, dilations=None, kernel_shape=None)[0]


def _spaced(b: Builder, x: Value, gaps: Sequence[int]) -> Value:
    """With zeros between the elements of each spatial axis."""
    for axis, gap in enumerate(gaps, 2):
        if gap > 1:
            sizes, after = x.sizes, [gap - 1] + [0] * (x.rank - axis - 1)
            sizes[axis] = sizes[axis] * gap
            x = padded(b, x.unsqueeze(axis + 1), [0] * len(after), after).reshape(*sizes).cut(axis, 0, 1 - gap)
    return x


@identity("Conv", "written as a product with its windows", Cost.UNROLLS)
def conv_as_product(b: Builder, x: Value, weights: Value, bias: Value | None = None, **attributes: Any) -> Value:
    windows, groups = _windows(b, x, [weights], attributes), attributes["group"]
    columns = b.stack(list(windows.taps(padded(b, x, windows.before, windows.beyond))), 2)
    (filters, *rest), places = weights.shape, columns.sizes[3:]
    flat = columns.reshape(x.size(0), groups, math.prod(rest), product(places))
    y = (weights.reshape(groups, filters // groups, math.prod(rest)) @ flat).reshape(x.size(0), filters, *places)
    return y + along(bias, 1, x.rank) if bias else y


@identity("ConvTranspose", "written as a Conv of its input with zeros between")
def transposed_as_conv(b: Builder, x: Value, weights: Value, bias: Value | None = None, **attributes: Any) -> Value:
    (channels, each, *kernel), groups, mode = weights.shape, attributes["group"], attributes["auto_pad"]
    windows = Windows.of(b, x, kernel, attributes | {"auto_pad": "NOTSET"})
    count, crops = len(kernel), list(attributes.get("pads") or [0] * 2 * len(kernel))
    extra = attributes.get("output_padding") or [0] * count
    before, after = [], []
    for at, (span, stride) in enumerate(zip(windows.spans, windows.strides, strict=True)):
        start, end = crops[at], crops[count + at]
        if (wanted := attributes.get("output_shape")) or mode.startswith("SAME"):
            total = extra[at] + span - stride
            total += stride * x.fixed(at + 2) - wanted[at - count] if wanted else 0
            start = 0 if total < 0 else total // 2 if mode == "SAME_UPPER" else total - total // 2
            end = total - start
        before.append(span - 1 - start)
        after.append(span - 1 - end + extra[at])
    turned = weights.reshape(groups, channels // groups, each, *kernel).move(1, 2)
    turned = turned.reshape(groups * each, channels // groups, *kernel)
    for axis, taps in enumerate(kernel, 2):
        turned = turned.take(axis, np.arange(taps)[::-1])
    z = padded(b, _spaced(b, x, windows.strides), before, after)
    return b.Conv(z, turned, bias, group=groups, dilations=windows.dilations)


@identity(POOLS, "written as slices, one for each place of its window", Cost.UNROLLS)
def pool_by_taps(b: Builder, data: Value, **attributes: Any) -> list[Value]:
    x, windows = wide(data), _windows(b, data, [], attributes)
    if b.node.op == "MaxPool":
        taps = list(windows.taps(padded(b, x, windows.before, windows.beyond, lowest(x.dtype))))
        peaks = chain(b.Max, taps)
        found = [_peak_positions(b, x, windows, taps, peaks, attributes.get("storage_order", 0))] if b.wants(1) else []
        return [peaks.to(data.dtype), *found]
    if b.node.op == "LpPool":
        powers = b.Pow(b.Abs(x), b.constant(attributes["p"], x.dtype))
        total = chain(b.Add, windows.taps(padded(b, powers, windows.before, windows.beyond)))
        return [b.Pow(total, b.constant(1 / attributes["p"], x.dtype)).to(data.dtype)]
    total = chain(b.Add, windows.taps(padded(b, x, windows.before, windows.beyond)))
    return [(total / chain(b.Add, windows.taps(_counted(b, x, windows, attributes)))).to(data.dtype)]


def _counted(b: Builder, x: Value, windows: Windows, attributes: dict[str, Any]) -> Value:
    """Ones where an average counts the padded input."""
    ones = b.full([1, 1, *x.sizes[2:]], 1, x.dtype)
    if not attributes.get("count_include_pad"):
        return padded(b, ones, windows.before, windows.beyond)
    rest = [0 if far is near else far - near for far, near in zip(windows.beyond, windows.after, strict=True)]
    return padded(b, padded(b, ones, windows.before, windows.after, 1), [0] * len(rest), rest)


@identity("AveragePool", "written as a ratio of two unpadded pools")
def average_of_padded(b: Builder, data: Value, **attributes: Any) -> Value:
    x, windows = wide(data), _windows(b, data, [], attributes)
    z = padded(b, x, windows.before, windows.beyond)
    require(z is not x)
    total, share = (b.again(each, **_plain(b, pads=None))[0] for each in (z, _counted(b, x, windows, attributes)))
    return (total / share).to(data.dtype)


def _peak_positions(b: Builder, x: Value, windows: Windows, taps: list[Value], peaks: Value, order: int) -> Value:
    if order:
        spatial = list(range(x.rank - 1, 1, -1))
        places = b.arange(product(x.sizes)).reshape(*x.sizes[:2], *map(x.size, spatial)).transpose(0, 1, *spatial)
    else:
        places = b.arange(product(x.sizes)).reshape(*x.sizes)
    pairs = list(zip(taps, windows.taps(padded(b, places, windows.before, windows.beyond, -1)), strict=True))
    found = pairs[-1][1]
    for tap, place in reversed(pairs[:-1]):
        found = b.Where(tap.equals(peaks) & (place > -1), place, found)
    return found


@identity("LRN", "written as a sum of slices")
def local_response(b: Builder, data: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    x = wide(data).move(1, -1)
    windows = Windows([size], [1], [1], [(size - 1) // 2], [size // 2], [size // 2])
    total = chain(b.Add, windows.taps(padded(b, x * x, windows.before, windows.after)))
    return (x / b.Pow(total * (alpha / size) + bias, b.constant(beta, x.dtype))).move(-1, 1).to(data.dtype)


@identity("Col2Im", "written as a sum of padded blocks", Cost.UNROLLS)
def columns_as_sum(b: Builder, data: Value, image: Value, block: Value, **attributes: Any) -> Value:
    x, sizes, kernel = wide(data), ints(image), ints(block)
    windows = Windows.of(b, x, kernel, attributes | {"strides": None})
    windows = replace(windows, strides=attributes.get("strides") or windows.strides)
    require(math.prod(kernel) <= MOST_TAPS)
    before, after = ints(b.vector(windows.before)), ints(b.vector(windows.after))
    room = np.array(sizes) + before + after
    counts = (room - windows.spans) // windows.strides + 1
    blocks = x.reshape(x.size(0), x.size(1) // math.prod(kernel), math.prod(kernel), *counts.tolist())
    parts = []
    for number, place in enumerate(combinations(*map(range, kernel))):
        start = np.array(place) * windows.dilations
        end = room - start - (counts - 1) * windows.strides - 1
        parts.append(padded(b, _spaced(b, blocks.take(2, number), windows.strides), start.tolist(), end.tolist()))
    y = chain(b.Add, parts)
    for axis, (first, size) in enumerate(zip(before, sizes, strict=True), 2):
        y = y.cut(axis, first, first + size)
    return y.to(data.dtype)
