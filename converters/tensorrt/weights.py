"""Reads a layer's weights, including the types that TensorRT's bindings cannot give as arrays.

bf16, fp8, fp4, e8m0 and int4 weights come as opaque objects. Those that the model holds are read from the ONNX
file. Those that the parser makes up itself are measured.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ..backend import Array
from . import source
from .dtypes import to_numpy
from .kernels import UnknownError
from .parsing import Parsed
from .probing import measure
from .trace import Node

_CONVOLUTION_INPUTS = {"kernel": 1, "bias": 2}


class WeightReader:
    def __init__(self, parsed: Parsed) -> None:
        self._parsed = parsed

    def read(self, weights: Any, attribute: str, layer_name: str, maker: Node | None) -> Array | None:
        """Weights as a flat array, or None where there are none. What TensorRT gives as an array is not copied."""
        if weights.size == 0:
            return None
        if isinstance(weights, np.ndarray):
            weights.flags.writeable = False
            return weights
        stored = self._stored(_onnx_name(attribute, layer_name, maker))
        if stored is not None and stored.size == weights.size and stored.dtype == to_numpy(weights.dtype.name):
            return stored.reshape(-1)
        if weights.dtype.name == "BF16":
            return measure(self._parsed.library, weights)
        raise UnknownError(f"its {weights.dtype.name} weights can be read neither from TensorRT nor from the model")

    def _stored(self, name: str | None) -> Array | None:
        """The model's constant of this name, unless several graphs use the name."""
        if name is None or len(self._tensors[name]) != 1 or self._tensors[name][0] is None:
            return None
        from onnx import numpy_helper

        return numpy_helper.to_array(self._tensors[name][0], base_dir=str(self._parsed.model.parent))

    @cached_property
    def _tensors(self) -> dict[str, list[Any]]:
        model = source.load(self._parsed.model)
        tensors: dict[str, list[Any]] = defaultdict(list)
        for name, tensor in _constants(model.graph.initializer, model.graph.node):
            tensors[name].append(tensor)
        for function in model.functions:
            for name, tensor in [*_constants([], function.node), *((name, None) for name in function.input)]:
                tensors[name].append(tensor)
        return tensors


def _constants(initializers: Any, nodes: Any) -> Iterator[tuple[str, Any]]:
    yield from ((tensor.name, tensor) for tensor in initializers)
    for node in nodes:
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.HasField("t"):
                yield node.output[0], attribute.t
            elif attribute.HasField("g"):
                yield from _constants(attribute.g.initializer, attribute.g.node)


def _onnx_name(attribute: str, layer_name: str, maker: Node | None) -> str | None:
    """The ONNX tensor that the parser hands to the layer unchanged, if there is one."""
    if attribute == "weights":
        # A constant layer has its tensor's name, with a number added where that was taken.
        if maker is None or layer_name in maker.inputs:
            return layer_name
        return next((name for name in maker.inputs if re.fullmatch(rf"{re.escape(name)}(_\d+)+", layer_name)), None)
    if maker and maker.op in ("Conv", "ConvTranspose") and _CONVOLUTION_INPUTS[attribute] < len(maker.inputs):
        return maker.inputs[_CONVOLUTION_INPUTS[attribute]]
    return None
