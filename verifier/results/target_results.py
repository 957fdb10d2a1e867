"""What has been learnt about one target, over all samples."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum

from opblame.converters.process.tensors import Tensor
from opblame.verifier.graph.structure import Node, in_order
from opblame.verifier.numerics.compare import Difference, largest_error
from opblame.verifier.results.findings import Fault
from opblame.verifier.schema.report import OutputResult


class Gap(IntEnum):
    """How much it matters that a node was not checked on a sample."""

    HARMLESS = 0
    """There is nothing to check, as with a random op."""
    UNLESS_CHECKED = 1
    """Another sample can make up for it."""
    SERIOUS = 2


@dataclass
class Book:
    name: str
    faults: list[Fault] = field(default_factory=list)
    measured: dict[Node, Difference] = field(default_factory=dict)
    missed: dict[Node, tuple[Gap, str]] = field(default_factory=dict)
    accumulated: dict[Node, float] = field(default_factory=dict)
    noise_db: dict[Node, float] = field(default_factory=dict)
    outputs: dict[str, OutputResult] = field(default_factory=dict)
    not_checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    builds: int = 0

    def blamed(self, errors_only: bool) -> set[Node]:
        faults = [fault for fault in self.faults if fault.severity == "error" or not errors_only]
        return {node for fault in faults for node in fault.nodes}

    def add(self, fault: Fault) -> None:
        """A fault that another sample has shown is not added again, though an error replaces a warning."""
        for known in list(self.faults):
            if fault.topic and (known.topic, known.severity) == (fault.topic, fault.severity):
                known.nodes = in_order((*known.nodes, *fault.nodes))
                known.derived = in_order((*known.derived, *fault.derived))
                return
            if fault.nodes and known.severity == "warning" and fault.severity == "error":
                if known.nodes and set(known.nodes) <= set(fault.nodes):
                    self.faults.remove(known)
            elif _repeats(fault, known):
                return
        self.faults.append(fault)


def _repeats(fault: Fault, known: Fault) -> bool:
    if not fault.nodes:
        return not known.nodes and known.severity in ("error", fault.severity) and known.kind == fault.kind
    return set(fault.nodes) <= set(known.nodes)


@dataclass
class Page:
    """One sample's entries in a book. A probe can only add warnings."""

    book: Book
    sample: str
    probe: bool
    faults: list[Fault] = field(default_factory=list)
    tolerated: bool = False
    """The outputs are within the tolerance that the user set."""

    def measure(self, nodes: Iterable[Node], difference: Difference) -> None:
        for node in () if self.probe else nodes:
            known = self.book.measured.get(node)
            if not known or difference.score > known.score:
                self.book.measured[node] = difference

    def spread(self, nodes: Iterable[Node], expected: Tensor, actual: Tensor | None) -> None:
        """Record the error of a tensor that was computed from the model's inputs, with nothing put right on the way."""
        if actual and actual.shape == expected.shape and not self.probe:
            error = largest_error(expected, actual)
            for node in nodes:
                self.book.accumulated[node] = max(error, self.book.accumulated.get(node, 0))

    def miss(self, nodes: Iterable[Node], reason: str, gap: Gap = Gap.SERIOUS) -> None:
        for node in () if self.probe else nodes:
            if node not in self.book.missed or gap > self.book.missed[node][0]:
                self.book.missed[node] = (gap, reason)

    def not_checked(self, reason: str) -> None:
        if not self.probe:
            self.book.not_checked.append(reason)

    @property
    def known(self) -> set[Node]:
        """The nodes at fault on earlier samples, of which this one can tell nothing new."""
        return self.book.blamed(errors_only=not self.probe)

    @property
    def has_error(self) -> bool:
        return any(fault.severity == "error" for fault in self.faults)

    def close(self) -> None:
        for fault in self.faults:
            fault = replace(fault, sample=self.sample)
            if self.probe:
                ops = sorted({node.op for node in fault.nodes})
                fault = replace(
                    fault, severity="warning", topic=f"probe {fault.stage} {fault.stage == 'precision' or ops}"
                )
            elif self.tolerated and fault.severity == "error" and fault.kind in ("values", "nan"):
                message = f"{fault.message}; the outputs are within the tolerance that you set"
                fault = replace(fault, severity="warning", message=message)
            self.book.add(fault)
        self.faults = []
