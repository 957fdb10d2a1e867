"""Paddle inference models and Paddle2ONNX."""
