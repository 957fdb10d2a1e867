"""A parsed network as plain Python objects."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .dtypes import DType
from .kernels import Dims, Kernel
from .trace import Node


@dataclass(eq=False)
class Tensor:
    dtype: DType
    shape: Dims | None
    """As TensorRT infers it, with -1 for a length that it does not know."""
    producer: "Layer | Loop | None" = None


@dataclass(eq=False)
class Layer:
    index: int
    kind: str
    label: str
    maker: Node | None
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    kernel: Kernel | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    """Why the layer cannot be evaluated."""

    @property
    def owner(self) -> str:
        return self.maker.key if self.maker else ""

    def input(self, index: int) -> Tensor:
        tensor = self.inputs[index]
        assert tensor is not None
        return tensor


@dataclass(eq=False)
class Loop:
    """The boundary layers of a loop. From outside, it is one step that gives the outputs of its LOOP_OUTPUT layers."""

    boundary: list[Layer] = field(default_factory=list)
    body: "set[Layer | Loop]" = field(default_factory=set)
    """The steps whose values change from one iteration to the next."""

    def layers(self, kind: str) -> list[Layer]:
        return [layer for layer in self.boundary if layer.kind == kind]

    @property
    def inputs(self) -> list[Tensor | None]:
        return [tensor for layer in self.boundary for tensor in layer.inputs]

    @property
    def outputs(self) -> list[Tensor]:
        return [layer.outputs[0] for layer in self.layers("LOOP_OUTPUT")]


@dataclass
class Graph:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    layers: list[Layer]
    loops: list[Loop]


def downstream(graph: Graph, starts: Iterable[Layer]) -> set[Layer]:
    """These layers, and all that read their results, directly or not."""
    readers: dict[Tensor | None, list[Layer]] = defaultdict(list)
    for layer in graph.layers:
        for tensor in layer.inputs:
            readers[tensor].append(layer)
    for loop in graph.loops:
        for tensor in loop.inputs:
            readers[tensor] += loop.layers("LOOP_OUTPUT")
    reached: set[Layer] = set()
    pending = list(starts)
    while pending:
        if (layer := pending.pop()) not in reached:
            reached.add(layer)
            pending += [reader for tensor in layer.outputs for reader in readers[tensor]]
    return reached
