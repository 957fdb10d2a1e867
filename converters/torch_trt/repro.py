"""Runs model.pt2 through Torch-TensorRT beside eager PyTorch's results. Exits with 1 if it fails or they differ.

Needs Torch-TensorRT and ml_dtypes. It compiles with min_block_size=1 and the switches below. Unless GPU is set, each
network is given to NVIDIA's builder and then evaluated with numpy, by the code in the folder `evaluator`. Custom
converters are loaded from the files or modules in OPBLAME_TORCH_TENSORRT_CONVERTERS.
"""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

HERE = Path(__file__).parent
GPU = False
TF32 = False
TRUNCATE_DOUBLE = False
CUT = False
"""Whether model.pt2 is a part of a larger program."""
ALLOWED: float | None = None
"""The absolute error that rounding explains. None derives it from an output's type and largest value."""


def run() -> list[tuple[Any, Any]]:
    """Each output, with what the program declares it to be."""
    compiling, extensions, internals = (
        importlib.import_module(f"evaluator.torch_trt.{name}") for name in ("compiling", "extensions", "internals")
    )
    internals.load()
    extensions.load(filter(None, os.environ.get("OPBLAME_TORCH_TENSORRT_CONVERTERS", "").split(os.pathsep)))
    program = torch.export.load(HERE / "model.pt2")
    signature = program.graph_signature
    arrays = iter(np.load(HERE / "inputs.npz").values())
    inputs = []
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind.name == "USER_INPUT":
            like = node.meta.get("val")
            value = spec.arg.value if hasattr(spec.arg, "value") else torch.tensor(next(arrays))
            inputs.append(value.to(like.dtype) if torch.is_tensor(like) else like if like is value else _number(value))
    returned = zip(internals.leaves(program.graph.output_node().args), signature.output_specs, strict=True)
    declared = [getattr(node, "meta", {}).get("val") for node, spec in returned if spec.kind.name == "USER_OUTPUT"]
    sizes = internals.sizes_of(program, inputs)
    mode = compiling.Mode(gpu=GPU, tf32=TF32, cut=CUT, doubles=TRUNCATE_DOUBLE)
    compiled = compiling.Compiler(mode, sizes).compile(program, inputs)
    return [(result, like) for result, like in zip(compiled(inputs), declared, strict=True) if like is not None]


def _number(value: Any) -> Any:
    return value.item() if torch.is_tensor(value) else value


def agrees(expected: torch.Tensor, result: Any, like: Any) -> bool:
    actual = torch.as_tensor(result)
    if torch.is_tensor(like):
        expected = expected.to(like.dtype)
    else:
        actual = actual.reshape(())
    allowed = 0.0
    if expected.is_floating_point() or expected.is_complex():
        largest = float(expected.abs().nan_to_num(0, 0, 0).max()) if expected.numel() else 0
        rounding = torch.finfo(expected.dtype).eps * (64 if expected.itemsize > 2 else 4) * largest
        allowed = rounding if ALLOWED is None else ALLOWED
    print(f"expected {expected}\nactual   {actual}")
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
        print(f"{type(error).__name__}: {error}")
        return 1
    pairs = zip(np.load(HERE / "expected.npz").values(), results, strict=True)
    verdicts = [agrees(torch.tensor(expected), *result) for expected, result in pairs]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
