"""Tells which of the given values is for which input, and which of them belong together."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from opblame.verifier.graph.structure import Input
from opblame.verifier.inputs.declared import mismatch

POSITIONAL = re.compile(r"(?:arr|input)_(\d+)")
WORD = re.compile(r"\d+|[^\W\d_]+")
CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])")
VOWELS = frozenset("aeiou")
SHORTEST_PART = 3
"""Of a word, that is taken to stand for it, as `att` for `attention`."""


@dataclass(frozen=True, eq=False)
class Item:
    label: str
    """Where it came from."""
    value: object
    name: str | None = None
    position: int | None = None
    """As its key gives it."""
    file: Path | None = None
    """One that holds nothing else, so that its name may tell."""


Part = list[Item]
"""What one source gives for one sample."""


def label_of(items: Sequence[Item]) -> str:
    return " + ".join(dict.fromkeys(item.label for item in items))


def may_be_left_out(declared: Input) -> bool:
    return declared.default is not None or declared.wrappers[:1] == ("optional",)


class Pairing:
    def __init__(self, parts: Sequence[Part], inputs: Sequence[Input], optional: Collection[str] = ()) -> None:
        self._parts, self._inputs = parts, inputs
        self._words = {declared.name: _words(declared.name) for declared in inputs}
        self._ordered = [declared.name for declared in inputs if declared.default is None]
        """An input that has a default is only given by name."""
        self._required = {declared.name for declared in inputs if not may_be_left_out(declared)} - set(optional)
        items = [item for part in parts for item in part]
        self._file_words = Counter(
            word for file in {item.file for item in items} if file for word in {*_words(file.stem)}
        )
        self._meant = {item: self._candidates(item) for item in items}

    def sets(self, notes: list[str]) -> Iterator[dict[str, Item]]:
        """Parts are combined until every input has a value."""
        pending: Part = []
        for at, part in enumerate(self._sorted()):
            if at and not self._goes_with(pending, part):
                yield self._assign(pending, notes, part)
                pending = []
            pending += part
        if self._parts:
            yield self._assign(pending, notes, [])

    def _candidates(self, item: Item) -> list[str]:
        """The inputs that it may be for. None at all where only its place tells."""
        if item.name is not None:
            if item.name not in self._words:
                raise mismatch(f"{item.label}: the model has no input named {item.name!r}", self._inputs)
            return [item.name]
        stem = item.file.stem if item.file else ""
        if stem and stem in self._words:
            return [stem]
        words = _words(stem)
        plain = [word for word in words if not word.isdigit()]
        defaults = [name for name in self._words.keys() - self._ordered if self._words[name] in (words, plain)]
        if stem and len(defaults) == 1:
            return defaults
        if len(self._ordered) == 1:
            return self._ordered
        position = int(match[1]) if (match := POSITIONAL.fullmatch(stem)) else item.position
        if position is not None and position >= len(self._ordered):
            raise mismatch(f"{item.label}: the model has no input number {position}, counting from 0", self._inputs)
        return self._by_words(item, words) if position is None else [self._ordered[position]]

    def _by_words(self, item: Item, words: list[str]) -> list[str]:
        """A name that the file's holds whole comes first, and then the one that has most of its words."""
        own = [word for word in words if not word.isdigit()]
        if whole := _best({name: len(self._words[name]) * _holds(words, self._words[name]) for name in self._ordered}):
            return whole
        shared = {name: [w for w in words if any(_alike(w, o) for o in self._words[name])] for name in self._ordered}
        near = _best({name: len(found) for name, found in shared.items() if not set(own).isdisjoint(found)})
        # A word that other files have too names the sample. Any other may name another input than the model has.
        fitting = [name for name in near if all(word in shared[name] or self._file_words[word] > 1 for word in own)]
        if near and not fitting:
            raise self._unclear(item, f"is only partly named like {' or '.join(near)}")
        return fitting

    def _sorted(self) -> Iterator[Part]:
        """A shell lists `ids_1 ids_2 mask_1 mask_2`. What is left of the names, or the folders, tell the samples."""
        for are_named, run in groupby(self._parts, self._is_named_file):
            parts = list(run)
            grouped = (self._grouped(parts, key) for key in (self._rest_of_name, self._place))
            yield from next(filter(None, grouped), parts) if are_named else parts

    def _is_named_file(self, part: Part) -> bool:
        return len(part) == 1 and part[0].file is not None and len(self._meant[part[0]]) == 1

    def _rest_of_name(self, item: Item) -> object:
        assert item.file
        words = _words(item.file.stem)
        for taken in self._words[self._meant[item][0]]:
            if like := next((word for word in words if _alike(word, taken)), None):
                words.remove(like)
        return tuple(words)

    def _place(self, item: Item) -> object:
        return item.file and item.file.parent, self._rest_of_name(item)

    def _grouped(self, parts: list[Part], key: Callable[[Item], object]) -> list[Part] | None:
        groups: dict[object, Part] = {}
        for (item,) in parts:
            groups.setdefault(key(item), []).append(item)
        is_whole = all(len(self._named(group)) == len(group) and self.is_complete(group) for group in groups.values())
        return list(groups.values()) if is_whole else None

    def _named(self, items: Part) -> set[str]:
        return {self._meant[item][0] for item in items if len(self._meant[item]) == 1}

    def _unnamed(self, items: Part) -> Part:
        return [item for item in items if len(self._meant[item]) != 1]

    def is_complete(self, items: Part) -> bool:
        return len(self._required - self._named(items)) <= len(self._unnamed(items))

    def _goes_with(self, pending: Part, part: Part) -> bool:
        if self._named(pending) & self._named(part) or (self.is_complete(pending) and self.is_complete(part)):
            return False
        both = pending + part
        return len(self._unnamed(both)) <= len(set(self._ordered) - self._named(both))

    def _assign(self, items: Part, notes: list[str], following: Part) -> dict[str, Item]:
        assigned: dict[str, Item] = {}
        for item in sorted(items, key=lambda item: len(self._meant[item]) or len(self._inputs) + 1):
            meant = self._meant[item]
            free = [name for name in meant or self._ordered if name not in assigned]
            if not free and item.file and meant:
                raise self._unclear(item, f"is named like {' and '.join(meant)}, which other files are for")
            if not free:
                raise mismatch(f"{label_of(items)} holds {len(items)} arrays, which is too many", self._inputs)
            if meant and len(free) > 1:
                raise self._unclear(item, f"could be for {' or '.join(free)}")
            assigned[free[0]] = item
        if missing := [name for name in self._ordered if name in self._required and name not in assigned]:
            again = next((item for item in following if item.file and self._named([item]) & assigned.keys()), None)
            also = f"; {again.label} is for {self._meant[again][0]} too" if again else ""
            raise mismatch(f"{label_of(items)}: no value for {', '.join(missing)}{also}", self._inputs)
        assigned = {name: assigned[name] for name in self._words if name in assigned}
        guessed = [
            f"{item.label} as {name}"
            for name, item in assigned.items()
            if item.file and item.file.stem != name and not POSITIONAL.fullmatch(item.file.stem)
        ]
        if guessed and len(self._inputs) > 1:
            notes.append(f"Took {', '.join(guessed)}.")
        return assigned

    def _unclear(self, item: Item, problem: str) -> Exception:
        advice = "Name the file after its input, or give one file from numpy.savez(file, **inputs)"
        return mismatch(f"{item.label} {problem}. {advice}", self._inputs)


def _words(name: str) -> list[str]:
    return WORD.findall(CAPITAL.sub(" ", name).lower())


def _holds(words: list[str], run: list[str]) -> bool:
    return any(words[at : at + len(run)] == run for at in range(len(words)))


def _alike(word: str, other: str) -> bool:
    """Also as `masks` is to `mask`, or `attnmask`, and as `attn` is to `attention`."""
    short, long = sorted((word, other), key=len)
    if len(short) < SHORTEST_PART or short.isdigit():
        return word == other
    letters = iter(long)
    is_contraction = VOWELS.isdisjoint(short[1:]) and long[0] == short[0] and all(letter in letters for letter in short)
    return long.startswith(short) or long.endswith(short) or is_contraction


def _best(scores: dict[str, int]) -> list[str]:
    most = max(scores.values(), default=0)
    return [name for name, score in scores.items() if score == most] if most else []
