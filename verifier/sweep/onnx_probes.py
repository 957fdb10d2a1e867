"""Makes a model of one node of each ONNX probe."""

import ast

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from opblame.converters.process.tensors import dtype_named
from opblame.verifier.sweep.cases import OnnxCase
from opblame.verifier.sweep.probes import TYPES, Probe


def onnx_case(probe: Probe) -> OnnxCase | None:
    """None where ONNX does not allow the probe's types, as it does not allow most mixed ones."""
    call = ast.parse(probe.call, mode="eval").body
    assert isinstance(call, ast.Call)
    arrays = {operand.name: probe.array(operand) for operand in probe.operands}
    constants = {operand.name: arrays[operand.name] for operand in probe.operands if operand.constant}
    inputs = []
    for position, argument in enumerate(call.args):
        if isinstance(argument, ast.Name):
            inputs.append(argument.id)
        elif (value := ast.literal_eval(argument)) is None:
            inputs.append("")
        else:
            array = np.array(value)
            inputs.append(f"operand{position}")
            constants[inputs[-1]] = array.astype(arrays[inputs[0]].dtype) if array.dtype.kind == "f" else array
    outputs = [f"result{number}" for number in range(probe.results)]
    node = helper.make_node(probe.op, inputs, outputs, probe.op)
    node.attribute.extend(helper.make_attribute(str(each.arg), _attribute(each.value)) for each in call.keywords)
    graph = helper.make_graph([node], "probe", [], [helper.make_empty_tensor_value_info(name) for name in outputs])
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    for operand in (operand for operand in probe.operands if not operand.constant):
        array = arrays[operand.name]
        dims = ["n" if axis in probe.dynamic_axes(operand) else size for axis, size in enumerate(array.shape)]
        graph.input.append(
            helper.make_tensor_value_info(operand.name, helper.np_dtype_to_tensor_dtype(array.dtype), dims)
        )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", probe.opset)])
    model.ir_version = max(model.ir_version, 4)  # Before that, every weight had to be an input too.
    if why_invalid(model):
        return None
    feeds = {value.name: arrays[value.name] for value in graph.input}
    return OnnxCase(probe.label, shape_inference.infer_shapes(model), feeds)


def why_invalid(model: onnx.ModelProto) -> str:
    """Declared shapes are left out: before opset 22, runtimes and shape inference differ on those of pooling."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    for value in bare.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    try:
        shape_inference.infer_shapes(bare, check_type=True, strict_mode=True)
    except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        return " ".join(str(error).split())
    return ""


def _attribute(value: ast.expr) -> object:
    if isinstance(value, ast.Name):
        return helper.np_dtype_to_tensor_dtype(dtype_named(TYPES[value.id]))
    return ast.literal_eval(value)
