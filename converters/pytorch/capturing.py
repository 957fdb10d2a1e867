"""In the caller's process: makes a saved program of a module or an ExportedProgram, and flat sets of its inputs."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import ConstantArgument, InputKind

from opblame.converters.pytorch import internals
from opblame.converters.pytorch.arrays import from_array, to_array
from opblame.converters.pytorch.attributes import Snapshot
from opblame.converters.pytorch.reasons import reason

Call = tuple[tuple[Any, ...], dict[str, Any]]
Shapes = Mapping[str, Sequence[Sequence[int]]]


class CaptureError(Exception):
    pass


def parameter_names(module: torch.nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


def capture(
    module: torch.nn.Module, sets: Sequence[object], shapes: Shapes, dynamic_shapes: Any = None
) -> ExportedProgram:
    """Export so that the program takes every set of inputs, if some example allows that.

    Without `dynamic_shapes`, an axis is dynamic if another set, or one of `shapes`, differs along it.
    """
    try:
        calls = [internals.map_leaves(_as_tensor, as_call(given)) for given in sets]
        calls.sort(key=lambda call: -sum(getattr(leaf, "nbytes", 0) for leaf in internals.leaves(call)))
        rows = [internals.leaves((args, [kwargs.get(key) for key in calls[0][1]])) for args, kwargs in calls]
        outcomes: list[ExportedProgram | Exception] = []
        for attempt in _attempts(module, calls[0], rows, shapes, dynamic_shapes):
            try:
                outcomes.append(program := _export(module, *attempt))
            except Exception as error:
                outcomes.append(error)
                continue
            if len(rows) == 1 or _takes_all(program, rows):
                program.example_inputs = calls[0]
                return program
        best = next((each for each in outcomes if isinstance(each, ExportedProgram)), outcomes[0])
        if isinstance(best, Exception):
            raise best
        best.example_inputs = calls[0]
        return best
    except Exception as error:
        raise CaptureError(reason(error)) from error


def _examples(largest: Call, rows: list[list[Any]]) -> Iterator[Call]:
    """The largest set, and then one in which each axis that varies has the sum of its sizes.

    Tracing takes a size of 0 or 1 for a special case, and a decoder's every step has one: an empty cache, or one
    token. Sums are larger, and keep relations such as mask = cache + tokens. Tracing reads no values.
    """
    yield largest

    def joined(leaf: Any, *others: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        shapes = [other.shape for other in others if getattr(other, "ndim", None) == leaf.ndim]
        sizes = [sum(axis) if len(set(axis)) > 1 else axis[0] for axis in zip(leaf.shape, *shapes, strict=True)]
        return leaf if tuple(sizes) == leaf.shape else leaf.new_zeros(sizes)

    leaves = [joined(*column) for column in zip(*rows, strict=False)]
    if len(leaves) == len(rows[0]) and any(new is not old for new, old in zip(leaves, rows[0], strict=True)):
        remaining = iter(leaves)
        yield internals.map_leaves(lambda _: next(remaining), largest)


def _attempts(
    module: torch.nn.Module, largest: Call, rows: list[list[Any]], shapes: Shapes, dynamic_shapes: Any
) -> Iterator[tuple[Call, Any, bool]]:
    """Each is an example, its dynamic shapes, and whether an axis may be dynamic though it is 0 or 1 there."""
    for example in _examples(largest, rows):
        if dynamic_shapes is None:
            yield example, *_varying(module, example, rows, shapes)
        else:  # As torch.onnx.export takes them: a name stands for a dynamic axis.
            axes = internals.map_leaves(lambda dim: Dim.DYNAMIC if isinstance(dim, str) else dim, dynamic_shapes)
            yield from ((example, axes, True), (example, axes, False))


def _varying(module: torch.nn.Module, example: Call, rows: list[list[Any]], shapes: Shapes) -> tuple[Any, bool]:
    args, kwargs = example
    leaves = internals.leaves(example)
    others = defaultdict(list)
    for row in rows:
        for leaf, other in zip(leaves, row, strict=False):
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
    return dynamic, grows_from_one


def _export(module: torch.nn.Module, example: Call, dynamic: Any, from_one: bool) -> ExportedProgram:
    snapshot = Snapshot(module)
    try:
        with internals.sizes_of_one_dynamic(from_one):
            return torch.export.export(module, *example, dynamic_shapes=dynamic)
    finally:
        snapshot.restore()


def _takes_all(program: ExportedProgram, rows: list[list[Any]]) -> bool:
    guards = internals.guards(program)
    try:
        for row in rows:
            guards(row)
    except Exception:
        return False
    return True


def save(program: ExportedProgram, path: Path) -> None:
    try:
        internals.save(program, path)
    except Exception as error:
        raise CaptureError(reason(error)) from error


def flatten(program: ExportedProgram, given: object) -> object:
    """Arguments as the program is called become a mapping by its inputs' names. Anything else is left as it is."""
    if isinstance(given, Path):
        return given
    args, kwargs = as_call(given)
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


def as_call(given: object) -> Call:
    if isinstance(given, Mapping):
        return (), dict(given)
    return (given if isinstance(given, tuple) else (given,)), {}


def _as_tensor(leaf: object) -> object:
    """A copy, or the export would take a tensor that is given twice for one input."""
    if isinstance(leaf, np.ndarray | np.generic):
        return from_array(np.asarray(leaf), torch.empty(0))
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf
