"""No-ops between the nodes of a pattern. The trial shows which of them an optimiser does not see through."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opblame.verifier.fixing.builder import Builder, Value, require
from opblame.verifier.fixing.identities.catalogue import ANY, Cost, identity
from opblame.verifier.fixing.identities.common import is_float, lowest


def _behind(b: Builder, inputs: tuple[Value | None, ...], no_op: Callable[[Value], Value]) -> list[Value]:
    graph = b.facts.graph
    require(not b.node.bodies and any(graph.consumers[name] for name in b.node.outputs))
    results = zip(b.again(*inputs), b.outputs, strict=True)
    return [no_op(Value(b, y.name, old.type)) if old and graph.consumers[old.name] else y for y, old in results]


@identity(ANY, "two negations keep it from being fused with what follows", Cost.SEPARATES)
def negations_after(b: Builder, *inputs: Value | None, **_: Any) -> list[Value]:
    return _behind(b, inputs, lambda y: b.Neg(b.Neg(y)))


@identity(ANY, "a copy through a new axis keeps it from being fused with what follows", Cost.SEPARATES)
def copy_after(b: Builder, *inputs: Value | None, **_: Any) -> list[Value]:
    return _behind(b, inputs, lambda y: b.stack([y, y], 0).take(0, np.array(1)))


@identity(ANY, "a Max with the lowest number keeps it from being fused with what follows", Cost.SEPARATES)
def max_after(b: Builder, *inputs: Value | None, **_: Any) -> list[Value]:
    require(not is_float(b.result))  # Some runtimes' Max drops a NaN.
    return _behind(b, inputs, lambda y: b.Max(y, lowest(y.dtype)))


@identity(ANY, "a copy through a new axis keeps it from being fused with what it reads", Cost.SEPARATES)
def copy_before(b: Builder, *inputs: Value | None, **_: Any) -> list[Value]:
    require(not b.node.bodies)
    copies = [
        b.stack([x, x], 0).take(0, np.array(1)) if x and x.name not in b.facts.graph.static else x for x in inputs
    ]
    require(b.nodes)
    return b.again(*copies)
