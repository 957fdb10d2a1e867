"""Inputs that have an initializer as their default. One counts as a weight, unless it is to be fed."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx

from opblame.converters.backend import Array
from opblame.verifier.graph.structure import Input
from opblame.verifier.graph.weights import weight_array

Choose = Callable[[Sequence[Input]], Collection[str]]
"""Is given all the inputs of a model in which any has a default, and names those that are to be fed."""

FIRST_IR_VERSION = 4
"""Before it, every weight had to be listed as an input too, and runtimes let none be fed."""


def take_defaults(
    model: onnx.ModelProto, folder: Path, declare: Callable[[onnx.ValueInfoProto], Input], choose: Choose
) -> dict[str, Callable[[], Array]]:
    """Removes the initializers of the chosen inputs from the model, and returns a way to read each."""
    weights = {weight.name: weight for weight in model.graph.initializer}
    names = [value.name for value in model.graph.input if value.name in weights]
    if model.ir_version < FIRST_IR_VERSION or not names:
        return {}
    defaults = {name: partial(weight_array, weights[name], folder) for name in names}
    inputs = [replace(declare(value), default=defaults.get(value.name)) for value in model.graph.input]
    fed = defaults.keys() & choose(sorted(inputs, key=lambda each: each.default is not None))
    places = [at for at, weight in enumerate(model.graph.initializer) if weight.name in fed]
    taken = [model.graph.initializer.pop(at) for at in reversed(places)]
    return {weight.name: partial(weight_array, weight, folder) for weight in taken}
