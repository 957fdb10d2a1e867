"""Paddle's own executor on the CPU, and its files."""

import json
import tempfile
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from opblame.converters.backend import Array, Feeds
from opblame.converters.paddle.program import Json, Program

paddle.enable_static()
paddle.set_flags({"FLAGS_new_executor_sequential_run": True})


class Runner:
    """One program, ready to run. Its weights are in `scope`."""

    def __init__(self, file: Path, scope: Any) -> None:
        self._scope = scope
        self._executor = paddle.static.Executor(paddle.CPUPlace())
        self.program = paddle.static.Program()
        paddle.base.core.deserialize_pir_program(str(file), self.program)
        fetches = [op for op in self.program.global_block().ops if op.name() == "pd_op.fetch"]
        self._outputs = {op.attrs()["name"]: op.operand_source(0) for op in fetches}

    def run(self, feeds: Feeds) -> dict[str, Array]:
        copies = {name: np.array(array) for name, array in feeds.items()}  # An op may write to its input.
        results = self._executor.run(self.program, copies, list(self._outputs.values()), scope=self._scope)
        return dict(zip(self._outputs, results, strict=True))

    def load_weights(self, file: Path) -> None:
        with paddle.static.scope_guard(self._scope):
            paddle.static.load_vars(self._executor, str(file.parent), self.program, filename=file.name)


def write(document: Json, folder: Path) -> Path:
    """As model.json in a new folder inside `folder`."""
    file = Path(tempfile.mkdtemp(dir=folder)) / "model.json"
    file.write_text(json.dumps(document, separators=(",", ":")))
    return file


def write_model(program: Program, scope: Any, folder: Path) -> Path:
    """With its weights beside it. Their file is each tensor's own form, one after another."""
    file = write(program.document, folder)
    if names := program.weights():
        with file.with_suffix(".pdiparams").open("wb") as weights:
            for name in names:
                weights.write(stored_form(scope, name))
    return file


def stored_form(scope: Any, name: str) -> memoryview:
    paddle.save(scope.find_var(name).get_tensor(), stream := BytesIO(), use_binary_format=True)
    return stream.getbuffer()


def upgrade(pdmodel: Path, folder: Path) -> Path:
    """Translate the format before Paddle 3 as Paddle does to run it, and as Paddle2ONNX does to convert it."""
    import paddle2onnx

    executor = paddle.static.Executor(paddle.CPUPlace())
    with paddle.pir_utils.OldIrGuard():
        old = paddle.static.load_inference_model(str(pdmodel.with_suffix("")), executor)[0]
    program = paddle.pir.translate_to_pir(old.desc)
    prefix = Path(tempfile.mkdtemp(dir=folder)) / "model"
    paddle2onnx.load_parameter(program)
    paddle2onnx.save_program(program, str(prefix))
    return prefix.with_suffix(".json")
