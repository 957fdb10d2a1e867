"""Tells when a node has run past a limit that no declared shape gave away, and words that."""

from collections.abc import Mapping
from contextlib import suppress

import onnx
from onnx import helper, numpy_helper, shape_inference

from opblame.converters.process.runtime import Failure, Outcome
from opblame.converters.process.tensors import Tensor
from opblame.verifier.execution.runner import Runner
from opblame.verifier.graph import limits
from opblame.verifier.graph.structure import Graph, Node, Piece
from opblame.verifier.graph.weights import INLINE_BYTES


def check_sizes(graph: Graph, values: Mapping[str, Tensor]) -> None:
    """Of tensors that have been computed."""
    for name, tensor in values.items():
        if maker := graph.producer.get(name):
            limits.check_tensor(_about(name, maker), tensor.shape, tensor.dtype.itemsize)


def check_failure(runner: Runner, piece: Piece, values: Mapping[str, Tensor], outcome: Outcome) -> None:
    """Raises LimitError if a piece of one node gave no result since it is too large."""
    node = piece.nodes[-1]
    if isinstance(outcome, Failure) and not outcome.built:
        return
    for name, declared in _inferred(runner, piece, values).items():
        if name in node.outputs and declared.elem_type:
            item_bytes = helper.tensor_dtype_to_np_dtype(declared.elem_type).itemsize
            limits.check_tensor(_about(name, node), [dim.dim_value for dim in declared.shape.dim], item_bytes)
    if not isinstance(outcome, Failure) and outcome.outgrown:
        raise limits.outgrown(f"{node.op} at {node.path}")


def _about(name: str, maker: Node) -> str:
    return f"On these inputs, the tensor {name}, from {maker.op} at {maker.path},"


def _inferred(runner: Runner, piece: Piece, values: Mapping[str, Tensor]) -> dict[str, onnx.TypeProto.Tensor]:
    """From the shapes of its inputs, and from the values of those that may be sizes."""
    graph, model = runner.graph, onnx.ModelProto()
    model.CopyFrom(graph.shell)
    model.ir_version = max(model.ir_version, 4)
    model.graph.node.extend(node.proto for node in piece.nodes)
    for name in piece.inputs:
        if name in graph.weights:
            model.graph.initializer.append(graph.weights[name])
        elif (tensor := values[name]).layout or tensor.dtype.kind == "U":
            return {}
        elif tensor.nbytes <= INLINE_BYTES:
            model.graph.initializer.append(numpy_helper.from_array(tensor.array(), name))
        else:
            number = helper.np_dtype_to_tensor_dtype(tensor.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, number, tensor.shape))
    with suppress(shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        model = shape_inference.infer_shapes(model, data_prop=True)
    return {value.name: value.type.tensor_type for value in model.graph.value_info}
