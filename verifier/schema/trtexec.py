"""Shapes and commands as trtexec writes them. Cheap to import."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from opblame.verifier.schema.errors import InputError

ENTRY = re.compile(r"\s*(?:'([^']+)'|([^,]+)):\s*(scalar|\d{1,18}(?:x\d{1,18})*|)\s*(?:,|$)", re.IGNORECASE)


def parse_shapes(texts: list[str]) -> dict[str, list[int]]:
    """Read texts such as `input:1x3x224x224,mask:1x8`. A name may stand in single quotes."""
    shapes: dict[str, list[int]] = {}
    for text in texts:
        rest = text.strip()
        while rest:
            if not (entry := ENTRY.match(rest)):
                raise InputError(f"Can't read the shapes {text!r}. Write them as in input:1x3x224x224,mask:1x8.")
            name, sizes = entry[1] or entry[2].strip(), [int(size) for size in re.findall(r"\d+", entry[3])]
            if shapes.setdefault(name, sizes) != sizes:
                raise InputError(f"{name} has two shapes in {text!r}. Give it one, and check each profile in a run.")
            rest = rest[entry.end() :]
    return shapes


def write_shapes(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """One text, or none where there is no shape."""
    entries = [f"{_quoted(name)}:{'x'.join(map(str, sizes)) or 'scalar'}" for name, sizes in shapes.items()]
    return [",".join(entries)] if entries else []


def command(model: str, ends: Iterable[tuple[str, Mapping[str, Sequence[int]]]], flags: Sequence[str]) -> str:
    """`ends` has the shapes for `min`, `opt` and `max`."""
    shapes = [f"--{end}Shapes={text}" for end, sizes in ends for text in write_shapes(sizes)]
    return shlex.join(["trtexec", f"--onnx={model}", *shapes, *flags])


def _quoted(name: str) -> str:
    return f"'{name}'" if re.search("[:,]", name) else name
