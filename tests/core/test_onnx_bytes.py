"""Leaving large weights in the file reads the same model as protobuf does."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from opblame.verifier.graph.onnx_bytes import split_off_weights
from opblame.verifier.graph.onnx_graph import load_graph
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.schema.errors import InputError
from tests.models import normal, parse

WEIGHTS = {"small": normal(3), "large": normal(150, 151), "listed": normal(151, 150), "last": normal(40000)}


def model():
    made = parse("g (float[3] x) => (float[3] y) { y = Abs(x) }")
    made.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in WEIGHTS.items())
    listed = made.graph.initializer[2]
    listed.ClearField("raw_data")
    listed.float_data.extend(WEIGHTS["listed"].reshape(-1))
    made.graph.initializer[1].doc_string = "This lies behind the data."
    return made


def test_only_large_raw_data_is_left_out(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(data := model().SerializeToString())
    rest, spans = split_off_weights(path)
    assert list(spans) == [1, 3]
    light = onnx.ModelProto.FromString(rest)
    for position, (start, length) in spans.items():
        light.graph.initializer[position].raw_data = data[start : start + length]
    assert light == model()


@pytest.mark.parametrize("change", ["none", "a name that is not UTF-8", "a second graph to merge"])
def test_every_weight_keeps_its_values(tmp_path, change):
    data = model().SerializeToString()
    data = data.replace(b"Abs", b"Ab\xff") if "UTF" in change else data
    data += onnx.ModelProto(graph=onnx.GraphProto(name="merged")).SerializeToString() if "merge" in change else b""
    (path := tmp_path / "m.onnx").write_bytes(data)
    graph = load_graph(path, tmp_path)
    for name, array in WEIGHTS.items():
        assert np.array_equal(weight_array(graph.weights[name], tmp_path), array)
    assert len(onnx.load(graph.path).graph.initializer[3].raw_data) == WEIGHTS["last"].nbytes


def test_a_damaged_file_is_refused(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(model().SerializeToString()[:-50_000])
    with pytest.raises(InputError, match="truncated"):
        load_graph(path, tmp_path)
    misshapen = model()
    misshapen.graph.initializer[3].dims[0] += 1
    onnx.save(misshapen, path)
    with pytest.raises(InputError, match="the weight last does not fit"):
        load_graph(path, tmp_path)
