"""Matrix products, Einsum and determinants."""

from collections import Counter

import numpy as np

from opblame.verifier.fixing.builder import Builder, Value, require
from opblame.verifier.fixing.identities.catalogue import Cost, identity
from opblame.verifier.fixing.identities.common import chain, small, wide

LARGEST_DETERMINANT = 32


@identity("MatMul", "its vectors are made matrices, and its operands have one rank", Cost.ADAPTS)
def product_of_matrices(b: Builder, x: Value, y: Value) -> Value:
    require(x.rank != y.rank or x.rank == 1)
    left, right = x.unsqueeze(0) if x.rank == 1 else x, y.unsqueeze(1) if y.rank == 1 else y
    rank = max(left.rank, right.rank)
    z = left.unsqueeze(*range(rank - left.rank)) @ right.unsqueeze(*range(rank - right.rank))
    return z.squeeze(*[-2] * (x.rank == 1), *[-1] * (y.rank == 1))


@identity("MatMul", "written as a sum of products", Cost.UNROLLS)
def product_as_sum(b: Builder, x: Value, y: Value) -> Value:
    left, right = wide(x.unsqueeze(0) if x.rank == 1 else x), wide(y.unsqueeze(1) if y.rank == 1 else y)
    terms = left.unsqueeze(-1) * right.unsqueeze(-3)
    small(*(size or 1 for size in terms.dims))
    return terms.sum(-2).squeeze(*[-2] * (x.rank == 1), *[-1] * (y.rank == 1)).to(x.dtype)


@identity("Gemm com.microsoft.FusedMatMul", "written as a MatMul", Cost.ADAPTS)
def gemm_as_matmul(b: Builder, x: Value, y: Value, bias: Value | None = None, **attributes: float) -> Value:
    require(not attributes.get("transBatchA") and not attributes.get("transBatchB"))
    x, y = (z.move(-1, -2) if attributes.get(key) and z.rank > 1 else z for z, key in ((x, "transA"), (y, "transB")))
    alpha, beta = attributes.get("alpha", 1), attributes.get("beta", 1)
    z = x @ y if alpha == 1 else x @ y * alpha
    return z + (bias if beta == 1 else bias * beta) if bias and beta else z


@identity("Einsum", "written as a sum of products", Cost.UNROLLS)
def einsum_as_sum(b: Builder, *inputs: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    batch = max((x.rank - len(term) + 1 for x, term in zip(inputs, terms, strict=True) if "." in term), default=0)
    dots = "0123456789"[:batch]
    terms = [term.replace(".", dots[batch - (x.rank - len(term) + 1) :]) for x, term in zip(inputs, terms, strict=True)]
    once = sorted(letter for letter, count in Counter(left).items() if count == 1 and letter.isalpha())
    result = right.replace(".", dots) if arrow else dots + "".join(once)
    letters = list(dict.fromkeys(result + "".join(terms)))
    total = chain(b.Mul, (_aligned(b, wide(x), term, letters) for x, term in zip(inputs, terms, strict=True)))
    small(*(size or 1 for size in total.dims))
    return total.sum(*range(len(result), len(letters))).to(inputs[0].dtype)


def _aligned(b: Builder, x: Value, term: str, letters: list[str]) -> Value:
    """With an axis for each of the letters, in their order. A repeated one takes the diagonal."""
    own = list(term)
    while twice := next((letter for letter in own if own.count(letter) > 1), None):
        pair = [at for at, letter in enumerate(own) if letter == twice][:2]
        rest = [at for at in range(len(own)) if at not in pair]
        x, size = x.transpose(*rest, *pair), x.size(pair[0])
        x = x.reshape(*x.sizes[:-2], size * size).take(-1, b.arange(size) * b.scalar(size + 1))
        own = [*(own[at] for at in rest), twice]
    x = x.transpose(*(own.index(letter) for letter in letters if letter in own))
    return x.unsqueeze(*(at for at, letter in enumerate(letters) if letter not in own))


@identity("Det", "written as an elimination with pivots", Cost.UNROLLS)
def determinant_by_elimination(b: Builder, data: Value) -> Value:
    size = data.fixed(-1)
    require(0 < size <= LARGEST_DETERMINANT)
    x, factors = wide(data).unsqueeze(0), []
    for left in range(size, 1, -1):
        column, steps = x.cut(-1, 0, 1), b.constant(np.arange(left)[:, None], np.int64)
        best = b.ArgMax(b.Abs(column), axis=x.rank - 2, keepdims=1)
        is_best = steps.equals(best)
        row = b.Where(is_best, x, 0).sum(-2, keepdims=1)
        pivot, rest = row.cut(-1, 0, 1), b.Where(is_best, x.cut(-2, 0, 1), x).cut(-2, 1)
        factors.append(b.Where(best > 0, -pivot, pivot))
        x = rest.cut(-1, 1) - rest.cut(-1, 0, 1) / b.Where(pivot.equals(0), 1, pivot) * row.cut(-1, 1)
    # A zero must not meet a product that has overflowed.
    every = b.concat([*factors, x], -1)
    total = b.Where(b.Abs(every).reduce("Min", -1, keepdims=1).equals(0), 0, chain(b.Mul, [*factors, x]))
    return total.squeeze(0, -2, -1).to(data.dtype)
