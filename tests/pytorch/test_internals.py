"""The hooks that only save time must leave PyTorch's results as they are."""

from onnxscript._internal import ast_utils
from torch.onnx._internal.exporter._registration import ONNXRegistry, onnxscript_apis

from opblame.converters.pytorch import internals


def test_the_exporter_gets_the_same_functions_unparsed(monkeypatch):
    listed, registered = onnxscript_apis.get_torchlib_ops(), ONNXRegistry.from_torchlib().functions
    monkeypatch.delattr(ast_utils, "get_src_and_ast")
    with internals.quick_registry():
        assert onnxscript_apis.get_torchlib_ops() == listed
        assert ONNXRegistry().from_torchlib().functions == registered
