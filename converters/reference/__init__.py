"""onnx.reference, with ops of our own where it is wrong, lacking or too slow for real models.

A reproducer takes this folder along, so `evaluator` and what it imports use relative imports.
"""
