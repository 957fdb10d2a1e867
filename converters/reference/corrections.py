"""How an op of ours is declared.

It is a function of a `Call`, the node's inputs (None for one left out) and, by keyword, the attributes that the node
has. Its signature holds their defaults, and a node with an attribute that it does not name is refused,
unless it takes any keyword.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ..backend import Array

Function = TypeVar("Function", bound=Callable[..., Any])
Choice = TypeVar("Choice")
ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Call:
    opset: int
    outputs: int
    """How many the node lists, up to the last one that it names."""
    scope: Mapping[str, Any]
    """The values that the node's bodies may capture."""
    uncorrected: Callable[..., tuple[Array, ...]]
    """Runs the node as onnx.reference has it, on the inputs given."""


@dataclass(frozen=True)
class Correction:
    op: str
    before: int | None
    """The opset from which onnx.reference is left to compute the op."""
    function: Callable[..., Any]
    domain: str = ""


CORRECTIONS: list[Correction] = []


def corrects(*ops: str, before: int | None = None, domain: str = "") -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CORRECTIONS.extend(Correction(op, before, function, domain) for op in ops)
        return function

    return register


def choose(choices: Mapping[str, Choice], name: str) -> Choice:
    if name not in choices:
        raise NotImplementedError(f"{name!r} is not one of {', '.join(choices)}")
    return choices[name]


def wide(x: Array) -> Array:
    """In the type to compute in, which is float32 for anything narrower."""
    return x if x.dtype == np.float64 else x.astype(np.float32, copy=False)


def along(vector: Array, axis: int, rank: int) -> Array:
    """Shaped so that it broadcasts along one axis of a tensor of that rank."""
    return vector.reshape([-1 if at == axis % rank else 1 for at in range(rank)])
