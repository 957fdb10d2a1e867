"""What `opblame fix` did: one versioned document. Cheap to import.

Stored ones must open in every later release, so keys are only ever added, and with a default.
"""

from typing import Literal

from pydantic import BaseModel

from opblame.verifier.schema.report import Report, Verdict

ChangeKind = Literal["op", "fusion", "export", "restore", "size", "file", "precision"]
Setback = Literal["differs", "refused", "wrong", "not_checked"]

MOST_NODES_DRAWN = 60


class GraphNode(BaseModel):
    """One node of a drawing. An edge joins the node that gives a tensor to each that takes it."""

    name: str
    op: str
    inputs: list[str]
    """Without weights."""
    outputs: list[str]


class Change(BaseModel):
    kind: ChangeKind
    rewrites: list[str]
    """The names of the rewrites, in the order in which they were applied."""
    summary: str
    """What was done, in a few words."""
    nodes: list[str] = []
    """The paths of the nodes that it is about."""
    ops: list[str] = []
    """The op of each of `nodes`."""
    targets: list[str] = []
    """Those that needed it."""
    exact: bool = True
    """False where the results change by more than rounding, so that only the metrics can judge it."""
    before: list[GraphNode] = []
    after: list[GraphNode] = []
    """The nodes that it took out and put in, each cut off at `MOST_NODES_DRAWN`."""
    added: int = 0
    """How many nodes it put in."""
    script: str = ""
    """Python that makes the same change in the user's own export script."""


class Attempt(BaseModel):
    """A rewrite that was tried on a fault which remains."""

    nodes: list[str]
    rewrite: str
    setback: Setback
    """It `differs` from the original on the references, or a target still refused it or got it wrong."""
    detail: str = ""


class Fix(BaseModel):
    format: Literal[1] = 1
    verdict: Verdict
    """`pass` means that the output was written, and passed on every target, on unseen inputs too."""
    files: list[str] = []
    """What was written: the model, and then its external data, if any. Unless it passed, this is the partial file."""
    changes: list[Change] = []
    attempts: list[Attempt] = []
    before: Report | None = None
    """Of the model as it was given. None where a lower precision was asked for, which there was no file of."""
    after: Report
    """Of the result, against the model. Unless it passed, this says what remains."""
    unseen: Report | None = None
    """Of the result on inputs that the search did not see, where it came that far."""
    notes: list[str] = []
    seconds: float = 0
