"""Interpolation and Fourier transforms."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product as combinations
from typing import Any

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.reference import ops_sampling
from opblame.converters.reference.corrections import Call
from opblame.verifier.fixing.builder import Builder, UnfitError, Value, require
from opblame.verifier.fixing.identities.catalogue import Cost, identity
from opblame.verifier.fixing.identities.common import along, chain, given, ints, is_float, product, small, wide


def _array(value: Value | None) -> Array | None:
    return None if value is None or 0 in value.dims else value.array


@identity("Resize Upsample", "written as a product with a constant matrix, or a gather, along each axis")
def resize_by_matrices(b: Builder, data: Value, *operands: Value | None, **attributes: Any) -> Value:
    """Interpolation is linear, so its matrix is what it makes of the identity."""
    is_old, is_nearest = b.node.op == "Upsample" or b.opset < 11, attributes["mode"] == "nearest"
    require(is_nearest or is_float(data))
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    roi, factors, lengths = [None, *operands, None, None][:3] if is_old else [*operands, None, None, None][:3]
    scales, sizes = np.array(attributes["scales"], np.float32) if "scales" in attributes else _array(factors), None
    axes = [axis % data.rank for axis in attributes.pop("axes", None) or range(data.rank)]
    if scales is None:
        sizes = _sizes(b, data, given(lengths), axes)
    if (policy := attributes.pop("keep_aspect_ratio_policy", "stretch")) != "stretch" and sizes is not None:
        ratios = sizes.astype(np.float32) / np.array([data.fixed(axis) for axis in axes], np.float32)
        scales, sizes = np.full_like(ratios, ratios.min() if policy == "not_larger" else ratios.max()), None
    filler = attributes.pop("extrapolation_value", 0)
    spans = given(roi).array.reshape(2, -1).T if crops else [np.array([0, 1])] * len(axes)
    x, inside, call = data if is_nearest else wide(data), np.ones((), bool), Call(b.opset, 1, {}, lambda: ())
    for at, (axis, span) in enumerate(zip(axes, spans, strict=True)):
        scale, size = (None if each is None else each[at : at + 1] for each in (scales, sizes))
        if (scale == 1 or size == (data.dims[axis] or -1)) and span.tolist() == [0, 1]:
            continue
        small(length := data.fixed(axis), length)
        if is_old:
            matrix = ops_sampling.upsample(call, np.eye(length), scale, mode=attributes["mode"])
        else:
            matrix = ops_sampling.resize(call, np.eye(length), span, scale, size, axes=[0], **attributes)
        inside = inside & matrix.any(1).reshape(-1, *[1] * (data.rank - axis - 1))
        x = x.take(axis, matrix.argmax(1)) if is_nearest else (x.move(axis, -1) @ matrix.T).move(-1, axis)
    return (x if inside.all() else b.Where(b.constant(inside), x, filler)).to(data.dtype)


def _sizes(b: Builder, x: Value, lengths: Value, axes: Sequence[int]) -> Array:
    """With -1 for a dynamic axis that keeps its length, as where exporters join the input's batch to the new size."""
    if lengths.known is not None:
        return lengths.array
    maker = lengths.maker
    require(maker and maker.op == "Concat" and len(axes) == x.rank)
    assert maker
    lead, *rest = (b.tensor(name) for name in maker.proto.input)
    tail = [size for part in rest for size in ints(part)]
    source = lead.maker
    if source and source.op == "Slice":
        require(ints(b.tensor(source.operand(1))) == [0] and not source.operand(4))
        source = b.tensor(source.operand(0)).maker
    require(source and source.op == "Shape" and source.operand(0) == x.name and not source.attribute("start", 0))
    return np.array([*(size or -1 for size in x.dims[: x.rank - len(tail)]), *tail])


