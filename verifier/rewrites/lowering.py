"""Converts a float32 graph to a lower precision. Tensors keep their names, and inputs and outputs their types."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper, version_converter

from opblame.converters.onnx_nodes import reads, rename_captured
from opblame.converters.process.tensors import Tensor, Writer
from opblame.verifier.execution.deployment import Deployment
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.onnx_files import lift_constants
from opblame.verifier.graph.onnx_graph import make_graph
from opblame.verifier.graph.structure import DType, Graph, Node
from opblame.verifier.graph.weights import as_weight, weight_array
from opblame.verifier.schema.options import Precision
from opblame.verifier.schema.reasons import Remedy

BF16_OPSET = 22
"""The first in which convolutions, pools and most element-wise ops take bfloat16."""
TYPE_NAMES = {"float16": "tensor(float16)", "bfloat16": "tensor(bfloat16)"}
TF32_SPLIT = 2.0**13 + 1
"""Veltkamp's constant: with c = x * this, c - (c - x) is x rounded to TF32's 11 significant bits."""


@dataclass(frozen=True)
class Lower:
    precision: Precision
    keep: tuple[str, ...] = ()
    """The nodes that are to stay in float32."""

    @property
    def remedy(self) -> Remedy:
        return Remedy(action="keep_float32", values=self.keep)

    def apply(self, space: Workspace, deployment: Deployment) -> Deployment:
        graph, precision = deployment.graph, self.precision
        source = _upgraded(space, graph) if precision == "bf16" else graph
        deliberate = _between_casts(source) if precision != "tf32" else set()
        with Writer(space.folder) as writer:
            lowering = _Lowering(source, space.folder, writer, floats.HALVES.get(precision, floats.FLOAT32))
            for node in source.nodes:
                if precision == "tf32":
                    lowering.add_tf32(node)
                else:
                    lowering.add(node, node.name in self.keep or node in deliberate)
            model = lowering.finish()
        for name, tensor in lowering.narrowed.items():
            model.graph.initializer.append(as_weight(name, tensor, space.folder))
        derived = make_graph(model, space.write_model(model.SerializeToString()))
        by_name = {node.name: node for node in graph.nodes}
        origins: dict[Node, tuple[Node, ...]] = {
            node: (by_name[name],) for node in derived.nodes if (name := lowering.causes.get(node.name, "")) in by_name
        }
        stay = {
            f"they have no {precision} form here": lowering.unable,
            "the model casts them up and back": {node.op for node in deliberate} - ops.CASTS,
        }
        notes = [
            f"These ops stay in float32, since {why}: {', '.join(sorted(kept))}." for why, kept in stay.items() if kept
        ]
        return Deployment(derived, deployment.settings, deployment, origins, tuple(notes))


def _between_casts(graph: Graph) -> set[Node]:
    """The float32 nodes between a cast up from half precision and one back. The model's author chose those."""

    def is_cast(node: Node, half: tuple[str, ...]) -> bool:
        return node.op in ops.CASTS and floats.is_half(graph.dtype(half[0]))

    def grow(nodes: Sequence[Node], sides: Callable[[Node], tuple[tuple[str, ...], tuple[str, ...]]]) -> set[Node]:
        found: set[Node] = set()
        singles: set[str] = set()
        for node in nodes:
            near, far = sides(node)
            if is_cast(node, near) or not singles.isdisjoint(near):
                found.add(node)
                singles.update(name for name in far if graph.dtype(name) == floats.FLOAT32)
        return found

    forward = grow(graph.nodes, lambda node: (node.inputs, node.outputs))
    return forward & grow(graph.nodes[::-1], lambda node: (node.outputs, node.inputs))


def _model_of(graph: Graph) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(graph.shell)
    model.ir_version = max(model.ir_version, 4)
    model.graph.name = "opblame"
    model.graph.input.extend(helper.make_value_info(value.name, graph.types[value.name]) for value in graph.inputs)
    model.graph.output.extend(
        helper.make_value_info(name, graph.types.get(name, onnx.TypeProto())) for name in graph.outputs
    )
    return model


def _upgraded(space: Workspace, graph: Graph) -> Graph:
    if _opset(graph) >= BF16_OPSET or graph.shell.functions:
        return graph
    model = _model_of(graph)
    model.graph.initializer.extend(graph.weights.values())
    for node in graph.nodes:
        model.graph.node.append(node.proto)
        model.graph.node[-1].name = node.name
    with suppress(RuntimeError, version_converter.ConvertError):
        model = version_converter.convert_version(model, BF16_OPSET)
        model.ir_version = max(model.ir_version, 10)
        lift_constants(model.graph)
        return make_graph(model, space.folder / "upgraded.onnx")
    return graph


def _opset(graph: Graph) -> int:
    return max((entry.version for entry in graph.shell.opset_import if entry.domain in ("", "ai.onnx")), default=0)


