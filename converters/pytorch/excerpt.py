"""Makes a program of its own from a few steps of another."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx

from opblame.converters.backend import Array
from opblame.converters.process.tensors import Tensor
from opblame.converters.pytorch import internals
from opblame.converters.pytorch.arrays import from_array, to_array
from opblame.converters.pytorch.dataflow import Dataflow, Step, written_by


class Excerpt:
    def __init__(self, flow: Dataflow, names: Collection[str], traced: Mapping[str, Tensor]) -> None:
        self.flow = flow
        self.traced = traced
        self.root = torch.nn.Module()
        self.graph = fx.Graph()
        self.inputs: dict[str, torch.Tensor] = {}
        self.made: dict[str, Any] = {}
        """What stands for each of the program's tensors."""
        self.overwritten: set[str] = set()
        steps = [step for step in flow.listed if step.node.name in names]
        for step in steps:
            self._add(step)
        inside = {name for step in steps for name in step.reads.values()}
        outside = {name for step in flow.listed if step.node.name not in names for name in step.reads.values()}
        outside.update(flow.outputs)
        self.outputs = [
            name
            for step in steps
            for node, name in step.outputs.items()
            if isinstance(node.meta["val"], torch.Tensor) and name in self.made and name not in self.overwritten
            if name in outside or name not in inside
        ]
        self.graph.output(tuple(self.made[name] for name in self.outputs))
        for node in self.graph.nodes:
            node.meta = {}

    def _add(self, step: Step) -> None:
        made = self.graph.node_copy(step.node, lambda node: self._read(node, step.reads[node]))
        written = {_root(self.made[step.reads[node]]) for node in written_by(step.node)}
        changed = {name for name, value in self.made.items() if written and _root(value) in written}
        self.overwritten |= changed
        for node, position in step.results.items():
            self.made[node.name] = made if position is None else self.graph.node_copy(node, lambda _: made)
        # Only a view that the excerpt itself has made sees the write. Any other is an input, as the trace has it.
        for node, name in step.versions.items():
            if step.reads[node] in changed:
                self.made[name] = self.made[step.reads[node]]

    def _read(self, node: fx.Node, name: str) -> Any:
        if name not in self.made:
            fixed = node in self.flow.fixed and name == node.name
            value = self.flow.fixed[node] if fixed else from_array(self.traced[name].array(), node.meta["val"])
            plain_name = name.replace("@", "_after_")
            if isinstance(value, fx.GraphModule):
                self.root.add_module(plain_name, value)
                value = self.graph.get_attr(plain_name)
            elif isinstance(value, torch.Tensor) and fixed:
                self.root.register_buffer(plain_name, value.detach().clone())
                value = self.graph.get_attr(plain_name)
            elif isinstance(value, torch.Tensor):
                self.inputs[plain_name] = value
                value = self._placeholder(plain_name)
            self.made[name] = value
        return self.made[name]

    def _placeholder(self, name: str) -> fx.Node:
        node = self.graph.placeholder(name)
        node.target = node.name  # Which, unlike `input`, is safe as the name of a parameter.
        if first := next((other for other in self.graph.nodes if other.op != "placeholder"), None):
            first.prepend(node)
        return node

    def write(self, folder: Path) -> None:
        module = fx.GraphModule(self.root, self.graph)
        _save(folder / "inputs.npz", {name: _portable(value) for name, value in self.inputs.items()})
        torch.export.save(torch.export.export(module, tuple(self.inputs.values())), folder / "model.pt2")
        results = module(*self.inputs.values())
        _save(folder / "expected.npz", dict(zip(self.outputs, map(_portable, results), strict=True)))


def _root(value: object) -> object:
    while isinstance(value, fx.Node) and (source := internals.viewed_by(value)):
        value = source
    return value


def _portable(tensor: torch.Tensor) -> Array:
    """An .npz file can't hold bfloat16 or float8."""
    array = to_array(tensor)
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def _save(path: Path, arrays: Mapping[str, Any]) -> None:
    np.savez(path, **arrays)
