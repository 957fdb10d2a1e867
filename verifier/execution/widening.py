"""Computes a half-precision op in float32 and rounds its result, which is the best that any kernel can do.

CPU runtimes lack most such kernels, or keep float32 from op to op and so hide an overflow.
"""

from collections.abc import Callable, Mapping

import onnx
from onnx import helper

from opblame.converters.onnx_nodes import subgraphs
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.extraction import Carving
from opblame.verifier.graph.structure import Node

Disturb = Callable[[str, str], str]
"""Takes a tensor's name in the carving and in the graph, and returns the name of what to use in its place."""


def widen(
    carving: Carving,
    proto: onnx.NodeProto,
    node: Node,
    originals: Mapping[str, str],
    before: Disturb | None = None,
    after: Disturb | None = None,
) -> None:
    """A `Rewrite`. `before` and `after` may change inputs and outputs while they are wide."""
    wide = _can_widen(carving, node)
    for position, name in enumerate(proto.input):
        dtype = carving.dtype(originals[name]) if name else None
        is_type_only = node.op == "CastLike" and position == 1
        if dtype is None or is_type_only or (floats.is_half(dtype) and not wide):
            continue
        value = carving.emit("Cast", [name], to=onnx.TensorProto.FLOAT) if floats.is_half(dtype) else name
        proto.input[position] = before(value, originals[name]) if before else value
    targets = list(proto.output)
    for position, name in enumerate(targets):
        if name and wide and (after or floats.is_half(carving.dtype(originals[name]))):
            proto.output[position] = f"{name}:wide"
    carving.model.graph.node.append(proto)
    for name, value in zip(targets, proto.output, strict=True):
        if name != value:
            dtype = carving.dtype(originals[name])
            if floats.is_half(dtype):
                assert dtype
                # Some ops, such as Cast, set their result's type themselves.
                value = carving.emit("Cast", [value], to=onnx.TensorProto.FLOAT) if after else value
                value = after(value, originals[name]) if after else value
                carving.emit("Cast", [value], name, to=helper.np_dtype_to_tensor_dtype(dtype))
            else:
                carving.emit("Identity", [after(value, originals[name]) if after else value], name)


def _can_widen(carving: Carving, node: Node) -> bool:
    """The types inside subgraphs, local functions and sequences are fixed, and unknown ones can't be restored."""
    return (
        not subgraphs(node.proto)
        and node.op not in ops.RANDOM
        and next(iter(list(carving.graph.inner_protos(node))[1:]), None) is None
        and all(carving.graph.is_tensor(name) and carving.dtype(name) for name in (*node.inputs, *node.outputs))
    )
