"""Looks for generated inputs that take the sides of branches that no sample has taken yet."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest

import numpy as np

from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Values
from opblame.verifier.blame.bodies import TRIPS
from opblame.verifier.execution.runner import Runner
from opblame.verifier.graph.declared import Declared
from opblame.verifier.graph.structure import Graph, Node, with_inner
from opblame.verifier.inputs.sample import Sample, fingerprint
from opblame.verifier.inputs.variants import Arrays, Variant, Variants
from opblame.verifier.inputs.wrapping import Wrapping
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.judging.visits import LOOPS, Visit, Visits
from opblame.verifier.numerics.compare import has_overflowed
from opblame.verifier.schema.options import Options
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.stages import screening

Side = tuple[Node, bool]

MOST_TRIES = 96
MOST_TRIES_IF_LARGE = 16
LARGE_WEIGHT_BYTES = 2**24
MOST_SAMPLES = 8
MOST_SECONDS = 60
"""The tries take a few seconds, unless they keep a loop from ending."""


def other_sides(
    conversions: Conversions, samples: Sequence[Sample], wrapping: Wrapping, options: Options, unsound: list[Sample]
) -> list[Sample]:
    """Each takes a side that none of the `samples` does, and gives finite outputs.

    `unsound` gets the first that was tried for each side which only such samples took.
    """
    branches = _Branches.of(conversions)
    base = next(filter(None, map(wrapping.unwrapped, samples)), None)
    if not (branches.untaken and base):
        return []
    every, deadline = len(branches.untaken), time.monotonic() + MOST_SECONDS
    for sample in samples:
        branches.untaken -= branches.taken(conversions.space.store(sample.arrays))
    if len(branches.untaken) == every:  # The reference does not get as far as a branch.
        return []
    variants = Variants(conversions.inputs, wrapping.flow, np.random.default_rng([options.seed, 2**17]))
    is_large = any(graph.weight_bytes > LARGE_WEIGHT_BYTES for graph in branches.graphs)
    tries = MOST_TRIES_IF_LARGE if is_large else MOST_TRIES
    # What takes a new side is varied first, since the branches inside it have been reached by nothing else.
    found, seen = list[Sample](), {fingerprint(base.arrays)}
    dropped: dict[Side, Sample] = {}
    pending = [(base, branches.worth_trying(variants, base.arrays, resize=not options.shapes))]
    while pending and tries and branches.untaken and len(found) < MOST_SAMPLES and time.monotonic() < deadline:
        base, untried = pending.pop()
        if not (variant := next(untried, None)):
            continue
        pending.insert(0, (base, untried))
        sample = Sample(f"{base.name}, {variant[0]}", "generated", base.arrays | variant[1])
        if (mark := fingerprint(sample.arrays)) in seen:
            continue
        seen.add(mark)
        tries -= 1
        values = conversions.space.store(wrapping.wrap(sample.arrays))
        if (sides := branches.taken(values) & branches.untaken) and is_sound(conversions, values):
            branches.untaken -= sides
            found.append(wrapping.wrapped(sample))
            pending.append((sample, branches.worth_trying(variants, sample.arrays, resize=not options.shapes)))
        dropped = dict.fromkeys(sides, wrapping.wrapped(sample)) | dropped
    unsound += {sample.name: sample for side, sample in dropped.items() if side in branches.untaken}.values()
    return found


def is_sound(conversions: Conversions, feeds: Values) -> bool:
    outputs = screening.reference_outputs(conversions, feeds)
    return not isinstance(outputs, str) and not any(
        has_overflowed(outputs[name]) for name in conversions.model.outputs if name in outputs
    )


@dataclass
class _Branches:
    conversions: Conversions
    graphs: list[Graph]
    """Those that have a branch which depends on the inputs."""
    untaken: set[Side]
    by_size: set[Node]
    """The branches that only sizes decide."""

    @classmethod
    def of(cls, conversions: Conversions) -> "_Branches":
        """A program's export tells which of its branches are real, and is far cheaper to ask."""
        model, steps = conversions.model, [] if conversions.has_holes else conversions.steps
        asks_model = model.is_onnx or not steps or any(step.branching for step in steps)
        graphs = [*([model] if asks_model else []), *(step.derived for step in steps if step.stage != "precision")]
        choices = {graph: dict(_choices(graph)) for graph in graphs}
        nodes = {node: by_size for found in choices.values() for node, by_size in found.items()}
        sides = {(node, side) for node in nodes for side in (True, False)}
        return cls(conversions, [graph for graph in graphs if choices[graph]], sides, set(filter(nodes.get, nodes)))

    def taken(self, values: Values) -> set[Side]:
        """At least those that were untaken."""
        sides: set[Side] = set()
        program = self.conversions.program
        for graph in self.graphs:
            if graph.is_onnx:
                self._walk(graph, self.conversions.feeds(values)[graph], (), sides)
            elif program and not isinstance(traced := program.trace(values), str):
                sides |= set(_sides(graph.nodes, traced))
        return sides

    def worth_trying(self, variants: Variants, base: Arrays, resize: bool) -> Iterator[Variant]:
        nodes = {node for node, _ in self.untaken}
        marks = variants.marks({node.condition for node in nodes})
        names = {name for node in nodes - self.by_size for name in self._deciding(node)}
        values, sizes = variants.of_values(base, names, marks), variants.of_sizes(base, marks) if resize else iter(())
        both = chain(*zip_longest(values, sizes)) if nodes & self.by_size else chain(values, sizes)
        return filter(None, both)

    def _deciding(self, node: Node) -> Sequence[str]:
        """The model's inputs that a branch may depend on."""
        model, outer = self.conversions.model, [*node.holders, node][0]
        if outer not in model.live:
            return [value.name for value in model.inputs]
        names = outer.inputs if node.body else [node.condition]
        return [*names, *model.closure(names, ()).inputs]

    def _walk(self, graph: Graph, feeds: Values, also: Sequence[str], sides: set[Side]) -> Values:
        """Computes only what decides the untaken sides, and the tensors named in `also`."""
        space, wanted = self.conversions.space, {node for node, _ in self.untaken}
        nodes = [node for node in graph.nodes if node in wanted]
        holders = [
            node for node in graph.nodes if any(each in wanted for each in with_inner([node]) if each is not node)
        ]
        names = {*also, *(node.condition for node in nodes), *(name for node in holders for name in node.inputs)}
        values = feeds
        if computed := sorted(names & graph.producer.keys()):
            runner = Runner(space, space.runtime(REFERENCES[0]), graph, wide=True)
            if not isinstance(outcome := runner.run_piece(graph.closure(computed, ()), feeds), Run):
                if also:  # A branch that fails is taken all the same.
                    self._walk(graph, feeds, (), sides)
                return {}
            values = feeds | outcome.outputs
        sides.update(_sides(nodes, values))
        for node in holders:
            Visits(space, node, values, TRIPS).workload().run(partial(self._visit, sides))
        return values

    def _visit(self, sides: set[Side], visit: Visit) -> Values | None:
        if not visit.taken or visit.feeds is None:
            return None
        repeats = visit.body.holder.op in LOOPS
        return self._walk(visit.body, visit.feeds, visit.body.outputs if repeats else (), sides)


def _choices(graph: Graph) -> Iterator[tuple[Node, bool]]:
    """The nodes at any depth whose branch depends on the inputs, and whether only on their sizes."""
    nodes = [node for node in graph.nodes if (node.condition or node.bodies) and node in graph.live]
    fixed = Declared(graph).fixed if any(node.condition for node in nodes) else set()
    for node in nodes:
        if node.condition and node.condition not in fixed:
            yield node, node.condition in graph.static
        for body in node.bodies:
            yield from _choices(body)


def _sides(nodes: Sequence[Node], values: Values) -> Iterator[Side]:
    return ((node, bool(values[node.condition].array().all())) for node in nodes if node.condition in values)
