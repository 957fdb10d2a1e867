"""Quantises a float32 graph to int8, with ONNX Runtime's quantiser."""

import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper

from opblame.converters.integer_products import WEIGHT_OPERANDS
from opblame.converters.onnx_nodes import reads
from opblame.converters.ort_quantiser import QuantiserCommands, Style
from opblame.converters.process import tensors
from opblame.converters.process.parent import CrashError
from opblame.converters.process.tensors import Values
from opblame.verifier.execution.deployment import Deployment
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import floats
from opblame.verifier.graph.onnx_files import read_model
from opblame.verifier.graph.onnx_graph import make_graph
from opblame.verifier.graph.structure import Graph, Node, with_inner
from opblame.verifier.graph.weights import as_weight, weight_array
from opblame.verifier.rewrites.whole_models import upgraded, whole_model
from opblame.verifier.schema.reasons import Remedy

SYMMETRIC: Style = {"form": "symmetric", "activations": "QInt8", "weights": "QInt8"}
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
PER_CHANNEL_OPSET = 13
CALIBRATION_SAMPLES = 256
SECONDS_EACH = 60
"""For each sample, and for each 100 MB of weights."""


class QuantiserError(Exception):
    """The message is the quantiser's."""


def products(graph: Graph) -> list[Node]:
    """The nodes that int8 makes faster. The quantiser does not look into bodies."""
    return [
        node
        for node in graph.nodes
        if node.op in PRODUCTS and node in graph.live and not graph.static.issuperset(node.outputs)
        if graph.dtype(node.inputs[0]) == floats.FLOAT32
    ]


@dataclass(frozen=True)
class Quantise:
    nodes: Collection[Node]
    samples: Sequence[Values]
    """To calibrate on."""
    style: Style = field(default_factory=SYMMETRIC.copy)

    def apply(self, space: Workspace, deployment: Deployment) -> Deployment:
        """Raises QuantiserError."""
        graph = deployment.graph
        model, names = whole_model(upgraded(space, graph, PER_CHANNEL_OPSET)), [node.name for node in self.nodes]
        copies = _set_operands_apart(model.graph, set(names)) if self.style["form"] == "symmetric" else {}
        source = space.write_model(model.SerializeToString())
        name = f"quantiser-{uuid.uuid4().hex}"
        child, output = space.child("opblame.converters.ort_quantiser", name, False), space.folder / f"{name}.onnx"
        try:
            failure = child.ask(
                QuantiserCommands, SECONDS_EACH * (len(self.samples) + graph.weight_bytes / 1e8)
            ).quantise(
                model=str(source),
                output=str(output),
                samples=list(map(tensors.to_json, self.samples)),
                nodes=names,
                style=self.style,
            )
        except CrashError as error:
            failure = f"it {error}"
        child.close()
        if failure:
            raise QuantiserError(failure)
        model = read_model(output, space.folder)
        nodes = [node for node in model.graph.node if node.op_type and node.output[0] not in copies]
        for node in nodes:
            node.input[:] = [copies.get(name, name) for name in node.input]
        model.graph.ClearField("node")
        model.graph.node.extend(nodes)
        model.graph.ClearField("value_info")
        derived = make_graph(model, space.write_model(model.SerializeToString()))
        inner = {node.op for node in with_inner(graph.nodes) if node.body and node.op in PRODUCTS}
        notes = [f"These ops stay in float32 inside bodies and functions: {', '.join(sorted(inner))}."] if inner else []
        return Deployment(derived, deployment.settings, deployment, _origins(graph, derived), tuple(notes))


def _set_operands_apart(graph: onnx.GraphProto, products: Collection[str]) -> dict[str, str]:
    """Gives each product copies of its own, since the quantiser rounds a tensor for all that read it.

    Returns what each copy of an activation is of.
    """
    weights, copies, nodes = {weight.name: weight for weight in graph.initializer}, {}, []
    for node in graph.node:
        for at, name in enumerate(node.input[:2]) if node.name in products else ():
            own = node.input[at] = f"{node.name}:{at}"
            if name in weights:
                graph.initializer.append(weights[name])
                graph.initializer[-1].name = own
            else:
                nodes.append(helper.make_node("Identity", [name], [own], own))
                copies[own] = name
        nodes.append(node)
    read = {name for node in nodes for name in reads(node)} | {value.name for value in graph.output}
    kept = [weight for weight in graph.initializer if weight.name in read]
    for part, items in (("node", nodes), ("initializer", kept)):
        graph.ClearField(part)
        getattr(graph, part).extend(items)
    return copies


def _origins(source: Graph, derived: Graph) -> dict[Node, tuple[Node, ...]]:
    """A node that was added stands for the one that reads it."""
    by_path: dict[str, tuple[Node, ...]] = {node.path: (node,) for node in with_inner(source.nodes)}
    origins = {node: by_path[node.path] for node in with_inner(derived.nodes) if node.path in by_path}
    for node in reversed(derived.nodes):
        readers = (origins[each] for name in node.outputs for each in derived.consumers[name] if each in origins)
        origins.setdefault(node, next(readers, ()))
    return {node: sources for node, sources in origins.items() if sources}


def unsigned(space: Workspace, graph: Graph) -> Graph | None:
    """With 128 added to the int8 weights of its products, and to their zero points. None where it has no such."""
    model, changed = whole_model(graph), dict[str, onnx.TensorProto]()
    for node, proto in zip(graph.nodes, model.graph.node, strict=True):
        codes, zero = WEIGHT_OPERANDS.get(node.op, (0, 0))
        if (
            zero
            and graph.dtype(node.operand(codes)) == np.int8
            and graph.weights.keys() >= set(map(node.operand, (codes, zero)))
        ):
            for at in (codes, zero):
                values = weight_array(graph.weights[proto.input[at]], space.folder).view(np.uint8) ^ np.uint8(128)
                name = proto.input[at] = f"{proto.input[at]}:unsigned"
                changed[name] = as_weight(name, tensors.store(space.folder, {"": np.asarray(values)})[""], space.folder)
    read = {*graph.outputs, *(name for node in model.graph.node for name in reads(node))}
    model.graph.ClearField("initializer")
    model.graph.initializer.extend(weight for name, weight in (graph.weights | changed).items() if name in read)
    return make_graph(model, space.write_model(model.SerializeToString())) if changed else None


@dataclass(frozen=True)
class ExactProducts:
    """Has ONNX Runtime multiply by uint8 weights, where int8 ones could saturate."""

    entry: tuple[str, str] = ("session.x64quantprecision", "1")

    @property
    def remedy(self) -> Remedy:
        return Remedy(action="session_option", values=self.entry)

    def apply(self, space: Workspace, deployment: Deployment) -> Deployment:
        return Deployment(deployment.graph, replace(deployment.settings, config=(self.entry,)), deployment)
