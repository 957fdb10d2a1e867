"""Weights in the workspace. A protobuf can't pass 2 GB, so derived models point at shared files."""

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from opblame.converters import packing
from opblame.converters.backend import Array
from opblame.converters.process.tensors import DataFile, Tensor

INLINE_BYTES = 1024
"""Smaller tensors stay in the model, where shape inference can read them."""


def as_weight(name: str, tensor: Tensor, folder: Path) -> TensorProto:
    """A weight with the value of a tensor that lies under `folder`."""
    if tensor.nbytes <= INLINE_BYTES or tensor.dtype.kind == "U" or tensor.dtype.name in packing.SUB_BYTE_BITS:
        array = tensor.array()
        return numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array, name)
    weight = TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(tensor.dtype), dims=tensor.shape)
    point_at(weight, tensor.file.path.relative_to(folder), tensor.offset, tensor.nbytes)
    return weight


def point_at(weight: TensorProto, file: Path, offset: int, length: int) -> None:
    weight.ClearField("raw_data")
    del weight.external_data[:]
    weight.data_location = TensorProto.EXTERNAL
    for key, value in (("location", file), ("offset", offset), ("length", length)):
        weight.external_data.add(key=key, value=str(value))


def weight_array(weight: TensorProto, folder: Path) -> Array:
    if weight.data_location != TensorProto.EXTERNAL:
        return numpy_helper.to_array(weight)
    where = {entry.key: entry.value for entry in weight.external_data}
    file = DataFile(folder / where["location"])
    raw = Tensor(file, int(where["offset"]), np.dtype(np.uint8), (int(where["length"]),)).array()
    return packing.unpack(raw, helper.tensor_dtype_to_np_dtype(weight.data_type), weight.dims)
