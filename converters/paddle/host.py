"""Inside a child: the host of a Paddle model."""

import json
import math
import re
import textwrap
import traceback
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np
import paddle

from opblame.converters.backend import Array, Feeds
from opblame.converters.paddle import running
from opblame.converters.paddle.converting import Converter
from opblame.converters.paddle.dataflow import Dataflow
from opblame.converters.paddle.program import Program
from opblame.converters.paddle.running import Runner
from opblame.converters.process import tensors
from opblame.converters.process.messages import (
    Description,
    Exported,
    Failed,
    Refused,
    SourceCommands,
    Stored,
    Traced,
)
from opblame.converters.process.unfit import UnfitError, explained

REASON_CHARACTERS = 400


class Loaded:
    def __init__(self, model: Path, folder: Path) -> None:
        self.model, self.folder = model, folder
        if model.suffix not in (".json", ".pdmodel"):
            raise UnfitError("is a Paddle model, which Paddle reads only by its own suffix, .json or .pdmodel.")
        self.file = running.upgrade(model, folder) if model.suffix == ".pdmodel" else model
        self.scope = paddle.static.Scope()
        self.untouched = Runner(self.file, self.scope)
        self.flow = Dataflow(program := Program(json.loads(self.file.read_bytes())))
        for name, value in (program.inputs | program.outputs).items():
            if not program.dtype(value):
                raise UnfitError(f"takes or gives {name}, which is not a tensor of a type that numpy has.")
        if program.weights():
            self._load_weights(model.with_suffix(".pdiparams"))

    def _load_weights(self, file: Path) -> None:
        if not file.is_file():
            raise UnfitError(f"has weights, but {file.name} is not beside it. Put it there, or send it along.")
        unfit = UnfitError(f"does not fit {file.name}, which is truncated or another model's. Save or copy both again.")
        try:
            self.untouched.load_weights(self.file.with_suffix(".pdiparams"))
        except Exception as error:
            raise unfit from error
        # Paddle takes a file that ends early, and tensors of any shape.
        program = self.flow.program
        if sum(len(running.stored_form(self.scope, name)) for name in program.weights()) > file.stat().st_size:
            raise unfit
        for op in (op for op in program.ops if op.stored_as):
            dims, held = program.dims(op.results[0]), self.scope.find_var(op.stored_as).get_tensor().shape()
            if -1 not in dims and math.prod(dims) != math.prod(held):
                raise unfit

    @cached_property
    def tracer(self) -> Runner:
        flow = self.flow
        names = [name for op in flow.nodes for name in flow.results(op)]
        return Runner(running.write(flow.program.with_fetches(flow.traceable(names)), self.folder), self.scope)

    def trace(self, feeds: Feeds, outputs_only: bool) -> dict[str, Array]:
        outputs = self.untouched.run(feeds)
        if outputs_only:
            return outputs
        traced = self.tracer.run(feeds)
        if not any(op.is_random for op in self.flow.nodes):
            for name, array in outputs.items():
                if name in traced and not _same(array, traced[name]):
                    raise ValueError(f"it gives another {name} when its inner tensors are read, so it can't be traced")
            traced |= outputs
        return traced

    def write(self, program: Program) -> Path:
        return running.write_model(program, self.scope, self.folder)


class Host(SourceCommands):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._loaded: Loaded | None = None

    def describe(self) -> dict[str, str]:
        return {"paddle": paddle.__version__, "paddle2onnx": version("paddle2onnx")}

    def load(self, model: str) -> Description | Refused | Failed:
        return explained(lambda: self._load(model).flow.describe(), reason)

    def trace(self, model: str, feeds: Stored, outputs_only: bool) -> Traced | Failed:
        loaded = self._load(model)
        try:
            traced = loaded.trace(tensors.arrays_from_json(feeds), outputs_only)
        except Exception as error:
            traceback.print_exc()
            return {"failure": reason(error)}
        made = {name: array for name, array in traced.items() if name not in feeds}
        return {"values": tensors.to_json(tensors.store(self.folder, made))}

    def export(self, model: str, optimize: bool) -> Exported | Failed:
        loaded = self._load(model)
        return Converter(loaded.flow, loaded.file, loaded.write, self.folder).export()

    def excerpt(self, model: str, nodes: list[str], traced: Stored) -> str | None:
        """The folder that holds it, or None where these nodes make no program that gives what they gave."""
        loaded, values = self._load(model), tensors.from_json(traced)
        part = loaded.flow.excerpt([op for op in loaded.flow.nodes if op.name in nodes])
        if not part.outputs or not values.keys() >= {*part.inputs, *part.outputs}:
            return None
        folder = (file := loaded.write(part)).parent
        if not any(op.is_random for op in part.ops):
            results = Runner(file, loaded.scope).run({name: values[name].array() for name in part.inputs})
            if not all(_same(values[name].array(), array) for name, array in results.items()):
                return None
        np.savez(folder / "inputs.npz", *(values[name].array() for name in part.inputs))
        np.savez(folder / "expected.npz", *(values[name].array() for name in part.outputs))
        return str(folder)

    def _load(self, model: str) -> Loaded:
        if not self._loaded or self._loaded.model != Path(model):
            self._loaded = Loaded(Path(model), self.folder)
        return self._loaded


def reason(error: Exception) -> str:
    """Without the stacks and the C++ source line that Paddle adds."""
    text = str(error)
    text = text[found.start() :] if (found := re.search(r"\([A-Z][A-Za-z]+\) |[A-Z]\w+Error: ", text)) else text
    text = re.split(r"\s*(?:\[Hint:|\(at |\[operator <)", text)[0]
    return textwrap.shorten(text or type(error).__name__, REASON_CHARACTERS)


def _same(one: Array, other: Array) -> bool:
    if one.shape != other.shape or one.dtype.kind != "f":
        return bool(np.array_equal(one, other))
    room = 16 * np.finfo(one.dtype).eps * np.abs(one[np.isfinite(one)]).max(initial=0)
    return bool(np.allclose(one, other, rtol=0, atol=room, equal_nan=True))
