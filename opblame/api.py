"""`opblame.verify`: puts what a caller has in memory into files, and verifies those."""

import inspect
import math
import os
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import onnx

from opblame.converters.process.stopping import Stop
from opblame.converters.process.tensors import ALIGNMENT
from opblame.globs import matching
from opblame.option_arguments import OptionArguments
from opblame.report import Report
from opblame.verifier.graph.weights import INLINE_BYTES, point_at
from opblame.verifier.inputs.files import read_path, samples_in
from opblame.verifier.inputs.given import POSITIONAL
from opblame.verifier.inputs.lookahead import later_steps
from opblame.verifier.inputs.spool import Spool
from opblame.verifier.pipeline import verify_files
from opblame.verifier.schema import fix as schema
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.option_fields import OPTION_FIELDS
from opblame.verifier.schema.options import Options, make_options
from opblame.verifier.sources.formats import external_files, locate
from opblame.verifier.stages.eager import Module
from opblame.views.fix import render
from opblame.workers.sandbox.local import confiner

PathLike = str | os.PathLike[str]

MOST_INLINE_BYTES = 2**30
"""A protobuf can't pass 2 GB, so a model with more weights than this is saved with external data."""


def verify(
    model: object,
    inputs: object = None,
    targets: str | Sequence[str] | None = None,
    *,
    converted: PathLike | onnx.ModelProto | None = None,
    engine: PathLike | None = None,
    shapes: Mapping[str, Sequence[int] | Sequence[Sequence[int]]] | None = None,
    dynamic_shapes: object = None,
    repro: PathLike | None = None,
    **options: Unpack[OptionArguments],
) -> Report:
    """Convert a model, run it beside a reference and name the operators that make it wrong.

    Args:
        model: The path of an ONNX, .pt2, TorchScript or Paddle model, or else a ModelProto, an ExportedProgram, a
            ScriptModule or an nn.Module. An nn.Module is exported in this process, in the mode that it is in.
            Without `dynamic_shapes`, an axis is dynamic where the sets of `inputs`, `shapes` or steps differ.
        inputs: One set of inputs, or a list or other iterable of sets. A set is a path, a mapping by name, a tuple by
            position, or one array or tensor. A path may be a folder or a glob.
            With none, inputs are generated, but TorchScript needs some.
        targets: What to check. By default `onnxruntime`, and the TensorRT target that this machine can complete.
        converted: An ONNX model that was made from `model`, to check in place of opblame's own conversion.
        engine: The path of a TensorRT engine that was built from `model`, to run against it.
        shapes: Input name to the shape, or shapes, at which to generate it.
        dynamic_shapes: The dynamic axes of an nn.Module, as `torch.export.export` or `torch.onnx.export` takes them.
        repro: A folder in which to write a reproducer for each finding.
        **options: The other options of `opblame verify`. None stands for the default.

    Raises:
        InputError: For bad usage, or a model or inputs that can't be read. A faulty model is a report, not an error.
    """
    chosen = _options("verify", targets, shapes, options)
    own_engine = None if engine is None else Path(engine)
    stop = Stop(chosen.time_limit)  # The time for capturing a module counts too.
    with _as_files(model, inputs, converted, chosen, dynamic_shapes, own_engine) as (path, given):
        given["stop"] = stop
        report = verify_files(path, chosen, engine=own_engine, repro=None if repro is None else Path(repro), **given)
    return Report(**dict(report))


class Fix(schema.Fix):
    """What a fix did. `str(fix)` is the text that `opblame fix` prints."""

    def __str__(self) -> str:
        return render(self)


def fix(
    model: object,
    inputs: object = None,
    targets: str | Sequence[str] | None = None,
    *,
    output: PathLike,
    converted: PathLike | onnx.ModelProto | None = None,
    shapes: Mapping[str, Sequence[int] | Sequence[Sequence[int]]] | None = None,
    dynamic_shapes: object = None,
    **options: Unpack[OptionArguments],
) -> Fix:
    """Rewrite what is wrong in a model's conversion, and write an ONNX file that passes.

    `output` is written only where the result's `verdict` is `pass`. The other arguments are those of `verify`.

    Raises:
        InputError: For bad usage, or a model or inputs that can't be read. A fault that remains is no error.
    """
    from opblame.verifier.fixing.loop import fix_files

    chosen = _options("fix", targets, shapes, options)
    with _as_files(model, inputs, converted, chosen, dynamic_shapes) as (path, given):
        return Fix(**dict(fix_files(path, chosen, Path(output), **given)))


