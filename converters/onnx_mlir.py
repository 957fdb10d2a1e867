"""onnx-mlir, which compiles a model to a shared library. Settings: `level` DISABLE_ALL for -O0, and `cut`.

Its Python binding is tied to one version of Python, so the library is called through its C interface. Compiled code
checks no bounds, so each run has a process of its own, and what one model overwrites can't spoil another.
"""

import ctypes
import math
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_int, c_int64, c_void_p
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from .backend import Array, CrashedError, Feeds, Program, RefusedError, Result, Settings, UnavailableError
from .installs import ONNX_MLIR
from .onnx_nodes import nested, rename_captured, subgraphs

ANY_SHAPE = True
"""One build serves inputs of all shapes."""
MACHINE_FAILURES = (3, 4, 5, 12, 13, 16, 17, 18)
"""Its exit statuses for files, flags, the linker and missing tools, which say nothing of the model."""
FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
PR_SET_PDEATHSIG = 1
M_PERTURB = -6
UNQUOTABLE = re.compile(r'["\\]')
"""It writes the names of inputs and outputs into JSON, and escapes nothing."""
PROGRESS = re.compile(r"^\[\d+/\d+\] .*|^(PLEASE submit|Stack dump)(?s:.*)", re.MULTILINE)
SOURCE_PLACE = re.compile(r"\S*onnx-mlir: \S+:\d+: .*?: (?=Assertion)|(?<=UNREACHABLE executed) at \S+")
TOOL = re.compile(r"^\[/.*?\] ?(/.*?): ", re.MULTILINE)
CONTROL = '<ir_version: 8, opset_import: ["": 17]> control (float[2] x) => (float[2] y) { y = Neg(x) }'
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "run_main_graph": (c_void_p, c_void_p),
    "omTensorCreate": (c_void_p, c_void_p, POINTER(c_int64), c_int64, c_int),
    "omTensorListCreate": (c_void_p, POINTER(c_void_p), c_int64),
    "omTensorListGetOmtByIndex": (c_void_p, c_void_p, c_int64),
    "omTensorGetDataPtr": (c_void_p, c_void_p),
    "omTensorGetDataType": (c_int, c_void_p),
    "omTensorGetRank": (c_int64, c_void_p),
    "omTensorGetShape": (POINTER(c_int64), c_void_p),
}
"""Each one's result, and then its parameters."""


def describe() -> dict[str, str]:
    """An install that lacks its linker, say, would seem to refuse every op. So it must first run a trivial model."""
    program, x = _program(), np.array([1, -2], np.float32)
    flags = os.environ.get("ONNX_MLIR_FLAGS", "").strip()
    try:
        said = _call([program, "--version"], Path.cwd())
        with tempfile.TemporaryDirectory() as folder:
            if not np.array_equal(build(_control(folder), {}, {})({"x": x}).outputs["y"], -x):
                raise RefusedError("its result is wrong")
    except (RefusedError, UnavailableError) as error:
        raise UnavailableError(
            f"{program} can't compile and run a trivial model: {error}. It needs the opt, llc and C++ compiler that "
            "it was built with, and a sandbox must show them (OPBLAME_SANDBOX_PATHS)"
            + (f". Or ONNX_MLIR_FLAGS is wrong: {flags}" if flags else "")
        ) from None
    version, llvm = (re.search(rf"{name} version ([\w.]+)", said) for name in ("onnx-mlir", "LLVM"))
    commit = re.search(r"onnx-mlir version .*\b([0-9a-f]{9})[0-9a-f]*\)", said)
    found = {
        "onnx-mlir": (version[1] if version else "unknown") + (f"+{commit[1]}" if commit else ""),
        "llvm": llvm[1] if llvm else "",
        "onnx-mlir-flags": flags,
    }
    return {name: text for name, text in found.items() if text}


