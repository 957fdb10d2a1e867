"""Puts aten probes to targets. They are saved and exported many at a time, since each export takes seconds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from opblame.converters import tensors
from opblame.converters.process import Child, CrashError
from opblame.converters.tensors import Values
from opblame.verifier.book import Book, Gap
from opblame.verifier.chain import Chain, link_export
from opblame.verifier.errors import InputError
from opblame.verifier.faults import Fault
from opblame.verifier.graph import Node, in_order
from opblame.verifier.inputs import Draw
from opblame.verifier.link import Link
from opblame.verifier.options import PROGRAM_TARGETS, Options, base_of
from opblame.verifier.program import Program
from opblame.verifier.report import ONNX
from opblame.verifier.source import SECONDS
from opblame.verifier.sweep.cases import Authority, OnnxCase
from opblame.verifier.sweep.onnx_probes import why_invalid
from opblame.verifier.sweep.onnx_trial import try_case
from opblame.verifier.sweep.probes import TYPES, Probe
from opblame.verifier.sweep.tally import RIGHT, Judgement, Tally, gravest
from opblame.verifier.verification import Verification
from opblame.verifier.workspace import Workspace

HOST = "opblame.converters.pytorch.probe_host"
BATCH = 64
"""Past this, the exporter's time for each probe grows, and so does that of a search."""
FALLS_BACK = "it falls back to PyTorch"


class SharedProgram(Program):
    """In a child that outlives it, since PyTorch takes seconds to start."""

    def __init__(self, space: Workspace, path: Path, child: Child) -> None:
        self._shared = child
        super().__init__(space, path, child.toolchain.name if child.toolchain else "")

    def _new_child(self) -> Child:
        return self._shared


@dataclass(frozen=True)
class Share:
    """One probe's part of a program."""

    probe: Probe
    nodes: frozenset[Node]
    outputs: tuple[str, ...]


