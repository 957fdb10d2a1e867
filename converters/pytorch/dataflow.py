"""A program as steps joined by named tensors, each of which has one value.

An in-place op also changes every view of what it writes. Where such a view is read later, the op gets a further
output, a version, named `view@op`. So each step's outputs depend on its listed inputs and on weights alone.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from opblame.converters.pytorch import internals
from opblame.converters.pytorch.arrays import is_value


@dataclass(eq=False)
class Step:
    node: fx.Node
    results: dict[fx.Node, int | None]
    """The node itself, or the getitem nodes that are folded into it, with their positions."""
    reads: dict[fx.Node, str] = field(default_factory=dict)
    """The name of what each node holds when this step begins."""
    versions: dict[fx.Node, str] = field(default_factory=dict)
    frees: list[fx.Node] = field(default_factory=list)
    """What no later step reads."""

    @property
    def outputs(self) -> dict[fx.Node, str]:
        return {node: node.name for node in self.results if is_value(node.meta.get("val"))} | self.versions


class Dataflow:
    def __init__(self, program: ExportedProgram) -> None:
        self.program = program
        self.nodes: dict[str, fx.Node] = {node.name: node for node in program.graph.nodes}
        self.inputs: list[fx.Node] = []
        self.fixed: dict[fx.Node, Any] = {}
        """Weights, constant arguments and subgraphs."""
        self._sort_inputs()
        self.steps = [_step(node) for node in program.graph.nodes if node.op == "call_function" and not _folded(node)]
        self.written: set[fx.Node] = set()
        returned = program.graph.output_node().args[0]
        assert isinstance(returned, list | tuple)
        self.returned = [
            node
            for node, spec in zip(returned, program.graph_signature.output_specs, strict=True)
            if spec.kind == OutputKind.USER_OUTPUT and isinstance(node, fx.Node)
        ]
        self.returns_constant = any(isinstance(value, int | float | str) for value in returned)
        latest = self._link()
        self.outputs = [latest.get(node, node.name) for node in self.returned]
        self.listed = self._listed()

    def _sort_inputs(self) -> None:
        weights = {**self.program.state_dict, **self.program.constants}
        placeholders = self.program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, self.program.graph_signature.input_specs, strict=True):
            if isinstance(spec.arg, ConstantArgument):
                self.fixed[node] = spec.arg.value
            elif spec.kind == InputKind.USER_INPUT:
                self.inputs.append(node)
            else:
                self.fixed[node] = torch.empty(0) if spec.kind == InputKind.TOKEN else weights[spec.target]
        for node in self.program.graph.find_nodes(op="get_attr"):
            self.fixed[node] = operator.attrgetter(node.target)(self.program.graph_module)

    def _link(self) -> dict[fx.Node, str]:
        """Fill in the steps, and return the last version of everything that has one."""
        last_read = {node: index for index, step in enumerate(self.steps) for node in step.results}
        last_read |= {node: index for index, step in enumerate(self.steps) for node in step.node.all_input_nodes}
        last_read |= dict.fromkeys(self.returned, len(self.steps))
        for node, index in last_read.items():
            if index < len(self.steps):
                self.steps[index].frees.append(node)
        latest: dict[fx.Node, str] = {}
        bases: dict[fx.Node, fx.Node] = {}
        views: dict[fx.Node, list[fx.Node]] = {}
        for index, step in enumerate(self.steps):
            step.reads = {node: latest.get(node, node.name) for node in step.node.all_input_nodes}
            for base in dict.fromkeys(bases.get(node, node) for node in written_by(step.node)):
                self.written.add(base)
                views[base] = [view for view in views.get(base, [base]) if last_read[view] > index]
                for view in views[base]:
                    step.reads[view] = latest.get(view, view.name)
                    step.versions[view] = latest[view] = f"{view.name}@{step.node.name}"
            if source := internals.viewed_by(step.node):
                base = bases.get(source, source)
                bases |= dict.fromkeys(step.results, base)
                views.setdefault(base, [base]).extend(step.results)
        return latest

    def _listed(self) -> list[Step]:
        """All steps but assertions, and the arithmetic on sizes that only they read."""
        needed = set(self.returned)
        listed = []
        for step in reversed(self.steps):
            if any(node in needed or isinstance(node.meta["val"], torch.Tensor) for node in step.outputs):
                listed.append(step)
                needed.update(step.reads)
        return listed[::-1]

    def tensors_read(self, step: Step) -> list[str]:
        return [name for node, name in step.reads.items() if node not in self.fixed or name != node.name]


def subgraphs(node: fx.Node) -> list[fx.GraphModule]:
    owner = node.graph.owning_module
    found = (operator.attrgetter(str(arg.target))(owner) for arg in node.all_input_nodes if arg.op == "get_attr")
    return [module for module in found if isinstance(module, fx.GraphModule)]


def with_inner_nodes(node: fx.Node) -> Iterator[fx.Node]:
    yield node
    for module in subgraphs(node):
        for inner in module.graph.nodes:
            yield from with_inner_nodes(inner)


def written_by(node: fx.Node) -> list[fx.Node]:
    written = internals.written_by(node)
    # The wrappers for no_grad and autocast end with their body's arguments. Other subgraphs may not write to theirs.
    for module in subgraphs(node):
        outer = dict(zip(reversed(module.graph.find_nodes(op="placeholder")), reversed(node.args), strict=False))
        for inner in module.graph.nodes:
            for target in written_by(inner):
                while source := internals.viewed_by(target):
                    target = source
                if isinstance(arg := outer.get(target), fx.Node):
                    written.append(arg)
    return written


def _folded(node: fx.Node) -> bool:
    return node.target is operator.getitem and not _folded(node.all_input_nodes[0])


def _step(node: fx.Node) -> Step:
    results: dict[fx.Node, Any] = {user: user.args[1] for user in node.users if _folded(user)}
    return Step(node, {node: None, **results})
