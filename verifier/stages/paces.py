"""Reaches the ops that stay empty while the numbers that sizes grow with are mild, such as a distribution's tails."""

from collections.abc import Iterator

import numpy as np

from opblame.converters.process.tensors import Values
from opblame.verifier.blame.subject import Reach
from opblame.verifier.execution.runner import Runner, outputs_of
from opblame.verifier.graph.structure import Graph, Node
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.flow import Flow
from opblame.verifier.inputs.roles import infer_roles
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.results.report_builder import ReportBuilder
from opblame.verifier.schema.reasons import Reason
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.stages.branches import is_sound

BOLD = 8


def bolder_samples(conversions: Conversions, builder: ReportBuilder, base: Sample) -> Iterator[Sample]:
    """One number is large at a time. The others are zero, so that they don't multiply the sizes that it gives."""
    graph, space = conversions.model, conversions.space
    if not (graph.is_onnx and _empty(conversions, builder)) or any(value.wrappers for value in graph.inputs):
        return
    shapes = {name: array.shape for name, array in base.arrays.items()}
    roles = infer_roles(conversions.inputs, Flow(graph, space.folder), shapes)
    for name in (name for name, role in roles.items() if role.is_pace):
        like = base.arrays[name]
        for at, values in enumerate(BOLD * np.eye(like.size, dtype=like.dtype)):
            sample = Sample(
                f"{base.name}, {name}[{at}] large", "generated", base.arrays | {name: values.reshape(like.shape)}
            )
            feeds = space.store(sample.arrays)
            empty = _empty(conversions, builder).items()
            if any(_reaches(conversions, *each, feeds) for each in empty) and is_sound(conversions, feeds):
                yield sample


def _reaches(conversions: Conversions, graph: Graph, nodes: list[Node], feeds: Values) -> bool:
    """Only what lies before them is computed."""
    space, given = conversions.space, conversions.feeds(feeds)[graph]
    names = dict.fromkeys(name for node in nodes for name in (*node.inputs, *node.outputs) if name in graph.producer)
    runner = Runner(space, space.runtime(REFERENCES[0]), graph, wide=True, limited=True)
    values = outputs_of(runner.run_piece(graph.closure(names, ()), given))
    return bool(values) and not all(map(Reach(graph, given | values).gap, nodes))


def _empty(conversions: Conversions, builder: ReportBuilder) -> dict[Graph, list[Node]]:
    """The ops that are open for having had only empty tensors."""
    nodes = {
        about for stage in builder.stages for about, gap in stage.obligations.open.items() if gap.reason == Reason.EMPTY
    }
    graphs = [conversions.model, *(step.derived for step in conversions.steps)]
    return {graph: own for graph in graphs if (own := [node for node in graph.nodes if node in nodes])}
