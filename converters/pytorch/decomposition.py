"""Follows a program's tensors through the exporter's decomposition, which renames and replaces nodes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from opblame.converters.pytorch import internals
from opblame.converters.pytorch.dataflow import Dataflow, Step

# Keys of `fx.Node.meta`. The first is on the program's own nodes, the others on the decomposed ones.
NAME = "opblame_name"
ORIGIN = "opblame_origin"
HOLDS = "opblame_holds"


class Decomposition:
    def __init__(self, flow: Dataflow) -> None:
        self.steps = {step.node.name: step for step in flow.steps}
        self.writers = {name: step for step in flow.steps for name in step.versions.values()}
        self.listed = {step.node.name for step in flow.listed}
        self.failed = ""
        """The node at which decomposition stopped."""
        self.sizes: dict[object, Step] = {}
        for step in flow.listed:
            if isinstance(size := step.node.meta.get("val"), torch.SymInt):
                self.sizes.setdefault(size.node.expr, step)
        for name, node in flow.nodes.items():
            node.meta[NAME] = name
            node.meta.pop("from_node", None)  # An earlier export's history, which every new node would deep-copy.

    def run_node(self, original: Callable[..., Any], interpreter: fx.Interpreter, node: fx.Node) -> Any:
        step = self.steps.get(node.meta.get(NAME, "")) if node.op == "call_function" else None
        if not step:
            return original(interpreter, node)
        graph = internals.graph_being_traced()
        if graph:
            # A write through a view reaches the other views only when they are next read.
            reads = {read.name: name for read, name in step.reads.items()}
            for arg in node.all_input_nodes:
                if (name := reads.get(arg.meta.get(NAME, ""), "")) in self.writers:
                    _mark(interpreter.env[arg], name)
                    _claim(graph, self.writers[name])
        try:
            result = original(interpreter, node)
        except Exception:
            self.failed = step.node.name if step.node.name in self.listed else ""
            raise
        if graph:
            for held, position in step.results.items():
                _mark(result if position is None else result[position], held.name)
            _claim(graph, step)
        return result

    def origin(self, node: fx.Node) -> str:
        """The program's node that a decomposed node came from; empty for the exporter's own checks of sizes."""
        if step := self._size_step(node):
            return step.node.name
        if (name := node.meta.get(ORIGIN)) in self.listed:
            return str(name)
        # Casts and sizes are put in later, for the sake of the node that reads them.
        return next(filter(None, map(self.origin, node.users)), "") if name is None else ""

    def tensor(self, node: fx.Node) -> str:
        """The program's tensor that a decomposed node holds; empty for a decomposition's intermediate."""
        if step := self._size_step(node):
            return step.node.name
        name, op, dtype = node.meta.get(HOLDS, ("", "", None))
        # Type promotion copies a node's marks to the casts that it puts around it, and may widen the node itself.
        return (
            str(name) if (op, dtype) == (internals.op_name(node), getattr(node.meta.get("val"), "dtype", None)) else ""
        )

    def _size_step(self, node: fx.Node) -> Step | None:
        size = node.meta.get("val")
        return self.sizes.get(size.node.expr) if isinstance(size, torch.SymInt) else None


def _mark(value: Any, name: str) -> None:
    if node := internals.node_holding(value):
        node.meta.setdefault(HOLDS, (name, internals.op_name(node), value.dtype))


def _claim(graph: fx.Graph, step: Step) -> None:
    for node in reversed(graph.nodes):
        if ORIGIN in node.meta:
            break
        node.meta[ORIGIN] = step.node.name
