"""Looks for sizes at which a graph runs, among the numbers that it holds near the node that fails."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, combinations, islice, product

from opblame.verifier.blame.baked import MOST_SUSPECTS, SIZES_AT, array_of, shape_of, suspects
from opblame.verifier.execution.runner import Runner, has_all
from opblame.verifier.execution.tracing import Trace, trace
from opblame.verifier.graph.structure import Node
from opblame.verifier.inputs.resizing import Arrays, FreeAxis

Sizes = dict[FreeAxis, int]

MOST_TRIALS = 64
FEW_TRIALS = 12
"""For a graph with more than LARGE_BYTES of weights."""
LARGE_BYTES = 2**26
LARGEST = 2**14
MOST_GROWTH = 2**8
"""Of a sample, over all its axes."""


def working_sizes(runner: Runner, axes: Sequence[FreeAxis], sample_at: Callable[[Sizes], Arrays]) -> Sizes | None:
    """Each round gets past one more node that fails."""
    graph, space = runner.graph, runner.space
    sizes = {axis: axis.value for axis in axes}
    for _ in range(len(axes) + 1):
        traced = trace([runner], space.store(sample_at(sizes)), {}, patient=False)
        if not traced.refusals:
            return sizes
        stuck = next(iter(traced.refusals))
        piece = graph.closure(stuck.outputs, ())
        trials = islice(_trials(runner, traced, stuck, sizes), MOST_TRIALS)
        for trial in islice(trials, FEW_TRIALS) if graph.weight_bytes > LARGE_BYTES else trials:
            if has_all(runner.run_piece(piece, space.store(sample_at(trial))), piece):
                sizes = trial
                break
        else:
            break
    return None


def _trials(runner: Runner, traced: Trace, stuck: Node, sizes: Sizes) -> Iterator[Sizes]:
    """One axis at a number that is held, then two, then one at what would make a size here that number."""
    graph, values = runner.graph, traced.values
    operands = [node.operand(SIZES_AT[node.op]) for node in suspects(graph, stuck)[:MOST_SUSPECTS]]
    tables = [name for name in stuck.inputs if name in graph.static and name not in stuck.shape_operands]
    held = [
        *(n for name in tables for n in shape_of(graph, values, name)),
        *(int(n) for name in operands if name in graph.static for n in array_of(runner, values, name).reshape(-1)),
    ]
    met = {n for name in stuck.inputs if name not in graph.static for n in shape_of(graph, values, name) if n}

    def choices(axis: FreeAxis, numbers: Sequence[int]) -> list[int]:
        return [n for n in dict.fromkeys(numbers) if n != sizes[axis] and n <= LARGEST and axis.allows(n)]

    direct = {axis: choices(axis, [1, *held] if axis.is_batch else [*held, 1]) for axis in sizes}
    scaled = {
        axis: choices(axis, [size * n // m for n in held for m in sorted(met) if not size * n % m and not m % size])
        for axis, size in sizes.items()
    }
    singles = sorted(((at, {axis: n}) for axis in sizes for at, n in enumerate(direct[axis])), key=lambda e: e[0])
    pairs = ({a: m, b: n} for a, b in combinations(sizes, 2) for m, n in product(direct[a][:4], direct[b][:4]))
    rest = ({axis: n} for axis in sizes for n in scaled[axis] if n not in direct[axis])
    for changes in chain((change for _, change in singles), pairs, rest):
        if math.prod(size / sizes[axis] for axis, size in changes.items()) <= MOST_GROWTH:
            yield sizes | changes
