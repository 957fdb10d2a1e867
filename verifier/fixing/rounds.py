"""One verification of a candidate, as the steps that mend it see it."""

from dataclasses import dataclass, replace
from functools import cached_property

from onnx import TypeProto, checker, defs, shape_inference

from opblame.converters.process.tensors import Values
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.fixing.files import opset_of
from opblame.verifier.graph.structure import Graph, Node
from opblame.verifier.inputs import Sample
from opblame.verifier.pipeline import Checked
from opblame.verifier.results.findings import Finding
from opblame.verifier.schema.reasons import Caveat
from opblame.verifier.schema.report import ONNX, Report
from opblame.verifier.sources.conversions import Conversions

MOST_SAMPLES = 3
"""On which a rewrite is tried. The next round checks it on all."""


@dataclass(frozen=True)
class Round:
    checked: Checked

    @property
    def report(self) -> Report:
        return self.checked.report

    @property
    def conversions(self) -> Conversions:
        return self.checked.verification.conversions

    @property
    def space(self) -> Workspace:
        return self.conversions.space

    @property
    def graph(self) -> Graph:
        """What the targets were given."""
        assert self.conversions.deployment
        return self.conversions.deployment.graph

    @cached_property
    def errors(self) -> list[tuple[str, Finding]]:
        """Each with its target. Unlike the report, this does not merge those that stand for one node of the model."""
        stages = self.checked.verification.builder.stages
        return [(stage.name, each) for stage in stages for each in stage.findings if each.severity == "error"]

    @property
    def conversion_errors(self) -> list[Finding]:
        return [finding for target, finding in self.errors if target == ONNX]

    def telling_probes(self, everywhere: bool) -> list[Sample]:
        """Those on which a converted file differs from the model or, with `everywhere`, on which anything is wrong.

        A lower precision is only meant for ordinary values, and an optimiser's own op is what a file was made for.
        """
        is_exact = not any(step.rounded or step.quantised for step in self.conversions.steps)
        names = {
            each.sample
            for stage in self.checked.verification.builder.stages
            for each in stage.findings
            if each.caveat == Caveat.PROBE and (is_exact or stage.name != ONNX)
            if everywhere or (stage.name == ONNX and all(node.is_standard for node in each.derived))
        }
        return [replace(sample, origin="given") for sample in self.checked.samples if sample.name in names]

    @cached_property
    def invalid(self) -> list[Node]:
        """The model's nodes that became ONNX which breaks the rules of its op. A lenient reference may run that."""
        if not self.conversions.deployment:
            return []
        broken = [node for node in self.graph.nodes if _is_invalid(self.graph, node)]
        return list(self.checked.verification.builder.own(broken))

    def samples_for(self, finding: Finding) -> list[Sample]:
        """The one that showed it, and then others."""
        return sorted(self.usable, key=lambda sample: sample.name != finding.sample)[:MOST_SAMPLES]

    @property
    def usable(self) -> list[Sample]:
        rejected = {row.name for row in self.report.samples if row.rejected}
        return [each for each in self.checked.samples if each.origin != "probe" and each.name not in rejected]

    def feeds(self, sample: Sample, graph: Graph) -> Values:
        return self.conversions.feeds(self.space.store(sample.arrays))[graph]


def _is_invalid(graph: Graph, node: Node) -> bool:
    if node.proto.domain or node.bodies or not defs.has(node.op) or not all(map(graph.dtype, node.inputs)):
        return False
    types = {name: graph.types[name] for name in node.inputs} | {"": TypeProto()}
    data = {name: each for name in node.inputs if (each := graph.weights.get(name)) and not each.external_data}
    try:
        shape_inference.infer_node_outputs(defs.get_schema(node.op, opset_of(graph.shell)), node.proto, types, data)
    except (shape_inference.InferenceError, checker.ValidationError, defs.SchemaError, ValueError):
        return True
    return False
