"""Tests of the TensorRT backends, with the real parser and builder."""
