"""Runs a program one step at a time."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from opblame.converters.backend import Array
from opblame.converters.pytorch import internals
from opblame.converters.pytorch.arrays import from_array
from opblame.converters.pytorch.dataflow import Dataflow, Step
from opblame.converters.pytorch.describing import op_title
from opblame.converters.pytorch.reasons import reason

UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


class RejectedError(Exception):
    """The program would not run on its inputs."""


class Eager:
    """One run. It holds each value only until its last reader, and leaves the program's weights as they were."""

    def __init__(self, flow: Dataflow, feeds: Mapping[str, Array], device: str = "cpu") -> None:
        self.flow = flow
        self.device = torch.device(device)
        self.values = {node: self.placed(from_array(feeds[node.name], node.meta["val"])) for node in flow.inputs}
        torch.manual_seed(0)

    def __getitem__(self, node: fx.Node) -> Any:
        if node not in self.values:
            value = self.flow.fixed[node]
            # Batch norm in training updates its buffers, though its schema does not say so.
            if isinstance(value, torch.Tensor):
                may_change = node in self.flow.written or not isinstance(value, torch.nn.Parameter)
                value = value.detach().to(self.device, copy=may_change)
            self.values[node] = self.placed(value)
        return self.values[node]

    def steps(self) -> Iterator[Step]:
        for step in self.flow.steps:
            yield step
            for node in step.frees:
                self.values.pop(node, None)

    def run(self, step: Step) -> None:
        target: Any = step.node.target
        args, kwargs = fx.map_arg(self._aimed(step.node), self.__getitem__)
        result = target(*args, **kwargs)
        if internals.op_name(step.node) in UNINITIALISED:
            result.zero_()  # As the exporter does. What the memory happened to hold can't be compared.
        for node, position in step.results.items():
            self.values[node] = result if position is None else result[position]

    def trace(self, guards: internals.Guards, outputs_only: bool) -> Iterator[tuple[str, Any]]:
        """Each tensor as soon as it is made, before a later step can write to it, and then the outputs."""
        wanted = set() if outputs_only else set(self.flow.listed)
        place = ""
        try:
            guards([self[node] for node in internals.user_placeholders(self.flow.program)])
            for step in self.steps():
                place = f"{step.node.name} ({op_title(step.node)}): "
                self.run(step)
                if step in wanted:
                    yield from ((name, self[node]) for node, name in step.outputs.items())
            place = ""
            if self.device.type == "cuda":
                torch.cuda.synchronize()  # A kernel's error comes only now.
        except Exception as error:
            raise RejectedError(place + reason(error)) from error
        yield from zip(self.flow.outputs, map(self.__getitem__, self.flow.returned), strict=True)

    def placed(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self.device)
        if isinstance(value, fx.GraphModule) and self.device.type != "cpu":
            value = copy.deepcopy(value)
            for module in value.modules():
                for node in module.graph.nodes:
                    node.args, node.kwargs = self._aimed(node)
                module.recompile()
        return value

    def _aimed(self, node: fx.Node) -> Any:
        """A node's arguments, with this run's device for the one that was saved."""
        args = node.args
        if getattr(node.target, "__name__", "") == "wrap_with_autocast" and args[0] == "cpu":
            args = (self.device.type, *args[1:])
        return fx.node.map_aggregate((args, node.kwargs), lambda a: self.device if isinstance(a, torch.device) else a)