def build(model: Path, feeds: Feeds, settings: Settings) -> Program:
    proto = onnx.load(model, format="protobuf", load_external_data=False)
    weights = {weight.name for weight in proto.graph.initializer}
    inputs = [value.name for value in proto.graph.input if value.name not in weights]
    outputs = [value.name for value in proto.graph.output]
    scratch = tempfile.TemporaryDirectory()
    source = _lay_out(proto, model.absolute(), Path(scratch.name), settings.get("cut", False))
    level = "-O0" if settings.get("level") == "DISABLE_ALL" else "-O3"
    try:
        _call([_program(), level, "--EmitLib", "-o", "model", str(source)], Path(scratch.name))
    except CrashedError as error:
        if odd := next((value.name for value in proto.graph.input if UNQUOTABLE.search(value.name)), ""):
            raise CrashedError(f"{error} Rename the input {odd}: it can't take a quote or a backslash there") from None
        raise

    def run(feeds: Feeds) -> Result:
        arrays = _run_apart(Path(scratch.name), [feeds[name] for name in inputs], len(outputs))
        return Result(dict(zip(outputs, arrays, strict=True)))

    return run


def tools(program: Path) -> list[Path]:
    """The programs that it calls, whose paths were fixed when it was built. It names them as it compiles."""
    with tempfile.TemporaryDirectory() as folder, suppress(RefusedError, UnavailableError):
        said = _call([str(program), "-v", "--EmitLib", _control(folder).name], Path(folder))
        return [Path(path) for path in TOOL.findall(said)]
    return []


def _control(folder: str) -> Path:
    onnx.save(onnx.parser.parse_model(CONTROL), path := Path(folder, "control.onnx"))
    return path


def _program() -> str:
    if program := ONNX_MLIR.find():
        return str(program)
    raise UnavailableError(ONNX_MLIR.why_absent())


def _lay_out(proto: onnx.ModelProto, model: Path, scratch: Path, is_cut: bool) -> Path:
    """The model and its weights, in a folder where the compiler finds no omconfig.json to take flags from."""
    folder = scratch / "source"
    folder.mkdir()
    for name in {Path(location).parts[0] for location in _locations(proto)}:
        (folder / name).symlink_to(model.parent / name)
    source = folder / f"{scratch.name}.onnx"
    if is_cut and _rename_ends(proto.graph):
        source.write_bytes(proto.SerializeToString())
    else:
        source.symlink_to(model)
    return source.relative_to(scratch)


def _locations(model: onnx.ModelProto) -> Iterator[str]:
    outer = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    nodes = [inner for node in outer for inner in nested(node)]
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    tensors = [*(t for graph in graphs for t in graph.initializer), *(a.t for node in nodes for a in node.attribute)]
    return (entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location")


def _rename_ends(graph: onnx.GraphProto) -> bool:
    """A name that does no harm inside the user's model must do none where a cut has made it an input or an output."""
    ends = [*graph.input, *graph.output]
    names = {value.name: f"opblame:end{at}" for at, value in enumerate(ends) if UNQUOTABLE.search(value.name)}

    def rename(name: str) -> str:
        return names.get(name, name)

    for value in ends:
        value.name = rename(value.name)
    for weight in graph.initializer:
        weight.name = rename(weight.name)
    for node in graph.node:
        node.input[:], node.output[:] = map(rename, node.input), map(rename, node.output)
        rename_captured(node, rename)
    return bool(names)


def _call(command: list[str], folder: Path) -> str:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"LLVM_DISABLE_SYMBOLIZATION": "1"},  # A stack trace with names takes seconds.
            preexec_fn=_die_with_parent,
            check=False,
        )
    except OSError as error:
        raise UnavailableError(str(error)) from None
    said = done.stdout.decode(errors="replace")
    if done.returncode in MACHINE_FAILURES:
        raise UnavailableError(_gist(said) or f"it ended with status {done.returncode}")
    if done.returncode < 0:
        raise _crash(done.returncode, "compiling", said)
    if done.returncode:
        raise RefusedError(_gist(said) or f"it ended with status {done.returncode}")
    return said


def _crash(status: int, doing: str, said: str) -> Exception:
    cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    if -status in FROM_OUTSIDE:
        return UnavailableError(f"its process was ended from outside with {cause}, perhaps for lack of memory")
    return CrashedError(": ".join(filter(None, [f"ended with {cause} while {doing} it", _gist(said)])))


