"""Plants faults in a copy of an ONNX model, each after a mistake that converters make."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opblame.converters.backend import Array

Edit = Callable[[], None]
SWAPS = {"Add": "Sub", "Relu": "LeakyRelu", "Erf": "Tanh", "Tanh": "Erf", "Gelu": "Softplus", "Sub": "Add"}


class Planter:
    """Each kind of fault is a method that returns the edit for a node, or None where the kind does not fit."""

    def __init__(self, model: onnx.ModelProto, random: np.random.Generator) -> None:
        self.model, self.random = model, random
        self.nodes = {prefix + node.name: node for prefix, graph in graphs(model.graph) for node in graph.node}
        """By their paths."""
        self.constants = {weight.name: weight for _, graph in graphs(model.graph) for weight in graph.initializer}
        self.constants |= {n.output[0]: n.attribute[0].t for n in self.nodes.values() if n.op_type == "Constant"}
        inferred = onnx.shape_inference.infer_shapes(_without_weights(model)).graph
        values = [value for _, graph in graphs(inferred) for value in (*graph.value_info, *graph.output)]
        self.floats = {value.name: value.type.tensor_type for value in values if value.type.tensor_type.elem_type == 1}
        self.kinds: dict[str, Callable[[onnx.NodeProto], Edit | None]] = {
            "softmax axis": self.softmax_axis,
            "epsilon": self.epsilon,
            "scalar off by 2%": self.scalar,
            "one weight column off by 2%": self.column,
            "weight transposed": self.transposed,
            "weight rounded to fp16": self.rounded,
            "bias dropped": self.bias_dropped,
            "wrong op": self.wrong_op,
            "operands swapped": self.operands_swapped,
            "padding shifted": self.padding,
        }

    def plant(self, count: int) -> dict[str, str]:
        """Returns the kind of fault at the path of each node that got one."""
        planted: dict[str, str] = {}
        paths = [p for p, node in self.nodes.items() if node.output[0] in self.floats and not self._is_constant(node)]
        while len(planted) < count:
            kind = str(self.random.choice(list(self.kinds)))
            for at in self.random.permutation(len(paths)):
                if paths[at] not in planted and (edit := self.kinds[kind](self.nodes[paths[at]])):
                    edit()
                    planted[paths[at]] = kind
                    break
        return planted

    def softmax_axis(self, node: onnx.NodeProto) -> Edit | None:
        declared = self.floats[node.output[0]]
        axis = len(declared.shape.dim) - 2 if declared.HasField("shape") else -2
        return (lambda: set_attribute(node, "axis", axis)) if node.op_type == "Softmax" and axis != -1 else None

    def epsilon(self, node: onnx.NodeProto) -> Edit | None:
        if node.op_type == "LayerNormalization":
            return lambda: set_attribute(node, "epsilon", 1e-3)
        value = self._constant(node, ("Add",), lambda dims: not dims)
        return (lambda: self.replace(node, np.float32(1e-5))) if value is not None and 0 < value < 1e-8 else None

    def scalar(self, node: onnx.NodeProto) -> Edit | None:
        value = self._constant(node, ("Mul", "Div"), lambda dims: not dims)
        return (
            (lambda: self.replace(node, value * np.float32(1.02)))
            if value is not None and 0 < abs(value) < 1e3
            else None
        )

    def column(self, node: onnx.NodeProto) -> Edit | None:
        if (weight := self._constant(node, ("MatMul", "Gemm", "Conv"), lambda dims: len(dims) > 1)) is None:
            return None
        changed = weight.copy()
        columns = changed if node.op_type == "Conv" else changed.T
        columns[self.random.integers(len(columns))] *= 1.02
        return lambda: self.replace(node, changed)

    def transposed(self, node: onnx.NodeProto) -> Edit | None:
        weight = self._constant(
            node, ("MatMul", "Gemm", "Conv"), lambda dims: len(dims) > 1 and dims[-1] == dims[-2] > 1
        )
        return None if weight is None else lambda: self.replace(node, weight.swapaxes(-1, -2))

    def rounded(self, node: onnx.NodeProto) -> Edit | None:
        if (weight := self._constant(node, ("MatMul", "Gemm", "Conv"), lambda dims: len(dims) > 1)) is None:
            return None
        changed = weight.astype(np.float16).astype(np.float32)
        return None if np.array_equal(changed, weight) else lambda: self.replace(node, changed)

    def bias_dropped(self, node: onnx.NodeProto) -> Edit | None:
        if node.op_type in ("Conv", "Gemm", "LayerNormalization") and len(node.input) == 3:
            return lambda: node.input.__delitem__(2)
        bias = self._constant(node, ("Add",), lambda dims: len(dims) == 1)
        return (lambda: self.replace(node, np.zeros_like(bias))) if bias is not None and bias.any() else None

    def wrong_op(self, node: onnx.NodeProto) -> Edit | None:
        def edit() -> None:
            node.op_type = SWAPS[node.op_type]
            del node.attribute[:]

        return edit if node.op_type in SWAPS and self.constants.keys().isdisjoint(node.input) else None

    def operands_swapped(self, node: onnx.NodeProto) -> Edit | None:
        return node.input.reverse if node.op_type in ("Sub", "Div") else None

    def padding(self, node: onnx.NodeProto) -> Edit | None:
        pads = next((list(attribute.ints) for attribute in node.attribute if attribute.name == "pads"), [0])
        end = len(pads) // 2
        shifted = [pads[0] + 1, *pads[1:end], pads[end] - 1, *pads[end + 1 :]]
        return (lambda: set_attribute(node, "pads", shifted)) if pads[end] else None

    def replace(self, node: onnx.NodeProto, value: Any) -> None:
        """Other nodes may share the constant, so the node gets one of its own."""
        position = next(at for at, name in enumerate(node.input) if name in self.constants)
        node.input[position] = f"{node.output[0]}/planted/{len(self.model.graph.initializer)}"
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(value, order="C"), node.input[position]))

    def _is_constant(self, node: onnx.NodeProto) -> bool:
        return self.constants.keys() >= set(node.input)

    def _constant(self, node: onnx.NodeProto, ops: tuple[str, ...], fits: Callable[[list[int]], bool]) -> Array | None:
        tensor = next((self.constants[name] for name in node.input if name in self.constants), None)
        return numpy_helper.to_array(tensor) if node.op_type in ops and tensor and fits(list(tensor.dims)) else None


def graphs(graph: onnx.GraphProto, prefix: str = "") -> Iterator[tuple[str, onnx.GraphProto]]:
    """It and the bodies in it, each with what the paths of its nodes begin with."""
    yield prefix, graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g, f"{prefix}{node.name}/{attribute.name}/")


def set_attribute(node: onnx.NodeProto, name: str, value: object) -> None:
    others = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, value)])


def scramble_names(model: onnx.ModelProto) -> None:
    """Rename every node and inner tensor, as many converters do."""
    kept = {value.name for value in [*model.graph.input, *model.graph.output]} | {""}
    names: dict[str, str] = {}

    def rename(name: str) -> str:
        return name if name in kept else names.setdefault(name, f"t{len(names)}")

    del model.graph.value_info[:]
    for number, node in enumerate(model.graph.node):
        node.name = f"n{number}"
        node.input[:], node.output[:] = list(map(rename, node.input)), list(map(rename, node.output))
    for weight in model.graph.initializer:
        weight.name = rename(weight.name)


def three_faults(model: onnx.ModelProto) -> list[str]:
    """A Softmax axis, a LayerNorm epsilon and an attention scale, in Xenova's MiniLM. Returns the nodes."""
    nodes = {node.name: node for node in model.graph.node}
    names = [
        f"/encoder/layer.{name}"
        for name in ("1/attention/self/Softmax", "3/output/LayerNorm/Add", "4/attention/self/Div")
    ]
    planter = Planter(model, np.random.default_rng(0))
    set_attribute(nodes[names[0]], "axis", 2)
    planter.replace(nodes[names[1]], np.float32(1e-3))
    planter.replace(nodes[names[2]], np.float32(8))
    return names


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    weights = [helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in model.graph.initializer]
    graph = helper.make_graph(model.graph.node, "types", [*model.graph.input, *weights], model.graph.output)
    return helper.make_model(graph, opset_imports=model.opset_import)
