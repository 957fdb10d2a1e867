"""Small ONNX models from text, and running them."""

import os

import numpy as np
import onnx
from onnx import numpy_helper

from opblame.converters.tensorrt import network

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def model(text, opset=21, **initializers):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    parsed = onnx.parser.parse_model(f"{header} graph {text}")
    parsed.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in initializers.items())
    return parsed


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def save(folder, proto):
    path = folder / "model.onnx"
    onnx.save(proto, path)
    return path


def read_only(feeds):
    arrays = {name: np.array(value) for name, value in feeds.items()}
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


def run(folder, proto, feeds, backend=network, **settings):
    """Skips the builder unless `compile=True` is given."""
    feeds = read_only(feeds)
    return backend.build(save(folder, proto), feeds, {"compile": False, **settings})(feeds)


def assert_matches_onnxruntime(folder, proto, feeds, backend=network):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    expected = onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, read_only(feeds))
    result = run(folder, proto, feeds, backend)
    assert result.skipped == {}
    for output, want in zip(proto.graph.output, expected, strict=True):
        np.testing.assert_allclose(result.outputs[output.name], want, rtol=1e-4, atol=1e-5, strict=True)
