"""What a model's declared shapes settle for every input: conditions that can't change, and tensors that stay empty."""

from collections.abc import Mapping

from onnx import numpy_helper

from opblame.converters.process.tensors import Tensor
from opblame.verifier.graph import ops
from opblame.verifier.graph.structure import Body, Graph, Node


class Declared:
    """In doubt it says that nothing is settled, which leaves an obligation open."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.fixed = set(graph.constant)
        """The tensors whose values are the same for every input."""
        self.sized = self.fixed | {name for name in graph.types if all(self._known_axes(name) or [False])}
        """Those whose shapes are."""
        if isinstance(graph, Body):
            outer = Declared(graph.outer)
            self.fixed |= {name for name, given in graph.passed.items() if given in outer.fixed}
            self.sized |= {name for name, given in graph.passed.items() if given in outer.sized}
        for node in graph.nodes if graph.is_onnx else ():
            if self._is_fixed(node):
                self.fixed.update(node.outputs)
            if self.fixed.issuperset(node.outputs) or self._is_sized(node):
                self.sized.update(node.outputs)

    def always_empty(self, values: Mapping[str, Tensor]) -> set[str]:
        """Those of the empty tensors among `values` that no other inputs would fill."""
        graph, empty = self.graph, {name for name, tensor in values.items() if not tensor.size}
        found = empty & (self.sized | graph.empty | {value.name for value in graph.inputs if 0 in (value.dims or ())})
        for name in empty & graph.types.keys():
            if any(dim.HasField("dim_value") and not dim.dim_value for dim in graph.types[name].tensor_type.shape.dim):
                found.add(name)
        for node in graph.nodes:
            given = empty.intersection(node.inputs)
            if given and given <= found and self._keeps_to_shapes(node):
                found |= empty.intersection(node.outputs)
        return found

    def _is_fixed(self, node: Node) -> bool:
        if node.op in ops.READS_SHAPE_ONLY:
            axes = self._axes_read(node) if node.op == "Shape" else []
            return node.inputs[0] in self.sized or (bool(axes) and all(axes))
        return (self.fixed.issuperset(node.inputs) and not node.may_draw) or self._picks_known_axes(node)

    def _is_sized(self, node: Node) -> bool:
        return node.op in ops.READS_SHAPE_ONLY or (self.sized.issuperset(node.inputs) and self._keeps_to_shapes(node))

    def _keeps_to_shapes(self, node: Node) -> bool:
        """Whether the shapes of its inputs decide those of its outputs."""
        return node.op not in ops.DATA_SIZED and not node.bodies and node.shape_operands <= self.fixed

    def _picks_known_axes(self, node: Node) -> bool:
        """As in `Shape(x)[1]`, where only other axes of x are dynamic."""
        shape, weights = self.graph.producer.get(node.operand(0)), self.graph.weights
        if not (shape and shape.op == "Shape" and node.op in ("Gather", "Slice") and not node.operand(4)):
            return False
        operands = [weights.get(name) for name in node.proto.input[1:3]]
        if not operands or not all(weight and not weight.external_data for weight in operands):
            return False
        known = self._axes_read(shape)
        at, *end = (numpy_helper.to_array(weight).reshape(-1).tolist() for weight in operands if weight)
        picked = known[at[0] : end[0][0]] if end else [-len(known) <= i < len(known) and known[i] for i in at]
        return bool(picked) and all(picked)

    def _axes_read(self, shape: Node) -> list[bool]:
        return self._known_axes(shape.inputs[0])[shape.attribute("start", 0) : shape.attribute("end")]

    def _known_axes(self, name: str) -> list[bool]:
        dims = self.graph.types[name].tensor_type.shape.dim if name in self.graph.types else ()
        return [dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims]
