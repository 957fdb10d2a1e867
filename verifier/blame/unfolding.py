"""Puts the nodes of bodies in the place of their holders, so that a search through one graph reaches any depth.

A function is unfolded as it is, and an If as the branch that is taken. A loop becomes its first trip, which has the
shapes of all the others if what it carries keeps its shape.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opblame.converters.backend import Array
from opblame.converters.onnx_nodes import rename_captured
from opblame.converters.process.tensors import Values
from opblame.verifier.graph.bodies import FUNCTION
from opblame.verifier.graph.structure import Body, Graph, Node, with_inner
from opblame.verifier.graph.weights import weight_array

AXES_AS_INPUT = 13
"""The opset from which Unsqueeze takes them so."""


class Unfolding:
    """Of one graph. The tensors that it had keep their names, and a node is named by its path."""

    def __init__(self, graph: Graph, folder: Path) -> None:
        self._folder = folder
        self._own = {node.path: node for node in with_inner(graph.nodes)}
        self._scopes: dict[str, Mapping[str, str]] = {}
        """For a node that came out of a body, the names that the body's tensors now have."""

    def own(self, node: Node) -> Node:
        """The model's node. One that only stands in for a part of a holder is that holder."""
        return self._own[node.name]

    def functions(self, graph: Graph) -> Graph:
        while calls := [node for node in graph.nodes if node.bodies and node.bodies[0].name == FUNCTION]:
            graph = self._spliced(graph, [self._open(node, node.bodies[0]).returning() for node in calls])
        return graph

    def up_to(self, graph: Graph, stuck: Node, runs: Sequence[Values]) -> Graph | None:
        """One level of `stuck` and of what it depends on, where all `runs` take one way. None if there is no such."""
        holders = [node for node in graph.closure(stuck.outputs, ()).nodes if node.bodies]
        parts = [part for node in holders if (part := self._taken(graph, node, runs, node is stuck))]
        return self.functions(self._spliced(graph, parts)) if parts else None

    def _taken(self, graph: Graph, node: Node, runs: Sequence[Values], is_stuck: bool) -> "_Part | None":
        if node.bodies[0].name == FUNCTION:
            return self._open(node, node.bodies[0]).returning()
        if node.op == "If":
            ways = {bool(self._scalar(graph, values, node.operand(0))) for values in runs}
            return self._open(node, node.branch(ways.pop())).returning() if len(ways) == 1 else None
        is_scan, body = node.op == "Scan", node.bodies[0]
        if node.op not in ("Loop", "Scan") or len(body.formals) != len(node.proto.input):
            return None
        trips = [self._trips(graph, node, values) for values in runs]
        if not all(trips):
            return None
        part = self._open(node, body)
        starts = part.scan_trip() if is_scan else part.loop_trip()
        ends = body.outputs if is_scan else body.outputs[1:]
        for at, (result, end) in enumerate(zip(node.proto.output, ends, strict=False)):
            if result and at < len(starts) and self._keeps_shape(graph, runs, starts[at], result):
                part.emit("Identity", [part.names[end]], result)
            elif result and at >= len(starts) and result in runs[0]:
                axis = node.attribute("scan_output_axes", [0] * len(ends))[at - len(starts)]
                rows = [values[result].shape[axis] if result in values else None for values in runs]
                if count := rows[-1] or (trips[-1] if rows[0] == trips[0] else None):
                    part.stack(part.names[end], axis, int(count), result)
        is_whole = {name for each in part.nodes for name in each.outputs}.issuperset(node.outputs)
        return part if is_whole or is_stuck else None

    def _trips(self, graph: Graph, node: Node, values: Values) -> float:
        """At most."""
        if node.op == "Scan":
            first = node.operand(len(node.proto.input) - node.attribute("num_scan_inputs"))
            return (self._shape(graph, values, first) or (0,))[int(node.attribute("scan_input_axes", [0])[0])]
        if node.operand(1) and not self._scalar(graph, values, node.operand(1)):
            return 0
        return max(self._scalar(graph, values, node.operand(0)), 0) if node.operand(0) else np.inf

    def _keeps_shape(self, graph: Graph, runs: Sequence[Values], start: str, result: str) -> bool:
        ended = [values for values in runs if result in values]
        same = all(self._shape(graph, values, start) == values[result].shape for values in ended)
        return bool(ended) and same and graph.is_tensor(start)

    def _shape(self, graph: Graph, values: Values, name: str) -> tuple[int, ...] | None:
        return (
            tuple(graph.weights[name].dims) if name in graph.weights else values[name].shape if name in values else None
        )

    def _scalar(self, graph: Graph, values: Values, name: str) -> float:
        array = weight_array(graph.weights[name], self._folder) if name in graph.weights else values[name].array()
        return float(array.flat[0]) if array.size else 0

    def _open(self, holder: Node, body: Body) -> "_Part":
        outer = self._scopes.get(holder.name, {})
        names = {name: f"{body.place}:{name}" for name in (*body.formals, *body.weights, *body.producer)}
        names |= {name: outer.get(given, given) for name, given in body.passed.items()}
        if body.formals:  # A loop's first values need no node.
            first = 2 if holder.op == "Loop" else 0
            last = len(body.formals) - holder.attribute("num_scan_inputs", 0)
            names |= dict(zip(body.formals[first:last], holder.proto.input[first:last], strict=True))
        return _Part(holder, body, names)

    def _spliced(self, graph: Graph, parts: Sequence["_Part"]) -> Graph:
        weights, types, shell = dict(graph.weights), dict(graph.types), onnx.ModelProto()
        shell.CopyFrom(graph.shell)
        instead: dict[Node, list[Node]] = {}
        for part in parts:
            body, names = part.body, part.names
            instead[part.holder] = [*part.before, *(_moved(node, names) for node in body.nodes), *part.nodes]
            self._scopes |= {node.path: names for node in body.nodes}
            self._own |= {node.name: self.own(part.holder) for node in (*part.before, *part.nodes)}
            for name in body.weights.keys() - body.passed.keys():
                weights[names[name]] = weight = onnx.TensorProto()
                weight.CopyFrom(body.weights[name])
                weight.name = names[name]
            weights |= part.weights
            types = {names[name]: kind for name, kind in body.types.items() if name in names} | types
            known = {entry.domain for entry in shell.opset_import}
            shell.opset_import.extend(entry for entry in body.shell.opset_import if entry.domain not in known)
        # What lies behind a result that could not be stood in for is left out, and the rest of its body is kept live.
        nodes: list[Node] = []
        made, outputs = {*weights, *(value.name for value in graph.inputs)}, list(graph.outputs)
        for node in (each for old in graph.nodes for each in instead.get(old, [old])):
            if made.issuperset(node.inputs):
                nodes.append(replace(node, index=len(nodes)))
                made.update(node.outputs)
        outputs += [part.names[name] for part in parts if part.body.formals for name in part.body.outputs]
        outputs = [name for name in outputs if name in made]
        return replace(graph, nodes=nodes, outputs=outputs, weights=weights, types=types, shell=shell, path=None)


