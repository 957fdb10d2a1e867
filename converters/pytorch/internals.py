"""Every use of PyTorch's private interfaces.

A hook whose target is gone does nothing: loading is then as strict as PyTorch's own, and an export maps only its inputs
and outputs and stops at the first op that it can't translate.
"""

import importlib
import json
import operator
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

Guards = Callable[[Sequence[Any]], None]

SERDE = "torch._export.serde.serialize"
ARCHIVE = "torch.export.pt2_archive._package"
EXPORTER = "torch.onnx._internal.exporter._core"

RETURN_THEIR_INPUT = {
    *("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"),
    *("type_as", "atleast_1d", "atleast_2d", "atleast_3d", "_unsafe_view"),
}
"""Ops that may return their input, or a view of it, though their schema does not say so."""


_SCHEMA_HINTS: dict[type, Any] = {}

leaves = pytree.tree_leaves
map_leaves = pytree.tree_map


def leaves_by_path(tree: object) -> dict[str, Any]:
    return {pytree.keystr(path): leaf for path, leaf in pytree.tree_flatten_with_path(tree)[0]}


def result_keys(program: ExportedProgram) -> list[str]:
    """For each flat result, its path such as `present.0.key`. Empty where only positions lead to it."""

    def paths(structure: pytree.TreeSpec) -> list[list[object]]:
        if structure.is_leaf():
            return [[]]
        parts = structure.children()
        keys = structure.context if _are_keys(structure.context, len(parts)) else range(len(parts))
        return [[key, *path] for key, part in zip(keys, parts, strict=True) for path in paths(part)]

    found = paths(program.call_spec.out_spec)
    return [".".join(map(str, path)) if any(isinstance(key, str) for key in path) else "" for path in found]


def _are_keys(context: object, count: int) -> bool:
    return isinstance(context, list) and len(context) == count and all(isinstance(key, str | int) for key in context)


