"""Finds the changes to a converted file's interface that only values show: swaps, and layouts that shapes leave open.

It judges by the regions that read an input or make an output. Those run on right inputs, so a fault elsewhere in the
file does not mislead it.
"""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Tensor
from opblame.verifier.blame.lookalikes import arrange, is_plain
from opblame.verifier.blame.realigning import comes_close, is_close
from opblame.verifier.blame.regions import Regions
from opblame.verifier.graph.structure import Graph, Piece
from opblame.verifier.numerics.arrangements import Arrangement, channel_moves
from opblame.verifier.sources.conversion import Conversion
from opblame.verifier.sources.interface import fitting_orders

PARTNERS = 6
"""How many other inputs each is tried in the place of."""
FUTILE_TRIALS = 48


def rewire(regions: Regions) -> bool:
    """Mend how the conversion pairs and arranges its inputs and outputs. True if anything changed."""
    return bool(regions.failing()) and (
        _swap_inputs(regions) or _turn_inputs(regions) or _swap_outputs(regions) or _turn_outputs(regions)
    )


def _readers(regions: Regions) -> dict[str, list[Piece]]:
    """Of the inputs whose values no region takes well, the earliest read first."""
    derived, failing = regions.conversion.derived, set(regions.failing())
    readers: dict[str, list[Piece]] = {}
    for piece in regions.pieces:
        for name in regions.conversion.inputs.keys() & set(piece.inputs):
            if not derived.static.issuperset(piece.outputs):
                readers.setdefault(name, []).append(piece)
    return {name: readers[name] for name in sorted(readers, key=lambda name: (readers[name][0].nodes[-1].index, name))
            if failing.issuperset(readers[name])}  # fmt: skip


def _cures(regions: Regions, pieces: Sequence[Piece], given: Mapping[str, Tensor]) -> bool:
    fed = {name: regions.space.retype(tensor, regions.fed[name].dtype) for name, tensor in given.items()}
    outcomes = regions.references.runners[0].run_pieces(list(dict.fromkeys(pieces)), ChainMap(fed, dict(regions.feeds)))
    return any(comes_close(regions, piece, outcome, regions.expected) for piece, outcome in outcomes)


def _swap_inputs(regions: Regions) -> bool:
    conversion, readers, expected = regions.conversion, _readers(regions), regions.expected
    swapped: set[str] = set()
    futile = 0

    def partners(name: str) -> Iterator[str]:
        for other in list(readers)[list(readers).index(name) + 1 :]:
            kinds = [(expected[each].structure, expected[each].dtype) for each in (name, other)]
            if other not in swapped and kinds[0] == kinds[1] and not _are_one_ops_operands(conversion, name, other):
                yield other

    for name in readers:
        for other in islice(partners(name), PARTNERS) if name not in swapped and futile < FUTILE_TRIALS else ():
            if _cures(regions, readers[name] + readers[other], {name: expected[other], other: expected[name]}):
                conversion.inputs[name], conversion.inputs[other] = conversion.inputs[other], conversion.inputs[name]
                swapped |= {name, other}
                break
            futile += 1
    return bool(swapped)


def _are_one_ops_operands(conversion: Conversion, name: str, other: str) -> bool:
    """Then it is that op which has them the wrong way round, unless the file lists them the other way round too."""
    derived, static = conversion.derived, conversion.derived.static
    nodes = {node for each in (name, other) for node in derived.consumers[each] if not static.issuperset(node.outputs)}
    ours, theirs = ([value.name for value in graph.inputs] for graph in (conversion.source, derived))
    is_listed_alike = name in ours and other in ours and _precedes(ours, name, other) == _precedes(theirs, name, other)
    return len(nodes) == 1 and is_listed_alike


def _precedes(names: Sequence[str], name: str, other: str) -> bool:
    return names.index(name) < names.index(other)