def _options(
    function: str, targets: object, shapes: Mapping[str, object] | None, options: Mapping[str, object]
) -> Options:
    if unknown := sorted(options.keys() - OPTION_FIELDS.keys()):
        raise TypeError(f"{function}() got an unexpected keyword argument {unknown[0]!r}")
    return make_options(
        targets=[targets] if isinstance(targets, str) else targets,
        shapes=shapes and {name: _shape_list(given) for name, given in shapes.items()},
        **options,
    )


@contextmanager
def _as_files(
    model: object,
    inputs: object,
    converted: object,
    chosen: Options,
    dynamic_shapes: object,
    engine: Path | None = None,
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The model's file, and the arguments that go with it."""
    if dynamic_shapes is not None and not _is_plain_module(model):
        raise InputError("dynamic_shapes is for an nn.Module. Any other model has its axes already.")
    with tempfile.TemporaryDirectory(prefix="opblame-") as temporary:
        folder, module = Path(temporary), None
        sets = _input_sets(inputs, folder)
        if isinstance(model, str | os.PathLike | onnx.ModelProto):
            path = _as_file(model, folder / "model.onnx")
        elif (jit := sys.modules.get("torch.jit")) and isinstance(model, jit.ScriptModule | jit.ScriptFunction):
            jit.save(model, str(path := folder / "model.pt"))
        else:
            path = folder / "model.pt2"
            sets, module = _save_torch(model, list(sets), chosen, dynamic_shapes, path)
        file = None if converted is None else _as_file(converted, folder / "converted.onnx")
        # The code of a model in memory is the caller's own, and has run already.
        is_foreign = engine or isinstance(model, str | os.PathLike)
        given = {
            "inputs": sets if isinstance(sets, Spool) else list(map(_as_set, sets)),
            "converted": file,
            "module": module,
            "confine": confiner([locate(path), file, engine], external_files) if is_foreign else None,
        }
        yield locate(path), given


def _list_options(docstring: str) -> str:
    """For `help(verify)`. Editors read `OptionArguments` instead."""
    own = inspect.signature(verify).parameters
    lines = [f"    {name}: {option.help}" for name, option in OPTION_FIELDS.items() if name not in own]
    return "\n".join([inspect.cleandoc(docstring), "", "Keyword Args:", *lines])


verify.__doc__ = _list_options(verify.__doc__ or "")


def _shape_list(given: Any) -> object:
    several = isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple)
    return given if several else [given]


def _input_sets(inputs: object, folder: Path) -> Collection[Any]:
    if inputs is None:
        return []
    is_one_set = isinstance(inputs, str | os.PathLike | Mapping | tuple | list) or hasattr(inputs, "shape")
    if isinstance(inputs, Iterable) and not is_one_set:
        if not len(spool := Spool(map(_as_set, _one_by_one(inputs)), folder / "inputs.spool")):
            raise InputError("inputs gave no sample. An iterator that was used before is empty.")
        return spool
    paths = isinstance(inputs, tuple) and inputs and all(isinstance(one, str | os.PathLike) for one in inputs)
    return list(
        _one_by_one(inputs if isinstance(inputs, list | tuple) and (paths or isinstance(inputs, list)) else [inputs])
    )


def _one_by_one(sets: Iterable[object]) -> Iterator[object]:
    for one in sets:
        if isinstance(one, str | os.PathLike):
            yield from matching(Path(one))
        else:
            yield tuple(one) if isinstance(one, list) else one


def _as_set(given: Any) -> Any:
    return given if isinstance(given, Path | Mapping | tuple) else (given,)


