"""Sets of inputs that call a module in different ways, as a first step with no cache and a later one do.

A program is called in one way only, so a module that makes one call of each kind is exported in its place.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ShapesCollection

from opblame.converters.pytorch import internals
from opblame.converters.pytorch.capturing import CaptureError, as_call

MOST_KINDS = 4
BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Calls(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self._signature = inspect.signature(model.forward)

    def forward(self, call1: Any, call2: Any, call3: Any = None, call4: Any = None) -> dict[str, Any]:
        """torch.export takes no dynamic shapes for `**calls`."""
        calls = {"call1": call1, "call2": call2, "call3": call3, "call4": call4}
        bound = {name: inspect.BoundArguments(self._signature, given) for name, given in calls.items() if given}
        return {name: self.model(*each.args, **each.kwargs) for name, each in bound.items()}


def in_one_signature(
    module: torch.nn.Module, sets: Sequence[object], dynamic_shapes: Any
) -> tuple[torch.nn.Module, Sequence[object], Any]:
    """The module to export, its sets of inputs and its dynamic shapes. Mostly they are those that were given."""
    signature, calls = inspect.signature(module.forward), list(map(as_call, sets))
    try:
        bound = [signature.bind(*args, **kwargs).arguments for args, kwargs in calls]
    except TypeError:  # The export says what is missing. A later set may also go by the program's flat names.
        return module, sets, dynamic_shapes
    if isinstance(dynamic_shapes, ShapesCollection):  # It knows tensors by identity, and the export gets copies.
        found = [dynamic_shapes.dynamic_shapes(module, *call) for call in calls]  # type: ignore[no-untyped-call]
        dynamic_shapes = max(found, key=lambda axes: sum(leaf is not None for leaf in internals.leaves(axes)))
    if not isinstance(dynamic_shapes, Mapping | tuple | list | None):
        raise CaptureError(f"dynamic_shapes must be a dict or a tuple, not a {type(dynamic_shapes).__name__}")
    kinds: dict[str, list[dict[str, Any]]] = {}
    for arguments in bound:
        kinds.setdefault(_kind(arguments, numbers_may_vary=dynamic_shapes is not None), []).append(arguments)
    if len(kinds) == 1:
        is_mixed = len({len(args) for args, _ in calls}) > 1
        is_plain = all(signature.parameters[name].kind in BY_KEYWORD for name in bound[0])
        return module, bound if is_mixed and is_plain else sets, dynamic_shapes
    if len(kinds) > MOST_KINDS:
        raise CaptureError(
            f"they call it in {len(kinds)} ways, each of which needs an export of its own. "
            "Pass the numbers that vary as tensors, or verify fewer sets at once."
        )
    named = {f"call{number}": group for number, group in enumerate(kinds.values(), 1)}
    turns = range(max(map(len, named.values())))
    joined = [{name: group[turn % len(group)] for name, group in named.items()} for turn in turns]
    if dynamic_shapes is not None:
        by_position = zip(signature.parameters, dynamic_shapes, strict=False)
        axes = dynamic_shapes if isinstance(dynamic_shapes, Mapping) else dict(by_position)
        dynamic_shapes = {
            name: {key: _axes_for(value, axes.get(key)) for key, value in group[0].items()}
            for name, group in named.items()
        }
    return Calls(module), joined, dynamic_shapes


def _kind(arguments: dict[str, Any], numbers_may_vary: bool) -> str:
    """All that an export fixes, but sizes."""

    def describe(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor | np.ndarray | np.generic):
            return leaf.ndim
        return "number" if numbers_may_vary and type(leaf) is int else repr(leaf)

    return repr(sorted((path, describe(leaf)) for path, leaf in internals.leaves_by_path(arguments).items()))


def _axes_for(value: object, axes: object) -> object:
    has_tensors = any(leaf is not None for leaf in internals.leaves(value))
    return axes if axes is not None and has_tensors else internals.map_leaves(lambda _: None, value)
