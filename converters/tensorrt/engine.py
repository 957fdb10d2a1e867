"""The `tensorrt` target: builds an engine and runs it on the GPU, through Polygraphy's TrtRunner.

Settings: `profile`, `tf32`, `strict` (False leaves STRICT_NANS off), `weakly_typed`, `plugins`, `timing_cache`, `kept`,
`build_only` (it gives no outputs) and `save_engine` (where the first engine goes).
"""

import importlib
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..backend import Array, Feeds, Program, Result, Settings, UnavailableError
from . import dtypes, library
from .building import compile_plan, configure, machine_trouble, refusal, write_atomically
from .failures import owning_failures
from .gpu import gpu_name, has_gpu
from .keeping import Ranged, build_once
from .library import ERRORS, Library
from .messages import join
from .parsing import Parsed, parse


def describe() -> dict[str, str]:
    versions = library.load().versions()
    gpu = gpu_name()
    if gpu is None:
        cure = (
            "See that nvidia-smi works"
            if has_gpu()
            else "The target tensorrt-network checks the conversion without one"
        )
        raise UnavailableError(f"NVIDIA's driver shows no GPU, so no engine can run here. {cure}.")
    load_cuda_runtime()
    if (problem := why_nothing_builds(aimed=True)) and why_nothing_builds(aimed=False):
        raise UnavailableError(
            f"{library.load().flavour} builds no engine for this {gpu}, not even of one layer. {problem}"
        )
    return {**versions, "polygraphy": polygraphy().__version__, "gpu": gpu}


@owning_failures()
def build(model: Path, feeds: Feeds, settings: Settings) -> Program:
    describe()
    parsed = parse(library.load(), model, settings)
    plan = build_once(parsed, feeds, settings, partial(plan_for_this_gpu, parsed, feeds, settings), with_plan=True)
    if settings.get("build_only"):
        return lambda _: parsed.result({})
    if (path := settings.get("save_engine")) and not Path(path).exists():
        write_atomically(Path(path), plan)
    engine = Engine(parsed.library, plan, lambda what, errors: refusal(parsed, what, [("ERROR", e) for e in errors]))
    engine.start()

    @owning_failures()
    def run(feeds: Feeds) -> Result:
        return parsed.result(engine.run(bindings(parsed, feeds)))

    return Ranged(run, parsed, feeds, settings)


@cache
def polygraphy() -> Any:
    """Polygraphy, set up to use our TensorRT, to install nothing and to keep off standard output."""
    try:
        package = importlib.import_module("polygraphy")
    except ImportError as error:
        raise UnavailableError("Polygraphy, which runs the engine, is not installed: pip install polygraphy") from error
    # Its TensorRT modules read these as they are imported, so none may be imported before this.
    package.config.AUTOINSTALL_DEPS = False
    package.config.USE_TENSORRT_RTX = library.load().is_rtx
    for module in ("backend.trt", "common", "cuda", "exception", "logger"):
        importlib.import_module(f"polygraphy.{module}")
    package.logger.G_LOGGER.module_severity = package.logger.G_LOGGER.CRITICAL
    return package


def load_cuda_runtime() -> None:
    # Polygraphy searches this variable for libcudart, and does not know the folder that the CUDA 13 wheel uses.
    wheels = [str(folder) for entry in sys.path for folder in Path(entry).glob("nvidia/cu[0-9]*/lib")]
    searched = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(dict.fromkeys([*searched, *wheels]))
    try:
        polygraphy().cuda.wrapper()
    except OSError as error:
        raise UnavailableError(
            "The CUDA runtime, libcudart, was not found. Run pip install nvidia-cuda-runtime, "
            "or add the CUDA toolkit's lib64 folder to LD_LIBRARY_PATH."
        ) from error


@cache
def why_nothing_builds(aimed: bool) -> str:
    """TensorRT finds a GPU unsupported only as it builds or loads an engine, where a model would get the blame."""
    loaded = library.load()
    trt, network = loaded.trt, loaded.new_network()
    network.mark_output(
        network.add_unary(network.add_input("x", trt.float32, (4,)), trt.UnaryOperation.NEG).get_output(0)
    )
    config = loaded.builder.create_builder_config()
    if aimed:
        aim_at_this_gpu(config)
    runtime = trt.Runtime(loaded.logger)
    with loaded.recording() as messages:
        plan = loaded.builder.build_serialized_network(network, config)
        engine = None if plan is None else runtime.deserialize_cuda_engine(plan)
        works = engine is not None and engine.create_execution_context() is not None
        del engine  # Before its runtime.
    return "" if works else _errors(messages) or "It gives no reason."


