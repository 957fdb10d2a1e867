"""The ONNX model itself, for what the parser does not tell. onnx is imported late, as the rest works without it."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def load(path: Path) -> Any:
    """The model without its external data. A node with no name is named by its key."""
    import onnx

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        model = onnx.ModelProto.FromString(memoryview(content))  # type: ignore[arg-type]
    for index, node in enumerate(model.graph.node):
        node.name = node.name or f"#{index}"
    return model


def reads(node: Any) -> Iterator[str]:
    """The tensors that a node or its subgraphs read."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        yield from (value.name for value in attribute.g.output)
        for inner in attribute.g.node:
            yield from reads(inner)


def remove(graph: Any, key: str) -> list[str]:
    """Takes out a node with all that follows from it, and gives the names of the outputs that went with them."""
    gone: set[str] = set()
    doomed = []
    for index, node in enumerate(graph.node):
        if node.name == key or not gone.isdisjoint(reads(node)):
            gone.update(node.output)
            doomed.append(index)
    if not doomed:
        raise LookupError(f"the model has no node {key}")
    for index in reversed(doomed):
        del graph.node[index]
    lost = [index for index, value in enumerate(graph.output) if value.name in gone]
    return [graph.output.pop(index).name for index in reversed(lost)]
