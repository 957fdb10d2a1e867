"""Finds the nodes that work in float64. The parser makes them float32 without a word, so only the model can tell."""

from pathlib import Path
from typing import Any

from . import source

NARROWED = "The parser silently changes float64 to float32, so this op keeps about 7 digits and overflows at 3.4e38."

_DOUBLE = 11  # In ONNX's TensorProto.DataType.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype")
_NO_ARITHMETIC = ("Constant", "Shape", "Size")


def warnings(path: Path) -> list[tuple[str, str]]:
    """A warning on each node of the main graph that reads, writes or holds a float64 tensor."""
    try:
        import onnx
    except ImportError:
        return [("", "Changes of float64 to float32 were not looked for, because onnx is not installed.")]
    model = source.load(path)
    holders = _holders(model.functions)
    if not _has_float64(model.graph, holders):
        return []
    graph = onnx.shape_inference.infer_shapes(model).graph
    wide = _float64_names(graph)
    return [
        (node.name, NARROWED)
        for node in graph.node
        if node.op_type not in _NO_ARITHMETIC
        and (_makes_float64(node, holders) or wide & {*source.reads(node), *node.output})
    ]


def _holders(functions: Any) -> set[tuple[str, str]]:
    """The functions that make a float64 tensor, or call one that does, by domain and name."""
    holders: set[tuple[str, str]] = set()
    while True:
        found = {(f.domain, f.name) for f in functions if any(_makes_float64(node, holders) for node in f.node)}
        if found == holders:
            return holders
        holders = found


def _float64_names(graph: Any) -> set[str]:
    values = (*graph.input, *graph.value_info, *graph.output)
    return {value.name for value in values if value.type.tensor_type.elem_type == _DOUBLE} | {
        tensor.name for tensor in graph.initializer if tensor.data_type == _DOUBLE
    }


def _has_float64(graph: Any, holders: set[tuple[str, str]]) -> bool:
    return bool(_float64_names(graph)) or any(_makes_float64(node, holders) for node in graph.node)


def _makes_float64(node: Any, holders: set[tuple[str, str]]) -> bool:
    return (node.domain, node.op_type) in holders or any(
        (attribute.name in _TYPE_ATTRIBUTES and attribute.i == _DOUBLE)
        or attribute.t.data_type == _DOUBLE
        or (attribute.HasField("g") and _has_float64(attribute.g, holders))
        for attribute in node.attribute
    )
