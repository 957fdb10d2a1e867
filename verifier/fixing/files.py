"""Opens the model that is to be edited, and writes the result. Meanwhile its large weights lie in the workspace."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx
from onnx import TensorProto

from opblame.converters.onnx_nodes import nested
from opblame.converters.process.tensors import ALIGNMENT
from opblame.verifier.fixing.editing import drop, graphs_in
from opblame.verifier.graph.defaults import FIRST_IR_VERSION
from opblame.verifier.graph.onnx_files import read_model
from opblame.verifier.graph.structure import weight_size
from opblame.verifier.graph.weights import point_at
from opblame.verifier.schema.errors import InputError
from opblame.verifier.sources.formats import external_files

MOST_INLINE_BYTES = 2**30
"""A protobuf can't pass 2 GB, so a model with more weights than this is saved with external data."""
METADATA = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


def open_draft(path: Path, folder: Path) -> onnx.ModelProto:
    model = read_model(path, folder)
    graph = model.graph
    for at in reversed([at for at, node in enumerate(graph.node) if not node.op_type]):
        del graph.node[at]
    if model.ir_version < FIRST_IR_VERSION:  # Its weights are listed as inputs, though none can be fed.
        drop(graph.input, {weight.name for weight in graph.initializer})
        model.ir_version = FIRST_IR_VERSION
    return model


def keep_metadata(model: onnx.ModelProto, old: onnx.ModelProto) -> None:
    """Also the declared shapes of the inputs and outputs."""
    for key in METADATA:
        if old.HasField(key):
            setattr(model, key, getattr(old, key))
    model.graph.name, model.graph.doc_string = old.graph.name, old.graph.doc_string
    for ours, theirs in ((model, old), (model.graph, old.graph)):
        own = {entry.key for entry in ours.metadata_props}
        ours.metadata_props.extend(entry for entry in theirs.metadata_props if entry.key not in own)
    declared = {value.name: value for value in (*old.graph.input, *old.graph.output)}
    for value in (*model.graph.input, *model.graph.output):
        if (twin := declared.get(value.name)) and twin.type.tensor_type.elem_type == value.type.tensor_type.elem_type:
            value.CopyFrom(twin)


def data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def partial_file(path: Path) -> Path:
    return path.with_name(f"{path.stem}.partial{path.suffix}")


def destinations(output: Path) -> list[Path]:
    """All that a fix may write."""
    if output.is_dir():
        raise InputError(f"{output} is a folder. Name the file to write.")
    return [path for each in (output, partial_file(output)) for path in (each, data_file(each))]


def check_destinations(written: Iterable[Path], models: Iterable[Path | None], others: Iterable[Path | None]) -> None:
    """Refuses, before any work, to write over what is read, under whatever name."""
    read = [file for model in models if model for file in (model, *external_files(model))]
    read += [file for each in others if each for file in (each.rglob("*") if each.is_dir() else [each])]
    for path in written:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file.")
        if path.exists() and any(each.exists() and path.samefile(each) for each in read):
            raise InputError(f"{path} is read by this command, and would be overwritten. Choose another name.")


def save(draft: onnx.ModelProto, folder: Path, path: Path) -> list[Path]:
    """Returns the files that it wrote."""
    model = onnx.ModelProto()
    model.CopyFrom(draft)
    _drop_unused_imports(model)
    weights = [
        weight
        for graph in graphs_in(model.graph)
        for weight in graph.initializer
        if weight.data_location == TensorProto.EXTERNAL
    ]
    if is_large := sum(map(weight_size, weights)) > MOST_INLINE_BYTES:
        with data_file(path).open("wb") as data:
            for weight in weights:
                raw = _bytes_of(weight, folder)
                point_at(weight, Path(data_file(path).name), data.tell(), len(raw))
                data.write(raw + bytes(-len(raw) % ALIGNMENT))
    else:
        for weight in weights:
            weight.raw_data = _bytes_of(weight, folder)
            weight.ClearField("data_location")
            del weight.external_data[:]
    path.write_bytes(model.SerializeToString(deterministic=True))
    return [path, data_file(path)] if is_large else [path]


def publish(files: list[Path], folder: Path) -> list[Path]:
    """Each appears whole or not at all, and the model last."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".opblame-", dir=folder) as near:
        copies = [Path(shutil.copyfile(file, Path(near) / file.name)) for file in files]
        for copy in reversed(copies):
            copy.replace(folder / copy.name)
    return [folder / file.name for file in files]


def _bytes_of(weight: TensorProto, folder: Path) -> bytes:
    where = {entry.key: entry.value for entry in weight.external_data}
    with (folder / where["location"]).open("rb") as file:
        file.seek(int(where["offset"]), os.SEEK_SET)
        return file.read(int(where["length"]))


def _drop_unused_imports(model: onnx.ModelProto) -> None:
    """A runtime may refuse a model for a function that nothing calls."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    used, pending = set[tuple[str, str, str]](), list(model.graph.node)
    while pending:
        for key in {(node.domain, node.op_type, node.overload) for node in nested(pending.pop())} - used:
            used.add(key)
            pending += functions[key].node if key in functions else ()
    for at in reversed([at for at, key in enumerate(functions) if key not in used]):
        del model.functions[at]
    domains = {"", "ai.onnx", *(domain for domain, _, _ in used)}
    for at in reversed([at for at, entry in enumerate(model.opset_import) if entry.domain not in domains]):
        del model.opset_import[at]


def opset_of(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
