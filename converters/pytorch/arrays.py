"""A program's values as arrays, in the form that the ONNX exporter gives them.

A complex tensor is a real one with a last axis of 2. A Python int, float or bool is an int64, float32 or bool scalar.
"""

from typing import Any

import numpy as np
import torch

from opblame.converters.backend import Array
from opblame.converters.process.tensors import dtype_named

SCALARS: dict[type, torch.dtype] = {
    bool: torch.bool,
    torch.SymBool: torch.bool,
    int: torch.int64,
    torch.SymInt: torch.int64,
    float: torch.float32,
    torch.SymFloat: torch.float32,
}
# torch and numpy can't hand each other bfloat16 or float8, so those cross as integers of the same width.
CARRIERS = {1: torch.int8, 2: torch.int16}


def is_value(value: object) -> bool:
    return isinstance(value, torch.Tensor) or type(value) in SCALARS


def dtype_name(value: Any) -> str:
    dtype = value.dtype if isinstance(value, torch.Tensor) else SCALARS[type(value)]
    return str(dtype.to_real() if dtype.is_complex else dtype).removeprefix("torch.")


def to_array(value: Any) -> Array:
    """May share the tensor's memory."""
    dtype = dtype_named(dtype_name(value))
    if not isinstance(value, torch.Tensor):
        return np.array(value, dtype)
    tensor = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(CARRIERS.get(tensor.itemsize, tensor.dtype)).numpy().view(dtype)


def from_array(array: Array, like: object) -> Any:
    """A copy, as the kind of value that `like` is."""
    if not isinstance(like, torch.Tensor):
        return array.item()
    array = np.array(array, order="C")
    if array.itemsize in CARRIERS:
        tensor = torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    else:
        tensor = torch.from_numpy(array)
    return torch.view_as_complex(tensor) if like.is_complex() else tensor
