"""Makes a TorchScript file of its own from a few nodes of another."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opblame.converters.process.tensors import Tensor
from opblame.converters.pytorch.arrays import from_array, to_array
from opblame.converters.torchscript.dataflow import Step, Value, captured, is_tensor
from opblame.converters.torchscript.loading import Loaded

NUMBERS = {"IntType": "aten::Int", "FloatType": "aten::Float", "BoolType": "aten::Bool"}


class Excerpt:
    def __init__(self, loaded: Loaded, names: Collection[str], traced: Mapping[str, Tensor]) -> None:
        self._loaded, self._flow, self._traced = loaded, loaded.flow, traced
        self._graph: Any = torch._C.Graph()
        self._inputs: dict[str, Value] = {}
        self._made: dict[Value, Value] = {}
        self._named: dict[str, Value] = {}
        asked = [step for step in self._flow.steps if step.name in names]
        views = {view for step in asked for view in self._flow.viewing(step)}
        steps = [step for step in self._flow.steps if step in views or step in asked]
        for step in steps:
            self._add(step)
        inside = {name for step in steps for name in step.reads}
        outside = {*loaded.outputs, *(name for step in self._flow.steps if step not in steps for name in step.reads)}
        made = [name for step in asked for name in step.outputs]
        self.outputs = [name for name in made if name in self._named and (name in outside or name not in inside)]
        if any("@" in name and name not in self._named for name in made):
            self.outputs = []  # An overwritten tensor is missing, and the fault may be just there.

    def write(self, folder: Path) -> bool:
        """False unless it gives what these nodes gave in the whole module."""
        graph = self._graph
        for name in self.outputs:
            graph.registerOutput(self._named[name])
        graph.makeMultiOutputIntoTuple()
        function = torch._C._create_function_from_graph("forward", graph)
        inputs = [self._traced[name].array() for name in self._inputs]
        expected = [self._traced[name].array() for name in self.outputs]
        results = function(*(from_array(array, torch.empty(0)) for array in inputs))
        for result, array in zip(results, expected, strict=True):
            if to_array(result).tobytes() != array.tobytes():
                return False
        torch.jit.save(function, str(folder / "model.pt"))
        np.savez(folder / "inputs.npz", *inputs)
        np.savez(folder / "expected.npz", *expected)
        return all(array.dtype.isbuiltin == 1 for array in (*inputs, *expected))

    def _add(self, step: Step) -> None:
        self._copy(step.node, step)
        for tap in self._flow.taps:
            if tap.name in step.outputs and (tap.after is step.node or tap.value.node() is tap.after):
                if tap.after is not step.node and tap.value not in self._made:
                    self._copy(tap.after, step)
                if (value := self._made.get(self._flow.resolve(tap.value))) is not None:
                    self._named[tap.name] = value

    def _copy(self, node: Any, step: Step) -> None:
        operands = {value: self._read(value, step) for value in captured(node)}
        copy = self._graph.appendNode(self._graph.createClone(node, operands.__getitem__))
        self._made |= zip(node.outputs(), copy.outputs(), strict=True)

    def _read(self, value: Value, step: Step) -> Value:
        value = self._flow.resolve(value)
        if name := self._flow.names_at[step].get(value):
            if name not in self._named and name not in self._inputs:
                self._inputs[name] = self._graph.addInput().setType(torch._C.TensorType.get())
            self._made[value] = tensor = self._named.get(name) or self._inputs[name]
            return tensor if is_tensor(value) else self._graph.insert(NUMBERS[value.type().kind()], [tensor])
        if value not in self._made:
            if value.node().kind() in ("prim::GetAttr", "prim::Param"):
                fixed = self._fixed(value)
                self._made[value] = self._graph.insertConstant(fixed.detach() if torch.is_tensor(fixed) else fixed)
            else:
                self._copy(value.node(), step)
        return self._made[value]

    def _fixed(self, value: Value) -> Any:
        """An attribute, or an argument that was left at its default."""
        node = value.node()
        if node.kind() == "prim::GetAttr":
            return getattr(self._fixed(self._flow.resolve(node.input())), node.s("name"))
        return [self._loaded.inlined, *self._loaded.signature.call(self._loaded.example)][value.offset()]