@dataclass
class AtenTrial:
    space: Workspace
    child: Child
    tally: Tally

    def run(self, probes: Sequence[Probe], targets: list[str]) -> None:
        direct = [target for target in targets if base_of(target) in PROGRAM_TARGETS]
        through_onnx = [target for target in targets if target not in direct]
        for start in range(0, len(probes), BATCH):
            batch = probes[start : start + BATCH]
            for group in filter(None, (direct, through_onnx)):
                self._try(batch, [ONNX, *group] if group is through_onnx else group)
            for probe in batch:
                self.tally.advance(probe.label)

    def _try(self, probes: Sequence[Probe], targets: list[str]) -> None:
        """A batch is halved until all that goes wrong in it belongs to one probe."""
        if trouble := self._try_together(probes, targets):
            if len(probes) == 1:
                self._skip(probes[0], targets, Judgement("not_checked", trouble, is_gap=True))
            else:
                self._try(probes[: len(probes) // 2], targets)
                self._try(probes[len(probes) // 2 :], targets)

    def _try_together(self, probes: Sequence[Probe], targets: list[str]) -> str:
        """Tallies all of the probes, or none and returns why."""
        try:
            path, rejected = self._save(probes)
            program = SharedProgram(self.space, path, self.child) if path else None
        except InputError as error:
            return str(error)
        taken = [probe for probe in probes if probe.label.name not in rejected]
        if program and (trouble := self._judge(Chain(self.space, program.graph, program), taken, targets)):
            return trouble
        for probe in probes:
            if why := rejected.get(probe.label.name):
                self._skip(probe, targets, Judgement("not_checked", why))
        return ""

    def _save(self, probes: Sequence[Probe]) -> tuple[Path | None, dict[str, str]]:
        def stored(probe: Probe, constant: bool) -> object:
            arrays = {each.name: probe.array(each) for each in probe.operands if each.constant == constant}
            kept.append(self.space.store(arrays))
            return tensors.to_json(kept[-1])

        kept: list[Values] = []
        described = [
            {
                "name": probe.label.name,
                "call": probe.call,
                "constants": stored(probe, constant=True),
                "inputs": stored(probe, constant=False),
                "dynamic": {operand.name: probe.dynamic_axes(operand) for operand in probe.operands},
            }
            for probe in probes
        ]
        try:
            reply = self.child.call("save_probes", SECONDS, probes=described, types=TYPES)
        except CrashError as error:
            reply = {"failure": f"PyTorch {error}"}
        if "failure" in reply:
            raise InputError(reply["failure"])
        return Path(reply["path"]) if "path" in reply else None, reply["rejected"]

    def _judge(self, chain: Chain, probes: Sequence[Probe], targets: list[str]) -> str:
        assert chain.program
        if ONNX in targets:
            link, chain.faults = link_export(self.space, chain.program)
            chain.links += [link] if link else []
            if not link and len(probes) > 1:
                return "the export fails"
        arrays = [probe.array(each) for probe in probes for each in probe.operands if not each.constant]
        draw = Draw("the probe", "given", dict(zip((value.name for value in chain.model.inputs), arrays, strict=True)))
        verification = Verification(chain, [] if ONNX in targets else targets, Options(), lambda _: None)
        if rejected := verification.check(draw):
            return f"PyTorch rejects it: {rejected}"
        shares, ledger = _shares(chain, probes), verification.ledger
        books = [ledger.books[target] for target in targets if target in ledger.books]
        for book in books if len(probes) > 1 else ():
            owners = [set(ledger.own(fault.nodes)) for fault in book.faults]
            if book.not_checked or not all(own and any(own <= share.nodes for share in shares) for own in owners):
                return "a fault belongs to no single probe"
        eager = chain.program.trace(self.space.store(draw.arrays), outputs_only=True)
        if isinstance(eager, str):
            return eager
        for share in shares:
            for book in books:
                judgement = _judgement(verification, book, share)
                if book.name == ONNX:
                    self._pass_on(chain, share, eager, judgement, targets[1:])
                else:
                    self.tally.add(share.probe.label, book.name, judgement, chain)
        return ""

    def _pass_on(self, chain: Chain, share: Share, eager: Values, export: Judgement, targets: list[str]) -> None:
        """Each target gets what the probe became as a model of its own, and only if that is right."""
        label = share.probe.label
        if export.outcome in ("right", "disputed"):
            case = _exported(self.space, chain.links[0], share, eager)
            if not (why := why_invalid(case.model)):
                self.tally.add(label, ONNX, export, chain)
                try_case(self.space, case, targets, self.tally)
                return
            message = f"What it became is not valid ONNX: {why}"
            export = gravest([Fault("error", "export", "dtype", in_order(share.nodes), message, eager=eager)])
        self.tally.add(label, ONNX, export, chain)
        reason = f"its export to ONNX is {export.outcome.replace('_', ' ')}"
        self._skip(share.probe, targets, Judgement("not_checked", reason))

    def _skip(self, probe: Probe, targets: list[str], judgement: Judgement) -> None:
        for target in targets:
            self.tally.add(probe.label, target, judgement)


def _shares(chain: Chain, probes: Sequence[Probe]) -> list[Share]:
    graph, inputs, shares = chain.model, iter(chain.model.inputs), []
    for probe in probes:
        own = {next(inputs).name for operand in probe.operands if not operand.constant}
        reached = own | graph.tainted(node for name in own for node in graph.consumers[name])
        outputs = tuple(name for name in graph.outputs if name in reached)
        made = graph.closure(reached, ())
        shares.append(Share(probe, frozenset(made.nodes), outputs))
    return shares


def _judgement(verification: Verification, book: Book, share: Share) -> Judgement:
    ledger = verification.ledger
    if faults := [fault for fault in book.faults if share.nodes.issuperset(ledger.own(fault.nodes))]:
        return gravest(faults)
    if book.not_checked:
        return Judgement("not_checked", book.not_checked[0], is_gap=True)
    gaps = [gap for node, gap in ledger.gaps(book).items() if not share.nodes.isdisjoint(ledger.own([node]))]
    gap, reason = max(gaps, default=(Gap.HARMLESS, "nothing of it was compared"))
    if reason.startswith(FALLS_BACK):
        return Judgement("refused", reason)
    if gap == Gap.HARMLESS and not share.nodes.isdisjoint(ledger.own(book.measured)):
        return RIGHT
    return Judgement("not_checked", reason, is_gap=gap == Gap.SERIOUS)


def _exported(space: Workspace, link: Link, share: Share, eager: Values) -> OnnxCase:
    graph = link.derived
    outputs = {name: tensor for name, tensor in link.outputs.items() if tensor in share.outputs}
    piece = graph.closure(outputs, ())
    read = {*piece.inputs, *outputs}
    model = onnx.ModelProto()
    model.CopyFrom(graph.shell)
    model.graph.name = "probe"
    model.graph.node.extend(node.proto for node in piece.nodes)
    model.graph.initializer.extend(weight for name, weight in graph.weights.items() if name in read)
    inputs = [value.name for value in graph.inputs if value.name in read]
    model.graph.input.extend(onnx.helper.make_value_info(name, graph.types[name]) for name in inputs)
    model.graph.output.extend(onnx.helper.make_value_info(name, graph.declared[name]) for name in outputs)
    feeds = {name: eager[link.inputs[name]].array() for name in inputs}
    authority = Authority("PyTorch", {name: eager[tensor].array() for name, tensor in outputs.items()})
    return OnnxCase(share.probe.label, model, feeds, authority)
