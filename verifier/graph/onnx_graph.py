"""Makes a Graph of an ONNX model."""

from collections import Counter
from contextlib import suppress
from dataclasses import fields, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import onnx
from onnx import helper, shape_inference

from opblame.converters.onnx_nodes import reads
from opblame.verifier.graph import limits
from opblame.verifier.graph.bodies import inner_models
from opblame.verifier.graph.defaults import Choose, take_defaults
from opblame.verifier.graph.expansion import check_expansion
from opblame.verifier.graph.onnx_files import OnOpened, open_model, write_mapped
from opblame.verifier.graph.structure import Axis, Body, Graph, Input, Node
from opblame.verifier.graph.value_types import unwrap
from opblame.verifier.schema.errors import InputError


def load_graph(path: Path, folder: Path, choose: Choose | None = None, on_opened: OnOpened | None = None) -> Graph:
    model, file = open_model(path, folder, on_opened)
    mapped = write_mapped(model, folder)
    defaults = take_defaults(model, folder, lambda value: _input(value, path), choose) if choose else {}
    graph = make_graph(model, file.absolute())
    graph.mapped = mapped
    graph.inputs = [replace(each, default=defaults.get(each.name)) for each in graph.inputs]
    return graph


def make_graph(model: onnx.ModelProto, path: Path) -> Graph:
    if model.functions:
        check_expansion(model, path.name)
    graph = _flat_graph(model, path, [_input(value, path) for value in _fed(model.graph)])
    graph.path = path
    for name, declared in graph.types.items():
        if dtype := graph.dtype(name):
            dims = [max(dim.dim_value, 1) for dim in declared.tensor_type.shape.dim]
            limits.check_tensor(f"The tensor {name} of {path.name}", dims, dtype.itemsize)
    _add_bodies(graph, path)
    return graph


def _flat_graph(model: onnx.ModelProto, path: Path, inputs: list[Input]) -> Graph:
    weights = {weight.name: weight for weight in model.graph.initializer}
    outputs = list(dict.fromkeys(value.name for value in model.graph.output))
    nodes = _sorted(_nodes(model.graph), {*weights, *(value.name for value in model.graph.input)}, outputs, path)
    shell = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    graph = Graph(nodes, inputs, outputs, weights, shell)
    graph.declared = {value.name: value.type for value in [*model.graph.value_info, *model.graph.output]}
    graph.types = _infer_types(graph, model.graph)
    return graph


def _add_bodies(graph: Graph, path: Path) -> None:
    for node in graph.nodes:
        for name, model, passed in inner_models(graph, node):
            fed = _fed(model.graph)
            flat = _flat_graph(model, path, [_input(value, path) for value in fed if _holds_tensors(value)])
            formals = [value.name for value in fed if value.name not in passed]
            parts = {part.name: getattr(flat, part.name) for part in fields(flat)}
            body = Body(**parts, name=name, holder=node, outer=graph, formals=formals, passed=passed)
            for inner in body.nodes:
                inner.body = body
            node.bodies.append(body)
            _add_bodies(body, path)


def _fed(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    weights = {weight.name for weight in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def _holds_tensors(value: onnx.ValueInfoProto) -> bool:
    return unwrap(value.type)[2].tensor_type.elem_type in helper.get_all_tensor_dtypes()


def _nodes(graph: onnx.GraphProto) -> list[Node]:
    """A node with no name, or one that it shares, is named by its position in the file."""
    uses = Counter(proto.name for proto in graph.node)
    nodes: list[Node] = []
    for position, proto in enumerate(graph.node):
        if proto.op_type:
            name = proto.name if proto.name and uses[proto.name] == 1 else f"{proto.name or proto.op_type}#{position}"
            outputs = tuple(name for name in proto.output if name)
            key = proto.name or f"#{position}"
            nodes.append(Node(name, proto.op_type, tuple(reads(proto)), outputs, len(nodes), proto, key))
            nodes[-1].condition = nodes[-1].operand(0) if proto.op_type == "If" else ""
    return nodes


def _sorted(nodes: list[Node], given: set[str], outputs: list[str], path: Path) -> list[Node]:
    def invalid(problem: str) -> InputError:
        return InputError(f"{path.name} is not a valid ONNX model: {problem}. Export it again.")

    producer: dict[str, Node] = {}
    for node in nodes:
        for name in node.outputs:
            if name in given or producer.setdefault(name, node) is not node:
                raise invalid(f"the tensor {name} is defined twice")
    for name in [*outputs, *(name for node in nodes for name in node.inputs)]:
        if name not in given and name not in producer:
            raise invalid(f"nothing makes the tensor {name}")
    before = {node: [producer[name] for name in node.inputs if name in producer] for node in nodes}
    if any(other.index >= node.index for node in nodes for other in before[node]):
        try:
            nodes = list(TopologicalSorter(before).static_order())
        except CycleError:
            raise invalid("its nodes form a cycle") from None
        for index, node in enumerate(nodes):
            node.index = index
    return nodes


def _input(value: onnx.ValueInfoProto, path: Path) -> Input:
    if not _holds_tensors(value):
        raise InputError(
            f"The input {value.name} of {path.name} is sparse, opaque or of no declared type. "
            "opblame feeds tensors, and sequences, maps and optionals of them."
        )
    wrappers, key_type, inner = unwrap(value.type)
    declared = inner.tensor_type
    dims = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else Axis(_symbol(dim.dim_param, axis))
        for axis, dim in enumerate(declared.shape.dim)
    )
    dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
    if wrappers[-1:] == ("map",):  # Its values are scalars, whatever shape the converter gives them.
        return Input(value.name, dtype, (), wrappers, key_type == onnx.TensorProto.STRING)
    return Input(value.name, dtype, dims if declared.HasField("shape") else None, wrappers)


def _symbol(name: str, axis: int) -> str:
    return name if name not in ("", "?", "-1", "None") else f"?{axis}"


def _infer_types(graph: Graph, original: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    model = onnx.ModelProto()
    model.CopyFrom(graph.shell)
    model.ir_version = max(model.ir_version, 4)
    model.graph.node.extend(node.proto for node in graph.nodes)
    model.graph.initializer.extend(graph.weights.values())
    model.graph.input.extend(value for value in original.input if value.name not in graph.weights)
    # Declared shapes are often stale after an edit, so only declared element types are taken over.
    for value in [*original.value_info, *original.output]:
        if value.name in graph.producer:
            model.graph.value_info.append(value)
            if value.type.HasField("tensor_type"):
                model.graph.value_info[-1].type.tensor_type.ClearField("shape")
    with suppress(shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        model = shape_inference.infer_shapes(model, data_prop=True)
    types = {value.name: value.type for value in [*model.graph.value_info, *model.graph.input]}
    return types | {name: helper.make_tensor_type_proto(w.data_type, w.dims) for name, w in graph.weights.items()}
