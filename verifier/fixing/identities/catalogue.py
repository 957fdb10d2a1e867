"""How an identity is declared and applied.

An identity is a function of a `Builder`, the node's inputs and, as keywords, its attributes with their defaults. It
returns the node's outputs. It does not apply to a node that sets an attribute which it does not take.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

from onnx import AttributeProto, helper

from opblame.verifier.fixing.builder import Builder, Facts, UnfitError, Value
from opblame.verifier.fixing.editing import Names, Patch
from opblame.verifier.graph.structure import Node

Results = Value | Sequence[Value | None]
Function = TypeVar("Function", bound=Callable[..., Results])

ANY = ""


class Cost(IntEnum):
    """What a rewrite does to a model's size and speed. The cheapest are tried first."""

    RESTATES = 0
    """The op stays, and nothing is added."""
    ADAPTS = 1
    """A few ops are added, or take its place."""
    EXPANDS = 2
    UNROLLS = 3
    """The work or the graph grows with the sizes."""
    SEPARATES = 4
    """A no-op that keeps an optimiser from matching a pattern. It is tried first on a group."""


@dataclass(frozen=True)
class Identity:
    name: str
    summary: str
    ops: tuple[str, ...]
    """Those of another domain begin with it, as `com.microsoft.Gelu` does."""
    cost: Cost
    function: Callable[..., Results]

    def is_for(self, node: Node) -> bool:
        own = node.op if node.proto.domain in ("", "ai.onnx") else f"{node.proto.domain}.{node.op}"
        return own in self.ops or not self.ops

    def apply(self, facts: Facts, node: Node, names: Names) -> Patch | None:
        builder = Builder(facts, node, names)
        signature, defaults = inspect.signature(self.function), defaults_of(builder)
        stated = {each.name: attribute_value(each) for each in node.proto.attribute}
        takes_all = any(each.kind == each.VAR_KEYWORD for each in signature.parameters.values())
        attributes = {
            key: value
            for key, value in (defaults | stated).items()
            if takes_all or key in signature.parameters or value != defaults.get(key)
        }
        inputs = list(builder.inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        try:
            call = signature.bind(builder, *inputs, **attributes)
        except TypeError:
            return None
        # The others come of a node that breaks the rules of its op, or has a mode that nobody here knows.
        with suppress(UnfitError, LookupError, ValueError, ArithmeticError, NotImplementedError):
            results = self.function(*call.args, **call.kwargs)
            return builder.patch([results] if isinstance(results, Value) else results, self.name)
        return None


CATALOGUE: dict[str, Identity] = {}


def identity(ops: str, summary: str, cost: Cost = Cost.EXPANDS) -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        CATALOGUE[function.__name__] = Identity(function.__name__, summary, tuple(ops.split()), cost, function)
        return function

    return declare


def attribute_value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def defaults_of(b: Builder) -> dict[str, Any]:
    try:
        attributes = b.schema(b.node.op, b.node.proto.domain).attributes
    except UnfitError:
        return {}
    return {
        name: attribute_value(each.default_value)
        for name, each in sorted(attributes.items())
        if each.default_value.type
    }
