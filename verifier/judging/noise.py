"""Measures how far rounding alone can move a piece's results.

The piece is run with a few units in the last place of noise wherever a kernel may round. Cancellation, steep
functions and thresholds then show as they would between any two honest runtimes, and are not taken for faults.
"""

from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.process.host import at_turn
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.execution.runner import Runner, has_all, outputs_of
from opblame.verifier.graph import floats
from opblame.verifier.graph.extraction import Extraction
from opblame.verifier.graph.structure import Node, Piece
from opblame.verifier.judging.injection import DRAWS, Injector
from opblame.verifier.numerics.compare import Difference, Tolerance, chunks, compare, deviations, rms

MARGIN = 3
"""How many times the measured movement is still taken for rounding."""
STEP_MARGIN = 1.01
"""A quantiser's step is exact, and already twice what skipping its rounding moves a value by."""
LARGE_PIECE_DRAWS = 2
LARGE_PIECE = 20
RECENT_RUNS = 32
AT_ONCE_BYTES = 2**16
"""Of a piece's inputs and its noise."""


@dataclass(frozen=True)
class Noise:
    runners: Sequence[Runner]
    """The first that can run the piece is used."""
    shapes: Mapping[str, Tensor]
    """The graph's tensors in some run on inputs of these shapes."""
    rounded: bool = False
    """The expected values come from a finer precision, so casts and inputs have rounded too."""
    tf32: bool = False
    steps: bool = False
    """Each quantiser may also round the other way, or not at all."""
    traced: Container[Node] = ()
    """The nodes whose results in `shapes` the first runner computed, from their inputs there."""
    _recent: dict[Hashable, Values] = field(default_factory=dict, compare=False)
    """Noisy results of traced pieces. Each target, and each way of joining units, asks about the same ones."""

    def explained(self, piece: Piece, feeds: Mapping[str, Tensor], wrong: Mapping[str, "Excess"]) -> set[str]:
        trials = self._trials(replace(piece, outputs=tuple(wrong)), feeds)
        return explained(wrong, trials, STEP_MARGIN if self.steps else MARGIN)

    def _trials(self, piece: Piece, feeds: Mapping[str, Tensor]) -> Iterator[tuple[Values, ...]]:
        """The results without noise, and then some with it. Each draw is also made with the opposite signs."""
        for runner in self.runners:
            noisy = _NoisyPiece(self, runner, piece, feeds, runner is self.runners[0] and self._is_traced(piece, feeds))
            run: Callable[[int, int], Values]
            if noisy.is_traced and self._recall(noisy, 0, 1):
                clean, run = {name: self.shapes[name] for name in piece.outputs}, partial(self._recall, noisy)
            elif not noisy.has_noise:
                return
            elif all_draws := noisy.run_at_once():
                yield tuple(all_draws)
                return
            elif clean := noisy.run(0, 0):
                run = noisy.run
            else:
                continue
            if noisy.is_repeatable(clean):
                yield from ((clean, got) for draw, sign in product(draws(piece), (1, -1)) if (got := run(draw, sign)))
            return

    def _is_traced(self, piece: Piece, feeds: Mapping[str, Tensor]) -> bool:
        """Whether a run without noise would only repeat what the trace holds."""
        return all(node in self.traced and not node.may_draw for node in piece.nodes) and all(
            feeds.get(name) is self.shapes.get(name) for name in piece.inputs
        )

    def _recall(self, noisy: "_NoisyPiece", draw: int, sign: int) -> Values:
        key = noisy.piece, self.rounded, self.tf32, self.steps, draw, sign
        if key not in self._recent:
            if len(self._recent) == RECENT_RUNS:
                del self._recent[next(iter(self._recent))]
            self._recent[key] = noisy.run(draw, sign) if noisy.has_noise else {}
        return self._recent[key]


@dataclass
class _NoisyPiece:
    noise: Noise
    runner: Runner
    piece: Piece
    feeds: Mapping[str, Tensor]
    is_traced: bool

    @cached_property
    def _model(self) -> tuple[Injector, Extraction]:
        noise = self.noise
        injector = Injector(
            self.runner, self.piece, noise.shapes, noise.rounded, noise.tf32, noise.steps, self.is_traced
        )
        return injector, self.runner.extract([self.piece], self.feeds, injector)

    @property
    def has_noise(self) -> bool:
        return bool(self._model[0].slots)

    def run(self, draw: int, sign: int) -> Values:
        """Empty unless it gave all its results."""
        injector, extraction = self._model
        outcome = self.runner.run_extraction(extraction, extraction.feeds | injector.draw(draw, sign), keep=True)
        return outcome.outputs if has_all(outcome, self.piece) else {}

    def run_at_once(self) -> list[Values]:
        """Without noise and with each draw, where a call costs more than a run. Empty unless all gave their results."""
        injector, extraction = self._model
        size = sum(tensor.nbytes for tensor in extraction.feeds.values())
        if size > AT_ONCE_BYTES or any(node.may_draw or node.bodies for node in self.piece.nodes):
            return []
        turns = [injector.draw(*each) for each in [(0, 0), *product(draws(self.piece), (1, -1))]]
        outputs = outputs_of(self.runner.run_extraction(extraction, turns=turns))
        named = [{name: at_turn(name, turn) for name in self.piece.outputs} for turn in range(len(turns))]
        if not all(key in outputs for names in named for key in names.values()):
            return []
        return [{name: outputs[key] for name, key in names.items()} for names in named]

    def is_repeatable(self, clean: Values) -> bool:
        """What moves by chance must not be taken for moved by the noise."""
        if not any(node.may_draw for node in self.piece.nodes):
            return True
        again = self.run(0, 0)
        return bool(again) and all(compare(name, clean[name], again[name], Tolerance()).agrees for name in clean)


