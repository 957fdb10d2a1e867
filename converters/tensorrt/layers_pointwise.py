"""Layers that compute each element from the elements at the same position."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ..backend import Array
from .dtypes import DType, is_float
from .erf import erf
from .kernels import StopError, along, computes, moves, require_broadcast


def _precisely(function: Callable[..., Any]) -> Callable[..., Any]:
    """numpy's float32 versions are off by up to four units in the last place, which would count against TensorRT."""
    return lambda *inputs: function(*inputs, dtype=np.float64)


def _divide(a: Array, b: Array) -> Any:
    """Integers round towards zero."""
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _floor_divide(a: Array, b: Array) -> Any:
    return np.floor(a / b) if is_float(a.dtype) else a // b


def _power(a: Array, b: Array) -> Any:
    if not is_float(a.dtype):
        fraction = np.where(np.abs(a) == 1, a ** (b & 1), 0)  # What a negative exponent leaves after truncation.
        return np.where(b < 0, fraction, a ** np.maximum(b, 0))
    if b.size == 1 and b.item() in (2, 3):  # Common in norms and GELU, and pow is slow on negative bases.
        square = np.square(a, dtype=np.float64)
        return square if b.item() == 2 else square * a
    return np.power(a, b, dtype=np.float64)


_BINARY: dict[str, Callable[..., Any]] = {
    "SUM": np.add,
    "SUB": np.subtract,
    "PROD": np.multiply,
    "DIV": _divide,
    "FLOOR_DIV": _floor_divide,
    "POW": _power,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "AND": np.logical_and,
    "OR": np.logical_or,
    "XOR": np.logical_xor,
    "EQUAL": np.equal,
    "GREATER": np.greater,
    "LESS": np.less,
}

_UNARY: dict[str, Callable[..., Any]] = {
    "ABS": np.abs,
    "NEG": np.negative,
    "SIGN": np.sign,
    "CEIL": np.ceil,
    "FLOOR": np.floor,
    "ROUND": np.rint,
    "SQRT": np.sqrt,
    "RECIP": np.reciprocal,
    "NOT": np.logical_not,
    "ISINF": np.isinf,
    "ISNAN": np.isnan,
    "ERF": erf,
    "EXP": _precisely(np.exp),
    "LOG": _precisely(np.log),
    "SIN": _precisely(np.sin),
    "COS": _precisely(np.cos),
    "TAN": _precisely(np.tan),
    "SINH": _precisely(np.sinh),
    "COSH": _precisely(np.cosh),
    "ASIN": _precisely(np.arcsin),
    "ACOS": _precisely(np.arccos),
    "ATAN": _precisely(np.arctan),
    "ASINH": _precisely(np.arcsinh),
    "ACOSH": _precisely(np.arccosh),
    "ATANH": _precisely(np.arctanh),
}

_ACTIVATIONS: dict[str, Callable[[Array, float, float], Any]] = {
    "RELU": lambda x, alpha, beta: np.maximum(x, 0),
    "SIGMOID": lambda x, alpha, beta: 1 / (1 + np.exp(-x, dtype=np.float64)),
    "TANH": lambda x, alpha, beta: np.tanh(x, dtype=np.float64),
    "LEAKY_RELU": lambda x, alpha, beta: np.where(x >= 0, x, alpha * x),
    "ELU": lambda x, alpha, beta: np.where(x >= 0, x, alpha * np.expm1(x, dtype=np.float64)),
    "SELU": lambda x, alpha, beta: beta * np.where(x > 0, x, alpha * np.expm1(x, dtype=np.float64)),
    "SOFTSIGN": lambda x, alpha, beta: x / (1 + np.abs(x)),
    "SOFTPLUS": lambda x, alpha, beta: alpha * np.logaddexp(beta * x, 0, dtype=np.float64),
    "CLIP": lambda x, alpha, beta: np.maximum(alpha, np.minimum(beta, x)),
    "HARD_SIGMOID": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "SCALED_TANH": lambda x, alpha, beta: alpha * np.tanh(beta * x, dtype=np.float64),
    "THRESHOLDED_RELU": lambda x, alpha, beta: np.where(x > alpha, x, 0),
    "GELU_ERF": lambda x, alpha, beta: 0.5 * x * (1 + erf(math.sqrt(0.5) * x)),
    "GELU_TANH": lambda x, alpha, beta: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (0.044715 * x * x * x + x))),
}


@computes("ELEMENTWISE")
def elementwise(a: Array, b: Array, *, op: str) -> Any:
    require_broadcast(a, b)
    return _BINARY[op](a, b)


@computes("UNARY")
def unary(x: Array, *, op: str) -> Any:
    return _UNARY[op](x)


@computes("ACTIVATION")
def activation(x: Array, *, type: str, alpha: float, beta: float) -> Any:
    return _ACTIVATIONS[type](x, alpha, beta)


@computes("PARAMETRIC_RELU")
def parametric_relu(x: Array, slopes: Array) -> Array:
    require_broadcast(x, slopes)
    return np.where(x >= 0, x, x * slopes)


@computes("SCALE")
def scale(
    x: Array, *, mode: str, channel_axis: int, scale: Array | None, shift: Array | None, power: Array | None
) -> Any:
    def spread(weights: Array) -> Array:
        if mode == "ELEMENTWISE":
            return weights.reshape(x.shape[channel_axis:])
        return along(weights, channel_axis, x.ndim) if mode == "CHANNEL" else weights.reshape(())

    y = x if scale is None else x * spread(scale)
    y = y if shift is None else y + spread(shift)
    return y if power is None else np.power(y, spread(power), dtype=np.float64)


@moves("SELECT")
def select(condition: Array, then: Array, otherwise: Array) -> Array:
    require_broadcast(condition, then, otherwise)
    return np.where(condition, then, otherwise)


@computes("CAST")
def cast(x: Array, *, dtype: DType) -> Array:
    if dtype == ml_dtypes.float8_e4m3fn:
        return np.clip(x, -448, 448)
    if is_float(x.dtype) and dtype.kind == "i":
        # A GPU truncates, saturates and turns NaN into 0, where numpy's result depends on the CPU.
        limits = np.iinfo(dtype)
        too_large = x >= 2.0 ** (limits.bits - 1)
        in_range = np.where(too_large | np.isnan(x), 0, np.maximum(x, limits.min))
        return np.where(too_large, limits.max, in_range.astype(dtype))
    return x


@moves("IDENTITY")
def identity(x: Array) -> Array:
    return x


@moves("ASSERTION")
def assertion(condition: Array, *, message: str) -> tuple[()]:
    if not condition.all():
        raise StopError(f"its assertion fails: {message}")
    return ()
