"""ONNX's sequences, maps and optionals, each held as one flat array with a layout.

All the tensors in such a value have one type. Laid end to end, they are stored and compared like any other array, and
the layout says where each element belongs. An optional that has a value is simply that value.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from .backend import Array

Key = str | int
MOST_KEYS_SHOWN = 6


class Layout(NamedTuple):
    kind: Literal["tensor", "sequence", "map", "none"]
    shape: tuple[int, ...] = ()
    """Of a tensor."""
    items: tuple["Layout", ...] = ()
    keys: tuple[Key, ...] = ()
    """Of a map, sorted, one for each item."""

    @classmethod
    def from_json(cls, fields: Any) -> "Layout":
        kind, shape, items, keys = fields
        return cls(kind, tuple(shape), tuple(map(cls.from_json, items)), tuple(keys))

    def tensors(self, place: str = "") -> Iterator[tuple[str, tuple[int, ...]]]:
        """The place of each, as in `[2]['cat']`, and its shape."""
        if self.kind == "tensor":
            yield place, self.shape
        for key, item in zip(self.keys or range(len(self.items)), self.items, strict=True):
            yield from item.tensors(f"{place}[{key!r}]")

    def place_of(self, position: int) -> str:
        """Of an element of the flat array."""
        for place, shape in self.tensors():
            if position < math.prod(shape):
                return place + (str([int(at) for at in np.unravel_index(position, shape)]) if shape else "")
            position -= math.prod(shape)
        raise IndexError(position)

    def describe(self, element: str) -> str:
        """As in `sequence of 3 float32[2,4]`. The first item stands for all."""
        if self.kind == "tensor":
            return f"{element}[{','.join(map(str, self.shape))}]"
        if self.kind == "none":
            return "none"
        if not self.items:
            return f"empty {self.kind}"
        return f"{self.kind} of {len(self.items)} {self.items[0].describe(element)}"


class Container(np.ndarray[Any, Any]):
    """What numpy derives from one has no layout, and counts as a plain array."""

    layout: Layout | None = None


def with_layout(flat: Array, layout: Layout | None) -> Array:
    if layout is None:
        return flat
    container = flat.view(Container)
    container.layout = layout
    return container


def layout_of(array: Array) -> Layout | None:
    return array.layout if isinstance(array, Container) else None


def pack(value: object, dtype: Any = None) -> Array:
    """Of an array, or of lists, dicts and None as runtimes give them. `dtype` is that of Python's own numbers in it."""
    if not isinstance(value, list | tuple | Mapping | None):
        return np.asarray(value)
    tensors: list[Array] = []

    def walk(part: object) -> Layout:
        if part is None:
            return Layout("none")
        if isinstance(part, list | tuple):
            return Layout("sequence", items=tuple(map(walk, part)))
        if isinstance(part, Mapping):
            plain = {key.item() if isinstance(key, np.generic) else key: item for key, item in part.items()}
            keys = tuple(sorted(plain))
            return Layout("map", items=tuple(walk(plain[key]) for key in keys), keys=keys)
        tensors.append(np.asarray(part, dtype if type(part) in (int, float) else None))
        return Layout("tensor", tensors[-1].shape)

    layout = walk(value)
    flat = np.concatenate([tensor.reshape(-1) for tensor in tensors]) if tensors else np.empty(0, dtype or np.float32)
    return with_layout(flat, layout)


def unpack(array: Array, keep_types: bool = False) -> Any:
    """As runtimes take it: an array, a list, a dict or None. A dict holds Python's own scalars, unless `keep_types`."""
    if not (layout := layout_of(array)):
        return array
    flat, start = np.array(array, object if array.dtype.kind == "U" else None), 0

    def build(part: Layout) -> Any:
        nonlocal start
        if part.kind == "tensor":
            start += (size := math.prod(part.shape))
            return flat[start - size : start].reshape(part.shape)
        items = [build(item) for item in part.items]
        if part.kind == "map":
            if not keep_types:
                items = [item.item() if isinstance(item, np.ndarray) and item.size == 1 else item for item in items]
            return dict(zip(part.keys, items, strict=True))
        return items if part.kind == "sequence" else None

    return build(layout)


def mismatch(expected: Layout, actual: Layout, place: str = "") -> str:
    """The first way in which two layouts differ; empty if they do not."""
    if expected == actual:
        return ""
    if (expected.kind, expected.shape, expected.keys, len(expected.items)) == (
        actual.kind,
        actual.shape,
        actual.keys,
        len(actual.items),
    ):
        places = (f"{place}[{key!r}]" for key in expected.keys or range(len(expected.items)))
        return next(filter(None, map(mismatch, expected.items, actual.items, places)))
    return f"expected {_outline(expected, actual)}{f' at {place}' if place else ''}, got {_outline(actual, expected)}"


def _outline(layout: Layout, other: Layout) -> str:
    if layout.kind == "map":
        keys = sorted(layout.keys, key=set(other.keys).__contains__)
        more = ", ..." if len(keys) > MOST_KEYS_SHOWN else ""
        return f"a map of {len(keys)} with the keys {', '.join(map(repr, keys[:MOST_KEYS_SHOWN]))}{more}"
    if layout.kind == "sequence":
        return f"a sequence of {len(layout.items)}"
    return f"a tensor of shape {list(layout.shape)}" if layout.kind == "tensor" else "no value"
