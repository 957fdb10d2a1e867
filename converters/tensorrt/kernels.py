"""The table of layer types that the evaluator knows, with the helpers that their functions share.

A layer type is one function. Its positional parameters are the layer's inputs, with None for one that is not set.
Its keyword-only parameters are read from the TensorRT layer's attributes of the same names, with enums as their
names and Dims as tuples; one with a default may be missing from older versions. Three are the evaluator's own:
`dtype` (of the first output), `seed` and `warn`. The evaluator rounds each result to its declared type.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..backend import Array

Dims = tuple[int, ...]
Warn = Callable[[str], None]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class StopError(Exception):
    """We expect TensorRT itself to stop here. That counts against it only once its builder agrees."""


class UnknownError(Exception):
    """We cannot tell what TensorRT computes here."""


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    widens: bool
    keywords: dict[str, bool]
    """Keyword-only parameter to whether it is required."""

    @classmethod
    def of(cls, function: Callable[..., Any], *, widens: bool) -> "Kernel":
        parameters = inspect.signature(function).parameters.values()
        return cls(function, widens, {p.name: p.default is p.empty for p in parameters if p.kind is p.KEYWORD_ONLY})


KERNELS: dict[str, Kernel] = {}


def computes(kind: str) -> Callable[[_Function], _Function]:
    """Registers a layer that does arithmetic. It gets floats of fewer than 32 bits as float32."""
    return _register(kind, widens=True)


def moves(kind: str) -> Callable[[_Function], _Function]:
    """Registers a layer that only moves elements. It gets its inputs as they are."""
    return _register(kind, widens=False)


def _register(kind: str, *, widens: bool) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        KERNELS[kind] = Kernel.of(function, widens=widens)
        return function

    return register


def axes_of(mask: int) -> Dims:
    return tuple(axis for axis in range(mask.bit_length()) if mask >> axis & 1)


def dims_of(tensor: Array | None, attribute: Sequence[int] | None = None) -> Dims:
    """A list of integers that a layer takes from an input where that is set, and else from an attribute."""
    return tuple(attribute or ()) if tensor is None else tuple(tensor.reshape(-1).tolist())


def along(vector: Array, axis: int, rank: int) -> Array:
    """A vector shaped to broadcast along one axis of a tensor."""
    return vector.reshape([vector.size if index == axis % rank else 1 for index in range(rank)])


def require_broadcast(*tensors: Array) -> None:
    """TensorRT broadcasts lengths of one, and never adds an axis."""
    shapes = {tensor.shape for tensor in tensors}
    if len({len(shape) for shape in shapes}) > 1:
        raise UnknownError(f"its inputs have different ranks: {sorted(shapes)}")
    if any(len(set(lengths) - {1}) > 1 for lengths in zip(*shapes, strict=True)):
        raise StopError(f"the shapes {' and '.join(str(tensor.shape) for tensor in tensors)} do not broadcast")


def explain(error: Exception) -> str:
    """Why a layer was not evaluated. Any other exception than these two is a defect of ours, and says so."""
    if isinstance(error, UnknownError | StopError):
        return str(error)
    return f"opblame failed on it ({type(error).__name__}: {error})"
