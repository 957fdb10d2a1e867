"""Tells from the outputs alone whether a probe needs the full check, which on a large model takes far longer."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial

from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.execution.runner import Runner, loops_in
from opblame.verifier.graph import floats, limits
from opblame.verifier.graph.structure import DType, Graph
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.numerics.compare import has_overflowed, relative_noise
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.stages.interface import outputs_across

NOISE = 1e-4
HALF_NOISE_ULPS = 20
MOST_ENDLESS = 2


def rejection(conversions: Conversions, feeds: Values) -> str:
    """Why the reference will not take these inputs; empty if it does."""
    outputs = reference_outputs(conversions, feeds, generated=True)
    return outputs if isinstance(outputs, str) else ""


def reference_outputs(conversions: Conversions, feeds: Values, generated: bool = False) -> Values | str:
    if conversions.program:
        return conversions.program.trace(feeds, outputs_only=True)
    outcome = _run(conversions, conversions.model, feeds)
    if isinstance(outcome, Failure):
        if outcome.phase == "hang" and outcome.built and generated:
            _count_endless(conversions)
        return outcome.message if outcome.phase != "build" else {}
    return outcome.outputs


def _count_endless(conversions: Conversions) -> None:
    """Each such sample is waited out, so the search for one that the model accepts must end early."""
    conversions.space.endless_samples += 1
    if conversions.space.endless_samples >= MOST_ENDLESS and (loops := loops_in(conversions.model.nodes)):
        raise limits.endless(loops)


def all_agree(
    conversions: Conversions,
    feeds: Mapping[Graph, Values],
    reference: Values,
    targets: Sequence[Outcome],
    has_witness: bool,
    unsteady: Callable[[Graph], Container[str]],
) -> bool:
    """Without a witness, all that have answered are ONNX Runtime, so onnx.reference is asked too.

    Of the outputs that `unsteady` names for a graph, only a NaN or an infinity counts.
    """
    outputs, agree = {conversions.model: reference}, partial(_agree, unsteady=unsteady)
    for conversion in conversions.steps:
        if not isinstance(outcome := _run(conversions, conversion.derived, feeds[conversion.derived]), Run):
            return False
        outputs[conversion.derived] = outcome.outputs
        expected = outputs_across(conversions.space, conversion, outputs[conversion.source], outcome.outputs)
        sides = conversion.source, conversion.derived
        if not conversion.quantised and not agree(*sides, expected, outcome.outputs, conversion.outputs):
            return False
    if not conversions.deployment:
        return True
    graph = conversions.deployment.graph
    others = list(targets) if has_witness else [*targets, _run(conversions, graph, feeds[graph], REFERENCES[1])]
    same = {name: name for name in graph.outputs}
    return all(isinstance(other, Run) and agree(graph, graph, outputs[graph], other.outputs, same) for other in others)


def _agree(
    source: Graph,
    graph: Graph,
    expected: Values,
    actual: Values,
    names: Mapping[str, str],
    unsteady: Callable[[Graph], Container[str]],
) -> bool:
    spared = unsteady(source)
    fixed = {new: old for new, old in names.items() if old not in spared}
    return close(graph, expected, actual, fixed) and all(
        _is_as_finite(expected.get(old), actual.get(new)) for new, old in names.items() if old in spared
    )


def _is_as_finite(expected: Tensor | None, actual: Tensor | None) -> bool:
    if not (expected and actual) or len(expected.shape) != len(actual.shape):
        return False
    return has_overflowed(expected) == has_overflowed(actual)


def _run(conversions: Conversions, graph: Graph, feeds: Values, runtime: str = REFERENCES[0]) -> Outcome:
    space = conversions.space
    return Runner(space, space.runtime(runtime), graph, wide=True, limited=True).run_untouched(feeds)


def close(graph: Graph, expected: Values, actual: Values, names: Mapping[str, str]) -> bool:
    types = {dtype for dtype in map(graph.dtype, graph.types) if dtype}
    pairs = [(expected.get(old), actual.get(new)) for new, old in names.items()]
    return all(want and got and is_close(want, got, types) for want, got in pairs)


def is_close(expected: Tensor, actual: Tensor, types: Iterable[DType]) -> bool:
    """`types` are those that it was computed in."""
    limit = max((HALF_NOISE_ULPS * floats.eps(dtype) for dtype in types if floats.is_half(dtype)), default=NOISE)
    return expected.structure == actual.structure and relative_noise(expected, actual) <= limit
