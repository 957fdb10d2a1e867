"""How many nodes a model has once its local functions are inlined. It is worked out without inlining them."""

from collections import Counter
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

import onnx

from opblame.converters.onnx_nodes import nested
from opblame.verifier.graph import limits
from opblame.verifier.schema.errors import InputError

Callee = tuple[str, str, str]
Size = Counter[str]
"""Under NODES, a number of nodes. Under the name of a function's attribute, how often the graph in that is used."""

NODES = ""
DEEPEST_CALLS = 100
"""Runtimes, and we, inline by recursion."""


def callee(proto: onnx.NodeProto) -> Callee:
    return proto.domain, proto.op_type, proto.overload


def check_expansion(model: onnx.ModelProto, file: str) -> None:
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    calls = {key: functions.keys() & _callees(function) for key, function in functions.items()}
    try:
        order = list(TopologicalSorter(calls).static_order())
    except CycleError as error:
        raise InputError(
            f"The function {error.args[1][0][1]} of {file} calls itself, which ONNX forbids: "
            "it would expand past any OPBLAME_MAX_NODES. Export the model again, with a Loop in its place."
        ) from None
    sizes: dict[Callee, Size] = {}
    depths: dict[Callee, int] = {}

    def size_of(nodes: Iterable[onnx.NodeProto]) -> Size:
        size = Size()
        for node in nodes:
            size[NODES] += 1
            function, inner = functions.get(callee(node)), sizes.get(callee(node), Size())
            size[NODES] += inner[NODES]
            given = {each.name: each for each in (*(function.attribute_proto if function else ()), *node.attribute)}
            for name, attribute in given.items():
                if attribute.type == onnx.AttributeProto.GRAPH:
                    own = Size([attribute.ref_attr_name]) if attribute.ref_attr_name else size_of(attribute.g.node)
                    size.update({key: count * max(inner[name], 1) for key, count in own.items()})
        return size

    for key in order:
        depths[key] = 1 + max((depths[other] for other in calls[key]), default=0)
        if depths[key] > DEEPEST_CALLS:
            raise InputError(f"The functions of {file} call each other over {DEEPEST_CALLS} deep. Inline them first.")
        sizes[key] = size_of(functions[key].node)
    limits.check_nodes(f"With its functions expanded, {file}", size_of(model.graph.node)[NODES])


def _callees(function: onnx.FunctionProto) -> set[Callee]:
    nodes = [*function.node, *(node for default in function.attribute_proto for node in default.g.node)]
    return {callee(inner) for node in nodes for inner in nested(node)}
