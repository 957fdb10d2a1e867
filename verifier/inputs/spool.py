"""Keeps the sets of an iterable on disk, so that they can be read more than once and memory does not grow."""

import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


class Spool:
    """The file is one that this process has written, in its own temporary folder."""

    def __init__(self, sets: Iterable[Any], path: Path) -> None:
        self._path, self._count = path, 0
        with path.open("wb") as file:
            for each in sets:
                pickle.dump(each, file)
                self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        with self._path.open("rb") as file:
            for _ in range(self._count):
                yield pickle.load(file)

    def __contains__(self, wanted: object) -> bool:
        return any(each is wanted for each in self)