@contextmanager
def wrapped(owner_name: str, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, calls go to `wrapper`, with the original function as their first argument."""
    with ExitStack() as stack:
        try:
            owner = pkgutil.resolve_name(owner_name)
            original = getattr(owner, name)
        except (ImportError, AttributeError):
            pass
        else:
            setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
            stack.callback(setattr, owner, name, original)
        yield


def import_loader() -> None:
    """It brings in most of the compiler."""
    with suppress(ImportError):
        importlib.import_module(ARCHIVE)


def load(path: Path) -> ExportedProgram:
    """Load onto the CPU, wherever the program was saved, and without the classes that hold its outputs."""
    causes: list[Exception] = []

    def load_archive(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            causes.append(error)  # torch.export.load only logs it, and then tries an older format.
            raise

    with (
        wrapped(ARCHIVE, "load_pt2", load_archive),
        wrapped(ARCHIVE, "deserialize_device", lambda *_: torch.device("cpu")),
        wrapped(SERDE, "deserialize_device", lambda *_: torch.device("cpu")),
        wrapped("torch", "load", lambda load, *args, **kwargs: load(*args, **kwargs | {"map_location": "cpu"})),
        wrapped(SERDE, "treespec_loads", _load_structure),
        wrapped("torch._export.verifier", "_check_val", _check_result),
        # The reader asks for the same few classes' annotations at every object, which takes half of its time.
        wrapped("typing", "get_type_hints", _type_hints),
        path.open("rb") as file,
    ):
        try:
            program = torch.export.load(file)
        except Exception as error:
            raise (causes or [error])[0] from None
    _forget_derived_ranges(program)
    return program


def _type_hints(original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
    if not getattr(owner, "__module__", "").endswith("serde.schema"):
        return original(owner, *args, **kwargs)
    if owner not in _SCHEMA_HINTS:
        _SCHEMA_HINTS[owner] = original(owner, *args, **kwargs)
    return _SCHEMA_HINTS[owner]


def _check_result(original: Callable[[fx.Node], None], node: fx.Node) -> None:
    """A no_grad block that only writes in place is saved with no result, which PyTorch then refuses to load."""
    if getattr(node.target, "namespace", "") == "higher_order" and not node.users:
        node.meta.setdefault("val", ())
    original(node)


def _forget_derived_ranges(program: ExportedProgram) -> None:
    """Loading files the range of a size such as `2 * batch` among those of symbols, and the exporter trips over it.

    The range follows from the symbol's, and the program that was saved had no such entry.
    """
    from torch._export.utils import _get_shape_env_from_gm

    if sizes := _get_shape_env_from_gm(program.graph_module):
        for derived in [size for size in sizes.var_to_range if not size.is_Symbol]:
            del sizes.var_to_range[derived]


def save(program: ExportedProgram, path: Path) -> None:
    """A container whose class has no name to be saved under, such as a namedtuple, is saved as a tuple."""

    def plain(structure: pytree.TreeSpec) -> object:
        parts = list(map(plain, structure.children()))
        if _are_keys(structure.context, len(parts)):
            return dict(zip(structure.context, parts, strict=True))
        return 0 if structure.is_leaf() else tuple(parts)

    def save_structure(original: Callable[..., str], serializer: object, structure: pytree.TreeSpec) -> str:
        try:
            return original(serializer, structure)
        except NotImplementedError:
            return original(serializer, pytree.tree_structure(plain(structure)))

    with wrapped(f"{SERDE}:GraphModuleSerializer", "serialize_treespec", save_structure):
        torch.export.save(program, path)


def sizes_of_one_dynamic(on: bool) -> AbstractContextManager[object]:
    """As in torch.onnx.export, an axis may be dynamic though it is 1 in the example."""
    config: Any = pkgutil.resolve_name("torch.fx.experimental._config")
    return config.patch(backed_size_oblivious=on)  # type: ignore[no-any-return]


def _load_structure(original: Callable[[str], Any], text: str) -> Any:
    """A container whose class is not registered here, such as transformers' ModelOutput, becomes a dict or a tuple."""

    def plain(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] is None or part["type"].startswith("builtins."):
            return part
        with suppress(TypeError, ValueError):
            if _are_keys(json.loads(part["context"]), len(part["children_spec"])):
                return part | {"type": "builtins.dict"}
        return part | {"type": "builtins.tuple", "context": "null"}

    try:
        return original(text)
    except (NotImplementedError, ImportError, KeyError):
        return original(json.dumps(json.loads(text, object_hook=plain)))


def user_placeholders(program: ExportedProgram) -> list[fx.Node]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def flat_example(program: ExportedProgram) -> list[Any] | None:
    """The saved example inputs, one for each of `user_placeholders`."""
    if not program.example_inputs:
        return None
    args, kwargs = program.example_inputs
    flat = leaves((args, [kwargs[key] for key in keywords(program)]))
    return flat if len(flat) == len(user_placeholders(program)) else None


def unflatten(program: ExportedProgram, flat: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments and keywords that the program is called with."""
    args, kwargs = pytree.tree_unflatten(flat, program.call_spec.in_spec)
    return args, kwargs


def keywords(program: ExportedProgram) -> list[str]:
    return list(program.call_spec.in_spec.child(1).context)


def guards(program: ExportedProgram) -> Guards:
    """The checks that `program.module()` makes of its flattened inputs."""
    from torch._export.utils import _check_input_constraints_for_graph

    placeholders = user_placeholders(program)
    # Building the module copies the whole graph, so it is left out where the range constraints say everything.
    further = getattr(program.module(), "_guards_fn", None) if getattr(program, "_guards_code", None) else None

    def check(values: Sequence[Any]) -> None:
        # The check skips the first key of a path, which tells positional arguments from keywords.
        paths: list[Any] = [(pytree.SequenceKey(1), pytree.GetAttrKey(node.name)) for node in placeholders]
        _check_input_constraints_for_graph(
            placeholders, list(zip(paths, values, strict=True)), program.range_constraints
        )
        if further:
            further(*values)

    return check


def op_name(node: fx.Node) -> str:
    """Without namespace and overload; empty for what is not an ATen or custom op."""
    schema = getattr(node.target, "_schema", None)
    return str(schema.name).partition("::")[2] if schema else ""


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def arguments(node: fx.Node) -> dict[str, Any]:
    """An op's arguments by name, with their defaults."""
    declared = node.target._schema.arguments if op_name(node) else []  # type: ignore[union-attr]
    given = dict(zip((argument.name for argument in declared), node.args, strict=False))
    return {argument.name: argument.default_value for argument in declared} | given | dict(node.kwargs)


def written_by(node: fx.Node) -> list[fx.Node]:
    schema = getattr(node.target, "_schema", None)
    written: list[fx.Node] = []
    if schema and schema.is_mutable:
        given = arguments(node)
        fx.map_arg([given[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write], written.append)
    return written


def viewed_by(node: fx.Node) -> fx.Node | None:
    """The input whose memory the node's results may share."""
    schema = getattr(node.target, "_schema", None)
    if not schema or not node.all_input_nodes:
        return None
    if not any(result.alias_info for result in schema.returns) and op_name(node) not in RETURN_THEIR_INPUT:
        return None
    source = (written_by(node) or node.all_input_nodes)[0]
    before, after = source.meta.get("val"), node.meta.get("val")
    is_cast = op_name(node) in ("to", "type_as") and getattr(before, "dtype", None) != getattr(after, "dtype", None)
    return None if is_cast else source


def graph_being_traced() -> fx.Graph | None:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    return mode.tracer.graph if mode else None


def node_holding(value: object) -> fx.Node | None:
    """During decomposition, the node of the new graph that holds a tensor's present value."""
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode = get_proxy_mode()
    if not mode or not isinstance(value, FunctionalTensor):
        return None
    slot = get_proxy_slot(value.from_functional(), mode.tracer, None)
    return slot.proxy.node if slot else None


watch_decomposition = partial(wrapped, "torch.fx:Interpreter", "run_node")
"""The exporter decomposes a program by interpreting a copy of it while tracing."""

watch_promotion = partial(
    wrapped, "torch.onnx._internal.fx.passes.type_promotion:_TypePromotionInterpreter", "run_node"
)
"""It then puts in the casts that PyTorch's type promotion implies."""

watch_translation = partial(wrapped, EXPORTER, "_handle_call_function_node_with_lowering")

watch_assembly = partial(wrapped, EXPORTER, "_exported_program_to_onnx_program")
"""It returns the translated model, before functions are inlined and dead nodes removed."""


def stand_in(name: str, fake: object, opset: object) -> Any:
    """An ONNX value that nothing produces, with the type and shape of a node's result."""
    from torch.onnx._internal.exporter import _core, _tensors

    if isinstance(fake, list | tuple):
        return [stand_in(f"{name}__{index}", part, opset) for index, part in enumerate(fake)]
    value = _tensors.SymbolicTensor(opset, name=name)  # type: ignore[arg-type]
    _core._set_shape_type(value, fake, complex_to_float=True)  # type: ignore[arg-type]
    return value


def _list_functions(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    traced: Any = getattr(pkgutil.resolve_name("onnxscript"), "TracedOnnxFunction", None)
    if not isinstance(parsed := getattr(traced, "function_ir", None), property):
        return original(*args, **kwargs)
    traced.function_ir = property(partial(_Unparsed, parsed))
    try:
        return original(*args, **kwargs)
    finally:
        traced.function_ir = parsed


class _Unparsed:
    def __init__(self, parsed: property, function: Any) -> None:
        self._parse, self.domain = partial(parsed.__get__, function), function.opset.domain

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parse(), name)


quick_registry = partial(
    wrapped, "torch.onnx._internal.exporter._registration:onnxscript_apis", "get_torchlib_ops", _list_functions
)
"""Every export lists onnxscript's functions, and would parse the source of each only to read its domain."""
