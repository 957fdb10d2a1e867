"""The commands of Torch-TensorRT's host."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, Protocol, TypedDict, final

from opblame.converters.process.messages import DeviceCommands, Phase, Stored, Unavailable

AT_WORK = "at-work"
"""A file in the child's folder that holds a `Work`, for the parent to read after a crash."""
Work = tuple[list[int], Phase, str]
"""The positions of the pieces at work, what is being done to them, and the node being converted."""
PieceEntry = tuple[list[str], list[str]]
"""The nodes, and the tensors to give."""


class ModeEntry(TypedDict):
    gpu: bool
    build: bool
    tf32: bool


@final
class PieceRan(TypedDict):
    values: Stored
    layers: dict[str, list[str]]
    fallbacks: dict[str, str]
    warnings: list[tuple[str, str]]
    helpers: NotRequired[list[str]]


@final
class PieceFailed(TypedDict):
    failed: Phase
    message: str
    node: str


@final
class Again(TypedDict):
    """For a piece that was not tried, or failed only in company."""

    again: bool


PieceOutcome = PieceRan | PieceFailed | Unavailable | Again


class Outcomes(TypedDict):
    outcomes: list[PieceOutcome]
    builds: int
    usable: bool
    """False where the child's GPU can do no more."""


class Reproducer(TypedDict):
    folder: str
    doubles: bool


class CompilerCommands(DeviceCommands, Protocol):
    """Each names its program, so that a child that was started again after a crash loads it again."""

    def load(self, model: str, settings: Mapping[str, Any]) -> None: ...

    def whole(self, model: str, feeds: Stored, mode: ModeEntry) -> Outcomes: ...

    def pieces(
        self, model: str, pieces: list[PieceEntry], traced: Stored, mode: ModeEntry, apart: bool
    ) -> Outcomes: ...

    def eager(
        self, model: str, piece: PieceEntry, traced: Stored, shakes: dict[str, Sequence[float]], seed: int, sign: int
    ) -> Stored | None: ...

    def ambiguity(self, model: str, node: str, traced: Stored, actual: Stored) -> Stored | None: ...

    def reproducer(self, model: str, piece: PieceEntry | None, traced: Stored) -> Reproducer: ...
