"""Reads an ONNX file, with its external data, and moves its weights into the workspace."""

import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from opblame.converters import packing
from opblame.converters.onnx_nodes import nested, subgraphs
from opblame.converters.process.tensors import ALIGNMENT
from opblame.verifier.graph import limits
from opblame.verifier.graph.defaults import FIRST_IR_VERSION
from opblame.verifier.graph.onnx_bytes import Span, split_off_weights
from opblame.verifier.graph.onnx_names import as_text, respell
from opblame.verifier.graph.weights import INLINE_BYTES, point_at
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.file_content import check_is_weights

CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}

OnOpened = Callable[[Path, int, int], None]
"""Is told the file to give runtimes, its nodes and its bytes, well before its graph is known."""


def read_model(path: Path, folder: Path) -> onnx.ModelProto:
    """The model with every large weight in a file in `folder`, and its Constant nodes' values among the weights."""
    return open_model(path, folder)[0]


def open_model(path: Path, folder: Path, on_opened: OnOpened | None = None) -> tuple[onnx.ModelProto, Path]:
    """As `read_model`, with the file to give runtimes. That is a copy where they would trip over links or names."""
    model, spans = _parse(path)
    limits.check_nodes(path.name, nodes := sum(1 for _ in _all_nodes(model)))
    was_respelt, data, file = respell(model, as_text), _external_paths(model, path), path
    if was_respelt or (data and any(map(_is_linked, [path, *data]))):
        for position, span in spans.items():
            with path.open("rb") as whole:
                model.graph.initializer[position].raw_data = os.pread(whole.fileno(), span.length, span.start)
        spans = {}
        file = _plain_copy(model, path, data, folder / uuid.uuid4().hex)
    if on_opened and not model.functions:  # What those expand to has not been held to the limit yet.
        on_opened(file.absolute(), nodes, sum(each.stat().st_size for each in (path, *data)))
    lift_constants(model.graph)
    with (folder / f"{uuid.uuid4().hex}.weights").open("wb", buffering=0) as shared:
        for position, weight in enumerate(model.graph.initializer):
            _move(weight, path, shared, spans.get(position))
        for weight in _inner_tensors(model):
            _move(weight, path, None)
    # Protobuf frees a message's memory only as a whole.
    return onnx.ModelProto.FromString(model.SerializeToString()), file


def write_mapped(model: onnx.ModelProto, folder: Path) -> Path | None:
    """A file of what `open_model` gave. None where no weight was moved, and the original is as quick to load."""
    if not any(weight.data_location == TensorProto.EXTERNAL for weight in model.graph.initializer):
        return None
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.node[:]
    copy.graph.node.extend(node for node in model.graph.node if node.op_type)
    if model.ir_version < FIRST_IR_VERSION:
        weights = {weight.name for weight in model.graph.initializer}
        copy.ir_version = FIRST_IR_VERSION
        del copy.graph.input[:]
        copy.graph.input.extend(value for value in model.graph.input if value.name not in weights)
    path = folder / f"{uuid.uuid4().hex}.onnx"
    path.write_bytes(copy.SerializeToString())
    return path


def external_paths(path: Path) -> list[Path]:
    respell(model := _parse(path)[0], as_text)
    return _external_paths(model, path)


def _is_linked(file: Path) -> bool:
    """ONNX Runtime and onnx refuse external data that is a link, or that lies elsewhere than the model's real file."""
    return file.is_symlink() or file.stat().st_nlink > 1


