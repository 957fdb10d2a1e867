"""Element-wise arithmetic, logic and activations, each in terms of others."""

import math
from collections.abc import Callable

import numpy as np

from opblame.verifier.fixing.builder import Builder, Value, require
from opblame.verifier.fixing.identities.catalogue import Cost, identity
from opblame.verifier.fixing.identities.common import chain, is_float, wide

SERIES_BELOW = 0.25
"""Where a difference from 1 would cancel, a power series takes over."""
SERIES_TERMS = 14
ERF = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
"""Abramowitz and Stegun, 7.1.26."""


def polynomial(x: Value, coefficients: list[float]) -> Value:
    """The highest power first."""
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def log1p(b: Builder, x: Value) -> Value:
    ratio = x / (x + 2)
    series = 2 * ratio * polynomial(ratio * ratio, [1 / n for n in range(SERIES_TERMS + 5, 0, -2)])
    return b.Where(b.Abs(x) < SERIES_BELOW, series, b.Log(x + 1))


def expm1(b: Builder, x: Value) -> Value:
    series = x * polynomial(x, [1 / math.factorial(n) for n in range(SERIES_TERMS - 2, 0, -1)])
    return b.Where(b.Abs(x) < SERIES_BELOW, series, b.Exp(x) - 1)


def softplus(b: Builder, x: Value) -> Value:
    return b.Relu(x) + log1p(b, b.Exp(-b.Abs(x)))


def signed(b: Builder, x: Value, magnitude: Value) -> Value:
    return b.Where(x < 0, -magnitude, magnitude)


def tanh(b: Builder, x: Value) -> Value:
    less = expm1(b, -2 * b.Abs(x))
    return signed(b, x, -less / (less + 2))


def sinh(b: Builder, x: Value) -> Value:
    half = b.Exp(b.Abs(x) * 0.5)
    return signed(b, x, half * -0.5 * expm1(b, -2 * b.Abs(x)) * half)


def cosh(b: Builder, x: Value) -> Value:
    half = b.Exp(b.Abs(x) * 0.5)
    return half * 0.5 * (b.Exp(-2 * b.Abs(x)) + 1) * half


def asinh(b: Builder, x: Value) -> Value:
    size = b.Abs(x)
    near = log1p(b, size + x * x / (1 + b.Sqrt(x * x + 1)))
    return signed(b, x, b.Where(size > 1e9, b.Log(size) + math.log(2), near))


def acosh(b: Builder, x: Value) -> Value:
    return b.Where(x > 1e9, b.Log(x) + math.log(2), log1p(b, x - 1 + b.Sqrt(x - 1) * b.Sqrt(x + 1)))


def erf(b: Builder, x: Value) -> Value:
    require(x.dtype == np.float32)
    t = 1 / (1 + 0.3275911 * b.Abs(x))
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(7, -1, -1)]
    far = signed(b, x, 1 - t * polynomial(t, list(ERF)) * b.Exp(-(x * x)))
    return b.Where(b.Abs(x) < 0.5, x * polynomial(x * x, terms), far)


def round_to_even(b: Builder, x: Value) -> Value:
    low = b.Floor(x)
    rest, is_odd = x - low, b.Floor(low * 0.5) * 2 < low
    return b.Where((rest > 0.5) | (rest.equals(0.5) & is_odd), low + 1, low)


FUNCTIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "Log1p": log1p,
    "Expm1": expm1,
    "Softplus": softplus,
    "Mish": lambda b, x: x * b.Tanh(softplus(b, x)),
    "Sigmoid": lambda b, x: b.Exp(b.Min(x, 0)) / (1 + b.Exp(-b.Abs(x))),
    "Softsign": lambda b, x: x / (1 + b.Abs(x)),
    "Tanh": tanh,
    "Sinh": sinh,
    "Cosh": cosh,
    "Asinh": asinh,
    "Acosh": acosh,
    "Atanh": lambda b, x: (log1p(b, x) - log1p(b, -x)) * 0.5,
    "Tan": lambda b, x: b.Sin(x) / b.Cos(x),
    "Asin": lambda b, x: 2 * b.Atan(x / (1 + b.Sqrt((1 - x) * (1 + x)))),
    "Acos": lambda b, x: 2 * b.Atan(b.Sqrt(1 - x) / b.Sqrt(1 + x)),
    "Erf": erf,
    "Reciprocal": lambda b, x: 1 / x,
    "Sqrt": lambda b, x: b.Pow(x, b.constant(0.5, x.dtype)),
    "Round": round_to_even,
    "Ceil": lambda b, x: -b.Floor(-x),
    "Floor": lambda b, x: -b.Ceil(-x),
    "Abs": lambda b, x: signed(b, x, x),
    "Neg": lambda b, x: x * -1,
    "Relu": lambda b, x: b.Where(x < 0, 0, x),
    "Sign": lambda b, x: b.Where(x > 0, 1, b.Where(x < 0, -1, x)),
    "HardSwish": lambda b, x: x * b.Min(b.Max(x / 6 + 0.5, 0), 1),
}


