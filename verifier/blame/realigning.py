"""Second thoughts on the anchors around a region that fails, for a graph that an optimiser has rebuilt.

None of this can hide a fault: wherever the anchors are, and however arranged, every region must still agree. It
decides whether a healthy graph passes, and which region a fault falls in. Each step says whether it changed anything.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence

from opblame.converters.process.runtime import Outcome, Run
from opblame.converters.process.tensors import Tensor
from opblame.verifier.blame.joining import Joiner
from opblame.verifier.blame.lookalikes import Candidate, is_plain
from opblame.verifier.blame.regions import Regions
from opblame.verifier.execution.runner import has_all
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Node, Piece
from opblame.verifier.numerics.compare import relative_noise

REACH = 8
"""How many regions apart a change and the one that makes up for it may be."""
FIRST_TENSORS = 5
CANDIDATES = 3
WITNESSES = 8
KEEPS_PLACES = ("Softmax", "LogSoftmax", "CumSum", "Dropout", "RandomNormalLike", "RandomUniformLike", "Bernoulli")


def carry_arrangements(regions: Regions) -> bool:
    """Where values can't tell, as at a fault or a random draw: an op that moves nothing keeps its operand's layout."""
    matcher, carried = regions.matcher, False
    ways, source = matcher.arrangements, regions.source
    for piece in regions.pieces:
        given = [name for name in piece.inputs if name in ways]
        # Two draws from one seed are equal in whichever layout their readers take them.
        sure = regions.ends if any(node.may_draw for node in piece.nodes) else matcher.proven
        guessed = [name for name in piece.outputs if not (name in sure or name in matcher.tried or name in ways)]
        if given and guessed and all(map(_moves_nothing, (*piece.nodes, *regions.source_nodes(piece)))):
            for name in guessed:
                twin = regions.anchors[name]
                if like := next((n for n in given if source[regions.anchors[n]].shape == source[twin].shape), None):
                    regions.move(name, twin, ways[like], proven=False)
                    carried = True
    return carried


def _moves_nothing(node: Node) -> bool:
    return node.op in ops.ELEMENTWISE or node.op in KEEPS_PLACES


def move_guesses(regions: Regions) -> bool:
    """On right inputs, a guessed anchor's region may turn out to give another tensor, or another arrangement."""
    matcher, moved = regions.matcher, False
    for piece in regions.failing():
        # While its inputs were in the wrong shape, a tensor may have been proven in one that it never has.
        sure = regions.ends if regions.difference(piece).kind == "shape" else matcher.proven
        for name in piece.outputs if has_all(outcome := regions.outcomes[piece], piece) else ():
            assert isinstance(outcome, Run)
            if name not in sure and name not in matcher.tried:
                found = matcher.rearranged(name, outcome.outputs[name], regions.anchors[name], anywhere=True)
                if found and (found.twin, found.arrangement) != (regions.anchors[name], matcher.arrangements.get(name)):
                    regions.move(name, found.twin, found.arrangement, proven=not is_plain(outcome.outputs[name]))
                    moved = True
    return moved


def undo_arrangements(regions: Regions) -> bool:
    """A wrong Transpose also gives the right values in another arrangement, but then its readers don't expect that.

    So a stretch of rearranged tensors is put back as the source has them, unless more regions fail that way.
    """
    arrangements, undone = regions.matcher.arrangements, False
    inner = {name for name, way in arrangements.items() if not way.rows} - regions.ends
    failing = set(regions.failing())
    for piece in regions.failing():
        if inner.isdisjoint(piece.inputs):
            continue
        names, pieces = _stretch(regions, piece, inner)
        inner -= names
        plain = {name: regions.source[regions.anchors[name]] for name in names}
        feeds = ChainMap({n: regions.space.retype(t, regions.fed[n].dtype) for n, t in plain.items()}, regions.fed)
        wanted, now = ChainMap(plain, regions.expected), [each for each in pieces if each in failing]
        if _failures(regions, now, feeds, wanted) < len(now) and _failures(regions, pieces, feeds, wanted) <= len(now):
            for name in names:
                regions.move(name, regions.anchors[name], None, proven=False)
            regions.matcher.tried |= names
            undone = True
    return undone


def join_compensations(regions: Regions) -> bool:
    """An optimiser may change a tensor and make up for it further on, as when it moves a factor past some ops."""
    failing, joiner = regions.failing(), Joiner(regions.conversion.derived, regions.pieces)
    trials, places = [], {piece: place for place, piece in enumerate(failing)}
    for piece in failing:
        before = _reached(piece, joiner.before, regions)
        firsts = sorted(before & places.keys(), key=places.__getitem__)
        for chosen in [firsts, *([each] for each in firsts if len(firsts) > 1)] if firsts else ():
            between = {*chosen, *(p for each in chosen for p in _reached(each, joiner.after, regions) & before)}
            names = {name for each in between for name in each.outputs}
            trials.append((names, regions.joined(piece, names)))
    regions.run([joined for _, joined in trials])
    wrong = {name for names, joined in trials if regions.difference(joined).agrees for name in names}
    for name in wrong:
        regions.matcher.drop(name)
    return bool(wrong)


