"""Follows tensors and nodes through the exporter's optimiser.

A value that replaces another takes its name, so names are the optimiser's own claim of what equals what.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir


@dataclass
class Lineage:
    """An ONNX model, and where its parts came from."""

    model: ir.Model
    tensors: dict[str, str]
    origins: dict[ir.Node, list[str]]

    def copy(self) -> "Lineage":
        """The copy shares the weights' data."""
        model = self.model.clone()
        pairs = zip(self.model.graph, model.graph, strict=True)
        return Lineage(model, dict(self.tensors), {new: self.origins.get(old, []) for old, new in pairs})


def follow(before: Lineage, model: ir.Model, surviving: Mapping[ir.Node, list[str]]) -> Lineage:
    """`model` is the optimised form of `before`, and `surviving` gives the origins of the nodes that it began with."""
    old, new = named_values(before.model.graph), named_values(model.graph)
    static = _static(before.model.graph)
    origins: dict[ir.Node, list[str]] = {}
    for node in reversed(model.graph):
        if node in surviving:
            origins[node] = surviving[node]
            continue
        found: list[str] = []
        for value in node.outputs:
            if value.name in old:
                found += (name for gone in _replaced(old[value.name], new, static) for name in before.origins[gone])
            else:
                found += (name for reader in value.consumers() for name in origins.get(reader, []))
        origins[node] = list(dict.fromkeys(found))
    tensors = {
        name: tensor
        for name, tensor in before.tensors.items()
        if name in new and not _may_be_rewritten(new[name], surviving)
    }
    return Lineage(model, tensors, origins)


def named_values(graph: ir.Graph) -> dict[str, ir.Value]:
    values = [*(value for node in graph for value in node.outputs), *graph.initializers.values(), *graph.inputs]
    return {value.name: value for value in values if value.name}


def _may_be_rewritten(value: ir.Value, surviving: Mapping[ir.Node, object]) -> bool:
    """A rule such as folding batch norm into a convolution gives its new weights the names of the old."""
    return value.is_initializer() and any(reader not in surviving for reader in value.consumers())


def _static(graph: ir.Graph) -> set[ir.Value]:
    """What is derived from weights and shapes alone."""
    static = set(graph.initializers.values())
    for node in graph:
        if node.op_type in ("Shape", "Size") or all(value in static for value in node.inputs if value is not None):
            static.update(node.outputs)
    return static


def _replaced(result: ir.Value, remaining: Mapping[str, ir.Value], static: set[ir.Value]) -> Iterator[ir.Node]:
    """The nodes that computed `result` from values that are still there."""
    pending, seen = [result], {result}
    while pending:
        value = pending.pop()
        if node := value.producer():
            if node.op_type != "Identity" or value is result:
                yield node
            for read in node.inputs:
                if read is not None and read not in seen and read not in static and read.name not in remaining:
                    seen.add(read)
                    pending.append(read)
