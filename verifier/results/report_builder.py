"""Turns the books, which speak of derived graphs, into a report's rows, which speak of the user's model."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx
from onnx import helper

from opblame.converters.process.tensors import Tensor, type_name
from opblame.verifier.graph.structure import Graph, Node, in_order
from opblame.verifier.numerics.compare import number_of
from opblame.verifier.results.findings import Fault
from opblame.verifier.results.target_results import Book, Gap
from opblame.verifier.schema.report import Finding, OpResult, Status, TargetResult, Verdict

NAMES_SHOWN = 3
ATTRIBUTE_CHARACTERS = 40
DEAD = "no output depends on it"
FOLDED = "it was checked as part of another node, into which it was folded"
NOT_RUN = "no sample could be run"


@dataclass
class Ledger:
    model: Graph
    books: dict[str, Book] = field(default_factory=dict)
    origins: dict[Node, tuple[Node, ...]] = field(default_factory=dict)
    """For a node of a derived graph, the nodes of the graph before it that it came from."""
    signatures: dict[Node, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._own = set(self.model.nodes)

    def book(self, target: str) -> Book:
        return self.books.setdefault(target, Book(target))

    def sign(self, values: Mapping[str, Tensor]) -> None:
        self.signatures = self.signatures or {node: _signature(self.model, node, values) for node in self.model.nodes}

    def own(self, nodes: Iterable[Node]) -> tuple[Node, ...]:
        """The user's nodes that these came from."""
        return in_order(
            n for node in nodes for n in ((node,) if node in self._own else self.own(self.origins.get(node, ())))
        )

    def finding(self, book: Book, fault: Fault) -> Finding:
        nodes = self.own(fault.nodes)
        derived = [node for node in fault.nodes if node not in self._own] or list(fault.derived)
        return Finding(
            severity=fault.severity,
            target=book.name,
            stage=fault.stage,
            kind=fault.kind,
            nodes=[node.name for node in nodes],
            ops=[node.op for node in nodes],
            message=fault.message,
            sample=fault.sample,
            worst=fault.worst,
            onnx_nodes=[] if fault.stage == "precision" and self.model.is_onnx else [node.name for node in derived],
            layers=fault.layers,
            module=next((node.module for node in nodes if node.module), ""),
            source=next((node.source for node in nodes if node.source), ""),
            remedy=fault.remedy,
        )

    def gaps(self, book: Book) -> dict[Node, tuple[Gap, str]]:
        """The nodes, of any graph, that stay unchecked."""
        blamed = book.blamed(errors_only=True)
        return {
            node: (gap, reason)
            for node, (gap, reason) in book.missed.items()
            if node not in blamed and (gap == Gap.SERIOUS or node not in book.measured)
        }

    def result(self, book: Book) -> TargetResult:
        by_reason = defaultdict(list)
        for node, (gap, reason) in self.gaps(book).items():
            if gap > Gap.HARMLESS:
                by_reason[reason].append(node)
        not_checked = list(dict.fromkeys(book.not_checked))
        for reason, nodes in by_reason.items():
            names = [node.name for node in self.own(nodes) or nodes]
            more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
            not_checked.append(f"{', '.join(names[:NAMES_SHOWN])}{more}: {reason}")
        failed = any(fault.severity == "error" for fault in book.faults)
        if not (book.measured or book.outputs or failed or not_checked):
            not_checked.append("no op has values that can be checked" if book.missed else NOT_RUN)
        verdict: Verdict = "fail" if failed else "incomplete" if not_checked else "pass"
        notes = list(dict.fromkeys(book.notes))
        return TargetResult(name=book.name, verdict=verdict, builds=book.builds, not_checked=not_checked, notes=notes)

    def rows(self, book: Book) -> list[OpResult]:
        guilty, doubted = (set(self.own(book.blamed(errors_only))) for errors_only in (True, False))
        victims = self.model.descendants(guilty)
        by_score = sorted(book.measured.items(), key=lambda item: item[1].score)
        measured = {own: difference for node, difference in by_score for own in self.own([node])}
        by_gap = sorted(self.gaps(book).items(), key=lambda item: item[1][0])
        missed = {own: reason for node, (_, reason) in by_gap for own in self.own([node])}
        noise = {own: db for node, db in book.noise_db.items() for own in self.own([node])}
        spread = {own: error for node, error in book.accumulated.items() for own in self.own([node])}
        rows = []
        for node in self.model.nodes:
            reason = missed.get(node, "")
            if node not in measured and not reason and node not in doubted:
                reason = DEAD if node not in self.model.live else FOLDED if book.measured else NOT_RUN
            status: Status = (
                "not_checked" if reason not in ("", FOLDED) else "downstream" if node in victims else "agrees"
            )
            status = "guilty" if node in guilty else "disputed" if node in doubted else status
            difference = measured.get(node)
            rows.append(
                OpResult(
                    target=book.name,
                    node=node.name,
                    op=node.op,
                    status=status,
                    error=number_of(difference.error) if difference and difference.error is not None else None,
                    allowed=difference.allowed if difference else None,
                    accumulated=number_of(spread[node]) if node in spread else None,
                    noise_db=noise.get(node),
                    reason="" if node in doubted else reason,
                    signature=self.signatures.get(node, ""),
                    inputs=list(dict.fromkeys(p.name for name in node.inputs if (p := self.model.producer.get(name)))),
                )
            )
        return rows


def _signature(graph: Graph, node: Node, values: Mapping[str, Tensor]) -> str:
    def operand(name: str) -> str:
        if weight := graph.weights.get(name):
            dtype = type_name(helper.tensor_dtype_to_np_dtype(weight.data_type))
            return f"const {dtype}[{','.join(map(str, weight.dims))}]"
        return values[name].describe() if name in values else "?"

    attributes = []
    for attribute in node.proto.attribute:
        if attribute.type not in (onnx.AttributeProto.GRAPH, onnx.AttributeProto.TENSOR) and attribute.type:
            value = helper.get_attribute_value(attribute)
            text = (
                value.decode(errors="replace")
                if isinstance(value, bytes)
                else f"{value:g}"
                if isinstance(value, float)
                else str(value)
            )
            attributes.append(f"{attribute.name}={text[:ATTRIBUTE_CHARACTERS]}")
    operands = ", ".join(operand(name) for name in node.proto.input or node.inputs if name)
    return " ".join([f"({operands})", *attributes])