def aim_at_this_gpu(config: Any) -> None:
    """RTX builds for every RTX GPU by default, which leaves out others, such as the H100."""
    loaded = library.load()
    if loaded.is_rtx:
        config.num_compute_capabilities = 1
        config.set_compute_capability(loaded.trt.ComputeCapability.CURRENT, 0)


def plan_for_this_gpu(parsed: Parsed, feeds: Feeds, settings: Settings) -> Any:
    config = configure(parsed, feeds, settings)
    if gpu_name() and not why_nothing_builds(aimed=True):
        aim_at_this_gpu(config)
    return compile_plan(parsed, config, settings)


def _errors(messages: Iterable[tuple[str, str]]) -> str:
    """As they are. `readable` drops what CUDA says, which is the reason here."""
    return join(message for severity, message in messages if severity in ERRORS)


def bindings(parsed: Parsed, feeds: Feeds) -> dict[str, Array]:
    return {parsed.inputs[name].name: value for name, value in parsed.bind(feeds).items()}


def raw_feeds(bound: Feeds) -> dict[str, Any]:
    """As bytes with a shape: Polygraphy knows no numpy type for bf16, fp8 or four bits."""
    formatted = polygraphy().common.FormattedArray
    return {name: formatted(dtypes.to_bytes(value), value.shape) for name, value in bound.items()}


def typed_outputs(raw: Mapping[str, Any], types: Mapping[str, str]) -> dict[str, Array]:
    """Copies of the runner's buffers, which its next run overwrites. `types` holds names of TensorRT's DataType."""
    return {
        name: dtypes.from_bytes(raw[name].array, dtypes.to_numpy(kind), tuple(raw[name].shape))
        for name, kind in types.items()
    }


class Engine:
    """A plan, loaded. `refusal` makes the exception for a step that failed, of what it is called and the errors."""

    def __init__(
        self, loaded: Library, plan: Any, refusal: Callable[[str, list[str]], Exception], host_code: bool = False
    ) -> None:
        self.library, self._refusal, trt = loaded, refusal, loaded.trt
        self._runtime = trt.Runtime(loaded.logger)
        self._runtime.engine_host_code_allowed = host_code  # A version-compatible engine brings its own runtime.
        with loaded.recording() as messages:
            self.engine = engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            here = f"{loaded.flavour} {trt.__version__} on this {gpu_name()}"
            raise UnavailableError(f"{here} can't load the engine. {_errors(messages)}".strip())
        types = {
            name: engine.get_tensor_dtype(name).name
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
        }
        self.outputs = {n: kind for n, kind in types.items() if engine.get_tensor_mode(n) == trt.TensorIOMode.OUTPUT}
        self.inputs = {name: dtypes.to_numpy(kind) for name, kind in types.items() if name not in self.outputs}

    def start(self, profile: int = 0) -> None:
        with self.library.recording() as messages:
            context = self.engine.create_execution_context()  # RTX compiles its kernels here.
        if context is None:
            raise self._failure("runtime refuses", messages)
        self._runner = polygraphy().backend.trt.TrtRunner(context, optimization_profile=profile or None)
        try:
            self._runner.activate()
            # TensorRT takes a null address for a failed allocation, so even an empty output starts with one byte.
            self._runner.output_allocator.buffers.update({n: polygraphy().cuda.DeviceArray.raw() for n in self.outputs})
        except polygraphy().exception.PolygraphyException as error:
            raise UnavailableError(f"Polygraphy could not set up the GPU: {error}") from error
        weakref.finalize(self, _close, self._runner, self.engine, self._runtime)

    def run(self, bound: Feeds) -> dict[str, Array]:
        with self.library.recording() as messages:
            try:
                raw = self._runner.infer(raw_feeds(bound), check_inputs=False, return_raw_buffers=True)
                return typed_outputs(raw, self.outputs)
            except polygraphy().exception.PolygraphyException as error:
                if str(error).startswith("CUDA Error: 2."):  # cudaErrorMemoryAllocation
                    raise UnavailableError("The GPU ran out of memory.") from error
                reported = any(severity in ERRORS for severity, _ in messages)
                raise self._failure("engine stops on", messages if reported else [("ERROR", str(error))]) from error

    def _failure(self, what: str, messages: Iterable[tuple[str, str]]) -> Exception:
        errors = [message for severity, message in messages if severity in ERRORS]
        return machine_trouble(self.library.flavour, errors) or self._refusal(what, errors)


def _close(runner: Any, *outliving: Any) -> None:
    """The engine and its runtime are passed so that they outlive the runner's context."""
    for buffer in runner.output_allocator.buffers.values():  # The runner frees only its inputs.
        buffer.free()
    runner.deactivate()
