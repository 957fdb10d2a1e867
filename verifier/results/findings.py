"""A fault as a stage sees it: in the names of that stage's graph, with what is needed to show it again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from opblame.converters.process.runtime import Failure
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.execution.runner import Runner
from opblame.verifier.graph.structure import Node, Piece
from opblame.verifier.numerics.compare import Tolerance
from opblame.verifier.schema.report import Element, Kind, Severity, Stage

MESSAGE_CHARACTERS = 600


@dataclass(frozen=True)
class Evidence:
    runner: Runner
    piece: Piece
    feeds: Mapping[str, Tensor]
    expected: Mapping[str, Tensor]
    tolerances: Mapping[str, Tolerance]
    untouched: bool = False
    """Only the whole file shows the fault."""


@dataclass
class Fault:
    severity: Severity
    stage: Stage
    kind: Kind
    nodes: tuple[Node, ...]
    message: str
    worst: Element | None = None
    evidence: Evidence | None = None
    derived: tuple[Node, ...] = ()
    """What the nodes became, for a fault between two graphs."""
    layers: list[str] = field(default_factory=list)
    remedy: str = ""
    topic: str = ""
    """Faults on one topic are reported as one."""
    sample: str = ""
    eager: Values | None = None
    """The tensors of the PyTorch program, for a fault in exporting it."""
    among: tuple[Node, ...] = ()
    """The part of that program which shows the fault."""
    write: Callable[[Path], bool] | None = None
    """Writes a reproducer into the folder, where the target has a way of its own. False if it could not."""


def describe_failure(title: str, failure: Failure, reason: str = "") -> str:
    reason = reason or failure.message
    reason = reason if len(reason) <= MESSAGE_CHARACTERS else reason[:MESSAGE_CHARACTERS] + "..."
    if reason.startswith(title):
        return reason
    verb = {"build": "refuses it:", "run": "fails while running it:"}.get(failure.phase)
    return f"{title} {verb} {reason}" if verb else f"{title} {reason}"


def kind_of(failure: Failure) -> Kind:
    return "crash" if failure.phase in ("crash", "hang") else "unsupported"
