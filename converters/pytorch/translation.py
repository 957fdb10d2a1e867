"""Follows the exporter as it translates decomposed nodes to ONNX, and carries it past those that it can't.

A node that fails is void, and so is each that reads a void one, as far as the next that holds one of the program's
tensors. That one is a hole: an input of the ONNX graph, to be fed with eager's value.
"""

import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass, RemoveUnusedNodesPass
from torch import fx

from opblame.converters.pytorch import internals
from opblame.converters.pytorch.dataflow import with_inner_nodes
from opblame.converters.pytorch.decomposition import ORIGIN, Decomposition
from opblame.converters.pytorch.describing import op_title
from opblame.converters.pytorch.reasons import reason


class Translation:
    def __init__(self, decomposition: Decomposition) -> None:
        self.decomposition = decomposition
        self.values: dict[fx.Node, ir.Value] = {}
        """For the nodes of the main graph that have one result."""
        self.unsupported: dict[str, str] = {}
        self.holes: list[fx.Node] = []
        self.kept: list[fx.Node] = []
        """What the holes are computed from. They become outputs, so that they are still checked."""
        self.void: set[fx.Node] = set()
        self._failures: dict[fx.Node, str] = {}
        """Those met in type promotion or in a subgraph, before the main graph's translation gets to them."""

    def promote(self, original: Callable[..., Any], interpreter: fx.Interpreter, node: fx.Node) -> Any:
        before = node.target, node.args, node.kwargs, dict(node.meta)
        try:
            return original(interpreter, node)
        except Exception as error:
            if node.op != "call_function":
                raise
            node.target, node.args, node.kwargs, node.meta = before
            self._failures[node] = _why(node, error)
            return node.meta.get("val")

    def translate(
        self, original: Callable[..., None], model: ir.Model, node: fx.Node, values: dict[str, Any], **context: Any
    ) -> None:
        is_inner = context["graph_like"] is not model.graph
        failures = [self._failures[n] for n in with_inner_nodes(node) if n in self._failures]
        blocked = any(arg in self.void for arg in node.all_input_nodes)
        if not failures:
            constants = context["constant_farm"]
            known = len(constants)
            try:
                original(model, node, values, **context)
            except Exception as error:
                failures = [_why(node, error)]
                while len(constants) > known:  # Their nodes never reached the graph.
                    constants.popitem()
        # A getitem has just picked one of its producer's stand-ins, as its readers will again.
        if failures or (blocked and node.target is not operator.getitem):
            values[node.name] = internals.stand_in(node.name, node.meta.get("val"), context["opset"])
        if is_inner:
            if failures:
                self._failures[node] = failures[0]
            return
        origin = self.decomposition.origin(node)
        if failures:
            self.unsupported.setdefault(origin, " ".join(dict.fromkeys(failures)))
        if failures or blocked:
            if self.decomposition.tensor(node):
                self.holes.append(node)
            else:
                self.void.add(node)
        if isinstance(values[node.name], ir.Value):
            self.values[node] = values[node.name]
        for made in reversed(model.graph):
            if ORIGIN in made.metadata_props:
                break
            made.metadata_props[ORIGIN] = origin  # Inlining hands it on to a function's nodes.

    def assemble(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        exported = original(*args, **kwargs)
        if self.unsupported:
            self._close_holes(exported.model)
        return exported

    def _close_holes(self, model: ir.Model) -> None:
        graph = model.graph
        void = {self.values[node] for node in self.void if node in self.values}
        if "" in self.unsupported or void.intersection(graph.outputs):
            raise NotImplementedError(" ".join(self.unsupported.values()))
        graph.inputs.extend(self.values[node] for node in self.holes)
        kept = {self.values[node]: node for node in self._before_holes() if self.values[node] not in graph.outputs}
        graph.outputs.extend(kept)
        self.kept = list(kept.values())
        # A translation that failed half way has left nodes that read the graph's values and belong to no graph.
        for value in [*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)]:
            for reader, position in value.uses():
                if reader.graph is None:
                    reader.replace_input_with(position, None)
        RemoveUnusedNodesPass()(model)
        RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]

    def _before_holes(self) -> list[fx.Node]:
        found: list[fx.Node] = []
        seen = set(self.holes)
        pending = list(self.holes)
        while pending:
            for node in pending.pop().all_input_nodes:
                if node not in seen:
                    seen.add(node)
                    (found if node in self.values and self.decomposition.tensor(node) else pending).append(node)
        return found


def take_origins(graph: ir.Graph) -> dict[ir.Node, list[str]]:
    marks = {node: node.metadata_props.pop(ORIGIN, "") for node in graph.all_nodes()}
    return {node: [marks[node]] if marks[node] else [] for node in graph}


def _why(node: fx.Node, error: Exception) -> str:
    if type(error).__name__ != "DispatchError":
        return f"The exporter's translation of {op_title(node)} failed with {reason(error).rstrip('.')}."
    return f"The exporter has no translation for {op_title(node)}{' on complex tensors' * ('complex' in str(error))}."
