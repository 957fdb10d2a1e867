"""Exports a program again: without the exporter's optimiser, or with the ops that it gets wrong decomposed."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from opblame.verifier.fixing.editing import Names, rename_tensors
from opblame.verifier.fixing.files import open_draft
from opblame.verifier.fixing.rounds import Round
from opblame.verifier.fixing.task import Repair
from opblame.verifier.graph.structure import Node
from opblame.verifier.schema.fix import Attempt, Change, GraphNode, Setback
from opblame.verifier.schema.reasons import Caveat
from opblame.verifier.schema.report import ONNX
from opblame.verifier.sources.program import TorchSource
from opblame.verifier.sources.script import Script
from opblame.verifier.sources.source import Export, Source
from opblame.verifier.stages.stage import Progress

ATEN = re.compile(r"aten(?:\.|::)(\w+?)_?(?:\.\w+)?")
MOST_CHECKS = 12


def aten_name(node: Node) -> str:
    """Without its overload, and for an op that writes in place that of the one which does not."""
    return match[1] if (match := ATEN.fullmatch(node.op)) else ""


@dataclass
class Reexporting:
    """It remembers what it has chosen, since a later round may show more faults."""

    program: Source
    folder: Path
    check: Callable[[onnx.ModelProto], Round]
    """Against the program alone, probes included."""
    progress: Progress
    optimize: bool = True
    chosen: dict[str, str] = field(default_factory=dict)
    attempts: dict[str, list[Attempt]] = field(default_factory=dict)
    _nodes: dict[str, list[Node]] = field(default_factory=dict)
    _untried: dict[str, list[str]] = field(default_factory=dict)
    _optimised_away: list[Node] = field(default_factory=list)

    def run(self, round: Round) -> Repair | None:
        start, errors = (self.optimize, dict(self.chosen)), round.conversion_errors
        spoilt = [each for each in errors if each.remedy and each.remedy.action == "export_option"]
        self._optimised_away += [node for finding in spoilt for node in finding.nodes]
        self.optimize &= not spoilt
        wrong = self._ops(
            [node for finding in errors if finding not in spoilt for node in finding.nodes] + round.invalid
        )
        best: Repair | None = None
        fewest = len(errors) + len(round.invalid)
        for _ in range(MOST_CHECKS):
            before = self.optimize, dict(self.chosen)
            export = self._advance(wrong)
            if (self.optimize, self.chosen) == before and not spoilt:
                if not (self.optimize and self.program.unoptimised):
                    break
                self.optimize, self._optimised_away = False, [node for op in wrong for node in self._nodes[op]]
                export = self._export()
            spoilt = []
            if not export.path or export.unsupported:
                continue
            trial = self.check(model := self._named(export))
            wrong = self._still_wrong(trial)
            left = len(trial.conversion_errors) + len(trial.invalid)
            if left < fewest and not self.chosen.keys() & set(wrong):
                best, fewest = Repair(model, self._changes()), left
                start = self.optimize, dict(self.chosen)
            if not (wrong or trial.conversion_errors):
                break
        self.optimize, self.chosen = start
        return best

    def _ops(self, nodes: list[Node]) -> list[str]:
        for node in nodes:
            if node not in (listed := self._nodes.setdefault(aten_name(node), [])):
                listed.append(node)
        return list(dict.fromkeys(map(aten_name, nodes)))

    def _still_wrong(self, trial: Round) -> list[str]:
        """A decomposition must be right on the probes too."""
        builder, wrong = trial.checked.verification.builder, self._ops(trial.invalid)
        for finding in (finding for stage in builder.stages_of(ONNX) for finding in stage.findings):
            for node in builder.own(finding.nodes):
                is_chosen = (op := aten_name(node)) in self.chosen
                if not finding.caveat or (finding.caveat == Caveat.PROBE and is_chosen):
                    wrong += self._ops([node])
                    if is_chosen:
                        self._note(op, "differs", f"on {finding.sample}: {finding.message}")
        return list(dict.fromkeys(wrong))

    def _advance(self, wrong: list[str]) -> Export:
        """Gives each op its next decomposition that can be exported. To save exports, all are first tried at once."""
        if not isinstance(self.program, TorchSource):
            return self._export()
        for op in (op for op in wrong if op not in self._untried):
            self._untried[op] = list(self.program.decompositions(op)) if op else []
        before, export = dict(self.chosen), None
        if len(wrong) > 1 and all(self._untried[op] for op in wrong):
            self.progress(f"Exporting with {len(wrong)} ops decomposed")
            self.chosen |= {op: self._untried[op][0] for op in wrong}
            if (export := self._export()).path and not export.unsupported:
                self._untried |= {op: self._untried[op][1:] for op in wrong}
                return export
            self.chosen = before
        for op in wrong:
            export = self._next(op, sum(len(self._nodes[each]) for each in wrong if each not in (op, *self.chosen)))
        return export or self._export()

    def _next(self, op: str, holes: int) -> Export | None:
        """`holes` is how many nodes of other ops may still lack a translation."""
        while self._untried[op]:
            self.chosen[op] = self._untried[op].pop(0)
            self.progress(f"Exporting with aten.{op} decomposed by {self.chosen[op]}")
            if (export := self._export()).path and len(export.unsupported) <= holes:
                return export
            if why := export.failure or next(iter(export.unsupported.values()), ""):
                self._note(op, "refused", why)
        self.chosen.pop(op, None)
        return None

    def _export(self) -> Export:
        if self.chosen and isinstance(self.program, TorchSource):
            return self.program.export_decomposed(self.chosen, self.optimize)
        return self.program.export(self.optimize)

    def _note(self, op: str, setback: Setback, detail: str) -> None:
        nodes = [node.path for node in self._nodes[op]]
        attempt = Attempt(nodes=nodes, rewrite=self.chosen[op], setback=setback, detail=detail)
        self.attempts.setdefault(op, []).append(attempt)

    def _named(self, export: Export) -> onnx.ModelProto:
        """With the inputs and outputs of the plain export."""
        assert export.path
        model, plain = open_draft(export.path, self.folder), self.program.export()
        graph = model.graph
        wanted = [value.name for value in self.program.graph.inputs]
        wanted += [name for _, name in plain.outputs[: len(graph.output)]] or [value.name for value in graph.output]
        names = {value.name: name for value, name in zip((*graph.input, *graph.output), wanted, strict=False)}
        fresh = Names(model).fresh
        rename_tensors(graph, {name: fresh(name) for name in wanted if name not in names} | names)
        return model

    def _changes(self) -> list[Change]:
        changes = []
        if not self.optimize:
            changes.append(
                self._change(self._optimised_away, "no_optimiser", "exported without the exporter's optimiser")
            )
        for op, name in self.chosen.items():
            changes.append(self._change(self._nodes[op], name, f"exported with the op decomposed by {name}"))
        changes[-1].script = self._script()
        return changes

    def _change(self, nodes: list[Node], rewrite: str, summary: str) -> Change:
        return Change(
            kind="export",
            rewrites=[rewrite],
            summary=summary,
            nodes=[node.path for node in nodes],
            ops=[node.op for node in nodes],
            before=[GraphNode(name=n.name, op=n.op, inputs=list(n.inputs), outputs=list(n.outputs)) for n in nodes],
        )

    def _script(self) -> str:
        if not (self.chosen and isinstance(self.program, TorchSource)):
            return self.program.unoptimised
        sources = {name: self.program.decompositions(op)[name] for op, name in self.chosen.items()}
        pairs = ", ".join(f"(torch.ops.aten.{op}, {name})" for op, name in self.chosen.items())
        flags = [f", opset_version={self.program.opset}"] * bool(self.program.opset) + [", optimize=False"] * (
            not self.optimize
        )
        lines = [
            "import functools\nimport torch\n",
            *sources.values(),
            *[CAPTURE_SCRIPT] * isinstance(self.program, Script),
            "table = {",
            "    op: functools.partial(function, op)",
            f"    for packet, function in [{pairs}]",
            "    for op in (getattr(packet, name) for name in packet.overloads())",
            "    if torch._C._dispatch_has_kernel(op.name())",
            "}",
            f'torch.onnx.export(program.run_decompositions(table), f="model.onnx"{"".join(flags)})',
        ]
        return "\n".join(lines)


CAPTURE_SCRIPT = (
    "from torch._export.converter import TS2EPConverter\nprogram = TS2EPConverter(module, inputs).convert()"
)
