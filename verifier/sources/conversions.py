"""The graphs on the way from the user's model to what the targets are given."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from opblame.converters.process.tensors import Values
from opblame.verifier.execution.deployment import Deployment
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.declared import Declared
from opblame.verifier.graph.defaults import Choose
from opblame.verifier.graph.onnx_files import OnOpened
from opblame.verifier.graph.onnx_graph import load_graph
from opblame.verifier.graph.structure import DType, Graph, Input, Node, in_order, with_inner
from opblame.verifier.inputs.given import Given, names_given, stream_inputs
from opblame.verifier.rewrites.lowering import Lower
from opblame.verifier.rewrites.quantising import CALIBRATION_SAMPLES, Quantise, QuantiserError, products
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Precision
from opblame.verifier.schema.reasons import Gap, Reason
from opblame.verifier.sources import kept
from opblame.verifier.sources.conversion import Conversion, narrowed_inputs, pair_converted
from opblame.verifier.sources.formats import model_format
from opblame.verifier.sources.paddle_model import PaddleModel
from opblame.verifier.sources.program import Program
from opblame.verifier.sources.script import Script
from opblame.verifier.sources.source import Source


@dataclass
class Conversions:
    space: Workspace
    model: Graph
    program: Source | None = None
    """The model in its framework, unless it is ONNX."""
    steps: list[Conversion] = field(default_factory=list)
    bridge: Conversion | None = None
    """Our own export of a program that the user has converted. It only helps to match their tensors."""
    deployment: Deployment | None = None
    """What the targets get. TF32 is a setting of theirs, so its graph only serves to judge the precision."""
    converted: str = ""
    """The name of the user's converted file."""
    unsupported: dict[str, str] = field(default_factory=dict)
    """A program's nodes that the exporter can't translate, by name, and why."""
    export_failure: str = ""
    caution: str = ""
    kept: tuple[str, ...] = ()
    """The paths of the ONNX nodes that the lower precision was told to leave in float32."""
    notes: list[str] = field(default_factory=list)
    obstacles: list[Gap] = field(default_factory=list)

    def add(self, conversion: Conversion) -> None:
        self.steps.append(conversion)
        self.deployment = Deployment(conversion.derived, source=self.deployment, origins=conversion.origins)

    def add_export(self, on_opened: OnOpened | None = None) -> None:
        assert self.program
        conversion, self.export_failure = export(self.space, self.program, on_opened=on_opened)
        self.unsupported = self.program.export().unsupported
        if conversion:
            self.add(conversion)

    @property
    def inputs(self) -> list[Input]:
        return narrowed_inputs(self.steps[0]) if self.steps and self.steps[0].stage == "convert" else self.model.inputs

    @property
    def as_onnx(self) -> Graph | None:
        """The model in ONNX, with its inputs under their own names, from which to learn what values they take."""
        exports = (
            conversion.derived
            for conversion in (*self.steps, self.bridge)
            if conversion and conversion.stage == "export"
        )
        return self.model if self.model.is_onnx else next(exports, None)

    @property
    def missed_opset(self) -> int | None:
        """The opset of an export that is not at the one which was asked for."""
        asked = self.program.opset if self.program else None
        imports = self.steps[0].derived.shell.opset_import if asked and self.steps else []
        return next((entry.version for entry in imports if not entry.domain and entry.version != asked), None)

    @property
    def has_holes(self) -> bool:
        """The export lacks some nodes, and takes their results as inputs."""
        return any(
            not set(conversion.inputs.values()).isdisjoint(conversion.source.producer) for conversion in self.steps
        )

    def feeds(self, values: Values) -> dict[Graph, Values]:
        """The inputs of each graph, from the model's tensors."""
        feeds = {self.model: {value.name: values[value.name] for value in self.model.inputs}}
        for conversion in self.steps:
            feeds[conversion.derived] = feeds_across(
                self.space, conversion, values if conversion.source is self.model else feeds[conversion.source]
            )
        return feeds


def feeds_across(space: Workspace, conversion: Conversion, values: Values) -> Values:
    feeds = {}
    for value in conversion.derived.inputs:
        tensor = values[conversion.inputs[value.name]]
        if way := conversion.arrangement(value.name, tensor.shape):
            tensor = space.store({"": way.apply(tensor.array())})[""]
        feeds[value.name] = space.retype(tensor, value.dtype)
    return feeds


