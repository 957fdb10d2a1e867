"""What only saves the exporter time must leave its results as they are."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from onnxscript._internal import ast_utils
from torch.onnx._internal.exporter._registration import ONNXRegistry, onnxscript_apis

from opblame.converters.pytorch import exporting, internals


def test_the_exporter_gets_the_same_functions_unparsed(monkeypatch):
    listed, registered = onnxscript_apis.get_torchlib_ops(), ONNXRegistry.from_torchlib().functions
    monkeypatch.delattr(ast_utils, "get_src_and_ast")
    with internals.quick_registry():
        assert onnxscript_apis.get_torchlib_ops() == listed
        assert ONNXRegistry().from_torchlib().functions == registered


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.int4])
@pytest.mark.parametrize("rows", [2, 400])
def test_a_transposed_weight_is_saved_with_the_same_values(dtype, rows, tmp_path):
    view = (np.arange(3 * rows) % 7).astype(dtype).reshape(3, rows).T
    weight = ir.Value(name="w", const_value=ir.tensor(view, name="w"))
    graph = ir.Graph([], [weight], nodes=[], initializers=[weight], opset_imports={"": 21})
    exporting._lay_out_weights(graph)
    ir.save(ir.Model(graph, ir_version=10), tmp_path / "m.onnx", external_data="m.data")
    assert ir.load(tmp_path / "m.onnx").graph.initializers["w"].const_value.numpy().tolist() == view.tolist()
