"""The `tensorrt-network` target: NVIDIA's parser and builder, then the parsed network evaluated on the CPU.

Settings: `compile` (False skips the builder), `float64` (False where the model has none), and those of `engine.py`.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..backend import Feeds, Program, Result, Settings
from . import library, source
from .building import compile_plan, configure
from .evaluator import Missing, evaluate
from .failures import owning_failures
from .fusions import fuse
from .graph import Graph
from .keeping import Ranged, build_once
from .kernels import explain
from .parsing import NeedsGpuError, Parsed, parse
from .reading import read


def describe() -> dict[str, str]:
    return library.load().versions()


@owning_failures()
def build(model: Path, feeds: Feeds, settings: Settings) -> Program:
    settings = {**settings, "weakly_typed": False}  # The evaluator takes each tensor's type from the network.
    parsed = _parse_without_gpu(model, settings)
    if isinstance(parsed, Result):
        return lambda _: parsed
    if settings.get("compile", True):
        build_once(parsed, feeds, settings, partial(_compile, parsed, feeds, settings), with_plan=False)
    if settings.get("build_only"):
        return lambda _: parsed.result({})
    try:
        graph = read(parsed)
        fuse(graph)
    except Exception as error:
        skipped = _nothing_checked(parsed, error)
        return lambda _: skipped
    return Ranged(partial(_run, parsed, graph, settings), parsed, feeds, settings)


def _compile(parsed: Parsed, feeds: Feeds, settings: Settings) -> Any:
    return compile_plan(parsed, configure(parsed, feeds, settings), settings)


def _parse_without_gpu(model: Path, settings: Settings) -> Parsed | Result:
    """Leaves out each node that takes a GPU even to parse, with what follows it. A Result where nothing is left."""
    edited: Any = None
    skipped: dict[str, str] = {}
    while edited is None or edited.graph.output:
        try:
            content = None if edited is None else edited.SerializeToString()
            return replace(parse(library.load(), model, settings, content), skipped=skipped)
        except NeedsGpuError as error:
            edited = edited or source.load(model)
            skipped |= dict.fromkeys(source.remove(edited.graph, error.key), str(error))
    return Result({}, skipped)


@owning_failures()
def _run(parsed: Parsed, graph: Graph, settings: Settings, feeds: Feeds) -> Result:
    bound = parsed.bind(feeds)
    try:
        values, warnings = evaluate(graph, bound)
    except Exception as error:
        return _nothing_checked(parsed, error)
    if any(isinstance(value, Missing) and value.stop for value in values.values()):
        # What looks impossible to us may follow from a mistake of ours, so only the builder may refuse it.
        _compile(parsed, feeds, {**settings, "profile": None})
    result = parsed.result({})
    result.warnings += warnings
    for name, value in values.items():
        if isinstance(value, Missing):
            result.skipped[name] = value.reason
        else:  # A view may point into the parser's memory, which the result outlives.
            result.outputs[name] = np.require(value, requirements=["C_CONTIGUOUS", "OWNDATA"])
    return result


def _nothing_checked(parsed: Parsed, error: Exception) -> Result:
    """For a failure of ours that belongs to no single layer."""
    result = parsed.result({})
    for index in range(parsed.network.num_outputs):
        result.skipped[parsed.network.get_output(index).name] = f"The network was not evaluated: {explain(error)}."
    return result
