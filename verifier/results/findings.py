"""A finding as a stage sees it: in the names of that stage's graph, with what is needed to show it again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from opblame.converters.process.runtime import Failure
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.execution.aten_runner import AtenRunner
from opblame.verifier.execution.runner import Runner
from opblame.verifier.graph.structure import Node, Piece
from opblame.verifier.numerics.compare import Difference, Tolerance
from opblame.verifier.schema.reasons import Caveat, Remedy
from opblame.verifier.schema.report import Element, Kind, Severity, Stage

MESSAGE_CHARACTERS = 600
REFUSALS: tuple[Kind, ...] = ("unsupported", "crash")


@dataclass(frozen=True)
class Variant:
    """How a group of nodes is cut out."""

    dynamic: bool = False
    """With the model's own dynamic axes, and not the sizes at hand."""
    padded: bool = False
    """With harmless ops around it, for an optimiser that spares a graph's first and last nodes."""


@dataclass(frozen=True)
class Evidence:
    runner: Runner
    piece: Piece
    feeds: Mapping[str, Tensor]
    expected: Mapping[str, Tensor]
    tolerances: Mapping[str, Tolerance]
    untouched: bool = False
    """Only the whole file shows the fault."""


@dataclass(frozen=True)
class CompilerEvidence:
    """For a target that takes the program itself."""

    runner: AtenRunner
    piece: Piece | None
    """None for the untouched program."""
    values: Values


@dataclass(eq=False)
class Finding:
    stage: Stage
    kind: Kind
    nodes: tuple[Node, ...]
    message: str
    worst: Element | None = None
    evidence: Evidence | None = None
    caveat: Caveat | None = None
    """Why it is only a warning."""
    topic: object = None
    """Findings with one caveat, or none, and one topic are reported as one."""
    harms: tuple[Kind, ...] = ()
    """The warning becomes an error if an output behind it is wrong in one of these ways."""
    variant: Variant | None = None
    """How its nodes were cut out, if they are right alone."""
    forced: bool = False
    """It was found in a branch that the sample does not take, so a sample that does has the last word."""
    derived: tuple[Node, ...] = ()
    """What the nodes became, for a fault between two graphs."""
    layers: list[str] = field(default_factory=list)
    remedy: Remedy | None = None
    cause: str = ""
    advice: str = ""
    waiver: str = ""
    sample: str = ""
    requirement: str = ""
    eager: Values | None = None
    """The tensors of the program, for a fault in exporting it."""
    among: tuple[Node, ...] = ()
    """The part of that program which shows the fault."""
    compiled: CompilerEvidence | None = None

    @classmethod
    def of(cls, stage: Stage, nodes: tuple[Node, ...], symptom: Difference | Failure, title: str = "") -> "Finding":
        """An error. `title` is that of the runtime which failed."""
        if isinstance(symptom, Difference):
            return cls(stage, symptom.kind, nodes, symptom.message, symptom.worst)
        reason = next((symptom.nodes[key] for n in nodes for key in (n.name, n.key) if key in symptom.nodes), "")
        kind: Kind = "crash" if symptom.phase in ("crash", "hang") else "unsupported"
        return cls(stage, kind, nodes, describe_failure(title, symptom, reason))

    def escalate(self, consequence: str) -> None:
        """Make an error of a warning that has turned out to do harm."""
        if self.caveat in (Caveat.HARMLESS_LOSS, Caveat.NOISY):  # As errors, each has a remedy of its own.
            self.topic = None
        elif self.caveat:
            self.message += f". {consequence}"
        self.caveat = None

    def tolerate(self) -> None:
        """Make a warning of an error in values that the user's tolerance covers."""
        if self.kind in ("values", "nan"):
            self.caveat, self.topic = Caveat.TOLERATED, None
            self.message += "; the outputs are within the tolerance that you set"

    def as_float64(self) -> "Finding":
        """As a warning that its node computes float64 in float32."""
        harms: tuple[Kind, ...] = ("dtype", "values", "nan")
        return replace(self, kind="dtype", caveat=Caveat.FLOAT64, topic=Caveat.FLOAT64, harms=harms)

    def unconfirmed(self) -> "Finding":
        """As a warning, where the run was stopped before the step that might have cleared it."""
        message = f"{self.message}. The run was stopped before this could be looked into"
        return replace(self, message=message, caveat=Caveat.UNCONFIRMED, topic=None, forced=False)

    @property
    def is_unconfirmed(self) -> bool:
        return self.caveat == Caveat.UNCONFIRMED

    @property
    def severity(self) -> Severity:
        return "warning" if self.caveat else "error"


def describe_failure(title: str, failure: Failure, reason: str = "") -> str:
    reason = reason or failure.message
    reason = reason if len(reason) <= MESSAGE_CHARACTERS else reason[:MESSAGE_CHARACTERS] + "..."
    if reason.startswith(title):
        return reason
    verb = {"build": "refuses it:", "run": "fails while running it:"}.get(failure.phase)
    return f"{title} {verb} {reason}" if verb else f"{title} {reason}"
