"""For each identity of aten ops, calls that it applies to."""

import torch

aten = torch.ops.aten
torch.manual_seed(0)
X, Y = torch.randn(3, 5), torch.randn(3, 5)
IMAGE = torch.randn(2, 3, 7, 6)
INTEGERS = torch.tensor([[7, -7, 2**40 + 1, 3, 3], [1, 2, 2, -5, 9]])
INDEX = torch.tensor([[0, 0, 4], [1, 2, 1]])
SQUARE = torch.randn(2, 3, 3) + 3 * torch.eye(3)
BLIND = torch.ones(7, 7).tril(-1).bool()

CALLS = {
    "extreme_without_nan": [(aten.fmax.default, X.log().nan_to_num(-3), Y), (aten.fmin.default, X, Y.log())],
    "euclid_unrolled": [(aten.gcd.default, INTEGERS, INTEGERS + 6), (aten.lcm.default, INTEGERS[1], INTEGERS[1] - 4)],
    "mantissa_by_logarithm": [(aten.frexp.Tensor, torch.tensor([0, 0.5, -8, 3.7, 1e-20]))],
    "bessel_by_series": [(aten.i0.default, X * 15)],
    "log_determinant_of_scaled": [(aten.linalg_slogdet.default, SQUARE)],
    "exponential_by_squaring": [(aten.linalg_matrix_exp.default, SQUARE)],
    "promote_operands": [(aten.pow.Tensor_Tensor, INTEGERS[1], Y[0].abs().round())],
    "widen_operands": [(aten.add.Tensor, X > 0, Y > 0), (aten.index.Tensor, X, [torch.tensor([2, 0]).int()])],
    "pytorchs_own": [(aten.hardswish.default, X)],
    "count_true": [(aten.any.dim, X > 1, 1), (aten.all.default, X > -9)],
    "name_axes": [(aten.amax.default, X)],
    "keep_integers": [(aten.floor.default, INTEGERS)],
    "squeeze_as_reshape": [(aten.squeeze.dim, X, 1), (aten.squeeze.dims, X[None], [0, 1])],
    "elu_by_formula": [(aten.elu.default, X, 0.5, 2, 3)],
    "pool_as_convolution": [
        (aten.avg_pool2d.default, IMAGE, [2, 2], [], [0], False, True, 3),
        (aten.avg_pool2d.default, IMAGE, [3, 3], [2, 2], [1, 1], True, False),
    ],
    "pool_by_masks": [
        (aten.adaptive_max_pool2d.default, IMAGE, [3, 4]),
        (aten.adaptive_avg_pool2d.default, IMAGE, [3, 4]),
    ],
    "attention_by_formula": [(aten.scaled_dot_product_attention.default, IMAGE, IMAGE.sin(), IMAGE.cos(), BLIND)],
    "select_by_sorting": [(aten.median.dim, X, 1), (aten.kthvalue.default, X, 2, 0), (aten.nanmedian.default, X.log())],
    "sort_without_flag": [(aten.sort.stable, X, {"stable": True, "descending": True})],
    "mode_by_counting": [(aten.mode.default, INTEGERS)],
    "running_extreme": [(aten.cummax.default, X, 1), (aten.cummin.default, INTEGERS, 1)],
    "running_by_mask": [(aten.cumprod.default, X, 0), (aten.logcumsumexp.default, X, 1)],
    "search_by_counting": [(aten.searchsorted.Tensor, X.sort()[0], Y), (aten.bucketize.Tensor, X, torch.arange(3.0))],
    "scatter_by_mask": [
        (aten.scatter_reduce.two, X, 1, INDEX, Y, "mean"),
        (aten.scatter_reduce.two, X, 1, INDEX, Y, "amax", {"include_self": False}),
        (aten.index_reduce.default, X, 0, torch.tensor([0, 2, 0]), Y, "prod"),
    ],
    "put_as_index_put": [(aten.put.default, X, INDEX[0, 1:], Y[0, :2])],
    "select_by_index": [(aten.masked_select.default, X, Y[0] > 0)],
    "histogram_by_counting": [(aten.histc.default, X, 4, -1, 1)],
    "distances_by_formula": [(aten.cdist.default, X, Y, 1.0)],
    "hypot_by_formula": [(aten.hypot.default, X, Y)],
    "copysign_by_choice": [(aten.copysign.Tensor, X, Y)],
    "atan2_by_quadrants": [(aten.atan2.default, X, Y)],
    "near_zero_by_series": [(aten.log1p.default, X.abs() / 9), (aten.expm1.default, X / 9)],
    "gamma_by_stirling": [(aten.lgamma.default, X), (aten.digamma.default, X)],
    "erfinv_by_newton": [(aten.erfinv.default, X.tanh())],
    "solve_by_elimination": [(aten.linalg_inv.default, SQUARE), (aten.linalg_solve.default, SQUARE, X[:2, :3].clone())],
    "cholesky_by_columns": [(aten.linalg_cholesky.default, SQUARE @ SQUARE.mT)],
    "divide_by_floor": [
        (aten.div.Tensor_mode, INTEGERS, y, {"rounding_mode": mode})
        for mode in ("floor", "trunc")
        for y in (INTEGERS[1], -3)
    ],
}


def parts(call):
    """The op, its arguments and its keywords."""
    op, *args = call
    return (op, args[:-1], args[-1]) if isinstance(args[-1], dict) else (op, args, {})
