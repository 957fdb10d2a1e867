"""Finds the smallest groups of nodes that fail together though each is right alone."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Generic, TypeVar

from opblame.verifier.blame.joining import Joiner
from opblame.verifier.blame.patterns import copies
from opblame.verifier.graph.structure import Piece

T = TypeVar("T")
Symptom = TypeVar("Symptom")


@dataclass
class Budget:
    seconds: float

    @property
    def spent(self) -> bool:
        return self.seconds <= 0

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds -= time.monotonic() - started


@dataclass(frozen=True)
class Group(Generic[Symptom]):
    units: tuple[Piece, ...]
    piece: Piece
    symptom: Symptom
    smallest: bool
    """False where the time ran out first."""


def shrink(items: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> list[T]:
    """A subset that still fails, from which no single item can be dropped."""
    kept = list(items)
    size = max(len(kept) // 2, 1)
    while True:
        before, start = len(kept), 0
        while start < len(kept):
            rest = kept[:start] + kept[start + size :]
            if rest and fails(rest):
                kept = rest
            else:
                start += size
        if size == 1 and len(kept) == before:
            return kept
        size = max(size // 2, 1)


@dataclass
class Search(Generic[Symptom]):
    joiner: Joiner
    test: Callable[[Piece], Symptom | None]
    """What is wrong with a piece, if anything."""
    budget: Budget
    _seen: dict[tuple[Piece, ...], Symptom | None] = field(default_factory=dict)
    unfinished: bool = False
    """The time ran out before the rest was shown to be clean."""

    def groups(self, units: Sequence[Piece]) -> Iterator[Group[Symptom]]:
        """Find a group, cut it out with its copies, and go on until the rest is clean."""
        rest = dict.fromkeys(units)
        while rest and self._symptom(list(rest)) is not None:
            first = self._narrow(list(rest))
            for found in chain([first], self._wrong_copies(first, rest)):
                symptom = self._symptom(found)
                assert symptom is not None
                yield Group(tuple(found), self.joiner.join(found), symptom, not self.budget.spent)
                for unit in found:
                    del rest[unit]
            if rest and self.budget.spent:
                self.unfinished = True
                return

    def _wrong_copies(self, group: list[Piece], rest: dict[Piece, None]) -> Iterator[list[Piece]]:
        """A copy takes a few small builds, where a search of the rest takes many large ones. Each is shown anew.

        It gives up once the right copies have cost as many builds as that search would.
        """
        if not rest or not self._fails(list(rest)):
            return
        positions = {unit: position for position, unit in enumerate(rest)}
        patience = per_search = len(rest).bit_length()
        for copy in copies(self.joiner, group, list(rest), rest):
            if self._fails(units := sorted(copy, key=positions.__getitem__)):
                patience += per_search
                yield shrink(units, self._fails)
            elif not (patience := patience - 1):
                return

    def _narrow(self, units: list[Piece]) -> list[Piece]:
        """Bisect for the last unit needed and then for the first, since fusions are local; then thin what is left."""
        low, high = 0, len(units)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._fails(units[:middle]) else (middle, high)
        units = units[:high]
        if (upstream := self._upstream(units)) != units and self._fails(upstream):
            units = upstream
        low, high = 1, len(units)  # The shortest failing tail is longer than low - 1, and at most high.
        while low < high:
            middle = min(2 * low, (low + high) // 2)
            low, high = (low, middle) if self._fails(units[-middle:]) else (middle + 1, high)
        return shrink(units[-high:], self._fails)

    def _upstream(self, units: list[Piece]) -> list[Piece]:
        needed = {units[-1]}
        for unit in reversed(units):
            if unit in needed:
                needed.update(self.joiner.before(unit))
        return [unit for unit in units if unit in needed]

    def _fails(self, units: Sequence[Piece]) -> bool:
        if self.budget.spent:
            return False
        with self.budget.spending():
            return self._symptom(units) is not None

    def _symptom(self, units: Sequence[Piece]) -> Symptom | None:
        key = tuple(units)
        if key not in self._seen:
            self._seen[key] = self.test(self.joiner.join(units))
        return self._seen[key]
