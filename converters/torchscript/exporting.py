"""Exports a module with PyTorch's TorchScript exporter, and carries that past the ops which it can't translate."""

import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx
import torch

from opblame.converters.process.messages import DynamicAxis, Exported, Failed
from opblame.converters.pytorch.arrays import is_value
from opblame.converters.pytorch.reasons import reason
from opblame.converters.torchscript import internals
from opblame.converters.torchscript.dataflow import Node, nested
from opblame.converters.torchscript.lineage import HOLE, Lineage
from opblame.converters.torchscript.loading import Loaded, load_inlined
from opblame.converters.torchscript.tapping import twins_of

UNLISTED = "-"
"""The label of sizes, lists and whatever else is no node of the model."""


class Exporter:
    def __init__(self, loaded: Loaded, opset: int | None = None) -> None:
        self._loaded, self._opset = loaded, opset
        self._steps = {step.name: step for step in loaded.flow.steps if step.outputs}
        self._unsupported: dict[str, str] = {}
        self._is_blind = False
        """There is a hole of unknown type, so that a later translation may fail only for that."""

    def export(self, fold: bool, folder: Path) -> Exported | Failed:
        path = Path(tempfile.mkdtemp(dir=folder)) / "model.onnx"
        try:
            self._export(fold, path)
            model = onnx.load(path, load_external_data=False)
            lineage = Lineage(model, self._loaded)
            if self._unsupported:
                lineage.close_holes(self._unsupported.keys())
                onnx.save(model, path)
            return lineage.describe(str(path), self._unsupported)
        except Exception as error:
            traceback.print_exc()
            return {"failure": f"The exporter failed with {_short(error)}", "unsupported": self._unsupported}

    def _export(self, fold: bool, path: Path) -> None:
        loaded = self._loaded
        module = load_inlined(loaded.model)
        twins = twins_of(loaded.graph, graph := module.forward.graph)
        labels = {inner: UNLISTED for node in graph.nodes() for inner in nested(node)}
        labels |= {twins[inner]: name for name, step in self._steps.items() for inner in nested(step.node)}
        makers = {output: name for name, step in self._steps.items() for output in step.outputs}
        labels |= {twins[tap.after]: makers[tap.name] for tap in loaded.flow.taps if tap.name in makers}
        internals.label(labels)
        _flatten_result(graph, loaded.result)
        outputs = tuple(loaded.run(loaded.example).values())
        dynamic = {
            value["name"]: {at: dim["symbol"].replace("?", "axis") for at, dim in _dynamic(value["dims"])}
            for value in loaded.inputs
        }
        with internals.watch_export(self._translate, outputs):
            torch.onnx.export(
                module,
                self._arguments(graph),
                str(path),
                dynamo=False,
                opset_version=self._opset,
                input_names=list(dynamic),
                output_names=loaded.outputs,
                dynamic_axes=dynamic,
                do_constant_folding=fold,
            )

    def _arguments(self, graph: Any) -> tuple[Any, ...]:
        """Those that were given, which are then not optional. The others become their defaults."""
        signature, example = self._loaded.signature, self._loaded.example
        given = signature.given(example)
        with graph.insert_point_guard(next(iter(graph.nodes()), graph.return_node())):
            for at, argument in reversed(list(enumerate(signature.arguments, 1))):
                value = list(graph.inputs())[at]
                if argument.name not in given:
                    value.replaceAllUsesWith(graph.insertConstant(argument.default_value))
                    graph.eraseInput(at)
                elif value.type().kind() == "OptionalType":
                    value.setType(value.type().getElementType())
        pairs = zip(signature.arguments, signature.call(example), strict=True)
        return tuple(value for argument, value in pairs if argument.name in given)

    def _translate(self, function: Callable[..., Any] | None, context: Any, *inputs: Any, **attributes: Any) -> Any:
        node = context.original_node
        try:
            if function:
                return function(context, *inputs, **attributes)
            why = f"The exporter has no translation for {node.kind()}."
        except Exception as error:
            why = f"The exporter's translation of {node.kind()} failed with {_short(error).rstrip('.')}."
        name = internals.label_of(node)
        is_whole_step = name in self._steps and not list(self._steps[name].node.blocks())
        if not self._is_blind or (is_whole_step and not function):
            self._unsupported.setdefault(name if name in self._steps else node.kind(), why)
        made = self._hole(context, node, list(_tensors(inputs)), name)
        self._is_blind |= not all(map(_is_usable, made))
        return made[0] if len(made) == 1 else made

    def _hole(self, context: Any, node: Node, inputs: list[Any], name: str) -> list[Any]:
        if not node.outputsSize():
            return []
        hole = context.op(HOLE, *inputs, outputs=node.outputsSize())
        made = list(hole) if isinstance(hole, tuple) else [hole]
        step, loaded = self._steps.get(name), self._loaded
        is_dynamic = any(True for value in loaded.inputs for _ in _dynamic(value["dims"]))
        if step and step.node.kind().rstrip("_") == node.kind().rstrip("_"):
            for value, output in zip(made, step.outputs, strict=False):
                if (like := loaded.seen.get(output)) is not None:
                    kind: Any = torch._C.TensorType.create_from_tensor(torch.empty(0, dtype=like.dtype))
                    value.setType(kind.with_sizes([None if is_dynamic else size for size in like.shape]))
        return made


def _flatten_result(graph: Any, example: object) -> None:
    """Make each tensor an output of its own. The exporter takes no dict, and would make a sequence of a list."""
    values = list(_unpacked(graph, next(iter(graph.outputs())), example))
    result = graph.appendNode(graph.create("prim::TupleConstruct", values)).output()
    result.setType(torch._C.TupleType([value.type() for value in values]))
    graph.eraseOutput(0)
    graph.registerOutput(result)


def _unpacked(graph: Any, value: Any, example: object) -> Iterator[Any]:
    if not isinstance(example, dict | list | tuple):
        yield from [value] if is_value(example) else []
        return
    items, kind = list(example.values() if isinstance(example, dict) else example), value.type()
    if isinstance(example, dict):
        if value.node().kind() != "prim::DictConstruct" or value.node().inputsSize() != 2 * len(items):
            raise NotImplementedError("the module returns a dict that it fills step by step. Return a tuple.")
        parts = list(value.node().inputs())[1::2]
    else:
        is_list = isinstance(example, list)
        node = graph.appendNode(graph.create(f"prim::{'List' if is_list else 'Tuple'}Unpack", [value], len(items)))
        kinds = [kind.getElementType()] * len(items) if is_list else kind.elements()
        parts = [part.setType(each) for part, each in zip(node.outputs(), kinds, strict=True)]
    for part, item in zip(parts, items, strict=True):
        yield from _unpacked(graph, part, item)


def _dynamic(dims: list[int | DynamicAxis]) -> Iterator[tuple[int, DynamicAxis]]:
    return ((at, dim) for at, dim in enumerate(dims) if not isinstance(dim, int))


def _tensors(values: Any) -> Iterator[Any]:
    for value in values:
        if value.node().kind() == "prim::ListConstruct":
            yield from _tensors(value.node().inputs())
        elif value.node().kind() != "prim::Constant":
            yield value


def _is_usable(hole: Any) -> bool:
    """Whether a translation can read it. A quantised one lacks its scale."""
    kind = hole.type()
    return kind.kind() == "TensorType" and kind.dim() is not None and not (kind.scalarType() or "").startswith("Q")


def _short(error: Exception) -> str:
    return reason(error).partition("[Caused by the value")[0].strip()
