"""Non-maximum suppression."""

from typing import Any

import numpy as np

from ..backend import Array
from .kernels import computes


@computes("NMS")
def non_maximum_suppression(
    boxes: Array,
    scores: Array,
    most_per_class: Array,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    bounding_box_format: str,
    topk_box_limit: int,
) -> tuple[Array, Array]:
    """Rows of (batch, class, box), by batch and then by falling score, whatever their class."""
    most_overlap, least_score = (0 if given is None else given.item() for given in (iou_threshold, score_threshold))
    boxes = np.broadcast_to(boxes if boxes.ndim == 4 else boxes[:, :, None], (*scores.shape, 4))
    a, b = boxes[..., :2], boxes[..., 2:]
    if bounding_box_format == "CENTER_SIZES":
        a, b = a - b / 2, a + b / 2
    corners = np.stack([np.minimum(a, b), np.maximum(a, b)], axis=-2)

    selected = []
    for batch, batch_scores in enumerate(scores):
        kept: list[list[int]] = [[] for _ in range(scores.shape[2])]
        for candidate in np.argsort(-batch_scores, axis=None, kind="stable")[:topk_box_limit]:
            box, label = divmod(int(candidate), scores.shape[2])
            if not batch_scores[box, label] > least_score or len(kept[label]) >= most_per_class.item():
                continue
            if not (_overlap(corners[batch, box, label], corners[batch, kept[label], label]) > most_overlap).any():
                kept[label].append(box)
                selected.append((batch, label, box))
    return np.array(selected, np.int64).reshape(-1, 3), np.array(len(selected))


def _overlap(box: Array, others: Array) -> Any:
    """Intersection over union. A box is its lowest and its highest corner."""
    shared = (np.minimum(box[1], others[:, 1]) - np.maximum(box[0], others[:, 0])).clip(0).prod(-1)
    return shared / ((box[1] - box[0]).prod() + (others[:, 1] - others[:, 0]).prod(-1) - shared)
