"""How large each tensor's values get on the samples, and how much work each node is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Values
from opblame.verifier.execution.runner import Runner
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.extraction import Extraction
from opblame.verifier.graph.structure import Graph, Node
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.judging.references import REFERENCES

Shape = tuple[int, ...]


@dataclass
class Sizes:
    graph: Graph
    peaks: dict[str, float] = field(default_factory=dict)
    """The largest magnitude of each float32 tensor. Masks do not count, as they may become minus infinity."""
    shapes: dict[str, Shape] = field(default_factory=dict)

    @classmethod
    def of(cls, space: Workspace, graph: Graph, samples: Sequence[Values]) -> "Sizes":
        """Those of the tensors in bodies are not known."""
        sizes, runner = cls(graph), Runner(space, space.runtime(REFERENCES[0]), graph, dynamic=True)
        for name, weight in graph.weights.items():
            sizes.shapes[name] = tuple(weight.dims)
            if graph.dtype(name) == floats.FLOAT32:
                values = weight_array(weight, space.folder)
                sizes.peaks[name] = float(np.abs(values).max(initial=0, where=np.abs(values) < floats.SURE_MASK))
        for feeds in samples:
            extraction = runner.extract([graph.closure(filter(graph.producer.get, graph.outputs), ())], feeds)
            taps = _tap(extraction, graph)
            if isinstance(run := runner.run_extraction(extraction, keep=True), Run):
                sizes._add({name: run.outputs[peak].array().item() for name, (peak, _) in taps.items()})
                sizes.shapes = {n: tuple(run.outputs[s].array().tolist()) for n, (_, s) in taps.items()} | sizes.shapes
        return sizes

    def _add(self, peaks: Mapping[str, float]) -> None:
        self.peaks |= {name: max(peak, self.peaks.get(name, 0)) for name, peak in peaks.items()}

    def multiply_adds(self, node: Node) -> int:
        if node.op not in ops.MATRIX:
            return 0
        result, first, second = (self.shapes.get(name, ()) for name in (node.outputs[0], *map(node.operand, (0, 1))))
        match node.op:
            case "Conv":
                return math.prod(result) * math.prod(second[1:])
            case "ConvTranspose":
                return math.prod(first) * math.prod(second[1:])
            case "Gemm":
                return math.prod(result[:1]) * math.prod(second)
        return math.prod(result) * math.prod(first[-1:])

    def work(self, node: Node) -> int:
        """A product counts its multiply-adds, and any other node the elements that it gives."""
        return self.multiply_adds(node) or sum(math.prod(self.shapes.get(name, ())) for name in node.outputs)

    def share_outside(self, kept: Sequence[Node]) -> float:
        """Of all multiply-adds."""
        total = sum(map(self.multiply_adds, self.graph.live))
        return 1 - sum(map(self.multiply_adds, kept)) / total if total else 1


def _tap(extraction: Extraction, graph: Graph) -> dict[str, tuple[str, str]]:
    """Makes the peak and the shape of each float32 tensor the only outputs."""
    body, emit = extraction.model.graph, extraction.emit
    names = [*(value.name for value in body.input), *(name for node in body.node for name in node.output)]
    zero, limit = (extraction.constant(np.array(each, np.float32)) for each in (0, floats.SURE_MASK))
    taps = {}
    for name in (each for each in names if graph.dtype(each) == floats.FLOAT32):
        size = emit("Abs", [name])
        taps[name] = (
            emit("ReduceMax", [emit("Where", [emit("Less", [size, limit]), size, zero])], keepdims=0),
            emit("Shape", [name]),
        )
    body.ClearField("output")
    body.output.extend(onnx.ValueInfoProto(name=name) for pair in taps.values() for name in pair)
    return taps
