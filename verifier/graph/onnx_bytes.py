"""Finds the large weights in the bytes of an ONNX file, so that only the rest has to be parsed."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opblame.converters.process.tensors import map_file

GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9
"""Field numbers, in ModelProto, GraphProto and TensorProto."""
VARINT, DELIMITED = 0, 2
FIXED_BYTES = {1: 8, 5: 4}
LARGE_BYTES = 2**16
PROTOBUF_BYTES = 2**31


class Span(NamedTuple):
    start: int
    length: int


class _Field(NamedTuple):
    tag: int
    start: int
    content: int
    end: int

    def holds(self, number: int) -> bool:
        return self.tag == number << 3 | DELIMITED


def split_off_weights(path: Path) -> tuple[bytes, dict[int, Span]]:
    """The model without its large initializers' raw data, and where that lies, by the initializers' positions.

    A file that is in any way unusual is given whole, for protobuf to judge.
    """
    if LARGE_BYTES < path.stat().st_size < PROTOBUF_BYTES:
        with map_file(path) as data:
            try:
                return _split(data)
            except ValueError:
                pass
    return path.read_bytes(), {}


def _split(data: mmap.mmap) -> tuple[bytes, dict[int, Span]]:
    [graph] = (field for field in _fields(data, 0, len(data)) if field.holds(GRAPH))
    initializers = (field for field in _fields(data, graph.content, graph.end) if field.holds(INITIALIZER))
    parts, spans, done = [], {}, graph.content
    for position, weight in enumerate(initializers):
        if weight.end - weight.content > LARGE_BYTES:
            raws = [field for field in _fields(data, weight.content, weight.end) if field.holds(RAW_DATA)]
            if len(raws) == 1 and (raw := raws[0]).end - raw.content > LARGE_BYTES:
                rest = data[weight.content : raw.start] + data[raw.end : weight.end]
                parts += [data[done : weight.start], _delimited(INITIALIZER, rest)]
                spans[position], done = Span(raw.content, raw.end - raw.content), weight.end
    parts.append(data[done : graph.end])
    return data[: graph.start] + _delimited(GRAPH, b"".join(parts)) + data[graph.end :], spans


def _fields(data: mmap.mmap, at: int, end: int) -> Iterator[_Field]:
    """Raises ValueError."""
    while at < end:
        start = at
        tag, content = _varint(data, at, end)
        if tag & 7 == DELIMITED:
            length, content = _varint(data, content, end)
            at = content + length
        else:
            at = _varint(data, content, end)[1] if tag & 7 == VARINT else content + FIXED_BYTES.get(tag & 7, end)
        if at > end:
            raise ValueError("a field does not end in its message")
        yield _Field(tag, start, content, at)


def _varint(data: mmap.mmap, at: int, end: int) -> tuple[int, int]:
    """With the position after it."""
    value = 0
    for place in range(at, min(end, at + 10)):
        value |= (data[place] & 0x7F) << 7 * (place - at)
        if data[place] < 0x80:
            return value, place + 1
    raise ValueError("a number does not end")


def _delimited(number: int, content: bytes) -> bytes:
    head, length = [number << 3 | DELIMITED], len(content)
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + content
