"""Looks for sizes at which a graph runs, among the numbers that it holds near the node that fails."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import chain, combinations, islice, product

from opblame.verifier.blame.baked import MOST_SUSPECTS, SIZES_AT, array_of, computed, shape_of, suspects
from opblame.verifier.blame.unfolding import Unfolding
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
        inner, traced = _innermost(runner, traced)
        stuck = next(iter(traced.refusals))
        piece = inner.graph.closure(stuck.outputs, ())
        trials = islice(_trials(inner, traced, stuck, sizes), MOST_TRIALS)
        for trial in islice(trials, FEW_TRIALS) if graph.weight_bytes > LARGE_BYTES else trials:
            if has_all(inner.run_piece(piece, space.store(sample_at(trial))), piece):
                sizes = trial
                break
        else:
            break
    return None


def _innermost(runner: Runner, traced: Trace) -> tuple[Runner, Trace]:
    """The graph unfolded as far as the same failure shows."""
    unfolding = Unfolding(runner.graph, runner.space.folder)
    while graph := unfolding.up_to(runner.graph, next(iter(traced.refusals)), [traced.values]):
        inner = replace(runner, graph=graph)
        if not (further := computed(inner, traced.values)).refusals:
            break
        runner, traced = inner, further
    return runner, traced


def _misfit(runner: Runner, traced: Trace, stuck: Node) -> Fraction | None:
    """By what factor a Reshape that has no size to work out asks for more elements than it gets."""
    if stuck.op != "Reshape" or stuck.operand(1) not in runner.graph.static:
        return None
    shape = shape_of(runner.graph, traced.values, stuck.operand(0))
    sizes = array_of(runner, traced.values, stuck.operand(1)).reshape(-1).tolist()
    wanted = math.prod(size or math.prod(shape[at : at + 1]) for at, size in enumerate(sizes))
    return Fraction(wanted, math.prod(shape)) if wanted > 0 and all(shape) else None


def _making_up(factor: Fraction, sizes: Sizes) -> Iterator[Sizes]:
    """One axis takes the whole factor, or two become the sides of a square. Other axes go before a batch."""
    for axis in sorted(sizes, key=lambda axis: axis.is_batch):
        if (size := sizes[axis] * factor).denominator == 1:
            yield {axis: int(size)}
    for a, b in combinations([axis for axis in sizes if not axis.is_batch], 2):
        area = sizes[a] * sizes[b] * factor
        if (side := math.isqrt(int(area))) ** 2 == area:
            yield {a: side, b: side}


def _trials(runner: Runner, traced: Trace, stuck: Node, sizes: Sizes) -> Iterator[Sizes]:
    """One axis at a number that is held, what makes a Reshape fit, two axes, one that makes a size that number."""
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
    fitting = _making_up(factor, sizes) if (factor := _misfit(runner, traced, stuck)) else ()
    exact = (change for change in fitting if all(n <= LARGEST and axis.allows(n) for axis, n in change.items()))
    for changes in chain((change for _, change in singles), exact, pairs, rest):
        if math.prod(size / sizes[axis] for axis, size in changes.items()) <= MOST_GROWTH:
            yield sizes | changes