def make_conversions(
    space: Workspace,
    model: Path,
    converted: Path | None,
    precision: Precision,
    to_onnx: bool = True,
    toolchain: str = "",
    inputs: Given = (),
    shapes: Mapping[str, Sequence[Sequence[int]]] | None = None,
    fed: Collection[str] = (),
    opset: int | None = None,
    keep: Sequence[str] = (),
    on_opened: OnOpened | None = None,
) -> Conversions:
    """Without `to_onnx`, no ONNX graph is made of a program. `toolchain` names the one that has its framework.

    TorchScript does not declare what it takes, which is learnt from the user's `inputs` and `shapes`. An input that
    has a default counts as a weight, unless it is among the `inputs` or outputs are `fed` to it. `on_opened` is
    for a file that the targets will get as it is.
    """
    if opset and (converted or not to_onnx or model_format(model) not in ("pt2", "torchscript")):
        raise InputError("An opset is for opblame's own export of a PyTorch model to ONNX, and this run makes none.")
    if keep and precision in ("fp32", "tf32"):
        raise InputError("--keep-fp32 is for --precision fp16, bf16 or int8.")
    check_calibration(precision, inputs)
    if converted and model_format(converted) != "onnx":
        raise InputError(
            f"{converted.name} is not an ONNX file. Give the original as the model, and its export as converted."
        )
    kind, on_opened = model_format(model), on_opened if precision in ("fp32", "tf32") else None

    def fed_by_user(takes: Sequence[Input]) -> set[str]:
        return {*names_given(inputs, takes), *fed}

    def load(path: Path, choose: Choose) -> Future[Graph]:
        is_deployed = path is (converted or model)
        return space.start(lambda: load_graph(path, space.folder, choose, on_opened if is_deployed else None))

    ours = load(model, fed_by_user) if kind == "onnx" else None

    def fed_to_model(_: Sequence[Input]) -> list[str]:
        return [value.name for value in ours.result().inputs] if ours else []

    theirs = load(converted, fed_to_model) if converted else None
    program: Source | None = None
    if kind == "torchscript":
        program = Script(space, model, toolchain, inputs, shapes or {})
    elif kind != "onnx":
        program = (PaddleModel if kind == "paddle" else Program)(space, model, toolchain)
    graph = program.graph if program else ours and ours.result()
    assert graph
    conversions = Conversions(space, graph, program)
    conversions.notes += program.notes if program else []
    if program:
        program.opset = opset
    conversions.deployment = None if program else Deployment(conversions.model)
    if theirs and converted:
        add_converted(conversions, theirs.result(), converted.name)
    elif program and to_onnx:
        conversions.add_export(on_opened)
    if precision == "int8":
        _add_quantised(conversions, inputs, keep)
    elif precision != "fp32" and conversions.deployment:
        _add_lowered(conversions, conversions.deployment, precision, keep)
    return conversions


def check_calibration(precision: Precision, inputs: Given) -> None:
    """Raises InputError."""
    if precision == "int8" and not inputs:
        raise InputError("--precision int8 calibrates on your data. Give real samples as --inputs.")


def export(
    space: Workspace, program: Source, optimize: bool = True, on_opened: OnOpened | None = None
) -> tuple[Conversion | None, str]:
    """The conversion, or why there is none."""
    made = program.export(optimize)
    nodes = {node.name: node for node in program.graph.nodes}
    try:
        if not made.path:
            raise InputError(made.failure)
        graph = load_graph(made.path, space.folder, on_opened=on_opened)
    except InputError as error:
        return None, str(error)
    origins = {
        node: in_order(nodes[name] for name in made.origins.get(node.name, ()) if name in nodes) for node in graph.nodes
    }
    origins = {node: sources for node, sources in origins.items() if sources}
    outputs = {name: tensor for tensor, name in made.outputs}
    conversion = Conversion("export", program.graph, graph, made.inputs, outputs, made.tensors, origins)
    conversion.merged = set(program.graph.nodes).difference(*origins.values())
    return conversion, ""


def add_converted(conversions: Conversions, graph: Graph, name: str) -> None:
    model = conversions.model
    conversion = pair_converted(model, graph, name, conversions.program.labels if conversions.program else {})
    conversions.add(conversion)
    conversions.converted = name
    if conversions.program:
        conversions.bridge = conversion.own_export = bridge = export(conversions.space, conversions.program)[0]
        conversion.merged = bridge.merged if bridge else set()
        conversion.branching = {node for node in model.nodes if node.condition} - _never_branching(bridge)
    if conversion.rounded:
        conversions.notes.append(f"{name} computes in half precision, so those ops were judged at that precision.")
    types = {output: (model.dtype(twin), graph.dtype(output)) for output, twin in conversion.outputs.items()}
    conversions.notes += [
        f"{name} gives {output} as {new}, not {old}."
        for output, (old, new) in types.items()
        if old and new and old != new
    ]


