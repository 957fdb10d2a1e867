"""Division and bitwise ops, in plain integer arithmetic."""

import numpy as np

from opblame.verifier.fixing.builder import Builder, Value, require
from opblame.verifier.fixing.identities.catalogue import Cost, identity
from opblame.verifier.fixing.identities.common import is_float, wide, wrapped


def _signed(x: Value) -> Value:
    """In a signed type of 32 bits or more that holds all its values."""
    require(x.dtype != np.uint64)
    return x.to(np.int64) if x.dtype == np.uint32 else wide(x)


@identity("Mod", "written as a division")
def integer_remainder(b: Builder, dividend: Value, divisor: Value, *, fmod: int) -> Value:
    require(not is_float(dividend))
    x, y = _signed(dividend), _signed(divisor)
    rest = x - x / y * y
    if not fmod:
        rest = b.Where(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest + y, rest)
    return rest.to(dividend.dtype)


@identity("Div", "its magnitudes are divided, so that it rounds to zero")
def divide_magnitudes(b: Builder, dividend: Value, divisor: Value) -> Value:
    require(not is_float(dividend))
    x, y = _signed(dividend), _signed(divisor)
    quotient = b.Abs(x) / b.Abs(y)
    return b.Where(b.Xor(x < 0, y < 0), -quotient, quotient).to(dividend.dtype)


@identity("BitwiseNot", "written as a subtraction", Cost.ADAPTS)
def complement(b: Builder, x: Value) -> Value:
    return ((np.iinfo(x.dtype).max if x.dtype.kind == "u" else -1) - _signed(x)).to(x.dtype)


@identity("BitwiseAnd BitwiseOr BitwiseXor", "computed bit by bit", Cost.UNROLLS)
def bit_by_bit(b: Builder, left: Value, right: Value) -> Value:
    """A negative number is the complement of one that is not, which spares its bits any overflow."""
    logic, x, y = b.node.op.removeprefix("Bitwise"), _signed(left), _signed(right)
    powers = [2**n for n in range(8 * left.dtype.itemsize - (left.dtype.kind == "i"))]

    def bits(value: Value) -> Value:
        shifted = b.Where(value < 0, -1 - value, value).unsqueeze(-1) / np.array(powers)
        return b.Xor(shifted / 2 * 2 < shifted, (value < 0).unsqueeze(-1))

    is_negative = b.op(logic, x < 0, y < 0)
    is_set = b.Xor(b.op(logic, bits(x), bits(y)), is_negative.unsqueeze(-1))
    terms = is_set.to(x.dtype) * np.array(powers)
    while (count := terms.fixed(-1)) > 1:  # A runtime's ReduceSum may add integers as floats.
        half = count // 2
        pairs = terms.cut(-1, 0, half) + terms.cut(-1, half, 2 * half)
        terms = b.concat([pairs, terms.cut(-1, 2 * half)], -1) if count % 2 else pairs
    total = terms.squeeze(-1)
    return b.Where(is_negative, -1 - total, total).to(left.dtype)


@identity("BitShift", "written as a product or a quotient")
def shift_as_arithmetic(b: Builder, value: Value, amount: Value, *, direction: str) -> Value:
    x, n, width = _signed(value), _signed(amount), 8 * value.dtype.itemsize
    is_out = (n < 0) | (n > width - 1)
    if direction == "LEFT":
        table = np.array([2**k for k in range(width)], np.uint64)
        product = x * b.Gather(b.constant(table, x.dtype), b.Where(is_out, 0, n))
        return b.Where(is_out, 0, wrapped(b, product, value.dtype)).to(value.dtype)
    most = width - (value.dtype.kind == "i")
    is_out = is_out | (n > most - 1)
    powers = b.Gather(b.constant([2**k for k in range(most)], x.dtype), b.Where(is_out, 0, n))
    shifted = b.Where(is_out, 0, b.Where(x < 0, -1 - x, x) / powers)
    return b.Where(x < 0, -1 - shifted, shifted).to(value.dtype)
