"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opblame.verifier.fixing.builder import Builder, Value, require
from opblame.verifier.fixing.identities.bodies import MOST_TRIPS
from opblame.verifier.fixing.identities.catalogue import Cost, identity
from opblame.verifier.fixing.identities.common import given, wide

RECURRENT = "RNN GRU LSTM"
ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
WITH_ALPHA = ("LeakyRelu", "ThresholdedRelu", "Elu", "HardSigmoid")

SHUT = 3e4
"""A gate's sigmoid of this is exactly 1, in float16 too."""

Activation = Callable[[Value], Value]


@identity(RECURRENT, "it runs with time as the first axis, between transposes", Cost.ADAPTS)
def time_first(b: Builder, *inputs: Value | None, layout: int = 0, **_: Any) -> list[Value]:
    require(layout)
    turned = [x.transpose(1, 0, 2) if x and at in (0, 5, 6) else x for at, x in enumerate(inputs)]
    results = enumerate(b.again(*turned, layout=None))
    return [b.Transpose(y, perm=[1, 0, 2] if at else [2, 0, 1, 3]) for at, y in results]


@identity(RECURRENT, "its bias and first state are given as zeros", Cost.ADAPTS)
def state_zeros(b: Builder, x: Value, *operands: Value | None, layout: int = 0, **_: Any) -> list[Value]:
    require(not layout)
    inputs = [*operands, *[None] * 7][: 7 if b.node.op == "LSTM" else 5]
    directions, rows, hidden = given(inputs[1]).shape
    inputs[2] = inputs[2] or b.full([directions, 2 * rows], 0, x.dtype)
    inputs[4:6] = [each or b.full([directions, x.size(1), hidden], 0, x.dtype) for each in inputs[4:6]]
    require(b.nodes)
    return b.again(x, *inputs)


