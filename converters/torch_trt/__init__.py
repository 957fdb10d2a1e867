"""Torch-TensorRT: aten straight to TensorRT, with no ONNX between."""
