"""The ops that multiply their first operand by 8-bit weights, in integers."""

from typing import NamedTuple


class Operands(NamedTuple):
    zero: int | None
    """The position of the first operand's zero point. None where the op quantises that operand itself."""
    weights: int
    weights_zero: int


PRODUCTS = {
    "MatMulInteger": Operands(2, 1, 3),
    "MatMulIntegerToFloat": Operands(4, 1, 5),
    "DynamicQuantizeMatMul": Operands(None, 1, 3),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), Operands(2, 3, 5)),
}
WEIGHT_OPERANDS = {"DequantizeLinear": (0, 2)} | {op: at[1:] for op, at in PRODUCTS.items()}
"""Where an op may have the codes of weights, and their zero point."""
