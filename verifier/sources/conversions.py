"""The graphs on the way from the user's model to what the targets are given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opblame.converters.process.tensors import Values
from opblame.verifier.blame.regions import retype
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.onnx_graph import load_graph
from opblame.verifier.graph.structure import Graph, Input, in_order
from opblame.verifier.inputs.given import Given
from opblame.verifier.results.findings import Fault
from opblame.verifier.rewrites.lowering import lower
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Precision
from opblame.verifier.sources.conversion import Link, has_halves, link_converted, narrowed_inputs
from opblame.verifier.sources.formats import model_format
from opblame.verifier.sources.paddle_model import PaddleModel
from opblame.verifier.sources.program import Program
from opblame.verifier.sources.script import Script
from opblame.verifier.sources.source import Source


@dataclass
class Chain:
    space: Workspace
    model: Graph
    program: Source | None = None
    """The model in its framework, unless it is ONNX."""
    links: list[Link] = field(default_factory=list)
    bridge: Link | None = None
    """Our own export of a program that the user has converted. It only helps to match their tensors."""
    faults: list[Fault] = field(default_factory=list)
    """What went wrong in making the graphs."""
    notes: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)

    @property
    def deployed(self) -> Graph | None:
        """What the targets get. TF32 is a setting of theirs, so its graph only serves to judge the precision."""
        graphs = [self.model, *(link.derived for link in self.links if not link.tf32)]
        return graphs[-1] if graphs[-1].is_onnx else None

    @property
    def inputs(self) -> list[Input]:
        return narrowed_inputs(self.links[0]) if self.links and self.links[0].stage == "convert" else self.model.inputs

    @property
    def as_onnx(self) -> Graph | None:
        """The model in ONNX, with its inputs under their own names, from which to learn what values they take."""
        exports = (link.derived for link in (*self.links, self.bridge) if link and link.stage == "export")
        return self.model if self.model.is_onnx else next(exports, None)

    @property
    def has_holes(self) -> bool:
        """The export lacks some nodes, and takes their results as inputs."""
        return any(not set(link.inputs.values()).isdisjoint(link.source.producer) for link in self.links)

    def feeds(self, values: Values) -> dict[Graph, Values]:
        """The inputs of each graph, from the model's tensors."""
        feeds = {self.model: {value.name: values[value.name] for value in self.model.inputs}}
        for link in self.links:
            feeds[link.derived] = feeds_across(
                self.space, link, values if link.source is self.model else feeds[link.source]
            )
        return feeds


def feeds_across(space: Workspace, link: Link, values: Values) -> Values:
    return {value.name: retype(space, values[link.inputs[value.name]], value.dtype) for value in link.derived.inputs}


def build_chain(
    space: Workspace,
    model: Path,
    converted: Path | None,
    precision: Precision,
    export: bool = True,
    toolchain: str = "",
    inputs: Given = (),
    shapes: Mapping[str, Sequence[Sequence[int]]] | None = None,
) -> Chain:
    """Without `export`, no ONNX graph is made of a program. `toolchain` names the one that has its framework.

    TorchScript does not declare what it takes, which is learnt from the user's `inputs` and `shapes`.
    """
    if converted and model_format(converted) != "onnx":
        raise InputError(
            f"{converted.name} is not an ONNX file. Give the original as the model, and its export as converted."
        )
    kind = model_format(model)
    theirs = space.start(lambda: load_graph(converted, space.folder)) if converted else None
    program: Source | None = None
    if kind == "torchscript":
        program = Script(space, model, toolchain, inputs, shapes or {})
    elif kind != "onnx":
        program = (PaddleModel if kind == "paddle" else Program)(space, model, toolchain)
    chain = Chain(space, program.graph if program else load_graph(model, space.folder), program)
    chain.notes += program.notes if program else []
    if theirs and converted:
        _add_converted(chain, theirs.result(), converted.name)
        chain.bridge = link_export(space, program)[0] if program else None
        chain.links[0].merged = chain.bridge.merged if chain.bridge else set()
    elif program and export:
        link, chain.faults = link_export(space, program)
        chain.links += [link] if link else []
    if precision != "fp32" and chain.deployed:
        _add_lowered(chain, chain.deployed, precision)
    return chain


def link_export(space: Workspace, program: Source, optimize: bool = True) -> tuple[Link | None, list[Fault]]:
    export = program.export(optimize)
    nodes = {node.name: node for node in program.graph.nodes}
    faults = [
        Fault("error", "export", "unsupported", (nodes[name],) if name in nodes else (), reason)
        for name, reason in export.unsupported.items()
    ]
    try:
        if not export.path:
            raise InputError(export.failure)
        graph = load_graph(export.path, space.folder)
    except InputError as error:
        return None, faults or [Fault("error", "export", "crash", (), f"The export fails: {error}")]
    origins = {
        node: in_order(nodes[name] for name in export.origins.get(node.name, ()) if name in nodes)
        for node in graph.nodes
    }
    origins = {node: sources for node, sources in origins.items() if sources}
    outputs = {name: tensor for tensor, name in export.outputs}
    link = Link("export", program.graph, graph, export.inputs, outputs, export.tensors, origins, random=program.random)
    link.merged = set(program.graph.nodes).difference(*origins.values())
    return link, faults


def _add_converted(chain: Chain, graph: Graph, name: str) -> None:
    link = link_converted(chain.model, graph, name)
    link.random = chain.program.random if chain.program else set()
    chain.links.append(link)
    if link.rounded:
        chain.notes.append(f"{name} computes in half precision, so those ops were judged at that precision.")
    changes = [
        f"takes {theirs.describe()} for {ours.describe()}"
        for ours, theirs in zip(chain.model.inputs, chain.inputs, strict=True)
        if ours != theirs
    ]
    changes += [
        f"lacks the input {value.name}" for value in chain.model.inputs if value.name not in link.inputs.values()
    ]
    types = {output: (chain.model.dtype(twin), graph.dtype(output)) for output, twin in link.outputs.items()}
    chain.notes += [
        f"{name} gives {output} as {new}, not {old}."
        for output, (old, new) in types.items()
        if old and new and old != new
    ]
    if changes:
        chain.faults.append(
            Fault("warning", "convert", "shape", (), f"{name} {', and '.join(changes)}. It was checked as it is")
        )
    for output in chain.model.outputs:
        if output not in link.outputs.values():
            maker = chain.model.producer.get(output)
            chain.faults.append(
                Fault("error", "convert", "shape", (maker,) if maker else (), f"{name} lacks the output {output}")
            )


def _add_lowered(chain: Chain, graph: Graph, precision: Precision) -> None:
    if precision != "tf32" and has_halves(graph):
        chain.notes.append("The graph already computes in half precision, so it was not converted again.")
        return
    link, unable = lower(chain.space, graph, precision)
    if precision != "tf32" and not has_halves(link.derived):
        chain.notes.append(f"The graph has no float32 op that could be computed in {precision}.")
        chain.not_checked += [f"{precision}: no op of the model has such a form at its opset"] if unable else []
        return
    if unable:
        chain.notes.append(f"These ops stay in float32, since they have no {precision} form here: {', '.join(unable)}.")
    chain.links.append(link)
