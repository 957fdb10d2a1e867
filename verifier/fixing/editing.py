"""Edits an ONNX model in place, and leaves all that it does not touch as it was."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

import onnx

from opblame.converters.onnx_nodes import nested, reads, rename_captured, subgraphs
from opblame.verifier.graph.structure import Node
from opblame.verifier.schema.fix import MOST_NODES_DRAWN, GraphNode


@dataclass(frozen=True)
class Patch:
    """New definitions of some tensors. Whatever only the old ones needed goes with them."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    weights: list[onnx.TensorProto] = field(default_factory=list)
    rewrites: tuple[str, ...] = ()
    """The names of those that made it."""

    @property
    def defined(self) -> set[str]:
        return {name for node in self.nodes for name in node.output if name} | {each.name for each in self.weights}

    def then(self, later: "Patch") -> "Patch":
        defined = later.defined
        kept = [node for node in self.nodes if defined.isdisjoint(node.output)]
        rewrites = tuple(dict.fromkeys((*self.rewrites, *later.rewrites)))
        return Patch([*kept, *later.nodes], [*self.weights, *later.weights], rewrites)


class Names:
    """Gives out names that no tensor or node of a model has."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._taken = set[str]()
        for graph in graphs_in(model.graph):
            self._taken |= {each.name for each in _named(graph.input, graph.initializer, graph.node)}
            self._taken |= {name for node in graph.node for name in node.output}

    def fresh(self, stem: str) -> str:
        name = next(name for n in count() if (name := f"{stem}_{n}" if n else stem) not in self._taken)
        self._taken.add(name)
        return name


def _named(*lists: Iterable[Any]) -> Iterator[Any]:
    return chain(*lists)


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for body in subgraphs(node):
            yield from graphs_in(body)


def scope_of(model: onnx.ModelProto, node: Node) -> onnx.GraphProto | None:
    """The graph of `model` that holds the node. None inside a local function, which other calls share."""
    if not node.body:
        return model.graph
    holder, outer = node.body.holder, scope_of(model, node.body.holder)
    protos = (proto for proto in (outer.node if outer else ()) if holder.outputs[0] in proto.output)
    return next((each.g for proto in protos for each in proto.attribute if each.name == node.body.name), None)


def graft(graph: onnx.GraphProto, patch: Patch) -> None:
    defined, old = patch.defined, [copy_of(node) for node in graph.node if node.op_type]
    outputs = [value.name for value in graph.output]
    was_live = {id(node) for node in needed(old, outputs)}
    was_known = {name for node in old for name in (*reads(node), *node.output)}
    unused = [name for node in old if id(node) not in was_live for name in node.output]
    for node in old:
        node.output[:] = [f"{name}/replaced" if name in defined else name for name in node.output]
    nodes = _stably_sorted(needed([*old, *patch.nodes], [*outputs, *unused]))
    del graph.node[:]
    graph.node.extend(nodes)
    taken = {node.name for node in nodes if defined.isdisjoint(node.output)} - {""}
    for node in (node for node in graph.node if node.name and not defined.isdisjoint(node.output)):
        node.name = next(name for n in count() if (name := f"{node.name}_{n}" if n else node.name) not in taken)
        taken.add(node.name)

    known = {name for node in nodes for name in (*reads(node), *node.output)}
    known |= {*outputs, *(value.name for value in graph.input)}
    gone = (was_known - known) | defined
    drop(graph.initializer, gone)
    drop(graph.value_info, gone)
    graph.initializer.extend({weight.name: weight for weight in patch.weights if weight.name in known}.values())


def drop(listed: Any, names: Container[str]) -> None:
    """From one of a graph's lists."""
    for at in reversed([at for at, each in enumerate(listed) if each.name in names]):
        del listed[at]


def needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on."""
    maker = {name: node for node in nodes for name in node.output if name}
    found: dict[int, onnx.NodeProto] = {}
    pending = list(outputs)
    while pending:
        if (node := maker.get(pending.pop())) is not None and id(node) not in found:
            found[id(node)] = node
            pending += reads(node)
    return [node for node in nodes if id(node) in found]


def _stably_sorted(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """In their order, but each after those that it reads from."""
    maker = {name: node for node in nodes for name in node.output if name}
    order: dict[int, onnx.NodeProto] = {}
    entered: set[int] = set()
    pending = list(reversed(nodes))
    while pending:
        if id(node := pending[-1]) in entered:
            order.setdefault(id(node), pending.pop())
        else:
            entered.add(id(node))
            pending += [
                maker[name] for name in reversed(reads(node)) if name in maker and id(maker[name]) not in entered
            ]
    return list(order.values())


def copy_of(node: onnx.NodeProto) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    return copy


def renamed(node: onnx.NodeProto, names: dict[str, str]) -> onnx.NodeProto:
    """A copy that reads and writes other tensors."""
    copy = copy_of(node)
    copy.input[:] = [names.get(name, name) for name in node.input]
    copy.output[:] = [names.get(name, name) for name in node.output]
    rename_captured(copy, lambda name: names.get(name, name))
    return copy


def rename_tensors(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    nodes = [renamed(node, names) for node in graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    for each in _named(graph.input, graph.output, graph.value_info, graph.initializer):
        each.name = names.get(each.name, each.name)


def localised(node: onnx.NodeProto, names: Names) -> onnx.NodeProto:
    """A copy whose bodies define no name that the model has."""
    copy = copy_of(node)
    for body in [body for inner in nested(copy) for body in subgraphs(inner)][::-1]:
        own = [
            *(each.name for each in _named(body.input, body.initializer)),
            *(n for e in body.node for n in e.output if n),
        ]
        rename_tensors(body, {name: names.fresh(name) for name in dict.fromkeys(own)})
    return copy


def drawn(nodes: Sequence[onnx.NodeProto], weights: Container[str]) -> list[GraphNode]:
    return [
        GraphNode(
            name=node.name or next(filter(None, node.output), ""),
            op=node.op_type,
            inputs=[name for name in reads(node) if name not in weights],
            outputs=list(filter(None, node.output)),
        )
        for node in nodes[:MOST_NODES_DRAWN]
    ]
