"""Every use of Torch-TensorRT's private interfaces, and of those of PyTorch that only this folder needs.

The compiler is always entered through `torch_tensorrt.dynamo.compile`. Hooks watch it, or stop it where it would need
a GPU. They hold for the releases in TESTED alone, so any other is refused.
"""

import importlib
import os
import pkgutil
import pwd
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import ExportGraphSignature
from torch.utils import _pytree as pytree

from ..backend import UnavailableError
from ..tensorrt.library import Library

TESTED = {"torch-tensorrt": ("2.14.0",), "torch-tensorrt-rtx": ("2.13.0", "2.14.0")}
"""The two builds of a release have the same Python. The classic one starts only on a GPU."""
DISTRIBUTIONS = ("torch-tensorrt-rtx", "torch-tensorrt")

COMPILER = "torch_tensorrt.dynamo._compiler"
INTERPRETER = "torch_tensorrt.dynamo.conversion._TRTInterpreter"
REGISTRY = "torch_tensorrt.dynamo.conversion._ConverterRegistry"
PROFILES = "torch_tensorrt.dynamo.partitioning.common"
DECOMPOSITIONS = "torch_tensorrt.dynamo.lowering._decompositions"

leaves = pytree.tree_leaves
_module = importlib.import_module


def release() -> tuple[str, str]:
    """The installed distribution and its version. Raises UnavailableError unless the hooks were tested on it."""
    for name in DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError):
            found = name, metadata.version(name)
            break
    else:
        found = "torch-tensorrt", "of no known version"
    if found[1].partition("+")[0] in TESTED.get(found[0], ()):
        return found
    tested = [f"{name}=={version}" for name, versions in TESTED.items() for version in versions]
    raise UnavailableError(
        f"opblame uses private parts of Torch-TensorRT, and has not been tested with {' '.join(found)}. "
        f"It takes {', '.join(tested)}. Run: opblame toolchain add NAME {tested[-1]}"
    )


@cache
def load() -> Library:
    """Import Torch-TensorRT, and give the TensorRT that it uses."""
    name, _ = release()
    library = Library("tensorrt_rtx" if name.endswith("-rtx") else "tensorrt")
    os.environ.pop("USE_TRTLLM_PLUGINS", None)  # With it, the import downloads a library.
    if not torch.cuda.is_available():
        # It asks these as it is imported and as it compiles, only to tell Jetson boards apart and to log.
        answers = {"get_device_capability": (8, 6), "current_device": 0, "mem_get_info": (1, 1)}
        for function, answer in answers.items():
            setattr(torch.cuda, function, lambda *_, answer=answer: answer)
    # It names a temporary folder after the user, whom a sandbox does not let it look up.
    user = pwd.struct_passwd(("opblame", "", os.getuid(), os.getgid(), "", tempfile.gettempdir(), ""))
    with patch("pwd.getpwuid", lambda _: user):
        _module("torch_tensorrt")
    patch(f"{INTERPRETER}.TRT_LOGGER", library.logger).start()
    # It lists PyTorch's ops again for each namespace at each compilation, which is a third of the time for a small one.
    exporting: Any = _module("torch._export.utils")
    exporting._materialize_cpp_cia_ops = cache(exporting._materialize_cpp_cia_ops)
    return library


