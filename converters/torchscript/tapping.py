"""Runs a copy of a graph that hands over some of its values as it makes them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from opblame.converters.torchscript.dataflow import Tap, is_tensor, nested

Listener = Callable[[str, torch.Tensor], None]

_listeners: list[Listener] = []
_library = torch.library.Library("opblame", "DEF")  # type: ignore[no-untyped-call]
# As an op with unknown effects, it is neither dropped nor moved past a write.
_library.define("tap(Tensor value, str name) -> ()", alias_analysis="CONSERVATIVE")  # type: ignore[no-untyped-call]
_library.impl("tap", lambda value, name: _listeners[-1](name, value), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]


class Tapped:
    def __init__(self, graph: Any, taps: Iterable[Tap]) -> None:
        copy = graph.copy()
        twins = twins_of(graph, copy)
        for tap in taps:
            after = twins[tap.after]
            place = copy.create("prim::Constant", 0).insertAfter(after)
            with copy.insert_point_guard(place):
                value = twins[tap.value]
                value = value if is_tensor(value) else copy.insert("aten::tensor", [value])
                copy.insertNode(copy.create("opblame::tap", [value, copy.insertConstant(tap.name)], 0))
            place.destroy()
        self._function = torch._C._create_function_from_graph("tapped", copy)

    def run(self, arguments: Sequence[object], listener: Listener) -> Any:
        _listeners.append(listener)
        try:
            return self._function(*arguments)
        finally:
            _listeners.pop()


def twins_of(graph: Any, copy: Any) -> dict[Any, Any]:
    """Each node and value of a graph, to its like in a copy."""
    return dict(zip(_parts(graph), _parts(copy), strict=True))


def _parts(graph: Any) -> list[Any]:
    nodes = [inner for node in graph.nodes() for inner in nested(node)]
    return [*graph.inputs(), *nodes, *(value for node in nodes for value in node.outputs())]
