"""Layers that the parser writes apart and counts on the builder to fuse.

Whether a GPU does fuse them cannot be seen from here. The fused form is evaluated, with a warning wherever the
layers as written would give something else.
"""

from typing import Any

import numpy as np

from ..backend import Array
from .dtypes import DType, limits
from .graph import Graph, Layer
from .kernels import Kernel, Warn, axes_of


def fuse(graph: Graph) -> None:
    for layer in graph.layers:
        if layer.kind != "UNARY" or layer.attributes.get("op") != "LOG" or layer.inputs[0] is None:
            continue
        source = layer.inputs[0].producer
        # A Softmax and a Log that are two nodes of the model underflow in every runtime, and are left alone.
        if isinstance(source, Layer) and source.kind == "SOFTMAX" and layer.maker and source.maker is layer.maker:
            layer.kernel = Kernel.of(log_softmax, widens=True)
            layer.inputs += source.inputs
            layer.attributes = source.attributes


def log_softmax(probabilities: Array, x: Array, *, axes: int, dtype: DType, warn: Warn) -> Any:
    over = axes_of(axes)
    shifted = x.astype(np.float64) - x.max(over, keepdims=True, initial=-np.inf)
    fused = shifted - np.log(np.exp(shifted).sum(over, keepdims=True))
    rounding = 8 * float(limits(dtype).eps)
    if not np.allclose(np.log(probabilities), fused, rtol=rounding, atol=rounding, equal_nan=True):
        warn(
            "as written: the network takes the log of a softmax, which underflows on these inputs. "
            "It is right only if the builder fuses the two layers, and the fused form was checked."
        )
    return fused
