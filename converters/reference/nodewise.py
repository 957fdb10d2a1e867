"""onnx.reference, node by node, so that an op which it lacks or is too slow at costs only that op."""

import signal
import warnings
from collections import Counter
from collections.abc import Hashable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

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
KEPT_EVALUATORS = 4096


class TooSlow(BaseException):
    """Not an Exception, or the evaluator's own handlers would wrap it."""


def describe() -> dict[str, str]:
    _too_slow.clear()  # Each run begins with this call, and must not depend on the last.
    return {"onnx": onnx.__version__}


def build(model: Path, feeds: Feeds, settings: Settings) -> Program:
    return _Nodewise(onnx.load(model, load_external_data=False), model.parent).run


_too_slow: dict[str, int] = {}
"""Op to the smallest input size at which it ran out of time."""


class _Nodewise:
    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self._model = model
        self._steps = [_Step.of(node) for node in model.graph.node]
        self._outputs = [output.name for output in model.graph.output]
        self._uses = Counter([*self._outputs, *(name for step in self._steps for name in step.reads)])
        self._weights = {weight.name: weight for weight in model.graph.initializer}
        self._mapped = cache(lambda location: map_file(folder / location))
        self._evaluators: dict[Hashable, Any] = {}
        """Making one takes longer than most ops do, so nodes that differ only in their names share it."""

    def run(self, feeds: Feeds) -> Result:
        signal.signal(signal.SIGVTALRM, _interrupt)
        if len(self._evaluators) > KEPT_EVALUATORS:
            self._evaluators.clear()
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return self._run({name: _given(array) for name, array in feeds.items()})

    def _run(self, values: dict[str, Any]) -> Result:
        lost: dict[str, str] = {}
        rejected: set[str] = set()
        uses = self._uses.copy()
        for step in self._steps:
            if cause := next(filter(lost.__contains__, step.reads), ""):
                reason = lost[cause]
                rejected.update(step.gives if cause in rejected else ())
            else:
                reason = ""
                inputs = [values[name] if name in values else self._weight(name) for name in step.reads]
                try:
                    values.update(zip(step.gives, self._evaluate(step, inputs), strict=True))
                except TooSlow:
                    reason = f"onnx.reference is too slow at {step.op}"
                except NotImplementedError:
                    reason = f"onnx.reference lacks {step.op}"
                except Exception as error:
                    reason = f"onnx.reference fails at {step.op}: {' '.join(str(error).split())}"[:300]
                    rejected.update(step.gives)
            if reason:
                lost |= dict.fromkeys(step.gives, reason)
            for name in step.reads:
                uses[name] -= 1
                if not uses[name]:
                    values.pop(name, None)
        outputs = {name: containers.pack(values[name]) for name in self._outputs if name in values}
        skipped = {name: lost.get(name, "no node computes it") for name in self._outputs if name not in outputs}
        return Result(outputs, skipped, rejected=[name for name in skipped if name in rejected])

    def _weight(self, name: str) -> Array:
        if (weight := self._weights[name]).data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(weight)
        where = {entry.key: entry.value for entry in weight.external_data}
        raw = np.frombuffer(self._mapped(where["location"]), np.uint8, int(where["length"]), int(where["offset"]))
        return packing.unpack(raw, helper.tensor_dtype_to_np_dtype(weight.data_type), weight.dims)

    def _evaluate(self, step: "_Step", inputs: list[Any]) -> list[Any]:
        size = sum(value.size for value in inputs if isinstance(value, np.ndarray))
        if size >= _too_slow.get(step.op, size + 1):
            raise TooSlow
        key = step.kind, *((value.dtype, value.shape) if isinstance(value, np.ndarray) else None for value in inputs)
        signal.setitimer(signal.ITIMER_VIRTUAL, NODE_CPU_SECONDS)
        try:
            evaluator = self._evaluators[key] = self._evaluators.get(key) or self._evaluator(step, inputs)
            results = evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True)))
        except TooSlow:
            _too_slow[step.op] = size
            raise
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        return list(results)

    def _evaluator(self, step: "_Step", inputs: list[Any]) -> Evaluator:
        """A bare node would be evaluated at the newest opset, whatever the model imports."""
        ends = list(map(_declare, step.reads, inputs)), list(map(_declare, step.gives))
        graph = helper.make_graph([step.node], "node", *ends)
        return Evaluator(
            helper.make_model(graph, opset_imports=self._model.opset_import, functions=self._model.functions)
        )


class _Step(NamedTuple):
    node: onnx.NodeProto
    op: str
    reads: list[str]
    gives: list[str]
    kind: Hashable
    """All of the node but its names. One with a body, which knows what it captures by name, is a kind of its own."""

    @classmethod
    def of(cls, node: onnx.NodeProto) -> Self:
        needed, gives = reads(node), [name for name in node.output if name]
        if subgraphs(node):
            return cls(node, node.op_type, needed, gives, object())
        places = {name: place for place, name in enumerate(needed)}
        wiring = tuple(map(places.get, node.input)), tuple(map(bool, node.output))
        attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
        return cls(node, node.op_type, needed, gives, (node.domain, node.op_type, node.overload, attributes, wiring))


def _given(array: Array) -> Any:
    if containers.layout_of(array):
        return containers.unpack(array, keep_types=True)
    return array.astype(object) if array.dtype.kind == "U" else array


def _declare(name: str, value: object = None) -> onnx.ValueInfoProto:
    if not isinstance(value, np.ndarray):
        return helper.make_empty_tensor_value_info(name)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _interrupt(*_: object) -> None:
    raise TooSlow
