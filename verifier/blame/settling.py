"""Cuts a derived graph into regions, and asks further references about those that fail."""

from collections.abc import Mapping

from opblame.converters.process.runtime import Failure, Run
from opblame.converters.process.tensors import Values
from opblame.verifier.blame import realigning
from opblame.verifier.blame.matching import Skeleton
from opblame.verifier.blame.regions import Regions
from opblame.verifier.execution.runner import has_all
from opblame.verifier.graph.structure import Piece, with_inner
from opblame.verifier.judging.references import REFERENCES, References
from opblame.verifier.numerics.compare import is_identical
from opblame.verifier.sources.conversion import Conversion


def settle_regions(
    conversion: Conversion,
    skeletons: tuple[Skeleton, Skeleton],
    source: References | Values,
    references: References,
    hints: Mapping[str, str],
) -> Regions:
    """Cut the derived graph. Where a region fails, no single reference is trusted on either side of it.

    A `source` that is only values comes from a framework, whose word is final.
    """
    while True:
        values = source.values if isinstance(source, References) else source
        regions = Regions(conversion, skeletons, values, references, hints)
        regions.settle(*((realigning.FIRST, realigning.LAST) if regions.matcher.lookalikes else ()))
        failing = regions.failing()
        suspects = [node for piece in failing for node in regions.source_nodes(piece)]
        if not (isinstance(source, References) and suspects and source.audit(suspects)):
            break
    backed = {piece: backer for piece in failing if (backer := _backer(regions, piece, source))}
    for piece, (name, run) in backed.items():
        regions.overrule(piece, name, run)
    references.overrule({node: name for piece, (name, _) in backed.items() for node in piece.nodes})
    if isinstance(source, References) and conversion.stage == "convert" and not references.probe:
        _vouch(regions, source)
    return regions


def _vouch(regions: Regions, source: References) -> None:
    """An optimiser's own op, which only its runtime knows, has a second opinion in the source that it agrees with."""
    references = regions.references
    private = {
        node: piece
        for piece in regions.pieces
        for node in piece.nodes
        if not all(each.is_standard for each in with_inner([node]))
    }
    units = [unit for unit in references.units if unit.nodes[-1] in private]
    references.consult(units)
    lone = [unit.nodes[-1] for unit in units if not any(references.answer(unit, name) for name in REFERENCES[1:])]
    twins = {node: set(regions.source_nodes(private[node])) for node in lone if _is_right(regions, private[node])}
    nodes = {twin for each in twins.values() for twin in each}
    source.consult(units := [unit for unit in source.units if unit.nodes[-1] in nodes])
    backed = {u.nodes[-1] for u in units if any(source.answer(u, name) is source.values for name in REFERENCES[1:])}
    references.vouched |= {node for node in twins if twins[node] <= backed}


def _is_right(regions: Regions, piece: Piece) -> bool:
    """In every element, and to the usual tolerance."""
    run = regions.outcomes[piece]
    is_exact = isinstance(run, Run) and not (regions.is_quantised(piece) or regions.align(piece, run.outputs)[1])
    return is_exact and regions.difference(piece).agrees


def _backer(regions: Regions, piece: Piece, source: References | Values) -> tuple[str, Run] | None:
    """A reference that gets from the piece what the source gives, unless more get something else."""
    if not piece.nodes or isinstance(own := regions.outcomes[piece], Failure):
        return None
    for runner in regions.references.runners:
        name = runner.runtime.spec.name
        if name != regions.by[piece] and has_all(run := runner.run_piece(piece, regions.feeds), piece):
            is_same = has_all(own, piece) and all(is_identical(own.outputs[n], run.outputs[n]) for n in piece.outputs)
            if is_same or not regions.compare(piece, run.outputs).agrees:
                return None
            # A reference that ignores an attribute also passes a conversion that has that attribute wrong.
            is_sound = not isinstance(source, References) or _confirms_source(regions, piece, source, name)
            return (name, run) if is_sound else None
    return None


def _confirms_source(regions: Regions, piece: Piece, source: References, reference: str) -> bool:
    nodes = set(regions.source_nodes(piece))
    units = [unit for unit in source.units if unit.nodes[-1] in nodes]
    source.consult(units)
    ours, theirs = ({node.op for node in side} for side in (piece.nodes, nodes))
    return ours != theirs and all(source.answer(unit, reference) is source.values for unit in units)
