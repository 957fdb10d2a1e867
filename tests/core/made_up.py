"""A subject that is computed in numpy, with faults and excuses planted at will."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np

from opblame.ci.gate import Verified, judge
from opblame.ci.waivers import Waiver
from opblame.converters.process import tensors
from opblame.converters.process.runtime import Failure, Run
from opblame.verifier.blame.localise import localise
from opblame.verifier.blame.search import Budget
from opblame.verifier.blame.subject import DYNAMIC, STATIC, Comparison, Subject
from opblame.verifier.graph.onnx_graph import make_graph
from opblame.verifier.graph.structure import Piece
from opblame.verifier.judging.ambiguity import Ambiguity
from opblame.verifier.numerics.compare import Tolerance, compare
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.obligations import Obligations
from opblame.verifier.results.report_builder import ReportBuilder
from opblame.verifier.schema.reasons import Caveat, Gap, Reason
from opblame.verifier.schema.report import ModelInfo, Report
from tests.models import parse

WIDTH = 4
EFFECTS = ("wrong", "misshapen", "refused", "crashes")
OCCASIONS = ("always", "fused", "dynamic", "untouched")
EXCUSES = ("random", "contested", "disputed")


@dataclass(frozen=True)
class Fault:
    node: str
    effect: str = "wrong"
    when: str = "always"
    """`fused` needs the node that feeds it first, with the tensor between them not exposed."""


def graph_of(reads, outputs):
    """Each node adds what it reads to x. `reads` maps a node to one other, or to x."""
    nodes = " ".join(f"{name} = Add({given}, x)" for name, given in reads.items())
    declared = ", ".join(f"int64[n] {name}" for name in outputs)
    return make_graph(parse(f"g (int64[n] x) => ({declared}) {{ {nodes} }}"), Path("made-up.onnx"))


def chain(length):
    names = [f"n{at}" for at in range(length)]
    return graph_of(dict(zip(names, ["x", *names], strict=False)), names[-1:])


@dataclass(frozen=True)
class Excusing(Ambiguity):
    excuses: tuple = ()

    def seeds(self, nodes):
        masks = {"random": np.ones(WIDTH, bool), "contested": np.arange(WIDTH) == 0}
        kinds = dict(self.excuses)
        return {node.name: masks[kinds[node.name]] for node in nodes if kinds.get(node.name) in masks}


class MadeUp(Subject):
    """A fault changes the last element. A `contested` node may give anything in the first, a `random` one in all."""

    title = "The stand-in"
    variants = (STATIC, DYNAMIC)

    def __init__(self, folder, graph, faults=(), excuses=None, x=None):
        self.folder, self.graph, self.faults, self.excuses = folder, graph, faults, excuses or {}
        self.draws, self.builds = np.random.default_rng(0), 0
        arrays = {"x": np.arange(1, WIDTH + 1) if x is None else x}
        for node in graph.nodes:
            arrays[node.name] = arrays[node.operand(0)] + arrays["x"]
        self.values = tensors.store(folder, arrays, owned=True)
        self.ambiguity = Excusing(graph, self.values, folder, excuses=tuple(self.excuses.items()))

    def units(self):
        return [Piece((node,), node.outputs) for node in self.graph.nodes if node in self.graph.live]

    def whole(self):
        return self._run(self.graph.closure(self.graph.outputs, ()), self.values, {"dynamic", "untouched"})

    def together(self, piece, variant, values):
        return self._run(piece, values, {"dynamic"} if variant.dynamic else set())

    def compare(self, piece, run):
        actual, masks = self.ambiguity.align(piece, self.values, run.outputs)
        return Comparison(super().compare(piece, Run(actual)).difference, masks)

    def compare_outputs(self, piece, run, expected, patient):
        return {name: compare(name, expected[name], run.outputs[name], Tolerance()) for name in piece.outputs}

    def review(self, unit, run, comparison, guilty):
        name = unit.nodes[0].name
        other = self._disputed(self.values[name].array())
        if self.excuses.get(name) != "disputed" or not np.array_equal(run.outputs[name].array(), other):
            return comparison
        warning = Finding("execute", "values", unit.nodes, "Disputed", caveat=Caveat.DISPUTED)
        return Comparison(comparison.difference, gap=Gap(Reason.ADMISSIBLE), warnings=[warning])

    def accuse(self, piece, symptom, variant=None):
        about = symptom if isinstance(symptom, Failure) else symptom.difference
        return Finding.of("optimize" if variant else "execute", piece.nodes if piece else (), about, self.title)

    def _run(self, piece, values, occasions):
        self.builds += 1
        arrays = {name: values[name].array() for name in piece.inputs}
        for node in piece.nodes:
            given, excuse = node.operand(0), self.excuses.get(node.name)
            result = arrays[given] + arrays["x"]
            if excuse == "disputed":
                result = self._disputed(result)
            elif excuse:
                result = np.where(self.ambiguity.seeds([node])[node.name], self.draws.integers(10**6), result)
            is_fused = given not in (*piece.inputs, *piece.outputs)
            for fault in self.faults:
                if fault.node == node.name and fault.when in {"always", *occasions, *(["fused"] if is_fused else [])}:
                    if fault.effect in ("refused", "crashes"):
                        return Failure("build" if fault.effect == "refused" else "crash", "will not")
                    result = (
                        result[None]
                        if fault.effect == "misshapen"
                        else result + 1000 * (np.arange(result.shape[-1]) == WIDTH - 1)
                    )
            arrays[node.name] = result
        return Run(tensors.store(self.folder, {name: arrays[name] for name in piece.outputs}, owned=True))

    @staticmethod
    def _disputed(array):
        return array + 7


def report_on(*subjects, seconds=60):
    """Each subject is one sample."""
    graph, budget = subjects[0].graph, Budget(seconds)
    builder = ReportBuilder(graph)
    builder.sign(subjects[0].values)
    results = builder.add_stage("made-up", Obligations.of_graph(graph))
    for number, subject in enumerate(subjects):
        results.enter(localise(subject, budget, results.known(subject.probe)), f"sample {number}", subject.probe)
    return Report(
        verdict=builder.verdict(),
        findings=[builder.finding(*each) for each in builder.findings()],
        model=ModelInfo(name="made-up", format="onnx", nodes=len(graph.nodes)),
        targets=[builder.result("made-up")],
        ops=builder.rows("made-up"),
        outputs=builder.outputs("made-up"),
    )


def waiving(report, findings):
    """The command's result, with a waiver for each of these findings."""
    waivers = [Waiver(reason="Reported", fingerprint=finding.fingerprint) for finding in findings]
    return judge("made-up", Verified(report), waivers, "error", date(2030, 1, 1)).result
