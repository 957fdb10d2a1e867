"""Exports model.pt to ONNX and runs it beside TorchScript's results. Exits with 1 if it fails or they differ.

Needs torch, onnx and onnxruntime. ONNX Runtime's own optimisations are off.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import torch

HERE = Path(__file__).parent
ALLOWED: float | None = None
"""The absolute error that rounding explains. None derives it from an output's type and largest value."""
OPSET: int | None = None


def main() -> int:
    module = torch.jit.load(HERE / "model.pt")  # type: ignore[no-untyped-call]
    inputs = dict(np.load(HERE / "inputs.npz"))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory() as folder:
        arguments = tuple(map(torch.tensor, inputs.values()))
        file = f"{folder}/model.onnx"
        torch.onnx.export(module, arguments, file, input_names=list(inputs), opset_version=OPSET, dynamo=False)
        session = onnxruntime.InferenceSession(file, options)
        results = session.run(None, {value.name: inputs[value.name] for value in session.get_inputs()})
    status = 0
    for got, want in zip(results, np.load(HERE / "expected.npz").values(), strict=True):
        allowed = 0.0
        if want.dtype.kind == "f":
            rounding = 64 * np.finfo(want.dtype).eps * np.abs(want[np.isfinite(want)]).max(initial=0)
            allowed = rounding if ALLOWED is None else ALLOWED
        print(f"expected {want.dtype}{list(want.shape)} {want}\nactual   {got.dtype}{list(got.shape)} {got}")
        if (got.shape, got.dtype) != (want.shape, want.dtype) or not np.allclose(got, want, 0, allowed, True):
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
