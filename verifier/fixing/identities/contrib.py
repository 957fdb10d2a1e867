"""ONNX Runtime's own fused ops, in standard ones."""

import math
from typing import Any

import numpy as np

from opblame.verifier.fixing.builder import Builder, Value, require
from opblame.verifier.fixing.identities.catalogue import identity
from opblame.verifier.fixing.identities.common import given, softmax, wide
from opblame.verifier.fixing.identities.elementwise import gelu
from opblame.verifier.fixing.identities.products import gemm_as_matmul
from opblame.verifier.fixing.identities.reducing import normalised

STANDARD = "expanded to standard ops"


def _ops(names: str) -> str:
    return " ".join(f"com.microsoft.{name}" for name in names.split())


@identity(_ops("Gelu FastGelu BiasGelu"), STANDARD)
def fused_gelu(b: Builder, x: Value, bias: Value | None = None) -> Value:
    return gelu(b, x + bias if bias else x, approximate="tanh" if b.node.op == "FastGelu" else "none")


@identity(_ops("QuickGelu"), STANDARD)
def quick_gelu(b: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return x * b.Sigmoid(x if alpha == 1 else x * alpha)


@identity(_ops("FusedConv"), STANDARD)
def fused_conv(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str,
    activation_params: tuple[float, ...] = (),
    **attributes: Any,
) -> Value:
    y = b.Conv(x, weights, bias, **attributes)
    names = ("min", "max") if activation == "Clip" else ("alpha", "beta")
    return b.op(activation, y + addend if addend else y, **dict(zip(names, activation_params, strict=False)))


@identity(_ops("FusedGemm"), STANDARD)
def fused_gemm(b: Builder, *inputs: Value, activation: str, **attributes: Any) -> Value:
    own = {key.removeprefix("activation_"): each for key, each in attributes.items() if key.startswith("activation_")}
    return b.op(activation, gemm_as_matmul(b, *inputs, **attributes), **own)


def _layer_norm(b: Builder, x: Value, scale: Value, bias: Value | None, epsilon: float) -> Value:
    if b.opset >= 17:
        return b.LayerNormalization(x, scale, bias, epsilon=epsilon)
    y = normalised(b, wide(x), [-1], epsilon).to(x.dtype) * scale
    return y + bias if bias else y


@identity("LayerNormalization", STANDARD)
def early_layer_norm(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """ONNX Runtime had this op in the standard domain before ONNX did."""
    require(b.opset < 17)
    y = normalised(b, wide(x), range(axis % x.rank, x.rank), epsilon).to(x.dtype) * scale
    return y + bias if bias else y


@identity(_ops("SkipLayerNormalization SkipSimplifiedLayerNormalization"), STANDARD)
def skip_layer_norm(
    b: Builder, x: Value, skip: Value, scale: Value, *rest: Value | None, epsilon: float = 1e-12
) -> list[Value | None]:
    is_simplified = "Simplified" in b.node.op
    shift, bias = [*[None] * is_simplified, *rest, None, None][:2]
    total = x + skip + bias if bias else x + skip
    if not is_simplified:
        return [_layer_norm(b, total, scale, shift, epsilon), None, None, total]
    z = wide(total)
    return [(z / b.Sqrt((z * z).reduce("Mean", -1, keepdims=1) + epsilon)).to(x.dtype) * scale, None, None, total]


@identity(_ops("EmbedLayerNormalization"), STANDARD)
def embed_layer_norm(
    b: Builder, ids: Value, *rest: Value | None, epsilon: float = 1e-12, mask_index_type: int = 1
) -> list[Value]:
    segments, words, places, kinds, scale, shift, mask, positions = [*rest, None, None][:8]
    total = given(words).take(0, ids) + given(places).take(0, positions or b.arange(ids.size(1)))
    total = total + given(kinds).take(0, segments) if segments else total
    lengths = mask.sum(1) if mask else b.full([ids.size(0)], 0, np.int32)
    return [_layer_norm(b, total, given(scale), shift, epsilon), lengths, total]


def _attend(
    b: Builder, parts: list[Value], mask: Value | None, bias: Value | None, attributes: dict[str, Any]
) -> Value:
    heads, filler = attributes["num_heads"], attributes.get("mask_filter_value", -10000.0)
    q, k, v = (x.reshape(*x.sizes[:2], heads, x.fixed(2) // heads).transpose(0, 2, 1, 3) for x in parts)
    scores = wide(q @ k.transpose(0, 1, 3, 2)) * (attributes.get("scale") or 1 / math.sqrt(q.fixed(3)))
    keys = b.arange(k.size(2))
    if mask:
        require(mask.rank < 4)
        is_seen = keys < mask.to(np.int64).unsqueeze(1) if mask.rank == 1 else mask > 0
        scores = scores + b.Where(is_seen, b.constant(0, scores.dtype), filler).unsqueeze(*range(1, 5 - is_seen.rank))
    scores = scores + wide(bias) if bias else scores
    if attributes.get("unidirectional"):
        scores = b.Where(keys > b.arange(q.size(2)).unsqueeze(1), np.finfo(np.float32).min, scores)
    y = softmax(b, scores.shaped([None] * 4)).to(v.dtype) @ v
    return y.transpose(0, 2, 1, 3).reshape(*parts[0].sizes[:2], parts[2].fixed(2))


@identity(_ops("Attention"), STANDARD)
def fused_attention(b: Builder, x: Value, weights: Value, *rest: Value | None, **attributes: Any) -> Value:
    bias, mask, past, scores = [*rest, None, None, None, None][:4]
    require(past is None and not attributes.get("do_rotary"))
    edges = np.cumsum([0, *(attributes.get("qkv_hidden_sizes") or [weights.fixed(1) // 3] * 3)]).tolist()
    joined = x @ weights + bias if bias else x @ weights
    return _attend(b, [joined.cut(2, edges[at], edges[at + 1]) for at in range(3)], mask, scores, attributes)


@identity(_ops("MultiHeadAttention"), STANDARD)
def multi_head_attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    scores: Value | None = None,
    **attributes: Any,
) -> Value:
    parts = [q, k, v]
    require(all(x.rank == 3 for x in parts))
    if bias:
        edges = np.cumsum([0, *(x.fixed(2) for x in parts)]).tolist()
        parts = [x + bias.cut(0, edges[at], edges[at + 1]) for at, x in enumerate(parts)]
    return _attend(b, parts, mask, scores, attributes)


@identity(_ops("RotaryEmbedding"), STANDARD)
def rotary_embedding(
    b: Builder,
    data: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    half = rotary_embedding_dim // 2 or cosines.fixed(1)
    if data.rank == 3:
        width = data.fixed(2) // num_heads if num_heads else 2 * half
        x = data.reshape(*data.sizes[:2], data.fixed(2) // width, width)
    else:
        x = data.transpose(0, 2, 1, 3)
    at = positions if positions.rank == 2 else (positions + b.arange(x.size(1))).unsqueeze(0)
    cos, sin = (table.take(0, at).cut(-1, 0, half).unsqueeze(2) for table in (cosines, sines))
    if interleaved:
        one, other = x.cut(3, 0, 2 * half, 2), x.cut(3, 1, 2 * half, 2)
    else:
        one, other = x.cut(3, 0, half), x.cut(3, half, 2 * half)
    turned = [one * cos - other * sin, one * sin + other * cos]
    y = b.stack(turned, 4).reshape(*x.sizes[:3], 2 * half) if interleaved else b.concat(turned, 3)
    y = b.concat([y, x.cut(3, 2 * half)], 3) if 2 * half < x.fixed(3) else y
    return y.reshape(*data.sizes) if data.rank == 3 else y.transpose(0, 2, 1, 3)
