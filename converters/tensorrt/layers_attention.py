"""The layers of a transformer's attention."""

from typing import Any

import numpy as np

from ..backend import Array
from .kernels import UnknownError, Warn, computes, moves
from .layers_reducing import softmax


@computes("ATTENTION_INPUT")
def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    *others: Array | None,
    norm_op: str,
    causal: bool = False,
    causal_kind: str | None = None,
    warn: Warn,
) -> Any:
    """The layer applies no scale of its own. Consecutive query heads share a key and value head."""
    if query.ndim != 4 or key.ndim != 4 or any(other is not None for other in others):
        raise UnknownError("packed, length-limited and quantised attention are not implemented")
    key, value = (tensor.repeat(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    causal_kind = causal_kind or ("UPPER_LEFT" if causal else "NONE")
    if causal_kind != "NONE":
        queries, keys = scores.shape[-2:]
        visible = np.tri(queries, keys, keys - queries if causal_kind == "LOWER_RIGHT" else 0, dtype=bool)
        scores = np.where(visible, scores, -np.inf)
    if norm_op == "NONE":
        return scores @ value
    weights = softmax(scores, axes=1 << 3)
    blind = np.isneginf(scores).all(-1)
    if scores.size and blind.any():
        warn(
            "as written: a query whose keys are all masked gets the softmax of nothing, which is NaN. "
            "A fused kernel may give zeros instead, and zeros were checked."
        )
        weights[blind] = 0
    return weights @ value


@moves("ATTENTION_OUTPUT")
def attention_output(attended: Array) -> Array:
    """TensorRT holds an attention as two layers. The first one's function does all of the work."""
    return attended


@computes("ROTARY_EMBEDDING")
def rotary_embedding(
    x: Array, cos: Array, sin: Array, positions: Array | None = None, *, interleaved: bool, rotary_embedding_dim: int
) -> Array:
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    cos, sin = cos[:, None], sin[:, None]  # The same for every head.
    width = rotary_embedding_dim or x.shape[-1]
    first = slice(0, width, 2) if interleaved else slice(0, width // 2)
    second = slice(1, width, 2) if interleaved else slice(width // 2, width)
    y = x.copy()
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., first] * sin + x[..., second] * cos
    return y


@moves("KV_CACHE_UPDATE")
def kv_cache_update(cache: Array, update: Array, starts: Array, lengths: Array | None = None) -> Array:
    if lengths is not None:
        raise UnknownError("packed updates are not implemented")
    count = update.shape[2]
    if ((starts < 0) | (starts + count > cache.shape[2])).any():
        raise UnknownError("it writes out of bounds, and NVIDIA does not define the result")
    result = cache.copy()
    for batch, start in enumerate(starts):
        result[batch, :, start : start + count] = update[batch]
    return result
