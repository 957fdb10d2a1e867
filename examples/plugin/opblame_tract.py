"""A third party's target: the tract inference engine. docs/reference/plugins.md describes the two functions."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx
import tract
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


def describe() -> dict[str, str]:
    return {"tract": version("tract")}


def build(model: Path, inputs: Arrays) -> Callable[[Arrays], Arrays]:
    gives = [output.name for output in onnx.load(model, load_external_data=False).graph.output]
    graph = tract.onnx().load(model)
    takes = [graph.input_name(at) for at in range(graph.input_count())]
    runnable = graph.into_model().into_runnable()

    def run(inputs: Arrays) -> Arrays:
        results = runnable.run([inputs[name] for name in takes])
        return {name: result.to_numpy() for name, result in zip(gives, results, strict=True)}

    return run
