"""A program's inputs and nodes, as JSON for the parent."""

import re
from pathlib import PurePath
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import ConstantArgument, OutputKind

from opblame.converters.process.messages import Description, DynamicAxis, InputEntry, NodeEntry
from opblame.converters.pytorch import internals
from opblame.converters.pytorch.arrays import dtype_name
from opblame.converters.pytorch.dataflow import Dataflow, Step, subgraphs, with_inner_nodes

Ranges = dict[object, tuple[int, int | None]]

FRAME = re.compile(r'File "(?P<file>.+)", line (?P<line>\d+), in .*(?:\n +(?!File ")(?P<code>\S.*))?')
TORCH_FILE = re.compile(r"^<eval_with_key>|(^|[/\\])torch[/\\](_\w+|nn|fx|export|utils|ao|amp|autograd|functional)\b")
ARGUMENT_CHARACTERS = 60
NO_MODULE = "_empty_nn_module_stack"
"""What PyTorch gives as the module of a node that it added itself."""


def describe(flow: Dataflow, guards: internals.Guards) -> Description:
    # Tracing assumes sizes of 2 or more and records that as a bound, but PyTorch runs at 1 too unless a guard objects.
    ranges = {
        symbol: (
            1 if bounds.lower == 2 and _admits_one(symbol, flow, guards) else int(max(bounds.lower, 0)),
            int(bounds.upper) if bounds.upper.is_Integer else None,
        )
        for symbol, bounds in flow.program.range_constraints.items()
        if symbol.is_Symbol
    }
    return {
        "inputs": [_input(node, ranges) for node in flow.inputs],
        "nodes": [_node(step, flow) for step in flow.listed],
        "outputs": list(dict.fromkeys(flow.outputs)),
        "labels": _labels(flow),
        "random": [step.node.name for step in flow.listed if any(map(_is_random, with_inner_nodes(step.node)))],
    }


def _labels(flow: Dataflow) -> dict[str, str]:
    signature = flow.program.graph_signature
    results = [spec.arg for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
    pairs = zip(results, internals.result_keys(flow.program), strict=False)
    keys = [key for result, key in pairs if not isinstance(result, ConstantArgument)]
    return {name: key for name, key in reversed(list(zip(flow.outputs, keys, strict=False))) if key}


def op_title(node: fx.Node) -> str:
    target: Any = node.target
    if internals.op_name(node):
        return str(target)
    return f"{getattr(target, 'namespace', None) or target.__module__.lstrip('_')}.{target.__name__}"


def _input(node: fx.Node, ranges: Ranges) -> InputEntry:
    fake = node.meta["val"]
    dims = [*fake.shape, *[2] * fake.is_complex()] if isinstance(fake, torch.Tensor) else []
    return {"name": node.name, "dtype": dtype_name(fake), "dims": [_axis(dim, ranges) for dim in dims]}


def _axis(dim: int | torch.SymInt, ranges: Ranges) -> int | DynamicAxis:
    if isinstance(dim, int):
        return dim
    size = dim.node.expr
    if size.is_number:
        return int(size)
    symbol = min(size.free_symbols, key=str)
    scale, shift = size.coeff(symbol), size.subs(symbol, 0)
    if not (scale.is_Integer and shift.is_Integer and size == scale * symbol + shift):
        return {"symbol": str(size)}
    low, high = ranges.get(symbol, (0, None))
    return {"symbol": str(symbol), "scale": int(scale), "shift": int(shift), "low": low, "high": high}


def _admits_one(symbol: object, flow: Dataflow, guards: internals.Guards) -> bool:
    """Whether the example's sizes pass the guards with this one at 1."""

    def resized(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty([*map(resized, value.shape)], dtype=value.dtype, device="meta")
        if isinstance(value, torch.SymInt):
            size = value.node.expr.subs(symbol, 1)
            return int(size) if size.is_number else value.node.hint
        return value

    try:
        guards([resized(node.meta["val"]) for node in internals.user_placeholders(flow.program)])
    except Exception:
        return False
    return True


def _node(step: Step, flow: Dataflow) -> NodeEntry:
    # A no_grad or autocast wrapper has no place in the source, but the nodes in it do.
    inner = (node for module in subgraphs(step.node) for node in module.graph.nodes if node.op == "call_function")
    meta = next((node.meta for node in (step.node, *inner) if node.meta.get("stack_trace")), step.node.meta)
    modules = [path for path, _ in (meta.get("nn_module_stack") or {}).values() if not path.startswith(NO_MODULE)]
    return {
        "name": step.node.name,
        "op": op_title(step.node),
        "inputs": flow.tensors_read(step),
        "outputs": list(step.outputs.values()),
        "module": modules[-1] if modules else "",
        "source": _source(meta.get("stack_trace") or ""),
        "arguments": _arguments(step.node),
        "condition": _condition(step),
        "empty": [name for node, name in step.outputs.items() if _is_always_empty(node.meta.get("val"))],
    }


def _arguments(node: fx.Node) -> str:
    def is_fixed(value: object) -> bool:
        return all(map(is_fixed, value)) if isinstance(value, list | tuple) else not isinstance(value, fx.Node)

    fixed = {name: value for name, value in internals.arguments(node).items() if value is not None and is_fixed(value)}
    return " ".join(f"{name}={str(value)[:ARGUMENT_CHARACTERS]}" for name, value in fixed.items())


def _condition(step: Step) -> str:
    predicate = step.node.args[0] if op_title(step.node) == "higher_order.cond" else None
    return step.reads.get(predicate, "") if isinstance(predicate, fx.Node) else ""


def _is_always_empty(fake: object) -> bool:
    return isinstance(fake, torch.Tensor) and any(isinstance(size, int) and not size for size in fake.shape)


def _source(stack_trace: str) -> str:
    frames = list(FRAME.finditer(stack_trace))
    own = [frame for frame in frames if not TORCH_FILE.search(frame["file"])]
    frames = own or [frame for frame in frames if "torch/nn/" in frame["file"]]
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
