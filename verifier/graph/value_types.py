"""The types of ONNX values that may hold tensors in sequences, maps and optionals."""

from typing import Literal

import onnx
from onnx import helper

from opblame.converters.containers import Layout

Wrapper = Literal["sequence", "optional", "map"]


def unwrap(declared: onnx.TypeProto) -> tuple[tuple[Wrapper, ...], int, onnx.TypeProto]:
    """What lies around the tensors, outermost first; the element type of a map's keys; and the tensors' own type."""
    wrappers: list[Wrapper] = []
    key_type = 0
    while True:
        match declared.WhichOneof("value"):
            case "sequence_type":
                wrappers.append("sequence")
                declared = declared.sequence_type.elem_type
            case "optional_type":
                wrappers.append("optional")
                declared = declared.optional_type.elem_type
            case "map_type":
                wrappers.append("map")
                key_type, declared = declared.map_type.key_type, declared.map_type.value_type
            case _:
                return tuple(wrappers), key_type, declared


def without_shapes(declared: onnx.TypeProto) -> onnx.TypeProto:
    copy = onnx.TypeProto()
    copy.CopyFrom(declared)
    if (inner := unwrap(copy)[2]).HasField("tensor_type"):
        inner.tensor_type.ClearField("shape")
    return copy


def type_of(layout: Layout, element: int) -> onnx.TypeProto:
    """For a value whose type neither the file nor shape inference gives."""
    if layout.kind == "tensor":
        return helper.make_tensor_type_proto(element, None)
    inner = type_of(layout.items[0] if layout.items else Layout("tensor"), element)
    if layout.kind == "map":
        has_text_keys = any(isinstance(key, str) for key in layout.keys)
        return helper.make_map_type_proto(onnx.TensorProto.STRING if has_text_keys else onnx.TensorProto.INT64, inner)
    wrap = helper.make_sequence_type_proto if layout.kind == "sequence" else helper.make_optional_type_proto
    return wrap(inner)