@dataclass
class _Part:
    """A body, with the nodes that feed it and those that make its holder's results of its own."""

    holder: Node
    body: Body
    names: dict[str, str]
    before: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    weights: dict[str, onnx.TensorProto] = field(default_factory=dict)

    def returning(self) -> "_Part":
        results = self.holder.outputs if self.body.name == FUNCTION else self.holder.proto.output
        for name, result in zip(self.body.outputs, results, strict=True):
            if result:
                self.emit("Identity", [self.names[name]], result)
        return self

    def loop_trip(self) -> Sequence[str]:
        """Returns the first values of what is carried."""
        vectors = {value.name for value in self.body.inputs if value.dims == (1,)}
        for name, value in zip(self.body.formals, (np.array(0, np.int64), np.array(True)), strict=False):
            self.names[name] = self._constant(value[None] if name in vectors else value)
        return self.holder.proto.input[2:]

    def scan_trip(self) -> Sequence[str]:
        """Likewise."""
        given, count = self.holder.proto.input, self.holder.attribute("num_scan_inputs")
        axes, zero = self.holder.attribute("scan_input_axes", [0] * count), self._constant(np.array(0, np.int64))
        for name, whole, axis in zip(self.body.formals[-count:], given[-count:], axes, strict=True):
            self.before.append(_node("Gather", [whole, zero], self.names[name], axis=axis))
        return given[:-count]

    def stack(self, row: str, axis: int, count: int, result: str) -> None:
        one = f"{result}:row"
        if any(not entry.domain and entry.version < AXES_AS_INPUT for entry in self.body.shell.opset_import):
            self.emit("Unsqueeze", [row], one, axes=[axis])
        else:
            self.emit("Unsqueeze", [row, self._constant(np.array([axis], np.int64))], one)
        self.emit("Gather", [one, self._constant(np.zeros(count, np.int64))], result, axis=axis)

    def emit(self, op: str, inputs: Sequence[str], output: str, **attributes: int | list[int]) -> None:
        self.nodes.append(_node(op, inputs, output, **attributes))

    def _constant(self, array: Array) -> str:
        name = f"opblame:{self.body.place}:{len(self.weights)}"
        self.weights[name] = numpy_helper.from_array(array, name)
        return name


def _node(op: str, inputs: Sequence[str], output: str, **attributes: int | list[int]) -> Node:
    proto = helper.make_node(op, inputs, [output], None, None, None, None, **attributes)
    return Node(f"opblame:{output}", op, tuple(inputs), (output,), 0, proto)


def _moved(node: Node, names: Mapping[str, str]) -> Node:
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    proto.input[:] = [name and names[name] for name in proto.input]
    proto.output[:] = [name and names[name] for name in proto.output]
    rename_captured(proto, names.__getitem__)
    inputs, outputs = (tuple(dict.fromkeys(names[name] for name in each)) for each in (node.inputs, node.outputs))
    return replace(node, name=node.path, inputs=inputs, outputs=outputs, proto=proto, body=None)