def get_past_faults(regions: Regions) -> bool:
    """Behind a fault no values match, and a rebuilt graph has no names or structure to go by.

    But a tensor stands for one of the source if, given that one's values, the nodes behind it match again.
    """
    moved = False
    for piece in regions.failing():
        for name in _first_tensors(regions, piece):
            regions.matcher.tried.add(name)
            witnesses = _witnesses(regions, piece, name)
            scored = [(_matches(regions, name, each, witnesses), each) for each in _candidates(regions, piece, name)]
            count, best = max(scored, key=lambda pair: pair[0], default=(0, None))
            if count and best:
                regions.move(name, best.twin, best.arrangement)
                moved = True
                break
    return moved


FIRST = (carry_arrangements, move_guesses, undo_arrangements)
LAST = (join_compensations, get_past_faults)


def _stretch(regions: Regions, start: Piece, rearranged: set[str]) -> tuple[set[str], list[Piece]]:
    """The rearranged tensors that hang together with a region's, and the regions that make or read them."""
    touching: dict[str, list[Piece]] = {}
    for piece in regions.pieces:
        for name in rearranged.intersection((*piece.inputs, *piece.outputs)):
            touching.setdefault(name, []).append(piece)
    names: set[str] = set()
    pieces = [start]
    for piece in pieces:
        for name in rearranged.intersection((*piece.inputs, *piece.outputs)) - names:
            names.add(name)
            pieces += [each for each in touching[name] if each not in pieces]
    return names, pieces


def _failures(
    regions: Regions, pieces: Sequence[Piece], fed: Mapping[str, Tensor], wanted: Mapping[str, Tensor]
) -> int:
    outcomes = regions.references.runners[0].run_pieces(pieces, ChainMap(dict(fed), dict(regions.feeds)))
    return sum(not comes_close(regions, piece, outcome, wanted) for piece, outcome in outcomes)


def comes_close(regions: Regions, piece: Piece, outcome: Outcome, wanted: Mapping[str, Tensor]) -> bool:
    return has_all(outcome, piece) and all(is_close(regions, wanted[n], outcome.outputs[n]) for n in piece.outputs)


def is_close(regions: Regions, expected: Tensor, actual: Tensor) -> bool:
    """Enough to tell which tensor it is, not whether it is right."""
    kinds = [(floats.is_float(each.dtype), each.dtype.kind == "U", each.structure) for each in (expected, actual)]
    return kinds[0] == kinds[1] and relative_noise(expected, actual) <= regions.conversion.closeness


def _reached(start: Piece, step: Callable[[Piece], list[Piece]], regions: Regions) -> set[Piece]:
    """The regions near it whose anchors, like all on the way, are only guessed."""
    found: set[Piece] = set()
    edge = {start}
    for _ in range(REACH):
        edge = {near for each in edge for near in step(each) if regions.matcher.proven.isdisjoint(near.outputs)} - found
        found |= edge
    return found


def _computes(regions: Regions, node: Node) -> bool:
    return node.op not in ops.RESHAPING and not regions.conversion.derived.static.issuperset(node.outputs)


def _first_tensors(regions: Regions, piece: Piece) -> list[str]:
    makers = [node for node in piece.nodes if _computes(regions, node)][:-1]
    names = [name for node in makers for name in node.outputs if name in regions.feeds and name not in regions.anchors]
    values = [name for name in names if floats.is_float(regions.feeds[name].dtype)][:FIRST_TENSORS]
    return [name for name in values if name not in regions.matcher.tried]


def _candidates(regions: Regions, piece: Piece, name: str) -> list[Candidate]:
    """Those with the nearest values, and as a fault may leave no likeness, the first that the source computes."""
    assert regions.matcher.lookalikes
    taken = set(regions.anchors.values())
    twins = [n for node in regions.source_nodes(piece) for n in node.outputs if n in regions.source and n not in taken]
    ranked = regions.matcher.lookalikes.ranked(name, regions.feeds[name], twins)
    place = {twin: at for at, twin in enumerate(twins)}
    first = sorted(ranked, key=lambda each: place[each.twin])
    return list(dict.fromkeys([*ranked[:CANDIDATES], *first[: 2 * CANDIDATES]]))


def _witnesses(regions: Regions, piece: Piece, name: str) -> Piece:
    graph = regions.conversion.derived
    behind = {*graph.consumers[name], *graph.descendants(graph.consumers[name])}
    nodes = [node for node in piece.nodes if node in behind and _computes(regions, node)][:WITNESSES]
    outputs = [each for node in nodes for each in node.outputs if graph.is_tensor(each)]
    return graph.closure(outputs, {*regions.anchors, name})


def _matches(regions: Regions, name: str, candidate: Candidate, witnesses: Piece) -> int:
    assert regions.matcher.lookalikes
    fed = regions.space.retype(regions.matcher.lookalikes.arranged(candidate), regions.feeds[name].dtype)
    if not witnesses.outputs:
        return 0
    outcome = regions.references.runners[0].run_piece(witnesses, ChainMap({name: fed}, dict(regions.feeds)))
    twins = _twins(regions, outcome.outputs) if isinstance(outcome, Run) else ()
    return len(set(twins) - {candidate.twin})


def _twins(regions: Regions, values: Mapping[str, Tensor]) -> Iterator[str]:
    for name, value in values.items():
        if name in regions.expected:
            yield from [regions.anchors[name]] if is_close(regions, regions.expected[name], value) else []
        elif found := regions.matcher.rearranged(name, value, "", anywhere=True):
            yield found.twin