@identity(" ".join(FUNCTIONS), "written out in simpler ops")
def by_formula(b: Builder, x: Value) -> Value:
    return FUNCTIONS[b.node.op](b, wide(x)).to(x.dtype)


@identity("Elu Selu Celu", "written out in simpler ops")
def exponential_unit(b: Builder, x: Value, *, alpha: float, gamma: float = 1) -> Value:
    z = wide(x)
    y = b.Where(z > 0, z, alpha * expm1(b, z / alpha if b.node.op == "Celu" else z))
    return (y if gamma == 1 else y * gamma).to(x.dtype)


@identity("Gelu", "written out in simpler ops")
def gelu(b: Builder, x: Value, *, approximate: str = "none") -> Value:
    z = wide(x)
    if approximate == "tanh":
        return (z * b.Sigmoid(2 * math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z))).to(x.dtype)
    return (z * 0.5 * (1 + b.Erf(z * math.sqrt(0.5)))).to(x.dtype)


@identity("PRelu LeakyRelu", "written as a choice", Cost.ADAPTS)
def leak_as_choice(b: Builder, x: Value, slope: Value | None = None, *, alpha: float = 0) -> Value:
    return b.Where(x < 0, x * (slope or alpha), x)


@identity("HardSigmoid", "written out in simpler ops")
def hard_sigmoid(b: Builder, x: Value, *, alpha: float, beta: float) -> Value:
    return b.Min(b.Max(wide(x) * alpha + beta, 0), 1).to(x.dtype)


@identity("Clip", "written as Max and Min", Cost.ADAPTS)
def clip_as_extremes(
    b: Builder, x: Value, low: Value | None = None, high: Value | None = None, **bounds: float
) -> Value:
    for op, bound in (("Max", low or bounds.get("min")), ("Min", high or bounds.get("max"))):
        x = x if bound is None else b.op(op, x, bound)
    return x


@identity("Max Min", "written as a choice", Cost.ADAPTS)
def extreme_as_choice(b: Builder, *inputs: Value) -> Value:
    def pick(x: Value, y: Value) -> Value:
        wins = x > y if b.node.op == "Max" else x < y
        return b.Where(wins | ~x.equals(x) if is_float(x) else wins, x, y)

    return chain(pick, inputs)


@identity("Sum Mean Max Min", "taken two operands at a time", Cost.ADAPTS)
def in_pairs(b: Builder, *inputs: Value) -> Value:
    if b.node.op in ("Max", "Min"):
        require(len(inputs) != 2)
        return chain(lambda x, y: b.op(b.node.op, x, y), inputs)
    total = chain(b.Add, map(wide, inputs))
    return (total / len(inputs) if b.node.op == "Mean" else total).to(inputs[0].dtype)


@identity("Add Sub", "written as a Sum", Cost.ADAPTS)
def add_as_sum(b: Builder, x: Value, y: Value) -> Value:
    return b.Sum(x, y if b.node.op == "Add" else -y)


@identity("Add Sub", "written as its opposite, with a negation", Cost.ADAPTS)
def add_as_opposite(b: Builder, x: Value, y: Value) -> Value:
    return x - -y if b.node.op == "Add" else x + -y


@identity("Pow", "written as products", Cost.ADAPTS)
def power_as_products(b: Builder, x: Value, exponent: Value) -> Value:
    require(exponent.array.size == 1 and exponent.rank <= x.rank)
    power = float(exponent.array.item())
    require((2 * power).is_integer() and 0 < abs(power) <= 16 and (is_float(x) or (power.is_integer() and power > 0)))
    z = wide(x)
    y = chain(b.Mul, [z] * int(abs(power)) + ([] if power.is_integer() else [b.Sqrt(z)]))
    return (y if power > 0 else 1 / y).to(x.dtype)


