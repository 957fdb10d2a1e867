"""The `tensorrt` target: builds an engine and runs it on the GPU, through Polygraphy's TrtRunner.

Settings: `tf32`, `plugins`, `timing_cache` and `save_engine`.
"""

import importlib
import os
import sys
import weakref
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ..backend import Array, Feeds, Program, Result, Settings, UnavailableError
from . import dtypes, library
from .building import compile_plan, configure, refusal, shape_inputs, write_atomically
from .failures import owning_failures
from .gpu import gpu_name
from .library import ERRORS
from .messages import join
from .parsing import Parsed, parse


def describe() -> dict[str, str]:
    versions = library.load().versions()
    gpu = gpu_name()
    if gpu is None:
        raise UnavailableError(
            "NVIDIA's driver shows no GPU, so no engine can run here. "
            "The target tensorrt-network checks the conversion without one."
        )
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
    plan = plan_for_this_gpu(parsed, feeds, settings)
    if path := settings.get("save_engine"):
        write_atomically(Path(path), plan)
    return _Engine(parsed, plan, feeds)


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


def raw_feeds(parsed: Parsed, feeds: Feeds) -> dict[str, Any]:
    """The feeds by binding name, as bytes with a shape: Polygraphy knows no numpy type for bf16, fp8 or four bits."""
    return {
        parsed.inputs[name].name: polygraphy().common.FormattedArray(dtypes.to_bytes(value), value.shape)
        for name, value in parsed.bind(feeds).items()
    }


def typed_outputs(raw: Mapping[str, Any], types: Mapping[str, str]) -> dict[str, Array]:
    """Copies of the runner's buffers, which its next run overwrites. `types` holds names of TensorRT's DataType."""
    return {
        name: dtypes.from_bytes(raw[name].array, dtypes.to_numpy(kind), tuple(raw[name].shape))
        for name, kind in types.items()
    }


class _Engine:
    def __init__(self, parsed: Parsed, plan: Any, feeds: Feeds) -> None:
        self._parsed = parsed
        self._shape_inputs = shape_inputs(parsed, feeds)
        trt, flavour = parsed.library.trt, parsed.library.flavour
        runtime = trt.Runtime(parsed.library.logger)
        with parsed.library.recording() as messages:
            engine = runtime.deserialize_cuda_engine(plan)
            if engine is None:
                reason = _errors(messages)
                raise UnavailableError(f"{flavour} built an engine that it cannot load on this {gpu_name()}. {reason}")
            context = engine.create_execution_context()  # RTX compiles its kernels here.
            if context is None:
                raise refusal(parsed, "runtime refuses", messages)
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        self._types = {
            name: engine.get_tensor_dtype(name).name
            for name in names
            if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT
        }
        self._runner = polygraphy().backend.trt.TrtRunner(context)
        try:
            self._runner.activate()
            # TensorRT takes a null address for a failed allocation, so even an empty output starts with one byte.
            self._runner.output_allocator.buffers.update({n: polygraphy().cuda.DeviceArray.raw() for n in self._types})
        except polygraphy().exception.PolygraphyException as error:
            raise UnavailableError(f"Polygraphy could not set up the GPU: {error}") from error
        weakref.finalize(self, _close, self._runner, engine, runtime)

    def accepts(self, feeds: Feeds) -> bool:
        """Whether feeds of the shapes that it was built for also lie in its profile."""
        return shape_inputs(self._parsed, feeds) == self._shape_inputs

    @owning_failures()
    def __call__(self, feeds: Feeds) -> Result:
        inputs = raw_feeds(self._parsed, feeds)
        with self._parsed.library.recording() as messages:
            try:
                raw = self._runner.infer(inputs, check_inputs=False, return_raw_buffers=True)
                outputs = typed_outputs(raw, self._types)
            except polygraphy().exception.PolygraphyException as error:
                if str(error).startswith("CUDA Error: 2."):  # cudaErrorMemoryAllocation
                    raise UnavailableError("The GPU ran out of memory.") from error
                reported = any(severity in ERRORS for severity, _ in messages)
                raise refusal(
                    self._parsed, "engine stops on", messages if reported else [("ERROR", str(error))]
                ) from error
        return self._parsed.result(outputs)


def _close(runner: Any, *outliving: Any) -> None:
    """The engine and its runtime are passed so that they outlive the runner's context."""
    for buffer in runner.output_allocator.buffers.values():  # The runner frees only its inputs.
        buffer.free()
    runner.deactivate()
