"""Runs NVIDIA's ONNX parser and explains its refusals."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..backend import Array, Feeds, RefusedError, Result, Settings, UnavailableError
from . import dtypes, float64, source
from .library import Library
from .messages import join, readable
from .trace import Node, Trace, node_key


@dataclass
class Parsed:
    """A parsed network. The parser owns its weights, so whatever reads them must hold on to this object."""

    library: Library
    model: Path
    network: Any
    parser: Any
    trace: Trace
    inputs: dict[str, Any]
    """ONNX name to input tensor, which the parser may have renamed."""
    warnings: list[tuple[str, str]]
    layers: dict[str, list[str]]
    renamed: list[tuple[str, str]]
    narrowed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    """The outputs that were taken out of the model before it was parsed, each with the reason."""
    unfit: list[tuple[str, str, str]] = field(default_factory=list)

    def owner(self, layer: int) -> str:
        """The key of the node that the layer with this index belongs to, or ''."""
        maker = self.trace.maker(layer)
        return maker.key if maker else ""

    def bind(self, feeds: Feeds) -> dict[str, Array]:
        """The feeds that the network reads, by ONNX name, in the types that it reads them in."""
        bound = {}
        for name, tensor in self.inputs.items():
            if name not in feeds:
                raise UnavailableError(f"No value was given for the input {name}.")
            shape = tuple(tensor.shape)
            if not dtypes.fits(feeds[name].shape, shape):
                raise RefusedError(
                    f"{self.library.flavour} takes the input {name} with shape {shape}, not {feeds[name].shape}."
                )
            bound[name] = dtypes.convert(feeds[name], dtypes.to_numpy(tensor.dtype.name))
        return bound

    def result(self, outputs: dict[str, Array]) -> Result:
        warnings = list(dict.fromkeys(self.warnings))
        return Result(
            outputs,
            dict(self.skipped),
            warnings,
            self.layers,
            narrowed=self.narrowed,
            renamed=self.renamed,
            unfit=self.unfit,
        )


class NeedsGpuError(UnavailableError):
    """The parser makes a node a plugin, which cannot even be created with no GPU."""

    def __init__(self, node: Node) -> None:
        super().__init__(f"The op {node.op} becomes a plugin, which needs a GPU.")
        self.key = node.key


def parse(library: Library, model: Path, settings: Settings, edited: bytes | None = None) -> Parsed:
    """`edited` is a changed copy of the model, to parse in its place."""
    library.load_plugins(settings.get("plugins", ()))
    network = library.new_network(bool(settings.get("weakly_typed")))
    parser = library.trt.OnnxParser(network, library.logger)
    trace = Trace(network)
    with library.listening(trace):
        # External data is looked up beside the path that the parser is given.
        path = str(model.absolute())
        accepted = parser.parse_from_file(path) if edited is None else parser.parse(edited, path)
    if not accepted and trace.needs_gpu and trace.open:
        raise NeedsGpuError(trace.open[-1])
    if not accepted:
        raise _refusal(library.flavour, model, parser, trace)

    tensors = [network.get_input(index) for index in range(network.num_inputs)]
    if len(tensors) != len(trace.inputs):
        raise UnavailableError(
            f"opblame cannot follow the parser's log in {library.flavour} {library.trt.__version__}."
        )
    outputs = {network.get_output(index).name for index in range(network.num_outputs)}
    if lost := [name for name in trace.outputs if name not in outputs]:
        raise RefusedError(f"{library.flavour}'s parser leaves these outputs out of the network: {', '.join(lost)}.")
    inputs = dict(zip(trace.inputs, tensors, strict=True))
    renamed = [
        (_renamer(trace, name), f"The parser renamed the input {name} to {tensor.name}. Bind it by its new name.")
        for name, tensor in inputs.items()
        if tensor.name != name
    ]
    parsed = Parsed(library, model, network, parser, trace, inputs, list(trace.warnings()), layers={}, renamed=renamed)
    for node, text in float64.warnings(model) if settings.get("float64", True) else ():
        if node:
            parsed.narrowed[node] = text
        else:
            parsed.warnings.append((node, text))
    for index, layer in enumerate(network):
        if key := parsed.owner(index):
            parsed.layers.setdefault(key, []).append(label(library.kind(layer), layer.name))
    return parsed


def label(kind: str, name: str) -> str:
    return kind if name.startswith("(Unnamed Layer") else f"{kind} {name}"


def _renamer(trace: Trace, name: str) -> str:
    """The key of the node to hold a renamed input against. A loop gives what it reads the names of its body."""
    readers = trace.readers(name)
    return next((node.key for node in [*(node for node in readers if node.op in ("Loop", "Scan")), *readers]), "")


def _refusal(flavour: str, model: Path, parser: Any, trace: Trace) -> RefusedError:
    reasons: dict[str, list[str]] = defaultdict(list)
    # The parser refuses inputs and initializers before it has seen a node, so only the model tells who reads them.
    tensors = {
        name: f"Initializer {name}: its element type is not supported." for name in trace.unsupported_initializers
    }
    for error in map(parser.get_error, range(parser.num_errors)):
        reasons[_culprit(error, trace)].append(_reason(error))
        if error.func() == "importInput":
            tensors[error.file()] = _reason(error)
    for node in source.load(model).graph.node if tensors else ():
        if said := [tensors[name] for name in source.reads(node) if name in tensors]:
            reasons[node.name] += said
    if trace.open and trace.errors:
        # The library's first complaint is the cause. The parser's own is often only what followed from it.
        reasons[trace.open[0].key] = [readable(trace.errors[0]), *reasons[trace.open[0].key]]
    nodes = {key: f"{flavour}'s parser refuses it: {join(said)}" for key, said in reasons.items() if key}
    summary = join(sentence for said in reasons.values() for sentence in said)
    return RefusedError(f"{flavour}'s parser refuses the model: {summary or 'it gives no reason.'}", nodes)


def _culprit(error: Any, trace: Trace) -> str:
    """The key of the main graph's node that an error is about, or ''."""
    if trace.open:  # An import that fails ends the parse, whatever index the error carries.
        return trace.open[0].key
    if error.node() < 0:
        return ""
    if error.local_function_stack_size():  # Outermost first, as "name (op)".
        return node_key(error.local_function_stack()[0].rpartition(" (")[0], error.node())
    return error.node_name() or f"#{error.node()}"


def _reason(error: Any) -> str:
    op, said = error.node_operator(), readable(error.desc())
    if error.func() == "importInput":  # Such an error holds the input's name in place of a source file.
        return f"Input {error.file()}: {said}"
    if re.search(r"Plugin not found|plugin creator .*not found", said):
        return f"The op {op} is not supported, and no loaded plugin implements it."
    return said or f"The op {op} is not supported."
