"""The private parts of PyTorch's TorchScript exporter that opblame reaches into."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch

from opblame.converters.torchscript.dataflow import Node

_MOVED = "torch.onnx._internal.torchscript_exporter"
_utils: Any = import_module(f"{_MOVED}.utils" if find_spec(_MOVED) else "torch.onnx.utils")

Translate = Callable[..., Any]
"""Takes PyTorch's translation of an op, or None where it has none, and then that translation's arguments."""


def label(labels: Mapping[Node, str]) -> None:
    """Put each node in a scope of that name, which the exporter hands on, and makes the start of ONNX nodes' names.

    Python can't set a scope, but the tracer can, and a node can take on another's.
    """
    names = list(dict.fromkeys(labels.values()))

    def make_scopes(tensor: torch.Tensor) -> torch.Tensor:
        state: Any = torch._C._get_tracing_state()
        for name in names:
            state.push_scope("Module::")
            state.push_scope(f"Node::{name}")
            tensor = tensor.neg()
            state.pop_scope()
            state.pop_scope()
        return tensor

    graph = torch.jit._get_trace_graph(make_scopes, (torch.zeros(1),))[0]  # type: ignore[attr-defined, no-untyped-call]
    scopes = dict(zip(names, graph.findAllNodes("aten::neg"), strict=True))
    for node, name in labels.items():
        node.copyMetadata(scopes[name])


def label_of(node: Node) -> str:
    return str(node.scopeName().rpartition("Node::")[2])


@contextmanager
def watch_export(translate: Translate, outputs: tuple[Any, ...]) -> Iterator[None]:
    """For a module that is already inlined, whose `outputs` are known."""
    registry = _utils.registration.registry
    find = registry.get_function_group

    class Group:
        def __init__(self, name: str) -> None:
            self.own = find(name)

        def get(self, opset: int) -> Callable[..., Any]:
            function = self.own.get(opset) if self.own else None
            return lambda *args, **kwargs: translate(function, *args, **kwargs)

    with (
        patch.object(registry, "get_function_group", lambda name: find(name) if "onnx::" in name else Group(name)),
        patch.object(torch._C, "_jit_pass_onnx_function_substitution"),  # It would replace the scopes.
        patch.object(_utils, "_get_example_outputs", return_value=outputs),
    ):
        yield


def to_program(module: Any, arguments: tuple[Any, ...]) -> torch.export.ExportedProgram:
    from torch._export.converter import TS2EPConverter

    return TS2EPConverter(module, arguments).convert()
