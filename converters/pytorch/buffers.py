"""The buffers that a program writes and its outputs read."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export.graph_signature import OutputKind

from opblame.converters.backend import Array, Feeds
from opblame.converters.pytorch import internals
from opblame.converters.pytorch.arrays import from_array, to_array
from opblame.converters.pytorch.dataflow import Dataflow, written_by
from opblame.converters.pytorch.messages import State
from opblame.converters.pytorch.replaying import Call, remembers

OVERWRITING = ("copy_", "zero_", "fill_")
MOST_TRIED_ALONE = 16


def kept_state(flow: Dataflow, guards: internals.Guards, feeds: Feeds) -> list[State]:
    program = _Program(flow, guards)
    read = [buffer for buffer in program.writers if _is_read_back(flow, buffer)]
    arrays = [feeds[node.name] for node in flow.inputs]
    shown = read if read and remembers(partial(program.keeping, read), arrays) else []
    if 1 < len(shown) <= MOST_TRIED_ALONE:
        shown = [buffer for buffer in read if remembers(partial(program.keeping, [buffer]), arrays)] or read
    listed = {step.node.name for step in flow.listed}
    return [
        {
            "names": [program.targets[buffer] for buffer in buffers],
            "nodes": [node.name for buffer in buffers for node in program.writers[buffer] if node.name in listed],
            "shown": buffers is shown,
        }
        for buffers in (shown, [buffer for buffer in read if buffer not in shown])
        if buffers
    ]


class _Program:
    def __init__(self, flow: Dataflow, guards: internals.Guards) -> None:
        self.flow, self.guards = flow, guards
        graph, signature = flow.program.graph, flow.program.graph_signature
        self.placeholders = graph.find_nodes(op="placeholder")
        specs = zip(self.placeholders, signature.input_specs, strict=True)
        self.targets = {node: spec.target for node, spec in specs if spec.target}
        by_target = {target: node for node, target in self.targets.items()}
        self.writers: dict[fx.Node, list[fx.Node]] = {}
        for step in flow.steps:
            for base in dict.fromkeys(map(_base, written_by(step.node))):
                if base in self.targets:
                    self.writers.setdefault(base, []).append(step.node)
        # A program that was decomposed writes nothing. It returns each buffer's next value.
        self.updates = {
            at: by_target[spec.target]
            for at, spec in enumerate(signature.output_specs)
            if spec.kind != OutputKind.USER_OUTPUT and spec.target in by_target
        }
        returned: Any = graph.output_node().args[0]
        makers = {node: step.node for step in flow.steps for node in step.results}
        for at, buffer in self.updates.items():
            self.writers.setdefault(buffer, []).append(makers.get(returned[at], returned[at]))
        self.results = [at for at, spec in enumerate(signature.output_specs) if spec.kind == OutputKind.USER_OUTPUT]

    @contextmanager
    def keeping(self, kept: Collection[fx.Node]) -> Iterator[Call]:
        """The program, with these buffers carried from call to call."""
        flow = self.flow
        changing = [
            node
            for node in self.targets
            if node in self.writers or not isinstance(flow.fixed[node], torch.nn.Parameter)
        ]
        state = {node: flow.fixed[node].detach().clone() for node in kept}

        def call(arrays: Sequence[Array]) -> list[Array]:
            values = flow.fixed | {node: _copy(flow.fixed[node]) for node in changing if node not in state} | state
            values |= {node: from_array(a, node.meta["val"]) for node, a in zip(flow.inputs, arrays, strict=True)}
            self.guards([values[node] for node in internals.user_placeholders(flow.program)])
            torch.manual_seed(0)
            outputs = flow.program.graph_module(*(values[node] for node in self.placeholders))
            state.update({buffer: outputs[at].clone() for at, buffer in self.updates.items() if buffer in state})
            return [np.array(to_array(outputs[at])) for at in self.results if isinstance(outputs[at], torch.Tensor)]

        with torch.no_grad():
            yield call


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _base(node: fx.Node) -> fx.Node:
    while source := internals.viewed_by(node.all_input_nodes[0] if internals.is_getitem(node) else node):
        node = source
    return node


def _is_read_back(flow: Dataflow, buffer: fx.Node) -> bool:
    """Whether an output is computed from what the buffer held before the call."""
    old = {buffer.name}
    for step in flow.steps:
        node = step.node
        replaces_all = internals.op_name(node) in OVERWRITING and node.args[0] is buffer
        if any(name in old for read, name in step.reads.items() if not (replaces_all and read is buffer)):
            old.update(step.outputs.values())
    return not old.isdisjoint(flow.outputs)
