"""Converts a float32 graph to a lower precision. Tensors keep their names, and inputs and outputs their types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

from opblame.converters.onnx_nodes import reads, rename_captured
from opblame.converters.process.tensors import Tensor, Writer
from opblame.verifier.execution.deployment import Deployment
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.bodies import FUNCTION
from opblame.verifier.graph.onnx_graph import make_graph
from opblame.verifier.graph.structure import Body, Graph, Node, with_inner
from opblame.verifier.graph.weights import as_weight, weight_array
from opblame.verifier.rewrites.whole_models import empty_model, opset_of, upgraded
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
    """The paths of the nodes that are to stay in float32."""
    narrowed: dict[str, Tensor] = field(default_factory=dict, compare=False, repr=False)
    """The weights in that precision. Lowerings of one graph may share it."""

    @property
    def remedy(self) -> Remedy:
        return Remedy(action="keep_float32", values=self.keep)

    def apply(self, space: Workspace, deployment: Deployment) -> Deployment:
        graph, precision = deployment.graph, self.precision
        source = upgraded(space, graph, BF16_OPSET) if precision == "bf16" else graph
        with Writer(space.folder) as writer:
            job = _Job(self, space.folder, writer, empty_model(source))
            _Lowering(job, source, job.model.graph).add_all()
        for name, tensor in job.narrowed.items():
            job.model.graph.initializer.append(as_weight(name, tensor, space.folder))
        for function in job.model.functions[len(source.shell.functions) :]:
            function.opset_import.extend(job.model.opset_import)
        derived = make_graph(job.model, space.write_model(job.model.SerializeToString()))
        by_path = {node.path: node for node in with_inner(graph.nodes)}
        causes = {node: job.causes.get(node.path, node.path) for node in with_inner(derived.nodes)}
        origins: dict[Node, tuple[Node, ...]] = {n: (by_path[path],) for n, path in causes.items() if path in by_path}
        stay = {
            f"they have no {precision} form here": job.unable,
            "the model casts them up and back": job.deliberate - ops.CASTS,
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


@dataclass
class _Job:
    """What the lowerings of a graph and of its bodies share."""

    rewrite: Lower
    folder: Path
    writer: Writer
    model: onnx.ModelProto
    narrowed: dict[str, Tensor] = field(default_factory=dict)
    causes: dict[str, str] = field(default_factory=dict)
    """The path of each node that was added, to that of the node it serves."""
    unable: set[str] = field(default_factory=set)
    deliberate: set[str] = field(default_factory=set)
    bodies: int = 0


class _Lowering:
    """Of one graph or body. A body's own inputs and outputs keep their types too, so a loop's state does."""

    def __init__(self, job: _Job, graph: Graph, into: onnx.GraphProto, outer: "_Lowering | None" = None) -> None:
        self.job, self.graph, self.into, self.outer = job, graph, into, outer
        self.dtype = floats.HALVES.get(job.rewrite.precision, floats.FLOAT32)
        self.number = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.scope = str(job.bodies or "")
        """Ends each new name, since no name in a body may hide one outside it."""
        self.passed = graph.passed if isinstance(graph, Body) else {}
        self.half: dict[str, str] = {}
        """A float32 tensor of the source, to its half-precision form, where there is one so far."""
        self.full: dict[str, str] = {}
        """Likewise to its float32 form, where that is not the tensor of the same name."""
        self.arguments: dict[str, str] = {}
        """Of a function: each name that it takes, to the caller's."""

    def add_all(self) -> None:
        rewrite, graph, asked = self.job.rewrite, self.graph, set(self.job.rewrite.keep)
        deliberate = _between_casts(graph) if rewrite.precision != "tf32" else set()
        self.job.deliberate |= {node.op for node in deliberate}
        for node in graph.nodes:
            keep = node.path in asked or node in deliberate
            if node.bodies and not keep:
                self.add_holder(node)
            elif rewrite.precision == "tf32":
                self.add_tf32(node)
            else:
                self.add(node, keep)
        used = {*graph.outputs, *(name for node in self.into.node for name in reads(node))}
        own = (weight for name, weight in graph.weights.items() if name in used and name not in self.passed)
        self.into.initializer.extend(own)

    def add_holder(self, node: Node) -> None:
        """Each call of a function gets a lowered copy of its own. TensorRT tells them apart only by their names."""
        proto = self._copy(node)
        proto.input[:] = [name and self._as_full(name, node) for name in proto.input]
        for body in node.bodies:
            self.job.bodies += 1
            inner = _Lowering(self.job, body, made := onnx.GraphProto(), self)
            inner.add_all()
            if body.name == FUNCTION:
                del proto.input[:], proto.output[:], proto.attribute[:]
                proto.input.extend(inner.arguments.values())
                proto.output.extend(node.outputs)
                proto.op_type, proto.overload = f"{proto.op_type}_lowered{inner.scope}", ""
                constants = [helper.make_node("Constant", [], [each.name], value=each) for each in made.initializer]
                nodes, model = [*constants, *made.node], self.job.model
                model.functions.append(
                    helper.make_function(proto.domain, proto.op_type, list(inner.arguments), body.outputs, nodes, [])
                )
                known = {entry.domain for entry in model.opset_import}
                imports = [*body.shell.opset_import, helper.make_opsetid(proto.domain, 1)]
                model.opset_import.extend(entry for entry in imports if entry.domain not in known)
            else:
                graph = next(attribute.g for attribute in proto.attribute if attribute.name == body.name)
                made.name = graph.name
                made.input.extend(value for value in graph.input if value.name in body.formals)
                pairs = zip(body.outputs, graph.output, strict=True)
                made.output.extend(helper.make_value_info(name, value.type) for name, value in pairs)
                graph.CopyFrom(made)
        self.into.node.append(proto)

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
            self.job.unable.add(node.op)
        for position, name in enumerate(node.proto.input):
            if name:
                proto.input[position] = self._as_half(name, node) if position in inputs else self._as_full(name, node)
        rename_captured(proto, lambda name: self._as_full(name, node))
        if node.op == "Cast" and outputs:
            next(attribute for attribute in proto.attribute if attribute.name == "to").i = self.number
        self.into.node.append(proto)
        added = self.into.node[-1]
        for position in outputs:
            name = node.proto.output[position]
            if name in self.graph.outputs:
                added.output[position] = f"{name}:half{self.scope}"
                self._emit(node, "Cast", [added.output[position]], name, to=onnx.TensorProto.FLOAT)
            else:
                self.full[name] = ""
            self.half[name] = added.output[position]

    def add_tf32(self, node: Node) -> None:
        """TF32 rounds the two factors of a product, and nothing else."""
        proto = self._copy(node)
        proto.input[:] = [name and self._as_full(name, node) for name in proto.input]
        for position, name in enumerate(node.proto.input[:2] if node.op in ops.MATRIX else ()):
            if self.graph.dtype(name) == floats.FLOAT32:
                if name not in self.half:
                    full, split = proto.input[position], f"{name}:split{self.scope}"
                    self.into.initializer.append(numpy_helper.from_array(np.array(TF32_SPLIT, np.float32), split))
                    scaled = self._emit(node, "Mul", [full, split], f"{name}:scaled{self.scope}")
                    rest = self._emit(node, "Sub", [scaled, full], f"{name}:rest{self.scope}")
                    self.half[name] = self._emit(node, "Sub", [scaled, rest], f"{name}:tf32{self.scope}")
                proto.input[position] = self.half[name]
        self.into.node.append(proto)

    def _copy(self, node: Node) -> onnx.NodeProto:
        proto = onnx.NodeProto()
        proto.CopyFrom(node.proto)
        proto.name = node.name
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
            schema = defs.get_schema(node.op, opset_of(self.graph))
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
            half = self.half[name] = f"{name}:half{self.scope}"
            if name in self.passed:
                self.half[name] = self._borrow(name, half, _Lowering._as_half)
            elif weight := self.graph.weights.get(name):
                self._add_narrowed(weight, half)
            else:
                self._emit(node, "Cast", [name], half, to=self.number)
        return self.half[name]

    def _add_narrowed(self, weight: onnx.TensorProto, name: str) -> None:
        job, known = self.job, self.job.rewrite.narrowed
        if self.outer or name not in known:
            narrowed = floats.narrow(weight_array(weight, job.folder), self.dtype)
            if self.outer:
                self.into.initializer.append(numpy_helper.from_array(narrowed, name))
                return
            known[name] = job.writer.add(narrowed)
        job.narrowed[name] = known[name]

    def _as_full(self, name: str, node: Node) -> str:
        if name in self.passed:
            return self._borrow(name, name, _Lowering._as_full)
        if self.full.get(name) == "":
            self.full[name] = self._emit(node, "Cast", [name], f"{name}:full{self.scope}", to=onnx.TensorProto.FLOAT)
        return self.full.get(name, name)

    def _borrow(self, name: str, parameter: str, form: Callable[["_Lowering", str, Node], str]) -> str:
        """A form of an outer tensor. A subgraph captures it, and a function takes it as a parameter."""
        assert self.outer
        assert isinstance(self.graph, Body)
        given = form(self.outer, self.passed[name], self.graph.holder)
        if self.graph.name != FUNCTION:
            return given
        self.arguments[parameter] = given
        return parameter

    def _emit(self, cause: Node, op: str, inputs: list[str], output: str, **attributes: int) -> str:
        name = f"{output}:{op}"
        self.into.node.append(helper.make_node(op, inputs, [output], name, None, None, None, **attributes))
        self.job.causes[cause.path.removesuffix(cause.name) + name] = cause.path
        return output
