"""PyTorch: loads a program, runs it op by op and exports it to ONNX."""
