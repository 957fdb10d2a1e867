"""In the caller's process: makes a saved program of a module or an ExportedProgram, and flat sets of its inputs."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from opblame.converters.backend import Array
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


def as_exported(module: torch.nn.Module, program: ExportedProgram) -> Callable[[Sequence[Array]], list[Array] | str]:
    """The module, taking the program's flat inputs and giving its flat outputs, or why it failed."""
    signature, inputs = program.graph_signature, internals.user_placeholders(program)
    constants = {
        spec.arg.name: spec.arg.value for spec in signature.input_specs if isinstance(spec.arg, ConstantArgument)
    }
    results = [spec.arg for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]

    def run(arrays: Sequence[Array]) -> list[Array] | str:
        given = iter(arrays)
        leaves = [
            constants[node.name] if node.name in constants else _like(next(given), node.meta["val"]) for node in inputs
        ]
        args, kwargs = internals.unflatten(program, leaves)
        try:
            with _without_traces(module):
                returned = internals.leaves(module(*args, **kwargs))
                pairs = [
                    (arg, leaf)
                    for arg, leaf in zip(results, returned, strict=True)
                    if not isinstance(arg, ConstantArgument)
                ]
                named = [(arg.name, np.array(to_array(leaf))) for arg, leaf in pairs]
        except Exception as error:
            return f"does not run as its export does: {reason(error)}"
        first = dict(reversed(named))
        if any(array.tobytes() != first[name].tobytes() for name, array in named):
            return "gives two different outputs where its export gives one twice"
        return [first[name] for name in dict(named)]

    return run


def _like(array: Array, fake: object) -> object:
    value = from_array(array, fake)
    return value.to(fake.device) if isinstance(fake, torch.Tensor) else value


@contextmanager
def _without_traces(module: torch.nn.Module) -> Iterator[None]:
    """Leaves the module's buffers and attributes, and the random generator, as they were."""
    tables = [table for each in module.modules() for table in (vars(each), each._buffers)]
    saved = [dict(table) for table in tables]
    tensors = [value for table in saved for value in table.values() if isinstance(value, torch.Tensor)]
    contents = [tensor.detach().clone() for tensor in tensors]
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # It zeroes padded positions, and no export takes it.
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
        for table, entries in zip(tables, saved, strict=True):
            table.update(entries)
        for tensor, content in zip(tensors, contents, strict=True):
            if tensor.shape == content.shape and not torch.equal(tensor, content):
                tensor.detach().copy_(content)


def _call(given: object) -> Call:
    if isinstance(given, Mapping):
        return (), dict(given)
    return (given if isinstance(given, tuple) else (given,)), {}


def _as_tensor(leaf: object) -> object:
    """A copy, or the export would take a tensor that is given twice for one input."""
    if isinstance(leaf, np.ndarray | np.generic):
        return from_array(np.asarray(leaf), torch.empty(0))
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf
