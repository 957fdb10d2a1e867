"""Inlines a model's local functions.

onnx.reference fails on a default attribute, and on a call of a function that is listed later. ONNX's inliner drops
default attributes, so they are first written out at each call.
"""

import onnx
import onnx.inliner

from ..onnx_nodes import nested


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    explicit = onnx.ModelProto()
    explicit.CopyFrom(model)
    defaults = {(each.domain, each.name, each.overload): each.attribute_proto for each in explicit.functions}
    for nodes in (explicit.graph.node, *(function.node for function in explicit.functions)):
        for call in (inner for node in nodes for inner in nested(node)):
            given = {attribute.name for attribute in call.attribute}
            unstated = defaults.get((call.domain, call.op_type, call.overload), ())
            call.attribute.extend(attribute for attribute in unstated if attribute.name not in given)
    return onnx.inliner.inline_local_functions(explicit)