@identity("Resize", "written as gathers, with weights that are computed from the sizes", Cost.UNROLLS)
def resize_by_gathers(
    b: Builder,
    data: Value,
    _: Value | None = None,
    factors: Value | None = None,
    lengths: Value | None = None,
    *,
    coordinate_transformation_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    mode: str,
    nearest_mode: str,
    antialias: int = 0,
    axes: Sequence[int] = (),
) -> Value:
    """For axes whose lengths are only known when it runs."""
    require(mode == "nearest" or is_float(data))
    x, resized = data if mode == "nearest" else wide(data), [axis % data.rank for axis in axes or range(data.rank)]
    is_by_size = lengths is not None and 0 not in lengths.dims
    operand, known = given(lengths if is_by_size else factors), None
    with suppress(UnfitError):
        known = _sizes(b, data, operand, resized) if is_by_size else operand.array
    for at, axis in enumerate(resized):
        if known is not None and known[at] == ((data.dims[axis] or -1) if is_by_size else 1):
            continue
        own = operand.take(0, np.array(at)) if known is None else b.constant(known[at])
        size = b.scalar(data.size(axis)).to(np.float32)
        scale = own.to(np.float32) / size if is_by_size else own
        count = own if is_by_size else b.Floor(size * scale).to(np.int64)
        steps = b.Range(0, count, 1).shaped([None]).to(np.float32)
        places = _places(b, coordinate_transformation_mode, steps, size, count.to(np.float32), scale)
        if mode == "nearest":
            x = x.take(axis, _inside(b, _ROUNDINGS[nearest_mode](b, places), size))
            continue
        radius, sharpness = {"linear": 1, "cubic": 2}[mode], b.Min(scale, 1) if antialias else b.constant(1, np.float32)
        reach = b.Ceil(radius / sharpness).to(np.int64) if antialias else b.constant(radius, np.int64)
        taps = b.Floor(places).unsqueeze(1) + b.Range(1 - reach, reach + 1, 1).shaped([None]).to(np.float32)
        d, a = b.Min(b.Abs(taps - places.unsqueeze(1)) * sharpness, radius), cubic_coeff_a
        weights = (
            b.Where(d < 1, (d - 1) * ((a + 2) * d * d - d - 1), a * (d - 1) * (d - 2) * (d - 2))
            if radius > 1
            else 1 - d
        )
        weights = b.Where((taps > -1) & (taps < size), weights, 0) if exclude_outside else weights
        weights = (weights / weights.sum(1, keepdims=1)).to(x.dtype).unsqueeze(*range(2, x.rank - axis + 1))
        x = (x.take(axis, _inside(b, taps, size)) * weights).sum(axis + 1)
    return x.to(data.dtype)


_ROUNDINGS: dict[str, Callable[[Builder, Value], Value]] = {
    "round_prefer_floor": lambda b, x: b.Ceil(x - 0.5),
    "round_prefer_ceil": lambda b, x: b.Floor(x + 0.5),
    "floor": lambda b, x: b.Floor(x),
    "ceil": lambda b, x: b.Ceil(x),
}


def _places(b: Builder, mode: str, steps: Value, size: Value, count: Value, scale: Value) -> Value:
    """Where in the input each element of the result lies."""
    centres = (steps + 0.5) / scale - 0.5
    return {
        "half_pixel": centres,
        "half_pixel_symmetric": size * 0.5 * (1 - count / (scale * size)) + centres,
        "pytorch_half_pixel": b.Where(count > 1, centres, steps),
        "align_corners": steps * (size - 1) / b.Max(count - 1, 1),
        "asymmetric": steps / scale,
    }[mode]


def _inside(b: Builder, places: Value, size: Value) -> Value:
    return b.Min(b.Max(places, 0), size - 1).to(np.int64)


