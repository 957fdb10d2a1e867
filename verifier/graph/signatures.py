"""Describes a node by its operands and attributes. Fingerprints are made of this text, so its form must stay."""

from collections.abc import Mapping

import onnx
from onnx import helper

from opblame.converters.process.tensors import Tensor, type_name
from opblame.verifier.graph.structure import Graph, Node

ATTRIBUTE_CHARACTERS = 40


def signature(graph: Graph, node: Node, values: Mapping[str, Tensor]) -> str:
    """Inside a body it is made of the declared types, so that it does not depend on which inputs take that."""
    graph = node.body or graph

    def operand(name: str) -> str:
        if weight := graph.weights.get(name):
            dtype = type_name(helper.tensor_dtype_to_np_dtype(weight.data_type))
            return f"const {dtype}[{','.join(map(str, weight.dims))}]"
        return _declared(graph, name) if node.body else values[name].describe() if name in values else "?"

    attributes = []
    for attribute in node.proto.attribute:
        if attribute.type not in (onnx.AttributeProto.GRAPH, onnx.AttributeProto.TENSOR) and attribute.type:
            value = helper.get_attribute_value(attribute)
            text = (
                value.decode(errors="replace")
                if isinstance(value, bytes)
                else f"{value:g}"
                if isinstance(value, float)
                else str(value)
            )
            attributes.append(f"{attribute.name}={text[:ATTRIBUTE_CHARACTERS]}")
    operands = ", ".join(operand(name) for name in node.proto.input or node.inputs if name)
    return " ".join([f"({operands})", *attributes])


def _declared(graph: Graph, name: str) -> str:
    if not (dtype := graph.dtype(name)):
        return "?"
    tensor = graph.types[name].tensor_type
    dims = ",".join(str(dim.dim_value) if dim.HasField("dim_value") else "?" for dim in tensor.shape.dim)
    return f"{type_name(dtype)}[{dims}]" if tensor.HasField("shape") else type_name(dtype)
