"""Recognises a serialised engine without loading it, which would run its code. Needs only the standard library."""

from dataclasses import dataclass
from pathlib import Path

_FLAVOURS = {b"ftrt": "TensorRT", b"ptrt": "TensorRT", b"vtrt": "TensorRT-RTX"}
_VERSION = slice(24, 28)


@dataclass(frozen=True)
class Header:
    flavour: str
    version: str
    """Empty where the header has none. NVIDIA does not document its place, so it only ever goes into a message."""
    offset: int
    """Of the engine in the file."""

    @property
    def builder(self) -> str:
        return f"{self.flavour} {self.version or 'of an unknown version'}"


def read_header(path: Path) -> Header | None:
    """None where the file is no engine. Ultralytics puts a length and that much JSON before one."""
    with path.open("rb") as file:
        for offset in (0, 4 + int.from_bytes(file.read(4), "little")):
            file.seek(offset)
            head = file.read(_VERSION.stop)
            if flavour := _FLAVOURS.get(head[:4]):
                has_version = len(head) == _VERSION.stop and head[_VERSION][0] and head[:4] != b"ptrt"
                return Header(flavour, ".".join(map(str, head[_VERSION])) if has_version else "", offset)
    return None
