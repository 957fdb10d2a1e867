"""Computes a half-precision op in float32 and rounds its result, which is the best that any kernel can do.

CPU runtimes lack most such kernels, or keep float32 from op to op and so hide an overflow.
"""

from collections.abc import Callable, Container, Mapping

import onnx
from onnx import helper

from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.extraction import Extraction
from opblame.verifier.graph.structure import Node

Disturb = Callable[[str, str], str]
"""Takes a tensor's name in the extraction and in the graph, and returns the name of what to use in its place."""


def widen(
    extraction: Extraction,
    proto: onnx.NodeProto,
    node: Node,
    originals: Mapping[str, str],
    before: Disturb | None = None,
    after: Disturb | None = None,
) -> None:
    """An `Adapter`. `before` and `after` may change inputs and outputs while they are wide."""
    wide = _can_widen(extraction, node)
    for position, name in enumerate(proto.input):
        dtype = extraction.dtype(originals[name]) if name else None
        is_type_only = node.op == "CastLike" and position == 1
        if dtype is None or is_type_only or (floats.is_half(dtype) and not wide):
            continue
        value = extraction.emit("Cast", [name], to=onnx.TensorProto.FLOAT) if floats.is_half(dtype) else name
        proto.input[position] = before(value, originals[name]) if before else value
    targets = list(proto.output)
    for position, name in enumerate(targets):
        if name and wide and (after or floats.is_half(extraction.dtype(originals[name]))):
            proto.output[position] = f"{name}:wide"
    extraction.model.graph.node.append(proto)
    for name, value in zip(targets, proto.output, strict=True):
        if name != value:
            dtype = extraction.dtype(originals[name])
            if floats.is_half(dtype):
                assert dtype
                # Some ops, such as Cast, set their result's type themselves.
                value = extraction.emit("Cast", [value], to=onnx.TensorProto.FLOAT) if after else value
                value = after(value, originals[name]) if after else value
                extraction.emit("Cast", [value], name, to=helper.np_dtype_to_tensor_dtype(dtype))
            else:
                extraction.emit("Identity", [after(value, originals[name]) if after else value], name)


def _can_widen(extraction: Extraction, node: Node) -> bool:
    """The types inside sequences are fixed, and unknown ones can't be restored."""
    names = (*node.inputs, *node.outputs)
    return node.op not in ops.RANDOM and all(extraction.graph.is_tensor(n) and extraction.dtype(n) for n in names)


def unrounded(
    ends: Container[str], extraction: Extraction, proto: onnx.NodeProto, node: Node, originals: Mapping[str, str]
) -> None:
    """With `ends` bound, an `Adapter` that keeps float32 from op to op, and rounds only those tensors."""
    halves = {name for name in proto.output if name and floats.is_half(extraction.dtype(originals[name]))}
    for position, name in enumerate(proto.input):
        if name and floats.is_half(extraction.dtype(originals[name])):
            proto.input[position] = extraction.emit("Cast", [name], to=onnx.TensorProto.FLOAT)
    if node.op == "Cast" and halves:
        next(attribute for attribute in proto.attribute if attribute.name == "to").i = onnx.TensorProto.FLOAT
    rounded = {
        name: dtype for name in halves if originals[name] in ends and (dtype := extraction.dtype(originals[name]))
    }
    proto.output[:] = [f"{name}:wide" if name in rounded else name for name in proto.output]
    extraction.model.graph.node.append(proto)
    for name, dtype in rounded.items():
        extraction.emit("Cast", [f"{name}:wide"], name, to=helper.np_dtype_to_tensor_dtype(dtype))
