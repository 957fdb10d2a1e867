"""Stands in for an engine: a partition's network, given to NVIDIA's builder and then evaluated on the CPU."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
import torch

from ..backend import Array, RefusedError, UnavailableError
from ..tensorrt import dtypes
from ..tensorrt.evaluator import Missing, evaluate
from ..tensorrt.failures import owning_failures
from ..tensorrt.fusions import fuse
from ..tensorrt.graph import Graph
from ..tensorrt.kernels import UnknownError
from ..tensorrt.library import Library
from ..tensorrt.probing import measure
from ..tensorrt.reading import Makers, read_network
from .internals import Definition


class Network(torch.nn.Module):
    def __init__(
        self, library: Library, definition: Definition, maker: Makers, warn: Callable[[str, str], None]
    ) -> None:
        super().__init__()
        self._library, self._definition, self._maker, self._warn = library, definition, maker, warn
        network = definition.network
        self._inputs = {tensor.name: tensor for tensor in map(network.get_input, range(network.num_inputs))}

    def build(self) -> None:
        if self._definition.build() is None:
            raise RefusedError(f"{self._library.flavour}'s builder refuses its network")

    @owning_failures()
    def forward(self, *values: Any) -> Any:
        feeds = {name: _bind(value, tensor) for (name, tensor), value in zip(self._inputs.items(), values, strict=True)}
        results, warnings = evaluate(self._graph, feeds)
        for node, text in warnings:
            self._warn(node, text)
        missing = [result for result in results.values() if isinstance(result, Missing)]
        if any(each.stop for each in missing):
            self.build()  # What looks impossible to us may follow from a mistake of ours, so only it may refuse.
        if missing:
            raise UnavailableError(missing[0].reason)
        outputs = tuple(_to_torch(result) for result in results.values() if not isinstance(result, Missing))
        return outputs[0] if len(outputs) == 1 else outputs

    @cached_property
    def _graph(self) -> Graph:
        graph = read_network(self._library, self._definition.network, self._inputs, self._maker, self._weights)
        fuse(graph)
        return graph

    def _weights(self, weights: Any, attribute: str, layer: str, _: object) -> Array | None:
        if weights.size == 0:
            return None
        if isinstance(weights, np.ndarray):
            weights.flags.writeable = False
            return weights
        if weights.dtype.name != "BF16":
            raise UnknownError(f"its {weights.dtype.name} weights can't be read")
        kept = self._definition.weight(layer, attribute)
        if kept is not None and (kept.dtype, kept.numel()) == (torch.bfloat16, weights.size):
            return _to_numpy(kept).reshape(-1)
        return measure(self._library, weights)


def _bind(value: Any, tensor: Any) -> Array:
    """An engine takes a number as a vector of one, and a tensor only in the type and shape that it was built for."""
    dtype, shape = dtypes.to_numpy(tensor.dtype.name), tuple(tensor.shape)
    if not isinstance(value, torch.Tensor):
        return np.full(shape, value, dtype)
    array = _to_numpy(value)
    if array.size == 1 and array.dtype == np.int64 and shape == (1,):  # A size, from an earlier engine.
        return array.reshape(1)
    if array.dtype != dtype or not dtypes.fits(array.shape, shape):
        raise RefusedError(
            f"the network takes {dtype.name}{list(shape)} as {tensor.name}, "
            f"and is given {array.dtype.name}{list(array.shape)}"
        )
    return array


def _to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and (narrow := getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)):
        bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy()
        return np.asarray(bits.view(narrow))
    return tensor.numpy()


def _to_torch(array: Array) -> torch.Tensor:
    array = np.array(array, order="C")  # A view may point into the network's weights.
    if hasattr(ml_dtypes, array.dtype.name):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)
