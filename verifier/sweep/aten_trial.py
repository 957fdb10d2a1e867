"""Puts aten probes to targets. They are saved and exported many at a time, since each export takes seconds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from opblame.converters.process import tensors
from opblame.converters.process.messages import Stored
from opblame.converters.process.parent import Child, CrashError
from opblame.converters.process.tensors import Values
from opblame.converters.pytorch.messages import ProbeCommands, ProbeEntry
from opblame.converters.specs import declared
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.structure import Node, in_order
from opblame.verifier.inputs import Sample
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.obligations import Output
from opblame.verifier.results.report_builder import ReportBuilder
from opblame.verifier.results.target_results import TargetResults
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.reasons import Reason
from opblame.verifier.schema.report import ONNX
from opblame.verifier.sources.conversion import Conversion
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.sources.program import Program
from opblame.verifier.sources.source import SECONDS
from opblame.verifier.stages.tracker import Tracker
from opblame.verifier.stages.verification import Verification
from opblame.verifier.sweep.cases import Authority, OnnxCase
from opblame.verifier.sweep.onnx_probes import why_invalid
from opblame.verifier.sweep.onnx_trial import Trial
from opblame.verifier.sweep.probes import TYPES, Probe
from opblame.verifier.sweep.tally import Judgement, Tally, gravest, judgement_of, unchecked

HOST = "opblame.converters.pytorch.probe_host"
BATCH = 64
"""Past this, the exporter's time for each probe grows, and so does that of a search."""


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
        direct = [target for target in targets if declared(target).takes == "program"]
        through_onnx = [target for target in targets if target not in direct]
        for start in range(0, len(probes), BATCH):
            batch = probes[start : start + BATCH]
            if direct:
                self._try(batch, direct)
            if through_onnx:
                self._try(batch, [ONNX, *through_onnx])
            for probe in batch:
                self.tally.advance(probe.label)

    def _try(self, probes: Sequence[Probe], targets: list[str]) -> None:
        """A batch is halved until all that goes wrong in it can be put down to probes."""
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
        if program and (trouble := self._judge(Conversions(self.space, program.graph, program), taken, targets)):
            return trouble
        for probe in probes:
            if why := rejected.get(probe.label.name):
                self._skip(probe, targets, Judgement("not_checked", why))
        return ""

    def _save(self, probes: Sequence[Probe]) -> tuple[Path | None, dict[str, str]]:
        def stored(probe: Probe, constant: bool) -> Stored:
            arrays = {each.name: probe.array(each) for each in probe.operands if each.constant == constant}
            kept.append(self.space.store(arrays))
            return tensors.to_json(kept[-1])

        kept: list[Values] = []
        described: list[ProbeEntry] = [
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
            reply = self.child.ask(ProbeCommands, SECONDS).save_probes(described, TYPES)
        except CrashError as error:
            reply = {"failure": f"PyTorch {error}"}
        if "failure" in reply:
            raise InputError(reply["failure"])
        return Path(reply["path"]) if "path" in reply else None, reply["rejected"]

    def _judge(self, conversions: Conversions, probes: Sequence[Probe], targets: list[str]) -> str:
        assert conversions.program
        if ONNX in targets:
            conversions.add_export()
            if not conversions.steps and len(probes) > 1:
                return "the export fails"
        arrays = [probe.array(each) for probe in probes for each in probe.operands if not each.constant]
        names = [value.name for value in conversions.model.inputs]
        sample = Sample("the probe", "given", dict(zip(names, arrays, strict=True)))
        verification = Verification(
            conversions, [] if ONNX in targets else targets, Options(), Tracker(conversions.space.stop)
        )
        if verification.check(sample) is None:
            return f"PyTorch rejects it: {verification.rejected[sample.name]}"
        shares, builder = _shares(conversions, probes), verification.builder
        stages = [stage for stage in builder.stages if stage.name in targets]
        blamed = [set(builder.own(finding.nodes)) for stage in stages for finding in stage.findings]
        if len(probes) > 1 and (any(map(_is_obstructed, stages)) or not all(blamed)):
            return "a fault belongs to no probe"
        eager = conversions.program.trace(self.space.store(sample.arrays), outputs_only=True)
        if isinstance(eager, str):
            return eager
        again = []
        for share in shares:
            judgements = {stage.name: _judgement(builder, stage.name, share) for stage in stages}
            trial = None
            if ONNX in judgements and judgements[ONNX].outcome in ("right", "disputed"):
                trial, judgements[ONNX] = self._cut_out(conversions, share, eager, judgements[ONNX])
            # The exporter sees the batch as one program. A target that takes programs tries a suspect alone itself.
            in_doubt = ONNX in judgements and (
                judgements[ONNX].outcome in ("wrong", "crashed") or (trial and not trial.confirmed)
            )
            is_entangled = any(nodes & share.nodes and nodes - share.nodes for nodes in blamed)
            if len(probes) > 1 and (in_doubt or is_entangled or any(each.is_gap for each in judgements.values())):
                again.append(share.probe)
                continue
            for target, judgement in judgements.items():
                self.tally.add(share.probe.label, target, judgement, conversions)
            if trial:
                trial.run(targets[1:], self.tally)
            elif ONNX in judgements:
                reason = f"its export to ONNX is {judgements[ONNX].outcome.replace('_', ' ')}"
                self._skip(share.probe, targets[1:], Judgement("not_checked", reason))
        for probe in again:  # Only what a probe does alone is held against anyone.
            self._try([probe], targets)
        return ""

    def _cut_out(
        self, conversions: Conversions, share: Share, eager: Values, export: Judgement
    ) -> tuple[Trial | None, Judgement]:
        """What the probe became, as a model of its own. A target can't be blamed for refusing an invalid one."""
        case = _exported(conversions.steps[0], share, eager)
        if why := why_invalid(case.model):
            message = f"What it became is not valid ONNX: {why}"
            return None, gravest([Finding("export", "dtype", in_order(share.nodes), message, eager=eager)])
        return Trial(self.space, case), export

    def _skip(self, probe: Probe, targets: list[str], judgement: Judgement) -> None:
        for target in targets:
            self.tally.add(probe.label, target, judgement)


def _shares(conversions: Conversions, probes: Sequence[Probe]) -> list[Share]:
    graph, inputs, shares = conversions.model, iter(conversions.model.inputs), []
    for probe in probes:
        own = {next(inputs).name for operand in probe.operands if not operand.constant}
        reached = own | graph.tainted(node for name in own for node in graph.consumers[name])
        outputs = tuple(name for name in graph.outputs if name in reached)
        made = graph.closure(reached, ())
        shares.append(Share(probe, frozenset(made.nodes), outputs))
    return shares


def _is_obstructed(stage: TargetResults) -> bool:
    """Whether something was left unchecked that is no single node's, such as the outputs."""
    outputs = [gap for about, gap in stage.obligations.open.items() if isinstance(about, Output)]
    return bool(stage.obligations.obstacles) or any(gap.reason == Reason.NOT_EVALUATED for gap in outputs)


def _judgement(builder: ReportBuilder, target: str, share: Share) -> Judgement:
    stages = builder.stages_of(target)
    if findings := [
        each for stage in stages for each in stage.findings if share.nodes.issuperset(builder.own(each.nodes))
    ]:
        return gravest(findings)
    for obstacle in (gap for stage in stages for gap in stage.obligations.obstacles):
        return unchecked(obstacle)
    obligations = builder.obligations_by_node(target)
    return judgement_of([each for node in share.nodes for each in obligations.get(node, ())])


def _exported(conversion: Conversion, share: Share, eager: Values) -> OnnxCase:
    graph = conversion.derived
    outputs = {name: tensor for name, tensor in conversion.outputs.items() if tensor in share.outputs}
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
    feeds = {name: eager[conversion.inputs[name]].array() for name in inputs}
    authority = Authority("PyTorch", {name: eager[tensor].array() for name, tensor in outputs.items()})
    return OnnxCase(share.probe.label, model, feeds, authority)