def _as_file(model: object, path: Path) -> Path:
    if isinstance(model, str | os.PathLike):
        return Path(model)
    if not isinstance(model, onnx.ModelProto):
        raise InputError(f"converted must be a path or a ModelProto, not a {type(model).__name__}.")
    weights = model.graph.initializer
    if any(weight.data_location == onnx.TensorProto.EXTERNAL for weight in weights):
        raise InputError("The ModelProto was loaded without its external data. Load that too, or give the file's path.")
    if sum(map(_size, weights)) > MOST_INLINE_BYTES:
        model = _with_external_data(model, path.with_suffix(".data"))
    path.write_bytes(model.SerializeToString())
    return path


def _size(weight: onnx.TensorProto) -> int:
    known = weight.data_type in onnx.helper.get_all_tensor_dtypes()
    return math.prod(weight.dims) * onnx.helper.tensor_dtype_to_np_dtype(weight.data_type).itemsize if known else 0


def _with_external_data(model: onnx.ModelProto, file: Path) -> onnx.ModelProto:
    """onnx's own way to do this strips the weights from the model that it is given."""
    graph = onnx.GraphProto(**_fields(model.graph, but="initializer"))
    with file.open("wb") as data:
        for weight in model.graph.initializer:
            raw = weight.raw_data
            if len(raw) <= INLINE_BYTES:
                graph.initializer.append(weight)
                continue
            moved = graph.initializer.add(name=weight.name, data_type=weight.data_type, dims=weight.dims)
            point_at(moved, Path(file.name), data.tell(), len(raw))
            data.write(raw)
            data.write(bytes(-len(raw) % ALIGNMENT))
    return onnx.ModelProto(graph=graph, **_fields(model, but="graph"))


def _fields(message: onnx.ModelProto | onnx.GraphProto, but: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name != but}


def _is_plain_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule))


def _save_torch(
    model: Any, sets: Sequence[Any], options: Options, dynamic_shapes: object, path: Path
) -> tuple[list[Any], Module | None]:
    """Returns the sets of inputs as the saved program takes them, and a way to run a module on the same."""
    torch = sys.modules.get("torch")
    name = type(model).__name__
    if not torch or not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise InputError(f"model must be a path, a ModelProto, an ExportedProgram or an nn.Module, not a {name}.")
    from opblame.converters.pytorch import capturing, original, signatures

    module = None
    try:
        if isinstance(model, torch.nn.Module):
            if not sets:
                raise InputError(f"{name} can only be exported on inputs. Give some: verify(model, inputs=(x,)).")
            names = capturing.parameter_names(model)
            sets = [one for given in sets for one in (samples_in(given, []) if isinstance(given, Path) else [given])]
            sets = [one for given in sets for one in (_read(given, names) if isinstance(given, Path) else [given])]
            model, sets, dynamic_shapes = signatures.in_one_signature(model, sets, dynamic_shapes)
            program = capturing.capture(model, sets, options.shapes, dynamic_shapes)
            if dynamic_shapes is None and (options.feed or (options.steps or 1) > 1):
                first, flat = original.Original(model, program), capturing.flatten(program, sets[0])
                arrays = {key: np.asarray(value) for key, value in flat.items()} if isinstance(flat, Mapping) else {}
                if later := later_steps(first.by_name, arrays, first.labels, options.feed, path.parent):
                    examples = [*sets, *(first.arguments(list(each.values())) for each in later)]
                    program = capturing.capture(model, examples, options.shapes)
            model, module = program, original.Original(model, program, dynamic_shapes)
        capturing.save(model, path)
        return [capturing.flatten(model, given) for given in sets], module
    except capturing.CaptureError as error:
        raise InputError(f"Can't export {name} on these inputs: {error}") from error.__cause__


def _read(path: Path, names: list[str]) -> list[object]:
    """The sets in a file, as arguments of a module's forward."""
    sets: list[object] = []
    for _, content in read_path(path, names):
        if isinstance(content, Mapping) and all(key not in names and POSITIONAL.fullmatch(key) for key in content):
            content = [content[key] for key in sorted(content, key=lambda key: int(key.partition("_")[2]))]
        sets.append(tuple(content) if isinstance(content, list) else content)
    return sets