@dataclass(frozen=True)
class Excess:
    """Two tensors that differ by more than is allowed."""

    expected: Tensor
    actual: Tensor
    tolerance: Tolerance

    def within(self, spread: Array, unstable: int, margin: float = MARGIN) -> bool:
        """Whether the n-th largest excess error is within the n-th largest movement, for every n.

        Noise tips other elements over a threshold than the target's rounding did, so elements can't be paired.
        Ranked, one unstable element excuses one wrong element and no more. The `unstable` ones, which noise turns
        into or out of NaN or infinity, excuse only that.
        """
        want, got = self.expected.array().reshape(-1), self.actual.array().reshape(-1)
        floor, typical = self.tolerance.floor(want), rms(want) if floats.is_float(want.dtype) else 0
        excesses, movements = [], []
        lost = 0
        for a, b, moved in zip(chunks(want), chunks(got), chunks(spread), strict=True):
            errors, room = deviations(a, b, self.tolerance, floor)
            with np.errstate(all="ignore"):
                scale = room + self.tolerance.relative * typical if self.tolerance.relative else np.ones_like(room)
                lost += int(np.isinf(errors).sum())
                excesses.append(((errors - room).astype(np.float64) / scale)[(errors > room) & np.isfinite(errors)])
                movements.append((margin * moved.astype(np.float64) / scale)[moved > 0])
        if lost > unstable:
            return False
        excess, movement = np.sort(np.concatenate(excesses)), np.sort(np.concatenate(movements))
        return excess.size <= movement.size and bool((excess <= movement[movement.size - excess.size :]).all())


def draws(piece: Piece) -> range:
    return range(DRAWS if len(piece.nodes) < LARGE_PIECE else LARGE_PIECE_DRAWS)


def explained(wrong: Mapping[str, Excess], trials: Iterable[Sequence[Values]], margin: float = MARGIN) -> set[str]:
    """The tensors that noise accounts for. Each trial is the results without it, then some with it.

    No more trials are taken than it needs.
    """
    spreads: dict[str, Array] = {}
    unstable: dict[str, Array] = {}
    found: set[str] = set()
    for clean, *noisy in trials:
        for name in wrong.keys() - found:
            for run in noisy:
                if name in run and run[name].shape == clean[name].shape == wrong[name].expected.shape:
                    moved = _movement(clean[name], run[name])
                    unstable[name] = unstable.get(name, False) | np.isinf(moved)
                    spreads[name] = np.maximum(spreads.get(name, 0), np.where(np.isfinite(moved), moved, 0))
            if name in spreads and wrong[name].within(spreads[name], int(unstable[name].sum()), margin):
                found.add(name)
        if len(found) == len(wrong):
            break
    return found


def compare_all(
    expected: Mapping[str, Tensor],
    actual: Mapping[str, Tensor],
    tolerances: Mapping[str, Tolerance],
    is_rounding: Callable[[Mapping[str, Excess]], Collection[str]] | None,
) -> dict[str, Difference]:
    """Those beyond their tolerance in values are put to `is_rounding`, which names the ones to excuse."""
    differences = {name: compare(name, expected[name], actual[name], each) for name, each in tolerances.items()}
    wrong = {
        name: Excess(expected[name], actual[name], tolerances[name])
        for name, difference in differences.items()
        if not difference.agrees and difference.kind not in ("shape", "dtype")
    }
    excused = is_rounding(wrong) if wrong and is_rounding else ()
    return {name: difference.excused() if name in excused else difference for name, difference in differences.items()}


def _movement(clean: Tensor, noisy: Tensor) -> Array:
    pairs = zip(chunks(clean.array().reshape(-1)), chunks(noisy.array().reshape(-1)), strict=True)
    return np.concatenate([deviations(a, b, Tolerance(), 0)[0] for a, b in pairs])
