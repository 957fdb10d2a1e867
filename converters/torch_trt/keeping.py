"""Keeps recent compilations, since the same pieces come again with each sample."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from opblame.converters.torch_trt.compiling import Compiler

T = TypeVar("T")

KEPT_BYTES = 2**30
OVERHEAD_BYTES = 2**24


@dataclass(frozen=True)
class _Kept:
    made: Any
    size: int
    built: dict[Any, int] | None
    """The sizes that the builder was run for. Nothing else depends on a sample's sizes."""


class Shelf:
    def __init__(self) -> None:
        self._kept: dict[tuple[str, bool], _Kept] = {}

    def get(self, key: str, compiler: Compiler, weight_bytes: int, make: Callable[[], T]) -> T:
        place, built = (key, compiler.mode.gpu), dict(compiler.sizes) if compiler.mode.build else None
        kept = self._kept.pop(place, None)
        if not kept or (built is not None and kept.built != built):
            kept = None  # So that its memory is free for the next.
            kept = _Kept(make(), weight_bytes + OVERHEAD_BYTES, built)
        while self._kept and kept.size + sum(other.size for other in self._kept.values()) > KEPT_BYTES:
            del self._kept[next(iter(self._kept))]
        self._kept[place] = kept
        made: T = kept.made
        return made
