"""onnx.reference, node by node, so that an op which it lacks or is too slow at costs only that op."""

import signal
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opblame.converters import containers, packing
from opblame.converters.backend import Array, Feeds, Program, Result, Settings
from opblame.converters.onnx_nodes import reads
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
    return lambda feeds: _run(proto, model.parent, feeds)


_too_slow: dict[str, int] = {}
"""Op to the smallest input size at which it ran out of time."""


def _run(model: onnx.ModelProto, folder: Path, feeds: Feeds) -> Result:
    weights = {weight.name: weight for weight in model.graph.initializer}
    values: dict[str, Any] = {name: _given(array) for name, array in feeds.items()}
    lost: dict[str, str] = {}
    rejected: set[str] = set()
    names = [output.name for output in model.graph.output]
    uses = Counter([*names, *(name for node in model.graph.node for name in reads(node))])
    for node in model.graph.node:
        needed = reads(node)
        reason = next((lost[name] for name in needed if name in lost), "")
        if not reason:
            inputs = {name: values[name] if name in values else _weight(weights[name], folder) for name in needed}
            try:
                values |= _evaluate(model, node, inputs)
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


def _weight(weight: onnx.TensorProto, folder: Path) -> Array:
    if weight.data_location != onnx.TensorProto.EXTERNAL:
        return numpy_helper.to_array(weight)
    where = {entry.key: entry.value for entry in weight.external_data}
    raw = np.memmap(folder / where["location"], np.uint8, "r", int(where["offset"]), int(where["length"]))
    return packing.unpack(np.asarray(raw), helper.tensor_dtype_to_np_dtype(weight.data_type), weight.dims)


def _evaluate(model: onnx.ModelProto, node: onnx.NodeProto, inputs: dict[str, Any]) -> dict[str, Any]:
    size = sum(np.size(value) for value in inputs.values() if isinstance(value, np.ndarray))
    if size >= _too_slow.get(node.op_type, size + 1):
        raise TooSlow
    names = [name for name in node.output if name]
    # A bare node would be evaluated at the newest opset, whatever the model imports.
    graph = helper.make_graph(
        [node], "node", [_declare(*item) for item in inputs.items()], [_declare(n) for n in names]
    )
    wrapper = helper.make_model(graph, opset_imports=model.opset_import, functions=model.functions)
    try:
        with _cpu_limit(NODE_CPU_SECONDS), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            evaluator: Any = Evaluator(wrapper)
            return dict(zip(names, evaluator.run(None, inputs), strict=True))
    except TooSlow:
        _too_slow[node.op_type] = size
        raise


def _declare(name: str, value: object = None) -> onnx.ValueInfoProto:
    if not isinstance(value, np.ndarray):
        return helper.make_empty_tensor_value_info(name)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise TooSlow

    signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
