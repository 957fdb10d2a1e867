"""The text of a reproducer's script, which needs numpy and the runtime but not opblame."""

KEPT_SETTINGS = ("tf32", "plugins")
"""Those of a runtime's settings that change its results."""

HEAD = '''"""Runs model.onnx on inputs.npz and compares the results with expected.npz. README.txt describes the fault.

Exits with 0 if all is right, and otherwise with 1 or the runtime's own crash.
"""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

import numpy as np

HERE = Path(__file__).resolve().parent
MODEL = str(HERE / "model.onnx")
# One row for each output: its name, the relative and absolute error allowed, and whether its type must be the same.
OUTPUTS = {outputs}
INPUTS = {inputs}
SETTINGS = {settings}


def run(inputs):
'''

_ORT = """    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_{level}
    session = onnxruntime.InferenceSession(MODEL, options, providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs)))
"""

_ORT_CUDA = """    import onnxruntime

    onnxruntime.preload_dlls()
    cuda = ("CUDAExecutionProvider", {"use_tf32": int(SETTINGS.get("tf32", False))})
    session = onnxruntime.InferenceSession(MODEL, providers=[cuda], enable_fallback=0)
    if cuda[0] not in session.get_providers():
        print("ONNX Runtime could not start its CUDA provider, so nothing was run.")
        sys.exit(2)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs)))
"""

_EVALUATOR = """    from evaluator.tensorrt import {module}

    return {module}.build(Path(MODEL), inputs, SETTINGS)(inputs).outputs
"""

PLUGIN = """    import {module} as plugin

    return plugin.build(Path(MODEL), inputs)(inputs)
"""

RUN = {
    "onnxruntime": _ORT.format(level="ENABLE_ALL"),
    "onnxruntime-plain": _ORT.format(level="DISABLE_ALL"),
    "onnxruntime-cuda": _ORT_CUDA,
    "onnx-reference": """    import onnx
    from evaluator.reference.evaluator import Evaluator

    evaluator = Evaluator(onnx.load(MODEL))
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs)))
""",
    "openvino": """    import openvino

    compiled = openvino.Core().compile_model(MODEL, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    results = compiled([inputs[name] for name in INPUTS][: len(compiled.inputs)])
    return {name: results[port] for port in compiled.outputs for name in port.get_names()}
""",
    "tensorrt-network": _EVALUATOR.format(module="network"),
    "tensorrt": _EVALUATOR.format(module="engine"),
}

TAIL = """

def main():
    given, expected = np.load(HERE / "inputs.npz"), np.load(HERE / "expected.npz")
    results = run({name: given[f"arr_{at}"] for at, name in enumerate(INPUTS)})
    status = 0
    for at, (name, rtol, atol, same_type) in enumerate(OUTPUTS):
        want, got = expected[f"arr_{at}"], np.asarray(results[name])
        if want.shape != got.shape or (same_type and want.dtype != got.dtype and want.dtype.kind != "U"):
            print(f"{name}: expected {want.dtype}{list(want.shape)}, got {got.dtype}{list(got.shape)}")
            status = 1
            if want.shape != got.shape:
                continue
        right = np.isclose(got, want, rtol, atol, equal_nan=True) if want.dtype.kind in "fc" else got == want
        print(f"{name}: {right.size - np.count_nonzero(right)} of {right.size} values are wrong")
        for index in np.argwhere(~right)[:5]:
            print(f"  at {index.tolist()}: expected {want[tuple(index)]}, got {got[tuple(index)]}")
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(int(any(main() for _ in range(5))))  # Some faults show in only some builds.
"""