def _gist(said: str) -> str:
    return " ".join(SOURCE_PLACE.sub("", PROGRESS.sub("", said)).split())


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _run_apart(folder: Path, inputs: Sequence[Array], count: int) -> list[Array]:
    receiver, sender = Pipe(duplex=False)
    log = folder / "log"
    # multiprocessing's own fork closes stdin, and so waits for ever on the lock of the thread that reads that here.
    if not (process := os.fork()):
        try:
            _serve(folder, inputs, count, log, sender)
        finally:
            os._exit(0)
    sender.close()
    with receiver:
        try:
            answer: list[Array] | Exception | None = receiver.recv()
        except (EOFError, OSError):
            answer = None
    status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    said = log.read_text(encoding="utf-8", errors="replace")
    if answer is None:
        raise _crash(status, "running", said)
    if isinstance(answer, RefusedError):
        raise RefusedError(_gist(said) or str(answer))  # It only prints its reason.
    if isinstance(answer, Exception):
        raise answer
    return answer


def _serve(folder: Path, inputs: Sequence[Array], count: int, log: Path, sender: Connection) -> None:
    _die_with_parent()
    with log.open("wb") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        sender.send(_run(_load(folder), inputs, count))
    except RefusedError as error:
        ctypes.CDLL(None).fflush(None)
        sender.send(error)
    except Exception as error:
        sender.send(UnavailableError(f"{type(error).__name__}: {error}"))


def _load(folder: Path) -> ctypes.CDLL:
    # Its runtime has float16 conversions of its own, which give garbage. These then take their place, as they do in
    # any program that is written in C++.
    ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)
    os.environ["OM_CONSTANT_PATH"] = str(folder)
    os.chdir(folder)
    try:
        library = ctypes.CDLL("./model.so")
    except OSError as error:
        if "undefined symbol" not in str(error):
            raise
        raise RefusedError(f"its library calls a function that does not exist ({error})") from None
    for name, (result, *parameters) in FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def _run(library: ctypes.CDLL, inputs: Sequence[Array], count: int) -> list[Array]:
    """Nothing is freed, as the process ends."""
    buffers = list(map(_buffer, inputs))
    ctypes.CDLL(None).mallopt(M_PERTURB, 0x80)  # An element that it never writes is then wrong each time, not by luck.
    tensors = (c_void_p * len(inputs))()
    for at, (array, buffer) in enumerate(zip(inputs, buffers, strict=True)):
        kind = onnx.TensorProto.STRING if array.dtype.kind == "U" else helper.np_dtype_to_tensor_dtype(array.dtype)
        tensors[at] = library.omTensorCreate(buffer, (c_int64 * array.ndim)(*array.shape), array.ndim, kind)
    if not (results := library.run_main_graph(library.omTensorListCreate(tensors, len(inputs)))):
        raise RefusedError("it gave no results")
    return [_to_array(library, library.omTensorListGetOmtByIndex(results, at)) for at in range(count)]


def _buffer(array: Array) -> Any:
    if array.dtype.kind == "U":
        return (c_char_p * array.size)(*(text.encode() for text in array.flat))
    return np.array(array, order="C").ctypes.data_as(c_void_p)  # Which keeps the copy alive.


def _to_array(library: ctypes.CDLL, tensor: int) -> Array:
    shape = library.omTensorGetShape(tensor)[: library.omTensorGetRank(tensor)]
    kind, data, size = library.omTensorGetDataType(tensor), library.omTensorGetDataPtr(tensor), math.prod(shape)
    if min(shape, default=0) < 0 or (size and not data):
        raise RefusedError(f"it gave an output of shape {shape} that holds no data")
    if kind == onnx.TensorProto.STRING:
        texts = ctypes.cast(data, POINTER(c_char_p))[:size] if size else []
        return np.array([(text or b"").decode(errors="replace") for text in texts], str).reshape(shape)
    dtype = helper.tensor_dtype_to_np_dtype(kind)
    raw = memoryview((ctypes.c_char * (size * dtype.itemsize)).from_address(data) if size else b"")
    return np.frombuffer(raw, dtype).reshape(shape)
