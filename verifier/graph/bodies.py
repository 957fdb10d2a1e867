"""Makes a model of each graph inside a node: a branch, the body of a loop, or a local function as it is called."""

from collections.abc import Iterable, Iterator, Mapping

import onnx
from onnx import helper

from opblame.converters.onnx_nodes import nested, reads
from opblame.verifier.graph.expansion import callee
from opblame.verifier.graph.onnx_files import lift_constants
from opblame.verifier.graph.structure import Graph, Node

FUNCTION = "function"


def inner_models(graph: Graph, node: Node) -> Iterator[tuple[str, onnx.ModelProto, dict[str, str]]]:
    """Each with its name, and with its inputs that are tensors of `graph`, by their names there."""
    for attribute in node.proto.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            captured = reads(onnx.NodeProto(attribute=[attribute]))
            passed = dict(zip(captured, captured, strict=True))
            yield attribute.name, _standing_alone(graph, node, attribute.g, passed), passed
    if function := graph.functions.get(callee(node.proto)):
        passed = {name: given for name, given in zip(function.input, node.proto.input, strict=False) if given}
        model = _standing_alone(graph, node, _called(function, node, passed), passed)
        known = {entry.domain for entry in model.opset_import}
        model.opset_import.extend(entry for entry in function.opset_import if entry.domain not in known)
        yield FUNCTION, model, passed


def _called(function: onnx.FunctionProto, call: Node, passed: Mapping[str, str]) -> onnx.GraphProto:
    """The function with the call's attributes, and without the inputs and outputs that it leaves out."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.proto.attribute)}
    omitted = set(function.input) - passed.keys()
    body = onnx.GraphProto(node=function.node, value_info=function.value_info)
    for name, used in zip(function.output, call.proto.output, strict=False):
        if used:
            body.output.add(name=name)
    for proto in [inner for node in body.node for inner in nested(node)]:
        proto.input[:] = ["" if name in omitted else name for name in proto.input]
        for attribute in [attribute for attribute in proto.attribute if attribute.ref_attr_name]:
            if value := given.get(attribute.ref_attr_name):
                name = attribute.name
                attribute.CopyFrom(value)
                attribute.name = name
            else:
                proto.attribute.remove(attribute)
    return body


def _standing_alone(outer: Graph, holder: Node, body: onnx.GraphProto, passed: Mapping[str, str]) -> onnx.ModelProto:
    model = onnx.ModelProto(ir_version=outer.shell.ir_version, opset_import=outer.shell.opset_import)
    model.functions.extend(functions_called(outer, body.node))
    graph = model.graph
    graph.CopyFrom(body)
    lift_constants(graph)
    for name, given in passed.items():
        if given in outer.weights:
            graph.initializer.append(outer.weights[given])
            graph.initializer[-1].name = name
        else:
            graph.input.append(helper.make_value_info(name, outer.types.get(given, onnx.TypeProto())))
    # Every output gets a node of its own, so that one which is a constant or an input can be compared too.
    made = {name for node in graph.node for name in node.output}
    for position, output in enumerate(graph.output):
        if output.name in made:
            made.remove(output.name)
        else:
            result = f"opblame:output{position}:{len(holder.holders)}"
            graph.node.append(helper.make_node("Identity", [output.name], [result], output.name))
            output.name = graph.node[-1].output[0]
    return model


def functions_called(graph: Graph, nodes: Iterable[onnx.NodeProto]) -> list[onnx.FunctionProto]:
    """A model may have hundreds, and a body for each call."""
    pending = list(nodes)
    called: set[tuple[str, str, str]] = set()
    while pending:
        for key in {callee(proto) for proto in nested(pending.pop())}.intersection(graph.functions) - called:
            called.add(key)
            pending += graph.functions[key].node
    return [function for key, function in graph.functions.items() if key in called]
