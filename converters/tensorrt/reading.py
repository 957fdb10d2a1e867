"""Reads a network, through TensorRT's public API, into a Graph."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..backend import Array
from . import (  # noqa: F401  (importing a family registers its layers)
    layers_attention,
    layers_detection,
    layers_indexing,
    layers_pointwise,
    layers_products,
    layers_quantizing,
    layers_reducing,
    layers_sampling,
    layers_shaping,
    layers_windows,
)
from .dtypes import to_numpy
from .graph import Graph, Layer, Loop, Tensor
from .kernels import KERNELS, UnknownError, explain
from .library import Library
from .parsing import Parsed, label
from .trace import Node
from .weights import WeightReader

LOOP_ATTRIBUTES = {
    "TRIP_LIMIT": ("kind",),
    "RECURRENCE": (),
    "ITERATOR": ("axis", "reverse"),
    "LOOP_OUTPUT": ("kind", "axis"),
}
CONDITIONAL_KINDS = ("CONDITION", "CONDITIONAL_INPUT", "CONDITIONAL_OUTPUT")
_PROVIDED = ("dtype", "seed", "warn")


Makers = Callable[[int], Node | None]
"""The node that the layer with this index was made for."""
Weights = Callable[[Any, str, str, Node | None], Array | None]
"""As `WeightReader.read`."""


def read(parsed: Parsed) -> Graph:
    return read_network(parsed.library, parsed.network, parsed.inputs, parsed.trace.maker, WeightReader(parsed).read)


def read_network(library: Library, network: Any, inputs: Mapping[str, Any], maker: Makers, weights: Weights) -> Graph:
    """Of a network from any source. `inputs` are its input tensors, by the names that they will be fed under."""
    with library.muted():  # TensorRT complains of each attribute that is read while an input overrides it.
        return _Reader(library, maker, weights).read(network, inputs)


class _Reader:
    def __init__(self, library: Library, maker: Makers, weights: Weights) -> None:
        self._library = library
        self._trt = library.trt
        self._maker = maker
        self._weights = weights
        self._classes = {name.lower().replace("iifconditional", "iconditional"): name for name in dir(self._trt)}
        # The bindings give one Python object per TensorRT object while it is referenced, so these can be keys.
        self._tensors: dict[Any, Tensor] = {}
        self._loops: dict[Any, Loop] = defaultdict(Loop)
        self._conditionals: dict[Any, list[Layer]] = defaultdict(list)

    def read(self, network: Any, inputs: Mapping[str, Any]) -> Graph:
        layers = [self._layer(index, source) for index, source in enumerate(network)]
        for boundary in self._conditionals.values():
            condition = next(layer.inputs[0] for layer in boundary if layer.kind == "CONDITION")
            for layer in boundary:
                if layer.kind == "CONDITIONAL_OUTPUT":
                    layer.inputs.insert(0, condition)
        loops = list(self._loops.values())
        _find_bodies(layers, loops)
        outputs = [network.get_output(index) for index in range(network.num_outputs)]
        return Graph(
            inputs={name: self._tensor(tensor) for name, tensor in inputs.items()},
            outputs={tensor.name: self._tensor(tensor) for tensor in outputs},
            layers=layers,
            loops=loops,
        )

    def _tensor(self, source: Any) -> Tensor:
        if source not in self._tensors:
            self._tensors[source] = Tensor(to_numpy(source.dtype.name), self._attribute(source, "shape"))
        return self._tensors[source]

    def _layer(self, index: int, source: Any) -> Layer:
        kind = self._library.kind(source)
        inputs = map(source.get_input, range(source.num_inputs))
        layer = Layer(
            index,
            kind,
            label(kind, source.name),
            self._maker(index),
            inputs=[None if tensor is None else self._tensor(tensor) for tensor in inputs],
            outputs=[self._tensor(source.get_output(output)) for output in range(source.num_outputs)],
        )
        for tensor in layer.outputs:
            tensor.producer = layer
        try:
            self._read_attributes(layer, source)
        except Exception as error:
            layer.problem = explain(error)
        return layer

    def _read_attributes(self, layer: Layer, source: Any) -> None:
        kind = layer.kind
        if kind.startswith("PLUGIN"):
            raise UnknownError("it is a plugin, whose code runs only on a GPU")
        if kind not in KERNELS and kind not in LOOP_ATTRIBUTES and kind not in CONDITIONAL_KINDS:
            raise UnknownError("this type of layer is not implemented")
        # The bindings return every layer as an ILayer. This is NVIDIA's documented way to downcast one.
        source.__class__ = getattr(self._trt, self._classes[f"i{kind.replace('_', '').lower()}layer"])
        if kind in CONDITIONAL_KINDS:
            self._conditionals[source.conditional].append(layer)
            layer.kernel = KERNELS["IDENTITY"]
            return
        if kind in LOOP_ATTRIBUTES:
            loop = self._loops[source.loop]
            loop.boundary.append(layer)
            if kind == "LOOP_OUTPUT":
                layer.outputs[0].producer = loop
            names = list(LOOP_ATTRIBUTES[kind])
        else:
            layer.kernel = KERNELS[kind]
            source = source.attention if kind == "ATTENTION_INPUT" else source
            names = [
                name
                for name, required in layer.kernel.keywords.items()
                if name not in _PROVIDED and (required or hasattr(type(source), name))
            ]
        for name in names:
            value = self._attribute(source, name)
            if isinstance(value, np.ndarray | self._trt.Weights):
                value = self._weights(value, name, source.name, layer.maker)
            layer.attributes[name] = value

    def _attribute(self, source: Any, name: str) -> Any:
        """Dims that are not set read as None. By version, the bindings give None, raise, or give a length of -1."""
        try:
            value = getattr(source, name)
        except RuntimeError as error:
            if str(error).startswith("Could not get"):
                return None
            raise
        if isinstance(value, self._trt.Dims | self._trt.Permutation):
            return None if value.__len__() < 0 else tuple(value)
        return value.name if hasattr(value, "__members__") else value


def _find_bodies(layers: list[Layer], loops: list[Loop]) -> None:
    """A loop's body is whatever depends on its recurrences and iterators other than through its outputs."""
    readers: dict[Tensor | None, list[Layer | Loop]] = defaultdict(list)
    steps: list[Layer | Loop] = [
        *(layer for layer in layers if layer.kind not in ("LOOP_OUTPUT", "TRIP_LIMIT")),
        *loops,
    ]
    for step in steps:
        for tensor in step.inputs:
            readers[tensor].append(step)
    for loop in loops:
        pending: list[Layer | Loop] = [*loop.layers("RECURRENCE"), *loop.layers("ITERATOR")]
        while pending:
            step = pending.pop()
            if step is not loop and step not in loop.body:
                loop.body.add(step)
                pending += [reader for tensor in step.outputs for reader in readers[tensor]]
