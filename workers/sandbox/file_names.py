"""The names that uploaded and unpacked files may have."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath, PurePosixPath

from opblame.verifier.schema.errors import InputError

MAX_FILES = 10_000
"""In a run, or in an archive. Some exporters write one file per weight."""
MAX_NAME_BYTES = 255
MAX_DEPTH = 12
ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


def relative_name(name: str) -> PurePosixPath:
    """The name as a path that stays inside whatever folder it is joined to."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise InputError(f"The file name {name!r} leads out of its folder. Use a relative name without '..'.")
    if not path.parts or any(character < " " or "\ud800" <= character <= "\udfff" for character in name):
        raise InputError(f"The file name {name!r} is empty, is not UTF-8 or holds a control character. Rename it.")
    if len(path.parts) > MAX_DEPTH or any(len(part.encode()) > MAX_NAME_BYTES for part in path.parts):
        raise InputError(
            f"The file name {name[:80]!r} is too long. Keep to {MAX_DEPTH} levels of {MAX_NAME_BYTES} bytes each."
        )
    return path


def in_test_data(name: PurePath) -> bool:
    return bool(re.fullmatch(r"test_data_set_?\d+", name.parent.name))


def input_names(paths: Sequence[PurePath]) -> list[str]:
    """What to call files of inputs in a run: each by as much of its end as tells it from the others.

    A number goes before a folder, since the files of one folder are read together.
    """
    ends = Counter(path.parts[-count:] for path in set(paths) for count in range(1, len(path.parts) + 1))
    names = []
    for number, path in enumerate(paths):
        tails = (path.parts[-count:] for count in range(1, min(len(path.parts), MAX_DEPTH - 1) + 1))
        tail = next((tail for tail in tails if ends[tail] == 1), path.parts[-2:])
        names.append("/".join((str(number), *tail) if len(tail) > 1 else tail))
    return names


def check_distinct(names: Iterable[str]) -> None:
    """Refuse names that can't all exist in one folder."""
    files: set[PurePosixPath] = set()
    folders: set[PurePosixPath] = set()
    for path in map(PurePosixPath, names):
        if path in files or path in folders or not files.isdisjoint(path.parents):
            raise InputError(f"The file name {str(path)!r} clashes with that of another file. Rename one.")
        files.add(path)
        folders.update(path.parents)
