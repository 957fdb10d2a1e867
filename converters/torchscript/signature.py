"""What a TorchScript module's `forward` takes, as a flat row of named inputs."""

from typing import Any

import torch

from opblame.converters.backend import Feeds
from opblame.converters.process.unfit import UnfitError
from opblame.converters.pytorch.arrays import from_array

NUMBERS = {"IntType": "int64", "FloatType": "float64", "BoolType": "bool"}


class Signature:
    def __init__(self, module: Any) -> None:
        if not module._c._has_method("forward"):
            raise UnfitError("has no forward method. Save a module that has one.")
        self.arguments = list(module.forward.schema.arguments[1:])
        self.names: dict[str, str | list[str]] = {}
        """An argument's input, or the inputs that are the items of its tuple."""
        self.types: dict[str, str] = {}
        """Empty for a tensor, which may have any."""
        self.needed = 0
        for argument in self.arguments:
            if self._add(argument.name, argument.type) and not argument.has_default_value():
                self.needed = len(self.types)
            elif not argument.has_default_value():
                raise UnfitError(
                    f"takes {argument.name} as {argument.type.annotation_str}. Only tensors, numbers and tuples of "
                    "tensors can be given, so wrap the module in one that takes those."
                )

    def given(self, inputs: Feeds | list[str]) -> dict[str, str | list[str]]:
        return {
            argument: names
            for argument, names in self.names.items()
            if all(name in inputs for name in ([names] if isinstance(names, str) else names))
        }

    def call(self, feeds: Feeds) -> list[Any]:
        """All the arguments, in order. They are copies, since a module may write to them."""

        def value(name: str) -> Any:
            return from_array(feeds[name], None if self.types[name] else torch.empty(0))

        given = {
            argument: value(names) if isinstance(names, str) else tuple(map(value, names))
            for argument, names in self.given(feeds).items()
        }
        return [given.get(argument.name, argument.default_value) for argument in self.arguments]

    def _add(self, name: str, kind: Any) -> bool:
        kind = kind.getElementType() if kind.kind() == "OptionalType" else kind
        if kind.kind() == "TupleType" and all(item.kind() == "TensorType" for item in kind.elements()):
            self.names[name] = items = [f"{name}_{at}" for at in range(len(kind.elements()))]
            self.types |= dict.fromkeys(items, "")
        elif kind.kind() in ("TensorType", *NUMBERS):
            self.names[name] = name
            self.types[name] = NUMBERS.get(kind.kind(), "")
        return name in self.names
