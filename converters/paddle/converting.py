"""Converts a program with Paddle2ONNX, carries on past the ops that it refuses, and says where each part came from."""

import os
import re
import shutil
import signal
import tempfile
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx
import paddle2onnx

from opblame.converters.paddle.dataflow import Dataflow
from opblame.converters.paddle.program import FETCH, GLUE, Op, Program
from opblame.converters.process.messages import Exported, Failed

OPSET = 17
"""Paddle2ONNX raises it where an op needs that."""
SECONDS = 900
REASON_CHARACTERS = 400
COMPLAINT = re.compile(r"\[ERROR\]|^(?!Fatal)\w+Error: ")
TAGS = re.compile(r"^.*?\[ERROR\]|\x1b\[[\d;]*m|\[Paddle2ONNX\]|\[[\w.]+: [^\]]*\]|\(at [^)]*\)")
"""Colours, times, and the names that an op has in an excerpt."""


class Converter:
    def __init__(self, flow: Dataflow, file: Path, write: Callable[[Program], Path], folder: Path) -> None:
        self._flow, self._file, self._write, self._folder = flow, file, write, folder

    def export(self) -> Exported | Failed:
        flow, target = self._flow, Path(tempfile.mkdtemp(dir=self._folder)) / "model.onnx"
        if not (failure := convert(self._file, target)):
            return self._lineage(flow.program, target, {})
        refused: dict[Op, str] = {}
        self._find(flow.nodes, failure, refused)
        unsupported = {op.name: reason for op, reason in refused.items()}
        rest = flow.excerpt([op for op in flow.nodes if op not in refused], without=refused)
        if refused and rest.outputs and not self._convert(rest, target):
            return self._lineage(rest, target, unsupported)
        return {"failure": failure, "unsupported": unsupported}

    def _find(self, nodes: Sequence[Op], failure: str, refused: dict[Op, str]) -> None:
        """Of nodes that fail together, add those that fail alone."""
        if len(nodes) == 1:
            refused[nodes[0]] = failure
            return
        for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]):
            part = self._flow.excerpt(half, without=refused)
            # Only tensors can be cut at, so the maker of a tensor array comes along with its readers.
            if any(op.raw is other.raw for op in refused for other in part.ops):
                if len(half) > 1:
                    self._find(half, failure, refused)
            elif part.outputs and (reason := self._convert(part, self._folder / "trial.onnx")):
                self._find(half, reason, refused)

    def _convert(self, program: Program, target: Path) -> str:
        file = self._write(program)
        try:
            return convert(file, target)
        finally:
            shutil.rmtree(file.parent)

    def _lineage(self, program: Program, path: Path, unsupported: dict[str, str]) -> Exported:
        """Paddle2ONNX goes op by op, and names each result after the op's place in the program that it was given."""
        flow, graph = self._flow, onnx.load(path, load_external_data=False).graph
        tensors = {name: name for name in program.outputs}
        for op in (op for op in program.ops if op.kind not in (*GLUE, FETCH)):
            for at, value in enumerate(op.results):
                tensors |= {f"p2o.{op.name}.{at}{suffix}": name for suffix, name in flow.parts(value).items()}
        makers = {name: op.name for op in flow.nodes for name in flow.results(op)}
        origins, origin = {}, ""
        for node in reversed(graph.node):
            origin = next((makers[tensors[name]] for name in node.output if tensors.get(name) in makers), origin)
            if node.name and origin:
                origins[node.name] = [origin]
        return {
            "path": str(path),
            "inputs": {value.name: value.name for value in graph.input},
            "outputs": [(value.name, value.name) for value in graph.output],
            "tensors": {name: tensor for name, tensor in tensors.items() if tensor in makers},
            "origins": origins,
            "unsupported": unsupported,
        }


def convert(file: Path, target: Path) -> str:
    """Why it failed; empty if it did not. Paddle2ONNX refuses an op by aborting, so it gets a process of its own."""
    with tempfile.TemporaryFile() as log:
        if not (process := os.fork()):
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            _convert_and_exit(file, target)
        status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
        log.seek(0)
        text = log.read().decode(errors="replace")
    if status == -signal.SIGKILL:
        raise MemoryError("Paddle2ONNX was killed from outside, most likely for lack of memory")
    return _reason(text, status) if status else ""


def _convert_and_exit(file: Path, target: Path) -> None:
    status = 1
    try:
        signal.alarm(SECONDS)
        # Its default optimiser runs `pip install`, and its own checker only prints.
        data = paddle2onnx.export(
            str(file),
            str(file.with_suffix(".pdiparams")),
            opset_version=OPSET,
            verbose=True,
            enable_onnx_checker=False,
            external_file=f"{target}.data",
            optimize_tool=None,
        )
        target.write_bytes(data)
        onnx.checker.check_model(target)
        status = 0
    except Exception as error:
        os.write(2, f"\n[ERROR] {type(error).__name__}: {' '.join(str(error).split())}\n".encode())
    finally:
        os._exit(status)


def _reason(log: str, status: int) -> str:
    if "Due to the unsupported operators" in log:
        return "Paddle2ONNX has no conversion for it."
    said = [" ".join(TAGS.sub("", line).split()) for line in log.splitlines() if COMPLAINT.search(line)]
    if said:
        return textwrap.shorten(f"Paddle2ONNX fails: {' '.join(dict.fromkeys(said))}", REASON_CHARACTERS)
    if status == -signal.SIGALRM:
        return f"Paddle2ONNX gave no answer in {SECONDS} s."
    return f"Paddle2ONNX ended its process with {signal.Signals(-status).name if status < 0 else status}."
