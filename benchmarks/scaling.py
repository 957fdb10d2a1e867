"""Ten times as much of one thing: `python -m benchmarks.scaling [outputs] [findings] [fusions] [samples]`."""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import parser

from benchmarks.processes import Command, compile_source, seconds

Case = Callable[[Path, int], tuple[Command, int]]
"""Writes its files, and returns more arguments of the command and the number of errors that it must find."""


def outputs(folder: Path, count: int) -> tuple[Command, int]:
    """Each layer's result is one, as a decoder's caches are."""
    layers = [f"h{n} = Sin(y{n}) y{n + 1} = Add(h{n}, y0)" for n in range(count)]
    results = ", ".join(f"float[4,16] y{n + 1}" for n in range(count))
    _save(folder / "model.onnx", f"g (float[4,16] y0) => ({results}) {{ {' '.join(layers)} }}")
    np.savez(folder / "inputs.npz", y0=np.random.default_rng(0).uniform(1, 2, (4, 16)).astype(np.float32))
    return ["--inputs=inputs.npz"], 0


def findings(folder: Path, count: int) -> tuple[Command, int]:
    """A converted file has another activation in every layer."""
    for file, op in (("model.onnx", "Tanh"), ("converted.onnx", "Softsign")):
        layers = [f"h{n} = {op}(y{n}) s{n} = Add(h{n}, y0) y{n + 1} = Sin(s{n})" for n in range(count)]
        _save(folder / file, f"g (float[4,16] y0) => (float[4,16] y{count}) {{ {' '.join(layers)} }}")
    np.savez(folder / "inputs.npz", y0=np.random.default_rng(0).standard_normal((4, 16), np.float32))
    return ["--inputs=inputs.npz", "--converted=converted.onnx"], count


def fusions(folder: Path, count: int) -> tuple[Command, int]:
    """ONNX Runtime makes b / a of 1 / a * b, also for integers."""
    layers = [
        f"a{n + 1} = Add(a{n}, one) d{n} = Div(one, a{n + 1}) m{n} = Mul(d{n}, b) y{n + 1} = Add(y{n}, m{n})"
        for n in range(count)
    ]
    takes = "int32[3] a0, int32[3] b, int32[3] y0"
    _save(folder / "model.onnx", f"g ({takes}) => (int32[3] y{count}) <int32 one = {{1}}> {{ {' '.join(layers)} }}")
    given = {"a0": [2, 3, 1], "b": [8000, 9000, 5000], "y0": [1, 2, 3]}
    np.savez(folder / "inputs.npz", **{name: np.array(each, np.int32) for name, each in given.items()})  # type: ignore[arg-type]
    return ["--inputs=inputs.npz"], count


def samples(folder: Path, count: int) -> tuple[Command, int]:
    _save(folder / "model.onnx", "g (float[4,16] x) => (float[4,16] y) { h = Tanh(x) y = Softmax(h) }")
    (folder / "set").mkdir()
    for number in range(count):
        np.savez(folder / "set" / f"{number}.npz", x=np.random.default_rng(number).standard_normal((4, 16), np.float32))
    return ["--inputs=set"], 0


CASES: dict[Case, int] = {outputs: 300, findings: 100, fusions: 30, samples: 300}


def measure(case: Case, count: int) -> tuple[float, int]:
    """The time, and the builds on ONNX Runtime."""
    with tempfile.TemporaryDirectory() as scratch:
        arguments, errors = case(folder := Path(scratch), count)
        command: Command = ["opblame", "verify", "model.onnx", "--target=onnxruntime", "--json=report.json", *arguments]
        taken = seconds(folder, (command, 1 if errors else 0), runs=1)
        report = json.loads((folder / "report.json").read_text())
    if (found := sum(each["severity"] == "error" for each in report["findings"])) != errors:
        raise SystemExit(f"{case.__name__}: opblame found {found} errors, not {errors}")
    return taken, report["targets"][-1]["builds"]


def _save(path: Path, graph: str) -> None:
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {graph}')
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.save(model, path)


if __name__ == "__main__":
    compile_source()
    for each, few in CASES.items():
        if each.__name__ in sys.argv[1:] or not sys.argv[1:]:
            (short, builds), (long, more_builds) = measure(each, few), measure(each, 10 * few)
            sides = f"{few} take {short:.1f} s and {builds} builds, {10 * few:,} take {long:.1f} s and {more_builds}"
            print(f"{each.__name__}: {sides}: {long / short:.1f} times as long", flush=True)