@identity("Pow", "its exponent has the type of its base", Cost.ADAPTS)
def power_in_one_type(b: Builder, x: Value, exponent: Value) -> Value:
    require(x.dtype != exponent.dtype and (is_float(x) or not is_float(exponent)))
    return b.Pow(x, exponent.to(x.dtype))


@identity("Mod", "written as a division and an exact product")
def float_remainder(b: Builder, dividend: Value, divisor: Value, *, fmod: int) -> Value:
    require(is_float(dividend))
    x, y = wide(dividend), wide(divisor)
    rest, step = b.Abs(x), b.Abs(y)
    for _ in range(2):  # A large quotient is itself rounded, which leaves a few steps over.
        rest = _less_product(b, rest, b.Floor(rest / step), step)
    rest = b.Where(rest < 0, rest + step, rest)
    rest = signed(b, x, b.Where(b.Abs(x) < step, b.Abs(x), rest))
    if not fmod:
        rest = b.Where(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest + y, rest)
    return rest.to(dividend.dtype)


def _less_product(b: Builder, x: Value, p: Value, q: Value) -> Value:
    """x - p * q, with the product's rounding error made good by Dekker's method."""

    def halves(value: Value) -> tuple[Value, Value]:
        scaled = value * (2.0**12 + 1 if value.dtype == np.float32 else 2.0**27 + 1)
        high = scaled - (scaled - value)
        return high, value - high

    (p1, p2), (q1, q2), rounded = halves(p), halves(q), p * q
    return x - rounded - (p1 * q1 - rounded + p1 * q2 + p2 * q1 + p2 * q2)


@identity("IsNaN", "written as a comparison", Cost.ADAPTS)
def is_nan(b: Builder, x: Value) -> Value:
    return ~wide(x).equals(wide(x))


@identity("IsInf", "written as comparisons", Cost.ADAPTS)
def is_inf(b: Builder, x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    z = wide(x)
    largest = np.finfo(z.dtype).max
    return (z > (largest if detect_positive else math.inf)) | (z < (-largest if detect_negative else -math.inf))


@identity("And Or Xor Not", "computed on integers", Cost.ADAPTS)
def logic_on_integers(b: Builder, *inputs: Value) -> Value:
    total = chain(b.Add, (x.to(np.int32) for x in inputs))
    return total > 0 if b.node.op == "Or" else total.equals({"And": 2, "Xor": 1, "Not": 0}[b.node.op])


@identity("Greater Less GreaterOrEqual LessOrEqual", "its operands are swapped", Cost.ADAPTS)
def mirror_comparison(b: Builder, x: Value, y: Value) -> Value:
    op = b.node.op
    return b.op(op.replace("Greater", "Less") if "Greater" in op else op.replace("Less", "Greater"), y, x)


@identity("Equal", "written as two comparisons", Cost.ADAPTS)
def equal_by_order(b: Builder, x: Value, y: Value) -> Value:
    x, y = wide(x), wide(y)
    return b.GreaterOrEqual(x, y) & b.LessOrEqual(x, y)


@identity("Where", "written as logic", Cost.ADAPTS)
def where_as_logic(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return (condition & x) | (~condition & y)


@identity("Dropout", "left out, as it drops nothing", Cost.ADAPTS)
def without_dropout(
    b: Builder, x: Value, share: Value | None = None, training: Value | None = None, **_: float
) -> list[Value | None]:
    require(training is None or (training.known is not None and not training.known) or (share and not share.array))
    return [x, b.full(x.sizes, True, np.bool_) if b.wants(1) else None]


@identity("ai.onnx.ml.Binarizer", "written as a comparison", Cost.ADAPTS)
def binarizer(b: Builder, x: Value, *, threshold: float) -> Value:
    return (x > threshold).to(x.dtype)


@identity("ai.onnx.ml.Scaler", "written as arithmetic", Cost.ADAPTS)
def scaler(b: Builder, x: Value, *, offset: list[float], scale: list[float]) -> Value:
    return (x.to(np.float32) - np.array(offset)) * np.array(scale)
