"""Walks over ONNX nodes that see through the graphs nested in them."""

from collections.abc import Callable, Iterator

import onnx


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node, and every node inside it."""
    yield node
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from nested(inner)


def reads(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and the names that its subgraphs take from outside, once each."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = _defined(graph)
        used = [*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in local]
    return list(dict.fromkeys(names))


def rename_captured(node: onnx.NodeProto, rename: Callable[[str], str]) -> None:
    """Rename, in place, the names that the node's subgraphs take from outside."""
    for graph in subgraphs(node):
        local = _defined(graph)

        def outer(name: str, local: set[str] = local) -> str:
            return name if not name or name in local else rename(name)

        for inner in graph.node:
            inner.input[:] = map(outer, inner.input)
            rename_captured(inner, outer)
        for value in graph.output:
            value.name = outer(value.name)


def _defined(graph: onnx.GraphProto) -> set[str]:
    names = {value.name for value in graph.input} | {weight.name for weight in graph.initializer}
    return names | {name for node in graph.node for name in node.output}
