"""Plants one fault at a time in the int8 models: `python -m benchmarks.zoo.int8_faults FOLDER`."""

import sys
import tempfile
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import opblame
from benchmarks.zoo.catalogue import INT8
from opblame.converters.backend import Array

EACH = 10
Change = Callable[[Array], Array]
KINDS: dict[str, dict[str, Change]] = {
    "scale 15% too large": {"scale": lambda scale: scale * 1.15},
    "rolled channels": {"quantized": lambda codes: np.roll(codes, 1, -1 if codes.ndim == 2 else 0)},
    "zero point off by 8": {"zero_point": lambda zero: zero + 8},
    "scale 15% too small": {"scale": lambda scale: scale * 0.85},
    "scales in reverse order": {"scale": lambda scale: scale[::-1]},
    "rolled inputs": {"quantized": lambda codes: np.roll(codes, 1, 0 if codes.ndim == 2 else 1)},
    "a quarter of the codes zeroed": {
        "quantized": lambda codes: np.concatenate([0 * codes[: len(codes) // 4], codes[len(codes) // 4 :]])
    },
}
"""What is done to the parts of one weight, which the quantiser names after it."""


def plant(model: onnx.ModelProto, weight: str, changes: dict[str, Change]) -> None:
    for each in model.graph.initializer:
        if change := changes.get(each.name.removeprefix(f"{weight}_")):
            array = numpy_helper.to_array(each)
            each.CopyFrom(numpy_helper.from_array(change(array).astype(array.dtype), each.name))


def main(folder: Path, seed: int) -> int:
    random, kinds, first = np.random.default_rng(seed), cycle(KINDS), []
    for name, original in INT8.items():
        source, weights = (
            folder / f"{original}.onnx",
            {w.name for w in onnx.load(folder / f"{name}.onnx").graph.initializer},
        )
        products = [n for n in onnx.load(source).graph.node if n.op_type in ("Conv", "MatMul", "Gemm")]
        products = [node for node in products if f"{node.input[1]}_quantized" in weights]
        for at in random.choice(len(products), EACH, replace=False):
            node, kind, model = products[at], next(kinds), onnx.load(folder / f"{name}.onnx")
            plant(model, node.input[1], KINDS[kind])
            with tempfile.TemporaryDirectory() as scratch:
                onnx.save(model, planted := Path(scratch, "planted.onnx"))
                report = opblame.verify(source, folder / original / f"{at}.npz", ["onnxruntime"], converted=planted)
            errors = [finding for finding in report.findings if finding.severity == "error"]
            first.append(bool(errors) and node.name in errors[0].paths)
            said = f"{errors[0].paths}: {errors[0].message}" if errors else report.verdict
            print(f"{name}, {kind} at {node.name}: {'first' if first[-1] else said}; {len(errors)} errors", flush=True)
    print(f"{sum(first)} of {len(first)} faults were named by the first error.")
    return 0 if sum(first) >= 0.9 * len(first) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0))
