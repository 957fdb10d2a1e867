"""ONNX's own node tests, from the installed package."""

import threading
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from opblame.converters.backend import Array
from opblame.verifier.sweep.cases import Authority, Label, OnnxCase

_collecting = threading.Lock()


def node_ops() -> set[str]:
    """Every op that may have cases. Unlike the cases, which take seconds to compute, these are at hand."""
    return {schema.name for schema in onnx.defs.get_all_schemas()}


def node_cases() -> list[OnnxCase]:
    with _collecting:
        return _collect()


@cache
def _collect() -> list[OnnxCase]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        published = collect_testcases()
    # An expanded case tests ONNX's definition of its op in terms of others, each of which has cases of its own.
    return [form for test in published if "_expanded" not in test.name for form in _forms(test)]


def _forms(test: Any) -> Iterator[OnnxCase]:
    """The suite feeds axes and shapes as inputs, which compilers refuse. That must not hide their wrong values."""
    graph = test.model.graph
    node = graph.node[0]
    node.name = node.op_type
    label = Label(test.name, "node", node.op_type)
    if not all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
        yield OnnxCase(label, test.model, unfit="it takes or gives a sequence, a map or an optional")
        return
    feeds, outputs = (
        {value.name: _array(data) for value, data in zip(values, tensors, strict=True)}
        for values, tensors in zip((graph.input, graph.output), test.data_sets[0], strict=True)
    )
    authority = Authority("the published output", outputs, test.rtol, test.atol)
    yield OnnxCase(label, test.model, feeds, authority)
    if len(feeds) > 1:
        model = onnx.ModelProto()
        model.CopyFrom(test.model)
        model.ir_version = max(model.ir_version, 4)  # Before that, every weight had to be an input too.
        first, *others = feeds
        model.graph.initializer.extend(numpy_helper.from_array(feeds[name], name) for name in others)
        del model.graph.input[1:]
        yield OnnxCase(replace(label, name=f"{test.name} with constants"), model, {first: feeds[first]}, authority)


def _array(data: object) -> Array:
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.array(data)
