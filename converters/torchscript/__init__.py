"""TorchScript files: run by PyTorch as they are, and exported by its TorchScript exporter."""