def _never_branching(bridge: Conversion | None) -> set[Node]:
    """The nodes of a program of which its own export keeps no choice between branches."""
    if not (bridge and any(node.condition for node in bridge.source.nodes)):
        return set()
    fixed = Declared(bridge.derived).fixed
    choices = [node for node in bridge.derived.nodes if node.condition and node.condition not in fixed]
    if not all(node in bridge.origins for node in choices):
        return set()
    return set(bridge.source.nodes).difference(*(bridge.origins[node] for node in choices))


def _choose_kept(conversions: Conversions, deployment: Deployment, precision: Precision, keep: Sequence[str]) -> None:
    exported = next((step.origins for step in conversions.steps if step.stage == "export"), {})
    staying = {
        "you asked for it": kept.asked_for(deployment.graph, exported, keep),
        "the model casts them up and back": kept.cast_up(conversions.model, exported)
        if precision in floats.HALVES
        else [],
    }
    conversions.kept = tuple(node.path for nodes in staying.values() for node in nodes)
    conversions.notes += [
        f"{len(nodes)} of the nodes stay in float32, since {why}: {', '.join(sorted({node.op for node in nodes}))}."
        for why, nodes in staying.items()
        if nodes
    ]


def _add_quantised(conversions: Conversions, inputs: Given, keep: Sequence[str]) -> None:
    def obstruct(why: str) -> None:
        conversions.obstacles.append(Gap(Reason.PRECISION, f"int8: {why}"))

    if not (deployment := conversions.deployment) or conversions.has_holes:
        return obstruct("only a whole ONNX graph can be quantised")
    if any(node.op in ops.QUANTISING for node in with_inner(deployment.graph.nodes)):
        return conversions.notes.append("The graph is already quantised, so it was not converted again.")
    _choose_kept(conversions, deployment, "int8", keep)
    if not (nodes := [node for node in products(deployment.graph) if node.path not in conversions.kept]):
        if not products(deployment.graph):
            return obstruct("the model has no float32 convolution or matrix product outside bodies and functions")
        conversions.caution = "No op ran in int8: each stays in float32."
        return None
    given = islice(stream_inputs(inputs, conversions.inputs, []), CALIBRATION_SAMPLES)
    samples = [conversions.feeds(conversions.space.store(each.arrays))[deployment.graph] for each in given]
    try:
        quantised = Quantise(nodes, samples).apply(conversions.space, deployment)
    except QuantiserError as error:
        return obstruct(f"ONNX Runtime's quantiser failed: {error}")
    conversions.steps.append(Conversion.of_lowering(quantised, tf32=False))
    conversions.deployment = quantised
    said = f"{len(nodes)} convolutions and matrix products are in int8, calibrated on {len(samples)} of the samples."
    conversions.notes += [f"{said} The other ops stay in float32.", *quantised.notes]
    return None


def _add_lowered(conversions: Conversions, deployment: Deployment, precision: Precision, keep: Sequence[str]) -> None:
    _choose_kept(conversions, deployment, precision, keep)
    lowered = Lower(precision, conversions.kept).apply(conversions.space, deployment)
    conversion = Conversion.of_lowering(lowered, tf32=precision == "tf32")
    conversions.notes += lowered.notes
    if conversion.tf32:
        conversions.steps.append(conversion)
        return
    half = floats.HALVES[precision]
    before, after = (_computing_in(graph, half) for graph in (deployment.graph, lowered.graph))
    if after > before:
        conversions.steps.append(conversion)
        conversions.deployment = lowered
    elif conversions.kept and not before:
        conversions.caution = f"No op ran in {precision}: each stays in float32."
    elif before:
        conversions.notes.append(f"The graph already computes in {precision}, so it was not converted again.")
    elif any(floats.is_float(dtype) for dtype in map(deployment.graph.dtype, deployment.graph.producer) if dtype):
        conversions.obstacles.append(Gap(Reason.PRECISION, f"{precision}: no op of the model could be converted to it"))
    else:
        conversions.caution = f"No op ran in {precision}: the graph has no float32 op that could."


def _computing_in(graph: Graph, dtype: DType) -> int:
    """How many of its nodes take or give this type, casts aside."""
    return sum(node.op not in ops.CASTS and dtype in graph.dtypes_at(node) for node in with_inner(graph.nodes))
