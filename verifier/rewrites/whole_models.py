"""A Graph as an ONNX model again, and at a later opset. Its large weights go on pointing into the workspace."""

from contextlib import suppress

import onnx
from onnx import helper, version_converter

from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.onnx_files import lift_constants
from opblame.verifier.graph.onnx_graph import make_graph
from opblame.verifier.graph.structure import Graph


def empty_model(graph: Graph) -> onnx.ModelProto:
    """With its inputs and outputs, and nothing between."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.shell)
    model.ir_version = max(model.ir_version, 4)
    model.graph.name = "opblame"
    model.graph.input.extend(helper.make_value_info(value.name, graph.types[value.name]) for value in graph.inputs)
    model.graph.output.extend(
        helper.make_value_info(name, graph.types.get(name, onnx.TypeProto())) for name in graph.outputs
    )
    return model


def whole_model(graph: Graph) -> onnx.ModelProto:
    model = empty_model(graph)
    model.graph.initializer.extend(graph.weights.values())
    for node in graph.nodes:
        model.graph.node.append(node.proto)
        model.graph.node[-1].name = node.name
    return model


def upgraded(space: Workspace, graph: Graph, opset: int) -> Graph:
    """As it is, where it is that recent or can't be converted."""
    if opset_of(graph) >= opset or graph.shell.functions:
        return graph
    with suppress(RuntimeError, version_converter.ConvertError):
        model = version_converter.convert_version(whole_model(graph), opset)
        model.ir_version = max(model.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
        lift_constants(model.graph)
        return make_graph(model, space.folder / "upgraded.onnx")
    return graph


def opset_of(graph: Graph) -> int:
    return max((entry.version for entry in graph.shell.opset_import if entry.domain in ("", "ai.onnx")), default=0)