@contextmanager
def _wrapped(owner_name: str, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, calls go to `wrapper`, with the original function as their first argument."""
    owner = pkgutil.resolve_name(owner_name)
    original = getattr(owner, name)
    with patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs)):
        yield


class _Stop(BaseException):
    """Ends the compiler's work early, with what it has made so far."""


def _until(owner_name: str, name: str, work: Callable[[], object]) -> tuple[Any, ...]:
    """Do the work as far as its first call of a function, and give that call's arguments."""

    def stop(_: object, *args: object, **__: object) -> None:
        raise _Stop(*args)

    try:
        with _wrapped(owner_name, name, stop):
            work()
    except _Stop as stopped:
        return stopped.args
    raise UnavailableError(f"Torch-TensorRT did not call {name}, as the tested releases do.")


def compile_program(program: ExportedProgram, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """A module that is called as the program's own is. The program is spoiled."""
    if sizes := getattr(_fake_mode(program), "shape_env", None):
        sizes.pending_fresh_unbacked_symbols.clear()  # Left by another part of the same program, they fail this one.
    args, kwargs = arguments(program, [_describable(value) for value in inputs])
    return _module("torch_tensorrt").dynamo.compile(program, arg_inputs=args, kwarg_inputs=kwargs, **options)


def _describable(value: object) -> object:
    """The compiler takes shapes from the program, but first refuses example inputs that it can't describe."""
    return value.contiguous() if isinstance(value, torch.Tensor) else None if isinstance(value, str) else value


def arguments(program: ExportedProgram, inputs: Sequence[Any]) -> tuple[Any, Any]:
    args, kwargs = pytree.tree_unflatten(inputs, program.call_spec.in_spec)
    return args, kwargs


def lower(program: ExportedProgram, inputs: Sequence[Any], options: Mapping[str, Any]) -> tuple[fx.GraphModule, Any]:
    """The first half of `compile_program`: the graph as it is handed to the partitioner, and the settings."""
    graph, _, _, settings, *_ = _until(COMPILER, "compile_module", partial(compile_program, program, inputs, options))
    return graph, settings


def compile_lowered(graph: fx.GraphModule, settings: Any) -> Any:
    """The second half."""
    return _module(COMPILER).compile_module(graph, [], None, settings)


@contextmanager
def watching(
    lowered: Callable[[fx.GraphModule], None],
    convert: Callable[[fx.Node, Any, Callable[[], Any]], Any],
    size_of: Callable[[Any], int | None],
) -> Iterator[None]:
    """Call `lowered` before partitioning, and `convert(node, network, converter)` in place of each converter.

    `size_of` gives the value of a symbolic size on the inputs at hand. The profile is made to suit it.
    """

    def compile_module(original: Callable[..., Any], graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        lowered(graph)
        return original(graph, *args, **kwargs)

    def run_node(original: Callable[..., Any], interpreter: Any, node: fx.Node) -> Any:
        return convert(node, interpreter.ctx.net, partial(original, interpreter, node))

    def size_range(original: Callable[..., Any], size: torch.SymInt, *args: Any, **kwargs: Any) -> Any:
        bounds = original(size, *args, **kwargs)
        if value := size_of(size.node.expr):
            low = min(bounds["min"], value)
            # Left alone, an open range ends at 4,096 times its start, which few tensors of several axes survive.
            bounds |= {"min": low, "opt": value, "max": bounds["max"] or max(value, low + 1)}
        return bounds

    with (
        _wrapped(COMPILER, "compile_module", compile_module),
        _wrapped(f"{INTERPRETER}:TRTInterpreter", "run_node", run_node),
        _wrapped(PROFILES, "extract_var_range_info", size_range),
    ):
        yield


@dataclass(frozen=True)
class Definition:
    """The network that the converters made of one partition. It holds the memory of the network's weights."""

    _interpreter: Any

    @property
    def network(self) -> Any:
        return self._interpreter.ctx.net

    @property
    def aliased_io(self) -> dict[str, Any]:
        return dict(getattr(self._interpreter, "_aliased_io", {}))

    def weight(self, layer: str, attribute: str) -> torch.Tensor | None:
        role = "CONSTANT" if attribute == "weights" else attribute.upper()
        found: torch.Tensor | None = self._interpreter.ctx.weight_refit_map.get(f"{layer} {role}")
        return found

    def build(self) -> object:
        """The serialised engine, or None where the builder refuses."""
        config = self._interpreter._populate_trt_builder_config()
        return self._interpreter.builder.build_serialized_network(self.network, config)


@contextmanager
def without_engines(stand_in: Callable[[Definition], torch.nn.Module]) -> Iterator[None]:
    """Meanwhile, a compiled module runs on the CPU, and holds a stand-in wherever it would hold an engine."""

    def convert_module(original: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.nn.Module:
        interpreter, *_ = _until(f"{INTERPRETER}:TRTInterpreter", "run", partial(original, *args, **kwargs))
        interpreter._construct_trt_network_def()
        definition = Definition(interpreter)
        module: Any = stand_in(definition)
        module.aliased_io, module.set_output_tensors_as_unowned = definition.aliased_io, lambda _: None
        return module  # type: ignore[no-any-return]

    with ExitStack() as stack:
        stack.enter_context(_wrapped(COMPILER, "convert_module", convert_module))
        for owner in (COMPILER, DECOMPOSITIONS):
            stack.enter_context(_wrapped(owner, "to_torch_device", lambda *_: torch.device("cpu")))
        yield


def why_not_converted(node: fx.Node) -> str:
    """For a node of a lowered graph that the partitioner has left to PyTorch."""
    registry = _module(REGISTRY)
    candidates = leaves([table.get(node.target, []) for table in registry.DYNAMO_CONVERTERS.registries])
    values = leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    op = getattr(node.target, "__name__", node.target) if not hasattr(node.target, "_schema") else node.target
    if not candidates:
        return f"{op} has no converter"
    if any(isinstance(value, torch.Tensor) and value.is_complex() for value in values):
        return f"{op} has complex operands"
    if registry.node_has_dynamic_shapes(node) and not any(
        getattr(each, "supports_dynamic_shapes", False) for each in candidates
    ):
        return f"the converter of {op} takes no dynamic shapes"
    with suppress(Exception):
        if node in registry.DYNAMO_CONVERTERS:
            return f"the partitioner keeps {op} with a neighbour that falls back"
    return f"the converter of {op} declines these operands"


def program_of(
    graph: fx.GraphModule, signature: ExportGraphSignature, weights: Mapping[str, torch.Tensor], like: ExportedProgram
) -> ExportedProgram:
    """A program of tensors in and out, with no tracing, so that it keeps the symbolic sizes of the one it is like."""
    takes = pytree.tree_structure((tuple(0 for _ in signature.user_inputs), {}))
    gives = pytree.tree_structure(tuple(0 for _ in signature.output_specs))
    calls = [ModuleCallEntry("", ModuleCallSignature([], [], takes, gives))]
    ranges = dict(like.range_constraints)
    return ExportedProgram(graph, graph.graph, signature, dict(weights), ranges, calls, verifiers=like.verifiers)


def unguarded(module: torch.nn.Module) -> Any:
    """Where nothing is converted, the program's own module comes back, whose checks can't read a size like `a * b`."""
    module._forward_pre_hooks.clear()
    return module


def _fake_mode(program: ExportedProgram) -> Any:
    values = leaves([node.meta.get("val") for node in program.graph.nodes])
    return next((value.fake_mode for value in values if hasattr(value, "fake_mode")), None)


def fake_tensors(program: ExportedProgram) -> Callable[[Sequence[Any], torch.dtype], torch.Tensor]:
    """Makes what describes a new input of a program that is cut from this one."""
    mode = _fake_mode(program)

    def make(shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        with mode:
            return torch.empty(shape, dtype=dtype)

    return make


def sizes_of(program: ExportedProgram, inputs: Sequence[Any]) -> dict[Any, int]:
    """The value of each symbol that the size of some input is a multiple of, give or take a number."""
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    declared = [node.meta.get("val") for node, spec in specs if spec.kind.name == "USER_INPUT"]
    found = {}
    for like, given in zip(declared, inputs, strict=True):
        pairs = zip(like.shape, given.shape, strict=True) if isinstance(like, torch.Tensor) else [(like, given)]
        for size, value in pairs:
            if isinstance(size, torch.SymInt) and len(symbols := size.node.expr.free_symbols) == 1:
                (symbol,) = symbols
                if scale := size.node.expr.coeff(symbol):
                    found[symbol] = int((value - size.node.expr.subs(symbol, 0)) / scale)
    return found


def depends_on_data(size: object) -> bool:
    """Whether a symbolic number comes from a tensor's values, as the length of `nonzero` does."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) and bool(free_unbacked_symbols(size))


def size_assumptions(program: ExportedProgram) -> Callable[[], object]:
    """Gives what is assumed of the program's sizes. Compiling it, or a part of it, may add to that."""
    sizes = getattr(_fake_mode(program), "shape_env", None)
    symbols = [symbol for symbol in program.range_constraints if symbol.is_Symbol]
    return lambda: sizes and [(sizes.replacements.get(symbol), sizes.var_to_range.get(symbol)) for symbol in symbols]
