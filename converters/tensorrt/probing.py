"""Gets TensorRT to disclose bf16 weights that its bindings keep opaque, without reading its memory."""

from typing import Any

import ml_dtypes
import numpy as np

from ..backend import Array
from .kernels import UnknownError
from .library import Library

_LARGEST_SHAPE_TENSOR = 64
_LARGEST_RANK = 8


def measure(library: Library, weights: Any) -> Array:
    """The values of bf16 weights. A build takes a tenth of a second, so it is kept for what is too large to search."""
    return (_by_search if weights.size <= _LARGEST_SHAPE_TENSOR else _by_building)(library, weights)


def _by_building(library: Library, weights: Any) -> Array:
    """The builder folds the weights, joined to a marker on each side, into one constant of the serialised engine."""
    trt, network = library.trt, library.new_network()
    marker = np.random.default_rng(0).standard_normal(32).astype(ml_dtypes.bfloat16)
    fence = network.add_constant(marker.shape, trt.Weights(trt.bfloat16, marker.ctypes.data, marker.size)).get_output(0)
    constant = network.add_constant((weights.size,), weights).get_output(0)
    network.mark_output(network.add_concatenation([fence, constant, fence]).get_output(0))
    plan = library.builder.build_serialized_network(network, library.builder.create_builder_config())
    pieces = bytes(plan or b"").split(marker.tobytes())
    if len(pieces) != 3 or len(pieces[1]) != weights.nbytes:
        raise UnknownError("this version of TensorRT does not fold its BF16 weights")
    return np.frombuffer(pieces[1], ml_dtypes.bfloat16)


def _by_search(library: Library, weights: Any) -> Array:
    """A binary search among all bf16 numbers.

    Shape inference folds constants on the CPU, so the outcome of a comparison can be read off as a tensor's shape.
    """
    trt, network = library.trt, library.new_network()
    constant = network.add_constant((weights.size,), weights).get_output(0)
    everything = network.add_cast(constant, trt.float32).get_output(0)
    every_number = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    ladder = np.unique(every_number[~np.isnan(every_number)])
    pivots_in_use = []  # TensorRT does not copy weights.

    def compare(start: int, operation: Any, pivots: Array) -> Array:
        pivots_in_use.append(pivots)
        values = network.add_slice(everything, (start,), pivots.shape, (1,)).get_output(0)
        outcome = network.add_elementwise(values, network.add_constant(pivots.shape, pivots).get_output(0), operation)
        shaped = network.add_fill((), trt.FillOperation.RANDOM_UNIFORM, trt.float32)
        shaped.set_input(0, network.add_cast(outcome.get_output(0), trt.int64).get_output(0))
        shape = np.array(tuple(shaped.get_output(0).shape))
        if shape.shape != pivots.shape or (shape < 0).any():
            raise UnknownError("this version of TensorRT does not fold its BF16 weights")
        return shape.astype(bool)

    found = []
    for start in range(0, weights.size, _LARGEST_RANK):
        low = np.zeros(min(_LARGEST_RANK, weights.size - start), np.intp)
        high = low + len(ladder) - 1
        while (low < high).any():
            middle = (low + high) // 2
            above = compare(start, trt.ElementWiseOperation.GREATER, ladder[middle])
            low, high = np.where(above, middle + 1, low), np.where(above, high, middle)
        found.append(np.where(compare(start, trt.ElementWiseOperation.EQUAL, ladder[low]), ladder[low], np.nan))
    return np.concatenate(found).astype(ml_dtypes.bfloat16)
