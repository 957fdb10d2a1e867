"""Tells from the outputs alone whether a probe needs the full check, which on a large model takes far longer."""

from collections.abc import Mapping, Sequence

from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Values
from opblame.verifier.execution.runner import Runner
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Graph
from opblame.verifier.numerics.compare import relative_noise
from opblame.verifier.sources.conversions import Chain

NOISE = 1e-4
HALF_NOISE_ULPS = 20


def rejection(chain: Chain, feeds: Values) -> str:
    """Why the reference will not take these inputs; empty if it does."""
    outputs = reference_outputs(chain, feeds)
    return outputs if isinstance(outputs, str) else ""


def reference_outputs(chain: Chain, feeds: Values) -> Values | str:
    if chain.program:
        return chain.program.trace(feeds, outputs_only=True)
    outcome = _run(chain, chain.model, feeds)
    if isinstance(outcome, Failure):
        return outcome.message if outcome.phase != "build" else {}
    return outcome.outputs


def all_agree(
    chain: Chain, feeds: Mapping[Graph, Values], reference: Values, targets: Sequence[Outcome], has_witness: bool
) -> bool:
    """Without a witness, all that have answered are ONNX Runtime, so onnx.reference is asked too."""
    outputs = {chain.model: reference}
    for link in chain.links:
        if not isinstance(outcome := _run(chain, link.derived, feeds[link.derived]), Run):
            return False
        outputs[link.derived] = outcome.outputs
        if not link.quantised and not _close(link.derived, outputs[link.source], outcome.outputs, link.outputs):
            return False
    if not (graph := chain.deployed):
        return True
    others = list(targets) if has_witness else [*targets, _run(chain, graph, feeds[graph], "onnx-reference")]
    same = {name: name for name in graph.outputs}
    return all(isinstance(other, Run) and _close(graph, outputs[graph], other.outputs, same) for other in others)


def _run(chain: Chain, graph: Graph, feeds: Values, runtime: str = "onnxruntime-plain") -> Outcome:
    return Runner(chain.space, chain.space.runtime(runtime), graph, wide=True).run_untouched(feeds)


def _close(graph: Graph, expected: Values, actual: Values, names: Mapping[str, str]) -> bool:
    halves = {dtype for name in graph.types if (dtype := graph.dtype(name)) and floats.is_half(dtype)}
    limit = max((HALF_NOISE_ULPS * floats.eps(dtype) for dtype in halves), default=NOISE)
    pairs = [(expected.get(old), actual.get(new)) for new, old in names.items()]
    return all(want and got and want.shape == got.shape and relative_noise(want, got) <= limit for want, got in pairs)
