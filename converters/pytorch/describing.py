"""A program's inputs and nodes, as JSON for the parent."""

import re
from pathlib import PurePath
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from opblame.converters.pytorch import internals
from opblame.converters.pytorch.arrays import dtype_name
from opblame.converters.pytorch.dataflow import Dataflow, Step, subgraphs, with_inner_nodes

FRAME = re.compile(r'File "(?P<file>.+)", line (?P<line>\d+), in .*(?:\n +(?!File ")(?P<code>\S.*))?')
TORCH_FILE = re.compile(r"^<eval_with_key>|(^|[/\\])torch[/\\](_\w+|nn|fx|export|utils|ao|amp|autograd|functional)\b")


def describe(flow: Dataflow) -> dict[str, Any]:
    return {
        "inputs": [_input(node, flow.program) for node in flow.inputs],
        "nodes": [_node(step, flow) for step in flow.listed],
        "outputs": list(dict.fromkeys(flow.outputs)),
        "random": [step.node.name for step in flow.listed if any(map(_is_random, with_inner_nodes(step.node)))],
    }


def op_title(node: fx.Node) -> str:
    target: Any = node.target
    if internals.op_name(node):
        return str(target)
    return f"{getattr(target, 'namespace', None) or target.__module__.lstrip('_')}.{target.__name__}"


def _input(node: fx.Node, program: ExportedProgram) -> dict[str, Any]:
    fake = node.meta["val"]
    dims = [*fake.shape, *[2] * fake.is_complex()] if isinstance(fake, torch.Tensor) else []
    return {"name": node.name, "dtype": dtype_name(fake), "dims": [_axis(dim, program) for dim in dims]}


def _axis(dim: int | torch.SymInt, program: ExportedProgram) -> int | dict[str, Any]:
    if isinstance(dim, int):
        return dim
    size = dim.node.expr
    if size.is_number:
        return int(size)
    symbol = min(size.free_symbols, key=str)
    scale, shift = size.coeff(symbol), size.subs(symbol, 0)
    if not (scale.is_Integer and shift.is_Integer and size == scale * symbol + shift):
        return {"symbol": str(size)}
    axis = {"symbol": str(symbol), "scale": int(scale), "shift": int(shift)}
    if bounds := program.range_constraints.get(symbol):
        # Tracing assumes sizes of 2 or more and records that as a bound, but PyTorch runs the program at 1 too.
        axis["low"] = 1 if bounds.lower == 2 else int(max(bounds.lower, 0))
        axis["high"] = int(bounds.upper) if bounds.upper.is_Integer else None
    return axis


def _node(step: Step, flow: Dataflow) -> dict[str, Any]:
    # A no_grad or autocast wrapper has no place in the source, but the nodes in it do.
    inner = (node for module in subgraphs(step.node) for node in module.graph.nodes if node.op == "call_function")
    meta = next((node.meta for node in (step.node, *inner) if node.meta.get("stack_trace")), step.node.meta)
    modules = [path for path, _ in (meta.get("nn_module_stack") or {}).values()]
    return {
        "name": step.node.name,
        "op": op_title(step.node),
        "inputs": flow.tensors_read(step),
        "outputs": list(step.outputs.values()),
        "module": modules[-1] if modules else "",
        "source": _source(meta.get("stack_trace") or ""),
    }


def _source(stack_trace: str) -> str:
    frames = list(FRAME.finditer(stack_trace))
    frames = [frame for frame in frames if not TORCH_FILE.search(frame["file"])] or frames
    if not frames:
        return ""
    file, line, code = frames[-1].groups()
    return f"{PurePath(file.rpartition('site-packages/')[2])}:{line}" + (f": {code.strip()}" if code else "")


def _is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = internals.arguments(node)
    switches = ["train", "training", "dropout", "dropout_p", *["p"] * ("dropout" in internals.op_name(node))]
    return all(given.get(switch) != 0 for switch in switches)
