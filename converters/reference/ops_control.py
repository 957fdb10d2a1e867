"""If, Loop, Scan and SequenceMap. A body arrives as an evaluator."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import helper

from ..backend import Array
from .corrections import Call, corrects


@corrects("If")
def branch(call: Call, condition: Array, *, then_branch: Any, else_branch: Any) -> tuple[Any, ...]:
    return tuple(_run(call, then_branch if condition.item() else else_branch, []))


@corrects("SequenceMap")
def sequence_map(call: Call, *inputs: Any, body: Any) -> tuple[list[Array], ...]:
    columns = [each if isinstance(each, list) else [each] * len(inputs[0]) for each in inputs]
    steps = [_run(call, body, items) for items in zip(*columns, strict=True)]
    return tuple([step[at] for step in steps] for at in range(len(body.output_names)))


@corrects("Loop")
def loop(
    call: Call, trips: Array | None = None, condition: Array | None = None, *carried: Any, body: Any
) -> tuple[Any, ...]:
    if trips is None and condition is None:
        raise ValueError("a Loop with neither a trip count nor a condition never ends")
    going = np.array(True) if condition is None else condition
    state, steps = list(carried), []
    for trip in count() if trips is None else range(trips.item()):
        if condition is not None and not going.item():
            break
        going, *results = _run(call, body, [np.array(trip, np.int64), going, *state])
        state = results[: len(carried)]
        steps.append(results[len(carried) :])
    return (*state, *_stacked(steps, body.output_types[1 + len(carried) :]))


@corrects("Scan")
def scan(
    call: Call,
    *inputs: Array,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    if call.opset < 9:
        raise NotImplementedError("a batch axis")
    carried = len(inputs) - num_scan_inputs
    sequences = [
        _directed(np.moveaxis(x, _nth(scan_input_axes, at), 0), _nth(scan_input_directions, at))
        for at, x in enumerate(inputs[carried:])
    ]
    state, steps = list(inputs[:carried]), []
    for items in zip(*sequences, strict=True):
        results = _run(call, body, [*state, *map(np.asarray, items)])
        state = results[:carried]
        steps.append(results[carried:])
    scanned = [
        np.moveaxis(_directed(y, _nth(scan_output_directions, at)), 0, _nth(scan_output_axes, at))
        for at, y in enumerate(_stacked(steps, body.output_types[carried:]))
    ]
    return (*state, *scanned)


def _run(call: Call, body: Any, inputs: Sequence[Any]) -> list[Any]:
    return list(body.run(None, {**call.scope, **dict(zip(body.input_names, inputs, strict=True))}))


def _stacked(steps: Sequence[Sequence[Array]], declared: Sequence[Any]) -> list[Array]:
    """With no step, only the body's declarations tell the type and shape. An axis of unknown size is then empty."""
    if steps:
        return [np.stack(column) for column in zip(*steps, strict=True)]
    tensors = [each.tensor_type for each in declared]
    if not all(tensor.elem_type for tensor in tensors):
        raise NotImplementedError("no trips, and a scan output of no declared type")
    return [
        np.empty([0, *(dim.dim_value for dim in tensor.shape.dim)], helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        for tensor in tensors
    ]


def _nth(values: Sequence[int], at: int) -> int:
    return values[at] if values else 0


def _directed(x: Array, backwards: int) -> Array:
    return x[::-1] if backwards else x
