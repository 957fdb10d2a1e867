"""onnx.reference, node by node, so that an op which it lacks or is too slow at costs only that op."""

import signal
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from itertools import starmap
from mmap import mmap
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opblame.converters import containers, packing
from opblame.converters.backend import Array, Feeds, Program, Result, Settings
from opblame.converters.onnx_nodes import reads, subgraphs
from opblame.converters.process.tensors import map_file
from opblame.converters.reference.evaluator import Evaluator

NODE_CPU_SECONDS = 10
"""Some ops are plain Python loops, and would take hours on a real model's tensors."""


class TooSlow(BaseException):
    """Not an Exception, or the evaluator's own handlers would wrap it."""


def describe() -> dict[str, str]:
    _too_slow.clear()  # Each run begins with this call, and must not depend on the last.
    return {"onnx": onnx.__version__}


def build(model: Path, feeds: Feeds, settings: Settings) -> Program:
    proto = onnx.load(model, load_external_data=False)

    def run(feeds: Feeds) -> Result:
        signal.signal(signal.SIGVTALRM, _interrupt)
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return _run(proto, model.parent, feeds)

    return run


_too_slow: dict[str, int] = {}
"""Op to the smallest input size at which it ran out of time."""


def _run(model: onnx.ModelProto, folder: Path, feeds: Feeds) -> Result:
    weights = {weight.name: weight for weight in model.graph.initializer}
    values: dict[str, Any] = {name: _given(array) for name, array in feeds.items()}
    lost: dict[str, str] = {}
    rejected: set[str] = set()
    names = [output.name for output in model.graph.output]
    steps = [(node, reads(node)) for node in model.graph.node]
    uses = Counter([*names, *(name for _, needed in steps for name in needed)])
    evaluators, mapped = _Evaluators(model), cache(lambda location: map_file(folder / location))
    for node, needed in steps:
        reason = next((lost[name] for name in needed if name in lost), "")
        if not reason:
            inputs = {name: values[name] if name in values else _weight(weights[name], mapped) for name in needed}
            try:
                values |= evaluators.evaluate(node, inputs)
            except TooSlow:
                reason = f"onnx.reference is too slow at {node.op_type}"
            except NotImplementedError:
                reason = f"onnx.reference lacks {node.op_type}"
            except Exception as error:
                reason = f"onnx.reference fails at {node.op_type}: {' '.join(str(error).split())}"[:300]
                rejected.update(node.output)
        if reason:
            lost |= dict.fromkeys(node.output, reason)
        uses.subtract(needed)
        for name in needed:
            if not uses[name]:
                values.pop(name, None)
    outputs = {name: containers.pack(values[name]) for name in names if name in values}
    skipped = {name: lost.get(name, "no node computes it") for name in names if name not in outputs}
    return Result(outputs, skipped, rejected=[name for name in skipped if name in rejected])


def _given(array: Array) -> Any:
    if containers.layout_of(array):
        return containers.unpack(array, keep_types=True)
    return array.astype(object) if array.dtype.kind == "U" else array


def _weight(weight: onnx.TensorProto, mapped: Callable[[str], mmap]) -> Array:
    if weight.data_location != onnx.TensorProto.EXTERNAL:
        return numpy_helper.to_array(weight)
    where = {entry.key: entry.value for entry in weight.external_data}
    raw = np.frombuffer(mapped(where["location"]), np.uint8, int(where["length"]), int(where["offset"]))
    return packing.unpack(raw, helper.tensor_dtype_to_np_dtype(weight.data_type), weight.dims)


class _Evaluators:
    """Making one takes longer than most ops do, so nodes that differ only in their names share it."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._made: dict[Hashable, Any] = {}

    def evaluate(self, node: onnx.NodeProto, inputs: dict[str, Any]) -> dict[str, Any]:
        size = sum(value.size for value in inputs.values() if isinstance(value, np.ndarray))
        if size >= _too_slow.get(node.op_type, size + 1):
            raise TooSlow
        names, kind = [name for name in node.output if name], _kind(node, inputs)
        signal.setitimer(signal.ITIMER_VIRTUAL, NODE_CPU_SECONDS)
        try:
            evaluator = self._made[kind] = self._made.get(kind) or self._make(node, inputs, names)
            results = evaluator.run(None, dict(zip(evaluator.input_names, inputs.values(), strict=True)))
            return dict(zip(names, results, strict=True))
        except TooSlow:
            _too_slow[node.op_type] = size
            raise
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def _make(self, node: onnx.NodeProto, inputs: dict[str, Any], outputs: list[str]) -> Evaluator:
        """A bare node would be evaluated at the newest opset, whatever the model imports."""
        graph = helper.make_graph([node], "node", list(starmap(_declare, inputs.items())), list(map(_declare, outputs)))
        return Evaluator(
            helper.make_model(graph, opset_imports=self._model.opset_import, functions=self._model.functions)
        )


def _kind(node: onnx.NodeProto, inputs: dict[str, Any]) -> Hashable:
    """All that an evaluator is made of. A node with a body, which knows what it captures by name, has its own."""
    if subgraphs(node):
        return tuple(node.output)
    places = {name: place for place, name in enumerate(inputs)}
    return (
        (node.domain, node.op_type, node.overload),
        tuple(attribute.SerializeToString() for attribute in node.attribute),
        tuple(map(places.get, node.input)),
        tuple(map(bool, node.output)),
        tuple((value.dtype, value.shape) if isinstance(value, np.ndarray) else None for value in inputs.values()),
    )


def _declare(name: str, value: object = None) -> onnx.ValueInfoProto:
    if not isinstance(value, np.ndarray):
        return helper.make_empty_tensor_value_info(name)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _interrupt(*_: object) -> None:
    raise TooSlow
