"""Looks for a rewrite that cures a fault. One is offered only if the check passes with it."""

import time
from collections.abc import Callable, Sequence

from opblame.converters.process.runtime import Run
from opblame.verifier.blame.search import shrink
from opblame.verifier.execution.deployment import Deployment
from opblame.verifier.execution.runner import Runner
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Node, in_order, with_inner
from opblame.verifier.judging.references import References
from opblame.verifier.numerics.compare import relative_noise
from opblame.verifier.rewrites.lowering import Lower
from opblame.verifier.rewrites.optimiser import PASSES, DisablePasses, OptimiseLess
from opblame.verifier.rewrites.rewrite import Rewrite
from opblame.verifier.schema.reasons import Remedy

LEVELS = (OptimiseLess("ENABLE_EXTENDED"), OptimiseLess("ENABLE_BASIC"), OptimiseLess("DISABLE_ALL"))
PROMISING_NOISE = {"fp16": 0.02, "bf16": 0.1}
GROWTH_STEPS = 4
SHRINK_SECONDS = 30


def for_optimiser(cures: Callable[[Rewrite], bool], like: Remedy | None = None) -> Remedy | None:
    """`like` is that of a fault in the same ops. One pass that cures this too leaves nothing to search for."""
    if like and like.action == "disable_optimizers" and len(like.values) == 1 and cures(DisablePasses(like.values)):
        return like
    if cures(DisablePasses(tuple(PASSES))):
        return DisablePasses(tuple(shrink(PASSES, lambda names: cures(DisablePasses(tuple(names)))))).remedy
    return next((level.remedy for level in LEVELS if cures(level)), None)


def for_precision(
    source: References, lowering: Lower, blamed: Sequence[Node], cures: Callable[[Lower], bool]
) -> Remedy | None:
    """A small set of nodes to leave in float32. The outputs alone guide the search, as the full check is slow."""
    graph, values, space = source.graph, source.values, source.space
    precision = lowering.precision
    outputs = [name for name in graph.outputs if name in graph.producer and name in values]

    def keeping(nodes: Sequence[Node]) -> Lower:
        return Lower(precision, tuple(dict.fromkeys([*lowering.keep, *(node.path for node in nodes)])))

    def is_promising(nodes: Sequence[Node]) -> bool:
        lowered = keeping(nodes).apply(space, Deployment(graph)).graph
        outcome = Runner(space, source.runners[0].runtime, lowered, wide=True).run_untouched(source.feeds)
        return isinstance(outcome, Run) and all(
            name in outcome.outputs
            and outcome.outputs[name].shape == values[name].shape
            and relative_noise(values[name], outcome.outputs[name]) <= PROMISING_NOISE[precision]
            for name in outputs
        )

    # What follows a tensor that is too large must also stay, until the values are back in range.
    too_large = {name for name, tensor in values.items() if floats.exceeds(tensor.array(), floats.HALVES[precision])}
    kept = {*blamed, *(node for node in graph.nodes if not too_large.isdisjoint((*node.inputs, *node.outputs)))}
    for _ in range(GROWTH_STEPS):
        if is_promising(nodes := in_order(kept)):
            deadline = time.monotonic() + SHRINK_SECONDS
            inner = [node for node in with_inner(nodes) if not node.bodies]
            fewest = shrink(inner, lambda some: time.monotonic() < deadline and is_promising(some))  # noqa: B023
            return next((each.remedy for each in dict.fromkeys(map(keeping, (fewest, nodes))) if cures(each)), None)
        after = {other for node in kept for name in node.outputs for other in graph.consumers[name]}
        kept |= after | {graph.producer[name] for node in kept for name in node.inputs if name in graph.producer}
    return None
