"""Computes a half-precision op in float32 and rounds its result, which is the best that any kernel can do.

CPU runtimes lack most such kernels, or keep float32 from op to op and so hide an overflow.
"""

from collections.abc import Callable, Mapping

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