class _Lowering:
    def __init__(self, graph: Graph, folder: Path, writer: Writer, dtype: DType) -> None:
        self.graph, self.folder, self.writer, self.dtype = graph, folder, writer, dtype
        self.number = helper.np_dtype_to_tensor_dtype(dtype)
        self.model = _model_of(graph)
        self.half: dict[str, str] = {}
        """A float32 tensor of the source, to its half-precision form, where there is one so far."""
        self.full: dict[str, str] = {}
        """Likewise to its float32 form, where that is not the tensor of the same name."""
        self.narrowed: dict[str, Tensor] = {}
        self.causes: dict[str, str] = {}
        self.unable: set[str] = set()

    def add(self, node: Node, keep: bool) -> None:
        proto = self._copy(node)
        singles = [name for name in (*node.inputs, *node.outputs) if self.graph.dtype(name) == floats.FLOAT32]
        is_shape_arithmetic = self.graph.static.issuperset(node.outputs) and not self.graph.constant.issuperset(
            node.outputs
        )
        inputs, outputs = (
            ([], []) if keep or (is_shape_arithmetic and node.op not in ops.READS_SHAPE_ONLY) else self._lowerable(node)
        )
        if singles and not (inputs or outputs or keep or is_shape_arithmetic or node.op in ops.EXACT):
            self.unable.add(node.op)
        for position, name in enumerate(node.proto.input):
            if name in singles:
                proto.input[position] = self._as_half(name, node) if position in inputs else self._as_full(name, node)
        rename_captured(proto, lambda name: self._as_full(name, node) if name in singles else name)
        if node.op == "Cast" and outputs:
            next(attribute for attribute in proto.attribute if attribute.name == "to").i = self.number
        self.model.graph.node.append(proto)
        added = self.model.graph.node[-1]
        for position in outputs:
            name = node.proto.output[position]
            if name in self.graph.outputs:
                added.output[position] = f"{name}:half"
                self._emit(node, "Cast", [f"{name}:half"], name, to=onnx.TensorProto.FLOAT)
            else:
                self.full[name] = ""
            self.half[name] = added.output[position]

    def add_tf32(self, node: Node) -> None:
        """TF32 rounds the two factors of a product, and nothing else."""
        proto = self._copy(node)
        for position, name in enumerate(node.proto.input[:2] if node.op in ops.MATRIX else ()):
            if self.graph.dtype(name) == floats.FLOAT32:
                if name not in self.half:
                    scaled = self._emit(node, "Mul", [name, "opblame:split"], f"{name}:scaled")
                    rest = self._emit(node, "Sub", [scaled, name], f"{name}:rest")
                    self.half[name] = self._emit(node, "Sub", [scaled, rest], f"{name}:tf32")
                proto.input[position] = self.half[name]
        self.model.graph.node.append(proto)

    def finish(self) -> onnx.ModelProto:
        used = {*self.graph.outputs, *(name for node in self.model.graph.node for name in reads(node))}
        weights = [
            *self.graph.weights.values(),
            numpy_helper.from_array(np.array(TF32_SPLIT, np.float32), "opblame:split"),
        ]
        self.model.graph.initializer.extend(weight for weight in weights if weight.name in used)
        return self.model

    def _copy(self, node: Node) -> onnx.NodeProto:
        proto = onnx.NodeProto()
        proto.CopyFrom(node.proto)
        proto.name = self.causes[node.name] = node.name
        return proto

    def _lowerable(self, node: Node) -> tuple[list[int], list[int]]:
        """The positions of the float32 inputs that may be in half precision, and of the outputs that then are."""
        known = all(self.graph.dtype(name) for name in (*node.inputs, *node.outputs))
        if (
            not known
            or node.bodies
            or node.op in ops.QUANTISING | ops.RANDOM
            or node.proto.domain not in ("", "ai.onnx")
        ):
            return [], []
        try:
            schema = defs.get_schema(node.op, _opset(self.graph))
        except defs.SchemaError:
            return [], []

        def takers(names: Sequence[str], formals: Sequence[defs.OpSchema.FormalParameter]) -> dict[int, str]:
            paired = ((at, name, formals[min(at, len(formals) - 1)]) for at, name in enumerate(names))
            return {
                at: formal.type_str
                for at, name, formal in paired
                if self.graph.dtype(name) == floats.FLOAT32 and TYPE_NAMES[self.dtype.name] in formal.types
            }

        inputs = takers(node.proto.input, schema.inputs)
        inputs = {
            at: kind
            for at, kind in inputs.items()
            if node.operand(at) not in node.shape_operands or (kind == inputs.get(0, "") and node.op != "Range")
        }
        outputs = takers(node.proto.output, schema.outputs)
        return list(inputs), [at for at, kind in outputs.items() if kind in inputs.values() or node.op == "Cast"]

    def _as_half(self, name: str, node: Node) -> str:
        if name not in self.half:
            self.half[name] = f"{name}:half"
            if weight := self.graph.weights.get(name):
                self.narrowed[f"{name}:half"] = self.writer.add(
                    floats.narrow(weight_array(weight, self.folder), self.dtype)
                )
            else:
                self._emit(node, "Cast", [name], f"{name}:half", to=self.number)
        return self.half[name]

    def _as_full(self, name: str, node: Node) -> str:
        if self.full.get(name) == "":
            self.full[name] = self._emit(node, "Cast", [name], f"{name}:full", to=onnx.TensorProto.FLOAT)
        return self.full.get(name, name)

    def _emit(self, cause: Node, op: str, inputs: list[str], output: str, **attributes: int) -> str:
        self.model.graph.node.append(
            helper.make_node(op, inputs, [output], f"{output}:{op}", None, None, None, **attributes)
        )
        self.causes[f"{output}:{op}"] = cause.name
        return output