@identity(RECURRENT, "it runs over the whole length, and what lies past each sequence's end is masked")
def lengths_by_masks(
    b: Builder, x: Value, *operands: Value | None, direction: str, layout: int = 0, **attributes: Any
) -> list[Value]:
    """Each direction runs forwards, the reverse one on sequences that are turned within their lengths."""
    w, r, bias, lengths, h0, c0, peepholes = [*operands, *[None] * 7][:7]
    require(not layout and "activation_alpha" not in attributes)
    directions, _, hidden = given(r).shape
    count, steps = given(lengths).to(np.int64), b.arange(x.size(0)).unsqueeze(1)
    goes_on, is_empty = (steps < count).unsqueeze(2), (count < 1).unsqueeze(1)
    turned, last = b.Where(steps < count, count - 1 - steps, steps), b.Max(count - 1, 0).unsqueeze(0)

    def at(values: Value, times: Value) -> Value:
        return b.GatherElements(values, times.unsqueeze(2).expand(1, 1, values.size(2)), axis=0)

    results, functions = [], attributes.get("activations")
    for way in range(directions):
        own = [each and each.cut(0, way, way + 1) for each in (w, r, bias, h0, c0, peepholes)]
        is_reverse = way or direction == "reverse"
        fed = b.Where(goes_on, at(x, turned) if is_reverse else x, 0)
        if b.wants(2):  # A further feature shuts the input gate and opens the forget gate, so the cell stays as it is.
            require(not functions and "clip" not in attributes)
            gates = np.repeat([-SHUT, 0, SHUT, 0], hidden).reshape(1, -1, 1)
            fed = b.concat([fed, (~goes_on).to(x.dtype)], 2)
            own[0] = b.concat([given(own[0]), b.constant(gates, x.dtype)], 2)
        share = functions and functions[way * len(functions) // directions :][: len(functions) // directions]
        inputs = [fed, *own[:3], None, *own[3:]]
        made = b.again(*inputs, direction=None, activations=share)
        y = made[0].squeeze(1)
        ends = [at(y, last).squeeze(0), *(cell.squeeze(0) for cell in made[2:])]
        y = b.Where(goes_on, at(y, turned) if is_reverse else y, 0)
        results.append((y, *(b.Where(is_empty, 0, each) for each in ends)))
    return [b.stack(parts, 0 if place else 1) for place, parts in enumerate(zip(*results, strict=True))]


@identity(RECURRENT, "unrolled", Cost.UNROLLS)
def unroll_steps(b: Builder, data: Value, *operands: Value | None, layout: int = 0, **attributes: Any) -> list[Value]:
    require(not layout and 0 < data.fixed(0) <= MOST_TRIPS)
    w, r, bias, lengths, h0, c0, peepholes = [each and wide(each) for each in [*operands, *[None] * 7][:7]]
    x, (directions, rows, hidden) = wide(data), given(r).shape
    functions = list(_activations(b, attributes, directions))
    zeros, results = b.full([x.size(1), hidden], 0, x.dtype), []
    for way in range(directions):
        own = functions[way * len(functions) // directions :]
        terms = x @ given(w).take(0, way).transpose(1, 0)
        terms = terms + bias.take(0, way).cut(0, 0, rows) if bias else terms
        inner = bias.take(0, way).cut(0, rows) if bias else b.constant(np.zeros(rows), x.dtype)
        weights, peeps = given(r).take(0, way).transpose(1, 0), peepholes and peepholes.take(0, way)
        h, c = (each.take(0, way) if each else zeros for each in (h0, c0))
        steps, outputs = range(data.fixed(0)), {}
        for t in reversed(steps) if way or attributes["direction"] == "reverse" else steps:
            new_h, new_c = _step(b.node.op, terms.take(0, t), h, c, weights, inner, peeps, own, attributes)
            if lengths:
                goes_on = (lengths > t).unsqueeze(1)
                h, c, outputs[t] = b.Where(goes_on, new_h, h), b.Where(goes_on, new_c, c), b.Where(goes_on, new_h, 0)
            else:
                h, c, outputs[t] = new_h, new_c, new_h
        if lengths:
            h, c = (b.Where((lengths > 0).unsqueeze(1), each, 0) for each in (h, c))
        results.append((b.stack([outputs[t] for t in steps], 0), h, c))
    return [b.stack(parts, 0 if at else 1).to(data.dtype) for at, parts in enumerate(zip(*results, strict=True))]


def _activations(b: Builder, attributes: dict[str, Any], directions: int) -> Iterator[Activation]:
    usual = ACTIVATIONS[b.node.op] * directions
    alphas, betas = (iter(attributes.get(key, ())) for key in ("activation_alpha", "activation_beta"))
    clip = attributes.get("clip")
    for op in (attributes.get("activations") or usual)[: len(usual)]:
        own = {"alpha": next(alphas, None)} if op in WITH_ALPHA else {}
        own |= {"beta": next(betas, None)} if op == "HardSigmoid" else {}

        def activation(x: Value, op: str = op, own: dict[str, Any] = own) -> Value:
            return b.op(op, x if clip is None else b.Min(b.Max(x, -clip), clip), **own)

        yield activation


def _step(
    op: str,
    x: Value,
    h: Value,
    c: Value,
    weights: Value,
    bias: Value,
    peepholes: Value | None,
    functions: list[Activation],
    attributes: dict[str, Any],
) -> tuple[Value, Value]:
    hidden, recurrent = weights.fixed(0), h @ weights + bias

    def gate(value: Value, at: int) -> Value:
        return value.cut(-1, at * hidden, (at + 1) * hidden)

    total = x + recurrent
    if op == "RNN":
        return functions[0](total), c
    squash, shape = functions[:2]
    if op == "GRU":
        update, reset = squash(gate(total, 0)), squash(gate(total, 1))
        if attributes.get("linear_before_reset"):
            recalled = reset * gate(recurrent, 2)
        else:
            recalled = (reset * h) @ gate(weights, 2) + gate(bias, 2)
        return (1 - update) * shape(gate(x, 2) + recalled) + update * h, c

    def peeping(at: int, cell: Value) -> Value:
        return squash(gate(total, at) + gate(peepholes, at) * cell if peepholes else gate(total, at))

    let_in = peeping(0, c)
    c = (1 - let_in if attributes.get("input_forget") else peeping(2, c)) * c + let_in * shape(gate(total, 3))
    return peeping(1, c) * functions[2](c), c
