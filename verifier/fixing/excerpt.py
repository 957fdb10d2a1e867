"""A few nodes of a graph as a model of their own, small enough to try many rewrites on."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import onnx
from onnx import helper

from opblame.converters.backend import Array
from opblame.converters.process.tensors import Values
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.fixing.builder import MOST_ELEMENTS
from opblame.verifier.fixing.editing import Patch, graft
from opblame.verifier.graph import ops
from opblame.verifier.graph.bodies import functions_called
from opblame.verifier.graph.declared import Declared
from opblame.verifier.graph.defaults import FIRST_IR_VERSION
from opblame.verifier.graph.onnx_graph import make_graph
from opblame.verifier.graph.structure import Graph, Node, Piece, in_order
from opblame.verifier.graph.weights import as_weight, weight_array
from opblame.verifier.judging.references import References


@dataclass(eq=False)
class Traced:
    """A graph with its tensors on some samples. The first is the one on which a target failed."""

    space: Workspace
    graph: Graph
    traces: Sequence[Values]
    ranks: Mapping[str, int] = field(default_factory=dict)
    """As the model that it was cut from declares them."""

    @cached_property
    def declared(self) -> Declared:
        return Declared(self.graph)

    def type_of(self, name: str) -> onnx.TypeProto:
        """An axis has a size only where it has that for every input."""
        inferred = self.graph.types.get(name, onnx.TypeProto())
        tensor = self.traces[0].get(name)
        if not tensor or tensor.layout or not self.graph.is_tensor(name):
            return inferred
        dims: list[int | str | None] = list(tensor.shape)
        if name not in self.declared.sized:
            known = inferred.tensor_type.shape.dim
            is_known = len(known) == len(dims)
            dims = [
                size if is_known and known[at].HasField("dim_value") and known[at].dim_value >= 0 else None
                for at, size in enumerate(tensor.shape)
            ]
            dims = [known[at].dim_param or None if is_known and dim is None else dim for at, dim in enumerate(dims)]
        is_text = tensor.dtype.kind in "UO"
        element = onnx.TensorProto.STRING if is_text else helper.np_dtype_to_tensor_dtype(tensor.dtype)
        return helper.make_tensor_type_proto(element, dims)

    def constant(self, name: str) -> Array | None:
        if name in self.graph.weights:
            return weight_array(self.graph.weights[name], self.space.folder)
        tensor, declared = self.traces[0].get(name), self.declared
        is_settled = name in declared.fixed or (name in declared.sized and tensor and not tensor.size)
        return tensor.array() if tensor and is_settled and not tensor.layout else None

    def declared_rank(self, name: str) -> int | None:
        own = self.graph.declared.get(name, onnx.TypeProto()).tensor_type
        return len(own.shape.dim) if own.HasField("shape") else self.ranks.get(name)

    def around(self, core: Collection[Node], reach: int, avoid: Collection[Node]) -> tuple[Node, ...]:
        """The nodes, their neighbours up to `reach` steps away, and what a compiler would work out for them."""
        graph, known = self.graph, self.traces[0]
        chosen = set(core)
        for _ in range(reach):
            near = {other for node in chosen for name in node.outputs for other in graph.consumers[name]}
            near |= {graph.producer[name] for node in chosen for name in node.inputs if name in graph.producer}
            chosen |= {node for node in near & graph.live if node not in avoid and not node.may_draw}
        pending = list(chosen)
        while pending:
            node = pending.pop()
            inner = [name for name in node.inputs if name in graph.producer]
            before = [n for n in inner if n in graph.static or n not in known or not self._is_tensor(n)]
            more = {graph.producer[name] for name in before}
            more = {each for each in more if each not in avoid or not all(map(self._can_feed, each.outputs))}
            more |= {each for name in node.outputs if not self._is_tensor(name) for each in graph.consumers[name]}
            pending += more - chosen
            chosen |= more
        return in_order(chosen)

    def cut(self, nodes: Sequence[Node]) -> "Excerpt":
        graph, inside = self.graph, set(nodes)
        outputs = [
            name
            for node in nodes
            for name in node.outputs
            if name in graph.outputs or (name not in graph.static and not inside.issuperset(graph.consumers[name]))
        ]
        outputs += [
            name
            for node in nodes
            for name in node.outputs
            if name not in outputs and graph.consumers[name] and inside.isdisjoint(graph.consumers[name])
        ]
        model = onnx.ModelProto(opset_import=graph.shell.opset_import)
        model.ir_version = max(graph.shell.ir_version, FIRST_IR_VERSION)
        model.functions.extend(functions_called(graph, (node.proto for node in nodes)))
        model.graph.name = "excerpt"
        model.graph.node.extend(node.proto for node in nodes)
        for proto, node in zip(model.graph.node, nodes, strict=True):
            proto.name = node.name
        for name in Piece(tuple(nodes), ()).inputs:
            if name in graph.weights:
                model.graph.initializer.append(graph.weights[name])
            elif name in self.declared.fixed and name in graph.producer:
                model.graph.initializer.append(as_weight(name, self.traces[0][name], self.space.folder))
            else:
                model.graph.input.append(helper.make_value_info(name, self.type_of(name)))
        for name in outputs:
            value = model.graph.output.add(name=name, type=self.type_of(name))
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        names = [value.name for value in model.graph.input]
        feeds = [{name: each[name] for name in names} for each in self.traces if each.keys() >= set(names)]
        ranks = {
            name: rank for node in nodes for name in node.outputs if (rank := self.declared_rank(name)) is not None
        }
        return Excerpt(self.space, model, feeds, ranks)

    def _is_tensor(self, name: str) -> bool:
        tensor = self.traces[0].get(name)
        return self.graph.is_tensor(name) and not (tensor and tensor.layout)

    def _can_feed(self, name: str) -> bool:
        return not self.graph.consumers[name] or (name in self.traces[0] and self._is_tensor(name))


@dataclass(eq=False)
class Excerpt:
    space: Workspace
    model: onnx.ModelProto
    feeds: Sequence[Values]
    ranks: Mapping[str, int]

    @cached_property
    def graph(self) -> Graph:
        return make_graph(self.model, self.space.write_model(self.model.SerializeToString()))

    @property
    def whole(self) -> Piece:
        return self.graph.closure(self.graph.outputs, ())

    @cached_property
    def references(self) -> References:
        """On the first sample."""
        references = References(self.space, self.graph, self.feeds[0], probe=False, tf32=False)
        references.audit()
        return references

    @cached_property
    def traced(self) -> Traced:
        return Traced(self.space, self.graph, [self.references.values], self.ranks)

    def patched(self, patch: Patch) -> "Excerpt":
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        graft(model.graph, patch)
        return Excerpt(self.space, model, self.feeds, self.ranks)

    def folding(self, patch: Patch, results: Collection[str]) -> Patch:
        """Makes weights of what this patch of it computes from constants alone, other than its `results`."""
        return Patch(weights=list(self._folded(patch.defined - set(results))))

    def _folded(self, names: Collection[str]) -> Iterator[onnx.TensorProto]:
        values, fixed = self.references.values, self.traced.declared.fixed
        quantised = self.graph.tainted(node for node in self.graph.nodes if node.op in ops.QUANTISING)
        for node in self.graph.nodes:
            tensors = {name: values.get(name) for name in node.outputs}
            read = sum(values[name].size for name in node.inputs if name in values)
            if all(
                name in names and name in fixed and name not in quantised and tensor and not tensor.layout
                for name, tensor in tensors.items()
            ) and all(values[name].size <= max(read, MOST_ELEMENTS) for name in tensors):
                yield from (onnx.numpy_helper.from_array(values[name].array(), name) for name in tensors)