def _turn_inputs(regions: Regions) -> bool:
    conversion, turned = regions.conversion, False
    ours, theirs = ({each.name: each for each in graph.inputs} for graph in (conversion.source, conversion.derived))
    for name, pieces in _readers(regions).items():
        twin, now = conversion.inputs[name], conversion.orders.get(name)
        tensor, rank = regions.source[twin], len(regions.source[twin].shape)
        # Where the file declares no change, a lost Transpose is likelier than any but an image's other layout.
        orders = fitting_orders(ours[twin], theirs[name]) if twin in ours else []
        for order in [each for each in orders if each != now and (now or (rank > 3 and each in channel_moves(rank)))]:
            way = Arrangement.of_axes(tensor.shape, order, conversion.batch_of(name))
            if _cures(regions, pieces, {name: arrange(tensor, way, regions.space.folder)}):
                conversion.orders[name], turned = order, True
                if list(order) == sorted(order):
                    del conversion.orders[name]
                break
    return turned


def _wrong_outputs(regions: Regions) -> dict[str, Tensor | None]:
    """What their regions give."""
    given: dict[str, Tensor | None] = {}
    for piece in regions.failing():
        outcome = regions.outcomes[piece]
        for name in filter(regions.conversion.outputs.__contains__, piece.outputs):
            value = outcome.outputs.get(name) if isinstance(outcome, Run) else None
            if not (value and is_close(regions, regions.expected[name], value)):
                given[name] = value
    return given


def _swap_outputs(regions: Regions) -> bool:
    conversion, given = regions.conversion, _wrong_outputs(regions)
    found: dict[str, str] = {}
    for name, value in given.items():
        free = (conversion.outputs[other] for other in given if conversion.outputs[other] not in found.values())
        if value and value.size and (twin := next((each for each in free if _holds(regions, name, value, each)), "")):
            found[name] = twin
    # One op of the two may have a fault besides. Its output then gets the place that is left.
    displaced = [name for name in given if name not in found and conversion.outputs[name] in found.values()]
    places = [conversion.outputs[name] for name in found if conversion.outputs[name] not in found.values()]
    is_sure = not displaced or not any(is_plain(value) for name in found if (value := given[name]))
    pairs = found | dict(zip(displaced, places, strict=True))
    moved = {name: twin for name, twin in pairs.items() if conversion.outputs[name] != twin}
    if not (moved and is_sure) or _are_one_ops_results(conversion, moved):
        return False
    conversion.outputs |= moved
    return True


def _holds(regions: Regions, name: str, value: Tensor, twin: str) -> bool:
    """Whether it has that output's values. `_turn_outputs` decides later whether it may have them in its layout."""
    lookalikes, conversion = regions.matcher.lookalikes, regions.conversion
    if lookalikes and (conversion.batches or conversion.orders) and lookalikes.find(name, value, [twin]):
        return True
    return is_close(regions, regions.source[twin], value)


def _are_one_ops_results(conversion: Conversion, moved: Mapping[str, str]) -> bool:
    """Then it is that op which gives them the wrong way round, unless their places in the file bear out the swap."""
    source, derived = conversion.source, conversion.derived
    is_listed_alike = all(name in source.outputs for name in moved) and (
        [name for name in source.outputs if name in moved] == [name for name in derived.outputs if name in moved]
    )
    return is_listed_alike and len({derived.producer.get(name) for name in moved}) == 1


def _turn_outputs(regions: Regions) -> bool:
    conversion, turned = regions.conversion, False
    for name, value in _wrong_outputs(regions).items():
        twin = conversion.outputs[name]
        tensor, rank = regions.source[twin], len(regions.source[twin].shape)
        # With no input in another layout, only an image's counts, and not where it is a Transpose that changed.
        is_transposed = _is_transposed(conversion.source, twin) and _is_transposed(conversion.derived, name)
        follows_input = not conversion.orders.keys().isdisjoint(conversion.inputs)
        if not value or name in conversion.orders or not (follows_input or (rank > 3 and not is_transposed)):
            continue
        batch = conversion.batches[1] if conversion.batches else None
        ways = {order: Arrangement.of_axes(tensor.shape, order, batch) for order in channel_moves(rank)}
        fitting = [order for order, way in ways.items() if way.shape == value.shape]
        right = [o for o in fitting if is_close(regions, arrange(tensor, ways[o], regions.space.folder), value)]
        has_other_shape = follows_input and value.shape != regions.expected[name].shape
        if order := next(iter(right or (fitting if has_other_shape else ())), None):
            conversion.orders[name], turned = order, True
    return turned


def _is_transposed(graph: Graph, name: str) -> bool:
    maker = graph.producer.get(name)
    return bool(maker and any(word in maker.op.lower() for word in ("transpose", "permute")))
