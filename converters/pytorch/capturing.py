"""In the caller's process: makes a saved program of a module or an ExportedProgram, and flat sets of its inputs."""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import ConstantArgument, InputKind

from opblame.converters.pytorch import internals
from opblame.converters.pytorch.arrays import from_array, to_array
from opblame.converters.pytorch.reasons import reason

Call = tuple[tuple[Any, ...], dict[str, Any]]


class CaptureError(Exception):
    pass


def parameter_names(module: torch.nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


def capture(
    module: torch.nn.Module, sets: Sequence[object], shapes: Mapping[str, Sequence[Sequence[int]]]
) -> ExportedProgram:
    """Export on the largest set of inputs. An axis is dynamic if another set, or one of `shapes`, differs along it."""
    try:
        calls = [internals.map_leaves(_as_tensor, _call(given)) for given in sets]
        calls.sort(key=lambda call: -sum(getattr(leaf, "nbytes", 0) for leaf in internals.leaves(call)))
        args, kwargs = calls[0]
        leaves = internals.leaves(calls[0])
        others = defaultdict(list)
        for other_args, other_kwargs in calls[1:]:
            in_order = (other_args, [other_kwargs.get(key) for key in kwargs])
            for leaf, other in zip(leaves, internals.leaves(in_order), strict=False):
                others[id(leaf)].append(getattr(other, "shape", ()))
        for name, value in (dict(zip(parameter_names(module), args, strict=False)) | kwargs).items():
            others[id(value)] += shapes.get(name, [])
        dynamic: Any = ShapesCollection()  # type: ignore[no-untyped-call]
        grows_from_one = False
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor):
                same_rank = [shape for shape in others[id(leaf)] if len(shape) == leaf.dim()]
                axes = {axis for shape in same_rank for axis, size in enumerate(shape) if size != leaf.shape[axis]}
                dynamic[leaf] = dict.fromkeys(axes, Dim.AUTO)
                grows_from_one |= any(leaf.shape[axis] < 2 for axis in axes)
        with internals.sizes_of_one_dynamic(grows_from_one):
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic)
    except Exception as error:
        raise CaptureError(reason(error)) from error


def save(program: ExportedProgram, path: Path) -> None:
    try:
        internals.save(program, path)
    except Exception as error:
        raise CaptureError(reason(error)) from error


def flatten(program: ExportedProgram, given: object) -> object:
    """Arguments as the program is called become a mapping by its inputs' names. Anything else is left as it is."""
    if isinstance(given, Path):
        return given
    args, kwargs = _call(given)
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    keywords = internals.keywords(program)
    if kwargs and set(kwargs) != set(keywords):
        return given
    leaves = internals.leaves((args, [kwargs[key] for key in keywords if key in kwargs]))
    if len(leaves) != len(specs):
        return given
    flat = {}
    for spec, leaf in zip(specs, leaves, strict=True):
        if not isinstance(spec.arg, ConstantArgument):
            flat[spec.arg.name] = to_array(leaf) if isinstance(leaf, torch.Tensor) else leaf
        elif np.ndim(leaf) or leaf != spec.arg.value:
            raise CaptureError(f"its input {spec.arg.name} was fixed at {spec.arg.value!r}, but {leaf!r} was given")
    return flat


def _call(given: object) -> Call:
    if isinstance(given, Mapping):
        return (), dict(given)
    return (given if isinstance(given, tuple) else (given,)), {}


def _as_tensor(leaf: object) -> object:
    """A copy, or the export would take a tensor that is given twice for one input."""
    if isinstance(leaf, np.ndarray | np.generic):
        return from_array(np.asarray(leaf), torch.empty(0))
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf
