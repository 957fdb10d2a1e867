"""ONNX Runtime on the CPU. Settings: `level` of optimisation, the passes `disabled`, `config` entries, `threads`."""

import ctypes
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from opblame.converters import containers, packing
from opblame.converters.backend import Array, Feeds, Program, RefusedError, Result, Settings, UnavailableError
from opblame.converters.process.tensors import dtype_named

# By ONNX's number for the element type.
RAW_TYPES = {
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    25: "uint2",
    26: "int2",
}
RAW_NUMBERS = {name: number for number, name in RAW_TYPES.items()}
ANY_SHAPE = True
"""One build serves inputs of all shapes."""
MAP_VALUE_TYPES = {"float": np.float32, "double": np.float64, "int64": np.int64}
MISSING_LOCALE = re.compile(r"Failed to construct locale with name:([^:]+)")
STATUS_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:")
CPP_LOCATION = re.compile(r"/\S+\.(?:cc|h|cpp):\d+ (?:[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with .*?\])? )?")


def describe() -> dict[str, str]:
    return {"onnxruntime": onnxruntime.__version__}


def build(model: Path, feeds: Feeds, settings: Settings) -> Program:
    return program_of(open_session(model, settings, ["CPUExecutionProvider"]))


def open_session(model: Path | bytes, settings: Settings, providers: list[Any]) -> Any:
    options = onnxruntime.SessionOptions()
    level = settings.get("level", "ENABLE_ALL")
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
    # These change memory and idle time, not results.
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.intra_op_num_threads = settings.get("threads", 0)
    if level == "DISABLE_ALL":
        options.add_session_config_entry("session.disable_prepacking", "1")
    if settings.get("placement"):
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for key, value in settings.get("config", ()):
        options.add_session_config_entry(key, value)
    try:
        return onnxruntime.InferenceSession(
            model, options, providers, disabled_optimizers=settings.get("disabled"), enable_fallback=0
        )
    except Exception as error:
        if missing := MISSING_LOCALE.search(str(error)):  # What this machine lacks is no refusal of the model.
            raise UnavailableError(
                f"StringNormalizer needs the locale {missing[1]}, which this machine lacks. "
                "Install it, or export the model with the locale C.UTF-8"
            ) from error
        raise _refusal(error) from error


def nodes_outside(session: Any, provider: str) -> list[str]:
    """The nodes that another provider took, in a session opened with the `placement` setting."""
    parts = session.get_provider_graph_assignment_info()
    return [node.name for part in parts if part.ep_name != provider for node in part.get_nodes()]


def program_of(session: Any) -> Program:
    wanted = [value.name for value in [*session.get_inputs(), *session.get_overridable_initializers()]]
    types = {value.name: value.type for value in session.get_outputs()}
    names = list(types)
    only_tensors = all(value.type.startswith("tensor(") for value in [*session.get_inputs(), *session.get_outputs()])

    def run(feeds: Feeds) -> Result:
        given = {name: feeds[name] for name in wanted if name in feeds}
        try:
            # From Python, an OrtValue can only be made of numbers.
            if not only_tensors or any(array.dtype.kind == "U" for array in given.values()):
                results = session.run(names, {name: to_python(array) for name, array in given.items()})
                arrays = list(map(_from_python, results, types.values()))
            else:
                values = session.run_with_ort_values(names, {k: _to_value(a) for k, a in given.items()})
                arrays = [_to_array(value) for value in values]
        except Exception as error:
            raise _refusal(error) from error
        return Result(dict(zip(names, arrays, strict=True)))

    return run


def to_python(array: Array) -> Any:
    return (
        array.astype(object)
        if array.dtype.kind == "U" and not containers.layout_of(array)
        else containers.unpack(array)
    )


def _from_python(value: object, declared: str) -> Array:
    """A map's values come as Python's own numbers, so their type is taken from the declaration."""
    element = declared.rpartition("(")[2].rstrip(")")
    return containers.pack(value, MAP_VALUE_TYPES.get(element))


def _to_value(array: Array) -> Any:
    if packing.is_native(array.dtype):
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), RAW_NUMBERS[array.dtype.name])
    raw = packing.pack(array)
    ctypes.memmove(value.data_ptr(), raw.ctypes.data, min(raw.nbytes, value.tensor_size_in_bytes()))
    return value


def _to_array(value: Any) -> Array:
    if not (name := RAW_TYPES.get(value.element_type())):
        return np.asarray(value.numpy())
    raw = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), np.uint8)
    return packing.unpack(raw, dtype_named(name), value.shape())


def _refusal(error: Exception) -> RefusedError:
    return RefusedError(" ".join(CPP_LOCATION.sub("", STATUS_PREFIX.sub("", str(error))).split()))