def _plain_copy(model: onnx.ModelProto, path: Path, data: list[Path], folder: Path) -> Path:
    folder.mkdir()
    for file in data:
        copy = folder / file.relative_to(path.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    (folder / path.name).write_bytes(model.SerializeToString())
    return folder / path.name


def _external_paths(model: onnx.ModelProto, path: Path) -> list[Path]:
    weights = [*model.graph.initializer, *_inner_tensors(model)]
    return sorted({_locate(weight, path)[0] for weight in weights if weight.data_location == TensorProto.EXTERNAL})


def _parse(path: Path) -> tuple[onnx.ModelProto, dict[int, Span]]:
    """Large initializers are left in the file. With where, by their positions."""
    data, spans = split_off_weights(path)
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise InputError(
            f"{path.name} is not a whole ONNX model: it is truncated, or another kind of file. "
            "Export or download it again; opblame reads .onnx and .pt2."
        )
    return model, spans


def _all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    bodies: list[Iterable[onnx.NodeProto]] = [model.graph.node, *(function.node for function in model.functions)]
    return (inner for body in bodies for node in body for inner in nested(node))


def _inner_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    for node in _all_nodes(model):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        yield from (weight for graph in subgraphs(node) for weight in graph.initializer)


def lift_constants(graph: onnx.GraphProto) -> None:
    """A lifted node stays, emptied, so that the others keep their positions."""
    for sparse in graph.sparse_initializer:
        graph.initializer.append(_densify(sparse, sparse.values.name))
    del graph.sparse_initializer[:]
    for node in graph.node:
        if (
            node.op_type == "Constant"
            and node.domain in ("", "ai.onnx")
            and len(node.attribute) == len(node.output) == 1
        ):
            attribute = node.attribute[0]
            value = helper.get_attribute_value(attribute)
            if attribute.name == "sparse_value":
                value = _densify(value, "")
            elif dtype := CONSTANT_TYPES.get(attribute.name.removeprefix("value_").removesuffix("s")):
                value = numpy_helper.from_array(np.array(value, dtype))
            if isinstance(value, TensorProto):
                value.name = node.output[0]
                graph.initializer.append(value)
                node.Clear()


def _densify(sparse: onnx.SparseTensorProto, name: str) -> TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    limits.check_tensor(f"The sparse weight {name}", sparse.dims, values.itemsize)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    np.put(dense, indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
    return numpy_helper.from_array(dense, name)


def _move(weight: TensorProto, model: Path, shared: BinaryIO | None, span: Span | None = None) -> None:
    """Put a weight's bytes in the `shared` file if it is large, and otherwise in the weight itself."""
    length = _byte_length(weight, model)
    if weight.data_type == TensorProto.STRING:
        return
    if length <= INLINE_BYTES:
        shared = None
    offset = shared.tell() if shared else 0
    if weight.data_location == TensorProto.EXTERNAL:
        file, start = _locate(weight, model)
        if not shared:
            with file.open("rb") as data:
                weight.raw_data = os.pread(data.fileno(), length, start)
            weight.data_location = TensorProto.DEFAULT
            del weight.external_data[:]
            return
        _append(file, Span(start, length), shared)
    elif span:
        if span.length != length or not shared:
            raise _damaged(weight, model)
        _append(model, span, shared)
        weight.CopyFrom(TensorProto(name=weight.name, data_type=weight.data_type, dims=weight.dims))
    else:
        raw = _inline_bytes(weight, model, length)
        if not shared:
            return
        shared.write(raw)
        weight.CopyFrom(TensorProto(name=weight.name, data_type=weight.data_type, dims=weight.dims))
    shared.write(bytes(-length % ALIGNMENT))
    point_at(weight, Path(Path(shared.name).name), offset, length)


def _append(file: Path, span: Span, shared: BinaryIO) -> None:
    """Inside the kernel. Runtimes map a weight only where it is aligned, and only from the model's own folder."""
    offset = shared.tell()
    with file.open("rb") as data:
        while (done := shared.tell() - offset) < span.length:
            if not os.sendfile(shared.fileno(), data.fileno(), span.start + done, span.length - done):
                raise InputError(f"{file.name} was cut short while it was read. Run again once it is written.")


def _byte_length(weight: TensorProto, model: Path) -> int:
    if weight.data_type not in helper.get_all_tensor_dtypes() or min(weight.dims, default=0) < 0:
        raise _damaged(weight, model)
    dtype = helper.tensor_dtype_to_np_dtype(weight.data_type)
    limits.check_tensor(f"The weight {weight.name} of {model.name}", weight.dims, dtype.itemsize)
    return -(-math.prod(weight.dims) * packing.SUB_BYTE_BITS.get(dtype.name, 8 * dtype.itemsize) // 8)


def _inline_bytes(weight: TensorProto, model: Path, length: int) -> bytes:
    try:
        raw = weight.raw_data or packing.pack(numpy_helper.to_array(weight)).tobytes()
    except ValueError:
        raise _damaged(weight, model) from None
    if len(raw) != length:
        raise _damaged(weight, model)
    return raw


def _damaged(weight: TensorProto, model: Path) -> InputError:
    return InputError(
        f"{model.name} is damaged: the weight {weight.name} does not fit its type and shape. Export it again."
    )


def _locate(weight: TensorProto, model: Path) -> tuple[Path, int]:
    where = {entry.key: as_text(entry.value) for entry in weight.external_data}
    location, offset = where.get("location", ""), where.get("offset", "0")
    file = model.parent / location
    leads_out = "\0" in location or ".." in Path(location).parts or not file.is_relative_to(model.parent)
    if leads_out or not any(map(Path(os.path.realpath(file)).is_relative_to, _homes(model))):
        raise InputError(f"{model.name} keeps weights in {location}, outside its folder. Save them beside the model.")
    if not file.is_file():
        raise InputError(f"{model.name} keeps its weights in {location}, which is missing. Put that file beside it.")
    check_is_weights(file)
    if not offset.isdecimal() or file.stat().st_size < int(offset) + _byte_length(weight, model):
        raise InputError(f"{location} is too short for the weights of {model.name}. Download or copy it again.")
    return file, int(offset)


def _homes(model: Path) -> list[Path]:
    """Where its external data may really lie. A link to anywhere else could put a private file into a reproducer.

    In Hugging Face's cache each file is a link into its repository's `blobs`, and from there perhaps into the cache's.
    """
    homes = [model.parent.resolve(), model.resolve().parent]
    if model.is_symlink() and (blobs := (model.parent / model.readlink()).parent.resolve()).name == "blobs":
        homes += [blobs, blobs.parent.parent / "blobs"]
    return homes
