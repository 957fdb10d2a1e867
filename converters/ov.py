"""OpenVINO on the CPU."""

import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from opblame.converters import packing
from opblame.converters.backend import Array, Feeds, Program, RefusedError, Result, Settings, UnavailableError
from opblame.converters.process.tensors import dtype_named

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Makes its import fail, so nothing is sent.
import openvino  # noqa: E402

RAW_TYPES = {
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e8m0": "float8_e8m0fnu",
    "f4e2m1": "float4_e2m1fn",
    "i4": "int4",
    "u4": "uint4",
    "u2": "uint2",
}
PRECISION = "INFERENCE_PRECISION_HINT"
CPP_NOISE = re.compile(r"Exception from \S+|Check '.*?' failed at \S+|FrontEnd API failed with \w+:")


@cache
def _core() -> Any:
    return openvino.Core()


def describe() -> dict[str, str]:
    return {"openvino": openvino.__version__.split("-")[0]}


def build(model: Path, feeds: Feeds, settings: Settings) -> Program:
    try:
        # Left alone, OpenVINO picks bf16 on CPUs that have it.
        compiled = _core().compile_model(_core().read_model(str(model)), "CPU", {PRECISION: "f32"})
    except Exception as error:
        raise _refusal(error) from error
    if (chosen := compiled.get_property(PRECISION)) != openvino.Type.f32:
        raise UnavailableError(f"asked for f32, it chose {chosen.get_type_name()}")

    def run(feeds: Feeds) -> Result:
        request = compiled.create_infer_request()
        for index, port in enumerate(compiled.inputs):
            # Where OpenVINO removes a no-op, the input's port takes the name of that op's output.
            names = [port.get_node().get_friendly_name(), *port.get_names()]
            names += list(feeds)[index : index + 1] if len(feeds) == len(compiled.inputs) else []
            if not (name := next((name for name in names if name in feeds), "")):
                raise UnavailableError(f"it renamed an input to {names[0]}")
            request.set_tensor(port, _to_tensor(feeds[name], port.get_element_type()))
        try:
            request.infer(share_outputs=True)
        except Exception as error:
            raise _refusal(error) from error
        outputs: dict[str, Array] = {}
        for index, port in enumerate(compiled.outputs):
            outputs |= dict.fromkeys(port.get_names(), _to_array(request.get_output_tensor(index)))
        return Result(outputs)

    return run


def _to_tensor(array: Array, element_type: Any) -> Any:
    if array.dtype.kind == "U":
        return openvino.Tensor(array)
    tensor = openvino.Tensor(element_type, list(array.shape))
    if array.size:
        if packing.is_native(array.dtype):
            tensor.data[...] = array
        else:
            tensor.data.reshape(-1).view(np.uint8)[...] = packing.pack(array)
    return tensor


def _to_array(tensor: Any) -> Array:
    name = tensor.element_type.get_type_name()
    if name in RAW_TYPES:
        return packing.unpack(
            np.array(tensor.data).reshape(-1).view(np.uint8), dtype_named(RAW_TYPES[name]), list(tensor.shape)
        )
    return np.asarray(tensor.str_data if name == "string" else tensor.data)


def _refusal(error: Exception) -> RefusedError:
    return RefusedError(" ".join(CPP_NOISE.sub("", str(error)).split()))