@identity("GridSample", "written as gathers", Cost.UNROLLS)
def grid_sample_by_gathers(
    b: Builder, data: Value, points: Value, *, align_corners: int, mode: str, padding_mode: str
) -> Value:
    require("cubic" not in mode and is_float(data))
    x, (batch, channels, *sizes) = wide(data), data.sizes
    grid, taps = points.to(x.dtype).reshape(batch, 1, product(points.sizes[1:-1]), len(sizes)), []
    for axis, size in enumerate(sizes):
        length, unit = b.scalar(size).to(x.dtype), (grid.take(-1, len(sizes) - 1 - axis) + 1) * 0.5
        at = unit * (length - 1) if align_corners else unit * length - 0.5
        if padding_mode == "reflection":
            low, width = (0, b.Max(length - 1, 1e-30)) if align_corners else (-0.5, length)
            turns = b.Abs(at - low) / (2 * width)
            at = low + width - b.Abs((turns - b.Floor(turns)) * 2 * width - width)
        at = at if padding_mode == "zeros" else b.Min(b.Max(at, 0), length - 1)
        first = b.Round(at) if mode == "nearest" else b.Floor(at)
        shares = [(first, first * 0 + 1)] if mode == "nearest" else [(first, 1 - (at - first)), (first + 1, at - first)]
        stride = b.scalar(product(sizes[axis + 1 :]))
        taps.append(
            [
                (
                    b.Min(b.Max(index, 0), length - 1).to(np.int64) * stride,
                    b.Where((index > -1) & (index < length), share, 0),
                )
                for index, share in shares
            ]
        )
    flat, terms = x.reshape(batch, channels, product(sizes)), []
    for corner in combinations(*taps):
        offsets = chain(b.Add, (offset for offset, _ in corner)).expand(batch, channels, 1)
        terms.append(b.GatherElements(flat, offsets, axis=2) * chain(b.Mul, (share for _, share in corner)))
    return chain(b.Add, terms).reshape(batch, channels, *points.sizes[1:-1]).to(data.dtype)


def _transform(b: Builder, x: Value, matrix: Array) -> Value:
    """Of [..., samples, 1 or 2], by a complex matrix of [samples, results]."""
    rows = np.stack([matrix, 1j * matrix], 1)[:, : x.fixed(-1)]
    real = np.stack([rows.real, rows.imag], -1).reshape(len(matrix) * x.fixed(-1), -1)
    return (x.reshape(*x.sizes[:-2], len(real)) @ real).reshape(*x.sizes[:-2], matrix.shape[1], 2)


def _fourier(samples: int, results: int, length: int) -> Array:
    small(4 * samples, results)
    return np.asarray(np.exp(-2j * np.pi * (np.outer(np.arange(samples), np.arange(results)) % length) / length))


@identity("DFT", "written as a product with a constant matrix", Cost.UNROLLS)
def dft_as_product(
    b: Builder,
    data: Value,
    length: Value | None = None,
    operand: Value | None = None,
    *,
    inverse: int,
    onesided: int,
    axis: int = -2,
) -> Value:
    axis = ints(operand)[0] if operand else axis
    x, to_real = wide(data).move(axis, -2), inverse and onesided
    count = ints(length)[0] if length else 2 * (x.fixed(-2) - 1) if to_real else x.fixed(-2)
    samples = min(x.fixed(-2), count // 2 + 1 if to_real else count)
    matrix = _fourier(samples, count // 2 + 1 if onesided and not inverse else count, count)
    if inverse:
        matrix = matrix.conj() / count
    if to_real:  # Each bin but the first and the middle stands for its mirror image too.
        matrix *= np.where(np.arange(samples) * 2 % count, 2, 1)[:, None]
    y = _transform(b, x.cut(-2, 0, samples) if samples < x.fixed(-2) else x, matrix)
    return (y.cut(-1, 0, 1) if to_real else y).move(-2, axis).to(data.dtype)


@identity("STFT", "written as a product of its frames with a constant matrix", Cost.UNROLLS)
def stft_as_product(
    b: Builder, data: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int
) -> Value:
    x = wide(data if data.rank == 3 else data.unsqueeze(-1))
    (hop,), count = ints(step), ints(length)[0] if length else given(window).fixed(0)
    starts = b.arange((x.size(1) - count) // hop + 1) * hop
    frames = x.take(1, starts.unsqueeze(1) + np.arange(count))
    frames = frames * along(wide(window), 2, 4) if window else frames
    return _transform(b, frames, _fourier(count, count // 2 + 1 if onesided else count, count)).to(data.dtype)
