"""Ranks a conversion's ops by the noise that each alone leaves in an output. Their own noise does not tell that."""

from collections import ChainMap
from dataclasses import replace

from opblame.converters.process.runtime import Run
from opblame.verifier.blame.culprits import principals
from opblame.verifier.blame.regions import Regions
from opblame.verifier.blame.search import Budget
from opblame.verifier.execution.runner import has_all
from opblame.verifier.graph.structure import Node, Piece
from opblame.verifier.numerics.compare import relative_noise
from opblame.verifier.numerics.fidelity import decibels

CANDIDATES = 32


def costliest(regions: Regions, output: str, budget: Budget) -> list[tuple[float, tuple[Node, ...]]]:
    """Each with the output's ratio of signal to noise, if the rest were the source's. The worst comes first."""
    source = regions.conversion.source
    if not source.is_onnx or output not in regions.source:
        return []
    ancestors = set(source.closure([output], ()).nodes)
    own = {piece: _own_noise(regions, piece) for piece in regions.pieces}
    noisy = [piece for piece in own if own[piece] and not ancestors.isdisjoint(regions.source_nodes(piece))]
    costs = []
    for piece in sorted(noisy, key=lambda each: -own[each])[:CANDIDATES]:
        if not budget.spent:
            with budget.spending():
                if noise := _left_in(regions, piece, output):
                    costs.append((decibels(noise), principals(regions, piece, regions.source_nodes(piece))))
    return sorted(costs, key=lambda each: each[0])


def _own_noise(regions: Regions, piece: Piece) -> float:
    outcome = regions.outcomes[piece]
    if not has_all(outcome, piece) or not regions.matcher.arrangements.keys().isdisjoint(piece.outputs):
        return 0
    pairs = [(regions.expected[name], outcome.outputs[name]) for name in piece.outputs]
    return max(relative_noise(*pair) for pair in pairs) if all(a.structure == b.structure for a, b in pairs) else 0


def _left_in(regions: Regions, piece: Piece, output: str) -> float:
    source, values, outcome = regions.conversion.source, regions.source, regions.outcomes[piece]
    assert isinstance(outcome, Run)
    twins = {regions.anchors[name]: outcome.outputs[name] for name in piece.outputs}
    results = {name: regions.space.retype(tensor, values[name].dtype) for name, tensor in twins.items()}
    if output not in results:
        behind = source.tainted(reader for name in results for reader in source.consumers[name])
        rest = source.closure([output], values.keys() - behind)
        runner = replace(regions.references.runners[0], graph=source)
        if not has_all(run := runner.run_piece(rest, ChainMap(results, values)), rest):
            return 0
        results = run.outputs
    return relative_noise(values[output], results[output]) if results[output].shape == values[output].shape else 1
