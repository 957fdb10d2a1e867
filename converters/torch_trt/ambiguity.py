"""Where PyTorch allows an op more than one answer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from opblame.converters.pytorch import internals as torch_internals

RANKING = ("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode")
ADDING = {"scatter": "scatter_add", "index_copy": "index_add", "index_put": "index_put", "put": "put"}
"""Ops that overwrite, to those that count the writes."""

Read = Callable[[fx.Node], Any]


def contested(node: fx.Node, read: Read) -> torch.Tensor | None:
    """The elements of its result that are written more than once. None for nearly all ops."""
    op = torch_internals.op_name(node).rstrip("_")
    if op not in ADDING:
        return None
    given: Any = fx.node.map_arg(torch_internals.arguments(node), read)
    if given.get("accumulate") or given.get("reduce") or "value" in given:
        return None
    updates = next(given[name] for name in ("src", "values", "source") if name in given)
    if updates.numel() == 1:
        return None
    blank, ones = (torch.full(each.shape, fill, dtype=torch.int64) for each, fill in ((given["self"], 0), (updates, 1)))
    places = [value for key, value in given.items() if key in ("dim", "index", "indices")]
    writes: torch.Tensor = getattr(torch.ops.aten, ADDING[op])(blank, *places, ones, *[True] * (ADDING[op] == op))
    return writes > 1


def is_another_tie_break(node: fx.Node, read: Read, actual: dict[int, torch.Tensor]) -> bool:
    """Whether the results, by position, pick other elements than PyTorch does, of the same values."""
    op = torch_internals.op_name(node)
    if op not in RANKING:
        return False
    given: Any = fx.node.map_arg(torch_internals.arguments(node), read)
    if given.get("stable") or "dim" not in given or not given["self"].ndim:
        return False
    data, axis = given["self"], given["dim"]
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), read)
    right = node.target(*args, **kwargs)  # type: ignore[operator]
    values, indices = (None, actual.get(0)) if op == "argsort" else (actual.get(0), actual.get(1))

    def picked(positions: torch.Tensor) -> torch.Tensor:
        whole = positions.ndim == data.ndim
        found: torch.Tensor = data.gather(axis, positions if whole else positions.unsqueeze(axis))
        return found if whole else found.squeeze(axis)

    if indices is not None:
        repeats = indices.ndim == data.ndim and not indices.sort(axis).values.diff(dim=axis).all()
        if repeats or not ((indices >= 0) & (indices < data.shape[axis])).all():
            return False
        if values is not None and not _same([values, picked(indices)]):
            return False
        values = picked(indices)
    if values is None:
        return False
    sides = [picked(right if op == "argsort" else right[1]), values]
    return _same(sides if given.get("sorted", True) else [side.sort(axis).values for side in sides])


def _same(pair: Sequence[torch.Tensor]) -> bool:
    a, b = pair
    return bool(((a == b) | (a.isnan() & b.isnan())).all())
