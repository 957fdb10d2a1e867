"""Exports model.pt2 to ONNX and runs it beside eager PyTorch's results. Exits with 1 if it fails or they differ.

Needs torch, onnxscript and onnxruntime. ONNX Runtime's own optimisations are off.
"""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import torch

HERE = Path(__file__).parent
ALLOWED: float | None = None
"""The absolute error that rounding explains. None derives it from an output's type and largest value."""
OPSET: int | None = None


def run() -> list[torch.Tensor]:
    program = torch.export.load(HERE / "model.pt2")
    inputs = [
        torch.view_as_complex(torch.tensor(array)) if like.is_complex() else torch.tensor(array).to(like.dtype)
        for array, like in zip(np.load(HERE / "inputs.npz").values(), program.example_inputs[0], strict=True)
    ]
    exported = torch.onnx.export(program, dynamo=True, opset_version=OPSET, verbose=False)
    assert exported
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    exported.initialize_inference_session(lambda model: onnxruntime.InferenceSession(model, options))
    return list(exported(*inputs))


def agrees(name: str, expected: torch.Tensor, actual: torch.Tensor) -> bool:
    allowed = 0.0
    if actual.is_floating_point():
        largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        rounding = torch.finfo(actual.dtype).eps * (64 if actual.itemsize > 2 else 4) * largest
        allowed = rounding if ALLOWED is None else ALLOWED
    if actual.is_floating_point() and actual.itemsize <= 2 and expected.dtype == torch.float32:
        actual = actual.float()  # An .npz file holds bfloat16 as float32.
    print(f"{name}\n  expected {expected}\n  actual   {actual}")
    try:
        torch.testing.assert_close(actual, expected, rtol=0, atol=allowed, equal_nan=True)
    except AssertionError as difference:
        print(difference)
        return False
    return True


def main() -> int:
    try:
        results = run()
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        print(f"{type(cause).__name__}: {cause}")
        return 1
    pairs = zip(np.load(HERE / "expected.npz").items(), results, strict=True)
    verdicts = [agrees(name, torch.tensor(expected), actual) for (name, expected), actual in pairs]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
