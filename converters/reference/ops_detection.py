"""The ops of detectors, which onnx.reference computes one element at a time."""

import math

import numpy as np

from ..backend import Array
from .corrections import Call, choose, corrects, wide


@corrects("NonMaxSuppression")
def non_max_suppression(
    call: Call,
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        lows, highs = first - second / 2, first + second / 2
    else:
        lows, highs = np.minimum(first, second), np.maximum(first, second)
    limit, overlap, least = _number(most, 0), _number(iou_threshold, 0), _number(score_threshold, None)
    selected = []
    for image, kind in np.ndindex(*scores.shape[:2]):
        low, high, score = lows[image], highs[image], scores[image, kind]
        left = np.arange(len(score)) if least is None else np.flatnonzero(score > least)
        left = left[np.argsort(-score[left], kind="stable")]
        for _ in range(int(limit or 0)):
            if not left.size:
                break
            best, left = left[0], left[1:]
            selected.append((image, kind, best))
            left = left[~(_iou(low[best], high[best], low[left], high[left]) > overlap)]
    return np.array(selected, np.int64).reshape(-1, 3)


@corrects("RoiAlign")
def roi_align(
    call: Call,
    x: Array,
    rois: Array,
    images: Array,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
) -> Array:
    """`max` is of the weighted neighbours, not of the interpolated samples, as the specification's example has it."""
    placing = coordinate_transformation_mode or ("half_pixel" if call.opset >= 16 else "output_half_pixel")
    shift, shortest = choose({"half_pixel": (0.5, -np.inf), "output_half_pixel": (0, 1)}, placing)
    averages = choose({"avg": True, "max": False}, mode)
    pixels = np.ascontiguousarray(np.moveaxis(wide(x), 1, -1))
    y = np.zeros((len(rois), output_height, output_width, x.shape[1]), pixels.dtype)
    for at, (left, top, right, bottom) in enumerate(wide(rois) * spatial_scale - shift):
        rows, down = _samples(top, max(bottom - top, shortest), output_height, sampling_ratio, x.shape[2])
        columns, across = _samples(left, max(right - left, shortest), output_width, sampling_ratio, x.shape[3])
        if rows.size and columns.size:
            terms = pixels[images[at], rows[:, :, None, None], columns] * np.multiply.outer(down, across)[..., None]
            samples = rows.shape[1] * columns.shape[1] // 4
            y[at] = terms.sum(axis=(1, 3)) / samples if averages else terms.max(axis=(1, 3))
    return np.moveaxis(y, -1, 1).astype(x.dtype)


def _samples(start: float, length: float, bins: int, per_bin: int, size: int) -> tuple[Array, Array]:
    """Along one axis: for each bin, the indices and weights of both neighbours of each of its samples."""
    width = np.float32(length) / bins
    per_bin = per_bin or max(math.ceil(width), 0)
    steps = np.arange(per_bin, dtype=np.float32) + 0.5
    at = start + np.arange(bins, dtype=np.float32)[:, None] * width + steps * width / max(per_bin, 1)
    inside = (at >= -1) & (at <= size)
    at = np.clip(at, 0, size - 1)
    below = np.floor(at)
    indices = np.hstack([below, np.minimum(below + 1, size - 1)]).astype(np.intp)
    return indices, np.hstack([(1 - (at - below)) * inside, (at - below) * inside])


def _iou(low: Array, high: Array, lows: Array, highs: Array) -> Array:
    shared = np.maximum(np.minimum(high, highs) - np.maximum(low, lows), 0).prod(axis=-1)
    union = (high - low).prod() + (highs - lows).prod(axis=-1) - shared
    return np.where(shared > 0, shared / union, 0)


def _number(given: Array | None, default: float | None) -> float | None:
    return default if given is None or not given.size else given.item()
