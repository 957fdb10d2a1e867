"""Identities of aten ops. A trial export chooses among them.

Each takes the op and its arguments, and returns NotImplemented to leave a call as it is. Users are given its source for
their own scripts, so it may name nothing but `torch`.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# ruff: noqa: E731
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

BY_OP: defaultdict[str, list[Callable[..., Any]]] = defaultdict(list)
GENERAL: list[Callable[..., Any]] = []


def identity(ops: str = "") -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        for listed in [BY_OP[op] for op in ops.split()] or [GENERAL]:
            listed.append(function)
        return function

    return declare


@identity()
def promote_operands(op, *args, **kwargs):
    tensors = [x for x in torch.utils._pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
    floats = [x.dtype for x in tensors if x.is_floating_point()]
    is_indexed = any(each.name in ("index", "indices", "condition", "mask") for each in op._schema.arguments)
    if is_indexed or not floats or len({x.dtype for x in tensors}) == 1:
        return NotImplemented
    dtype = max(floats, key=lambda each: each.itemsize)
    return op(*torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(dtype), args), **kwargs)


@identity()
def widen_operands(op, *args, **kwargs):
    leaves, each = torch.utils._pytree.tree_leaves(args), torch.utils._pytree.tree_map_only
    wider = dict.fromkeys([torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32], torch.int64)
    wider |= dict.fromkeys([torch.float16, torch.bfloat16], torch.float32)
    narrow = next((x.dtype for x in leaves if isinstance(x, torch.Tensor) and x.dtype in wider), None)
    if narrow is None:
        return NotImplemented
    with torch.utils._python_dispatch._disable_current_modes():
        likes = each(
            torch.Tensor,
            lambda x: torch.ones(
                [int(n.node.hint if isinstance(n, torch.SymInt) else n) for n in x.shape], dtype=x.dtype, device="meta"
            ),
            args,
        )
        wanted = op(*likes, **kwargs)
    results = op(*each(torch.Tensor, lambda x: x.to(wider[narrow]) if x.dtype == narrow else x, args), **kwargs)
    return torch.utils._pytree.tree_map(lambda y, like: y.to(like.dtype), results, wanted)


@identity()
def pytorchs_own(op, *args, **kwargs):
    if own := torch._decomp.get_decompositions([op]).get(op):
        return own(*args, **kwargs)
    return op.decompose(*args, **kwargs)


@identity("any all")
def count_true(op, x, dim=None, keepdim=False):
    is_any = op.overloadpacket is torch.ops.aten.any
    hits = (x.bool() if is_any else ~x.bool()).long()
    count = hits if dim in ([], ()) else hits.sum(dim, keepdim)
    return (count > 0 if is_any else count == 0).to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


@identity("amax amin")
def name_axes(op, x, dim=(), keepdim=False):
    if not x.dim():
        return x.clone()
    return NotImplemented if dim else op(x, list(range(x.dim())), keepdim)


@identity("floor ceil round trunc")
def keep_integers(op, x, **kwargs):
    return NotImplemented if x.is_floating_point() or kwargs else x.clone()


@identity("squeeze")
def squeeze_as_reshape(op, x, dim=None):
    axes = range(x.dim()) if dim is None else [at % max(x.dim(), 1) for at in ([dim] if isinstance(dim, int) else dim)]
    return x.reshape([size for at, size in enumerate(x.shape) if at not in axes or size != 1])


@identity("div")
def divide_by_floor(op, x, y, rounding_mode=None):
    if torch.result_type(x, y).is_floating_point or not rounding_mode:
        return NotImplemented
    if rounding_mode == "floor":
        return torch.floor_divide(x, y)
    y = y if isinstance(y, torch.Tensor) else x.new_full((), y, dtype=torch.result_type(x, y))
    return torch.floor_divide(x.abs(), y.abs()) * x.sign() * y.sign()


@identity("elu")
def elu_by_formula(op, x, alpha=1, scale=1, input_scale=1):
    if scale == input_scale == 1:
        return NotImplemented
    return torch.where(x > 0, x, alpha * torch.expm1(x * input_scale)) * scale


@identity("avg_pool1d avg_pool2d avg_pool3d")
def pool_as_convolution(op, x, kernel, stride=(), padding=0, ceil_mode=False, count_include_pad=True, divisor=None):
    count = int(op.overloadpacket.__name__[-2])
    each = lambda value: [value] * count if isinstance(value, int) else list(value) * (count // len(value))
    kernel, stride, padding = each(kernel), each(stride or kernel), each(padding)
    beyond = [min(p + s - 1, k - 1) - p if ceil_mode else 0 for k, s, p in zip(kernel, stride, padding, strict=True)]

    def sums(z, filler):
        z = torch.nn.functional.pad(z, [p for p in padding[::-1] for _ in "ab"], value=filler)
        z = torch.nn.functional.pad(z, [n for p in beyond[::-1] for n in (0, p)])
        return getattr(torch, f"conv{count}d")(z, z.new_ones([1, 1, *kernel]), None, stride)

    sizes = x.shape[-count:]
    y = sums(x.reshape(-1, 1, *sizes), 0) / (divisor or sums(x.new_ones([1, 1, *sizes]), float(count_include_pad)))
    return y.reshape(*x.shape[:-count], *y.shape[2:])


@identity(" ".join(f"adaptive_{kind}_pool{rank}d" for kind in ("avg", "max") for rank in (1, 2, 3)))
def pool_by_masks(op, x, sizes):
    is_max, found = "max" in op.name(), torch.zeros_like(x, dtype=torch.int64)
    stride = 1
    for axis in range(-1, -len(sizes) - 1, -1):
        length, count = x.shape[axis], sizes[axis]
        steps, bins = torch.arange(length), torch.arange(count).unsqueeze(1)
        inside = ((steps + 1) * count > bins * length) & (steps * count < (bins + 1) * length)
        z = torch.where(inside, x.movedim(axis, -1).unsqueeze(-2), -torch.inf if is_max else 0)
        if is_max:
            z, at = z.max(-1)
            found = (found.movedim(axis, -1).gather(-1, at) + at * stride).movedim(-1, axis)
        x, stride = (z if is_max else z.sum(-1) / inside.sum(-1)).movedim(-1, axis), stride * length
    return (x, found) if is_max else x


@identity("scaled_dot_product_attention")
def attention_by_formula(op, q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    if dropout_p:
        return NotImplemented
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q * (q.shape[-1] ** -0.5 if scale is None else scale) @ k.transpose(-1, -2)
    if is_causal:
        attn_mask = torch.arange(k.shape[-2]) <= torch.arange(q.shape[-2]).unsqueeze(1)
    if attn_mask is None:
        return scores.softmax(-1) @ v
    scores = torch.where(attn_mask, scores, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    is_blind = scores.amax(-1, keepdim=True) == -torch.inf
    return torch.where(is_blind, 0, torch.where(is_blind, 0, scores).softmax(-1)) @ v


@identity("median nanmedian kthvalue")
def select_by_sorting(op, x, *args, **kwargs):
    named = dict(zip([each.name for each in op._schema.arguments[1:]], args, strict=False)) | kwargs
    is_flat = not named
    x, dim = x.reshape(-1) if is_flat else x, named.get("dim", -1)
    is_nan = x != x
    order = (torch.where(is_nan, torch.inf, x) if x.is_floating_point() else x).sort(dim=dim)[1]
    nans = is_nan.long().sum(dim, keepdim=True)
    if "k" in named:
        at = order.narrow(dim, named["k"] - 1, 1)
    elif "nan" in op.name():
        at = order.gather(dim, torch.floor_divide((x.shape[dim] - 1 - nans).clamp(min=0), 2))
    else:
        at = torch.where(nans > 0, is_nan.int().argmax(dim, True), order.narrow(dim, (x.shape[dim] - 1) // 2, 1))
    results = [y if named.get("keepdim") else y.squeeze(dim) for y in (x.gather(dim, at), at)]
    return results[0] if is_flat else tuple(results)


@identity("sort argsort")
def sort_without_flag(op, x, *args, stable=None, **kwargs):
    if "stable" not in op.name():
        return NotImplemented
    results = torch.sort(x, *args, **kwargs)  # ONNX's TopK keeps the order of equal elements.
    return results[1] if "argsort" in op.name() else tuple(results)


@identity("mode")
def mode_by_counting(op, x, dim=-1, keepdim=False):
    z = x.movedim(dim, -1)
    ordered = z.sort(-1)[0]
    counts = (ordered.unsqueeze(-1) == ordered.unsqueeze(-2)).int().sum(-1)
    value = ordered.gather(-1, counts.int().argmax(-1, True))
    at = torch.where(z == value, torch.arange(z.shape[-1]), 0).amax(-1, True)
    return tuple(y.movedim(-1, dim) if keepdim else y.squeeze(-1) for y in (value, at))


@identity("cummax cummin")
def running_extreme(op, x, dim):
    z = x.movedim(dim, -1)
    steps = torch.arange(z.shape[-1])
    is_before = steps <= steps.unsqueeze(1)
    seen = torch.where(is_before, z.unsqueeze(-2), z.unsqueeze(-1))
    value = seen.amax(-1) if "max" in op.name() else seen.amin(-1)
    at = torch.where(is_before & (seen == value.unsqueeze(-1)), steps, 0).amax(-1)
    return value.movedim(-1, dim), at.movedim(-1, dim)


@identity("cumprod logcumsumexp")
def running_by_mask(op, x, dim, dtype=None):
    z = (x.to(dtype) if dtype else x if x.is_floating_point() else x.long()).movedim(dim, -1).unsqueeze(-2)
    steps = torch.arange(z.shape[-1])
    is_before = steps <= steps.unsqueeze(1)
    if "prod" in op.name():
        return torch.where(is_before, z, 1).prod(-1).movedim(-1, dim)
    return torch.where(is_before, z, -torch.inf).logsumexp(-1).movedim(-1, dim)


@identity("searchsorted bucketize")
def search_by_counting(op, a, b, out_int32=False, right=False, side=None, sorter=None):
    edges, x = (b, a) if "bucketize" in op.name() else (a, b)
    edges, x = edges.unsqueeze(-2) if edges.dim() > 1 else edges, x.unsqueeze(-1) if isinstance(x, torch.Tensor) else x
    passed = ~(edges > x) if right or side == "right" else ~(edges >= x)
    return passed.long().sum(-1).to(torch.int32 if out_int32 else torch.int64)


@identity("scatter_reduce index_reduce scatter")
def scatter_by_mask(op, x, dim, index, source, reduce=None, include_self=True):
    if reduce is None:
        return NotImplemented
    if "index_reduce" in op.name():
        index = index.reshape([-1 if at == dim % x.dim() else 1 for at in range(x.dim())]).expand(source.shape)
    source = source if isinstance(source, torch.Tensor) else torch.full_like(index, source, dtype=x.dtype)
    source = source[tuple(slice(size) for size in index.shape)]
    widths = [
        n for at in reversed(range(x.dim())) for n in (0, 0 if at == dim % x.dim() else x.shape[at] - index.shape[at])
    ]
    if any(widths):
        index, source = (torch.nn.functional.pad(y, widths, value=-1) for y in (index, source))
    own, index, source = (y.movedim(dim, -1) for y in (x, index, source))
    hits = index.unsqueeze(-2) == torch.arange(own.shape[-1]).unsqueeze(1)
    count = hits.long().sum(-1, keepdim=True)
    hits = torch.cat([hits, (count == 0) | include_self], -1)
    terms = torch.cat([source.unsqueeze(-2).expand(*own.shape, -1), own.unsqueeze(-1)], -1)
    if reduce in ("amax", "amin"):
        first = terms.gather(-1, hits.int().argmax(-1, True))
        y = getattr(torch, reduce)(torch.where(hits, terms, first), -1)
    elif reduce in ("prod", "multiply"):
        y = torch.where(hits, terms, 1).prod(-1)
    else:
        y = torch.where(hits, terms, 0).sum(-1)
    if reduce == "mean":
        y = y / hits.sum(-1) if y.is_floating_point() else torch.floor_divide(y, hits.sum(-1))
    return y.to(x.dtype).movedim(-1, dim)


@identity("put")
def put_as_index_put(op, x, index, source, accumulate=False):
    return x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate).reshape(x.shape)


@identity("masked_select")
def select_by_index(op, x, mask):
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1).nonzero()[:, 0]]


@identity("histc")
def histogram_by_counting(op, x, bins=100, min=0, max=0):
    low, high = (x.min(), x.max()) if min == max else (x.new_full((), min), x.new_full((), max))
    low, high = low - (low == high).to(x.dtype), high + (low == high).to(x.dtype)
    z = x.reshape(-1, 1)
    at = ((z - low) * bins / (high - low)).floor().clamp(max=bins - 1)
    return ((at == torch.arange(bins)) & (z >= low) & (z <= high)).to(x.dtype).sum(0)


@identity("cdist _cdist_forward")
def distances_by_formula(op, a, b, p=2.0, compute_mode=None):
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@identity("hypot")
def hypot_by_formula(op, x, y):
    large, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    return torch.where(large == 0, 0, large * (1 + (small / large) ** 2).sqrt())


@identity("copysign")
def copysign_by_choice(op, x, y):
    y = y if isinstance(y, torch.Tensor) else torch.full((), float(y))
    return torch.where((y < 0) | (1 / y < 0), -x.abs(), x.abs()).to(torch.result_type(x, 1.0))


@identity("atan2 arctan2")
def atan2_by_quadrants(op, y, x):
    is_below, is_left = (y < 0) | ((y == 0) & (1 / y < 0)), (x < 0) | ((x == 0) & (1 / x < 0))
    angle = torch.where(y == 0, 0, (y.abs() / x.abs()).atan())
    angle = torch.where(is_left, torch.pi - angle, angle)
    return torch.where(is_below, -angle, angle)


@identity("log1p expm1")
def near_zero_by_series(op, x):
    is_log = "log" in op.name()
    series = torch.zeros_like(x)
    for n in range(16, 0, -1):
        series = x * (1 / n - series) if is_log else x / n * (1 + series)
    return torch.where(x.abs() < 0.1, series, (1 + x).log() if is_log else x.exp() - 1)


@identity("lgamma digamma")
def gamma_by_stirling(op, x):
    is_log, z = "lgamma" in op.name(), torch.where(x < 0.5, 1 - x.double(), x.double())
    shift = sum((z + n).log() if is_log else 1 / (z + n) for n in range(8))
    z = z + 8
    turn, r = torch.pi * (x - x.round()), 1 / (z * z)
    if is_log:
        y = (z - 0.5) * z.log() - z + 0.9189385332046727 + (1 / 12 - r * (1 / 360 - r / 1260)) / z - shift
        return torch.where(x < 0.5, (torch.pi / turn.sin().abs().double()).log() - y, y).to(x.dtype)
    y = z.log() - 0.5 / z - r * (1 / 12 - r * (1 / 120 - r / 252)) - shift
    y = torch.where(x < 0.5, y - torch.pi / turn.tan().double(), y).to(x.dtype)
    return torch.where((x < 0) & (turn == 0), torch.nan, y)


@identity("erfinv")
def erfinv_by_newton(op, x):
    # Winitzki's estimate, which Newton's method refines where erf still has a slope to follow.
    log = ((1 - x) * (1 + x)).log()
    half = 2 / (torch.pi * 0.147) + log / 2
    y = x.sign() * ((half * half - log / 0.147).sqrt() - half).clamp(min=0).sqrt()
    for _ in range(3):
        y = torch.where(x.abs() < 1, y - (y.erf() - x) * (y * y).exp() * (torch.pi**0.5 / 2), y)
    return y


@identity("linalg_inv inverse linalg_inv_ex linalg_solve")
def solve_by_elimination(op, a, b=None, left=True, check_errors=False):
    size = a.shape[-1]
    if not left or size > 32:
        return NotImplemented
    is_vector = b is not None and (b.dim() == 1 or b.shape == a.shape[:-1])
    right = torch.eye(size, dtype=a.dtype) if b is None else b.unsqueeze(-1) if is_vector else b
    batch = torch.broadcast_shapes(a.shape[:-2], right.shape[:-2])
    z, rows = torch.cat([a.expand(*batch, -1, -1), right.expand(*batch, -1, -1)], -1), torch.arange(size).unsqueeze(1)
    for at in range(size):
        is_best = rows == torch.where(rows >= at, z[..., at : at + 1].abs(), -1).argmax(-2, True)
        row = torch.where(is_best, z, 0).sum(-2, keepdim=True)
        z, row = torch.where(is_best, z[..., at : at + 1, :], z), row / row[..., at : at + 1]
        z = torch.where(rows == at, row, z - z[..., at : at + 1] * row)
    y = z[..., size] if is_vector else z[..., size:]
    return (y, torch.zeros(batch, dtype=torch.int32)) if "_ex" in op.name() else y


@identity("linalg_cholesky cholesky")
def cholesky_by_columns(op, a, upper=False):
    size, columns = a.shape[-1], []
    if size > 32:
        return NotImplemented
    a = a.mT if upper else a
    for at in range(size):
        column = torch.where(torch.arange(size) >= at, a[..., at] / a[..., at, at : at + 1].sqrt(), 0)
        a = a - column.unsqueeze(-1) * column.unsqueeze(-2)
        columns.append(column)
    return torch.stack(columns, -2 if upper else -1)


@identity("fmax fmin")
def extreme_without_nan(op, x, y):
    return torch.where((y != y) | (x > y if "max" in op.name() else x < y), x, y)


@identity("gcd lcm")
def euclid_unrolled(op, x, y):
    a, b = torch.broadcast_tensors(x.abs(), y.abs())
    for _ in range(12 * a.element_size()):  # Each step takes off a factor of the golden ratio, or more.
        a, b = torch.where(b == 0, a, b), torch.remainder(a, b.clamp(min=1))
    return a if "gcd" in op.name() else (torch.floor_divide(x, a.clamp(min=1)) * y).abs()


@identity("frexp")
def mantissa_by_logarithm(op, x):
    z = x.double()
    is_plain = (z != 0) & (z.abs() < torch.inf)
    power = torch.where(is_plain, z.abs().log2().floor() + 1, 0)
    scaled = z.abs() / 2**power
    power = power + (is_plain & (scaled >= 1)).double() - (is_plain & (scaled < 0.5)).double()
    return (z / 2**power).to(x.dtype), power.int()


@identity("i0 special_i0")
def bessel_by_series(op, x):
    z = x.double().abs()
    near, far = torch.ones_like(z), torch.ones_like(z)
    for n in range(40, 0, -1):
        near = 1 + near * (z / (2 * n)) ** 2
    for n in range(12, 0, -1):
        far = 1 + far * (2 * n - 1) ** 2 / (8 * n * z)
    return torch.where(z < 20, near, far * (z - (2 * torch.pi * z).log() / 2).exp()).to(torch.result_type(x, 1.0))


@identity("linalg_slogdet slogdet")
def log_determinant_of_scaled(op, a):
    scale = a.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(a.dtype).tiny)
    determinant = torch.linalg.det(a / scale)
    return determinant.sign(), determinant.abs().log() + scale.log().sum((-2, -1))


@identity("linalg_matrix_exp matrix_exp")
def exponential_by_squaring(op, a):
    halvings = a.abs().sum(-1, keepdim=True).amax(-2, keepdim=True).clamp(min=1).log2().ceil()
    z, y = (a / 2**halvings).double(), torch.eye(a.shape[-1], dtype=torch.float64).expand(a.shape)
    for n in range(18, 0, -1):
        y = torch.eye(a.shape[-1], dtype=torch.float64) + z @ y / n
    for n in range(32):
        y = torch.where(halvings > n, y @ y, y)
    return torch.where(halvings > 32, torch.nan, y).to(a.dtype)
