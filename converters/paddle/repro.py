"""Converts model.json with Paddle2ONNX and runs it beside Paddle's results. Exits with 0 only if they agree.

Needs paddlepaddle, paddle2onnx and onnxruntime. ONNX Runtime's own optimisations are off.
"""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import paddle2onnx

HERE = Path(__file__).parent
ALLOWED: float | None = None
"""The absolute error that rounding explains. None derives it from an output's type and largest value."""


def main() -> int:
    # The default optimize_tool installs packages. An op that Paddle2ONNX refuses ends the process here.
    model = paddle2onnx.export(
        str(HERE / "model.json"), str(HERE / "model.pdiparams"), opset_version=17, verbose=True, optimize_tool=None
    )
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options)
    names = [value.name for value in session.get_inputs()]
    results = session.run(None, dict(zip(names, np.load(HERE / "inputs.npz").values(), strict=True)))
    status = 0
    for at, (got, want) in enumerate(zip(results, np.load(HERE / "expected.npz").values(), strict=True)):
        allowed = 0.0
        if want.dtype.kind == "f":
            rounding = 64 * np.finfo(want.dtype).eps * np.abs(want[np.isfinite(want)]).max(initial=0)
            allowed = rounding if ALLOWED is None else ALLOWED
        print(f"output {at}\n  expected {want.dtype}{list(want.shape)} {want}")
        print(f"  actual   {got.dtype}{list(got.shape)} {got}")
        if (got.shape, got.dtype) != (want.shape, want.dtype) or not np.allclose(got, want, 0, allowed, True):
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
