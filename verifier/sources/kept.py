"""Chooses the ONNX nodes that a lower precision leaves in float32: the user's, and those that a program casts up."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from opblame.verifier.graph import ops
from opblame.verifier.graph.structure import Graph, Node, with_inner
from opblame.verifier.schema.errors import InputError

Origins = Mapping[Node, tuple[Node, ...]]

CASTS = ("aten.to.dtype", "aten.type_as.default")
PRODUCT = re.compile(r"aten\.(linear|matmul|b?mm|addmm|baddbmm|einsum|_?conv|scaled_dot_product)")


def asked_for(graph: Graph, origins: Origins, names: Sequence[str]) -> list[Node]:
    """By path or op, in the graph or in the program that it came from. Raises InputError."""
    chosen: dict[Node, None] = {}
    for name in names:
        nodes = [
            node
            for node in with_inner(graph.nodes)
            if any(name in (n.path, n.op) for n in (node, *origins.get(node, ())))
        ]
        if not nodes:
            raise InputError(f"--keep-fp32 {name}: the model has no node and no op of that name.")
        chosen |= dict.fromkeys(nodes)
    return list(chosen)


def cast_up(program: Graph, origins: Origins) -> list[Node]:
    """What a program computes between two casts, as transformers does in its norms.

    In a float32 model both casts are idle, and the export drops them. A product marks the way back to the next pair.
    """
    real = {source for node, sources in origins.items() if node.op in ops.CASTS for source in sources}
    casts = [node for node in program.nodes if node.op in CASTS and node not in real]
    after = _reached(casts, lambda node: (each for name in node.outputs for each in program.consumers[name]))
    before = _reached(casts, lambda node: (program.producer[name] for name in node.inputs if name in program.producer))
    between = after & before
    return [node for node, sources in origins.items() if not between.isdisjoint(sources)]


def _reached(casts: Sequence[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = set[Node](), list(casts)
    while pending:
        for node in step(pending.pop()):
            if node not in found and not (node.op in CASTS or PRODUCT.match(node.op)):
                found.add(node)
                pending.append(node)
    return found
