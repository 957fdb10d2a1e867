"""Makes a product fit in float16 by powers of two, which change no digit of it."""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opblame.converters.process import tensors
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.fixing.editing import Names, needed, renamed
from opblame.verifier.graph import floats
from opblame.verifier.graph.onnx_graph import make_graph
from opblame.verifier.graph.structure import Graph, Node
from opblame.verifier.graph.weights import as_weight, weight_array
from opblame.verifier.numerics.compare import rms
from opblame.verifier.rewrites.quantising import products
from opblame.verifier.rewrites.whole_models import empty_model, whole_model

SCALED = ":scaled"
MARGIN = 8
"""Other inputs may give values this many times as large as the samples did."""
LIMIT = floats.largest(floats.HALVES["fp16"]) / MARGIN
LEAST_WEIGHT = 16 * floats.smallest_normal(floats.HALVES["fp16"])
"""The root mean square down to which weights may be scaled. Further down they lose digits, so the input is scaled."""


@dataclass
class Scaled:
    graph: Graph
    peaks: dict[str, float]
    factors: dict[str, int] = field(default_factory=dict)
    """By the name of each product that was scaled: what its result is multiplied by."""


def scaled(space: Workspace, graph: Graph, peaks: dict[str, float], chosen: set[Node]) -> Scaled:
    """The same graph, with those products scaled where they need it, and with no Cast from float32 to float32."""
    model, result = empty_model(graph), Scaled(graph, dict(peaks))
    names, weights = Names(whole_model(graph)), dict(graph.weights)
    nodes: list[onnx.NodeProto] = []
    idle: dict[str, str] = {}

    def times(name: str, factor: float, output: str) -> str:
        if name in weights:
            values = weight_array(weights[name], space.folder) * np.float32(factor)
            weights[output] = as_weight(output, tensors.store(space.folder, {"": np.asarray(values)})[""], space.folder)
        else:
            constant = names.fresh(f"{output}:factor")
            weights[constant] = numpy_helper.from_array(np.array(factor, np.float32), constant)
            nodes.append(helper.make_node("Mul", [name, constant], [output], names.fresh(f"{output}:Mul")))
        result.peaks[output] = result.peaks.get(name, 0) * factor
        return output

    scalable = chosen.intersection(products(graph))
    for node in graph.nodes:
        proto = renamed(node.proto, idle)
        proto.name = node.name
        if _is_idle(graph, node):
            idle[node.outputs[0]] = proto.input[0]
            continue
        powers = _powers(space, graph, node, peaks) if node in scalable else [0, 0]
        for at, power in enumerate([*powers, sum(powers)][: len(proto.input)]):
            if power and proto.input[at]:
                proto.input[at] = times(proto.input[at], 2.0**-power, names.fresh(f"{proto.input[at]}:scaled"))
        nodes.append(proto)
        if total := sum(powers):
            proto.name += SCALED  # Under its own name, a verification would expect the source's result of it.
            proto.output[0] = names.fresh(f"{node.outputs[0]}:scaled")
            result.peaks[proto.output[0]] = peaks.get(node.outputs[0], 0) / 2**total
            times(proto.output[0], 2**total, node.outputs[0])
            result.factors[node.name] = 2**total
    model.graph.node.extend(needed(nodes, graph.outputs))
    model.graph.initializer.extend(weights.values())
    model.graph.value_info.extend(
        helper.make_value_info(n, t) for n, t in graph.types.items() if n in graph.producer and n not in idle
    )
    result.graph = make_graph(model, space.write_model(model.SerializeToString()))
    return result


def _is_idle(graph: Graph, node: Node) -> bool:
    is_float32 = all(graph.dtype(name) == floats.FLOAT32 for name in (*node.inputs[:1], *node.outputs))
    return node.op in ("Cast", "CastLike") and is_float32 and node.outputs[0] not in graph.outputs


def _powers(space: Workspace, graph: Graph, node: Node, peaks: dict[str, float]) -> list[int]:
    """Of two, by which to divide each operand. Weights take what the result needs, since that costs no time."""
    powers = [_excess(peaks.get(node.operand(at), 0)) for at in (0, 1)]
    rest = max(0, *(_excess(peaks.get(name, 0)) - sum(powers) for name in (node.outputs[0], node.operand(2))))
    if rest and (weight := graph.weights.get(node.operand(1))):
        size = rms(weight_array(weight, space.folder).reshape(-1)) / 2 ** powers[1]
        taken = min(rest, max(0, math.floor(math.log2(max(size / LEAST_WEIGHT, 1)))))
        return [powers[0] + rest - taken, powers[1] + taken]
    return [powers[0] + rest, powers[1]]


def _excess(peak: float) -> int:
    return math.ceil(math.log2(peak / LIMIT)) if peak > LIMIT else 0
