"""Blames ops at sizes that a module's program does not take, by exporting the module again at those sizes."""

import uuid
from dataclasses import replace

from opblame.verifier.blame.baked import SIZES_AT
from opblame.verifier.graph.structure import Graph, Node, in_order, with_inner
from opblame.verifier.inputs import Sample
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.report_builder import ReportBuilder
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options
from opblame.verifier.sources.conversion import Conversion
from opblame.verifier.sources.conversions import Conversions, make_conversions
from opblame.verifier.stages.conversions import ConversionStages
from opblame.verifier.stages.eager import Module
from opblame.verifier.stages.tracker import Tracker


def errors_at(
    sample: Sample, module: Module, conversions: Conversions, step: Conversion, options: Options
) -> list[Finding] | None:
    """Those of the ONNX graph that `step` made, on the nodes of this run. None if it could not be judged."""
    space = conversions.space
    path = space.folder / f"{uuid.uuid4().hex}.pt2"
    if not module.export([sample.arrays[value.name] for value in conversions.model.inputs], path):
        return None
    try:
        again = make_conversions(space, path, step.derived.path, "fp32", toolchain=options.source_toolchain)
    except InputError:
        return None
    assert again.program
    if isinstance(values := again.program.trace(space.store(sample.arrays)), str):
        return None
    bridge = again.bridge
    stages = ConversionStages(again, ReportBuilder(again.model), options, None, Tracker(space.stop))
    stages.check(replace(sample, origin="generated"), values, again.feeds(values), {})
    results = stages.pairs[0].results
    if errors := results.known(probe=False):
        return [_carried_over(_without_bystanders(finding, bridge), step) for finding in errors]
    return None if results.obligations.obstacles or results.obligations.open else []


def _without_bystanders(finding: Finding, bridge: Conversion | None) -> Finding:
    """A slice of a whole axis leaves no node in a program, so the op after it would be blamed for the file's Slice."""
    became = (
        {node.op for node, origins in bridge.origins.items() if set(origins) & set(finding.nodes)} if bridge else ()
    )
    holders = tuple(node for node in finding.derived if node.op in SIZES_AT)
    others = {node.op for node in finding.derived if node not in holders}
    if not (finding.kind == "shape" and holders and became and others.issuperset(became)):
        return finding
    return replace(finding, nodes=(), derived=holders)


def _carried_over(finding: Finding, step: Conversion) -> Finding:
    """An op of another Python branch is not in the first program, so what stands in its place is named."""
    paths = {node.path for node in finding.derived}
    derived = in_order(node for node in with_inner(step.derived.nodes) if node.path in paths)
    twins = [twin for node in finding.nodes if (twin := _twin(node, step.source))]
    nodes = in_order(twins) if len(twins) == len(finding.nodes) else derived
    return replace(finding, stage=step.stage, nodes=nodes, derived=derived, among=(), eager=None)


def _twin(node: Node, program: Graph) -> Node | None:
    """Names are only counted, so they tell apart no more than the ops of one line."""
    alike = [
        each for each in program.nodes if (each.op, each.module, each.source) == (node.op, node.module, node.source)
    ]
    return alike[0] if len(alike) == 1 else next((each for each in alike if each.name == node.name), None)
